"""The memory limits of a host's workers and spares."""

import time
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from faultcage.driver.host import resources
from faultcage.driver.host.monitor import HostMonitor
from faultcage.driver.host.pid_tracker import ProcessTreeUsage
from faultcage.driver.host.sharing import CONTEXT_MEMORY_MB
from faultcage.policy.messages import HostSpec

#: A worker may always grow by this much, however many jobs share the host.
_MIN_HOST_GROWTH_MB = 256
#: The host memory that a loaded process is assumed to need until one has been measured.
_INITIAL_LOADED_MEMORY_MB = 512
#: A worker's host memory is measured after a test only this long after the last time, since fast tests cost less.
_HOST_MEASUREMENT_INTERVAL_SECONDS = 0.01


@dataclass
class _WorkerMemory:
    #: The worker's memory after its first test.
    host_baseline_mb: int
    device_baseline_mb: int
    last_measurement_time: float


class MemoryBudget:
    """Lets the growth of workers take half of the memory of the host `spec`, and its spares a quarter.

    The same shares apply to each device whose memory is known.
    """

    def __init__(self, spec: HostSpec, monitor: HostMonitor) -> None:
        self._devices = {device.name: device for device in spec.devices}
        self._monitor = monitor
        self._host_memory_mb = resources.measure_available_memory_mb()
        self._max_host_growth_mb = max(self._host_memory_mb // (2 * spec.slot_count), _MIN_HOST_GROWTH_MB)
        self._workers: WeakKeyDictionary[ProcessTreeUsage, _WorkerMemory] = WeakKeyDictionary()
        #: The most that a process has held after loading.
        self._loaded_host_memory_mb = 0
        self._loaded_device_memory_mb = CONTEXT_MEMORY_MB

    def record_loaded_process(self, usage: ProcessTreeUsage) -> None:
        """Estimate the size of a spare from the process of `usage`, which has loaded and has run no test."""
        host_memory_mb = resources.measure_private_memory_mb(usage.pid)
        self._loaded_host_memory_mb = max(self._loaded_host_memory_mb, host_memory_mb)
        self._loaded_device_memory_mb = max(self._loaded_device_memory_mb, usage.device_memory_mb or 0)

    def is_exceeded_by(self, usage: ProcessTreeUsage) -> bool:
        """Return True if the worker of `usage`, which has just finished a test, has grown by more than its share."""
        now = time.monotonic()
        device_memory_mb = usage.device_memory_mb or 0
        worker = self._workers.get(usage)
        if worker is None:
            host_memory_mb = resources.measure_private_memory_mb(usage.pid)
            self._workers[usage] = _WorkerMemory(host_memory_mb, device_memory_mb, now)
            # A process that executes a main block does not outlive its discovery, so this is its first measurement.
            self._loaded_host_memory_mb = self._loaded_host_memory_mb or host_memory_mb
            return False
        if now - worker.last_measurement_time >= _HOST_MEASUREMENT_INTERVAL_SECONDS:
            worker.last_measurement_time = now
            if resources.measure_private_memory_mb(usage.pid) - worker.host_baseline_mb > self._max_host_growth_mb:
                return True
        # A caching allocator keeps its peak, which does no harm until the device's memory is low.
        for name in self._monitor.low_memory_devices.intersection(usage.devices):
            device = self._devices[name]
            if device_memory_mb - worker.device_baseline_mb > device.memory_mb // (2 * device.capacity):
                return True
        return False

    def admits_host_spares(self, spare_count: int) -> bool:
        """Return True if the host has the memory for `spare_count` spares, of which one is about to start."""
        spare_memory_mb = self._loaded_host_memory_mb or _INITIAL_LOADED_MEMORY_MB
        if 4 * spare_count * spare_memory_mb > self._host_memory_mb:
            return False
        return 2 * spare_memory_mb <= resources.measure_available_memory_mb()

    def admits_device_spares(self, device_name: str, spare_count: int) -> bool:
        """Return True if the device `device_name` has the memory for the contexts of `spare_count` spares."""
        if device_name in self._monitor.low_memory_devices:
            return False
        memory_mb = self._devices[device_name].memory_mb
        return not memory_mb or 4 * spare_count * self._loaded_device_memory_mb <= memory_mb
