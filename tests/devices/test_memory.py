import threading

from faultcage.devices import memory
from faultcage.devices.hardware import find_hardware
from faultcage.devices.memory import DeviceMemory, MemorySampler


def test_memory_is_sampled_by_device_id_and_close_releases_nvml(fake_host):
    fake_host.add_nvidia_gpus({}, {"free_mb": 100, "used": [(7, 522 << 20), (8, None)]}, {"lost": True})
    meter = MemorySampler(find_hardware("1,9", None, None, {}))
    for _ in range(2):
        assert meter.sample_memory() == meter.sample_memory() == {"1": DeviceMemory(100, {7: 522})}
        meter.close()
        assert fake_host.nvml.open_count == 0


def test_sample_is_empty_when_nvml_fails_or_blocks(fake_host, monkeypatch):
    fake_host.add_nvidia_gpus({})
    meter = MemorySampler(find_hardware(None, None, None, {}))
    fake_host.nvml.init_error = fake_host.nvml.NVML_ERROR_UNKNOWN
    assert meter.sample_memory() == {}
    unblock_event = threading.Event()
    init_calls = []
    fake_host.nvml.nvmlInit = lambda: (init_calls.append(1), unblock_event.wait())
    monkeypatch.setattr(memory, "SAMPLE_TIMEOUT_SECONDS", 0.05)
    assert meter.sample_memory() == meter.sample_memory() == {} and len(init_calls) <= 1
    meter.close()
    unblock_event.set()
