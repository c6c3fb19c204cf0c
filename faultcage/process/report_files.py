"""Telling the report files that a command wrote from those that were there before it started."""

import contextlib
import os
import time

from faultcage.util.files import find_xml_files

#: File timestamps come from a clock that advances only at each timer interrupt.
_TIMESTAMP_RESOLUTION_SECONDS = 0.02

#: The inode number, the size, and the times of the last modification and status change.
type _FileVersion = tuple[int, int, int, int]


class ReportFileWatcher:
    """Records the files that `pattern` names in `cwd` before a command starts. It changes none of them."""

    def __init__(self, cwd: str, pattern: str) -> None:
        self._cwd = cwd
        self._pattern = pattern
        self._earlier_versions = self._read_versions()
        if self._earlier_versions:
            # A file that was written just now must get a later timestamp when the command writes it again.
            time.sleep(_TIMESTAMP_RESOLUTION_SECONDS)

    def classify_files(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Return the paths of the files that were written since this object was created, and of the others."""
        written_paths = []
        stale_paths = []
        for path, version in self._read_versions().items():
            if version == self._earlier_versions.get(path):
                stale_paths.append(path)
            else:
                written_paths.append(path)
        return tuple(written_paths), tuple(stale_paths)

    def _read_versions(self) -> dict[str, _FileVersion]:
        versions = {}
        for path in find_xml_files(self._cwd, self._pattern):
            with contextlib.suppress(OSError):
                status = os.stat(path)
                versions[path] = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        return versions
