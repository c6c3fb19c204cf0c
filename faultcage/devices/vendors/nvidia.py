"""NVIDIA GPUs, through CUDA. NVML provides detection, memory usage and Xid events."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, override

from faultcage.devices import sysfs
from faultcage.devices.background import BackgroundCall
from faultcage.devices.probes import build_probe_command
from faultcage.devices.sysfs import PciDevice, format_pci_address
from faultcage.devices.vendors.interface import (
    DeviceMemory,
    Environment,
    EventSource,
    Gpu,
    IndexOrder,
    KernelLineTraits,
    MemoryMonitor,
    UnusableDriverError,
    Vendor,
)

#: An unresponsive GPU can block NVML indefinitely. A healthy host with many uninitialized GPUs takes tens of seconds.
NVML_TIMEOUT_SECONDS = 120.0
#: NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, which older versions of nvidia-ml-py lack.
_RECOVERY_ACTION_FIELD = 230
#: The suffix of the lines that represent NVML events.
_NVML_EVENT_SUFFIX = "reported by NVML"
#: Only the message text shows whether these Xids are fatal, and NVML events have no text.
_XIDS_OF_UNKNOWN_SEVERITY = (*range(144, 151), 154)

_XID_PATTERN = r"\bXid \(.*?\) ?: (?P<xid>\d+)"
#: Xid 45 reports each process that was removed from the GPU after a fault, not the process that caused the fault.
_CLEANUP_XID = "45"
_CLEANUP_CAUSE_PATTERN = r"(?P<prefix>Xid \(.*?\): )45,.*caused by previous Xid (?P<xid>\d+)"
#: An Xid that names a channel has the pid of the channel's owner. Any other has the pid that was on the CPU.
_CHANNEL_PATTERN = r"(?i)\b(channel|ChID|Ch) \(?(0x)?[0-9a-f]+\b"
#: These Xids always concern one channel.
_CHANNEL_XIDS = ("31", "43")
_EXCEPTION_XID = "13"
#: After the details of an exception, one of these Xids names the channel that raised it.
_EXCEPTION_CHANNEL_XIDS = ("13", "43")


class NvidiaVendor(Vendor):
    backend_name = "cuda"
    visibility_variable = "CUDA_VISIBLE_DEVICES"
    environment_prefixes = (
        *("CUDA_", "CUBLAS", "CUDNN_", "CUFFT_", "CUSPARSE", "CUSOLVER"),
        *("NCCL_", "NVIDIA_TF32", "NVTE_"),
    )
    device_node_patterns = ("nvidia[0-9]*", "nvidiactl", "nvhost-gpu")
    pci_vendor_id = "0x10de"
    stream_count_variable = "CUDA_DEVICE_MAX_CONNECTIONS"
    blocking_launch_variable = "CUDA_LAUNCH_BLOCKING"
    supports_compute_sanitizer = True

    @override
    def build_device_environment(self, device_ids: Sequence[str]) -> Environment:
        environment = super().build_device_environment(device_ids)
        environment["FLAGS_selected_gpus"] = None
        return environment

    @override
    def detect_devices(self) -> list[Gpu]:
        """Return the GPUs in NVML's order, which is by PCI address."""
        has_control_node = (sysfs.ROOT / "dev/nvidiactl").exists()
        # WSL has no such node, and a headless server may have none until NVML or CUDA is first used.
        if not has_control_node and not _is_nvml_installed():
            return []
        result = BackgroundCall(_query_gpus).wait_for_result(NVML_TIMEOUT_SECONDS)
        if not isinstance(result, Exception):
            return result
        if has_control_node:
            raise UnusableDriverError(
                f"The NVIDIA driver is present but cannot list its GPUs (NVML: {result}). Check `nvidia-smi`"
            )
        return []

    @override
    def is_accelerator(self, device: PciDevice) -> bool:
        return device.is_display_controller or device.has_accelerator_class

    @override
    def get_index_order(self, gpus: Sequence[Gpu], environ: Mapping[str, str]) -> IndexOrder:
        if self.visibility_variable not in environ:
            return IndexOrder(environment=(("CUDA_DEVICE_ORDER", "PCI_BUS_ID"),))
        # An inherited index must keep the meaning that it had in the parent process, so the order cannot be changed.
        if environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
            return IndexOrder()
        # CUDA's default order is fastest first, which is the PCI order if there is only one model.
        models = {gpu.model for gpu in gpus if gpu.model}
        return IndexOrder(matches_detection=len(models) <= 1)

    @override
    def is_partition_of(self, device_id: str, gpu: Gpu) -> bool:
        # Drivers before R470 name a MIG instance MIG-<GPU UUID>/<number>/<number>.
        return super().is_partition_of(device_id, gpu) or device_id.startswith(f"MIG-{gpu.uuid}/")

    @override
    def has_shared_fault_domain(self, environ: Mapping[str, str]) -> bool:
        """Return True if a CUDA process that inherits `environ` would connect to an MPS control daemon.

        NVML cannot report this: the MPS server starts only with its first client, and a container cannot see the
        daemon's process. A client locates the daemon only by its sockets, so this checks the same directory.
        """
        pipe_directory = Path(environ.get("CUDA_MPS_PIPE_DIRECTORY") or sysfs.ROOT / "tmp/nvidia-mps")
        try:
            return any(path.is_socket() or path.is_fifo() for path in pipe_directory.glob("control*"))
        except OSError:
            return False

    @override
    def get_probe_command(self, persistent: bool) -> list[str]:
        if persistent:
            return build_probe_command("cuda_context_holder.py")
        return build_probe_command("cuda_probe.py")

    @override
    def create_memory_monitor(self) -> MemoryMonitor:
        return NvmlMemoryMonitor()

    @override
    def open_event_source(self) -> EventSource:
        return XidEventSource()

    @override
    def get_kernel_line_traits(self, line: str) -> KernelLineTraits | None:
        xid_match = re.search(_XID_PATTERN, line)
        if not xid_match:
            return None
        xid = xid_match["xid"]
        if xid == _CLEANUP_XID:
            # Classify the line as the Xid that caused the cleanup, if it names one.
            signature_text = ""
            if cause_match := re.search(_CLEANUP_CAUSE_PATTERN, line):
                signature_text = f"{cause_match['prefix']}{cause_match['xid']},"
            return KernelLineTraits(signature_text, is_self_contained=True, has_reliable_pid=False, is_detail=True)
        names_channel = re.search(_CHANNEL_PATTERN, line) is not None
        # NVML reports one event for each fault, so its Xid 13 is never a detail.
        is_nvml_event = _NVML_EVENT_SUFFIX in line
        return KernelLineTraits(
            is_self_contained=True,
            has_reliable_pid=names_channel or xid in _CHANNEL_XIDS,
            is_detail=xid == _EXCEPTION_XID and not names_channel and not is_nvml_event,
            precedes_process_line=xid == _EXCEPTION_XID,
            completes_details=xid in _EXCEPTION_CHANNEL_XIDS,
        )


class NvmlMemoryMonitor:
    """Implements `MemoryMonitor` with NVML."""

    def __init__(self) -> None:
        import pynvml

        pynvml.nvmlInit()
        self._nvml = pynvml

    def measure_memory(self, physical_id: str) -> DeviceMemory | None:
        try:
            handle = self._nvml.nvmlDeviceGetHandleByUUID(physical_id)
            free_mb = _query_free_mb(self._nvml, handle)
        except self._nvml.NVMLError:
            return None
        used_mb_by_pid = {}
        with suppress(self._nvml.NVMLError):
            for process in self._nvml.nvmlDeviceGetComputeRunningProcesses(handle):
                if process.usedGpuMemory is not None:
                    used_mb_by_pid[process.pid] = process.usedGpuMemory >> 20
        return DeviceMemory(free_mb, used_mb_by_pid)

    def close(self) -> None:
        self._nvml.nvmlShutdown()


class XidEventSource:
    """Implements `EventSource` with NVML's Xid events, which need no privileges but identify no process."""

    description = "NVML's Xid events"
    position = ""

    def __init__(self) -> None:
        import pynvml

        self.error_message = ""
        self._nvml = pynvml
        self._event_set = None
        #: Handles are pointers, which compare equal only as bytes. A lost GPU can no longer report its address.
        self._pci_address_by_handle: dict[bytes, str] = {}
        try:
            pynvml.nvmlInit()
            self._event_set = pynvml.nvmlEventSetCreate()
            for gpu_index in range(pynvml.nvmlDeviceGetCount()):
                self._register_gpu(gpu_index)
        except pynvml.NVMLError as error:
            self.error_message = f"NVML reports no Xid events: {error}"
        if not self._pci_address_by_handle:
            self.close()
            raise OSError(0, self.error_message or "NVML lists no GPU")

    def _register_gpu(self, gpu_index: int) -> None:
        """Subscribe to the Xid events of GPU `gpu_index`, and set `error_message` if some can be missed."""
        try:
            handle = self._nvml.nvmlDeviceGetHandleByIndex(gpu_index)
            pci_address = _query_pci_address(self._nvml, handle)
            self._nvml.nvmlDeviceRegisterEvents(handle, self._nvml.nvmlEventTypeXidCriticalError, self._event_set)
        except self._nvml.NVMLError as error:
            self.error_message = f"NVML reports no Xid events for GPU {gpu_index}: {error}"
            return
        self._pci_address_by_handle[bytes(handle)] = pci_address
        # Only a privileged process receives the events of a MIG instance.
        if _is_mig_enabled(self._nvml, handle):
            self.error_message = f"NVML may report no Xid events for GPU {gpu_index}, which has MIG instances"

    def read_lines(self) -> list[str]:
        lines: list[str] = []
        while True:
            try:
                event = self._nvml.nvmlEventSetWait_v2(self._event_set, 0)
            except self._nvml.NVMLError as error:
                if error.value != self._nvml.NVML_ERROR_TIMEOUT:
                    self.error_message = f"cannot read NVML's Xid events: {error}"
                return lines
            lines.append(self._format_event(event.device, xid=event.eventData))

    def _format_event(self, handle: Any, xid: int) -> str:
        """Return the line that the driver would write to the kernel log for `xid` on the GPU `handle`."""
        pci_address = self._pci_address_by_handle.get(bytes(handle), "unknown")
        line = f"NVRM: Xid (PCI:{pci_address}): {xid}, "
        if xid in _XIDS_OF_UNKNOWN_SEVERITY and not self._may_need_recovery(handle):
            line += "Nonfatal, "
        return line + _NVML_EVENT_SUFFIX

    def _may_need_recovery(self, handle: object) -> bool:
        """Return False only if NVML confirms that the GPU `handle` needs no recovery action."""
        try:
            [action] = self._nvml.nvmlDeviceGetFieldValues(handle, [_RECOVERY_ACTION_FIELD])
        except self._nvml.NVMLError:
            return True
        return bool(action.nvmlReturn != self._nvml.NVML_SUCCESS or action.value.uiVal != 0)

    def close(self) -> None:
        if self._event_set is not None:
            with suppress(self._nvml.NVMLError):
                self._nvml.nvmlEventSetFree(self._event_set)
        with suppress(self._nvml.NVMLError):
            self._nvml.nvmlShutdown()


def _is_nvml_installed() -> bool:
    """Return True if the NVML library can be loaded. This avoids importing pynvml on a host without it."""
    import ctypes

    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    return True


def _query_gpus() -> list[Gpu]:
    import pynvml

    pynvml.nvmlInit()
    try:
        return [_query_gpu(pynvml, gpu_index) for gpu_index in range(pynvml.nvmlDeviceGetCount())]
    finally:
        # A GPU cannot be reset while any process has it open.
        pynvml.nvmlShutdown()


def _query_gpu(nvml: Any, gpu_index: int) -> Gpu:
    """Return GPU `gpu_index`. A property that `nvml` does not report has its default value."""
    try:
        handle = nvml.nvmlDeviceGetHandleByIndex(gpu_index)
        uuid = nvml.nvmlDeviceGetUUID(handle)
        model = nvml.nvmlDeviceGetName(handle)
    except nvml.NVMLError:
        # A lost GPU keeps its index. Its failed probe will retire it, and the other GPUs remain usable.
        return Gpu(physical_id=f"nvidia-{gpu_index}")
    pci_address = ""
    with suppress(nvml.NVMLError):
        pci_address = _query_pci_address(nvml, handle)
    mig_uuids = _query_mig_uuids(nvml, handle)
    free_mb_by_uuid = {}
    for device_uuid in (uuid, *mig_uuids):
        with suppress(nvml.NVMLError):  # A GPU that uses host memory does not report it.
            free_mb_by_uuid[device_uuid] = _query_free_mb(nvml, nvml.nvmlDeviceGetHandleByUUID(device_uuid))
    is_exclusive = False
    with suppress(nvml.NVMLError):
        is_exclusive = nvml.nvmlDeviceGetComputeMode(handle) != nvml.NVML_COMPUTEMODE_DEFAULT
    driver_version = ""
    with suppress(nvml.NVMLError):
        driver_version = nvml.nvmlSystemGetDriverVersion()
    return Gpu(
        physical_id=uuid,
        pci_address=pci_address,
        model=model,
        uuid=uuid,
        partition_uuids=mig_uuids,
        free_mb_by_uuid=free_mb_by_uuid,
        is_exclusive=is_exclusive,
        driver_version=driver_version,
    )


def _query_mig_uuids(nvml: Any, handle: object) -> tuple[str, ...]:
    if not _is_mig_enabled(nvml, handle):
        return ()
    uuids = []
    with suppress(nvml.NVMLError):
        for instance_index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
            with suppress(nvml.NVMLError):  # No instance has this index.
                instance_handle = nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, instance_index)
                uuids.append(nvml.nvmlDeviceGetUUID(instance_handle))
    return tuple(uuids)


def _is_mig_enabled(nvml: Any, handle: object) -> bool:
    try:
        current_mode, _pending_mode = nvml.nvmlDeviceGetMigMode(handle)
    except nvml.NVMLError:  # Most models do not support MIG.
        return False
    return bool(current_mode == nvml.NVML_DEVICE_MIG_ENABLE)


def _query_pci_address(nvml: Any, handle: object) -> str:
    pci_info = nvml.nvmlDeviceGetPciInfo(handle)
    return format_pci_address(pci_info.domain, pci_info.bus, pci_info.device)


def _query_free_mb(nvml: Any, handle: object) -> int:
    return int(nvml.nvmlDeviceGetMemoryInfo(handle).free) >> 20
