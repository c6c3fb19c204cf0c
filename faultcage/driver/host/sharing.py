"""How many tests a host's devices take at once, and the environment that each test gets there."""

import os
import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from faultcage.devices.hardware import Device, Hardware
from faultcage.devices.memory import MemorySampler
from faultcage.driver.host.resources import count_usable_cores, measure_total_memory_mb
from faultcage.model.launch import Launch
from faultcage.model.outcomes import Cause, Outcome
from faultcage.model.records import Result, format_device_label
from faultcage.model.settings import RunSettings
from faultcage.policy.messages import DeviceSpec, HostSpec

#: The approximate device memory of an idle context.
CONTEXT_MEMORY_MB = 600
#: Tests mostly wait for their contexts, and it takes this many to keep the GPU driver busy creating them.
_MIN_SHARING_JOB_COUNT = 4
#: The approximate host memory of a process that has loaded a framework and opened a device.
_JOB_HOST_MEMORY_MB = 1024
_MEMORY_TERM = re.compile(r"memory|alloc|\b(oom|v?ram|mem|\d* ?gi?b)\b", re.I)
#: Without these variables, JAX and TensorFlow allocate most of a device's memory at start-up.
_ON_DEMAND_ALLOCATION_VARIABLES = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}


def supports_context_holder(hardware: Hardware, device: Device) -> bool:
    """Return True if the vendor of `hardware` can keep a context open on `device`, and processes on it are isolated."""
    if device.is_exclusive or device.has_shared_fault_domain:
        return False
    return bool(hardware.get_context_holder_command() and device.free_memory_mb)


def build_host_spec(
    name: str, hardware: Hardware, settings: RunSettings, has_kernel_log: bool = False, core_count: int = 0
) -> HostSpec:
    """Describe the host `name` for the dispatcher. A `core_count` of 0 stands for all usable cores."""
    job_count = settings.jobs or _choose_job_count(hardware, settings, core_count or count_usable_cores())
    devices = tuple(_build_device_spec(hardware, device, settings, job_count) for device in hardware.devices)
    placeholder_device = DeviceSpec(format_device_label(hardware.backend, ()), job_count)
    return HostSpec(
        name,
        job_count,
        devices or (placeholder_device,),
        pinned=bool(devices),
        has_probe=bool(settings.health or hardware.get_probe_command()),
        can_recover=bool(settings.recover),
        has_kernel_log=has_kernel_log,
    )


def update_device_memory(spec: HostSpec, hardware: Hardware) -> HostSpec:
    """Return `spec` with its device memory measured again, since another run may have held the devices before."""
    if not any(device.capacity_is_automatic for device in spec.devices):
        return spec
    with closing(MemorySampler(hardware)) as sampler:
        memory_by_device = sampler.sample_memory()
    devices = []
    for device in spec.devices:
        if memory := memory_by_device.get(device.name):
            device = replace(device, memory_mb=_compute_memory_budget(memory.free_mb))
        devices.append(device)
    return replace(spec, devices=tuple(devices))


def is_resource_exhausted(result: Result, memory_was_low: bool) -> bool:
    """Return True if a lack of memory or of a context may explain `result`.

    Suites skip their large tests when memory is low, so a skip counts if `memory_was_low` or its message suggests it.
    """
    if result.outcome in (Outcome.SKIP, Outcome.XFAIL):
        return memory_was_low or bool(_MEMORY_TERM.search(result.message))
    if result.signal == "SIGABRT":
        # C++ code aborts when an allocation fails. A message alone excuses no crash, so low memory must have been seen.
        return memory_was_low and result.cause is Cause.DEVICE_OOM
    return result.cause in (Cause.DEVICE_OOM, Cause.HOST_OOM, Cause.NO_DEVICE) and not result.signal


def pin_launch(
    launch: Launch, hardware: Hardware, spec: HostSpec, devices: Sequence[str], stream_count: int | None
) -> Launch:
    """Return `launch` with the variables that pin it to `devices` and give it `stream_count` streams.

    The pinning comes last, so that no entry's environment can move a test to another test's device.
    """
    if devices:
        pinned_devices = [device for device in hardware.devices if device.device_id in devices]
        pinning = hardware.build_device_environment(pinned_devices)
    else:
        pinning = Hardware("cpu").build_device_environment([])
    defaults = {}
    if spec.pinned and any(device.capacity > 1 for device in spec.devices if device.name in devices):
        defaults = {name: value for name, value in _ON_DEMAND_ALLOCATION_VARIABLES.items() if name not in os.environ}
    defaults |= hardware.build_stream_environment(stream_count)
    return launch._replace(env=(*defaults.items(), *launch.env, *pinning.items()))


def _is_shared_automatically(hardware: Hardware, device: Device, settings: RunSettings) -> bool:
    return settings.per_device is None and supports_context_holder(hardware, device)


def _choose_job_count(hardware: Hardware, settings: RunSettings, core_count: int) -> int:
    """Return the default of `--jobs` for a host with `hardware` and `core_count` cores."""
    job_count = _count_useful_jobs(hardware, settings, core_count)
    if settings.per_device and hardware.backend != "cpu":
        return job_count
    return min(job_count, max(round(measure_total_memory_mb() / _JOB_HOST_MEMORY_MB), 1))


def _count_useful_jobs(hardware: Hardware, settings: RunSettings, core_count: int) -> int:
    """Return the number of jobs that keeps `hardware` and `core_count` cores busy."""
    if hardware.backend == "cpu":
        return core_count
    job_count = (len(hardware.devices) or 1) * (settings.per_device or 1)
    if any(_is_shared_automatically(hardware, device, settings) for device in hardware.devices):
        return max(job_count, core_count, _MIN_SHARING_JOB_COUNT)
    return job_count


def _build_device_spec(hardware: Hardware, device: Device, settings: RunSettings, job_count: int) -> DeviceSpec:
    """Describe `device` for the dispatcher, on a host that runs `job_count` jobs."""
    is_automatic = _is_shared_automatically(hardware, device, settings)
    capacity = settings.per_device or 1
    if is_automatic:
        capacity = job_count
    memory_mb = 0
    if device.free_memory_mb:
        memory_mb = _compute_memory_budget(device.free_memory_mb)
    return DeviceSpec(
        device.device_id,
        capacity=capacity,
        capacity_is_automatic=is_automatic,
        memory_mb=memory_mb,
        faults_spread=device.has_shared_fault_domain,
        has_context_holder=supports_context_holder(hardware, device) and not settings.health,
    )


def _compute_memory_budget(free_mb: int) -> int:
    """Return the part of `free_mb` that the context holder leaves to tests. It is never 0, which means unknown."""
    return max(free_mb - CONTEXT_MEMORY_MB, 1)
