"""The records of a journal. Each class in `Record` is one type of line, identified by its `journal_tag`.

Each field declares its journal key. Secrets in its text are masked unless it declares another `Redaction`.
"""

from dataclasses import dataclass, field
from enum import StrEnum
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, ClassVar

from faultcage.model.entries import EntryState
from faultcage.model.operators import OperatorFinding
from faultcage.model.options import DEFAULT_ENTRY_OPTIONS, EntryOptions
from faultcage.model.outcomes import Cause, Outcome
from faultcage.model.schema import TRANSIENT, Key, Redaction
from faultcage.model.settings import RunSettings

#: The directory of a run. Policy code passes it along without accessing it.
RunDirectory = Path


@dataclass(slots=True)
class CaseResult:
    """What a JUnit or TAP report says about one case. The fields after `name` are those of `Result`."""

    #: Without the name of its entry.
    name: Annotated[str, Key("name")]
    outcome: Annotated[Outcome, Key("outcome")]
    message: Annotated[str, Key("message")] = ""
    details: Annotated[str, Key("details")] = ""
    duration: Annotated[float, Key("duration")] = 0.0
    cause: Annotated[Cause | None, Key("cause")] = None
    signature: Annotated[str, Key("signature")] = ""
    kernel_name: Annotated[str, Key("kernel_name")] = ""
    group_id: Annotated[str, Key("group"), Redaction.NONE] = ""

    def build_result(self) -> Result:
        """Return this as the result of a test."""
        return Result(
            self.outcome,
            self.cause,
            self.message,
            duration=self.duration,
            signature=self.signature,
            kernel_name=self.kernel_name,
            group_id=self.group_id,
            details=self.details,
        )

    def update_from(self, result: Result) -> None:
        """Take the outcome and the diagnosis of `result`."""
        self.outcome = result.outcome
        self.message = result.message
        self.details = result.details or ""
        self.cause = result.cause
        self.signature = result.signature
        self.kernel_name = result.kernel_name


@dataclass(slots=True)
class CaseMark:
    """A list line that gives `xfail` or `quarantine` to cases of an entry with `junit=` or `tap`."""

    #: The name of a case without that of its entry, or a pattern.
    name: Annotated[str, Key("name")]
    options: Annotated[EntryOptions, Key("options"), Redaction.REFERENCE]
    reason: Annotated[str, Key("reason")] = ""
    is_literal: Annotated[bool, Key("literal")] = False


@dataclass(slots=True)
class Result:
    """The result of one attempt, before retries and expectations are applied."""

    outcome: Annotated[Outcome, Key("outcome")]
    cause: Annotated[Cause | None, Key("cause")] = None
    message: Annotated[str, Key("message")] = ""
    assertion_count: Annotated[int | None, Key("asserts")] = None
    exit_code: Annotated[int | None, Key("exit_code")] = None
    signal: Annotated[str, Key("signal"), Redaction.NONE] = ""
    duration: Annotated[float, Key("duration")] = 0.0
    #: Relative to the run directory.
    log_path: Annotated[str, Key("log"), Redaction.NONE] = ""
    #: The kernel log lines that are attributed to the test.
    kernel_log_lines: Annotated[str, Key("kernel")] = ""
    #: The test's body did not run or could not be evaluated, so `xfail` does not cover this result.
    unreached: Annotated[bool, Key("unreached")] = False
    #: The name of the signature that determined `cause`.
    signature: Annotated[str, Key("signature")] = ""
    #: The GPU kernel that faulted, if the output names it.
    kernel_name: Annotated[str, Key("kernel_name")] = ""
    #: The peak memory usage of the test's processes on one device.
    device_memory_mb: Annotated[int | None, Key("device_memory_mb")] = None
    #: The peak resident size of the largest of the test's processes.
    host_memory_mb: Annotated[int | None, Key("host_memory_mb")] = None
    #: The id of its failure group, computed when the attempt ends. Empty for a success, and in formats 1 and 2.
    group_id: Annotated[str, Key("group"), Redaction.NONE] = ""
    #: No state that other tests leave in a process can cause this failure, so it needs no confirmation.
    is_state_independent: Annotated[bool, Key("state_independent")] = False
    #: The cases that an entry with `junit=` or `tap` reported.
    cases: Annotated[list[CaseResult] | None, Key("cases")] = None
    #: For one such case, the report's text about its failure, which takes the place of the log. Otherwise None.
    details: Annotated[str | None, TRANSIENT] = None
    #: The operators that were missing, lacked a dtype or fell back to the CPU. None if the output was not searched.
    operators: Annotated[list[OperatorFinding] | None, Key("operators"), Redaction.NONE] = None
    #: The JSON values that the test recorded, as with pytest's `record_property`, by name.
    properties: Annotated[dict[str, Any] | None, Key("properties")] = None


@dataclass(slots=True)
class Test:
    """A planned test, which becomes one row of the result table."""

    __test__ = False  # pytest would otherwise try to collect it

    name: Annotated[str, Key("name"), Redaction.TEST_NAME]
    #: The name of its entry parser in `adapters.registry`; empty for a placeholder row.
    kind: Annotated[str, Key("kind"), Redaction.NONE]
    #: What the adapter runs: a Torch7 name, a Python id or a command.
    target: Annotated[str, Key("target"), Redaction.REFERENCE]
    options: Annotated[EntryOptions, Key("options"), Redaction.REFERENCE] = DEFAULT_ENTRY_OPTIONS
    seed: Annotated[int, Key("seed")] = 0
    #: `th`, `embedded`, `python` or `shell`.
    runtime: Annotated[str, Key("runtime"), Redaction.NONE] = ""
    #: Its state in the list. A known fault without `preset_result` runs, as with `--known-faults`.
    state: Annotated[EntryState, Key("state")] = EntryState.ACTIVE
    #: The trailing comment of its entry.
    reason: Annotated[str, Key("reason")] = ""
    line: Annotated[int, Key("line")] = 0
    #: The data from discovery that the adapter needs in order to start the test.
    hints: Annotated[dict[str, Any] | None, Key("hints"), Redaction.REFERENCE] = None
    #: The result of a test that is never started.
    preset_result: Annotated[Result | None, Key("preset")] = None
    #: The marks, tags and labels from its test framework.
    labels: Annotated[list[str] | None, Key("labels")] = None
    #: Its index in the run's tests, assigned when its `Plan` is applied.
    index: Annotated[int, TRANSIENT] = -1
    case_marks: Annotated[list[CaseMark] | None, Key("case_marks")] = None
    #: The cases that the run was asked for, without its own name. It fails if it does not report one of them.
    selected_cases: Annotated[list[str] | None, Key("selected_cases")] = None

    @property
    def reports_cases(self) -> bool:
        """Whether it is a command whose JUnit or TAP report gives further rows."""
        return self.kind == "shell" and self.options.reports_cases


class Purpose(StrEnum):
    """The command that created a run directory. Only `RUN` is a run of a list; the others are investigations."""

    RUN = "run"
    STRESS = "stress"
    BISECT_ORDER = "bisect order"
    BISECT_COMMITS = "bisect commits"


@dataclass(slots=True)
class RunHeader:
    """The first record. It suffices to plan the run again if the driver stops before the plan is stored."""

    journal_tag: ClassVar[str] = "header"

    created: Annotated[float, Key("created")]
    cwd: Annotated[str, Key("cwd"), Redaction.NONE]
    #: Equal for runs of the same tests. It is a path only if the run has exactly one list; `lists` has all paths.
    list_path: Annotated[str, Key("list_path"), Redaction.NONE]
    #: The text of all lists, from `join_lists`. `Test.line` is a line number in this text.
    list_text: Annotated[str, Key("list_text"), Redaction.LIST_TEXT]
    settings: Annotated[RunSettings, Key("settings"), Redaction.REFERENCE]
    purpose: Annotated[Purpose, Key("purpose")] = Purpose.RUN
    #: The run is a merge in which a shard is missing, duplicated or incompatible with the others.
    is_bad_merge: Annotated[bool, Key("bad_merge")] = False
    #: The line count of each list, by path. None if `list_path` is the only list.
    list_lengths: Annotated[dict[str, int] | None, Key("list_lengths")] = None

    @property
    def lists(self) -> dict[str, str]:
        """The text of each list, by path."""
        if self.list_lengths is None or len(self.list_lengths) == 1:
            return dict.fromkeys(self.list_lengths or [self.list_path], self.list_text)
        lines = iter(self.list_text.split("\n"))
        return {path: "\n".join(islice(lines, length)) for path, length in self.list_lengths.items()}

    @property
    def is_investigation(self) -> bool:
        """Whether `stress` or `bisect` created the run."""
        return self.purpose is not Purpose.RUN

    @property
    def partial_reason(self) -> str:
        """A description of why the run does not cover an entire list; empty if it does."""
        if self.is_investigation:
            return self.purpose.value
        reasons = []
        if self.settings.selection_description:
            reasons.append(self.settings.selection_description)
        if self.is_bad_merge:
            reasons.append("bad merge")
        return ", ".join(reasons)


@dataclass(slots=True)
class Session:
    """A driver started or resumed the run."""

    journal_tag: ClassVar[str] = "session"

    time: Annotated[float, Key("time")]
    host: Annotated[str, Key("host"), Redaction.NONE]
    #: Changes when the host reboots.
    boot_id: Annotated[str, Key("boot"), Redaction.NONE]
    #: Empty if no hardware was detected or specified.
    backend: Annotated[str, Key("backend"), Redaction.NONE] = ""
    devices: Annotated[list[str], Key("devices"), Redaction.NONE] = field(default_factory=list)
    models: Annotated[list[str], Key("models")] = field(default_factory=list)
    job_count: Annotated[int, Key("jobs")] = 1
    #: On a cluster, the boot id of each node, by the name in `AttemptStarted.host`.
    node_boot_ids: Annotated[dict[str, str] | None, Key("nodes"), Redaction.NONE] = None
    #: The inherited environment variables that can affect the tests.
    variables: Annotated[dict[str, str] | None, Key("variables")] = None
    #: The read position in each host's kernel log.
    kernel_log_positions: Annotated[dict[str, str] | None, Key("positions"), Redaction.NONE] = None


@dataclass(slots=True)
class Plan:
    """The tests that are added to the run."""

    journal_tag: ClassVar[str] = "plan"

    tests: Annotated[list[Test], Key("tests")]
    #: For a shard, the names of all the shards' tests, in list order.
    all_test_names: Annotated[list[str], Key("whole"), Redaction.TEST_NAME] = field(default_factory=list)
    #: A description of an inherited filter, such as one in PYTEST_ADDOPTS, which makes the run partial.
    narrowed_by: Annotated[str, Key("narrowed_by")] = ""


class AttemptPurpose(StrEnum):
    """Why a test runs again after an attempt in a worker, or with poisoned memory."""

    #: To repeat a failure without poisoned memory, and where none of the failure's predecessors have run.
    CONFIRMATION = "confirmation"
    #: To learn whether a test that passed its confirmation reads uninitialized memory.
    POISON_CHECK = "poison_check"
    #: To learn whether a group of a fault's candidates repeats the fault.
    GROUP_RERUN = "group_rerun"


@dataclass(slots=True)
class Reservation:
    """The tests that a worker may start before the journal is synced again. It replaces the slot's earlier one."""

    journal_tag: ClassVar[str] = "reservation"

    time: Annotated[float, Key("time")]
    host: Annotated[str, Key("host"), Redaction.NONE]
    slot: Annotated[int, Key("slot")]
    device: Annotated[str, Key("device"), Redaction.NONE]
    test_indexes: Annotated[list[int], Key("tests")]


@dataclass(slots=True)
class AttemptStarted:
    """The start of an attempt. It is synced to disk before the test runs, unless a `Reservation` covers the test."""

    journal_tag: ClassVar[str] = "start"

    #: Unique among the attempts of the run.
    id: Annotated[int, Key("id")]
    test_index: Annotated[int, Key("test")]
    time: Annotated[float, Key("time")]
    host: Annotated[str, Key("host"), Redaction.NONE]
    #: Comma-separated device ids, `cpu`, or `unpinned`.
    device: Annotated[str, Key("device"), Redaction.NONE]
    isolation: Annotated[str, Key("isolation"), Redaction.NONE]
    log_path: Annotated[str, Key("log"), Redaction.NONE]
    #: Equal for the attempts of one process. It is the id of the first, unless they were all started at once.
    bundle_id: Annotated[int | None, Key("bundle")] = None
    #: It was isolated from earlier tests, so a fault with no other candidate is attributed to it.
    is_isolated_rerun: Annotated[bool, Key("trial")] = False
    #: None for a first attempt, and for a retry or an isolated rerun in a process of its own.
    purpose: Annotated[AttemptPurpose | None, Key("purpose")] = None
    #: New allocations are filled with a non-zero pattern.
    poisoned: Annotated[bool, Key("poisoned")] = False
    #: Its process must not be forked from a fork server.
    fork_disabled: Annotated[bool, Key("fork_disabled")] = False


class RerunReason(StrEnum):
    """Why an attempt does not determine its test's verdict."""

    INTERRUPTED = "interrupted"
    #: In formats 1 and 2, it passed in a worker that had not exited yet.
    PROVISIONAL = "provisional"
    #: It was one of several that were running when the host crashed or rebooted.
    REBOOT = "reboot"
    #: It ran out of memory or time, or got no context, while sharing its device. It is rerun alone.
    SHARED = "shared"
    #: The OOM killer ended it while other processes of the run may have held the memory. It is rerun alone on its host.
    OOM_KILLED = "oom_killed"
    #: Its worker ended fatally while it ran. It runs alone, unless another test confirms its failure group.
    WORKER_DIED = "suspect"
    #: Its worker failed in a way that any of the worker's tests may have caused, such as at shutdown.
    UNCONFIRMED = "unconfirmed"
    #: Its only purpose was to determine whether forking caused an earlier failure.
    FORK_CHECK = "fork_check"
    #: Its only purpose was to determine whether its worker reports a CPU fallback a second time.
    FALLBACK_CHECK = "fallback_check"
    #: It failed in a forked process, and forking is known to change the results of its file.
    FORKED = "forked"
    #: Its only purpose was to determine whether a group of tests reproduces a fault.
    GROUP_RERUN = "group_rerun"


@dataclass(slots=True)
class AttemptFinished:
    """The end of an attempt. A later record with the same id replaces it, as when its worker then exits."""

    journal_tag: ClassVar[str] = "finish"

    id: Annotated[int, Key("id")]
    time: Annotated[float, Key("time")]
    result: Annotated[Result, Key("result")]
    rerun_reason: Annotated[RerunReason | None, Key("rerun")] = None
    pid: Annotated[int, Key("pid")] = 0
    #: Another test used one of its devices concurrently.
    device_was_shared: Annotated[bool, Key("crowded")] = False
    #: Its process was forked from a fork server.
    forked: Annotated[bool, Key("forked")] = False
    #: The time from the test's verdict to the exit of its process. The duration of a process's first test includes it.
    shutdown_seconds: Annotated[float, Key("shutdown")] = 0.0
    #: Its worker was still running, or ended without a successful tear-down and shutdown.
    lacks_clean_shutdown: Annotated[bool, Key("lacks_clean_shutdown")] = False


class FaultSource(StrEnum):
    """Where a fault was detected."""

    KERNEL_LOG = "kernel_log"
    PROBE = "probe"
    #: The exit of a process, if that does not identify the responsible test.
    PROCESS = "process"


class FaultStatus(StrEnum):
    """Whether a fault counts against the run."""

    CONFIRMED = "confirmed"
    #: A probe failed, but the device was not drained and may only have been busy.
    UNCONFIRMED = "unconfirmed"
    DISMISSED = "dismissed"
    #: Another program caused it.
    FOREIGN = "foreign"


@dataclass(slots=True)
class Fault:
    """Evidence that a device faulted or a process crashed. A later record with the same id replaces it."""

    journal_tag: ClassVar[str] = "fault"

    id: Annotated[int, Key("id")]
    time: Annotated[float, Key("time")]
    host: Annotated[str, Key("host"), Redaction.NONE]
    #: Empty if the device is unknown.
    device: Annotated[str, Key("device"), Redaction.NONE]
    source: Annotated[FaultSource, Key("source")]
    #: The evidence, as the result for the attempt that the fault is attributed to.
    result: Annotated[Result, Key("result")]
    #: The attempts that may have caused it or been affected by it, most likely first.
    candidate_ids: Annotated[list[int], Key("suspects")] = field(default_factory=list)
    #: The files and libraries whose discovery may have caused it.
    discovery_subjects: Annotated[list[str], Key("subjects"), Redaction.NONE] = field(default_factory=list)
    #: The attempt that it is attributed to.
    attributed_attempt_id: Annotated[int | None, Key("culprit")] = None
    #: The most likely candidate by the order of events. The fault is attributed to it if no rerun reproduces it.
    primary_candidate_id: Annotated[int | None, Key("prime")] = None
    status: Annotated[FaultStatus, Key("standing")] = FaultStatus.CONFIRMED
    #: It can make other tests on the device fail.
    affects_other_tests: Annotated[bool, Key("spreads")] = False
    pid: Annotated[int | None, Key("pid")] = None
    #: It is a kernel log line that only adds detail to another.
    is_detail_line: Annotated[bool, Key("detail")] = False
    #: The read position in the kernel log.
    kernel_log_position: Annotated[str, Key("position"), Redaction.NONE] = ""

    @property
    def is_worker_failure(self) -> bool:
        """Whether the fault is the abnormal exit of a worker that had run several tests."""
        return self.source is FaultSource.PROCESS and bool(self.candidate_ids) and not self.affects_other_tests


@dataclass(slots=True)
class ProbePassed:
    """A device passed a health probe that started at `time`."""

    journal_tag: ClassVar[str] = "healthy"

    time: Annotated[float, Key("time")]
    host: Annotated[str, Key("host"), Redaction.NONE]
    device: Annotated[str, Key("device"), Redaction.NONE]
    seconds: Annotated[float, Key("seconds")]
    #: The probe used an existing context, so it does not show that a new one can be created.
    quick: Annotated[bool, Key("quick")] = False


@dataclass(slots=True)
class ForkDisabled:
    """Forking changes the results of the tests in `file`, so they no longer use a fork server."""

    journal_tag: ClassVar[str] = "cold"

    file: Annotated[str, Key("file"), Redaction.NONE]
    #: The test whose result differed.
    test_index: Annotated[int, Key("test")]


class DeviceChange(StrEnum):
    FAULT = "fault"
    UNHEALTHY = "sick"
    RECOVERED = "recovered"
    RETIRED = "retired"


@dataclass(slots=True)
class DeviceEvent:
    """A change in the health of a device."""

    journal_tag: ClassVar[str] = "deviceevent"

    time: Annotated[float, Key("time")]
    host: Annotated[str, Key("host"), Redaction.NONE]
    device: Annotated[str, Key("device"), Redaction.NONE]
    event: Annotated[DeviceChange, Key("event")]
    detail: Annotated[str, Key("detail")] = ""


@dataclass(slots=True)
class Note:
    """A message about the entire run, which every report includes."""

    journal_tag: ClassVar[str] = "note"

    text: Annotated[str, Key("text")]


@dataclass(slots=True)
class Versions:
    """The versions of drivers and frameworks, by name. A later record adds to an earlier one."""

    journal_tag: ClassVar[str] = "versions"

    versions: Annotated[dict[str, str], Key("versions")]


@dataclass(slots=True)
class Build:
    """What one session tested: a fingerprint for each file, library and package, and for a shard its commit."""

    journal_tag: ClassVar[str] = "build"

    parts: Annotated[dict[str, str], Key("parts"), Redaction.NONE]
    #: The inherited variables that this code may read. Replay adds them to `Session.variables`.
    variables: Annotated[dict[str, str] | None, Key("variables")] = None
    #: The names of those whose values may be secret, and so are not stored.
    withheld_variables: Annotated[list[str] | None, Key("withheld_variables")] = None


@dataclass(slots=True)
class SessionEnded:
    """The driver shut down cleanly."""

    journal_tag: ClassVar[str] = "end"

    time: Annotated[float, Key("time")]
    #: False if it stopped before its final probes, or with reruns of a fault's candidates pending.
    complete: Annotated[bool, Key("complete")] = True


Record = (
    RunHeader
    | Session
    | Plan
    | Reservation
    | AttemptStarted
    | AttemptFinished
    | Fault
    | ProbePassed
    | ForkDisabled
    | DeviceEvent
    | Note
    | Versions
    | Build
    | SessionEnded
)
#: The records that have a `time`.
TimedRecord = (
    Session | Reservation | AttemptStarted | AttemptFinished | Fault | ProbePassed | DeviceEvent | SessionEnded
)


def join_lists(texts: list[str]) -> str:
    """Concatenate the list `texts`. If there are several, line endings become LF, so that they can be split again."""
    if len(texts) == 1:
        return texts[0]
    return "\n".join(text.replace("\r\n", "\n").replace("\r", "\n") for text in texts)


def format_device_label(backend: str, device_ids: list[str] | tuple[str, ...]) -> str:
    """Return the value of the `device` column for an attempt on `device_ids` of `backend`."""
    if label := ",".join(device_ids):
        return label
    if backend == "cpu":
        return "cpu"
    return "unpinned"
