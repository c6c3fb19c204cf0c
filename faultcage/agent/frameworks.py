"""Synchronizing the frameworks that a test has started, and finding out which device it used. None is started here."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import traceback
from enum import IntEnum
from functools import partial
from typing import Any, Callable, Iterator

from .fork_safety import has_jax_started, has_open_device
from .verdicts import Verdict, classify_exception

_CUDA_ERROR_CONTEXT_IS_DESTROYED = 709


class DeviceUse(IntEnum):
    """The state of one framework. The highest value among the frameworks describes the process."""

    #: It is loaded and cannot have used an accelerator, though it may only be a helper of another framework.
    CPU_ONLY = 1
    #: It is built for the CPU, and other code has a device open, so it may only compute that code's reference results.
    REFERENCE = 2
    #: It is loaded and has started nothing. A test that chooses the CPU while the device works is no fallback.
    IDLE = 3
    CPU = 4
    ACCELERATOR = 5


class DeviceStatus:
    """The result of synchronizing every framework that is loaded."""

    def __init__(self) -> None:
        self._uses: set[DeviceUse] = set()
        #: The errors that the synchronization raised.
        self.failures: list[Verdict] = []

    @property
    def used_accelerator(self) -> bool:
        return DeviceUse.ACCELERATOR in self._uses

    @property
    def fell_back_to_cpu(self) -> bool:
        return max(self._uses, default=None) in (DeviceUse.CPU, DeviceUse.CPU_ONLY)

    def may_hide_fallback(self, status_at_load: DeviceStatus) -> bool:
        """Return True if a test that fell back to the CPU could look innocent, because another test used the device.

        `status_at_load` is the status before the first test, which every test would also have in its own process.
        """
        if self.fell_back_to_cpu or status_at_load.used_accelerator:
            return False
        if status_at_load.fell_back_to_cpu or DeviceUse.CPU in self._uses:
            return True
        return not status_at_load._uses and not self._uses.isdisjoint((DeviceUse.CPU_ONLY, DeviceUse.REFERENCE))

    def record_synchronization(self, name: str, synchronize: Callable[[], DeviceUse | None]) -> None:
        """Call `synchronize` for the framework `name`, and record its result or its error."""
        try:
            use = synchronize()
        except (AttributeError, KeyError):
            use = DeviceUse.IDLE  # It is another module of that name, or a version with another API.
        except Exception as error:
            traceback.print_exc()
            self.failures.append(Verdict("error", f"while synchronising {name}: {classify_exception(error).message}"))
            use = DeviceUse.ACCELERATOR
        if use:
            self._uses.add(use)


def synchronize_devices() -> DeviceStatus:
    """Wait for the kernels of each loaded framework, or else for those of the current CUDA context."""
    status = DeviceStatus()
    for name, synchronize in _SYNCHRONIZERS.items():
        if module := sys.modules.get(name):
            status.record_synchronization(name, partial(synchronize, module))
    if not status.used_accelerator:
        status.record_synchronization("CUDA", _synchronize_cuda_context)
    return status


def _synchronize_cuda_context() -> DeviceUse | None:
    """Synchronize the context that Numba, Triton, Warp or a test's own extension has left current, if there is one."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return None
    context = ctypes.c_void_p()
    if cuda.cuCtxGetCurrent(ctypes.byref(context)) or not context:
        return None
    error_code = cuda.cuCtxSynchronize()
    if error_code == _CUDA_ERROR_CONTEXT_IS_DESTROYED:
        return None
    if error_code:
        error_text = ctypes.c_char_p()
        cuda.cuGetErrorString(error_code, ctypes.byref(error_text))
        raise RuntimeError(f"CUDA error: {(error_text.value or b'').decode() or error_code}")
    return DeviceUse.ACCELERATOR


def _synchronize_jax(jax: Any) -> DeviceUse:
    if not has_jax_started():
        return DeviceUse.IDLE
    if jax.default_backend() == "cpu":
        # An error that no code waited for has harmed no device here, and tests of error handling leave such errors.
        with contextlib.suppress(Exception):
            _wait_for_jax_arrays(jax)
        return DeviceUse.CPU
    _wait_for_jax_arrays(jax)
    # This covers the kernels whose results were dropped.
    for device in jax.local_devices():
        if device.platform != "gpu":
            continue
        if hasattr(device, "synchronize_all_activity"):
            device.synchronize_all_activity()
        else:  # A new kernel is queued behind them.
            (-jax.device_put(1, device)).block_until_ready()
    return DeviceUse.ACCELERATOR


def _wait_for_jax_arrays(jax: Any) -> None:
    jax.effects_barrier()
    for array in jax.live_arrays():
        if not array.is_deleted():
            array.block_until_ready()


def find_torch_backends(torch: Any) -> list[Any]:
    """Return the device modules of `torch`, such as `torch.cuda`."""
    backend_names = dict.fromkeys(_iterate_torch_backend_names(torch))
    return [backend for name in backend_names if (backend := getattr(torch, name, None))]


def _synchronize_torch(torch: Any) -> DeviceUse:
    backends = find_torch_backends(torch)
    device_counters = []
    for backend in backends:
        # Unlike `is_available`, counting CUDA devices asks NVML and does not initialize the driver.
        count_devices = getattr(backend, "device_count", None) or getattr(backend, "is_available", int)
        # A backend that starts when it is loaded need not have `is_initialized`.
        if getattr(backend, "is_initialized", count_devices)():
            _synchronize_torch_backend(torch, backend, count_devices())
            return DeviceUse.ACCELERATOR
        device_counters.append(count_devices)
    if "torch_xla" in sys.modules or any(count_devices() for count_devices in device_counters):
        return DeviceUse.IDLE
    is_cpu_build = not any(getattr(backend, "_is_compiled", lambda: True)() for backend in backends)
    if is_cpu_build and has_open_device():
        return DeviceUse.REFERENCE
    return DeviceUse.CPU_ONLY


def _synchronize_torch_backend(torch: Any, backend: Any, device_count: int) -> None:
    synchronize = getattr(backend, "synchronize", None) or torch.accelerator.synchronize
    synchronize()
    if device_count > 1:
        for index in range(device_count):
            # A device on which this process has no memory has no context, and synchronizing would create one.
            if getattr(backend, "max_memory_reserved", lambda _: 1)(index):
                synchronize(index)


def _iterate_torch_backend_names(torch: Any) -> Iterator[str]:
    """Yield the names of the device modules of `torch`. Older versions lack some of the functions that give them."""
    with contextlib.suppress(AttributeError, RuntimeError):
        yield torch._C._get_privateuse1_backend_name()
    with contextlib.suppress(AttributeError, RuntimeError):
        yield torch.accelerator.current_accelerator().type
    yield from ("cuda", "xpu", "npu", "mtia")


def _synchronize_paddle(paddle: Any) -> DeviceUse:
    if not paddle.device.get_device().startswith("cpu"):
        paddle.device.synchronize()
        return DeviceUse.ACCELERATOR
    # Operator tests run on each device in turn, and often end on the CPU.
    if not has_open_device():
        return DeviceUse.CPU_ONLY
    for backend_name, device_name in (("cuda", "gpu:0"), ("xpu", "xpu:0")):
        if getattr(paddle, f"is_compiled_with_{backend_name}")():
            if not getattr(paddle.device, backend_name).device_count():
                return DeviceUse.CPU_ONLY
            paddle.device.synchronize(device_name)
            return DeviceUse.ACCELERATOR
    return DeviceUse.REFERENCE


def _synchronize_cupy(cupy: Any) -> DeviceUse:
    # Under ROCm, asking for the context always raises.
    if not (has_open_device() and (cupy.cuda.runtime.is_hip or cupy.cuda.driver.ctxGetCurrent())):
        return DeviceUse.IDLE
    cupy.cuda.runtime.deviceSynchronize()
    return DeviceUse.ACCELERATOR


def _synchronize_tensorflow(tensorflow: Any) -> DeviceUse:
    eager_context = sys.modules["tensorflow.python.eager.context"]
    context = eager_context.context_safe()
    if not (context and context._initialized):
        return DeviceUse.IDLE
    if all(device.device_type == "CPU" for device in tensorflow.config.list_logical_devices()):
        return DeviceUse.CPU
    with eager_context.eager_mode():  # `sync_devices` raises in graph mode.
        tensorflow.test.experimental.sync_devices()
    return DeviceUse.ACCELERATOR


_SYNCHRONIZERS = {
    "jax": _synchronize_jax,
    "torch": _synchronize_torch,
    "paddle": _synchronize_paddle,
    "cupy": _synchronize_cupy,
    "tensorflow": _synchronize_tensorflow,
}
