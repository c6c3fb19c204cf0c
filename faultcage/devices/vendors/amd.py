"""AMD GPUs, through ROCm. Detection reads the kernel's KFD topology."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import override

from faultcage.devices import sysfs
from faultcage.devices.probes import build_probe_command
from faultcage.devices.sysfs import PciDevice, format_pci_address, read_attribute
from faultcage.devices.vendors.interface import Environment, Gpu, UnusableDriverError, Vendor, format_relative_indices

#: The ES1000 and the Rage XL, which only drive a server's console.
_CONSOLE_DEVICE_IDS = {"0x515e", "0x4752"}


class AmdVendor(Vendor):
    backend_name = "rocm"
    visibility_variable = "ROCR_VISIBLE_DEVICES"
    selector_variables = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
    environment_prefixes = ("HIP_", "HIPBLAS", "HSA_", "ROCR_", "ROCM_", "ROCBLAS_", "AMD_", "MIOPEN_", "RCCL_", "GPU_")
    device_node_patterns = ("kfd",)
    pci_vendor_id = "0x1002"
    blocking_launch_variable = "HIP_LAUNCH_BLOCKING"

    @override
    def build_device_environment(self, device_ids: Sequence[str]) -> Environment:
        environment = super().build_device_environment(device_ids)
        environment["FLAGS_selected_gpus"] = None
        # Ray refuses to start if ROCR_VISIBLE_DEVICES is set and HIP_VISIBLE_DEVICES is not.
        environment["HIP_VISIBLE_DEVICES"] = format_relative_indices(device_ids)
        return environment

    @override
    def build_cpu_only_environment(self) -> Environment:
        return {self.visibility_variable: "", "HIP_VISIBLE_DEVICES": ""}

    @override
    def detect_devices(self) -> list[Gpu]:
        """Return the GPUs in ROCr's order: the compute nodes of the KFD topology that this process can open."""
        kfd_path = sysfs.ROOT / "dev/kfd"
        if not kfd_path.exists():
            return []
        gpus = []
        denied_path = None
        node_directories = sysfs.ROOT.glob("sys/class/kfd/kfd/topology/nodes/[0-9]*")
        for node_directory in sorted(node_directories, key=lambda directory: int(directory.name)):
            properties = _read_node_properties(node_directory)
            render_path = sysfs.ROOT / f"dev/dri/renderD{properties.get('drm_render_minor')}"
            if not properties.get("simd_count") or not render_path.exists():
                continue
            denied_paths = [path for path in (kfd_path, render_path) if not os.access(path, os.R_OK | os.W_OK)]
            if denied_paths:
                denied_path = denied_paths[0]
            else:
                gpus.append(_create_gpu(properties))
        if denied_path and not gpus:
            raise UnusableDriverError(
                f"An AMD GPU is present, but permission to open {denied_path} is denied. Join the group that owns it"
            )
        return gpus

    @override
    def is_accelerator(self, device: PciDevice) -> bool:
        if device.is_display_controller:
            return device.device_id not in _CONSOLE_DEVICE_IDS
        return device.has_accelerator_class

    @override
    def get_probe_command(self, persistent: bool) -> list[str] | None:
        if persistent:
            return None
        return build_probe_command("hip_probe.py")


def _read_node_properties(node_directory: Path) -> dict[str, int]:
    """Return the integer properties of a topology node. The kernel denies the read for a GPU outside the cgroup."""
    properties = {}
    for line in read_attribute(node_directory / "properties").splitlines():
        fields = line.split()
        if len(fields) == 2 and fields[1].isdecimal():
            properties[fields[0]] = int(fields[1])
    return properties


def _create_gpu(properties: dict[str, int]) -> Gpu:
    """Return the GPU that a topology node's `properties` describe."""
    location_id = properties.get("location_id", 0)
    pci_address = format_pci_address(properties.get("domain", 0), bus=location_id >> 8, device=(location_id >> 3) & 31)
    # The partitions of one GPU differ only in the function number.
    function_number = location_id & 7
    uuid = ""
    if unique_id := properties.get("unique_id"):
        uuid = f"GPU-{unique_id:016x}"
    return Gpu(
        physical_id=f"amd-{pci_address}.{function_number}",
        pci_address=pci_address,
        model=_format_architecture(properties.get("gfx_target_version", 0)),
        uuid=uuid,
        driver_version=read_attribute(sysfs.ROOT / "sys/module/amdgpu/version"),
    )


def _format_architecture(target_version: int) -> str:
    """Return the name of `target_version`, such as `gfx90a` for 90010, or an empty string for 0."""
    if not target_version:
        return ""
    major = target_version // 10000
    minor = target_version // 100 % 100
    stepping = target_version % 100
    return f"gfx{major}{minor:x}{stepping:x}"
