"""Checking that a test loads the shared libraries of a commit's build, which an RPATH or a full path can prevent."""

import os
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from faultcage.model.records import Test

_LIBRARY_FILE_NAME = re.compile(r"(lib.+?)\.so(?:\.\d+)*")
_LOADER_TRACE_LINE = re.compile(r"calling init: (.+)")


def list_library_names(directory: Path) -> set[str]:
    """Return the names, without suffix or version, of the libraries under `directory`. Ignore links out of it."""
    names = set()
    for parent, _, file_names in os.walk(directory):
        for file_name in file_names:
            match = _LIBRARY_FILE_NAME.fullmatch(file_name)
            if match and Path(parent, file_name).resolve().is_relative_to(directory):
                names.add(match[1])
    return names


def enable_loader_trace(test: Test, trace_directory: Path) -> Test:
    """Return a copy of `test` whose processes each write the libraries that they load to `trace_directory`."""
    env = dict(test.options.env) | {"LD_DEBUG": "files", "LD_DEBUG_OUTPUT": str(trace_directory / "process")}
    return replace(test, options=replace(test.options, env=tuple(sorted(env.items()))))


def find_external_library(
    trace_directory: Path, library_names: Collection[str], cwd: Path, build_directory: Path
) -> Path | None:
    """Return one of `library_names` that was loaded, but never from `build_directory`, according to `trace_directory`.

    Relative paths in the trace are relative to `cwd`.
    """
    loaded_paths = defaultdict(set)
    for trace_file in trace_directory.iterdir():
        for path in map(Path, _LOADER_TRACE_LINE.findall(os.fsdecode(trace_file.read_bytes()))):
            match = _LIBRARY_FILE_NAME.fullmatch(path.name)
            if match and match[1] in library_names:
                loaded_paths[match[1]].add((cwd / path).resolve())
    external_paths: set[Path] = set()
    for paths in loaded_paths.values():
        if not any(path.is_relative_to(build_directory) for path in paths):
            external_paths |= paths
    return min(external_paths, default=None)
