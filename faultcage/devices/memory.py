"""Sampling of each device's free memory and of its usage by process."""

from faultcage.devices.background import BackgroundCall
from faultcage.devices.hardware import Hardware
from faultcage.devices.vendors.interface import DeviceMemory, MemoryMonitor

__all__ = ["DeviceMemory", "MemorySampler"]

#: A driver responds in about a millisecond, except while it creates a context or the GPU is unresponsive.
SAMPLE_TIMEOUT_SECONDS = 0.25
_CLOSE_TIMEOUT_SECONDS = 5.0


class MemorySampler:
    """Samples the devices of `hardware` with the vendor's memory monitor, under a timeout."""

    def __init__(self, hardware: Hardware) -> None:
        self._vendor = hardware.vendor
        self._physical_id_by_device_id = {
            device.device_id: device.physical_ids[0] for device in hardware.devices if len(device.physical_ids) == 1
        }
        self._monitor: MemoryMonitor | None = None
        self._last_call: BackgroundCall[dict[str, DeviceMemory]] | None = None

    def sample_memory(self) -> dict[str, DeviceMemory]:
        """Return the memory usage by device ID, omitting each device that cannot be measured.

        This never raises. While an earlier call is blocked in the driver, it returns an empty result immediately.
        """
        if not self._physical_id_by_device_id:
            return {}
        if self._last_call and self._last_call.is_running:
            return {}
        self._last_call = BackgroundCall(self._measure_devices)
        result = self._last_call.wait_for_result(SAMPLE_TIMEOUT_SECONDS)
        if isinstance(result, Exception):
            return {}
        return result

    def close(self) -> None:
        """Close the monitor, because a device cannot be reset while it is open. A later sample reopens it."""
        if self._last_call is None:
            return
        self._last_call.wait_for_result(SAMPLE_TIMEOUT_SECONDS)
        if self._monitor is not None and not self._last_call.is_running:
            close_call = BackgroundCall(self._monitor.close)
            self._monitor = None
            close_call.wait_for_result(_CLOSE_TIMEOUT_SECONDS)

    def _measure_devices(self) -> dict[str, DeviceMemory]:
        if self._monitor is None and self._vendor is not None:
            self._monitor = self._vendor.create_memory_monitor()
        if self._monitor is None:
            return {}
        memory_by_device_id = {}
        for device_id, physical_id in self._physical_id_by_device_id.items():
            if memory := self._monitor.measure_memory(physical_id):
                memory_by_device_id[device_id] = memory
        return memory_by_device_id
