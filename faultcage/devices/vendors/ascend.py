"""Huawei Ascend NPUs."""

from collections.abc import Sequence
from typing import override

from faultcage.devices.vendors.interface import Environment, Vendor


class AscendVendor(Vendor):
    backend_name = "ascend"
    backend_aliases = ("npu",)
    visibility_variable = "ASCEND_RT_VISIBLE_DEVICES"
    environment_prefixes = ("ASCEND_", "HCCL_")
    device_node_patterns = ("davinci[0-9]*",)
    blocking_launch_variable = "ASCEND_LAUNCH_BLOCKING"

    @override
    def build_device_environment(self, device_ids: Sequence[str]) -> Environment:
        # The runtime requires ascending numeric order.
        sorted_ids = sorted(device_ids, key=lambda device_id: (len(device_id), device_id))
        environment = super().build_device_environment(sorted_ids)
        environment["ASCEND_DEVICE_ID"] = None
        return environment
