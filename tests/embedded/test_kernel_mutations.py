"""The Lua kernel tests pass on correct kernels, and fail by assertion on each kernel that returns wrong values."""

import json
import re
import subprocess
import sys
from pathlib import Path

from kernel_mutants import MUTATION_MARKER, MUTATIONS

from faultcage.embedded.kernels import KERNELS

TEST_DIRECTORY = Path(__file__).parent
LISTS_DIRECTORY = TEST_DIRECTORY.parents[1] / "testlists"

# Kernels that no test is named after, and the test that covers each.
COVERING_TESTS = {
    **dict.fromkeys(("lt", "le", "eq", "ne", "ge", "gt", "equal"), "logicalTensor"),
    **dict.fromkeys(("all", "any"), "allAndAny"),
    **dict.fromkeys(("range", "linspace"), "fill"),
    **dict.fromkeys(("rand", "random"), "uniform"),
    "copy": "copyNoncontiguous",
    "div": "cdiv",
    "dot": "mm",
    "eye": "diag",
    "mul": "cmul",
    "multinomial": "multinomial_with_replacement",
    "randn": "normal",
    "randperm": "multinomial_without_replacement_gets_all",
}
GPU_ONLY_TESTS = {
    *("streamWaitFor", "streamBarrier", "cudaEvent", "cudaHostTensor", "copyAsync", "get_device", "kernelP2PAccess"),
    *("streamWaitForMultiDevice", "streamBarrierMultiDevice", "multi_gpu_random", "multi_gpu_copy_noncontig"),
}


def read_test_names(list_name):
    """Return the test names in the shipped list `list_name`, including known faults."""
    return re.findall(r"^(?:#*|\[.*\] )(\w+)$", (LISTS_DIRECTORY / f"{list_name}.txt").read_text(), re.MULTILINE)


ALL_TEST_NAMES = read_test_names("all")


def run_jobs(jobs):
    command = [sys.executable, TEST_DIRECTORY / "kernel_mutants.py"]
    process = subprocess.run(
        command, input=json.dumps(jobs), stdout=subprocess.PIPE, text=True, check=True, timeout=600
    )
    return json.loads(process.stdout)


def parse_verdicts(output):
    return dict(re.findall(r"(\w+) \.* \[(PASS|FAIL|ERROR|SKIP)\]", re.sub(r"\x1b\[\d*m", "", output)))


def find_lua_tests(kernel):
    """Return the tests named after `kernel`, such as `sin1` and `sin2`, or else the test that covers it."""
    test_names = []
    for name in ALL_TEST_NAMES:
        is_other_kernel = name != kernel and name in KERNELS
        if re.fullmatch(rf"{kernel}\d?", name) and not is_other_kernel:
            test_names.append(name)
    return test_names or [COVERING_TESTS.get(kernel)]


def list_mutation_jobs():
    """Return a job for each kernel and mutation. Only "every_element" is applied to more than a kernel's first test."""
    jobs = []
    for kernel in KERNELS:
        for mutation in MUTATIONS:
            test_names = find_lua_tests(kernel)
            if mutation != "every_element":
                test_names = test_names[:1]
            jobs += [{"tests": [name], "seed": 7, "kernel": kernel, "mutation": mutation} for name in test_names]
    return jobs


def test_shipped_lists_have_162_unique_names_and_smoke_needs_no_gpu():
    assert len(ALL_TEST_NAMES) == len(set(ALL_TEST_NAMES)) == 162
    assert set() < set(read_test_names("smoke")) < set(ALL_TEST_NAMES) - GPU_ONLY_TESTS


def test_suite_passes_on_cpu_and_skips_only_gpu_tests():
    expected = dict.fromkeys(ALL_TEST_NAMES, "PASS") | dict.fromkeys(GPU_ONLY_TESTS, "SKIP")
    for output in run_jobs([{"tests": [".*"], "seed": seed} for seed in (0, 2**31 - 1)]):
        assert parse_verdicts(output) == expected, output


def test_random_data_depends_on_seed_but_not_on_other_selected_tests():
    def collect_failure_messages(tests, seed):
        [output] = run_jobs([{"tests": tests, "seed": seed, "kernel": "tan", "mutation": "one_element"}])
        return re.findall(r"tan \(inplace\).*expected \S+", output)

    isolated_messages = collect_failure_messages(["tan1"], 5)
    assert isolated_messages
    assert collect_failure_messages(["tan1", "sin.", "cos.", "exp.", "uniform"], 5) == isolated_messages
    assert collect_failure_messages(["tan1"], 6) != isolated_messages


def test_every_kernel_has_a_lua_test():
    assert [kernel for kernel in KERNELS if not set(find_lua_tests(kernel)) <= set(ALL_TEST_NAMES)] == []
    assert set(COVERING_TESTS) <= set(KERNELS)


def test_lua_tests_fail_when_their_kernel_is_mutated():
    jobs = list_mutation_jobs()
    surviving_mutants = []
    for job, output in zip(jobs, run_jobs(jobs), strict=True):
        [test] = job["tests"]
        # A mutation that never applied must leave the test passing: the wrapper alone must have no effect.
        expected = "PASS"
        if MUTATION_MARKER in output or job["mutation"] == "every_element":
            expected = "FAIL"
        if parse_verdicts(output) != {test: expected}:
            surviving_mutants.append((job["kernel"], job["mutation"], parse_verdicts(output)))
    assert surviving_mutants == []
