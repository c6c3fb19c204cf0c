"""The files that plugins and conftests write as a session ends, which every process would overwrite."""

from __future__ import annotations

import fcntl
import hashlib
import os
import shutil
import sys
import traceback
from pathlib import Path
from typing import Any, Callable, Collection

from .job import ORIGINAL_PATH_FILE, SESSION_FILES_DIRECTORY

#: These write caches and temporary files, and no results.
_CACHE_WRITERS = ("_pytest.cacheprovider", "_pytest.assertion.rewrite", "importlib", "tempfile")


def get_package_name(module_name: str) -> str:
    """Return the top-level package of `module_name`, or `module_name` itself if it is one of pytest's own plugins."""
    if module_name.startswith("_pytest."):
        return module_name
    return module_name.partition(".")[0]


class _WriteWatcher:
    """Calls `on_write` with the path of each file that is about to be replaced, unless by `ignored_packages`."""

    def __init__(self, on_write: Callable[[Path], None], ignored_packages: Collection[str]) -> None:
        self._on_write = on_write
        self._ignored_packages = {*ignored_packages, *_CACHE_WRITERS}
        self._pid: int | None = os.getpid()
        sys.addaudithook(self._handle_event)

    def stop_watching(self) -> None:
        self._pid = None  # An audit hook cannot be removed.

    def _handle_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & os.O_TRUNC:
            target = arguments[0]
        elif event == "os.rename":
            target = arguments[1]
        else:
            return
        if self._pid != os.getpid() or isinstance(target, int):
            return
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if get_package_name(frame.f_globals.get("__name__") or "") in self._ignored_packages:
                return
        path = Path(os.path.abspath(os.fsdecode(target)))
        if not path.as_posix().startswith(("/dev/", "/proc/", "/sys/")):
            self._on_write(path)


class SessionFileArchiver:
    """Copies to `directory` each file that this process writes from now on, unless `ignored_packages` write it."""

    def __init__(self, directory: Path, ignored_packages: Collection[str]) -> None:
        self._directory = directory / SESSION_FILES_DIRECTORY
        self._paths: set[Path] = set()
        self._lock_descriptor: int | None = None
        self._watcher = _WriteWatcher(self._add_path, ignored_packages)

    def copy_files(self) -> None:
        """Copy the files that have been written, and let other processes write them."""
        self._watcher.stop_watching()
        for path in filter(os.path.isfile, self._paths):
            path_bytes = os.fsencode(path)
            copy_directory = self._directory / f"{hashlib.sha256(path_bytes).hexdigest()[:8]}-{path.name[-100:]}"
            copy_directory.mkdir(exist_ok=True)
            (copy_directory / ORIGINAL_PATH_FILE).write_bytes(path_bytes)
            shutil.copyfile(path, copy_directory / f"{os.getpid()}-{os.urandom(2).hex()}{path.suffix}")
        if self._lock_descriptor is not None:
            os.close(self._lock_descriptor)

    def _add_path(self, path: Path) -> None:
        self._paths.add(path)
        if self._lock_descriptor is None:
            # No other process may replace the file before it is copied.
            self._directory.mkdir(parents=True, exist_ok=True)
            self._lock_descriptor = os.open(self._directory / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
            fcntl.lockf(self._lock_descriptor, fcntl.LOCK_EX)


class SessionFileProtector:
    """Restores each existing file that this process replaces from now on, unless `ignored_packages` replace it."""

    def __init__(self, ignored_packages: Collection[str]) -> None:
        self._contents_by_path: dict[Path, bytes] = {}
        self._watcher = _WriteWatcher(self._save_content, ignored_packages)

    def restore_files(self) -> None:
        self._watcher.stop_watching()
        for path, content in self._contents_by_path.items():
            path.write_bytes(content)

    def _save_content(self, path: Path) -> None:
        if path not in self._contents_by_path and os.path.isfile(path):
            self._contents_by_path[path] = path.read_bytes()
