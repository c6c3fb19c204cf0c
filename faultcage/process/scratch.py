"""A supervisor's private directory: the TEST_TMPDIR of its tests, and the file that a test reports in."""

import contextlib
import os
import shutil
import tempfile

#: More of a report is left unread, which leaves the test without a verdict.
_MAX_REPORT_BYTES = 2**29


class ScratchDirectory:
    """A forked test has its fork server's variables, so TEST_TMPDIR keeps its path and is emptied between tests."""

    def __init__(self, supervisor_id: str) -> None:
        self._root = get_scratch_path(supervisor_id)
        os.mkdir(self._root, 0o700)
        self.report_path = f"{self._root}/report"
        self.rank_directory = f"{self._root}/ranks"
        self._test_directory = f"{self._root}/tmp"
        os.mkdir(self._test_directory)
        os.environ["TEST_TMPDIR"] = self._test_directory

    def list_test_directory(self) -> frozenset[str]:
        """Return the names in TEST_TMPDIR, which is created again if a test has removed or replaced it."""
        with contextlib.suppress(OSError):
            if not os.path.islink(self._test_directory):
                return frozenset(os.listdir(self._test_directory))
        remove_path(self._test_directory)
        os.makedirs(self._test_directory, 0o700, exist_ok=True)
        return frozenset()

    def clear_test_directory(self, kept_names: frozenset[str]) -> None:
        for name in self.list_test_directory() - kept_names:
            remove_path(f"{self._test_directory}/{name}")

    def take_report(self) -> bytes:
        """Remove the report file and return its content, which is empty if the test wrote none."""
        try:
            with open(self.report_path, "rb") as report_file:
                os.unlink(self.report_path)
                return report_file.read(min(os.fstat(report_file.fileno()).st_size, _MAX_REPORT_BYTES))
        except FileNotFoundError:
            return b""

    def close(self) -> None:
        remove_path(self._root)


def get_scratch_path(supervisor_id: str) -> str:
    """Return the directory of `supervisor_id`. The driver uses it to remove what a killed supervisor leaves."""
    parent_directory = os.environ.get("TEST_TMPDIR", "")
    if not os.path.isdir(parent_directory):
        parent_directory = tempfile.gettempdir()
    return os.path.abspath(f"{parent_directory}/faultcage-{supervisor_id}")


def remove_path(path: str) -> None:
    """Remove the file or directory tree at `path`, without following symbolic links."""
    if os.path.islink(path) or not os.path.isdir(path):
        with contextlib.suppress(OSError):
            os.unlink(path)
        return
    with contextlib.suppress(OSError):
        # A test may leave read-only directories.
        os.chmod(path, 0o700)
        for parent_directory, directory_names, _ in os.walk(path):
            for name in directory_names:
                directory = f"{parent_directory}/{name}"
                if not os.path.islink(directory):
                    os.chmod(directory, 0o700)
    shutil.rmtree(path, ignore_errors=True)
