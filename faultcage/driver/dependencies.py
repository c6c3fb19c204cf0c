"""Finding the code files that tests may use, by following the names that commands and files mention.

Nothing is loaded or parsed. A file counts if its name is mentioned, so the result errs on the side of too many files.
"""

import os
import re
from collections import deque
from collections.abc import Iterable

from faultcage.adapters.native.binaries import read_string_constants
from faultcage.driver.code_index import CODE_FILE_NAME, is_system_path

#: After this many bytes, further files still count, but the names in them are not followed.
_MAX_SCANNED_BYTES = 16 * 2**20
_MAX_SCANNED_BYTES_PER_FILE = 4 * 2**20
_PATH_TOKEN = re.compile(r"[\w./+@~-]+")
_IDENTIFIER = re.compile(r"\w+")
_STRING_LITERAL = re.compile(r""""[^"\n]*"|'[^'\n]*'""")
_IMPORT_STATEMENT = re.compile(r"(?:from +([\w.]+) +)?import +(\([^)]*\)|(?:[\w., *]|\\\n)+)")
_MODULE_ARGUMENT = re.compile(r"(?:-m +|import_module\(.|importorskip\(.)(\w+)")
#: What a command writes is no input of it, as in `cc t.c -o t && ./t`.
_COMMAND_OUTPUT = re.compile(r"(?:\s-o\s|>)\s*([\w./+@~-]+)")
#: An interpreter runs its script whatever the script's name and mode are.
_SCRIPT_ARGUMENT = re.compile(r"(?<![\w.-])(?:(?:ba|da|z)?sh|source|\.|python[\d.]*|perl|th) +(?:-\w+ +)*([\w./+@~-]+)")
_TEST_RUNNER_NAMES = ("pytest", "unittest")
_TEST_FILE_NAME = re.compile(r"(test.*|.*_test)\.py")
#: Python or pytest loads these from the directory of a test file and from its parents.
_IMPLICIT_FILE_NAMES = ("conftest.py", "__init__.py", "pytest.ini", "pyproject.toml", "tox.ini", "setup.cfg")


class DependencyFinder:
    """Collects the files that the added commands and files refer to, directly or through other files."""

    def __init__(self, paths_by_name: dict[str, list[str]], project_directory: str) -> None:
        """Take over `paths_by_name`, a result of `index_code_files`."""
        #: The absolute path of each file found so far.
        self.paths: set[str] = set()
        #: The programs and libraries among them, the most directly used first.
        self.elf_paths: list[str] = []
        #: The identifiers in their text, or for Python and binaries in their strings. Variable names are among them.
        self.identifiers: set[str] = set()
        #: The top-level Python modules that they import.
        self.imported_modules: set[str] = set()
        self._paths_by_name = paths_by_name
        self._project_directory = project_directory
        self._checked_paths: set[str] = set()
        self._checked_directories: set[str] = set()
        self._output_paths: set[str] = set()
        self._unscanned_paths: deque[str] = deque()
        self._remaining_bytes = _MAX_SCANNED_BYTES

    def add_commands(self, text: str, directory: str, programs_by_name: dict[str, str]) -> None:
        """Add what the commands in `text` refer to when they run in `directory`, with `programs_by_name` on PATH."""
        self._output_paths.update(_resolve_path(directory, name) for name in set(_COMMAND_OUTPUT.findall(text)))
        for name in set(_SCRIPT_ARGUMENT.findall(text)):
            self.add_file(_resolve_path(directory, name))
        tokens = set(_PATH_TOKEN.findall(text))
        # A quoted path may hold spaces.
        tokens.update(literal[1:-1] for literal in _STRING_LITERAL.findall(text))
        for token in sorted(tokens):
            if "/" in token:
                self._add_if_code(_resolve_path(directory, token))
            elif token in programs_by_name:
                self._add_if_code(programs_by_name[token])
        self._follow_names(text, directory)
        self._follow_imports(text)
        self._follow_test_runner(text)

    def add_file(self, path: str) -> None:
        """Add the absolute `path`, unless it is no regular file, belongs to the system or is a command's output."""
        if path in self.paths or path in self._output_paths:
            return
        if os.path.isfile(path) and not _is_system_file(path):
            self.paths.add(path)
            self._unscanned_paths.append(path)

    def scan_files(self) -> None:
        """Follow the references of every added file, until no new file is found."""
        while self._unscanned_paths:
            path = self._unscanned_paths.popleft()
            try:
                self._scan_file(path)
            except OSError:
                # A test cannot load an unreadable file either.
                continue

    def _scan_file(self, path: str) -> None:
        directory = os.path.dirname(path)
        max_bytes = min(self._remaining_bytes, _MAX_SCANNED_BYTES_PER_FILE)
        if path.endswith(".py"):
            self._add_implicit_files(directory)
        elif _read_magic_number(path) == b"\x7fELF":
            self.elf_paths.append(path)
            data = read_string_constants(path, max_bytes)
            self._remaining_bytes -= len(data)
            # A binary names a library for dlopen, and a variable for getenv.
            strings = [string for string in set(data.split(b"\0")) if b".so" in string or string.isupper()]
            self._follow_names(os.fsdecode(b" ".join(strings)), directory, match_identifiers=False)
            return
        if not max_bytes:
            return
        with open(path, "rb") as file:
            text = os.fsdecode(file.read(max_bytes))
        self._remaining_bytes -= len(text)
        self._follow_imports(text)
        if path.endswith(".py"):
            self._follow_names(" ".join(set(_STRING_LITERAL.findall(text))), directory)
        elif os.path.basename(path) not in _IMPLICIT_FILE_NAMES:
            self._follow_names(text, directory)
            self._follow_test_runner(text)

    def _follow_names(self, text: str, directory: str, match_identifiers: bool = True) -> None:
        """Add the files that `text` names. With `match_identifiers`, each identifier may name a module or a program."""
        tokens = set(_PATH_TOKEN.findall(text))
        for token in sorted(token for token in tokens if "/" in token):
            if token.startswith(("./", "../")) or CODE_FILE_NAME.search(token):
                self._add_if_code(_resolve_path(directory, token))
                self._add_if_code(_resolve_path(self._project_directory, token))
        identifiers = set(_IDENTIFIER.findall(" ".join(tokens)))
        self.identifiers |= identifiers
        self._add_named_files(token.rpartition("/")[2] for token in tokens)
        if match_identifiers:
            self._add_named_files(identifiers)

    def _follow_imports(self, text: str) -> None:
        self.imported_modules.update(_MODULE_ARGUMENT.findall(text))
        for source_module, imported_names in _IMPORT_STATEMENT.findall(text):
            self._add_named_files(_IDENTIFIER.findall(f"{source_module} {imported_names}"))
            for module in (source_module or imported_names).split(","):
                if top_level := _IDENTIFIER.match(module.strip()):
                    self.imported_modules.add(top_level[0])

    def _follow_test_runner(self, text: str) -> None:
        """Add every Python test file if `text` starts a runner, which finds its files without naming them."""
        if not any(name in text for name in _TEST_RUNNER_NAMES):
            return
        self._add_named_files(list(filter(_TEST_FILE_NAME.fullmatch, self._paths_by_name)))

    def _add_implicit_files(self, directory: str) -> None:
        while directory not in self._checked_directories:
            self._checked_directories.add(directory)
            for name in _IMPLICIT_FILE_NAMES:
                self.add_file(os.path.join(directory, name))
            directory = os.path.dirname(directory)

    def _add_named_files(self, names: Iterable[str]) -> None:
        for name in sorted(self._paths_by_name.keys() & set(names)):
            for path in self._paths_by_name.pop(name):
                self._add_if_code(path)

    def _add_if_code(self, path: str) -> None:
        """Add `path` unless it is data, which the tests themselves may write."""
        if path in self._checked_paths:
            return
        self._checked_paths.add(path)
        if CODE_FILE_NAME.search(path) or _read_magic_number(path).startswith((b"\x7fELF", b"#!")):
            self.add_file(path)


def _resolve_path(directory: str, name: str) -> str:
    if name.startswith("~/"):
        name = os.path.expanduser(name)
    return os.path.normpath(os.path.join(directory, name))


def _is_system_file(path: str) -> bool:
    return is_system_path(path) or (os.path.islink(path) and is_system_path(os.path.realpath(path)))


def _read_magic_number(path: str) -> bytes:
    if is_system_path(path) or not os.path.isfile(path):
        return b""
    try:
        with open(path, "rb") as file:
            return file.read(4)
    except OSError:
        return b""
