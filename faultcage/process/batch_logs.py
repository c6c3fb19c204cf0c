"""Splitting the output of a batch into one log for each test, as the output arrives."""

import re
from collections.abc import Mapping

from faultcage.process.terminal import Capture
from faultcage.util.masking import Masker

#: An unfinished line may be the start of a boundary, so up to this much of it is withheld.
_MAX_BOUNDARY_BYTES = 2**14


class BatchCapture(Capture):
    """Captures all output of a batch, and copies the part after each test's boundary to that test's log.

    `boundary_pattern` is as in `Launch`, and `log_paths` has the log for each test's boundary. The output before the
    first boundary, or after one that starts no test, such as a suite's, goes to the log of the next test.
    """

    def __init__(self, boundary_pattern: bytes, log_paths: Mapping[str, str], masker: Masker) -> None:
        super().__init__()
        #: Every boundary in the output. A test can print false ones, so the driver checks them against the report.
        self.boundaries: list[str] = []
        self._boundary_pattern = re.compile(boundary_pattern)
        self._log_paths = log_paths
        self._test_masker = masker
        self._test_capture = Capture(keeps_distinct_lines=False)
        self._is_test_log_open = False
        self._unfinished_line = b""

    def write(self, data: bytes) -> None:
        super().write(data)
        data = self._unfinished_line + data
        split_offset = max(data.rfind(b"\n") + 1, len(data) - _MAX_BOUNDARY_BYTES)
        self._unfinished_line = data[split_offset:]
        self._split_at_boundaries(data[:split_offset])

    def close(self) -> bytes:
        self._split_at_boundaries(self._unfinished_line)
        self._test_capture.close()
        return super().close()

    def _split_at_boundaries(self, data: bytes) -> None:
        start_offset = 0
        for match in self._boundary_pattern.finditer(data):
            self._test_capture.write(data[start_offset : match.start()])
            start_offset = match.start()
            self._start_section(match[match.lastindex or 0].decode(errors="replace"))
        self._test_capture.write(data[start_offset:])

    def _start_section(self, boundary: str) -> None:
        """Close the current test's log, and open that of the test that `boundary` starts, if it starts one."""
        self.boundaries.append(boundary)
        if self._is_test_log_open:
            self._test_capture.close()
            self._test_capture = Capture(keeps_distinct_lines=False)
        self._is_test_log_open = boundary in self._log_paths
        if self._is_test_log_open:
            self._test_capture.open_log(self._log_paths[boundary], self._test_masker)
