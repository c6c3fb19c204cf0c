"""The dispatcher makes every decision about a run: what starts where, and what is probed, attributed and rerun.

Its input is events, each with its time. Its output is actions: journal records, which it has already applied to its
`RunState`, and host commands. The records hold all the evidence, so a dispatcher that is given the `RunState` of an
interrupted journal continues as the first would have. Local runs, the cluster, stress and bisection all use it.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace

from faultcage.model.entries import EntryState
from faultcage.model.outcomes import GPU_FAULT_CAUSES, Outcome
from faultcage.model.records import AttemptPurpose, FaultStatus, Note, Record, RerunReason
from faultcage.policy import messages
from faultcage.policy.batches import estimate_batch_size
from faultcage.policy.commands import CommandBuilder
from faultcage.policy.failure_limit import FailureLimit
from faultcage.policy.fallback_checks import FallbackChecker
from faultcage.policy.fault_attribution import DiscoveryProcess, FaultAttributor
from faultcage.policy.fork_checks import ForkChecker
from faultcage.policy.health import HealthTracker
from faultcage.policy.isolated_reruns import IsolatedRerunQueue
from faultcage.policy.jobs import build_group_reruns, build_jobs
from faultcage.policy.lost_attempts import finish_lost_host_attempts, finish_running_attempts
from faultcage.policy.messages import AuxiliaryTask, ScheduledTest, StepFinished
from faultcage.policy.processes import Process
from faultcage.policy.rebalancing import can_be_split, fill_idle_slots, refill_worker
from faultcage.policy.scheduler import DeviceState, Job, Scheduler, Slot
from faultcage.policy.shutdown_checks import build_shutdown_checks
from faultcage.policy.worker_faults import CrashConfirmer, WorkerFaultSearch
from faultcage.state.run_state import RunState
from faultcage.util.text import format_name_list

#: How long kernel lines are awaited after a process has exited. Those of a fault's candidate may be known to be late.
KERNEL_LOG_GRACE_SECONDS = 0.75
_ISOLATED_RERUN_GRACE_SECONDS = 1.0
#: Beyond its retries, a test runs at most this often, however often its results are discarded.
_MAX_RERUNS = 30
#: While a slot is idle, the busy jobs are examined this often for tests that are worth moving to it.
_REBALANCE_INTERVAL_SECONDS = 0.05


class Dispatcher:
    def __init__(self, run: RunState, hosts: Sequence[messages.HostSpec]) -> None:
        self._run = run
        self._scheduler = Scheduler(hosts)
        self._devices = [device for host in self._scheduler.hosts.values() for device in host.devices.values()]
        self._scheduled_tests: dict[int, ScheduledTest] = {}
        self._attributor = FaultAttributor(run)
        self._isolated_reruns = IsolatedRerunQueue(run)
        self._worker_fault_search = WorkerFaultSearch(run)
        self._health = HealthTracker(run, self._attributor, self._devices, self._write_records)
        self._fork_checker = ForkChecker(run, self._scheduled_tests)
        self._fallback_checker = FallbackChecker(self._scheduled_tests)
        self._crash_confirmer = CrashConfirmer(run, self._scheduled_tests, self._fork_checker)
        self._command_builder = CommandBuilder(run, self._scheduler, self._fork_checker, self._write_records)
        self._failure_limit = FailureLimit(run)
        self._processes: dict[Slot, Process] = {}
        #: An ordered set of the tests whose verdicts may have changed. They are examined when nothing is running.
        self._changed_test_indexes: dict[int, None] = {}
        #: Tests that fault on purpose. Each runs alone, so that no other test's fault is mistaken for its own.
        self._provoking_tests: deque[ScheduledTest] = deque()
        #: The tests that were running on a host when it was lost.
        self._host_loss_candidates: set[int] = set()
        self._actions: list[messages.Action] = []
        self._now = 0.0
        self._grace_period_end = 0.0
        self._next_rebalance_time = 0.0
        self._is_concluding = False
        self._is_stopped = False
        #: When to send a `Tick`, unless another event comes first. None if only other events can advance the run.
        self.deadline: float | None = None

    @property
    def is_idle(self) -> bool:
        """Whether all that was submitted is done, as far as the remaining devices allow."""
        has_work = self._is_stage_running() or self._is_concluding
        return self.deadline is None and (self._is_stopped or not has_work)

    @property
    def healthy_devices(self) -> list[str]:
        """The names of the devices that are not retired."""
        return [device.spec.name for device in self._devices if device.state is not DeviceState.RETIRED]

    @property
    def is_probing(self) -> bool:
        return self._health.is_busy

    @property
    def has_pending_isolated_reruns(self) -> bool:
        return bool(self._isolated_reruns.list_pending_reruns())

    @property
    def has_withheld_tests(self) -> bool:
        """Whether `Submit.max_failures` keeps tests from starting."""
        return self._failure_limit.has_withheld_tests

    def handle_event(self, event: messages.Event, now: float) -> list[messages.Action]:
        """Process `event`, which happened at `now`, and return the resulting actions in order."""
        self._now = now
        self._actions = []
        self.deadline = None
        hosts = self._scheduler.hosts
        match event:
            case StepFinished() if not self._is_stopped:
                self._handle_step_result(self._processes[hosts[event.host].slots[event.slot]], event)
            case messages.ProbeFinished():
                self._health.handle_probe_result(hosts[event.host].devices[event.device], event, now)
            case messages.RecoveryFinished():
                self._health.handle_recovery_result(hosts[event.host].devices[event.device])
            case messages.KernelFaultLogged():
                self._handle_kernel_line(event)
            case messages.Submit():
                self._handle_submit(event)
            case messages.Conclude():
                self._is_concluding = True
            case messages.HostLost() if not self._is_stopped:
                self._handle_lost_host(event)
            case messages.Stop():
                self._handle_stop()
        if self._is_stopped:
            self._wait_for_kernel_log()
        else:
            self._advance_run()
        return self._actions

    def _write_records(self, *records: Record) -> None:
        """Apply `records` to the run, and add them to the actions."""
        for record in records:
            self._run.apply_records(record)
            self._actions.append(record)
            affected_indexes = self._run.get_affected_test_indexes(record)
            self._changed_test_indexes.update(dict.fromkeys(affected_indexes))
            self._failure_limit.update_verdicts(affected_indexes)

    # Queueing

    def _handle_submit(self, event: messages.Submit) -> None:
        """Queue the tasks and the tests of `event`."""
        items = []
        for item in event.items:
            if isinstance(item, AuxiliaryTask):
                self._scheduler.add_job(Job(item.requirements, deque(), item))
            else:
                items.append(item)
        if event.max_failures:
            self._failure_limit = FailureLimit(self._run, event.max_failures, items)
        if event.as_sequence:
            job = Job(items[0].requirements, deque(items), uses_worker=len(items) > 1, as_sequence=True)
            self._scheduler.add_job(job)
        else:
            self._scheduled_tests.update((item.test.index, item) for item in items)
            self._queue_tests(self._isolated_reruns.enqueue_candidates(item.test.index for item in items))

    def _queue_tests(self, test_indexes: Iterable[int], at_front: bool = False) -> None:
        """Queue those of `test_indexes` that need an attempt. With `at_front` they precede the queued jobs."""
        items = [self._scheduled_tests[index] for index in test_indexes if self._needs_attempt(index)]
        items = self._failure_limit.withhold_tests(items)
        if not items:
            return
        self._provoking_tests += [item for item in items if item.test.options.provokes]
        items = [item for item in items if not item.test.options.provokes]
        items, waiting_items, confirmed_finishes = self._crash_confirmer.triage_tests(items)
        self._write_records(*confirmed_finishes)
        self._changed_test_indexes.update((item.test.index, None) for item in waiting_items)
        slot_count = sum(len(host.slots) for host in self._scheduler.hosts.values())
        jobs = build_jobs(self._run, self._fork_checker, items, slot_count)
        jobs = list(self._failure_limit.split_batches(jobs))
        if at_front:
            jobs.reverse()
        for job in jobs:
            self._scheduler.add_job(job, at_front)

    def _needs_attempt(self, test_index: int) -> bool:
        """Return True if test `test_index` is submitted, may run, and lacks a final verdict or a fork check."""
        item = self._scheduled_tests.get(test_index)
        if item is None:
            return False
        if self._run.get_verdict(item.test).is_final and self._fork_checker.get_next_check(item) is None:
            return False
        return self._may_run(test_index)

    def _may_run(self, test_index: int) -> bool:
        """Return True unless test `test_index` has had too many attempts, or endangers the last host."""
        attempts = self._run.get_attempts(self._run.planned_tests[test_index])
        attempt_count = sum(attempt.rerun_reason is not RerunReason.INTERRUPTED for attempt in attempts)
        if attempt_count > self._run.header.settings.retries + _MAX_RERUNS:
            return False
        if test_index not in self._host_loss_candidates or len(self._scheduler.live_hosts) > 1:
            return True
        advice = "A test that may have taken a node down is not tried on the only node left. --resume tries it, alone."
        if advice not in self._run.notes:
            self._write_records(Note(advice))
        return False

    def _can_rerun(self, test_index: int) -> bool:
        """Return True if test `test_index` is submitted, may run, and some host has the devices for it."""
        item = self._scheduled_tests.get(test_index)
        return item is not None and self._may_run(test_index) and self._scheduler.is_satisfiable(item.requirements)

    def _queue_candidates(self, test_indexes: Iterable[int], is_isolated: bool) -> None:
        """Queue the tests `test_indexes` to attribute a fault. `is_isolated` marks them as isolated reruns."""
        items = [self._scheduled_tests[index] for index in test_indexes]
        for job in build_group_reruns(self._run, items, is_isolated):
            self._scheduler.add_job(job)

    def _enforce_failure_limit(self) -> None:
        """Withhold every test that has not started, if the failure limit has just been reached."""
        if not self._failure_limit.start_withholding():
            return
        self._scheduler.trim_queued_jobs(self._failure_limit.trim_job)
        for process in self._processes.values():
            self._failure_limit.trim_job(process.job)
        self._provoking_tests = deque(self._failure_limit.withhold_tests(self._provoking_tests))

    # Stages

    def _is_stage_running(self) -> bool:
        """Return True if a process, a probe or a recovery is running or queued."""
        return bool(self._processes or self._scheduler.queued_count or self._health.is_busy)

    def _advance_run(self) -> None:
        """Start all that can start. When a stage has ended, go on to the next."""
        while True:
            self._enforce_failure_limit()
            self._actions += self._health.issue_commands(self._now)
            for slot in self._scheduler.start_jobs():
                self._start_process(slot)
            if self._processes and not self._scheduler.queued_count:
                self._rebalance_jobs()
            if self._is_stage_running() or not self._start_next_stage():
                return

    def _start_next_stage(self) -> bool:
        """Queue what follows once nothing is running. Return False if there is nothing to do for now."""
        changed_indexes = self._changed_test_indexes | dict.fromkeys(self._failure_limit.release_tests())
        self._changed_test_indexes = {}
        self._queue_tests(self._isolated_reruns.enqueue_candidates(changed_indexes))
        if self._scheduler.queued_count:
            return True
        if self._provoking_tests:
            if self._wait_for_kernel_log():
                return False
            self._queue_candidates([self._provoking_tests.popleft().test.index], is_isolated=True)
            return True
        return self._is_concluding and self._start_attribution_stage()

    def _start_attribution_stage(self) -> bool:
        """Request the closing probes, and then queue the next candidates of a fault. Return False if it must wait."""
        test_indexes, awaits_kernel_log = self._isolated_reruns.select_next_tests(self._can_rerun)
        self._health.request_closing_probes(has_pending_reruns=bool(test_indexes))
        if self._health.is_busy:
            return True
        if (awaits_kernel_log or not test_indexes) and self._wait_for_kernel_log():
            return False
        if test_indexes:
            self._queue_candidates(test_indexes, is_isolated=True)
            return True
        self._write_records(*self._isolated_reruns.attribute_unrepeated_faults())
        if not self._changed_test_indexes:
            for group in self._worker_fault_search.iterate_groups(self._can_rerun):
                self._queue_candidates(group, is_isolated=False)
            for job in build_shutdown_checks(self._run, self._scheduled_tests, self._can_rerun):
                self._scheduler.add_job(job)
        self._is_concluding = bool(self._changed_test_indexes or self._scheduler.queued_count)
        return self._is_concluding

    def _wait_for_kernel_log(self) -> bool:
        """Return True, and set the deadline, if late kernel lines may still arrive."""
        if self._now < self._grace_period_end:
            self.deadline = self._grace_period_end
            return True
        return False

    def _extend_grace_period(self, process: Process) -> None:
        """Allow time for the late kernel lines of `process`, which has just ended."""
        if process.slot.host.spec.has_kernel_log and process.slot.devices:
            seconds = _ISOLATED_RERUN_GRACE_SECONDS if process.job.is_isolated_rerun else KERNEL_LOG_GRACE_SECONDS
            self._grace_period_end = max(self._grace_period_end, self._now + seconds)

    def _rebalance_jobs(self) -> None:
        """Move pending tests to idle slots. While that may become worthwhile, set the deadline to look again."""
        if not any(host.free_slots for host in self._scheduler.live_hosts):
            return
        if self._now >= self._next_rebalance_time:
            self._next_rebalance_time = self._now + _REBALANCE_INTERVAL_SECONDS
            for slot in fill_idle_slots(self._scheduler, self._processes.values(), self._now):
                self._start_process(slot)
        if any(can_be_split(process.job) for process in self._processes.values()):
            self.deadline = self._next_rebalance_time

    # Processes

    def _start_process(self, slot: Slot) -> None:
        """Start the first process of the job that `slot` has been given."""
        assert slot.job
        process = Process(slot, slot.job, self._now)
        self._processes[slot] = process
        self._next_rebalance_time = self._now
        task = slot.job.task
        if task is None:
            self._start_next_attempt(process)
            return
        if task.subject:
            process.discovery = DiscoveryProcess(task.subject, slot.host.spec.name, slot.device_names)
            self._attributor.discoveries.append(process.discovery)
        self._actions.append(messages.RunAuxiliaryTask(slot.host.spec.name, slot.number, slot.device_names, task))

    def _start_next_attempt(self, process: Process) -> None:
        """Start the next test of `process`. A worker's last test must be known as such, so look for more first."""
        job = process.job
        if job.uses_worker and len(job.pending_tests) == 1 and not job.pending_tests[0].shard_count:
            refill_worker(self._scheduler, process, self._processes.values(), self._now)
        self._actions.append(self._command_builder.start_next_attempt(process, self._now))

    def _handle_step_result(self, process: Process, event: StepFinished) -> None:
        """Record the results in `event`, and continue or release `process`."""
        process.slot.device_was_shared |= event.competed_with_spares
        self._write_records(*process.build_finishes(event, self._now))
        for attempt in process.current_attempts:
            if attempt.faults:
                self._write_records(*self._attributor.attribute_by_pid(attempt))
        if fault := process.build_fault(event, self._attributor, self._now):
            self._write_records(fault)
        if not (process.job.task or process.job.as_sequence):
            self._learn_from_attempts(process, min(process.start_time, self._now - event.process_age_seconds))
        self._enforce_failure_limit()
        if event.process_exit.is_running:
            self._continue_worker(process, event)
        else:
            self._release_process(process, event)

    def _learn_from_attempts(self, process: Process, load_time: float) -> None:
        """Pass the finished attempts of `process`, which began to load at `load_time`, to all that uses results."""
        job = process.job
        for attempt in process.current_attempts:
            item = self._scheduled_tests[attempt.start.test_index]
            if item.fork_group:
                self._write_records(*self._fork_checker.build_records(item))
            if attempt.result and job.uses_worker and not job.purpose:
                self._command_builder.spare_estimator.record_result(attempt.result)
            if attempt.outcome is Outcome.PASS and job.purpose is AttemptPurpose.CONFIRMATION:
                results = filter(None, (other.result for other in self._run.get_attempts(item.test) if other.failed))
                process.unrepeated_group_ids.update(result.group_id for result in results)
            if attempt.outcome is not Outcome.PASS or attempt.faults or job.is_isolated_rerun:
                continue
            if item.test.state is EntryState.ACTIVE:
                for device in process.slot.devices:
                    self._health.record_pass(device, item, load_time, attempt.duration)

    def _continue_worker(self, process: Process, event: StepFinished) -> None:
        """Give the worker `process` its next test after `event`, or stop it."""
        slot, job, result = process.slot, process.job, event.process_result
        process.record_result(result, self._now)
        self._command_builder.spare_estimator.record_startup(process.estimate_startup_seconds(self._now))
        for device in slot.devices:
            self._health.handle_worker_result(device, result, self._now)
        has_healthy_devices = all(device.state is DeviceState.HEALTHY for device in slot.devices)
        is_usable = has_healthy_devices and not (
            event.exceeds_memory_budget or process.has_exceeded_lifetime(self._now)
        )
        can_continue = bool(job.pending_tests) and (is_usable or job.as_sequence)
        if can_continue and self._fallback_checker.prepare_next_attempt(process, result):
            self._start_next_attempt(process)
        else:
            process.current_attempts = []
            self._actions.append(messages.StopWorker(slot.host.spec.name, slot.number, slot.device_names))

    def _release_process(self, process: Process, event: StepFinished) -> None:
        """Release the slot of `process`, which has exited with `event`, and queue what its job has left."""
        slot, job, result = process.slot, process.job, event.process_result
        if process.discovery:
            process.discovery.end_time = self._now
            self._command_builder.spare_estimator.record_startup(self._now - process.start_time)
        if process.reserved_test_indexes:
            process.reserved_test_indexes = set()
            self._write_records(self._command_builder.build_reservation(process, self._now))
        self._extend_grace_period(process)
        ran_out_of_memory = slot.device_was_shared and event.resource_exhausted and result.cause is not None
        self._scheduler.record_memory_usage(slot, result.device_memory_mb, ran_out_of_memory)
        self._scheduler.release_slot(slot)
        del self._processes[slot]
        self._next_rebalance_time = self._now
        for device in slot.devices:
            if event.process_exit.survived_sigkill and device.spec.name != "cpu":
                self._health.retire_device(device, "a process that used it survives SIGKILL", self._now)
            self._health.handle_process_exit(device, result, self._now, force_probe=job.is_isolated_rerun)

        if job.task and process.discovery and process.was_oom_killed_beside_others(event):
            job.task.requirements = replace(job.requirements, exclusive_host=True, exclusive_device=True)
            self._scheduler.add_job(Job(job.task.requirements, deque(), job.task))
        elif job.task and process.discovery and process.had_resource_contention(event):
            # The host reads the task's requirements, to end the spares on the devices.
            job.task.requirements = replace(job.requirements, exclusive_device=True)
            self._scheduler.add_job(Job(job.task.requirements, deque(), job.task))
        elif job.task:
            job.task.process_exit = event.process_exit
        elif not job.as_sequence:
            self._queue_follow_ups(process, event)

    def _queue_follow_ups(self, process: Process, event: StepFinished) -> None:
        """Queue the rest of the job of `process`, and the retries that can start at once.

        A worker's failures wait, to share a new worker. So do reruns after a fatal `event`, since a probe may yet
        attribute a fault.
        """
        job = process.job
        was_worker = job.uses_worker and not process.is_batch
        if process.is_batch:
            job.batch_size = estimate_batch_size(process.attempts, self._now - process.start_time)
        if job.pending_tests:
            job.uses_worker &= len(job.pending_tests) > 1
            self._scheduler.add_job(job, at_front=True)
        if was_worker or event.has_fatal_outcome or job.is_isolated_rerun:
            return
        test_indexes = [
            attempt.start.test_index
            for attempt in process.attempts
            if not attempt.faults and attempt.rerun_reason in (None, RerunReason.FORK_CHECK)
        ]
        for test_index in test_indexes:
            self._changed_test_indexes.pop(test_index, None)
        self._queue_tests(test_indexes, at_front=True)

    # Faults and losses

    def _handle_kernel_line(self, line: messages.KernelFaultLogged) -> None:
        """Record the fault that `line` reports, and request probes of its devices."""
        host = self._scheduler.hosts[line.host]
        devices = [host.devices[name] for name in line.devices]
        faults_spread = any(device.spec.faults_spread for device in devices)
        fault = self._attributor.build_kernel_log_fault(line, self._now, faults_spread)
        if not fault:
            return
        # An unhealthy device keeps logging faults, and so does its reset. Those are not new faults.
        if not fault.candidate_ids and devices and all(map(self._health.is_unhealthy, devices)):
            fault.status = FaultStatus.DISMISSED
        self._write_records(fault)
        if line.result.cause in GPU_FAULT_CAUSES and not line.is_detail_line:
            for device in devices:
                self._health.handle_kernel_fault(device, fault)

    def _handle_lost_host(self, event: messages.HostLost) -> None:
        """Finish the attempts on the host of `event`, and queue their tests and its pending tests again."""
        host = self._scheduler.hosts[event.host]
        host.is_lost = True
        running_starts = [attempt.start for attempt in self._run.running_attempts.values()]
        running_indexes = [start.test_index for start in running_starts if start.host == event.host]
        note = Note(self._describe_lost_host(event, running_indexes))
        if event.kind is not messages.HostLossKind.PREEMPTED:
            self._host_loss_candidates.update(running_indexes)
        for device in host.devices.values():
            self._health.handle_lost_device(device, self._now)
        self._write_records(note, *finish_lost_host_attempts(self._run, event.host, self._now, event.kind))

        for process in [self._processes.pop(slot) for slot in host.slots if slot.job]:
            self._changed_test_indexes.update((attempt.start.test_index, None) for attempt in process.attempts)
            self._scheduler.release_slot(process.slot)
            if process.job.pending_tests:
                self._scheduler.add_job(process.job, at_front=True)
        # The jobs that run last are queued anew, since some may not run on the only remaining host.
        for job in self._scheduler.remove_last_jobs():
            self._changed_test_indexes.update((item.test.index, None) for item in job.pending_tests)

    def _describe_lost_host(self, event: messages.HostLost, running_indexes: Sequence[int]) -> str:
        """Return the note for `event`, whose host was running the tests `running_indexes`."""
        tests = self._run.planned_tests
        text = f"Node {event.host} was lost: {event.reason.rstrip('.')}."
        if event.kind is messages.HostLossKind.PREEMPTED:
            return f"{text} It was pre-empted, so its tests run again elsewhere."
        if running_indexes:
            names = format_name_list([tests[index].name for index in running_indexes], 100)
            return f"{text} It was running {names}, which may be why."
        if last_attempt := next(self._run.iterate_attempts_since(event.host, 0), None):
            return f"{text} Its last test was {tests[last_attempt.start.test_index].name}."
        return text

    def _handle_stop(self) -> None:
        """Discard the running attempts, whose processes have been killed."""
        self._is_stopped = True
        self._write_records(*finish_running_attempts(self._run, self._now, RerunReason.INTERRUPTED))
        for process in self._processes.values():
            self._extend_grace_period(process)
