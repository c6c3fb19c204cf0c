"""The faults that the kernel logs during a run."""

from pathlib import Path

from faultcage.devices.hardware import Hardware
from faultcage.devices.kernel_events import FaultParser, KernelFault
from faultcage.devices.log_sources import FileSource, KmsgSource, is_kmsg
from faultcage.devices.signatures import Signatures
from faultcage.devices.vendors.interface import EventSource, Vendor

__all__ = ["KernelFault", "KernelLog"]

KMSG_PATH = Path("/dev/kmsg")


class KernelLog:
    """Follows `path` if it is not None, else /dev/kmsg, else the event source of the vendor of `hardware`.

    Reading starts at the end of the log, or at `start_position`, the `position` of an earlier reader of the same log.
    """

    def __init__(self, path: Path | None, hardware: Hardware, signatures: Signatures, start_position: str = "") -> None:
        self._parser = FaultParser(signatures, hardware.backend)
        self._source: EventSource | None = None
        self._error_message = ""
        #: Whether the source is the vendor's. It keeps the devices open, which prevents a reset.
        self.keeps_devices_open = False
        self._open_log_file(path, start_position)
        if self._source is None and path is None and (vendor := hardware.get_vendor_with_driver()):
            self._open_vendor_source(vendor)
        #: The description of the source; empty if none could be opened.
        self.source_description = ""
        if self._source is not None:
            self.source_description = self._source.description

    def _open_log_file(self, path: Path | None, start_position: str) -> None:
        log_path = path or KMSG_PATH
        try:
            if path is None or is_kmsg(path):
                self._source = KmsgSource(log_path, start_position)
            else:
                self._source = FileSource(log_path, start_position)
        except OSError as error:
            self._error_message = f"cannot read {log_path}: {error.strerror}"

    def _open_vendor_source(self, vendor: Vendor) -> None:
        try:
            self._source = vendor.open_event_source()
        except OSError as error:
            self._error_message += f", and {error.strerror or error}"
        if self._source is not None:
            self._error_message = ""
            self.keeps_devices_open = True

    @property
    def error_message(self) -> str:
        """The reason that faults may have been missed; empty if there is none."""
        if self._error_message or self._source is None:
            return self._error_message
        return self._source.error_message

    @property
    def position(self) -> str:
        """A cursor from which a later reader can resume; empty if the source is closed or cannot be read again."""
        if self._source is None:
            return ""
        return self._source.position

    def read_faults(self) -> list[KernelFault]:
        """Return the faults that were logged since the previous call, or since opening, without blocking."""
        if self._source is None:
            return []
        try:
            lines = self._source.read_lines()
        except OSError as error:
            self._error_message = f"cannot read {self.source_description}: {error.strerror or error}"
            return []
        return self._parser.parse_lines(lines)

    def close(self) -> None:
        """Close the source, and keep its error message."""
        if self._source is not None:
            self._error_message = self.error_message
            self._source.close()
            self._source = None
