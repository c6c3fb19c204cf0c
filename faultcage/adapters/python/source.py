"""What the source and the location of a Python test file show about how to load it."""

import ast
import os
import re
import warnings
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

#: The files that may configure pytest, in its order of precedence, each with the text that it must contain.
_PYTEST_SECTIONS = {
    **dict.fromkeys(("pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini"), ""),
    "pyproject.toml": "[tool.pytest",
    "tox.ini": "[pytest]",
    "setup.cfg": "[tool:pytest]",
}
_PYTEST_STYLE = re.compile(r"^(?:import pytest|from pytest |(?:async )?def test)", re.M)
_RELATIVE_IMPORT = re.compile(r"^\s*from \.", re.M)
_MAIN_GUARD = re.compile(
    r"""^[^#\n]*(?:\b__name__\b[\s=!in(\[{]+["']__main__["']|["']__main__["'][\s=!]+__name__)""", re.M
)
#: Without one of these, no main block can run a file's tests: a test case class, a runner, or a test's name.
_TEST_REFERENCE = re.compile(
    r"""TestCase|\b(?:unittest|absltest|pytest|testing)\.main\b|(?<!def )\btest\w*\(|["']test_?["']"""
)


class SourceInfo(NamedTuple):
    """How to load a file."""

    module: str
    #: The directories for the front of `sys.path`.
    import_paths: tuple[str, ...]
    #: It has pytest's style or configuration. Only its import can show that it needs pytest for another reason.
    uses_pytest: bool
    #: It is executed as `__main__`: it has a main block, or a name that no import statement could give.
    is_script: bool
    #: It probably starts pytest itself, so it is first loaded outside any session of the harness.
    calls_pytest: bool


def inspect_source(file: Path, cwd: Path, is_test_module: bool = True) -> SourceInfo:
    """Return how to load `file` from the directory `cwd`. Unless it `is_test_module`, its text is ignored."""
    text = ""
    if is_test_module:
        text = read_source(file)
    main_guard = None
    if "__main__" in text:
        main_guard = _MAIN_GUARD.search(text)

    import_paths = [_find_package_root(file)]
    if main_guard and not _RELATIVE_IMPORT.search(text) and file.parent not in import_paths:
        import_paths.insert(0, file.parent)
    module = ".".join([*file.parent.relative_to(import_paths[0]).parts, file.stem.replace(".", "_")])

    uses_pytest = not is_test_module or is_pytest_directory(file.parent, cwd) or bool(_PYTEST_STYLE.search(text))
    has_dotted_name = is_test_module and file.suffix == ".py" and "." in file.stem
    is_script = bool(main_guard) or has_dotted_name
    if main_guard and uses_pytest:
        # pytest is the own command of a file whose main block serves another purpose, such as a rank of a test.
        is_script = bool(_TEST_REFERENCE.search(text) or re.search(r"\b[Tt]est", text[main_guard.end() :]))
    calls_pytest = bool(main_guard) and "pytest.main(" in text
    return SourceInfo(module, tuple(map(str, import_paths)), uses_pytest, is_script, calls_pytest)


def _find_package_root(file: Path) -> Path:
    """Return the innermost directory above `file` that is not a package."""
    root = file.parent
    while (root / "__init__.py").exists() and root.name.isidentifier():
        root = root.parent
    return root


def read_source(file: Path) -> str:
    """Return the text of `file`, or an empty string if it is unreadable, which its import then reports."""
    try:
        return file.read_text("utf-8-sig", "replace")
    except OSError:
        return ""


@lru_cache(maxsize=64)
def parse_source(text: str) -> list[ast.stmt] | None:
    """Return the top-level statements of `text`, or None if this interpreter cannot parse it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text).body
    except SyntaxError, ValueError, RecursionError, MemoryError:
        return None


def find_module_files(directory: Path, module: str) -> Iterator[Path]:
    """Yield the files that importing `module` from `directory` executes: those of its packages, and its own."""
    path = directory
    for name in module.split("."):
        path /= name
        for file in (path / "__init__.py", path.with_suffix(".py")):
            if os.path.isfile(file):
                yield file
                break


def find_pytest_configuration(directory: Path) -> Path | None:
    """Return the file that configures pytest for `directory`, if there is one."""
    for ancestor in (directory, *directory.parents):
        for file_name, section in _PYTEST_SECTIONS.items():
            file = ancestor / file_name
            if os.path.isfile(file) and section in read_source(file):
                return file
    return None


def is_pytest_directory(directory: Path, cwd: Path) -> bool:
    """Return True if a conftest or a pytest configuration applies to `directory`, for a run in `cwd`."""
    for ancestor in (directory, *directory.parents):
        if not os.path.exists(ancestor / "conftest.py"):
            continue
        if ancestor == directory or ancestor.is_relative_to(cwd):
            return True
        if (ancestor / "__init__.py").exists() or (ancestor / "setup.py").exists():
            return True
    return bool(find_pytest_configuration(directory))


def find_pytest_anchor(directory: Path) -> Path:
    """Return a file that gives pytest the configuration and conftests of `directory`, and that most directories share.

    The directory itself is unsuitable, since pytest would also load the conftests of its subdirectories.
    """
    configuration = find_pytest_configuration(directory)
    for ancestor in (directory, *directory.parents):
        if os.path.exists(ancestor / "conftest.py"):
            return ancestor / "conftest.py"
        if not configuration:
            break
        if ancestor == configuration.parent:
            return configuration
    return directory / min((name for name in os.listdir(directory) if name.endswith(".py")), default="")
