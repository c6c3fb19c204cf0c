"""`--poison`, with planted reads of uninitialized memory."""

import importlib.util
import shlex
import shutil
import subprocess

import pytest

requires_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
UNINITIALIZED = ("fail", "uninitialized_memory")
PASS = ("pass", "")

C_PROGRAM = r"""
#include <stdlib.h>
#include <string.h>

int main(int argc, char **argv) {
    size_t size = atol(argv[2]);
    void *block;
    if (!strcmp(argv[1], "reused")) free(calloc(size, 1));
    if (!strcmp(argv[1], "aligned")) posix_memalign(&block, 64, size);
    else if (!strcmp(argv[1], "zeroed")) block = calloc(size, 1);
    else block = malloc(size);
    if (!strcmp(argv[1], "pointer")) {
        char *optional = ((char **)block)[size / 16];
        return optional ? *optional : 0;
    }
    if (!strcmp(argv[1], "abort")) abort();
    /* As a GEMM with beta = 0 that reads its output. Only NaN survives the multiplication. */
    return 0 * ((float *)block)[size / 8] != 0 || 0 * ((double *)block)[size / 16] != 0;
}
"""

NUMPY_TESTS = """
import numpy, pytest

@pytest.mark.parametrize("size", [8, 100_000])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_read(dtype, size):
    numpy.zeros(size, dtype)  # The next array gets this block.
    assert not numpy.isnan(numpy.empty(size, dtype)).all()

def test_healthy():
    assert numpy.zeros(8).sum() == numpy.zeros(100_000).sum() == 0
"""

ORDER_DEPENDENT_TESTS = """
import numpy

def test_a_writes():
    numpy.full(111, numpy.nan)

def test_b_reads():
    assert not numpy.isnan(numpy.empty(111)).all()
"""

FAKE_CUPY = """
import types
events, hooks = [], []

class MemoryHook:
    def __enter__(self): hooks.append(self)

class Stream:
    ptr, done, capturing = 7, True, False
    def is_capturing(self): return self.capturing
    def synchronize(self): events.append("synchronize")

stream = Stream()
runtime = types.SimpleNamespace(is_hip=False, memsetAsync=lambda *arguments: events.append(arguments))
cuda = types.SimpleNamespace(MemoryHook=MemoryHook, get_current_stream=lambda: stream, runtime=runtime)

def allocate(pointer):
    events.clear()
    for hook in hooks:
        hook.malloc_postprocess(device_id=0, size=100, mem_size=512, mem_ptr=pointer, pmem_id=1)
    return events
"""

CUPY_SCRIPT = """
import cupy
assert cupy.events == []
assert cupy.allocate(4096) == [(4096, 255, 512, 7), "synchronize"]
assert cupy.allocate(0) == []
cupy.stream.done = False
assert cupy.allocate(4096) == [(4096, 255, 512, 7)]
cupy.stream.capturing = True
assert cupy.allocate(4096) == []
"""

TORCH_TESTS = """
import pytest, torch

library = torch.library.Library("aten", "IMPL")

def allocate(size, *_, dtype=None, **__):
    tensor = torch._C._acc.create_empty_tensor(tuple(size), dtype or torch.float32)
    tensor.content = torch.zeros(size, dtype=dtype)
    return tensor

def copy(source, target, non_blocking=False):
    target.content.copy_(source)
    return target

library.impl("empty.memory_format", allocate, "PrivateUse1")
library.impl("empty_strided", allocate, "PrivateUse1")
library.impl("_copy_from", copy, "PrivateUse1")
torch.utils.backend_registration._setup_privateuseone_for_python_backend("npu")
torch.npu.synchronize = lambda: None

@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_read_on_host(dtype):
    assert not torch.empty(1000, dtype=dtype).isnan().all()

def test_read_on_device():
    content = torch.empty(64, dtype=torch.bfloat16, device="npu").content
    assert not content.isnan().all()

def test_read_in_native_code():
    content = torch.empty_like(torch.empty(64, device="npu")).content
    assert not content.isnan().all()

def test_healthy():
    assert torch.empty(64, device="npu")._version == 0
    assert not (torch.cuda.is_initialized() or torch.are_deterministic_algorithms_enabled())
"""


def get_results(finished):
    return {name: (row["outcome"], row["cause"]) for name, row in finished.rows.items()}


def assert_only_reads_fail(finished, test_count):
    results = get_results(finished)
    assert len(results) == test_count, finished.out
    for name, result in results.items():
        assert result == (PASS if name.endswith("test_healthy") else UNINITIALIZED), finished.out


def run_reproducer(project, name):
    script = project.run_command("reproducer", name).out
    return subprocess.run(["sh"], input=script, cwd=project.path, env=project.env, capture_output=True, text=True)


@requires_compiler
def test_c_program_reads_nan_only_when_poisoned(project):
    project.write_file("read.c", C_PROGRAM)
    subprocess.run(["cc", "-w", "-O0", "read.c", "-o", "read"], cwd=project.path, check=True)
    reads = {"small": "new 64", "mapped": "new 4000000", "cached": "reused 64", "aligned": "aligned 4096"}
    others = {"zeroed": "zeroed 4000000", "pointer": "pointer 4000000", "abort": "abort 64"}
    text = "".join(f"{name} $ ./read {arguments}\n" for name, arguments in (reads | others).items())
    plain = get_results(project.run_list(text, "--isolation", "process"))
    crash = plain.pop("abort")
    assert set(plain.values()) == {PASS}

    finished = project.run_list(text, "--poison")
    expected = dict.fromkeys(reads, UNINITIALIZED)
    expected |= {"zeroed": PASS, "pointer": ("crash", "uninitialized_memory"), "abort": crash}
    assert (finished.status, get_results(finished)) == (1, expected)
    assert project.run_command("debug", "small").status == 1
    assert project.run_command("debug", "small", "--no-poison").status == 0
    assert run_reproducer(project, "small").returncode == 1
    assert run_reproducer(project, "zeroed").returncode == 0


@requires_compiler
def test_program_with_address_sanitizer_starts_and_is_poisoned(project):
    project.write_file("read.c", C_PROGRAM)
    if subprocess.run(["cc", "-w", "-fsanitize=address", "read.c", "-o", "read"], cwd=project.path).returncode:
        pytest.skip("needs AddressSanitizer")
    text = "zeroed $ ./read zeroed 100000\nnew $ ./read new 100000"
    finished = project.run_list(text, "--poison", env={"ASAN_OPTIONS": "detect_leaks=0"})
    assert get_results(finished) == {"zeroed": PASS, "new": UNINITIALIZED}


def test_every_numpy_array_of_a_worker_is_poisoned(project):
    pytest.importorskip("numpy")
    project.write_file("test_reads.py", NUMPY_TESTS)
    assert_only_reads_fail(project.run_command("test_reads.py", "--poison", "-j1"), 7)


def test_order_dependent_read_is_explained_and_reproduced_by_every_command(project):
    pytest.importorskip("numpy")
    project.write_file("test_order.py", ORDER_DEPENDENT_TESTS)
    name = "test_order.py::test_b_reads"
    finished = project.run_command("test_order.py", "-j1")
    assert get_results(finished) == {"test_order.py::test_a_writes": PASS, name: UNINITIALIZED}
    assert f"fail with --poison, which fills new memory with NaN: {name}." in finished.out

    assert project.run_command("debug", name).status == 1
    assert "1 failed" in run_reproducer(project, name).stdout
    stress = project.run_command("stress", name, "--runs", "1", "--no-diagnosis")
    assert stress.status == 1, stress.out + stress.err
    arguments = finished.out.partition("reproduce: ")[2].splitlines()[0].partition("runtests.py ")[2]
    assert get_results(project.run_command(*shlex.split(arguments), "--isolation", "cold")) == {name: UNINITIALIZED}


def test_cupy_block_is_filled_on_the_current_stream_unless_that_is_capturing(project):
    project.write_file("cupy.py", FAKE_CUPY)
    project.write_file("check.py", CUPY_SCRIPT)
    finished = project.run_list("check $ python check.py", "--poison")
    assert get_results(finished) == {"check": PASS}, project.read_log("check")


def test_storage_of_the_embedded_runtime_is_poisoned(project):
    pytest.importorskip("lupa")
    project.write_file(
        "planted.lua",
        """
        local tester, tests = torch.Tester(), torch.TestSuite()
        function tests.read() tester:asserteq(torch.FloatTensor(4):sum(), 0) end
        function tests.healthy() tester:asserteq(torch.FloatTensor(4):zero():sum(), 0) end
        planted = {test = function(names) tester:add(tests); tester:run(names) end}
        """,
    )
    text = """th -lplanted -e "planted.test('read')"\nth -lplanted -e "planted.test('healthy')"\n"""
    finished = project.run_list(text, "--poison", "--th", "embedded")
    assert list(get_results(finished).values()) == [UNINITIALIZED, PASS], finished.out


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
def test_pytorch_is_poisoned_on_the_host_and_on_an_out_of_tree_backend(project):
    project.write_file("test_reads.py", TORCH_TESTS)
    assert_only_reads_fail(project.run_command("test_reads.py", "--poison", "-j1"), 7)
