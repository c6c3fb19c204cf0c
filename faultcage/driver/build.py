"""Identifying the code that a run tests, so that a resumed run, a merge and a cluster can tell whether it differs."""

import contextlib
import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import batched
from pathlib import Path

from faultcage.adapters.native.binaries import is_compiled
from faultcage.adapters.registry import get_entry_parser
from faultcage.driver.code_index import index_code_files, is_system_path
from faultcage.driver.dependencies import DependencyFinder
from faultcage.driver.fingerprints import TIMESTAMP_PREFIX, combine_fingerprints, compute_fingerprint
from faultcage.driver.package_fingerprints import PackageFingerprinter
from faultcage.driver.referenced_variables import select_referenced_variables
from faultcage.model.options import EntryOptions
from faultcage.model.outcomes import Outcome
from faultcage.model.records import Build
from faultcage.plan.sources import read_entries
from faultcage.state.run_state import RunState
from faultcage.util.errors import SetupError
from faultcage.util.secrets import mask_secrets
from faultcage.util.text import format_name_list

#: The name of a part that is not one file starts with this, as in `the package torch`.
_DESCRIPTION_PREFIX = "the "
#: Only a merge compares these, since a commit or an edit of a list does not change what a resumed run tests.
_CHECKOUT_PARTS = ("the commit", "the uncommitted change")
_SEARCH_PATH_VARIABLES = ("PYTHONPATH", "LD_LIBRARY_PATH", "LUA_PATH", "LUA_CPATH")
_LINKED_LIBRARY = re.compile(r"^\t\S+ => (.+) \(0x", re.M)
_TOOL_TIMEOUT_SECONDS = 60
_LDD_BATCH_SIZE = 200
#: Each takes a process, and the source tree of a framework has hundreds that link the same few.
_MAX_LDD_LIBRARIES = 20
#: Prints the locations of the top-level modules in its arguments, and imports none of them.
_LOCATE_MODULES_SCRIPT = """
import sys
sys.path = [directory for directory in sys.path if directory]
import importlib.util, json
specs = filter(None, map(importlib.util.find_spec, sys.argv[1:]))
print()
print(json.dumps([path for spec in specs for path in spec.submodule_search_locations or [spec.origin] if path]))
"""


def identify_build(run: RunState) -> Build:
    """Fingerprint the files, libraries and packages that the tests of `run` use, and for a shard its git checkout."""
    cwd = Path(run.header.cwd)
    use_timestamps = _uses_timestamps(run)
    finder = _find_dependencies(run)
    library_paths = _add_linked_libraries(finder, cwd)
    parts = {}
    for path in sorted(finder.paths):
        name = mask_secrets(path.removeprefix(f"{cwd}/"))
        # A library outside the project goes by its name alone, since each machine may keep it in another directory.
        if path in library_paths and os.path.isabs(name) and f"the library {os.path.basename(name)}" not in parts:
            name = f"the library {os.path.basename(name)}"
        parts[name] = compute_fingerprint(path, use_timestamps)
    fingerprinter = PackageFingerprinter(run.directory.parent, use_timestamps)
    for package_path in _find_installed_packages(finder, run.header.settings.python):
        package = fingerprinter.fingerprint_package(str(package_path))
        parts[f"the package {package_path.name}"] = package.fingerprint
        finder.identifiers.update(package.variable_names)
    fingerprinter.save_cache()

    build = Build({name: fingerprint for name, fingerprint in sorted(parts.items()) if fingerprint})
    if run.header.settings.shard:
        build.parts = _identify_checkout(cwd) | build.parts
    # The tests of a cluster have the environment of a node.
    if run.header.settings.cluster is None:
        build.variables, build.withheld_variables = select_referenced_variables(os.environ, finder.identifiers)
    return build


def verify_build_unchanged(run: RunState) -> None:
    """Raise SetupError if code that the stored results of `run` came from has changed.

    A new file is no change, since the tests may have generated it, unless it is a conftest.py.
    """
    if not run.builds:
        return
    # The shards of a merge with --mixed-builds have different fingerprints.
    stored_fingerprints = defaultdict(set)
    for build in run.builds:
        for name, fingerprint in build.parts.items():
            stored_fingerprints[name].add(fingerprint)
    current_parts = identify_build(run).parts
    changed_names = [
        name for name in current_parts if os.path.basename(name) == "conftest.py" and name not in stored_fingerprints
    ]
    for name, fingerprints in stored_fingerprints.items():
        if name in _CHECKOUT_PARTS or (name.startswith(_DESCRIPTION_PREFIX) and name not in current_parts):
            continue
        path = os.path.join(run.header.cwd, name)
        if (current_parts.get(name) or compute_fingerprint(path, _uses_timestamps(run))) not in fingerprints:
            changed_names.append(name)
    if changed_names:
        raise SetupError(
            f"--resume: {format_name_list(changed_names)} changed after the run {run.directory.name} began, "
            "so its results no longer hold. Undo the change, or start a new run without --resume."
        )


def _uses_timestamps(run: RunState) -> bool:
    """Return whether a large file may be identified by its modification time. Runs on several hosts never do that."""
    if run.builds:
        return any(value.startswith(TIMESTAMP_PREFIX) for build in run.builds for value in build.parts.values())
    return not run.header.settings.shard and run.header.settings.cluster is None


def _find_dependencies(run: RunState) -> DependencyFinder:
    cwd = run.header.cwd
    settings = run.header.settings
    file_names, commands_by_options = _list_files_and_commands(run)
    root_directories = [cwd]
    for options in commands_by_options:
        root_directories += _list_search_directories(options, cwd)
    if settings.th and os.path.isabs(settings.th):
        th_prefix = Path(settings.th).parent.parent
        root_directories += [str(th_prefix / "share/lua"), str(th_prefix / "lib/lua")]
    finder = DependencyFinder(index_code_files(dict.fromkeys(root_directories), str(run.directory.parent)), cwd)

    texts_by_context: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for options, commands in commands_by_options.items():
        variables = dict(options.env)
        context = (os.path.join(cwd, options.dir), variables.pop("PATH", None) or os.environ.get("PATH", ""))
        texts_by_context[context] += [*commands, *options.args, *variables.values(), settings.wrap or ""]
    list_programs = cache(_list_programs)
    for (directory, search_path), texts in texts_by_context.items():
        finder.add_commands("\n".join(dict.fromkeys(texts)), directory, list_programs(search_path))
    for name in sorted(file_names):
        finder.add_file(os.path.normpath(os.path.join(cwd, os.path.expanduser(name))))
    finder.scan_files()
    return finder


def _list_files_and_commands(run: RunState) -> tuple[set[str], dict[EntryOptions, list[str]]]:
    """Return the test files of `run`, and for each distinct set of entry options the commands that have it."""
    file_names = set()
    commands_by_options: defaultdict[EntryOptions, list[str]] = defaultdict(list)
    for test in run.planned_tests:
        if test.preset_result and test.preset_result.outcome is Outcome.KNOWN_FAULT:
            continue
        kind = get_entry_parser(test.kind)
        commands = commands_by_options[test.options]
        if kind.has_paths:
            file_names.add(kind.get_target_file(test.target))
        elif kind.has_commands:
            commands.append(test.target)
        else:
            commands.append(test.options.lib)
    if run.all_test_names:
        # The tests of the other shards count, since two shards can be compared only by the parts that both name.
        file_names.update(name.partition("::")[0] for name in run.all_test_names if "::" in name)
        all_test_names = set(run.all_test_names)
        for entry in read_entries(run.header):
            if entry.command and (entry.options.name or entry.target) in all_test_names:
                commands_by_options[entry.options].append(entry.command)
    return file_names, commands_by_options


def _list_search_directories(options: EntryOptions, cwd: str) -> Iterator[str]:
    """Yield the directories in which a test with `options` looks for modules and libraries."""
    directory = os.path.normpath(os.path.join(cwd, options.dir))
    yield directory
    variables = dict(options.env)
    for name in _SEARCH_PATH_VARIABLES:
        for item in filter(None, re.split("[:;]", variables.get(name, os.environ.get(name, "")))):
            # An item of LUA_PATH is a pattern, such as lib/?.lua.
            yield os.path.normpath(os.path.join(directory, item.partition("?")[0]))


def _list_programs(search_path: str) -> dict[str, str]:
    """Map the name of each program on `search_path` to its path."""
    programs_by_name = {}
    for directory in reversed(search_path.split(os.pathsep)):
        with contextlib.suppress(OSError):
            absolute_directory = os.path.abspath(directory)
            programs_by_name.update({name: f"{absolute_directory}/{name}" for name in os.listdir(directory)})
    return programs_by_name


def _add_linked_libraries(finder: DependencyFinder, cwd: Path) -> set[str]:
    """Add to `finder` the libraries that its binaries link, and return their paths."""
    library_paths = set()
    programs = [path for path in finder.elf_paths if is_compiled(path)]
    libraries = [path for path in finder.elf_paths if not is_compiled(path)]
    for elf_paths in batched(programs + libraries[:_MAX_LDD_LIBRARIES], _LDD_BATCH_SIZE, strict=False):
        for listed_path in _LINKED_LIBRARY.findall(_read_tool_output(["ldd", *elf_paths], cwd)):
            library_paths.add(os.path.normpath(cwd / listed_path))
    for path in sorted(library_paths):
        finder.add_file(path)
    finder.scan_files()
    return library_paths


def _find_installed_packages(finder: DependencyFinder, python: str | None) -> list[Path]:
    """Return the modules and packages that `python` finds for the imports in `finder`, if it has not covered them."""
    module_names = sorted(finder.imported_modules - sys.stdlib_module_names - {"__main__"})
    if not (python and module_names):
        return []
    output = _read_tool_output([python, "-c", _LOCATE_MODULES_SCRIPT, *module_names], Path("/"))
    try:
        locations = [Path(location) for location in json.loads(output.rstrip().rpartition("\n")[2])]
    except ValueError, TypeError:
        return []
    package_paths = set()
    for location in locations:
        if is_system_path(str(location)) or not finder.paths.isdisjoint([str(location), f"{location}/__init__.py"]):
            continue
        package_paths.add(location)
        if location.parent.name in ("site-packages", "dist-packages"):
            # A framework loads its compiled part and its plugins by itself, as jax does jaxlib and jax_plugins.
            package_paths.update(path for path in location.parent.glob(f"{location.name}*") if "-" not in path.name)
    return sorted(package_paths)


def _identify_checkout(cwd: Path) -> dict[str, str]:
    """Return the commit and a fingerprint of the uncommitted changes, or nothing outside a git checkout."""
    output = _read_tool_output(["git", "rev-parse", "--show-toplevel", "--verify", "--quiet", "HEAD"], cwd)
    root, _, commit = output.strip().rpartition("\n")
    if not root:
        return {}
    output = _read_tool_output(["git", "--no-optional-locks", "diff", "--name-only", "-z", "HEAD", "--"], Path(root))
    changed_names = list(filter(None, output.split("\0")))
    change_fingerprint = "none"
    if changed_names:
        change_fingerprint = combine_fingerprints(
            (name, compute_fingerprint(os.path.join(root, name), use_timestamps=False)) for name in changed_names
        )
    return dict(zip(_CHECKOUT_PARTS, (commit[:12], change_fingerprint), strict=True))


def _read_tool_output(argv: Iterable[str], cwd: Path) -> str:
    """Return the standard output of `argv`. A tool that is missing or hangs only leaves a part of the build unknown."""
    try:
        process = subprocess.run([*argv], cwd=cwd, input=b"", capture_output=True, timeout=_TOOL_TIMEOUT_SECONDS)
    except OSError, subprocess.TimeoutExpired:
        return ""
    return os.fsdecode(process.stdout)
