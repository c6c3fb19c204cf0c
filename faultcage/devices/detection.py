"""Detection of this host's accelerators."""

from typing import NamedTuple

from faultcage.devices import sysfs
from faultcage.devices.background import BackgroundCall
from faultcage.devices.sysfs import PciDevice
from faultcage.devices.vendors.interface import Gpu, UnusableDriverError, Vendor
from faultcage.devices.vendors.registry import iterate_vendors
from faultcage.util.errors import SetupError

#: The timeout of `Vendor.detect_devices`, which can block in the driver of an unresponsive device.
DETECTION_TIMEOUT_SECONDS = 150.0
#: Device nodes that no single vendor module covers: WSL's GPU, the kernel's accelerator class and AWS Neuron.
_GENERIC_NODE_PATTERNS = ("dxg", "accel*", "neuron*")


class Detection(NamedTuple):
    """A vendor whose driver is present on this host."""

    vendor: Vendor
    gpus: list[Gpu]
    #: The reason that the driver cannot list its GPUs; empty if it listed them.
    error_message: str = ""


def detect_any_vendor() -> Detection | None:
    """Return the detection of the first vendor whose hardware is present, or None if there is none."""
    for vendor in iterate_vendors():
        if detection := detect_vendor(vendor):
            return detection
    return None


def detect_vendor(vendor: Vendor) -> Detection | None:
    """Return the GPUs or the driver error of `vendor`, or None if its hardware is not detected."""
    if not vendor.supports_detection:
        return None
    result = BackgroundCall(vendor.detect_devices).wait_for_result(DETECTION_TIMEOUT_SECONDS)
    if isinstance(result, UnusableDriverError):
        return Detection(vendor, gpus=[], error_message=str(result))
    if isinstance(result, Exception):
        raise SetupError(
            f"Device detection failed for backend {vendor.backend_name!r}: {type(result).__name__}: {result}."
        ) from result
    if not result:
        return None
    return Detection(vendor, result)


def find_accelerator_evidence() -> str:
    """Describe a device node or PCI device of any accelerator, usable or not. Return "" if there is none."""
    vendors = list(iterate_vendors())
    vendor_node_patterns = [pattern for vendor in vendors for pattern in vendor.device_node_patterns]
    for pattern in (*vendor_node_patterns, *_GENERIC_NODE_PATTERNS):
        if node_paths := sorted((sysfs.ROOT / "dev").glob(pattern)):
            return f"/{node_paths[0].relative_to(sysfs.ROOT)}"
    for device in sysfs.list_pci_devices():
        if _is_accelerator(device, vendors):
            return f"PCI device {device.address} (vendor {device.vendor_id})"
    return ""


def _is_accelerator(device: PciDevice, vendors: list[Vendor]) -> bool:
    """Classify `device` with the `vendors` that have its vendor ID, or by its PCI class if none does."""
    matching_vendors = [vendor for vendor in vendors if vendor.pci_vendor_id == device.vendor_id]
    if not matching_vendors:
        return device.has_accelerator_class
    return any(vendor.is_accelerator(device) for vendor in matching_vendors)
