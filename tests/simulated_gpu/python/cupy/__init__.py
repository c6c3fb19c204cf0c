"""The embedded runtime's fake CuPy, with contexts, latencies and faults from the simulated GPU."""

import os
import types

import simulated_cuda

_FAKE_CUPY_ROOT = os.path.join(os.path.dirname(__file__), "../../../embedded/data/standin")
__path__ = [os.path.join(_FAKE_CUPY_ROOT, "cupy")]
with open(os.path.join(__path__[0], "__init__.py")) as _source:
    exec(compile(_source.read(), _source.name, "exec"))

from cupy import cuda  # noqa: E402

cuda.runtime.is_hip = False
cuda.runtime.getDeviceCount = simulated_cuda.get_device_count
cuda.runtime.deviceSynchronize = lambda: simulated_cuda.synchronize(cuda.state.device)
cuda.runtime.malloc = lambda size: simulated_cuda.allocate_memory(size >> 20, cuda.state.device)
cuda.driver = types.SimpleNamespace(ctxGetCurrent=simulated_cuda.has_context)


def RawKernel(code, name):
    return lambda grid, block, args: simulated_cuda.launch(name, cuda.state.device)
