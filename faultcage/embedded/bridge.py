"""The Python functions that Lua calls. Lua stores each tensor's geometry; Python owns memory and runs kernels."""

from collections.abc import Callable
from typing import Any

import numpy as np

from faultcage.embedded.cpu import Cpu
from faultcage.embedded.generators import HostGenerator, generate_seed
from faultcage.embedded.kernels import KERNELS, Array, TorchError

_CUPY_MISSING_MESSAGE = (
    "cutorch is to run on the GPU, but CuPy cannot be imported ({cause}). Install the extra that fits the machine: "
    "faultcage[cuda12], faultcage[cuda13] or faultcage[rocm]. To use the CPU instead, pass --devices cpu to runtests, "
    "or set FAULTCAGE_TH_DEVICE=cpu."
)


def _wrap_as_protected_call(function: Callable[..., Any]) -> Callable[..., tuple[Any, ...]]:
    """Wrap `function` to return `(True, *results)` or `(False, message)`, like Lua's `pcall`.

    An exception thus reaches Lua as a string, with the wording of the library that raised it.
    """

    def call_protected(*args: Any) -> tuple[Any, ...]:
        try:
            result = function(*args)
        except TorchError as error:
            return False, str(error).encode(errors="replace")
        except Exception as error:
            return False, f"{type(error).__name__}: {error}".encode(errors="replace")
        if isinstance(result, tuple):
            return True, *result
        return True, result

    return call_protected


def _promote_half(argument: Any) -> Any:
    """Convert `argument` to float32 if it is a float16 array: as in cutorch, half is only a storage format."""
    if getattr(argument, "dtype", None) == "float16":
        return argument.astype("float32")
    return argument


class Bridge:
    """Routes calls from Lua to the host, or to `backend` for Cuda types. That is the host too until a GPU is opened."""

    def __init__(self) -> None:
        # Overflow and NaN are results in Torch7, not warnings.
        np.seterr(all="ignore")
        self._host = Cpu()
        self._host_generator = HostGenerator()
        self.backend = self._host

    def build_exports(self) -> dict[bytes, Callable[..., tuple[Any, ...]]]:
        """Return the functions that Lua calls as `runtime.python.NAME`, keyed by name."""
        functions: dict[bytes, Callable[..., Any]] = {
            b"openGpu": self._open_gpu,
            b"allocateBuffer": self._allocate_buffer,
            b"createView": self._create_view,
            b"readElement": self._read_element,
            b"runKernel": self._run_kernel,
            b"copyArray": self._copy_array,
            b"storeValues": lambda target, values: self.backend.store_values(target, values),
            b"createList": lambda *items: list(items),
            b"callBackend": self._call_backend,
            b"callGenerator": self._call_generator,
            b"getDrawFunction": lambda is_cuda: self._get_generator(is_cuda).draw_uniform,
            b"drawUint32": self._host_generator.draw_uint32,
            b"generateSeed": generate_seed,
        }
        return {name: _wrap_as_protected_call(function) for name, function in functions.items()}

    def _open_gpu(self) -> None:
        try:
            from faultcage.embedded.gpu import Gpu
        except ImportError as error:
            raise TorchError(_CUPY_MISSING_MESSAGE.format(cause=str(error).strip())) from error
        self.backend = Gpu()

    def _call_backend(self, method_name: bytes, *args: Any) -> Any:
        return getattr(self.backend, method_name.decode())(*args)

    def _call_generator(self, is_cuda: bool, method_name: bytes, *args: Any) -> Any:
        return getattr(self._get_generator(is_cuda), method_name.decode())(*args)

    def _get_generator(self, is_cuda: bool) -> Any:
        if is_cuda:
            return self.backend.get_generator()
        return self._host_generator

    def _get_backend(self, is_cuda: bool) -> Cpu:
        if is_cuda:
            return self.backend
        return self._host

    def _get_owning_backend(self, array: Array) -> Cpu:
        if isinstance(array, np.ndarray):
            return self._host
        return self.backend

    def _allocate_buffer(
        self, dtype: bytes, element_count: int, is_cuda: bool, is_pinned: bool
    ) -> tuple[Array, int | None]:
        if is_pinned:
            return self.backend.allocate_pinned_buffer(dtype.decode(), element_count)
        return self._get_backend(is_cuda).allocate_buffer(dtype.decode(), element_count)

    def _create_view(self, buffer: Array, offset: int, *geometry: int) -> Array:
        """Return a view of `buffer` at `offset`. `geometry` alternates sizes and strides. All units are elements."""
        element_size = buffer.itemsize
        shape = geometry[::2]
        byte_strides = [stride * element_size for stride in geometry[1::2]]
        return self._get_owning_backend(buffer).create_view(buffer, offset * element_size, shape, byte_strides)

    def _read_element(self, buffer: Array, offset: int) -> Any:
        with self._get_owning_backend(buffer).use_device_of(buffer):
            return buffer[offset].item()

    def _run_kernel(self, kernel_name: bytes, is_cuda: bool, *args: Any) -> Any:
        """Run kernel `kernel_name` on `args`. Return a scalar, or `(values, indices or None, *shape)`."""
        kernel = KERNELS[kernel_name.decode()]
        result = kernel(self._get_backend(is_cuda).xp, *map(_promote_half, args))
        values, indices = result, None
        if isinstance(result, tuple):
            values, indices = result
        if getattr(values, "ndim", 0) > 0:
            return values, indices, *values.shape
        if hasattr(values, "item"):
            return values.item()
        return values

    def _copy_array(self, target: Array, source: Array) -> None:
        source_backend = self._get_owning_backend(source)
        with source_backend.use_device_of(source):
            values = KERNELS["copy"](source_backend.xp, source, target.shape)
        self.backend.store_values(target, values)
