"""Intel GPUs, through Level Zero."""

from typing import override

from faultcage.devices.sysfs import PciDevice
from faultcage.devices.vendors.interface import Environment, Vendor

#: The fixed PCI address of integrated graphics, without the domain.
_INTEGRATED_GRAPHICS_ADDRESS = ":00:02.0"


class IntelVendor(Vendor):
    backend_name = "intel"
    visibility_variable = "ZE_AFFINITY_MASK"
    environment_prefixes = ("ZE_", "SYCL_", "ONEAPI_", "UR_", "IGC_", "ONEDNN_", "DNNL_")
    pci_vendor_id = "0x8086"

    @override
    def build_cpu_only_environment(self) -> Environment:
        # An empty mask hides no GPU, so select a device that cannot exist.
        return {self.visibility_variable: "9999"}

    @override
    def is_accelerator(self, device: PciDevice) -> bool:
        if device.is_display_controller:
            return not device.address.endswith(_INTEGRATED_GRAPHICS_ADDRESS)
        # An accelerator on the root bus is a laptop processor's integrated NPU.
        is_on_root_bus = device.address.split(":")[1] == "00"
        return device.has_accelerator_class and not is_on_root_bus
