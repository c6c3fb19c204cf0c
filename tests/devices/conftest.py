"""A fake host: /dev and /sys in a temporary directory, and an NVML that reports a list of GPUs."""

import ctypes
import sys
import types

import pynvml
import pytest

from faultcage.devices import sysfs
from faultcage.devices.vendors import nvidia


class FakeNvml(types.ModuleType):
    """Has the real package's constants, structures and errors, and only functions that the real package has."""

    def __init__(self):
        super().__init__("pynvml")
        self.gpus = []
        self.events = []
        self.open_count = 0
        self.init_error = None
        for name in dir(pynvml):
            if name.startswith(("NVML", "nvmlEventType")):
                setattr(self, name, getattr(pynvml, name))
        assert all(callable(getattr(pynvml, name)) for name in vars(type(self)) if name.startswith("nvml"))

    @staticmethod
    def create_handle(index):
        return ctypes.cast(index + 1, pynvml.c_nvmlDevice_t)

    def _get_gpu(self, handle):
        assert self.open_count > 0
        if isinstance(handle, dict):
            return handle
        return self.gpus[ctypes.cast(handle, ctypes.c_void_p).value - 1]

    def nvmlInit(self):
        if self.init_error:
            raise pynvml.NVMLError(self.init_error)
        self.open_count += 1

    def nvmlShutdown(self):
        self.open_count = max(0, self.open_count - 1)

    def nvmlDeviceGetCount(self):
        return len(self.gpus)

    def nvmlDeviceGetHandleByIndex(self, index):
        if self.gpus[index].get("lost"):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
        return self.create_handle(index)

    def nvmlDeviceGetHandleByUUID(self, uuid):
        return next((gpu for gpu in self.gpus if gpu["uuid"] == uuid), {"free_mb": 10_000})

    def nvmlDeviceGetMemoryInfo(self, handle):
        return pynvml.c_nvmlMemory_t(free=self._get_gpu(handle).get("free_mb", 80_000) << 20)

    def nvmlDeviceGetComputeRunningProcesses(self, handle):
        return [
            types.SimpleNamespace(pid=pid, usedGpuMemory=used) for pid, used in self._get_gpu(handle).get("used", ())
        ]

    def nvmlDeviceGetComputeMode(self, handle):
        return self._get_gpu(handle).get("mode", pynvml.NVML_COMPUTEMODE_DEFAULT)

    def nvmlSystemGetDriverVersion(self):
        return "580.1"

    def nvmlDeviceGetFieldValues(self, handle, fields):
        assert fields == [pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION]
        return [pynvml.c_nvmlFieldValue_t(value=pynvml.c_nvmlValue_t(uiVal=self._get_gpu(handle).get("recovery", 0)))]

    def nvmlDeviceGetUUID(self, handle):
        return self._get_gpu(handle)["uuid"]

    def nvmlDeviceGetName(self, handle):
        return self._get_gpu(handle)["model"]

    def nvmlDeviceGetPciInfo(self, handle):
        return pynvml.nvmlPciInfo_t(domain=0, bus=self._get_gpu(handle)["bus"], device=0)

    def nvmlDeviceGetMigMode(self, handle):
        if "mig" not in self._get_gpu(handle):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return [pynvml.NVML_DEVICE_MIG_ENABLE] * 2

    def nvmlDeviceGetMaxMigDeviceCount(self, handle):
        return 7

    def nvmlDeviceGetMigDeviceHandleByIndex(self, handle, index):
        if index not in self._get_gpu(handle)["mig"]:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return {"uuid": self._get_gpu(handle)["mig"][index]}

    def nvmlEventSetCreate(self):
        return "events"

    def nvmlDeviceRegisterEvents(self, handle, event_types, events):
        assert (event_types, events) == (pynvml.nvmlEventTypeXidCriticalError, "events")
        if self._get_gpu(handle).get("no_events"):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    def nvmlEventSetWait_v2(self, events, timeout):
        assert (events, timeout) == ("events", 0)
        if not self.events:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_TIMEOUT)
        index, xid = self.events.pop(0)
        return pynvml.c_nvmlEventData_t(device=self.create_handle(index), eventData=xid)

    def nvmlEventSetFree(self, events):
        assert events == "events"


class FakeHost:
    def __init__(self, root, nvml):
        self.root = root
        self.nvml = nvml

    def write_file(self, name, text=""):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def add_nvidia_gpus(self, *gpus):
        """Add one GPU for each of `gpus`, a dictionary of properties that override the defaults."""
        self.write_file("dev/nvidiactl")
        self.nvml.gpus = [
            {"uuid": f"GPU-{index}{index}aa-f00d", "model": "Model A", "bus": 0x1A + index} | gpu
            for index, gpu in enumerate(gpus)
        ]

    def add_amd_gpus(self, gpu_count, first_node=1):
        self.write_file("dev/kfd")
        self.write_file("sys/class/kfd/kfd/topology/nodes/0/properties", "cpu_cores_count 8\nsimd_count 0\n")
        for index in range(gpu_count):
            self.write_file(f"dev/dri/renderD{128 + index}")
            self.write_file(
                f"sys/class/kfd/kfd/topology/nodes/{first_node + index}/properties",
                f"simd_count 440\ngfx_target_version 90010\nlocation_id {(0xC1 + index) << 8}\ndomain 0\n"
                f"drm_render_minor {128 + index}\nunique_id {0xBEEF0 + index}\n",
            )

    def add_pci_device(self, address, vendor_id, class_code, device_id="0x0001"):
        for name, value in {"vendor": vendor_id, "class": class_code, "device": device_id}.items():
            self.write_file(f"sys/bus/pci/devices/{address}/{name}", value + "\n")


@pytest.fixture
def fake_host(tmp_path, monkeypatch):
    fake_host = FakeHost(tmp_path / "fake_host", FakeNvml())
    monkeypatch.setattr(sysfs, "ROOT", fake_host.root)
    monkeypatch.setattr(nvidia, "_is_nvml_installed", lambda: False)
    monkeypatch.setitem(sys.modules, "pynvml", fake_host.nvml)
    return fake_host
