"""The interface through which a run discovers, starts and judges the tests of one test framework."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from faultcage.agent.job import SEED_VARIABLE
from faultcage.model.entries import Entry, EntryState
from faultcage.model.launch import Argv, Launch, ProcessExit
from faultcage.model.options import EntryOptions
from faultcage.model.outcomes import Cause, Outcome
from faultcage.model.records import Result, Test
from faultcage.model.settings import RunSettings

#: Only this many missing tests get suggestions, because each one is compared with every existing name.
_MAX_MISSING_TESTS_WITH_SUGGESTIONS = 10


@dataclass(frozen=True)
class RunContext:
    #: The run's settings, with the seed already chosen.
    settings: RunSettings
    #: The directory that the run was started in.
    cwd: Path
    #: `cpu`, a backend such as `cuda`, or empty if no hardware was detected or specified.
    backend: str

    def get_seed(self, options: EntryOptions) -> int:
        """Return the seed in `options`, or else the run's seed."""
        if options.seed is not None:
            return options.seed
        return self.settings.seed or 0

    def create_launch(
        self,
        argv: Iterable[str],
        options: EntryOptions,
        env: dict[str, str],
        seed: int | None = None,
        *,
        harness: bool = False,
        parents: tuple[Argv, ...] = (),
        report: bool = False,
    ) -> Launch:
        """Return a launch of `argv` in `options.dir`, where `options.env` overrides `env`.

        `harness`, `parents` and `report` set `uses_harness`, `fork_servers` and `writes_report`.
        """
        if seed is not None:
            env = {SEED_VARIABLE: str(seed), **env}
        cwd = str(self.cwd / options.dir)
        variables = (("PWD", cwd), *env.items(), *options.env)
        return Launch(tuple(argv), cwd, variables, uses_harness=harness, fork_servers=parents, writes_report=report)


@dataclass(frozen=True)
class DiscoveryScope:
    """The part of the list that this run selects. Discovery does not load the rest."""

    #: Names of tests, or of the classes, files and directories that contain them. Empty for the whole list.
    selected_names: frozenset[str] = frozenset()
    #: The names that were typed on the command line.
    explicit_names: frozenset[str] = frozenset()
    includes_known_faults: bool = False
    #: The names and patterns that select the rows, if they are narrower than `selected_names`.
    requested_patterns: frozenset[str] = frozenset()

    def may_run(self, entry: Entry, name: str = "") -> bool:
        """Return True if the tests of `entry`, or its test `name`, may be started, so that their file may be loaded."""
        if entry.state is EntryState.ACTIVE:
            return True
        if entry.state is EntryState.KNOWN_FAULT and self.includes_known_faults:
            return True
        entry_name = entry.options.name or entry.target
        return entry_name in self.explicit_names or name in self.explicit_names


@dataclass(slots=True)
class DiscoveredTest:
    """A test that an entry selects."""

    name: str
    target: str
    #: Equal if two entries select the same test, however they spell it. Known faults are matched by this key.
    key: Hashable
    #: If two entries select one test, the entry with the higher specificity provides the options.
    specificity: int = 0
    #: JSON data that the adapter gets back as `Test.hints`.
    hints: dict[str, Any] | None = None
    #: The result of a test that cannot be started, such as a missing test or a file that crashes at import.
    preset_result: Result | None = None
    #: The test is known not to exist.
    is_missing: bool = False
    #: The test's marks, tags and labels.
    labels: list[str] | None = None


@dataclass
class Discovery:
    #: The tests of each entry; empty for an entry outside the scope.
    tests_by_entry: list[list[DiscoveredTest]]
    runtime: str
    notes: list[str] = field(default_factory=list)
    #: The value for `Plan.narrowed_by`.
    narrowed_by: str = ""


class DiscoveryRequest(NamedTuple):
    """One process that discovery needs to run."""

    #: The file or library that the process loads. The row of a fault during discovery names it.
    subject: str
    launch: Launch
    #: The line to send to the harness; empty to send none.
    command: bytes = b""
    timeout_seconds: float | None = None
    #: The process gets this many devices if the run has them.
    device_count: int = 1
    #: The most workers that the selected tests could use. If `launch` has a `worker_identity`, idle slots load too.
    max_worker_count: int = 1


class DiscoveryExecutor(Protocol):
    def run_requests(self, requests: Sequence[DiscoveryRequest], /) -> list[ProcessExit]:
        """Run `requests` in parallel, pinned and contained like tests.

        Each gets its own process, unless its launch has a `worker_identity`.
        """

    def classify_exit(self, process_exit: ProcessExit, reported: Result | None, /) -> Result:
        """Return the result of a discovery process, from its `reported` result, its exit status and its output."""


class WorkerSupport(Enum):
    """When a test may run in a worker: a process that runs several tests."""

    NEVER = auto()
    #: Only under `--isolation bundle`.
    ON_REQUEST = auto()
    #: Under `--isolation auto` too.
    BY_DEFAULT = auto()


class SchedulingConstraints(NamedTuple):
    """What the scheduler must know about a test. The defaults describe a test that needs a process of its own."""

    worker_support: WorkerSupport = WorkerSupport.NEVER
    #: Equal for tests that can run in the same worker.
    worker_key: Hashable = None
    #: The worker receives all its tests at start-up. The adapter must then be a `BatchAdapter`.
    is_batch: bool = False
    #: The test's file and class, outermost first. Workers keep the tests of a scope together.
    scope: tuple[str, ...] = ()
    #: The test may share a device even if the user did not ask for that.
    may_share_device: bool = True
    #: The number of devices for a test without `gpus=`, if the run has them.
    preferred_device_count: int = 1
    #: What a fork server loads and a fork could corrupt, such as the test's file; empty if there is nothing.
    fork_group: str = ""
    #: The harness is known to load without opening a device, so it may load while another test runs.
    loads_without_device: bool = False

    def runs_in_worker(self, isolation: str) -> bool:
        """Return True if the test runs in a worker when `--isolation` is `isolation`."""
        if isolation == "bundle":
            return self.worker_support is not WorkerSupport.NEVER
        return isolation == "auto" and self.worker_support is WorkerSupport.BY_DEFAULT


class FrameworkAdapter(ABC):
    """Discovers, starts and judges the tests of one framework during one run."""

    def __init__(self, context: RunContext) -> None:
        self.context = context
        self._missing_test_count = 0

    # Required methods

    @abstractmethod
    def discover_tests(self, entries: Sequence[Entry], scope: DiscoveryScope, executor: DiscoveryExecutor) -> Discovery:
        """Find the tests of `entries` within `scope`, known faults included. A resumed run does not call this."""

    @abstractmethod
    def get_scheduling_constraints(self, test: Test) -> SchedulingConstraints:
        """Return how `test` may share processes and devices."""

    @abstractmethod
    def build_launch(self, test: Test) -> Launch:
        """Return how to start the process of `test`.

        The driver adds the device pinning, and removes the fork servers for a cold start.
        """

    @abstractmethod
    def build_standalone_launch(self, test: Test) -> Launch:
        """Return the `argv`, `cwd` and `env` with which the suite's own users would run `test`, without a harness."""

    @abstractmethod
    def parse_result(self, test: Test, process_exit: ProcessExit) -> Result | None:
        """Return the result that `test` reported, or None if it reported none.

        The driver then checks that result against the exit status and the output in `process_exit`.
        """

    # Optional: harness requests

    def build_worker_launch(self, test: Test) -> Launch:
        """Return how to start a worker whose first test is `test`."""
        return self.build_launch(test)

    def build_harness_command(self, test: Test, next_test: Test | None = None) -> bytes:
        """Return the line, without a line break, that makes the harness run `test`; empty if there is no harness.

        `next_test` is the test that the same worker runs next, unless it is stopped first.
        """
        return b""

    # Optional: timeouts

    def get_declared_timeout(self, test: Test) -> float | None:
        """Return the timeout in seconds that the source of `test` declares. An entry's `timeout` overrides it."""
        return None

    # Helpers for subclasses

    def report_missing_test(self, message: str, name: str, existing_names: Iterable[str]) -> Result:
        """Return `build_missing_test_result(...)`, with suggestions only for the run's first few missing tests."""
        self._missing_test_count += 1
        if self._missing_test_count > _MAX_MISSING_TESTS_WITH_SUGGESTIONS:
            existing_names = ()
        return build_missing_test_result(message, name, existing_names)


class BatchResult(NamedTuple):
    """What one process that ran a batch reports about its tests."""

    #: Each with its duration. None for a test that must run again, and `crash` for the test that the process died in.
    results: list[Result | None]
    #: The exit status agrees with `results`. Failed tests may explain a non-zero status.
    exited_cleanly: bool
    #: The failure outside the tests, such as in a tear-down; empty if there was none.
    error_message: str
    #: A check at exit, such as for leaks, reported an error. No failed test accounts for the exit status then.
    failed_exit_check: bool
    #: The indexes of the tests in the order in which they started.
    start_order: list[int]
    #: The indexes of the tests whose logs have exactly their own output. The others use the log of the whole batch.
    own_log_indexes: set[int]


class BatchAdapter(FrameworkAdapter):
    """Optional: an adapter whose workers receive all their tests at start-up, as a test binary does."""

    @abstractmethod
    def build_batch_launch(self, tests: Sequence[Test]) -> Launch:
        """Return how to start one process that runs all `tests`."""

    @abstractmethod
    def parse_batch_result(self, tests: Sequence[Test], process_exit: ProcessExit) -> BatchResult:
        """Return the results that the process of the batch `tests` reported."""


def parse_harness_reply(process_exit: ProcessExit) -> Result | None:
    """Return the result in `process_exit.reply`, or None if the harness sent none.

    A reply has `outcome`, and may have `message`, `asserts`, `unreached` and `cause`. If the test used the CPU, the
    cause is `no_device` beside the true outcome; that matters only if the test was given an accelerator.
    """
    reply = process_exit.reply
    if not reply or "outcome" not in reply:
        return None
    cause = None
    if reply.get("cause"):
        cause = Cause(reply["cause"])
    unreached = not process_exit.ready or bool(reply.get("unreached"))
    return Result(Outcome(reply["outcome"]), cause, reply.get("message", ""), reply.get("asserts"), unreached=unreached)


def build_missing_test_result(message: str, name: str, existing_names: Iterable[str]) -> Result:
    """Return an `error` with `message` for the missing test `name`, suggesting the most similar `existing_names`."""
    if similar_names := get_close_matches(name, list(existing_names), 3):
        message += f"; did you mean {', '.join(similar_names)}?"
    return Result(Outcome.ERROR, message=message)
