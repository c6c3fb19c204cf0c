"""Kunlun XPUs."""

from collections.abc import Sequence
from typing import override

from faultcage.devices.sysfs import PciDevice
from faultcage.devices.vendors.interface import Environment, Vendor, format_relative_indices


class KunlunVendor(Vendor):
    backend_name = "xpu"
    backend_aliases = ()
    visibility_variable = "XPU_VISIBLE_DEVICES"
    selector_variables = ("FLAGS_selected_xpus",)
    environment_prefixes = ("XPU_",)
    device_node_patterns = ("xpu[0-9]*",)
    pci_vendor_id = "0x1d22"

    @override
    def build_device_environment(self, device_ids: Sequence[str]) -> Environment:
        environment = super().build_device_environment(device_ids)
        environment["FLAGS_selected_xpus"] = format_relative_indices(device_ids)
        return environment

    @override
    def is_accelerator(self, device: PciDevice) -> bool:
        return device.has_accelerator_class or not device.is_display_controller
