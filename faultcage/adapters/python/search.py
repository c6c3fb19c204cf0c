"""Searching a directory for test files by their names, without pytest."""

import os
import re
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NoReturn

from faultcage.adapters.python.source import read_source
from faultcage.util.errors import SetupError

_IGNORED_DIRECTORIES = (
    *("__pycache__", "*.egg", ".*", "_darcs", "build"),
    *("CVS", "dist", "node_modules", "venv", "{arch}"),
)
_TEST_METHOD = re.compile(r"def test\w*\(\s*self\s*\)")


def find_test_files(root: Path, is_delegated: Callable[[Path], bool] = lambda _: False) -> Iterator[Path]:
    """Yield the test files under `root`. A directory for which `is_delegated` is true is yielded, and not searched."""
    visited_paths: set[str] = set()
    for directory_name, subdirectories, file_names in os.walk(root, onerror=_raise_search_error, followlinks=True):
        directory = Path(directory_name)
        real_path = os.path.realpath(directory)
        is_virtual_environment = directory != root and ("pyvenv.cfg" in file_names or "conda-meta" in subdirectories)
        if real_path in visited_paths or is_virtual_environment:
            subdirectories.clear()
        elif is_delegated(directory):
            subdirectories.clear()
            yield directory
        else:
            subdirectories[:] = sorted(filter(is_searched_directory, subdirectories))
            yield from filter(is_test_file, (directory / name for name in sorted(file_names)))
        visited_paths.add(real_path)


def is_searched_directory(name: str) -> bool:
    """Return True if pytest by default searches a directory called `name`."""
    return not any(fnmatchcase(name, pattern) for pattern in _IGNORED_DIRECTORIES)


def is_test_file(file: Path) -> bool:
    """Return True if pytest or `python -m unittest` would find tests in `file` by default."""
    if file.suffix != ".py":
        return False
    if file.name.startswith("test_") or file.stem.endswith("_test"):
        return True
    # unittest's pattern also matches helper modules such as `testsuite.py`.
    return file.name.startswith("test") and bool(_TEST_METHOD.search(read_source(file)))


def _raise_search_error(error: OSError) -> NoReturn:
    raise SetupError(f"Cannot search {error.filename} for tests: {error.strerror}.")
