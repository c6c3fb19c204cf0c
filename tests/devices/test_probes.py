import ctypes.util
import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from faultcage.devices.hardware import PROBE_EXIT_BUSY, PROBE_EXIT_UNAVAILABLE, Hardware

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}


def run_probe(backend, **environ):
    command = Hardware(backend, is_detected=True).get_probe_command()
    result = subprocess.run(command, env=os.environ | environ, capture_output=True, text=True, timeout=60)
    return result.returncode, (result.stdout + result.stderr).strip()


@contextmanager
def start_other_client(gpu, megabytes=0):
    code = f"import simulated_cuda; simulated_cuda.allocate_memory({megabytes}); print(flush=True); open(0).read()"
    with subprocess.Popen([sys.executable, "-S", "-c", code], env=os.environ | gpu.env, **PIPES) as process:
        assert process.stdout.readline() == "\n"
        yield
        process.kill()


@contextmanager
def start_context_holder(gpu):
    """Yield the context holder's first message, and a function that requests a probe and returns its error."""

    def request_probe():
        print("{}", file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())["problem"]

    env = os.environ | gpu.env | {"FAULTCAGE_CHANNEL": "/dev/stdin /dev/stdout"}
    with subprocess.Popen(Hardware("cuda", is_detected=True).get_context_holder_command(), env=env, **PIPES) as process:
        yield json.loads(process.stdout.readline()), request_probe


def test_cuda_probe_checks_each_visible_device_with_one_queue(simulate):
    gpu = simulate(devices=3)
    gpu.get_device_file("wedged", 0).touch()
    assert run_probe("cuda", **gpu.env, CUDA_VISIBLE_DEVICES="2,1") == (0, "ok")
    assert [context[1:] for context in gpu.read_contexts()] == [(2, 1), (1, 1)]
    assert run_probe("cuda", **gpu.env, CUDA_VISIBLE_DEVICES="") == (1, "cuInit failed: CUDA_ERROR_NO_DEVICE (100)")


@pytest.mark.parametrize(
    ("state_file", "message"), [("wedged", "CUDA_ERROR_DEVICE_UNAVAILABLE"), ("idle", "incorrect result")]
)
def test_cuda_probe_reports_reason_for_unhealthy_device(simulate, state_file, message):
    gpu = simulate()
    gpu.get_device_file(state_file).touch()
    status, output = run_probe("cuda", **gpu.env)
    assert status == 1 and message in output


@pytest.mark.parametrize(("gpu_options", "megabytes"), [({"memory_mb": 2000}, 1000), ({"exclusive": True}, 0)])
def test_cuda_probe_reports_busy_when_device_is_in_use(simulate, gpu_options, megabytes):
    gpu = simulate(**gpu_options)
    with start_other_client(gpu, megabytes), start_context_holder(gpu) as (first_message, _):
        assert run_probe("cuda", **gpu.env)[0] == PROBE_EXIT_BUSY
        assert first_message["busy"] and "cuDevicePrimaryCtxRetain failed" in first_message["problem"]
    assert run_probe("cuda", **gpu.env) == (0, "ok")


def test_context_holder_probes_with_one_context_when_memory_is_full(simulate):
    gpu = simulate(memory_mb=2 * 522)
    with start_context_holder(gpu) as (first_message, request_probe), start_other_client(gpu):
        assert (first_message, request_probe(), request_probe()) == ({"ready": True}, "", "")
        gpu.get_device_file("idle").touch()
        assert "incorrect result" in request_probe()
        gpu.get_device_file("wedged").touch()
        assert "CUDA_ERROR_UNKNOWN" in request_probe()
    assert [queue_count for _, _, queue_count in gpu.read_contexts()] == [1, 8]


@pytest.fixture(scope="module")
def hip_directory(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    directory = tmp_path_factory.mktemp("hip")
    source = Path(__file__).with_name("fake_hip.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", directory / "libamdhip64.so", source], check=True)
    return directory


@pytest.mark.parametrize(
    ("fault", "expected", "message"),
    [
        ("", 0, "ok"),
        ("hipMalloc", 1, "hipMalloc failed: FAKE_ERROR (700)"),
        ("hipDeviceSynchronize", 1, "hipDeviceSynchronize failed"),
        ("absent", 1, "no device is visible"),
        ("idle", 1, "incorrect result: 512 of 1024"),
        ("full", PROBE_EXIT_BUSY, "hipMalloc failed"),
    ],
)
def test_hip_probe_exit_status_matches_injected_fault(hip_directory, fault, expected, message):
    status, output = run_probe("rocm", LD_LIBRARY_PATH=str(hip_directory), FAKE_HIP_FAULT=fault)
    assert status == expected and message in output


@pytest.mark.parametrize(
    ("backend", "library", "expected"), [("cuda", "cuda", 1), ("rocm", "amdhip64", PROBE_EXIT_UNAVAILABLE)]
)
def test_probe_error_names_missing_library(backend, library, expected, tmp_path):
    if ctypes.util.find_library(library):
        pytest.skip("the real library is installed")
    status, output = run_probe(backend, LD_LIBRARY_PATH="", ROCM_PATH=str(tmp_path))
    assert status == expected and f"lib{library}.so" in output
