"""The dispatcher's inputs (host specifications, scheduled tests and events) and outputs (host commands)."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from enum import Enum

from faultcage.model.launch import ProcessExit, Step
from faultcage.model.outcomes import FATAL_OUTCOMES, WORKER_ENDING_CAUSES, Cause
from faultcage.model.records import AttemptStarted, Record, Result, Test


@dataclass(frozen=True, slots=True)
class DeviceSpec:
    #: The device's token. A host with no known devices has one placeholder device, `cpu` or `unpinned`.
    name: str
    #: The maximum number of tests that run on it at once.
    capacity: int = 1
    #: The user did not set the capacity, so it applies only to tests that can share, and only as memory allows.
    capacity_is_automatic: bool = False
    #: 0 if unknown.
    memory_mb: int = 0
    #: One test's fault reaches every test on the device, as under MPS.
    faults_spread: bool = False
    #: A helper process keeps a context open on the device, which makes a probe almost free.
    has_context_holder: bool = False


@dataclass(frozen=True, slots=True)
class HostSpec:
    name: str
    slot_count: int
    devices: tuple[DeviceSpec, ...]
    #: False if the host's only device is a placeholder.
    pinned: bool = True
    has_probe: bool = False
    can_recover: bool = False
    #: The kernel log is monitored. It may report a fault after the faulting process has exited.
    has_kernel_log: bool = False


@dataclass(frozen=True, slots=True)
class ResourceRequirements:
    min_device_count: int = 1
    #: The process gets this many devices if the host has them.
    preferred_device_count: int = 1
    #: Nothing else runs on the host.
    exclusive_host: bool = False
    #: Nothing else runs on the devices.
    exclusive_device: bool = False
    #: The process may share a device whose capacity is automatic.
    can_share_device: bool = True
    locks: tuple[str, ...] = ()
    #: The names of the devices that it may use; empty for any.
    allowed_devices: tuple[str, ...] = ()


@dataclass(slots=True)
class ScheduledTest:
    """A test, with the scheduling data that its adapter and earlier runs provide."""

    test: Test
    requirements: ResourceRequirements
    #: Equal for tests that share a fork server or can share a worker; None if the test shares nothing.
    affinity_key: Hashable = None
    #: The test may run in a worker: a process that runs several tests with the same `affinity_key`.
    runs_in_worker: bool = False
    #: Its worker receives all its tests at start-up and runs them in its own order, as a test binary does.
    is_batch: bool = False
    #: The exact number of workers that the tests with this `affinity_key` are divided among.
    shard_count: int | None = None
    #: The file for which forking is disabled if a fork is shown to change the result; empty if there is none.
    fork_group: str = ""
    #: The file and the class of the test, outermost first. Workers keep the tests of a scope together.
    scope: tuple[str, ...] = ()
    expected_seconds: float | None = None
    memory_mb: int | None = None


@dataclass(slots=True)
class AuxiliaryTask:
    """A process that is not a test, such as discovery or a build."""

    step: Step
    requirements: ResourceRequirements
    #: The file or library that the task discovers; empty if it is not a discovery.
    subject: str = ""
    #: The task resets the device, so the host closes its own contexts first.
    resets_device: bool = False
    #: Set when the task has finished.
    process_exit: ProcessExit | None = None


# Events


@dataclass(slots=True)
class Submit:
    items: Sequence[ScheduledTest | AuxiliaryTask]
    #: Run the tests once each, in this order and in one process.
    as_sequence: bool = False
    #: Start no more of the tests once this many have failed. 0 is no limit.
    max_failures: int = 0


class Conclude:
    """No more tests will be submitted for now: probe the devices, wait for kernel lines, and attribute faults."""


class Tick:
    """The dispatcher's deadline has passed."""


class Stop:
    """All running processes have been killed, and nothing more may start."""


@dataclass(slots=True)
class StepFinished:
    """A `RunTests`, `StopWorker` or `RunAuxiliaryTask` command has finished."""

    host: str
    slot: int
    #: One for each attempt; None for a test that a batch never reached.
    results: Sequence[Result | None]
    #: The result of the process as a whole.
    process_result: Result
    #: It includes the output only for an auxiliary task.
    process_exit: ProcessExit
    #: The failure came after the test's own code had finished: in the tear-down of a class, module or session, or at
    #: the shutdown of the process. Any test of the worker may have caused it.
    failed_after_test: bool = False
    #: The versions of the frameworks that the harness had loaded.
    versions: dict[str, str] | None = None
    #: The process lacked memory or a context, or a test skipped and lack of memory may be the reason.
    resource_exhausted: bool = False
    #: The worker's host or device memory has grown so much that it must be replaced.
    exceeds_memory_budget: bool = False
    #: The harness cannot keep tests apart any more. The result counts only if it is the first of its process.
    requires_own_process: bool = False
    #: With `resource_exhausted`: spares, which occupy no slot, had contexts on the devices.
    competed_with_spares: bool = False
    #: The kernel's OOM killer ended the process or one of its descendants.
    was_oom_killed: bool = False
    #: How long ago the process started. A spare, and so its context, is older than its first command.
    process_age_seconds: float = 0.0

    @property
    def has_fatal_outcome(self) -> bool:
        return self.process_result.outcome in FATAL_OUTCOMES or self.process_result.cause is Cause.NO_DEVICE

    @property
    def ends_worker(self) -> bool:
        """Whether the process must not run another test."""
        return self.has_fatal_outcome or self.requires_own_process or self.process_result.cause in WORKER_ENDING_CAUSES


class ProbeStatus(Enum):
    HEALTHY = "healthy"
    FAILED = "failed"
    #: The device's memory is full, or another process uses the device exclusively.
    BUSY = "busy"
    #: The probe cannot be used on this host.
    UNAVAILABLE = "unavailable"


@dataclass(slots=True)
class ProbeFinished:
    host: str
    device: str
    status: ProbeStatus
    error_message: str = ""
    seconds: float = 0.0


@dataclass(slots=True)
class RecoveryFinished:
    host: str
    device: str


@dataclass(slots=True)
class KernelFaultLogged:
    """The kernel log has reported a fault."""

    host: str
    #: The devices that the line may refer to.
    devices: tuple[str, ...]
    result: Result
    #: The line was logged at most this long ago.
    max_age_seconds: float = 0.0
    pid: int | None = None
    #: The attempts and the discoveries whose processes `pid` may belong to.
    attempt_ids: tuple[int, ...] = ()
    discovery_subjects: tuple[str, ...] = ()
    #: `pid` can belong only to those listed. If none is listed, it belongs to another program.
    pid_is_traced: bool = False
    #: The line only accompanies another line about the same fault.
    is_detail_line: bool = False
    #: The position in the kernel log after the line.
    position: str = ""


class HostLossKind(Enum):
    """What is known about why a host was lost."""

    DOWN = "it went down without warning"
    UNCERTAIN = "it was told to stop, or only the connection to it was lost"
    PREEMPTED = "its owner reclaimed it, so no test is the cause"


@dataclass(slots=True)
class HostLost:
    host: str
    reason: str
    kind: HostLossKind = HostLossKind.DOWN


Event = Submit | Conclude | Tick | Stop | StepFinished | ProbeFinished | RecoveryFinished | KernelFaultLogged | HostLost

# Host commands


@dataclass(slots=True)
class RunTests:
    """Run one test, or a batch, in the slot's running worker or else in a new process."""

    host: str
    slot: int
    devices: tuple[str, ...]
    starts: list[AttemptStarted]
    tests: list[Test]
    #: End the process afterwards. Otherwise it waits for the next command, unless `StepFinished.ends_worker`.
    is_last: bool = True
    #: The test that this worker runs next, unless it is stopped first. Fixtures that the two share stay set up.
    next_test: Test | None = None
    #: The journal must be on disk before the test starts. False if a `Reservation` on disk already names the test.
    requires_sync: bool = True
    #: No other process may have a context on the devices meanwhile, not even an idle one.
    requires_sole_context: bool = False
    #: No spare may have a context on the devices meanwhile.
    requires_exclusive_device: bool = False
    #: The test has run out of device memory before, so the context holder must exit too.
    needs_all_memory: bool = False
    #: A timeout that is shorter than the test's own.
    timeout_seconds: float | None = None
    #: The number of further processes that could usefully be loaded in advance.
    queued_count: int = 0
    #: The next queued test that has a different fork server.
    prefetch_test: Test | None = None
    #: The number of workers like this one that the host should keep loaded, if a fork cannot provide them at once.
    spare_count: int = 0
    #: A worker like this one, but not forked, will be needed to confirm failures.
    needs_cold_spare: bool = False


@dataclass(slots=True)
class StopWorker:
    """End the slot's idle worker through its normal shutdown."""

    host: str
    slot: int
    devices: tuple[str, ...]


@dataclass(slots=True)
class RunAuxiliaryTask:
    host: str
    slot: int
    devices: tuple[str, ...]
    task: AuxiliaryTask


@dataclass(slots=True)
class ProbeDevice:
    host: str
    device: str
    #: Use the context holder's context instead of creating one.
    quick: bool = False
    #: First end every idle process that has a context on the device.
    release_contexts: bool = False
    #: Where there is no probe command, a test that has passed on the device.
    probe_test: Test | None = None


@dataclass(slots=True)
class RecoverDevice:
    host: str
    device: str


HostCommand = RunTests | StopWorker | RunAuxiliaryTask | ProbeDevice | RecoverDevice
Action = HostCommand | Record
