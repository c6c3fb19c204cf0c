"""A fake CuPy, implemented on NumPy, with CuPy's restrictions and a GPU's rounding errors.

It defines only the names listed here. Its arrays cannot be combined with NumPy arrays or, without peer access, with
arrays on another device.
"""

import ctypes
import types

import numpy as np

from cupy.cuda import CUDARuntimeError, Device, runtime, state
from cupy.rounding import add_rounding_error

FUNCTIONS = """
    abs arange arccos arcsin arctan arctan2 argsort array_equal ascontiguousarray broadcast_to ceil concatenate copyto
    cos cosh cross cumprod cumsum diag empty equal exp eye flip floor full greater greater_equal ix_ less less_equal log
    log1p matmul multiply negative not_equal ones outer power searchsorted sign sin sinh sqrt stack take take_along_axis
    tan tanh tile trunc where zeros
""".split()  # noqa: SIM905
METHODS = "all any argmax argmin astype copy diagonal max mean min prod ravel sum".split()  # noqa: SIM905
OPERATORS = "add radd sub rsub mul rmul truediv rtruediv floordiv mod pow neg and lt le gt ge eq ne setitem".split()  # noqa: SIM905


def _unwrap_arrays(value):
    """Replace each fake array in `value` with its NumPy array. Raise if CuPy would reject `value` as an argument."""
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if isinstance(value, list | tuple):
        return type(value)(map(_unwrap_arrays, value))
    if not isinstance(value, ndarray):
        return value
    if value.device.id != state.device and (state.device, value.device.id) not in state.peers:
        raise ValueError("The device where the array resides is different from the current device")
    return value._array


def _wrap_arrays(value, device):
    """Replace each NumPy value in `value` with a fake array on `device`."""
    if isinstance(value, tuple):
        return tuple(_wrap_arrays(item, device) for item in value)
    if not isinstance(value, np.ndarray | np.generic | bool):
        return value
    array = object.__new__(ndarray)
    array._array, array.device = np.asarray(value), Device(device)
    return array


def _wrap_numpy_function(function):
    """Wrap the NumPy `function` to take and return fake arrays, and to raise a pending device fault."""

    def call_on_device(*args, **options):
        runtime.deviceSynchronize()
        return _wrap_arrays(
            function(*_unwrap_arrays(args), **{key: _unwrap_arrays(value) for key, value in options.items()}),
            state.device,
        )

    return call_on_device


def _create_atomic_ufunc(ufunc, dtypes):
    def apply_at(array, subscript, values):
        if array.dtype not in dtypes:
            raise TypeError(f"cupy.{ufunc.__name__}.at only supports {dtypes} as data type")
        ufunc.at(array, subscript, values)

    return types.SimpleNamespace(at=_wrap_numpy_function(apply_at))


class MemoryPointer:
    def __init__(self, owner, offset=0):
        self.owner, self.offset, self.ptr = owner, offset, owner._array.ctypes.data + offset

    def __add__(self, offset):
        return MemoryPointer(self.owner, self.offset + offset)

    def copy_from_host_async(self, mem, size, stream):
        stream.check_device()
        ctypes.memmove(self.ptr, mem, size)

    def copy_to_host_async(self, mem, size, stream):
        stream.check_device()
        ctypes.memmove(mem, self.ptr, size)


class ndarray:
    __array_ufunc__ = None

    def __init__(self, shape, dtype, memptr, strides):
        self._array = np.ndarray(shape, dtype, memptr.owner._array, memptr.offset, strides)
        self.device = memptr.owner.device

    def __getattr__(self, name):
        if name not in ("dtype", "itemsize", "nbytes", "ndim", "shape", "size"):
            raise AttributeError(name)
        return getattr(self._array, name)

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __getitem__(self, key):
        return _wrap_arrays(self._array[_unwrap_arrays(key)], self.device.id)

    def __iter__(self):
        return (self[row] for row in range(self.shape[0]))

    def reshape(self, *shape):
        return _wrap_arrays(self._array.reshape(*shape), self.device.id)

    @property
    def data(self):
        return MemoryPointer(self)

    def get(self):
        runtime.deviceSynchronize()
        return _unwrap_arrays(self).copy()

    def item(self):
        return self.get().item()

    def __bool__(self):
        return bool(self.item())

    def __int__(self):
        return int(self.item())


for _name in METHODS + [f"__{name}__" for name in OPERATORS]:
    setattr(ndarray, _name, _wrap_numpy_function(add_rounding_error(getattr(np.ndarray, _name), _name)))
globals().update({name: _wrap_numpy_function(add_rounding_error(getattr(np, name), name)) for name in FUNCTIONS})
add = _create_atomic_ufunc(np.add, ("int32", "uint32", "uint64", "float16", "float32", "float64"))
maximum = _create_atomic_ufunc(np.maximum, ("int32", "uint32", "uint64", "float32", "float64"))
linalg = types.SimpleNamespace(inv=_wrap_numpy_function(add_rounding_error(np.linalg.inv, "inv")))


def asarray(array, blocking):
    return _wrap_arrays(array.copy(), state.device)


def _create_random_state():
    random_state = np.random.RandomState()
    return types.SimpleNamespace(seed=random_state.seed, random_sample=_wrap_numpy_function(random_state.random_sample))


random = types.SimpleNamespace(RandomState=_create_random_state)


def RawKernel(code, name):
    def launch_kernel(grid, block, args):
        assert f"void {name}(" in code
        state.fault = {
            "writeOutOfBounds": CUDARuntimeError(
                700, "cudaErrorIllegalAddress: an illegal memory access was encountered"
            ),
            "failAssert": CUDARuntimeError(710, "cudaErrorAssert: device-side assert triggered"),
        }[name]

    return launch_kernel
