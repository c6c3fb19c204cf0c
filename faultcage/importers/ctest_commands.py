"""Converting the command of a CTest test to Python or Torch7 entries."""

import os
import re
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from faultcage.adapters.torch7.th_lines import parse_th_line
from faultcage.importers.ctest_listing import CTestTest
from faultcage.importers.list_builder import create_python_entry
from faultcage.model.entries import Entry
from faultcage.model.options import EntryOptions

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.S | re.A)
#: These flags change only what is printed, or how soon a failing run stops.
_IGNORED_PYTHON_FLAGS = frozenset(["-u", "-B"])
_IGNORED_UNITTEST_FLAG = re.compile(r"-[vqbfc]+|--(verbose|quiet|buffer|failfast|catch|locals)")
#: These match the summary line of a torch.Tester.
TH_PASS_REGEX = r"Completed [1-9]\d* asserts? in \d+ tests? with 0 failures and 0 errors"
TH_FAIL_REGEX = r"Completed .* with (?!0 failures and 0 errors).*"


def is_th_test_command(command: list[str]) -> bool:
    """Return True if `command` calls a test function through `th -e` and does not set the exit status itself."""
    command_line = " ".join(command)
    calls_test_function = re.search(r"""(?:^|[\s/])th\s(?:.*\s)?-e\s.*\.test\w*\s*[({'"]""", command_line, re.S)
    sets_exit_status = re.search(r"os\.exit|grep", command_line)
    return bool(calls_test_function) and not sets_exit_status


def create_torch7_entries(command: list[str], options: EntryOptions) -> list[Entry]:
    """Return the entries for `command` with `options`, or an empty list if it is not a th line that a list accepts."""
    if os.path.basename(command[0]) != "th" or not command[1].startswith("-"):
        return []
    try:
        return parse_th_line(shlex.join(["th", *command[1:]]), options)
    except ValueError:
        return []


class UnittestEntries(NamedTuple):
    entries: list[Entry]
    #: True if a module was found only in the test's source directory.
    uses_source_directory: bool


class _ModuleLocation(NamedTuple):
    #: The directory of the search path that contains the module.
    root: Path
    file: Path
    #: The class, or the class and the method, that the name selects in the file.
    name_parts: list[str]


@dataclass
class UnittestCommand:
    """A command of the form `python -m unittest NAMES`, optionally after `env` or `cmake -E env`."""

    interpreter: str
    test_names: list[str]
    environment: dict[str, str]

    @classmethod
    def parse(cls, command: list[str]) -> UnittestCommand | None:
        """Return None if `command` has another form, or has flags that select tests or change how they run."""
        environment, arguments = _split_env_prefix(command)
        if not arguments or not re.fullmatch(r"(python|pypy)[\d.]*t?", os.path.basename(arguments[0])):
            return None
        interpreter = arguments.pop(0)
        while arguments and arguments[0] in _IGNORED_PYTHON_FLAGS:
            del arguments[0]
        if arguments[:2] != ["-m", "unittest"]:
            return None
        test_names = [argument for argument in arguments[2:] if not _IGNORED_UNITTEST_FLAG.fullmatch(argument)]
        if not test_names or any(name.startswith("-") or name == "discover" for name in test_names):
            return None
        return cls(interpreter, list(dict.fromkeys(test_names)), environment)

    def create_entries(self, test: CTestTest, options: EntryOptions) -> UnittestEntries | None:
        """Create an entry with `options` for each name that `test` runs. Return None if any cannot be created."""
        environment = dict(options.env) | self.environment
        if not "".join(environment.values()).isprintable():
            return None
        working_directory = test.working_directory
        python_path = environment.get("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
        import_roots = [working_directory, *(working_directory / part for part in python_path.split(":") if part)]
        search_roots = list(import_roots)
        if test.source_directory:
            search_roots.append(test.source_directory)
        entries = []
        uses_source_directory = False
        for test_name in self.test_names:
            module = _locate_module(test_name, search_roots)
            if module is None:
                return None
            entry_environment = dict(environment)
            if module.root not in import_roots:
                uses_source_directory = True
            elif module.file.parent != working_directory:
                # `-m` puts the working directory on sys.path, whereas running a file puts that file's directory there.
                entry_environment["PYTHONPATH"] = ":".join(filter(None, [str(working_directory), python_path]))
            entry_options = replace(options, env=tuple(sorted(entry_environment.items())))
            entries.append(create_python_entry(module.file, entry_options, module.name_parts))
        return UnittestEntries(entries, uses_source_directory)


def _split_env_prefix(command: list[str]) -> tuple[dict[str, str], list[str]]:
    """Return the variables that `env` or `cmake -E env` sets at the start of `command`, and the other arguments."""
    environment = {}
    arguments = list(command)
    while arguments:
        if os.path.basename(arguments[0]) == "env":
            del arguments[0]
        elif arguments[1:3] == ["-E", "env"]:
            del arguments[:3]
        else:
            break
        while arguments and (assignment := _ASSIGNMENT.fullmatch(arguments[0])):
            environment[assignment[1]] = assignment[2]
            del arguments[0]
    return environment, arguments


def _locate_module(test_name: str, roots: list[Path]) -> _ModuleLocation | None:
    """Search `roots` for the file of `test_name`, which has the form `package.module.Class.test` or `path.py`."""
    parts = test_name.split(".")
    if test_name.endswith(".py"):
        parts = [test_name.removesuffix(".py")]
    for root in roots:
        for part_count in range(len(parts), 0, -1):
            file = Path(f"{root.joinpath(*parts[:part_count])}.py")
            if os.path.isfile(file):
                return _ModuleLocation(root, file, parts[part_count:])
    return None
