"""An index of the code files under some directories, by the names through which other code can refer to them."""

import os
import re
from collections import defaultdict, deque
from collections.abc import Iterable
from itertools import islice

from faultcage.results.journal import JOURNAL

#: Scripts, modules, libraries, and the sources of kernels that are compiled at run time.
CODE_FILE_NAME = re.compile(r"\.(py|lua|sh|bash|pl|rb|js|so(\.\d+)*|c|cc|cpp|h|hpp|cu|cuh|hip|cl|ptx|cubin|hsaco)$")
_MODULE_FILE_NAME = re.compile(r"([^.]+).*\.(?:py|lua|so(?:\.\d+)*)")
_PACKAGE_MARKERS = frozenset({"__init__.py", "init.lua"})
#: A directory with one of these is a virtual environment, a conda environment, a cache or a stored run.
_SKIPPED_DIRECTORY_MARKERS = frozenset({"pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", JOURNAL})
_SKIPPED_DIRECTORY_NAMES = frozenset({"__pycache__", "node_modules", "site-packages"})
#: These belong to the machine, and the machines that run a set of shards need not be alike.
_SYSTEM_PATH = re.compile(r"((/usr)?/(s?bin|lib\w*)|/usr/local/nvidia|/proc|/sys|/dev)(/|$)")
#: The walk is breadth-first, so these limits leave out only the deepest directories and the rest of a data set.
_MAX_ENTRIES = 200_000
_MAX_ENTRIES_PER_DIRECTORY = 20_000


def is_system_path(path: str) -> bool:
    return _SYSTEM_PATH.match(path) is not None


def index_code_files(root_directories: Iterable[str], results_directory: str) -> dict[str, list[str]]:
    """Map each file name, module name and package name under `root_directories` to the paths that it can mean.

    A file without a suffix is included, since it may be a program. `results_directory` is not entered.
    """
    paths_by_name: defaultdict[str, list[str]] = defaultdict(list)
    pending: deque[tuple[str, tuple[str, ...]]] = deque((directory, ()) for directory in root_directories)
    visited = set()
    entry_count = 0
    while pending and entry_count < _MAX_ENTRIES:
        directory, parent_packages = pending.popleft()
        real_directory = os.path.realpath(directory)
        if real_directory in visited or is_system_path(real_directory):
            continue
        visited.add(real_directory)
        subdirectories, files = _list_directory(directory)
        entry_count += len(subdirectories) + len(files)
        if not _SKIPPED_DIRECTORY_MARKERS.isdisjoint([*subdirectories, *files]):
            continue
        packages = parent_packages
        if not _PACKAGE_MARKERS.isdisjoint(files):
            packages += (os.path.basename(directory),)
        path_prefix = os.path.join(directory, "")
        for file_name in files:
            for name in _list_reference_names(file_name, packages):
                paths_by_name[name].append(path_prefix + file_name)
        for name in subdirectories:
            path = os.path.join(directory, name)
            if not (name.startswith(".") or name in _SKIPPED_DIRECTORY_NAMES or path == results_directory):
                pending.append((path, packages))
    return dict(paths_by_name)


def _list_directory(directory: str) -> tuple[list[str], list[str]]:
    """Return the sorted names of the subdirectories and of the other entries. An unreadable `directory` has none."""
    subdirectories = []
    files = []
    try:
        with os.scandir(directory) as entries:
            for entry in islice(entries, _MAX_ENTRIES_PER_DIRECTORY):
                if _is_directory(entry):
                    subdirectories.append(entry.name)
                else:
                    files.append(entry.name)
    except OSError:
        return [], []
    return sorted(subdirectories), sorted(files)


def _is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:
        # It is a symbolic link that cannot be followed.
        return False


def _list_reference_names(file_name: str, packages: tuple[str, ...]) -> list[str]:
    """Return the names that can load `file_name`, including its `packages`, which may import it by a computed name."""
    if "." not in file_name:
        return [file_name]
    if not CODE_FILE_NAME.search(file_name):
        return []
    if module := _MODULE_FILE_NAME.fullmatch(file_name):
        return [file_name, module[1], module[1].removeprefix("lib"), *packages]
    return [file_name]
