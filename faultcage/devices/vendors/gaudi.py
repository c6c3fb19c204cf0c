"""Intel Gaudi accelerators."""

from collections.abc import Sequence
from typing import override

from faultcage.devices.vendors.interface import Environment, Vendor


class GaudiVendor(Vendor):
    backend_name = "gaudi"
    backend_aliases = ("hpu",)
    visibility_variable = "HABANA_VISIBLE_MODULES"
    environment_prefixes = ("HABANA_", "PT_HPU_")

    @override
    def build_device_environment(self, device_ids: Sequence[str]) -> Environment:
        environment = super().build_device_environment(device_ids)
        if len(device_ids) == 1:
            # Without a module ID, the PyTorch bridge acquires any free card.
            environment["HLS_MODULE_ID"] = device_ids[0]
        else:
            # Each rank selects its own module.
            environment["HLS_MODULE_ID"] = None
        return environment

    @override
    def build_cpu_only_environment(self) -> Environment:
        # An empty list hides no card, so select a module that cannot exist.
        return self.build_device_environment(["9999"])
