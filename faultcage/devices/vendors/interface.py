"""The interface that a hardware vendor implements. docs/devices.md explains how to add a vendor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from faultcage.devices.sysfs import PciDevice

#: Changes to a process's environment. A value of None unsets the variable.
type Environment = dict[str, str | None]


class UnusableDriverError(Exception):
    """The vendor's hardware is present, but its driver cannot list the devices. The message gives the reason."""


@dataclass(frozen=True)
class Gpu:
    """A physical accelerator, as detection reports it."""

    #: Unique on this host, and independent of which devices a container exposes. Device locks are keyed on it.
    physical_id: str
    #: In the form `0000:3b:00`; empty if unknown. Kernel log lines are matched to devices by it.
    pci_address: str = ""
    model: str = ""
    #: An identifier that `Vendor.visibility_variable` accepts instead of an index; empty if there is none.
    uuid: str = ""
    #: The UUIDs of its partitions, such as MIG instances. Each partition is scheduled as a separate device.
    partition_uuids: tuple[str, ...] = ()
    #: The free memory of the GPU and of each partition, in MiB.
    free_mb_by_uuid: Mapping[str, int] = field(default_factory=dict)
    #: Whether the driver admits at most one process.
    is_exclusive: bool = False
    driver_version: str = ""


class IndexOrder(NamedTuple):
    """How the runtime's device indices relate to the order of `Vendor.detect_devices`."""

    #: If False, an index can refer to any GPU, so the run locks all of them.
    matches_detection: bool = True
    #: The variables that a test process needs for this order to apply.
    environment: tuple[tuple[str, str], ...] = ()


class DeviceMemory(NamedTuple):
    """One measurement of a device's memory."""

    free_mb: int
    #: MiB in use, by pid in the host's PID namespace, which can differ from a container's.
    used_mb_by_pid: dict[int, int]


class KernelLineTraits(NamedTuple):
    """The properties of a kernel log line that a signature cannot express."""

    #: The text to match against signatures instead of the line; empty to match the line itself.
    signature_text: str = ""
    #: The driver reports the event on this one line, so a pid on a later line belongs to another process.
    is_self_contained: bool = False
    #: If False, a pid on the line can be that of a process that did not cause the fault.
    has_reliable_pid: bool = True
    #: The line only adds detail to an event that another line reports.
    is_detail: bool = False
    #: If the line is a detail, a later line with `completes_details` identifies its process.
    precedes_process_line: bool = False
    #: The line belongs to the same event as a preceding detail with `precedes_process_line`.
    completes_details: bool = False


class MemoryMonitor(Protocol):
    """An open connection to a driver that reports memory usage. It is called on background threads."""

    def measure_memory(self, physical_id: str) -> DeviceMemory | None:
        """Return the memory usage of the GPU or partition `physical_id`, or None if it is unavailable."""

    def close(self) -> None:
        """Release the driver, so that the devices can be reset."""


class EventSource(Protocol):
    """A stream of kernel log lines, or of driver events formatted as such."""

    #: The name of the source in messages.
    description: str
    #: The reason that events may have been missed; empty if none were.
    error_message: str

    @property
    def position(self) -> str:
        """A cursor from which a later reader can resume; empty if the source cannot be read again."""

    def read_lines(self) -> list[str]:
        """Return the lines that arrived since the previous call, without blocking."""

    def close(self) -> None:
        """Release the source."""


class Vendor:
    """Support for one vendor's hardware.

    A subclass must set `backend_name` and `visibility_variable`. All other members have defaults.
    """

    #: The lower-case name for `--backend`, for `backend=` in a list, and in results.
    backend_name: str
    #: Further names that `backend=` and `shards.` accept in a list. Several vendors can share one.
    backend_aliases: tuple[str, ...] = ("gpu",)
    #: The environment variable that hides all devices except those in its comma-separated value.
    visibility_variable: str
    #: Variables that index into the devices that `visibility_variable` exposes. The first that is set applies.
    selector_variables: tuple[str, ...] = ()
    #: The prefixes of the environment variables that a run records so that it can be reproduced.
    environment_prefixes: tuple[str, ...] = ()
    #: A file in the format of `--signatures`. It applies to runs on this backend.
    signature_file: Path | None = None
    #: Glob patterns, relative to /dev, for the device nodes that show that the hardware is present.
    device_node_patterns: tuple[str, ...] = ()
    #: The PCI vendor ID, such as `0x10de`, of the devices that `is_accelerator` classifies.
    pci_vendor_id: str | None = None
    #: The variable that the list option `streams=` sets.
    stream_count_variable: str | None = None
    #: The variable that makes kernel launches synchronous when it is 1.
    blocking_launch_variable: str | None = None
    #: Whether `--sanitize`, which runs NVIDIA's Compute Sanitizer, can check this backend's kernels.
    supports_compute_sanitizer: bool = False

    def build_device_environment(self, device_ids: Sequence[str]) -> Environment:
        """Return the environment changes that restrict a process to `device_ids`."""
        # An inherited selector would index into the new, shorter device list and select the wrong device.
        environment: Environment = dict.fromkeys(self.selector_variables)
        environment[self.visibility_variable] = ",".join(device_ids)
        return environment

    def build_cpu_only_environment(self) -> Environment:
        """Return the environment changes that hide all of this vendor's devices."""
        return {self.visibility_variable: ""}

    @property
    def supports_detection(self) -> bool:
        """Whether the subclass implements `detect_devices`."""
        return type(self).detect_devices is not Vendor.detect_devices

    def detect_devices(self) -> list[Gpu]:
        """Return this host's devices in index order, ignoring `visibility_variable`.

        Raise UnusableDriverError if the hardware is present but cannot be listed.
        """
        return []

    def is_accelerator(self, device: PciDevice) -> bool:
        """Return True if `device`, whose vendor ID is `pci_vendor_id`, can run kernels."""
        return device.has_accelerator_class

    def get_index_order(self, gpus: Sequence[Gpu], environ: Mapping[str, str]) -> IndexOrder:
        """Return how a process that inherits `environ` indexes the detected `gpus`."""
        return IndexOrder()

    def is_partition_of(self, device_id: str, gpu: Gpu) -> bool:
        """Return True if `device_id` identifies a partition of `gpu`."""
        return device_id in gpu.partition_uuids

    def has_shared_fault_domain(self, environ: Mapping[str, str]) -> bool:
        """Return True if, under `environ`, a fault in one process affects every process on the device."""
        return False

    def get_probe_command(self, persistent: bool) -> list[str] | None:
        """Return the command that checks the visible devices, or None if there is none.

        The command exits with a status from `probes/common.py`. If `persistent` is True, it must instead keep a
        context open and check the device on each request, as `probes/cuda_context_holder.py` does.
        """
        return None

    def create_memory_monitor(self) -> MemoryMonitor | None:
        """Connect to the driver to measure memory, or return None if that is unsupported."""
        return None

    def open_event_source(self) -> EventSource | None:
        """Subscribe to the driver's fault events, or return None if it has none. Raise OSError on failure.

        This is the fallback for an unreadable /dev/kmsg.
        """
        return None

    def get_kernel_line_traits(self, line: str) -> KernelLineTraits | None:
        """Return the traits of the kernel log `line`, or None if the defaults apply."""
        return None


def format_relative_indices(device_ids: Sequence[str]) -> str:
    """Return `0,1,...` with one index for each of `device_ids`, as the value of a selector variable."""
    return ",".join(str(index) for index in range(len(device_ids)))
