"""Recognizing Python entries in a list."""

import glob
import os
import re
from pathlib import Path

from faultcage.adapters.entry_parser import EntryLine, EntryParser, ParseContext, format_target
from faultcage.adapters.interface import FrameworkAdapter, RunContext
from faultcage.model.entries import Entry, split_reason
from faultcage.model.options import DEFAULT_ENTRY_OPTIONS, EntryOptions


class PythonEntryParser(EntryParser):
    name = "python"
    runtime_options = ("python",)
    has_paths = True

    def create_adapter(self, context: RunContext) -> FrameworkAdapter:
        from faultcage.adapters.python.adapter import PythonAdapter

        return PythonAdapter(context)

    def parse_entries(self, line: EntryLine, context: ParseContext) -> list[Entry] | None:
        target = line.target or ""
        if line.is_literal:
            is_path = bool(re.search(r"\.py(::|$)|/", target))
        else:
            is_path = _is_path_or_pattern(target)
        if is_path or _is_test_directory(target, context.options, context.cwd):
            return [self.create_target_entry(line, context)]
        return None

    def format_entry(self, entry: Entry) -> str:
        return format_target(entry)

    def matches_files(self, target: str, cwd: Path) -> bool:
        from faultcage.adapters.python.search import find_test_files

        pattern = os.path.expanduser(self.get_target_file(target))
        for name in glob.iglob(pattern, root_dir=cwd, recursive=True):
            path = cwd / name
            if path.is_dir():
                if any(find_test_files(path)):
                    return True
            elif path.suffix == ".py":
                return True
        return False

    def is_known_fault(self, text: str, touches_hash: bool, options: EntryOptions, cwd: Path) -> bool | None:
        target = split_reason(text)[0]
        path = target.partition("::")[0]
        if "://" in path or not re.search(r"\w", path):
            return False
        if path.endswith(".py"):
            return len(path.split()) == 1 or os.path.exists(cwd / path)
        if len(target.split()) > 1:
            return False
        if _is_path_or_pattern(target):
            return touches_hash or "*" in path or os.path.exists(cwd / path)
        if _is_test_directory(target, options, cwd):
            return touches_hash
        return None

    def get_language(self, target: str) -> str:
        return "python"


def _is_path_or_pattern(target: str) -> bool:
    return target.endswith(".py") or any(token in target for token in ("::", "/", "*", "?"))


def _is_test_directory(name: str, options: EntryOptions, cwd: Path) -> bool:
    """Return True if `name`, in an entry with `options`, is a directory of Python tests in `cwd`."""
    # With these options, `name` is a test of a Lua library, even if a directory has the same name.
    has_lua_options = options.lib != DEFAULT_ENTRY_OPTIONS.lib or options.fallback
    if name == ".." or has_lua_options or not os.path.isdir(f"{cwd}/{name}"):
        return False
    from faultcage.adapters.python.search import find_test_files
    from faultcage.adapters.python.source import find_pytest_configuration

    directory = cwd / name
    if any(find_test_files(directory)):
        return True
    # pytest's configuration may declare any file a test file.
    return bool(find_pytest_configuration(directory)) and any(directory.glob("*.py"))


PARSER = PythonEntryParser()
