"""The event loop: events from the hosts go to the dispatcher, and its actions go to the journal and the hosts."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from faultcage.model.records import Record, Versions
from faultcage.policy.dispatcher import Dispatcher
from faultcage.policy.messages import Event, HostCommand, HostSpec, ProbeDevice, RunTests, StepFinished, Stop, Tick
from faultcage.process.signals import defer_stop_signals
from faultcage.process.stop_conditions import check_stop_conditions
from faultcage.results.journal import Journal

_IDLE_POLL_SECONDS = 1.0


class HostGroup(Protocol):
    """The local host, or the nodes of a cluster."""

    def execute_command(self, command: HostCommand, /) -> None:
        """Start `command` on its host."""

    def poll_events(self, timeout_seconds: float, /) -> Sequence[Event]:
        """Return the new events. Wait at most `timeout_seconds`, and briefly enough for a signal to be noticed."""

    def kill_processes(self) -> None:
        """Kill all processes. `poll_events` continues to report kernel faults."""


class EventLoop:
    def __init__(self, hosts: HostGroup, specs: Sequence[HostSpec], journal: Journal) -> None:
        self.dispatcher = Dispatcher(journal.run, specs)
        self._hosts = hosts
        self._journal = journal
        self._recorded_versions = set(journal.run.versions.items())
        # Fault attribution depends on the order of events, which a step of the system clock must not change.
        self._epoch = max(time.time(), journal.run.last_time + 0.001) - time.monotonic()

    def run_until_idle(self, *events: Event, get_further_events: Callable[[], Iterable[Event]] = tuple) -> None:
        """Dispatch `events`, and those of `get_further_events` after each iteration, until the dispatcher is idle."""
        with defer_stop_signals() as is_interrupted:
            self._dispatch_events(events or [Tick()])
            while not is_interrupted():
                if further_events := list(get_further_events()):
                    self._dispatch_events(further_events)
                elif self.dispatcher.is_idle:
                    return
                else:
                    check_stop_conditions()
                    self._dispatch_events(self._wait_for_events())

    def stop_run(self) -> None:
        """Kill the running processes, and wait for the last kernel lines about them."""
        try:
            self._dispatch_events([Stop()])
        finally:
            self._hosts.kill_processes()
        self._dispatch_events(self._hosts.poll_events(0))
        while not self.dispatcher.is_idle:
            self._dispatch_events(self._wait_for_events())

    def _wait_for_events(self) -> Sequence[Event]:
        """Return the hosts' next events, or a `Tick` if the dispatcher's deadline passes first."""
        deadline = self.dispatcher.deadline
        timeout_seconds = _IDLE_POLL_SECONDS
        if deadline is not None:
            timeout_seconds = deadline - self._read_clock()
        if events := self._hosts.poll_events(timeout_seconds):
            return events
        self._journal.sync_to_disk()
        if deadline is not None and self._read_clock() >= deadline:
            return [Tick()]
        return []

    def _dispatch_events(self, events: Iterable[Event]) -> None:
        """Pass `events` to the dispatcher, write its records, and then execute its commands."""
        records: list[Record] = []
        commands: list[HostCommand] = []
        for event in events:
            if isinstance(event, StepFinished) and event.versions:
                self._record_versions(event.versions)
            for action in self.dispatcher.handle_event(event, self._read_clock()):
                if isinstance(action, HostCommand):
                    commands.append(action)
                else:
                    records.append(action)
        self._journal.append_applied_records(records)
        # Any new process may crash the host. One sync covers all that start together.
        if any(map(_requires_sync, commands)):
            self._journal.sync_to_disk()
        for command in commands:
            self._hosts.execute_command(command)

    def _record_versions(self, versions: dict[str, str]) -> None:
        """Write `versions` to the journal unless it has them all."""
        if versions.items() - self._recorded_versions:
            self._recorded_versions |= versions.items()
            self._journal.write_records(Versions(versions))

    def _read_clock(self) -> float:
        return self._epoch + time.monotonic()


def _requires_sync(command: HostCommand) -> bool:
    """Return True if the journal must be on disk before `command` is executed."""
    if isinstance(command, RunTests):
        return command.requires_sync
    return not (isinstance(command, ProbeDevice) and command.quick)
