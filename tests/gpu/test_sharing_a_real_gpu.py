"""The tests of sharing that need nothing simulated, on the first real CUDA device."""

import os
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
from devices.test_sharing import (  # noqa: F401
    test_declared_memory_limits_concurrency_and_oversized_test_fails,
    test_fault_does_not_affect_concurrent_test,
    test_gpu_is_shared_by_default_and_streams_option_sets_queue_count,
    test_out_of_memory_test_is_rerun_in_isolation_and_serialized_in_next_run,
    test_shell_commands_get_exclusive_device,
)

from faultcage.devices.hardware import find_hardware
from faultcage.embedded.th import select_device_type

pytestmark = pytest.mark.skipif(select_device_type() != "gpu" or not find_spec("cupy"), reason="needs a GPU and CuPy")


@pytest.fixture
def gpu():
    device = find_hardware(None, None, None, os.environ).devices[0]
    if device.is_exclusive or device.has_shared_fault_domain or not device.free_memory_mb:
        pytest.skip("this GPU is not shared by default")
    return SimpleNamespace(env={}, options=[f"--devices={device.device_id}"], memory_mb=device.free_memory_mb)
