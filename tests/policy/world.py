"""Simulated hosts, devices and tests whose true behaviour is known, driven by the real dispatcher in simulated time.

The simulation assumes:
- Where the kernel log is monitored, every device fault logs one line, up to 0.5 s after its test has ended.
- A test that ends on an unhealthy device does not succeed. It dies of a signal only if the wedge repeats, or the device
  is shared or can be recovered, since the rules otherwise take a test's own signal as proof.
- A test that wedges its device, and then passes or fails normally, does so as it ends. Any other does so at any time.
- Another program that takes a device keeps it, and the processes that start there afterwards cannot create a context.
- A test that leaks state or corrupts the heap passes. The tests that it affects fail or crash later in its process.
"""

import heapq
import itertools
import random
from dataclasses import dataclass, field
from pathlib import Path

from faultcage.model.launch import Launch, ProcessExit, Step
from faultcage.model.options import EntryOptions
from faultcage.model.outcomes import FAILING_OUTCOMES, FATAL_OUTCOMES, Cause, Outcome
from faultcage.model.records import Plan, Result, RunHeader, Session, Test
from faultcage.model.settings import RunSettings
from faultcage.policy import messages
from faultcage.policy.dispatcher import Dispatcher
from faultcage.policy.lost_attempts import finish_abandoned_attempts
from faultcage.policy.messages import ProbeStatus
from faultcage.results.encoding import decode_record, encode_record
from faultcage.results.rows import build_rows
from faultcage.state.run_state import RunState

RESULTS = {
    "pass": (Outcome.PASS, None),
    "skip": (Outcome.SKIP, None),
    "fail": (Outcome.FAIL, None),
    "crash": (Outcome.CRASH, Cause.HOST_CRASH),
    "sticky error": (Outcome.GPU_FAULT, Cause.MEMORY_FAULT),
    "hang": (Outcome.TIMEOUT, None),
    "no memory": (Outcome.FAIL, Cause.DEVICE_OOM),
    "no context": (Outcome.ERROR, Cause.NO_DEVICE),
}
#: What a test does to its process, each with the sensitivity of the tests that this affects.
SIDE_EFFECTS = {"leaks state": "leaked state", "dirties memory": "dirty memory", "corrupts heap": "corrupt heap"}


@dataclass
class TrueBehavior:
    seconds: float
    #: A key of RESULTS.
    symptom: str = "pass"
    #: Empty, `crash`, `shutdown crash`, `fault`, `wedge` or `kill` (its node).
    damage: str = ""
    repeats: bool = True
    #: The pid in its kernel line: `own`, `child`, `bystander` or `none`.
    logged_pid: str = "own"
    #: A harmless test `provokes` a fault on purpose, fails when `shared` or `forked`, or has a value of SIDE_EFFECTS.
    sensitivity: str = ""
    #: A key of SIDE_EFFECTS.
    side_effect: str = ""
    damage_count: int = 0
    #: Its sensitivity to a side effect has made it fail.
    was_affected: bool = False
    last_host: str = ""
    #: Its node was lost, or its process was killed, possibly before there was any sign of its damage.
    evidence_lost: bool = False


@dataclass(eq=False)
class SimulatedProcess:
    pid: int
    host: str
    devices: tuple
    forked: bool
    attempt_ids: list = field(default_factory=list)
    #: The tests that will crash it at shutdown.
    shutdown_crashers: list = field(default_factory=list)
    #: Values of SIDE_EFFECTS.
    state: set = field(default_factory=set)
    is_alive: bool = True
    #: It has faulted, or under MPS another process has.
    has_sticky_error: bool = False
    device_was_shared: bool = False
    lacks_context: bool = False

    @property
    def device_key(self):
        return self.host, self.devices[0]


@dataclass
class Execution:
    """One test that is running."""

    behavior: TrueBehavior
    duration: float
    has_done_damage: bool = False


class World:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self._create_hosts()
        self.uses_workers = rng.random() < 0.6
        self.is_batch = rng.random() < 0.3
        damage_rate = rng.choice([0, 0.03, 0.1, 0.2])
        self.behaviors = [self._create_behavior(rng.random() < damage_rate) for _ in range(rng.randint(1, 60))]
        #: The driver is killed when this many events have been handled.
        self.kill_points = sorted(rng.randrange(4 * len(self.behaviors)) for _ in range(rng.choice([0, 0, 1, 3])))
        self.preemption_time = self._draw_time(len(self.hosts) > 1 and rng.random() < 0.3)
        self.foreign_line_time = self._draw_time(self.hosts[0].has_kernel_log and not self.mps and rng.random() < 0.1)
        self.device_taken_time = self._draw_time(rng.random() < 0.1)
        #: What a probe reports for a healthy device that tests are using.
        self.in_use_status = rng.choice([ProbeStatus.HEALTHY] * 4 + [ProbeStatus.BUSY, ProbeStatus.FAILED])
        self.retries = rng.choice([0, 0, 2])
        self.poison = False
        self.uses_forks = rng.random() < 0.2
        self.stops_cleanly = rng.random() < 0.3
        self.discovery_symptom = rng.choice(["pass"] * 30 + ["crash", "sticky error"])
        self._assign_sensitivities()
        self.context_seconds = 0

        self.now = 1.0
        self.session = self.event_count = self.idle_wait_count = 0
        self.journal = []
        self.processes = []
        self.idle_workers = {}
        self.unread_lines = []
        self.unhealthy_devices, self.taken_devices, self.lost_hosts = set(), set(), set()
        self.victims_may_crash = {}
        self.discovery_failed = False
        self._agenda = []
        self._sequence_numbers = itertools.count()
        self._pids = itertools.count(100)

    def _create_hosts(self):
        rng = self.rng
        capacity = rng.choice([1, 1, 2, 2, 4, 8])
        self.mps = rng.random() < 0.1
        self.probe_seconds, has_holder = rng.choice([(0.003, False), (1.0, False), (0.3, not self.mps)])
        self.recovery = rng.choice([None, "works", "works", "fails"])
        self.knows_addresses = rng.random() < 0.7
        options = {"has_probe": True, "can_recover": bool(self.recovery), "has_kernel_log": rng.random() < 0.85}
        self.hosts = []
        for name in "abc"[: rng.choice([1, 1, 1, 2, 3])]:
            devices = tuple(
                messages.DeviceSpec(str(number), capacity, faults_spread=self.mps, has_context_holder=has_holder)
                for number in range(rng.choice([1, 1, 2, 2, 4, 8]))
            )
            self.hosts.append(messages.HostSpec(name, len(devices) * capacity, devices, **options))

    def _create_behavior(self, does_damage):
        rng = self.rng
        seconds = rng.choice([0.01, 0.1, 0.5]) * rng.uniform(0.5, 2)
        behavior = TrueBehavior(seconds, rng.choice(["pass"] * 9 + ["fail"]))
        if not does_damage:
            return behavior
        symptoms = {"crash": ["crash"], "shutdown crash": ["pass"], "wedge": ["pass", "fail", "crash", "hang"]}
        symptoms["fault"] = ["sticky error"]
        if self.hosts[0].has_kernel_log:
            symptoms["fault"] += ["pass", "hang"]
        if len(self.hosts) > 1:
            symptoms["kill"] = ["crash"]
        behavior.damage = rng.choice([*symptoms, "fault", "wedge"])
        behavior.symptom = rng.choice(symptoms[behavior.damage])
        behavior.repeats = behavior.damage == "kill" or rng.random() < 0.6
        behavior.logged_pid = rng.choice(["own", "child", "bystander", "none"])
        return behavior

    def _draw_time(self, happens):
        return self.rng.uniform(0, 3) if happens else None

    def _assign_sensitivities(self):
        rng = self.rng
        sensitivities = []
        if rng.random() < 0.3:
            sensitivities += ["provokes", "shared"]
            if self.uses_forks:
                sensitivities.append("forked")
        has_side_effects = rng.random() < 0.4
        if has_side_effects:
            sensitivities += SIDE_EFFECTS.values()
        for behavior in self.behaviors:
            if (behavior.symptom, behavior.damage) != ("pass", ""):
                continue
            if sensitivities and rng.random() < 0.2:
                behavior.sensitivity = rng.choice(sensitivities)
                behavior.logged_pid = rng.choice(["own", "child", "none"])
            elif has_side_effects and rng.random() < 0.2:
                behavior.side_effect = rng.choice(list(SIDE_EFFECTS))

    # The driver

    def run_to_completion(self):
        settings = RunSettings(retries=self.retries, poison=self.poison)
        self.run_state = RunState(Path(), RunHeader(0, "", "", "", settings))
        tests = [Test(f"t{index}", "shell", "") for index in range(len(self.behaviors))]
        for test, behavior in zip(tests, self.behaviors, strict=True):
            if behavior.sensitivity == "provokes":
                test.options = EntryOptions(provokes=("memory_fault",))
        self._write_records(Plan(tests))
        first_device = (self.hosts[0].name, "0")
        if self.device_taken_time:
            self._schedule(self.device_taken_time, self.taken_devices.add, first_device, outlives_driver=True)
        if self.preemption_time:
            self._schedule(self.preemption_time, self._lose_host, self.hosts[-1].name, True, outlives_driver=True)
        if self.foreign_line_time:
            self._schedule(self.foreign_line_time, self._log_line, *first_device, "foreign", None, outlives_driver=True)
        while not self._run_session():
            self._restart_driver()
        return self

    def _write_records(self, *records):
        self.run_state.apply_records(*records)
        self.journal += map(encode_record, records)

    def _run_session(self):
        """Return False if the driver was killed."""
        hosts = [host for host in self.hosts if host.name not in self.lost_hosts]
        downtime = self.now - self.run_state.last_time
        self._write_records(Session(self.now, "", "", node_boot_ids={host.name: host.name for host in hosts}))
        self.dispatcher = Dispatcher(self.run_state, hosts)
        if self.session == 0:
            task = messages.AuxiliaryTask(Step(Launch((), ""), b"", "", 1), messages.ResourceRequirements(0), "file")
            self._send_event(messages.Submit([task]))
            self._wait_until_idle()
        self._send_event(messages.Submit(self._build_scheduled_tests()))
        while self.unread_lines:
            # A new driver cannot trace a pid to the processes of the old one.
            line = self.unread_lines.pop(0)
            line.pid_is_traced = line.pid_is_traced and not line.attempt_ids
            line.attempt_ids = ()
            line.max_age_seconds = downtime
            self._send_event(line)
        self._send_event(messages.Conclude())
        while not self.dispatcher.is_idle:
            assert self.event_count < 200_000, "the run does not end"
            if self.kill_points and self.event_count >= self.kill_points[0]:
                self.kill_points.pop(0)
                return False
            self._wait_for_event()
        return True

    def _build_scheduled_tests(self):
        affinity_key = "key" if self.uses_workers or self.rng.random() < 0.5 else None
        items = []
        for test, behavior in zip(self.run_state.planned_tests, self.behaviors, strict=True):
            item = messages.ScheduledTest(test, messages.ResourceRequirements(), affinity_key, self.uses_workers)
            item.is_batch = self.uses_workers and self.is_batch
            if self.uses_forks:
                item.fork_group = f"file {behavior.sensitivity == 'forked'}"
            item.scope = (f"file {test.index // 20}", f"class {test.index // 5}")
            items.append(item)
        return items

    def _restart_driver(self):
        """Stop or kill the driver with all its processes. Another one replays the journal a little later."""
        for process in self.processes:
            self._kill_process(process)
        # Without a kernel log, a fault whose test is killed before it reports leaves no sign.
        if not self.hosts[0].has_kernel_log:
            for attempt in self.run_state.running_attempts.values():
                behavior = self.behaviors[attempt.start.test_index]
                behavior.evidence_lost |= behavior.damage == "fault"
        self.idle_workers.clear()
        self.session += 1
        if self.stops_cleanly:
            self._send_event(messages.Stop())
            self._wait_until_idle()
        rows = build_rows(self.run_state)
        self.dispatcher = None
        restart_time = self.now + 2
        while self._agenda and self._agenda[0][0] < restart_time:
            self._run_next_callback()
        self.now = restart_time
        self.run_state = RunState(Path(), self.run_state.header)
        self.run_state.apply_records(*map(decode_record, self.journal))
        assert build_rows(self.run_state) == rows, "the journal does not hold all that was known"
        boot_ids = {host.name: host.name for host in self.hosts if host.name not in self.lost_hosts}
        self._write_records(*finish_abandoned_attempts(self.run_state, boot_ids))

    def _schedule(self, seconds, function, *arguments, outlives_driver=False):
        session = None if outlives_driver else self.session
        heapq.heappush(self._agenda, (self.now + seconds, next(self._sequence_numbers), session, function, arguments))

    def _wait_until_idle(self):
        while not self.dispatcher.is_idle:
            self._wait_for_event()

    def _wait_for_event(self):
        deadline = self.dispatcher.deadline
        if not deadline or (self._agenda and self._agenda[0][0] < deadline):
            self._run_next_callback()
            return
        self.now = max(self.now, deadline)
        if not any(process.is_alive for process in self.processes):
            self.idle_wait_count += 1
        self._send_event(messages.Tick())

    def _run_next_callback(self):
        time, _, session, function, arguments = heapq.heappop(self._agenda)
        self.now = max(time, self.now)
        if session in (None, self.session):
            function(*arguments)

    def _send_event(self, event):
        if getattr(event, "host", "") in self.lost_hosts and not isinstance(event, messages.HostLost):
            return
        self.now += 1e-6
        self.event_count += 1
        for action in self.dispatcher.handle_event(event, self.now):
            match action:
                case messages.RunTests():
                    self._run_tests(action)
                case messages.StopWorker():
                    self._schedule(0.01, self._stop_worker, action, self.idle_workers.pop((action.host, action.slot)))
                case messages.RunAuxiliaryTask():
                    self._schedule(0.05, self._finish_discovery, action)
                case messages.ProbeDevice():
                    seconds = 0.0002 if action.quick else self.probe_seconds
                    is_in_use = bool(self._list_processes(action.host, action.device))
                    self._schedule(seconds, self._finish_probe, action, seconds, is_in_use)
                case messages.RecoverDevice():
                    assert not self._list_processes(action.host, action.device), "the device was not drained"
                    self._schedule(2, self._finish_recovery, action)
                case _:
                    self.journal.append(encode_record(action))

    # Devices and hosts

    def _list_processes(self, host, device):
        return [process for process in self.processes if process.is_alive and process.device_key == (host, device)]

    def _finish_discovery(self, command):
        self.discovery_failed |= self.discovery_symptom != "pass" and command.host not in self.lost_hosts
        result = Result(*RESULTS[self.discovery_symptom])
        self._send_event(messages.StepFinished(command.host, command.slot, (), result, ProcessExit()))

    def _finish_probe(self, command, seconds, is_in_use):
        device_key = (command.host, command.device)
        status = ProbeStatus.HEALTHY
        if device_key in self.unhealthy_devices:
            status = ProbeStatus.FAILED
        elif device_key in self.taken_devices and not command.quick:
            status = ProbeStatus.BUSY
        elif is_in_use and not command.quick:
            status = self.in_use_status
        self._send_event(messages.ProbeFinished(command.host, command.device, status, "it failed", seconds))

    def _finish_recovery(self, command):
        if self.recovery == "works":
            self.unhealthy_devices.discard((command.host, command.device))
        self._send_event(messages.RecoveryFinished(command.host, command.device))

    def _schedule_kernel_line(self, behavior, process, remaining_seconds):
        early_delay = self.rng.uniform(0, min(remaining_seconds, 0.3))
        delay = self.rng.choice([early_delay, remaining_seconds + self.rng.uniform(0, 0.5)])
        logged_pid = "none" if self.mps else behavior.logged_pid
        self._schedule(delay, self._log_line, *process.device_key, logged_pid, process, outlives_driver=True)

    def _log_line(self, host, device, logged_pid, process):
        devices = (device,)
        if not self.knows_addresses:
            devices = tuple(
                spec.name for host_spec in self.hosts if host_spec.name == host for spec in host_spec.devices
            )
        result = Result(Outcome.GPU_FAULT, Cause.MEMORY_FAULT, "kernel log: Xid", kernel_log_lines="Xid")
        lines = [messages.KernelFaultLogged(host, devices, result)]
        if logged_pid == "foreign":
            lines[0].pid, lines[0].pid_is_traced = 1, True
        elif logged_pid != "none":
            lines[0].pid = process.pid + 10**6 if logged_pid == "child" else process.pid
            lines[0].attempt_ids, lines[0].pid_is_traced = tuple(process.attempt_ids), True
        if logged_pid == "bystander":
            lines.insert(0, messages.KernelFaultLogged(host, devices, result, is_detail_line=True))
        for line in lines:
            if self.dispatcher:
                self._send_event(line)
            else:
                self.unread_lines.append(line)

    def _lose_host(self, host, is_preempted):
        if host in self.lost_hosts or not self.dispatcher:
            return
        self.lost_hosts.add(host)
        for behavior in self.behaviors:
            behavior.evidence_lost |= behavior.last_host == host and behavior.damage != "kill"
        kind = messages.HostLossKind.PREEMPTED if is_preempted else messages.HostLossKind.DOWN
        self._send_event(messages.HostLost(host, "it went down", kind))

    # Tests

    def _run_tests(self, command):
        process = self.idle_workers.pop((command.host, command.slot), None)
        if not process:
            forked = self.uses_forks and not command.starts[0].fork_disabled
            process = SimulatedProcess(next(self._pids), command.host, command.devices, forked)
            process.lacks_context = process.device_key in self.taken_devices
            if command.starts[0].poisoned:
                process.state.add("dirty memory")
            self.processes = [other for other in self.processes if other.is_alive] + [process]
        process.attempt_ids += [start.id for start in command.starts]
        sharing_processes = self._list_processes(*process.device_key)
        assert len(sharing_processes) <= self.hosts[0].devices[0].capacity
        for other in sharing_processes:
            other.device_was_shared |= len(sharing_processes) > 1
        self._start_test(command, process, [])

    def _start_test(self, command, process, results):
        behavior = self.behaviors[command.tests[len(results)].index]
        does_damage = behavior.damage and (behavior.repeats or not behavior.damage_count)
        context_seconds = self.context_seconds if len(process.attempt_ids) == 1 else 0
        execution = Execution(behavior, behavior.seconds + context_seconds)
        seconds = execution.duration
        if does_damage:
            if behavior.symptom == "hang":
                seconds = 3.0
            delay = seconds
            if behavior.damage in ("fault", "kill") or behavior.symptom in ("hang", "crash"):
                delay *= self.rng.random()
            self._schedule(delay, self._do_damage, execution, process, seconds - delay)
        if behavior.sensitivity == "provokes" and self.hosts[0].has_kernel_log and not process.lacks_context:
            self._schedule(seconds, self._schedule_kernel_line, behavior, process, 0)
        self._schedule(seconds, self._finish_test, command, process, results, execution)

    def _do_damage(self, execution, process, remaining_seconds):
        behavior = execution.behavior
        is_device_unusable = process.device_key in self.unhealthy_devices or process.host in self.lost_hosts
        if is_device_unusable or process.has_sticky_error or process.lacks_context:
            return
        execution.has_done_damage = True
        behavior.last_host = process.host
        if behavior.damage == "shutdown crash":
            process.shutdown_crashers.append(behavior)
            return
        behavior.damage_count += 1
        if behavior.damage == "wedge":
            self.unhealthy_devices.add(process.device_key)
            self.victims_may_crash[process.device_key] = behavior.repeats or self.recovery == "works"
        elif behavior.damage == "kill":
            self._lose_host(process.host, False)
        elif behavior.damage == "fault":
            for other in self._list_processes(*process.device_key):
                other.has_sticky_error |= self.mps and other is not process
            process.has_sticky_error |= behavior.symptom == "sticky error"
            if self.hosts[0].has_kernel_log:
                self._schedule_kernel_line(behavior, process, remaining_seconds)

    def _choose_symptom(self, process, execution):
        """Return what the test shows, and the id of that failure's group."""
        behavior = execution.behavior
        if execution.has_done_damage:
            return behavior.symptom, behavior.symptom
        if process.device_key in self.unhealthy_devices:
            symptoms = ["fail", "hang", "sticky error", "skip"]
            if self.victims_may_crash[process.device_key] or process.device_was_shared:
                symptoms.append("crash")
            symptom = self.rng.choice(symptoms)
        elif process.has_sticky_error:
            symptom = "sticky error"
        elif process.lacks_context:
            symptom = "no context"
        elif behavior.sensitivity == "shared" and process.device_was_shared:
            symptom = "no memory"
        elif behavior.sensitivity == "forked" and process.forked:
            symptom = "fail"
        elif behavior.sensitivity in process.state:
            behavior.was_affected = True
            # A corrupt heap crashes in the allocator, and so in another failure group than a test's own crash.
            return "crash" if behavior.sensitivity == "corrupt heap" else "fail", behavior.sensitivity
        else:
            symptom = "pass" if behavior.damage else behavior.symptom
        return symptom, symptom

    def _finish_test(self, command, process, results, execution):
        symptom, group_id = self._choose_symptom(process, execution)
        result = Result(*RESULTS[symptom], duration=execution.duration)
        if result.outcome in FAILING_OUTCOMES:
            result.group_id = group_id
        results.append(result)
        if side_effect := execution.behavior.side_effect:
            process.state.add(SIDE_EFFECTS[side_effect])
        is_killed = symptom in ("crash", "hang")
        is_batch = len(command.tests) > 1
        # A batch goes on after a sticky error.
        if not is_killed and len(results) < len(command.tests):
            self._start_test(command, process, results)
            return

        if is_batch and not is_killed:
            has_failure = any(other.outcome in FAILING_OUTCOMES for other in results)
            result = Result(Outcome.FAIL if has_failure else Outcome.PASS)
            result = next((other for other in results if other.outcome is Outcome.GPU_FAULT), result)
        event = messages.StepFinished(command.host, command.slot, results, result, ProcessExit())
        examined_results = [result] if result.outcome in FATAL_OUTCOMES else results
        event.resource_exhausted = any(other.cause in (Cause.DEVICE_OOM, Cause.NO_DEVICE) for other in examined_results)
        if not (command.is_last or event.ends_worker):
            self.idle_workers[command.host, command.slot] = process
        elif event.has_fatal_outcome or event.resource_exhausted:
            self._kill_process(process)
        elif self._shut_down(process, event) and not is_batch:
            results[-1] = event.process_result
        results += [None] * (len(command.tests) - len(results))
        self._report_step(process, event)

    def _stop_worker(self, command, process):
        event = messages.StepFinished(command.host, command.slot, (), Result(Outcome.PASS), ProcessExit())
        self._shut_down(process, event)
        self._report_step(process, event)

    def _kill_process(self, process):
        """End `process` without a shutdown, so that a crash there goes unnoticed."""
        for behavior in process.shutdown_crashers if process.is_alive else ():
            behavior.evidence_lost = True
        process.is_alive = False

    def _shut_down(self, process, event):
        """End `process` normally. If that crashes it, put the crash in `event` and return True."""
        process.is_alive = False
        for behavior in process.shutdown_crashers:
            behavior.damage_count += 1
            event.process_result = Result(*RESULTS["crash"], group_id="crash")
            event.failed_after_test = len(event.results) < 2
        return bool(process.shutdown_crashers)

    def _report_step(self, process, event):
        exit_code = None if event.process_result.outcome in FATAL_OUTCOMES else 0
        event.process_exit = ProcessExit(
            is_running=process.is_alive, exit_code=exit_code, pid=process.pid, forked=process.forked
        )
        self._send_event(event)
