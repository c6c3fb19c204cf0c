"""The outcomes and causes of tests, and the sets of them that decisions depend on."""

from enum import StrEnum


class Outcome(StrEnum):
    """The value of the `outcome` column."""

    #: The test reported success, and no crash or fault is attributed to it.
    PASS = "pass"
    #: A Torch7 test finished without making an assertion.
    NO_ASSERTS = "no_asserts"
    #: The test skipped itself, or the run lacks the backend or the devices that its entry requires.
    SKIP = "skip"
    #: The list comments the test out, so it was not started.
    KNOWN_FAULT = "known_fault"
    #: The test failed an assertion or raised an exception, as its entry or its framework's mark expects.
    XFAIL = "xfail"
    #: The test failed, and then passed with the same seed: on a retry, or without the tests before it.
    FLAKY = "flaky"
    #: The test passed, although it is expected to fail.
    XPASS = "xpass"
    #: An assertion failed, or a command exited with a failing status.
    FAIL = "fail"
    #: The test raised an exception, could not be loaded or does not exist.
    ERROR = "error"
    #: The test's process or one of its descendants died, or the process exited without a verdict.
    CRASH = "crash"
    #: The device faulted, and the fault is attributed to the test.
    GPU_FAULT = "gpu_fault"
    #: The test was killed at its timeout.
    TIMEOUT = "timeout"
    #: The run ended before the test had a result.
    NOT_RUN = "not_run"


class Cause(StrEnum):
    """The value of the `cause` column, which qualifies an outcome."""

    #: A kernel accessed an illegal or misaligned address. Examples: an amdgpu page fault, Xid 31.
    MEMORY_FAULT = "memory_fault"
    #: An assertion in a kernel failed.
    DEVICE_ASSERT = "device_assert"
    #: A kernel failed in another way. Examples: an illegal instruction, a launch failure, Xid 13, 43, 94 or an unknown
    #: Xid.
    KERNEL_ERROR = "kernel_error"
    #: The device stopped responding. Examples: a launch or ring timeout, NCCL's watchdog, Xid 8, 109 or 119.
    DEVICE_HANG = "device_hang"
    #: The device became unusable. Examples: an uncorrectable ECC error, a failed probe or reset, Xid 48 or 79.
    DEVICE_LOST = "device_lost"
    #: Device memory is exhausted. Example: `cudaErrorMemoryAllocation`.
    DEVICE_OOM = "device_oom"
    #: Host memory is exhausted. Examples: `std::bad_alloc`, the OOM killer.
    HOST_OOM = "host_oom"
    #: A kernel needs more shared memory, registers, TPU VMEM or other on-chip resources than the hardware has.
    RESOURCE_LIMIT = "resource_limit"
    #: The test could not use its device. Examples: an old GPU driver, a missing library, no kernel image, a whole
    #: framework that fell back to the CPU.
    NO_DEVICE = "no_device"
    #: Host code crashed with SIGSEGV, SIGABRT, SIGBUS, SIGILL or SIGFPE.
    HOST_CRASH = "host_crash"
    #: The machine went down while the test was running.
    HOST_LOST = "host_lost"
    #: The row reports a shard that is missing, duplicated or incompatible with the others.
    BAD_MERGE = "bad_merge"
    #: The test failed after other tests in a worker, and passes without them.
    ORDER_DEPENDENT = "order_dependent"
    #: The test passes where new memory happens to be zero, and fails where it is poisoned.
    UNINITIALIZED_MEMORY = "uninitialized_memory"
    #: The test passed, but one of its operators ran on the CPU.
    CPU_FALLBACK = "cpu_fallback"
    #: The entry option `quarantine` covers the failure, so it does not fail the run.
    QUARANTINED = "quarantined"


#: The test itself reported the failure. Only these outcomes can be expected or retried.
NONFATAL_FAILURES = frozenset({Outcome.FAIL, Outcome.ERROR})
#: The test's process was terminated, or its device faulted.
FATAL_OUTCOMES = frozenset({Outcome.CRASH, Outcome.GPU_FAULT, Outcome.TIMEOUT})
#: The outcomes that fail a run.
FAILING_OUTCOMES = NONFATAL_FAILURES | FATAL_OUTCOMES | {Outcome.XPASS, Outcome.NOT_RUN}

#: The causes that make the outcome `gpu_fault`.
GPU_FAULT_CAUSES = frozenset(
    {Cause.MEMORY_FAULT, Cause.DEVICE_ASSERT, Cause.KERNEL_ERROR, Cause.DEVICE_HANG, Cause.DEVICE_LOST}
)
#: A worker is replaced after a test with one of these causes, even if the outcome is not fatal.
WORKER_ENDING_CAUSES = GPU_FAULT_CAUSES | {Cause.DEVICE_OOM, Cause.HOST_OOM, Cause.NO_DEVICE, Cause.HOST_CRASH}
