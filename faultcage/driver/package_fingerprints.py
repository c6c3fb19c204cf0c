"""The fingerprints of installed packages. They are cached, since reading a whole framework delays the first test."""

import contextlib
import hashlib
import json
import os
import re
import time
from pathlib import Path
from typing import NamedTuple

from faultcage.driver.fingerprints import combine_fingerprints, compute_fingerprint
from faultcage.util.files import replace_file

_CACHE_FILE_NAME = ".package-fingerprints.json"
_PACKAGE_FILE_NAME = re.compile(r"\.(py|so(\.\d+)*)$")
_VARIABLE_LOOKUP = re.compile(rb"""env[^\n"']{1,12}["'](\w+)["']""")
#: A file that changed more recently could change again without getting a different timestamp.
_MIN_CACHED_AGE_SECONDS = 2
#: A smaller package is read faster than the cache is written.
_MIN_CACHED_FILE_COUNT = 100


class PackageFingerprint(NamedTuple):
    fingerprint: str
    #: The environment variables that the package's Python code reads.
    variable_names: list[str]


class PackageFingerprinter:
    """Caches in `results_directory`. An entry is valid while no file's inode, size or change time differs.

    The change time is set by the kernel on every write, and unlike the modification time it cannot be restored.
    `use_timestamps` is passed to `compute_fingerprint`.
    """

    def __init__(self, results_directory: Path, use_timestamps: bool) -> None:
        self._cache_path = results_directory / _CACHE_FILE_NAME
        self._use_timestamps = use_timestamps
        #: By package path, the digest of its files' metadata and its fingerprint at that time.
        self._entries: dict[str, tuple[str, PackageFingerprint]] = {}
        self._has_new_entries = False
        # A missing or damaged cache only costs time.
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
            stored_entries = json.loads(self._cache_path.read_bytes()).items()
            self._entries = {path: (digest, PackageFingerprint(*fields)) for path, (digest, fields) in stored_entries}

    def fingerprint_package(self, package_path: str) -> PackageFingerprint:
        """Return the fingerprint of the code in the directory or module `package_path`."""
        max_change_time = time.time() - _MIN_CACHED_AGE_SECONDS
        statuses = _stat_code_files(package_path)
        metadata = [(path, status.st_ino, status.st_size, status.st_ctime_ns) for path, status in statuses.items()]
        digest = hashlib.sha256(ascii((self._use_timestamps, metadata)).encode()).hexdigest()
        if package_path in self._entries and self._entries[package_path][0] == digest:
            return self._entries[package_path][1]
        result = self._read_package(package_path, list(statuses))
        is_settled = all(status.st_ctime < max_change_time for status in statuses.values())
        if is_settled and len(statuses) >= _MIN_CACHED_FILE_COUNT:
            self._entries[package_path] = (digest, result)
            self._has_new_entries = True
        return result

    def save_cache(self) -> None:
        if self._has_new_entries:
            with contextlib.suppress(OSError):
                replace_file(self._cache_path, json.dumps(self._entries).encode())

    def _read_package(self, package_path: str, file_paths: list[str]) -> PackageFingerprint:
        """Compute the fingerprint of `package_path` from the content of `file_paths`."""
        fingerprints = []
        variable_names: set[str] = set()
        for path in file_paths:
            fingerprint = compute_fingerprint(path, self._use_timestamps)
            fingerprints.append((path.removeprefix(package_path), fingerprint))
            if fingerprint and path.endswith(".py"):
                variable_names.update(map(os.fsdecode, _VARIABLE_LOOKUP.findall(Path(path).read_bytes())))
        return PackageFingerprint(combine_fingerprints(fingerprints), sorted(variable_names))


def _stat_code_files(package_path: str) -> dict[str, os.stat_result]:
    """Return the status of each module and library in `package_path`, by path."""
    paths = [package_path]
    for directory, subdirectories, file_names in os.walk(package_path):
        subdirectories[:] = [name for name in subdirectories if name != "__pycache__"]
        paths += [f"{directory}/{name}" for name in file_names]
    statuses = {}
    for path in sorted(filter(_PACKAGE_FILE_NAME.search, paths)):
        try:
            statuses[path] = os.stat(path)
        except OSError:
            # A dangling symbolic link is part of the fingerprint too.
            with contextlib.suppress(OSError):
                statuses[path] = os.lstat(path)
    return statuses
