"""Synchronizing the frameworks after a test and detecting a CPU fallback, with fake frameworks."""

FAKE_FRAMEWORKS = {
    "jax/__init__.py": """
        from jax._src.xla_bridge import _backends
        pending = []
        def default_backend(): return next(iter(_backends))
        def effects_barrier():
            for message in pending: raise RuntimeError(message)
        live_arrays, devices = list, []
        def local_devices(): return devices
        class device_put:
            platform = "gpu"
            def __init__(self, *_): pass
            def __neg__(self): return self
            def block_until_ready(self): raise RuntimeError("an illegal memory access was encountered")
    """,
    "jax/_src/xla_bridge.py": "_backends = {}",
    "torch.py": """
        class cuda:
            count, started = 1, False
            def is_initialized(): return cuda.started
            def device_count(): return cuda.count or 0
            def _is_compiled(): return cuda.count is not None
            def synchronize(): raise RuntimeError("CUDA error: device-side assert triggered")
        class _C:
            def _get_privateuse1_backend_name(): return "new"
        class Backend:
            def device_count(self): return 1
            def synchronize(self): raise RuntimeError("late")
    """,
    "cupy.py": """
        card = open("/dev/full")
        class cuda:
            class driver:
                def ctxGetCurrent(): raise RuntimeError("hipErrorUnknown")
            class runtime:
                is_hip = True
                def deviceSynchronize(): pass
    """,
    "tensorflow/__init__.py": """
        from types import SimpleNamespace as Space
        from tensorflow.python.eager import context
        def sync_devices(): assert context.modes, "graph mode"
        config = Space(list_logical_devices=lambda: [Space(device_type="GPU")])
        test = Space(experimental=Space(sync_devices=sync_devices))
    """,
    "tensorflow/python/eager/context.py": """
        import contextlib, types
        modes = []
        def context_safe(): return types.SimpleNamespace(_initialized=True)
        def eager_mode(): return contextlib.nullcontext(modes.append("eager"))
    """,
    "paddle.py": """
        class device:
            place = "cpu"
            def get_device(): return device.place
            def synchronize(): pass
    """,
}
FAULT = "CUDA_ERROR_ILLEGAL_ADDRESS: an illegal memory access was encountered"
CASES = {
    "no_framework": ("pass", "pass"),
    "jax_idle": ("import jax", "pass"),
    "jax_gpu": ("import jax; jax._backends['gpu'] = 1", "pass"),
    "jax_cpu": ("import jax; jax._backends['cpu'] = 1", "error no_device"),
    "jax_late_fault": (f"import jax; jax._backends['gpu'] = 1; jax.pending += [{FAULT!r}]", "gpu_fault memory_fault"),
    "jax_dropped": ("import jax; jax._backends['gpu'] = 1; jax.devices += [jax.device_put]", "gpu_fault memory_fault"),
    "cupy_on_rocm": ("import cupy", "pass"),
    "torch_chose_cpu": ("import torch", "pass"),
    "torch_sees_none": ("import torch; torch.cuda.count = 0", "error no_device"),
    "torch_helps_jax": ("import jax, torch; torch.cuda.count = 0; jax._backends['gpu'] = 1", "pass"),
    "torch_late_fault": ("import torch; torch.cuda.started = True", "gpu_fault device_assert"),
    "torch_new_backend": ("import torch; torch.cuda.count = 0; torch.new = torch.Backend()", "error"),
    "torch_cpu_build": ("import torch; torch.cuda.count = None", "error no_device"),
    "torch_cpu_reference": ("import torch; torch.cuda.count = None; torch.card = open('/dev/full')", "pass"),
    "torch_failed_to_start": ("import torch; torch.cuda.count = 0; torch.card = open('/dev/full')", "error no_device"),
    "tensorflow_graph": ("import tensorflow", "pass"),
    "paddle_xpu": ("import paddle; paddle.device.place = 'xpu:0'", "pass"),
    "paddle_cpu": ("import paddle", "error no_device"),
}


def write_fake_frameworks(project):
    for name, text in FAKE_FRAMEWORKS.items():
        project.write_file(name, text)
    methods = "".join(f"    def test_{name}(self): {body}\n" for name, (body, _) in CASES.items())
    project.write_file("test_on.py", f"import unittest\nclass T(unittest.TestCase):\n{methods}")


def test_frameworks_are_synchronized_and_cpu_fallback_is_an_error_on_an_accelerator(project):
    write_fake_frameworks(project)
    run = project.run_list("test_on.py", "--backend=cuda", "--devices=0", "--health=true", "--isolation=process")
    outcomes = {
        name.partition("::test_")[2]: f"{row['outcome']} {row['cause']}".strip() for name, row in run.rows.items()
    }
    assert outcomes == {name: expected for name, (_, expected) in CASES.items()}


def test_cpu_use_passes_when_the_device_is_cpu(project):
    write_fake_frameworks(project)
    run = project.run_list("test_on.py::T::test_jax_cpu\ntest_on.py::T::test_paddle_cpu", "--devices=cpu")
    assert list(run.outcomes.values()) == ["pass", "pass"]
