"""Google TPUs."""

from collections.abc import Sequence
from typing import override

from faultcage.devices.sysfs import PciDevice
from faultcage.devices.vendors.interface import Environment, Vendor

_TPU_DEVICE_IDS = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}
_BOUNDS_BY_CHIP_COUNT = {4: "2,2,1", 8: "2,4,1"}


class GoogleVendor(Vendor):
    backend_name = "tpu"
    backend_aliases = ()
    visibility_variable = "TPU_VISIBLE_CHIPS"
    environment_prefixes = ("TPU_", "LIBTPU_")
    pci_vendor_id = "0x1ae0"

    @override
    def build_device_environment(self, device_ids: Sequence[str]) -> Environment:
        chip_count = len(device_ids)
        environment = super().build_device_environment(device_ids)
        environment["TPU_CHIPS_PER_PROCESS_BOUNDS"] = _BOUNDS_BY_CHIP_COUNT.get(chip_count, f"1,{chip_count},1")
        environment["TPU_PROCESS_BOUNDS"] = "1,1,1"
        # Without this, libtpu acquires one lock for the entire host.
        environment["ALLOW_MULTIPLE_LIBTPU_LOAD"] = "true"
        return environment

    @override
    def is_accelerator(self, device: PciDevice) -> bool:
        return device.device_id in _TPU_DEVICE_IDS
