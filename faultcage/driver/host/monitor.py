"""Monitoring a host's kernel log and device memory, and tracing both to the processes of its tests."""

import threading
import time
from collections import Counter, deque
from pathlib import Path

from faultcage.devices.hardware import Hardware
from faultcage.devices.kernel_log import KernelFault, KernelLog
from faultcage.devices.memory import DeviceMemory, MemorySampler
from faultcage.devices.signatures import Signatures
from faultcage.driver.host.oom_kills import OomKillDetector
from faultcage.driver.host.pid_tracker import PidTracker, ProcessTreeUsage
from faultcage.model.outcomes import GPU_FAULT_CAUSES, Outcome
from faultcage.model.records import Result, format_device_label
from faultcage.policy.messages import KernelFaultLogged

#: Short enough to see each process that uses a GPU while it is alive.
SAMPLE_INTERVAL_SECONDS = 0.02
_MAX_QUEUED_SAMPLES = 50


class HostMonitor:
    """Monitors the devices of `hardware`. `kernel_log_path` is a file to read instead of the host's own kernel log."""

    def __init__(self, hardware: Hardware, signatures: Signatures, kernel_log_path: Path | None) -> None:
        self.pid_tracker = PidTracker()
        self.oom_kills = OomKillDetector()
        #: The devices that had over half of their memory in use in the latest sample.
        self.low_memory_devices: set[str] = set()
        self._hardware = hardware
        self._signatures = signatures
        self._kernel_log_path = kernel_log_path
        self._kernel_log = KernelLog(kernel_log_path, hardware, signatures)
        self._may_have_device = hardware.backend != "cpu" or kernel_log_path is not None
        has_known_device = hardware.is_accelerated or kernel_log_path is not None
        #: A device fault can be expected to appear in the kernel log.
        self.has_kernel_log = has_known_device and bool(self._kernel_log.source_description)
        self._initial_free_memory_mb = {device.device_id: device.free_memory_mb for device in hardware.devices}
        self._last_read_time = time.monotonic()
        self._last_pid_sample_time = self._last_read_time
        #: The next lines may have been logged before this session began.
        self._is_reading_backlog = False
        self._memory_samples: deque[dict[str, DeviceMemory]] = deque(maxlen=_MAX_QUEUED_SAMPLES)
        #: For each device, the memory of each process tree in the latest sample.
        self._used_mb_by_device: dict[str, Counter[ProcessTreeUsage]] = {}
        self._sampler_thread: threading.Thread | None = None
        self._sampler_stop_event = threading.Event()
        self._detach_count = 0
        #: The vendor's event source was closed for a reset, while tests on other devices may have been running.
        self._has_event_gap = False

    @property
    def kernel_log_unreadable(self) -> bool:
        return bool(self._kernel_log.error_message) or self._has_event_gap or not self.has_kernel_log

    @property
    def kernel_log_warning(self) -> str:
        """The note for a run whose kernel log could not be read; empty if there is nothing to say."""
        if not (self._may_have_device and self._kernel_log.error_message):
            return ""
        return f"Faults in the kernel log may have been missed: {self._kernel_log.error_message}."

    @property
    def kernel_log_position(self) -> str:
        return self._kernel_log.position

    def start_reading(self, position: str, age_seconds: float) -> None:
        """Read the kernel log from now on, or from the `position` of a driver that died `age_seconds` ago."""
        self._kernel_log.close()
        self._kernel_log = KernelLog(self._kernel_log_path, self._hardware, self._signatures, position)
        self._is_reading_backlog = bool(position)
        self._last_read_time = time.monotonic()
        if position:
            self._last_read_time -= age_seconds
        self._start_sampler()

    def detach_devices(self) -> None:
        """Close the vendor's management library, whose open handle would block a reset of a GPU."""
        self._detach_count += 1
        self._stop_sampler()
        if self._kernel_log.keeps_devices_open:
            self._kernel_log.close()
            self._has_event_gap = True

    def reattach_devices(self) -> None:
        """Undo one call of `detach_devices`."""
        self._detach_count -= 1
        if self._detach_count:
            return
        if self._kernel_log.keeps_devices_open:
            self._kernel_log = KernelLog(self._kernel_log_path, self._hardware, self._signatures)
        self._start_sampler()

    def read_events(self, host: str) -> list[KernelFaultLogged]:
        """Apply the new memory samples to the process trees, and return the new kernel faults as events of `host`."""
        now = time.monotonic()
        self.oom_kills.sample_counter()
        if self.has_kernel_log and now - self._last_pid_sample_time > SAMPLE_INTERVAL_SECONDS / 2:
            self.pid_tracker.sample_new_processes()
            self._last_pid_sample_time = now
        while self._memory_samples:
            for device, memory in self._memory_samples.popleft().items():
                self._apply_memory_sample(device, memory)
        events = [event for fault in self._kernel_log.read_faults() if (event := self._build_event(host, fault))]
        self._last_read_time = now
        self._is_reading_backlog = False
        return events

    def close(self) -> None:
        self._stop_sampler()
        self._kernel_log.close()
        self.pid_tracker.close()
        self.oom_kills.close()

    def _apply_memory_sample(self, device: str, memory: DeviceMemory) -> None:
        """Record in each process tree its part of `memory`, which is a sample of `device`."""
        used_mb_by_usage: Counter[ProcessTreeUsage] = Counter()
        for pid, owner in self.pid_tracker.find_device_owners(memory.used_mb_by_pid, device).items():
            # In a container, some GPU drivers give every process a size of 0.
            if used_mb := memory.used_mb_by_pid[pid]:
                used_mb_by_usage[owner] += used_mb
        self._used_mb_by_device[device] = used_mb_by_usage
        for usage in self.pid_tracker.current_usages:
            usage.device_memory_mb = max(sample[usage] for sample in self._used_mb_by_device.values()) or None
        for usage, used_mb in used_mb_by_usage.items():
            usage.peak_device_memory_mb = max(usage.peak_device_memory_mb or 0, used_mb)
        if 2 * memory.free_mb >= self._initial_free_memory_mb[device]:
            self.low_memory_devices.discard(device)
            return
        self.low_memory_devices.add(device)
        for usage in self.pid_tracker.current_usages:
            if device in usage.devices:
                usage.memory_was_low = True

    def _build_event(self, host: str, fault: KernelFault) -> KernelFaultLogged | None:
        """Return the event of `host` for `fault`, or None if it concerns none of the run's devices and processes."""
        devices = self._find_affected_devices(fault)
        usages, is_traced = self._trace_fault(fault, devices)
        if not (devices or (usages and is_traced)):
            return None
        outcome = Outcome.CRASH
        if fault.cause in GPU_FAULT_CAUSES:
            outcome = Outcome.GPU_FAULT
        message = f"kernel log: {fault.text.splitlines()[0]}"
        return KernelFaultLogged(
            host,
            devices,
            Result(outcome, fault.cause, message, kernel_log_lines=fault.text, signature=fault.signature_name),
            max_age_seconds=time.monotonic() - self._last_read_time,
            pid=fault.pid,
            attempt_ids=tuple(attempt_id for usage in usages for attempt_id in usage.attempt_ids),
            discovery_subjects=tuple(usage.discovery_subject for usage in usages if usage.discovery_subject),
            pid_is_traced=is_traced,
            is_detail_line=fault.is_detail,
            position=self.kernel_log_position,
        )

    def _find_affected_devices(self, fault: KernelFault) -> tuple[str, ...]:
        """Return the devices that `fault` may refer to."""
        hardware = self._hardware
        if not hardware.devices and self._may_have_device:
            return (format_device_label(hardware.backend, ()),)
        return tuple(
            device.device_id
            for device in hardware.devices
            if not (device.pci_address and fault.pci_address) or device.pci_address == fault.pci_address
        )

    def _trace_fault(self, fault: KernelFault, devices: tuple[str, ...]) -> tuple[list[ProcessTreeUsage], bool]:
        """Return the process trees that may have caused `fault` on `devices`, and whether no other can have."""
        if not fault.pid:
            return [], False
        # Under MPS a line has the server's pid. That is not another program's fault. The server starts with its first
        # client, so it is not the fault of the test during which that pid was created either.
        uses_mps = any(device.has_shared_fault_domain for device in self._hardware.devices)
        used_gpu = fault.cause in GPU_FAULT_CAUSES and bool(devices) and not uses_mps
        usages, is_traced = self.pid_tracker.trace_pid(fault.pid, devices, not self._is_reading_backlog, used_gpu)
        if uses_mps and not usages:
            is_traced = False
        return usages, is_traced

    def _start_sampler(self) -> None:
        """Sample device memory on a thread, since NVML blocks while the GPU driver creates a context."""
        if any(self._initial_free_memory_mb.values()):
            self._sampler_stop_event.clear()
            self._sampler_thread = threading.Thread(target=self._sample_until_stopped, daemon=True)
            self._sampler_thread.start()

    def _sample_until_stopped(self) -> None:
        sampler = MemorySampler(self._hardware)
        while not self._sampler_stop_event.wait(SAMPLE_INTERVAL_SECONDS):
            self._memory_samples.append(sampler.sample_memory())
        sampler.close()

    def _stop_sampler(self) -> None:
        if self._sampler_thread:
            self._sampler_stop_event.set()
            self._sampler_thread.join()
            self._sampler_thread = None
