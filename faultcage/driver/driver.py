"""One session of a run: the driver acquires the devices, plans the tests and runs them."""

import contextlib
import socket
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Self

from faultcage.adapters.interface import RunContext
from faultcage.adapters.registry import AdapterCache
from faultcage.devices.hardware import Hardware
from faultcage.devices.variables import collect_recorded_variables
from faultcage.driver.build import identify_build
from faultcage.driver.discovery import discover_plan
from faultcage.driver.execution_order import build_scheduled_tests, read_past_costs
from faultcage.driver.host.executor import HostExecutor
from faultcage.driver.interrupted import record_printed_faults
from faultcage.driver.loop import EventLoop, HostGroup
from faultcage.driver.pytest_reporting import write_pytest_reports, write_stopped_run_reports
from faultcage.driver.recording import RunObserver
from faultcage.model.launch import ProcessExit
from faultcage.model.records import Build, Note, Plan, Session, SessionEnded, Test, Versions
from faultcage.plan.inherited_filters import add_inherited_filters
from faultcage.plan.preparation import RunSetup
from faultcage.policy.lost_attempts import finish_abandoned_attempts, migrate_format_1_faults
from faultcage.policy.messages import AuxiliaryTask, Conclude, Event, HostSpec, ScheduledTest, Submit
from faultcage.results.journal import Journal
from faultcage.results.store import mark_latest


def read_boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def build_driver_version_records(host_hardware: Iterable[Hardware]) -> list[Versions]:
    """Return the record of the GPU driver versions in `host_hardware`, or no record if none is known."""
    driver_versions = sorted({hardware.driver_version for hardware in host_hardware} - {""})
    if not driver_versions:
        return []
    return [Versions({"driver": " and ".join(driver_versions)})]


class BaseDriver:
    """A context manager in which tests are planned and run, locally or on a cluster. No process outlives it."""

    context: RunContext
    adapters: AdapterCache
    _hosts: HostGroup
    _host_specs: Sequence[HostSpec]

    def __init__(self, journal: Journal, observer: RunObserver) -> None:
        self.journal = journal
        self._observer = observer
        self._created_loop: EventLoop | None = None
        #: The discovered tests are about to run, so discovery may leave its processes to them.
        self._is_running_list = False

    @property
    def job_count(self) -> int:
        return sum(spec.slot_count for spec in self._host_specs)

    @property
    def healthy_devices(self) -> list[str]:
        """The devices that are not retired."""
        return self._loop.dispatcher.healthy_devices

    @property
    def is_probing(self) -> bool:
        """Whether a probe or a recovery is pending or running."""
        return self._loop.dispatcher.is_probing

    def discover_plan(self) -> Plan:
        """Discover the tests of the list, and return them without adding them to the run."""
        raise NotImplementedError

    def build_scheduled_test(self, test: Test) -> ScheduledTest:
        """Return `test` with the scheduling data that the dispatcher needs."""
        return build_scheduled_tests([test], self.adapters, self.context, {})[0]

    def run_events(self, *events: Event, get_further_events: Callable[[], Iterable[Event]] = tuple) -> None:
        """Dispatch `events`, and those of `get_further_events` after each iteration, until the dispatcher is idle."""
        self._loop.run_until_idle(*events, get_further_events=get_further_events)

    def run_auxiliary_task(self, task: AuxiliaryTask) -> ProcessExit | None:
        """Run `task` and return its exit, or None if no device is left for it."""
        self.run_events(Submit([task]))
        return task.process_exit

    def run_list(self) -> None:
        """Plan the run if it has no plan yet, and run every test that lacks a final verdict."""
        run = self.journal.run
        self._is_running_list = True
        if not run.is_planned:
            self.journal.write_records(self.discover_plan())
        self.journal.write_records(self._identify_build())
        # A resumed session may inherit a filter that discovery did not.
        narrowed_by = add_inherited_filters(run.narrowed_by, run.planned_tests)
        if narrowed_by != run.narrowed_by:
            self.journal.write_records(Plan([], narrowed_by=narrowed_by))
        mark_latest(run.directory)
        self._observer.on_run_started(run)
        tests = [test for test in run.planned_tests if not test.preset_result]
        scheduled_tests = build_scheduled_tests(
            tests, self.adapters, self.context, read_past_costs(run), longest_first=self.job_count > 1
        )
        max_failures = self.context.settings.max_failures
        self.run_events(Submit(scheduled_tests, max_failures=max_failures), Conclude())
        if self._loop.dispatcher.has_withheld_tests:
            self.journal.write_records(Note(f"The run was stopped early by --maxfail {max_failures}."))

    def __enter__(self) -> Self:
        try:
            self._begin_session()
        except BaseException:
            self._release_hosts()
            raise
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self._end_session(has_failed=False)
            return
        # The first error, such as a full disk, is the one to report.
        with contextlib.suppress(OSError):
            self._end_session(has_failed=True)

    @property
    def _loop(self) -> EventLoop:
        """The event loop. It is created on first use, since on a cluster it needs the records of a node's discovery."""
        if self._created_loop is None:
            self._created_loop = EventLoop(self._hosts, self._host_specs, self.journal)
        return self._created_loop

    def _identify_build(self) -> Build:
        """Return the fingerprints of the code that the planned tests use on the hosts."""
        return identify_build(self.journal.run)

    def _begin_session(self) -> None:
        """Acquire the hosts, and write the `Session` record."""
        raise NotImplementedError

    def _release_hosts(self) -> None:
        """Release the hosts."""
        raise NotImplementedError

    def _end_session(self, has_failed: bool) -> None:
        """Stop all processes, release the hosts and write `SessionEnded`. With `has_failed` it is incomplete."""
        loop = self._created_loop
        try:
            if loop:
                loop.stop_run()
        finally:
            self._release_hosts()
        has_pending_reruns = loop is not None and loop.dispatcher.has_pending_isolated_reruns
        self.journal.write_records(SessionEnded(time.time(), not (has_failed or has_pending_reruns)))
        self.journal.sync_to_disk()

    def _recover_previous_session(self, boot_ids: Mapping[str, str]) -> tuple[dict[str, str], float]:
        """Finish the attempts that a dead driver left running. `boot_ids` has the current boot id of each host.

        Return that driver's position in each kernel log that is still valid, and the seconds since its last record.
        """
        run = self.journal.run
        self.journal.write_records(*finish_abandoned_attempts(run, boot_ids))
        self.journal.write_records(*migrate_format_1_faults(run))
        if run.end_time or not run.sessions:
            return {}, 0
        previous_session = run.sessions[-1]
        previous_boot_ids = previous_session.node_boot_ids or {}
        positions = {
            host: position
            for host, position in run.kernel_log_positions.items()
            if previous_boot_ids.get(host, previous_session.boot_id) == boot_ids.get(host)
        }
        return positions, max(time.time() - run.last_time, 0)


class LocalDriver(BaseDriver):
    """The driver of a run on this host."""

    def __init__(self, setup: RunSetup, journal: Journal, observer: RunObserver) -> None:
        super().__init__(journal, observer)
        self.executor = HostExecutor(setup)
        self.context = self.executor.context
        self.adapters = self.executor.adapters
        self._hosts = self.executor
        self._host_specs = [self.executor.spec]

    def discover_plan(self) -> Plan:
        return discover_plan(self.executor, self._loop, self.journal, prepares_workers=self._is_running_list)

    def run_list(self) -> None:
        super().run_list()
        self.executor.spares.drop_all()  # One that is still loading could truncate the file of a pytest plugin.
        write_pytest_reports(self.executor, self.journal, self.run_auxiliary_task)

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        super().__exit__(error_type, *details)
        if error_type and self._is_running_list:
            write_stopped_run_reports(self.executor, self.journal, details[0])

    def _begin_session(self) -> None:
        executor = self.executor
        run = self.journal.run
        host = socket.gethostname()
        boot_id = read_boot_id()
        executor.open(run.directory, len(run.sessions) + 1, self._observer.show_message)
        self._host_specs = [executor.spec]
        positions, age_seconds = self._recover_previous_session({host: boot_id})
        executor.monitor.start_reading(positions.get(host, ""), age_seconds)
        monitored_hosts = []
        if not executor.monitor.kernel_log_unreadable:
            monitored_hosts.append(host)
        record_printed_faults(self.journal, executor.setup.signatures, monitored_hosts)
        self.journal.write_records(
            self._build_session(host, boot_id), *build_driver_version_records([executor.hardware])
        )

    def _build_session(self, host: str, boot_id: str) -> Session:
        """Return the record of a session that starts now on `host`, whose boot id is `boot_id`."""
        hardware = self.executor.hardware
        session = Session(time.time(), host, boot_id, hardware.backend, job_count=self.job_count)
        session.devices = [device.device_id for device in hardware.devices]
        session.models = [device.model for device in hardware.devices]
        session.kernel_log_positions = {host: self.executor.monitor.kernel_log_position}
        session.variables = collect_recorded_variables(hardware)
        return session

    def _release_hosts(self) -> None:
        self.executor.close()
        if self.executor.monitor.kernel_log_warning:
            self.journal.write_records(Note(self.executor.monitor.kernel_log_warning))
