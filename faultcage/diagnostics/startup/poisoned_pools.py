"""Filling with 0xff the memory that frameworks take from their own pools, which the C allocator never sees again.

Only a block that the test has just allocated is touched, so no framework is imported and no device is initialized.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
import threading
import warnings
from typing import Any, Callable

POISON_BYTE = 0xFF

# NumPy

_PYMEM_DOMAIN_RAW = 0
_SET_HANDLER_API_INDEX = 304


class _NumpyHandler(ctypes.Structure):
    """NumPy's `PyDataMem_Handler`, followed by the name of its capsule."""

    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        # A context, malloc, calloc, realloc and free, as in Python's `PyMemAllocatorEx`.
        ("allocator", ctypes.c_void_p * 5),
        ("capsule_name", ctypes.c_char * 16),
    )


def _bind_python_function(name: str, result_type: Any, *argument_types: Any) -> Any:
    """Return the function `name` of Python's C API. The attributes of `ctypes.pythonapi` are shared with the test."""
    return ctypes.PYFUNCTYPE(result_type, *argument_types)((name, ctypes.pythonapi))


def bypass_numpy_cache(_: Any) -> None:
    """Make NumPy take small arrays from the C allocator too, and not from its cache of freed blocks."""
    core: Any = sys.modules.get("numpy._core._multiarray_umath") or sys.modules.get("numpy.core._multiarray_umath")
    handler_name = core.get_handler_name()  # NumPy has handlers since 1.22.
    pointer = ctypes.c_void_p
    allocate = _bind_python_function("PyMem_RawMalloc", pointer, ctypes.c_size_t)
    get_allocator = _bind_python_function("PyMem_GetAllocator", None, ctypes.c_int, pointer)
    create_capsule = _bind_python_function("PyCapsule_New", ctypes.py_object, pointer, pointer, pointer)
    get_capsule_pointer = _bind_python_function("PyCapsule_GetPointer", pointer, ctypes.py_object, pointer)

    # It is never freed, since an array may outlive this module.
    address = allocate(ctypes.sizeof(_NumpyHandler))
    handler = _NumpyHandler.from_address(address)
    handler.name = handler_name.encode()
    handler.version = 1
    handler.capsule_name = b"mem_handler"
    get_allocator(_PYMEM_DOMAIN_RAW, handler.allocator)

    api_table = ctypes.cast(get_capsule_pointer(core._ARRAY_API, None), ctypes.POINTER(pointer))
    set_handler = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(api_table[_SET_HANDLER_API_INDEX])
    set_handler(create_capsule(address, address + _NumpyHandler.capsule_name.offset, None))


# CuPy


def poison_cupy_pools(cupy: Any) -> None:
    """Fill each block that a memory pool of `cupy` returns to this thread."""
    cuda = cupy.cuda

    class PoisonHook(cuda.MemoryHook):  # type: ignore[name-defined,misc]
        name = "PoisonHook"

        def malloc_postprocess(self, mem_ptr: int, mem_size: int, **_: int) -> None:
            if not mem_ptr:
                return
            stream = cuda.get_current_stream()
            if not cuda.runtime.is_hip and stream.is_capturing():
                return
            was_idle = stream.done
            cuda.runtime.memsetAsync(mem_ptr, POISON_BYTE, mem_size, stream.ptr)
            # A block from an idle stream may be written at once on another stream. The fill must not come later.
            if was_idle:
                stream.synchronize()

    PoisonHook().__enter__()


# PyTorch

#: The backends whose tensors have device memory. ROCm uses CUDA's key, and PrivateUse1 is every out-of-tree backend.
_TORCH_DISPATCH_KEYS = ("CUDA", "XPU", "MPS", "MTIA", "HPU", "PrivateUse1")
#: `empty_like`, `new_empty` and their C++ forms call these.
_TORCH_ALLOCATING_OPERATORS = ("aten::empty.memory_format", "aten::empty_strided")
#: The registration of each wrapped operator and dispatch key. It lasts as long as its library object.
_torch_libraries: dict[tuple[str, str], Any] = {}
_thread_state = threading.local()


def poison_torch_backends(torch: Any) -> None:
    """Fill the uninitialized tensors of each device backend that `torch` has, or that is registered later.

    PyTorch's own `fill_uninitialized_memory` needs its deterministic mode, which selects other kernels.
    """
    _wrap_torch_kernels(torch)
    register_device_module = torch._register_device_module

    @functools.wraps(register_device_module)
    def register_and_wrap_kernels(*arguments: Any, **keywords: Any) -> None:
        register_device_module(*arguments, **keywords)
        _wrap_torch_kernels(torch)

    torch._register_device_module = register_and_wrap_kernels


def _wrap_torch_kernels(torch: Any) -> None:
    get_kernel = torch.library.get_kernel  # PyTorch has it since 2.9.
    for operator in _TORCH_ALLOCATING_OPERATORS:
        for key in _TORCH_DISPATCH_KEYS:
            if (operator, key) in _torch_libraries:
                continue
            if not torch._C._dispatch_has_kernel_for_dispatch_key(operator, key):
                continue
            wrapper = functools.partial(_allocate_and_fill_tensor, torch, get_kernel(operator, key))
            library = _torch_libraries[operator, key] = torch.library.Library("aten", "IMPL")
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # PyTorch warns of each kernel that is overridden.
                library.impl(operator, wrapper, key, with_keyset=True)


def _allocate_and_fill_tensor(torch: Any, kernel: Any, key_set: Any, *arguments: Any, **keywords: Any) -> Any:
    """Return the tensor that the backend's own `kernel` allocates for `arguments` and `keywords`, filled."""
    tensor = kernel.call_boxed(key_set, *arguments, **keywords)
    if getattr(_thread_state, "is_filling", False):
        return tensor
    _thread_state.is_filling = True
    try:
        # The test's modes must not observe the fill, and it must not count as a modification of the tensor.
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():  # noqa: SIM117
            with torch._C._AutoDispatchBelowADInplaceOrView():
                if tensor.numel() and tensor.is_cuda:
                    _fill_cuda_tensor(torch, tensor)
                elif tensor.numel():
                    _fill_tensor_from_host(torch, tensor)
    finally:
        _thread_state.is_filling = False
    return tensor


def _fill_cuda_tensor(torch: Any, tensor: Any) -> None:
    with torch.cuda.device(tensor.device):
        if torch.cuda.is_current_stream_capturing():
            return
        stream = torch.cuda.current_stream()
        was_idle = stream.query()
        tensor.untyped_storage().fill_(POISON_BYTE)
        # As for CuPy. `synchronize` would be an error under `torch.cuda.set_sync_debug_mode`.
        while was_idle and not stream.query():
            pass


def _fill_tensor_from_host(torch: Any, tensor: Any) -> None:
    """Fill `tensor` with a blocking copy, which a new backend has long before it has a fill kernel."""
    if 0 in tensor.stride():  # `copy_` refuses elements that overlap.
        return
    source = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    source.untyped_storage().fill_(POISON_BYTE)
    with contextlib.suppress(NotImplementedError):
        tensor.copy_(source)


def exclude_from_compilation(dynamo: Any) -> None:
    """Keep `torch.compile`, whose package is `dynamo`, from compiling the functions that PyTorch calls back."""
    for function in (_allocate_and_fill_tensor, _fill_cuda_tensor, _fill_tensor_from_host):
        dynamo.eval_frame.skip_code(function.__code__)


#: The function to call with each module, once it has been imported.
POST_IMPORT_HOOKS: dict[str, Callable[[Any], None]] = {
    "numpy": bypass_numpy_cache,
    "cupy": poison_cupy_pools,
    "torch": poison_torch_backends,
    "torch._dynamo": exclude_from_compilation,
}
