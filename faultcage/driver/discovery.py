"""Running the processes that discover tests, under the same containment as the tests themselves."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

from faultcage.adapters.interface import DiscoveryRequest
from faultcage.diagnostics.classify import classify_exit
from faultcage.driver.host.executor import HostExecutor
from faultcage.driver.loop import EventLoop
from faultcage.model.launch import ProcessExit, Step
from faultcage.model.records import Note, Plan, Result
from faultcage.plan.inherited_filters import add_inherited_filters
from faultcage.policy.messages import AuxiliaryTask, ResourceRequirements, Submit
from faultcage.results.journal import Journal
from faultcage.results.store import LOGS
from faultcage.util.text import format_relative_path


def discover_plan(host: HostExecutor, loop: EventLoop, journal: Journal, prepares_workers: bool = True) -> Plan:
    """Discover the tests of the list on `host`, and return them without adding them to the run of `journal`.

    With `prepares_workers`, idle slots load meanwhile, and the loaded processes remain to run the tests.
    """
    planner = host.setup.planner
    assert planner
    # The opening probes come first, since they may refuse the run.
    loop.run_until_idle()
    plan = planner.build_plan(host.context, host.adapters, _DiscoveryExecutor(host, loop, prepares_workers))
    if not prepares_workers:
        host.spares.drop_all()
    plan.narrowed_by = add_inherited_filters(plan.narrowed_by, plan.tests)
    journal.write_records(*map(Note, planner.notes))
    return plan


class _DiscoveryExecutor:
    def __init__(self, host: HostExecutor, loop: EventLoop, prepares_workers: bool) -> None:
        self._host = host
        self._loop = loop
        self._prepares_workers = prepares_workers
        self._log_numbers = count(1)

    def run_requests(self, requests: Sequence[DiscoveryRequest]) -> list[ProcessExit]:
        tasks = [self._build_task(request) for request in requests]
        # A file that is discovered again is loaded differently from the spares of its first discovery.
        self._host.spares.drop_for_subjects({task.subject for task in tasks})
        if self._prepares_workers:
            self._load_idle_slots(requests, tasks)
        self._loop.run_until_idle(Submit(tasks))
        return [task.process_exit for task in tasks if task.process_exit]

    def classify_exit(self, process_exit: ProcessExit, reported: Result | None) -> Result:
        result = classify_exit(process_exit, reported, self._host.setup.signatures, self._host.hardware.is_accelerated)
        return replace(result, log_path=f"{LOGS}/{Path(process_exit.log_path).name}")

    def _build_task(self, request: DiscoveryRequest) -> AuxiliaryTask:
        log_path = self._host.steps.format_log_path("discovery", next(self._log_numbers))
        step = Step(
            request.launch,
            request.command,
            log_path,
            request.timeout_seconds or self._host.settings.timeout,
            is_last=request.launch.worker_identity is None,
            is_discovery=True,
        )
        step = step._replace(timeout_seconds=step.load_timeout_seconds)
        subject = format_relative_path(Path(request.subject), self._host.context.cwd)
        # If every device is retired it runs without one, since the tests' names are needed to report them as not run.
        return AuxiliaryTask(step, ResourceRequirements(0, request.device_count), subject)

    def _load_idle_slots(self, requests: Sequence[DiscoveryRequest], tasks: Sequence[AuxiliaryTask]) -> None:
        """Load the files of `requests`, whose tasks are `tasks`, as spares for the slots that those leave idle."""
        spec = self._host.spec
        healthy_devices = self._loop.dispatcher.healthy_devices
        # The scheduler gives each process the least loaded device, and so takes the devices in turn.
        capacities = Counter(
            {device.name: device.capacity for device in spec.devices if device.name in healthy_devices}
        )
        slot_devices = _take_in_turn(capacities)[: spec.slot_count]
        max_spare_counts = Counter(
            {
                index: min(request.max_worker_count, spec.slot_count) - 1
                for index, request in enumerate(requests)
                if request.launch.worker_identity and request.device_count == 1
            }
        )
        for device, index in zip(slot_devices[len(tasks) :], _take_in_turn(max_spare_counts), strict=False):
            step = self._host.steps.build_task_step(tasks[index], (device,))
            self._host.spares.load_for_discovery(step, (device,), tasks[index].subject)


def _take_in_turn[Key](counts: Counter[Key]) -> list[Key]:
    """Return each key as often as `counts` says, one round of keys after another."""
    round_count = max(counts.values(), default=0)
    return [key for round_index in range(round_count) for key in counts if round_index < counts[key]]
