"""Access to /dev and /sys, and the PCI devices that /sys lists."""

from pathlib import Path
from typing import NamedTuple

#: The directory that contains `dev` and `sys`. Read it as `sysfs.ROOT`, because tests replace it.
ROOT = Path("/")


class PciDevice(NamedTuple):
    """A PCI function. The IDs and the class code are hexadecimal strings, such as `0x10de`."""

    #: In the form `0000:3b:00.0`.
    address: str
    vendor_id: str
    device_id: str
    class_code: str

    @property
    def is_display_controller(self) -> bool:
        return self.class_code.startswith("0x03")

    @property
    def has_accelerator_class(self) -> bool:
        """Whether the class is "3D controller" or "processing accelerator"."""
        return self.class_code.startswith(("0x0302", "0x12"))


def list_pci_devices() -> list[PciDevice]:
    """Return all PCI devices, sorted by address."""
    return [
        PciDevice(
            address=directory.name,
            vendor_id=read_attribute(directory / "vendor"),
            device_id=read_attribute(directory / "device"),
            class_code=read_attribute(directory / "class"),
        )
        for directory in sorted(ROOT.glob("sys/bus/pci/devices/*"))
    ]


def format_pci_address(domain: int, bus: int, device: int) -> str:
    """Return the canonical form of a PCI address. It omits the function number, which Xid messages lack."""
    return f"{domain:04x}:{bus:02x}:{device:02x}"


def read_attribute(path: Path) -> str:
    """Return the stripped content of the file `path`, or an empty string if it cannot be read."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
