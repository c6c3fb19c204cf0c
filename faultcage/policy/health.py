"""Deciding when a device is probed, and what follows from the probe's status."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from faultcage.model.outcomes import FAILING_OUTCOMES, FATAL_OUTCOMES, Cause, Outcome
from faultcage.model.records import (
    DeviceChange,
    DeviceEvent,
    Fault,
    FaultStatus,
    Note,
    ProbePassed,
    Record,
    RerunReason,
    Result,
)
from faultcage.policy.fault_attribution import DEVICE_WIDE_CAUSES, FaultAttributor
from faultcage.policy.messages import ProbeDevice, ProbeFinished, ProbeStatus, RecoverDevice, ScheduledTest
from faultcage.policy.scheduler import Device, DeviceState
from faultcage.state.run_state import RunState

#: A probe follows every process if it takes at most this long, or at most this share of the time since the last one.
_CHEAP_PROBE_SECONDS = 0.05
_MAX_PROBE_TIME_SHARE = 0.1
#: While the tests in a worker succeed, its device is probed at most this often.
_WORKER_PROBE_INTERVAL_SECONDS = 0.25
#: A drained device is probed this often while it reports busy, since an exiting process may still hold it.
_MAX_BUSY_PROBES = 5


@dataclass
class _DeviceHealth:
    """What is known about one device in this session."""

    has_probe: bool
    #: No probe has passed in this session, so another program may have used the device since its last test.
    awaits_first_probe: bool
    #: A process has used the device since a probe last created a context on it.
    was_used: bool = False
    running_probe: ProbeDevice | None = None
    probe_start_time: float = 0.0
    #: No test was using the device when the probe started.
    was_drained: bool = False
    shortest_probe_seconds: float = math.inf
    #: Probes fail beside running tests although the device is healthy, so few are started then.
    fails_when_busy: bool = False
    #: The fault of the last failed probe, until a probe of the drained device confirms or dismisses it.
    unconfirmed_fault: Fault | None = None
    is_unhealthy: bool = False
    consecutive_failure_count: int = 0
    #: The durations and indexes of the two shortest tests that passed. They serve as probes where there is none.
    probe_tests: list[tuple[float, int]] = field(default_factory=list)
    #: The number of consecutive probes that reported busy, or of probe tests that failed.
    inconclusive_probe_count: int = 0
    #: The start time of the latest process in which a test passed.
    last_pass_time: float = 0.0


class HealthTracker:
    """Moves devices between the values of `DeviceState`.

    A probe that passes always counts. One that fails beside running tests only drains the device for another probe.
    """

    def __init__(
        self,
        run: RunState,
        attributor: FaultAttributor,
        devices: Iterable[Device],
        write_record: Callable[[Record], None],
    ) -> None:
        self._run = run
        self._attributor = attributor
        self._write_record = write_record
        self._health: dict[Device, _DeviceHealth] = {}
        #: The devices that need a probe, each with whether the probe must create a new context.
        self._pending_probes: dict[Device, bool] = {}
        self._pending_recoveries: list[Device] = []
        unconfirmed_faults = {
            (fault.host, fault.device): fault
            for fault in run.faults.values()
            if fault.status is FaultStatus.UNCONFIRMED
        }
        for device in devices:
            has_probe = device.host.spec.has_probe
            fault = unconfirmed_faults.get(device.key)
            self._health[device] = _DeviceHealth(has_probe, awaits_first_probe=has_probe, unconfirmed_fault=fault)
            # The last session may have ended before the probe that would have explained its last failures.
            self._request_probe(device, new_context=bool(run.attempts))

    @property
    def is_busy(self) -> bool:
        """Whether a probe or a recovery is pending or running."""
        if self._pending_probes:
            return True
        return any(device.is_probing or device.state is DeviceState.RECOVERING for device in self._health)

    def is_unhealthy(self, device: Device) -> bool:
        """Return True if `device` has failed a probe while drained, and has not passed one since."""
        return self._health[device].is_unhealthy

    def handle_worker_result(self, device: Device, result: Result, now: float) -> None:
        """Request a probe of `device`, if one is due after a test's `result` in a worker that keeps running."""
        seconds_since_probe = now - self._run.healthy_at.get(device.key, now)
        is_success = result.outcome in (Outcome.PASS, Outcome.NO_ASSERTS)
        if is_success and seconds_since_probe < _WORKER_PROBE_INTERVAL_SECONDS:
            self._health[device].was_used = True
            self._health[device].consecutive_failure_count = 0
        else:
            self.handle_process_exit(device, result, now, force_probe=False)

    def handle_process_exit(self, device: Device, result: Result, now: float, force_probe: bool) -> None:
        """Request a probe of `device`, if one is due after a process that ended with `result`.

        `force_probe` is for a process that is more likely than others to have left the device unhealthy.
        """
        health = self._health[device]
        health.was_used = True
        if result.outcome in FAILING_OUTCOMES:
            health.consecutive_failure_count += 1
        else:
            health.consecutive_failure_count = 0

        is_device_wide = result.cause in DEVICE_WIDE_CAUSES
        if force_probe or is_device_wide or result.outcome is Outcome.TIMEOUT or result.cause is Cause.NO_DEVICE:
            self._request_probe(device, new_context=True, drain=is_device_wide and device.spec.has_context_holder)
        elif result.outcome in FATAL_OUTCOMES or device.spec.has_context_holder or self._is_probe_due(device, now):
            self._request_probe(device)

    def handle_kernel_fault(self, device: Device, fault: Fault) -> None:
        """Request a probe of `device` after the kernel log has reported `fault` for it."""
        health = self._health[device]
        candidate_indexes = set(self._run.get_affected_test_indexes(fault))
        if not device.is_probing:
            health.probe_tests = [entry for entry in health.probe_tests if entry[1] not in candidate_indexes]
        # A line that no test can have caused may come from a probe, and another probe would only repeat it.
        if candidate_indexes or fault.discovery_subjects or fault.status is FaultStatus.FOREIGN:
            is_device_wide = fault.result.cause in DEVICE_WIDE_CAUSES
            drain = is_device_wide and device.spec.has_context_holder
            self._request_probe(device, new_context=is_device_wide, drain=drain)

    def record_pass(self, device: Device, item: ScheduledTest, process_start_time: float, seconds: float) -> None:
        """Note that `item` passed on `device` in `seconds`, in a process that started at `process_start_time`."""
        health = self._health[device]
        health.last_pass_time = max(health.last_pass_time, process_start_time)
        if health.has_probe or not device.host.spec.pinned:
            return
        requirements = item.requirements
        has_special_needs = requirements.locks or requirements.exclusive_host or item.test.options.provokes
        if requirements.min_device_count == 1 and not has_special_needs:
            health.probe_tests = sorted([*health.probe_tests, (seconds, item.test.index)])[:2]

    def request_closing_probes(self, has_pending_reruns: bool) -> None:
        """Request a probe of each used device, since even a passing test may leave its device unhealthy.

        A probe test runs only with `has_pending_reruns`, because isolated reruns must start on working devices.
        """
        for device, health in self._health.items():
            if health.was_used and (health.has_probe or has_pending_reruns):
                self._request_probe(device, new_context=True)
            health.was_used = False

    def issue_commands(self, now: float) -> Iterator[ProbeDevice | RecoverDevice]:
        """Yield the pending recoveries, and the pending probes that can start at `now`."""
        while self._pending_recoveries:
            yield RecoverDevice(*self._pending_recoveries.pop().key)
        for device, new_context in list(self._pending_probes.items()):
            is_still_draining = device.state is DeviceState.DRAINING and device.slots
            if device.is_probing or device.state is DeviceState.RECOVERING or is_still_draining:
                continue
            del self._pending_probes[device]
            health = self._health[device]
            if health.has_probe or health.probe_tests:
                yield self._start_probe(device, new_context, now)
            else:
                device.state = DeviceState.HEALTHY

    def handle_probe_result(self, device: Device, event: ProbeFinished, now: float) -> None:
        """Update the state of `device` with the status in `event`."""
        health = self._health[device]
        probe = health.running_probe
        health.running_probe = None
        device.is_probing = False
        if probe is None or device.state is DeviceState.RETIRED:
            return
        if device.state is DeviceState.PROBING:
            device.state = DeviceState.HEALTHY
        match event.status:
            case ProbeStatus.FAILED:
                self._handle_failed_probe(device, probe, event.error_message, now)
            case ProbeStatus.BUSY:
                self._handle_busy_probe(device, probe, event.error_message, now)
            case ProbeStatus.HEALTHY:
                health.shortest_probe_seconds = min(health.shortest_probe_seconds, event.seconds)
                seconds = round(event.seconds, 4)
                self._write_record(ProbePassed(health.probe_start_time, *device.key, seconds, probe.quick))
                self._dismiss_unconfirmed_fault(device)
                self._mark_usable(device, now)
            case ProbeStatus.UNAVAILABLE:
                health.has_probe = False
                self._write_record(Note(f"The built-in probe cannot be used here: {event.error_message}"))
                self._mark_usable(device, now)

    def handle_recovery_result(self, device: Device) -> None:
        """Request the probe that shows whether the recovery of `device` has worked."""
        if device.state is DeviceState.RECOVERING:
            device.state = DeviceState.HEALTHY
            self._request_probe(device, new_context=True, drain=True)

    def retire_device(self, device: Device, reason: str, now: float) -> None:
        """Stop using `device`. A non-empty `reason` is recorded in the journal."""
        if reason and device.state is not DeviceState.RETIRED:
            self._write_record(DeviceEvent(now, *device.key, DeviceChange.RETIRED, reason))
        device.state = DeviceState.RETIRED
        device.is_probing = False
        self._pending_probes.pop(device, None)

    def handle_lost_device(self, device: Device, now: float) -> None:
        """Retire `device`, whose host is lost. Discard its failures and skips that no probe has followed."""
        health = self._health[device]
        if health.has_probe and not health.unconfirmed_fault and device.state is not DeviceState.RETIRED:
            since = self._run.healthy_at.get(device.key, 0.0)
            fault = self._attributor.build_probe_fault(*device.key, "", since, now)
            fault.result.message = "its node was lost before the device could be probed"
            attempts = [self._run.attempts[attempt_id] for attempt_id in fault.candidate_ids]
            finishes = [attempt.finish for attempt in attempts if attempt.finish]
            fault.candidate_ids = [finish.id for finish in finishes]
            if any(attempt.failed for attempt in attempts):
                self._write_record(fault)
            for finish in finishes:
                if finish.result.outcome is Outcome.SKIP:
                    self._write_record(replace(finish, rerun_reason=RerunReason.INTERRUPTED))
        self.retire_device(device, "", now)

    def _is_probe_due(self, device: Device, now: float) -> bool:
        """Return True if a probe of `device` is cheap enough at `now`, or consecutive failures call for one."""
        health = self._health[device]
        if not health.has_probe:
            return False
        # An unhealthy device fails every test, so even a slow probe follows the 2nd, 4th, 8th... failure in a row.
        if health.consecutive_failure_count > 1 and health.consecutive_failure_count.bit_count() == 1:
            return True
        if health.fails_when_busy and device.slots:
            return False
        seconds_since_probe = now - self._run.healthy_at.get(device.key, now)
        return health.shortest_probe_seconds <= max(_CHEAP_PROBE_SECONDS, seconds_since_probe * _MAX_PROBE_TIME_SHARE)

    def _start_probe(self, device: Device, new_context: bool, now: float) -> ProbeDevice:
        """Mark `device` as being probed, and return the command. Without `new_context` it may use the holder's."""
        health = self._health[device]
        probe = ProbeDevice(
            *device.key,
            quick=device.spec.has_context_holder and not new_context,
            release_contexts=device.state is DeviceState.DRAINING,
        )
        if not health.has_probe:
            _, test_index = health.probe_tests[health.inconclusive_probe_count % len(health.probe_tests)]
            probe.probe_test = self._run.planned_tests[test_index]
        health.running_probe = probe
        health.probe_start_time = now
        health.was_drained = not device.slots
        device.is_probing = True
        if health.was_drained:
            device.state = DeviceState.PROBING
            if not probe.quick:
                health.was_used = False
        return probe

    def _dismiss_unconfirmed_fault(self, device: Device) -> None:
        """Dismiss the fault of a probe that failed only because `device` was in use."""
        health = self._health[device]
        # Before a resumed session the device may have been reset, so its first probe dismisses nothing.
        if health.unconfirmed_fault and not (health.is_unhealthy or health.awaits_first_probe):
            self._write_record(replace(self._run.faults[health.unconfirmed_fault.id], status=FaultStatus.DISMISSED))
            health.fails_when_busy = True

    def _mark_usable(self, device: Device, now: float) -> None:
        """Clear all suspicion of `device`, and record its recovery if it was unhealthy."""
        health = self._health[device]
        if health.is_unhealthy:
            self._write_record(DeviceEvent(now, *device.key, DeviceChange.RECOVERED))
        health.unconfirmed_fault = None
        health.is_unhealthy = False
        health.awaits_first_probe = False
        health.inconclusive_probe_count = 0

    def _handle_busy_probe(self, device: Device, probe: ProbeDevice, error_message: str, now: float) -> None:
        """Retire `device` if it stays busy while drained, since another program is then using it."""
        health = self._health[device]
        if not health.was_drained:
            return
        health.inconclusive_probe_count += 1
        if health.inconclusive_probe_count < _MAX_BUSY_PROBES:
            self._request_probe(device, new_context=True, drain=True)
            return
        # The run is not at fault, but a failure that lack of memory or of a context can explain must be discarded.
        since = self._get_last_healthy_time(device, probe)
        fault = self._attributor.build_probe_fault(*device.key, error_message, since, now)
        fault.candidate_ids = [
            attempt_id for attempt_id in fault.candidate_ids if not _is_own_crash(self._run.attempts[attempt_id].result)
        ]
        fault.status = FaultStatus.FOREIGN
        self._write_record(fault)
        self.retire_device(device, f"another program is using it ({error_message})", now)

    def _handle_failed_probe(self, device: Device, probe: ProbeDevice, error_message: str, now: float) -> None:
        """Record a fault for the failed `probe`, and then probe `device` again, recover it or retire it."""
        health = self._health[device]
        if not (health.unconfirmed_fault or health.is_unhealthy):
            since = self._get_last_healthy_time(device, probe)
            fault = self._attributor.build_probe_fault(*device.key, error_message, since, now)
            # A device that is unhealthy before the run has used it is not a fault of the run.
            was_healthy_in_discovery = device.key in self._run.healthy_at and not self._run.is_planned
            was_healthy = not health.awaits_first_probe or was_healthy_in_discovery
            if was_healthy or fault.candidate_ids or fault.discovery_subjects:
                self._write_record(fault)
                health.unconfirmed_fault = fault
        if probe.probe_test and health.was_drained:
            health.inconclusive_probe_count += 1
        # A probe test gets two tries, so that a test that is flaky, or cannot pass twice, does not retire a device.
        has_second_try = probe.probe_test is not None and health.inconclusive_probe_count == 1
        if probe.quick or not health.was_drained or has_second_try:
            self._request_probe(device, new_context=True, drain=True)
        elif health.is_unhealthy:
            self.retire_device(device, error_message, now)
        else:
            self._mark_unhealthy(device, error_message, now)

    def _mark_unhealthy(self, device: Device, error_message: str, now: float) -> None:
        """Confirm the fault of `device`, which has failed a probe while drained, and recover or retire it."""
        health = self._health[device]
        if health.unconfirmed_fault:
            fault = self._run.faults[health.unconfirmed_fault.id]
            self._write_record(self._attributor.confirm_probe_fault(fault, was_monitored=not health.awaits_first_probe))
        self._write_record(DeviceEvent(now, *device.key, DeviceChange.UNHEALTHY, error_message))
        health.unconfirmed_fault = None
        health.is_unhealthy = True
        health.inconclusive_probe_count = 0
        if device.host.spec.can_recover:
            device.state = DeviceState.RECOVERING
            self._pending_recoveries.append(device)
        else:
            self.retire_device(device, error_message, now)

    def _get_last_healthy_time(self, device: Device, failed_probe: ProbeDevice) -> float:
        """Return when `device` was last known to be free of whatever `failed_probe` detected."""
        health = self._health[device]
        if failed_probe.quick or (health.has_probe and not device.spec.has_context_holder):
            return self._run.healthy_at.get(device.key, 0.0)
        # Without a probe that creates a context, a test that passed shows that one could be created.
        pass_time = health.last_pass_time
        if health.has_probe:
            pass_time = min(pass_time, self._run.healthy_at.get(device.key, math.inf))
        return max(self._run.fresh_context_at.get(device.key, 0.0), pass_time)

    def _request_probe(self, device: Device, new_context: bool = False, drain: bool = False) -> None:
        """Request a probe of `device`. It must create a context with `new_context`, and run alone with `drain`."""
        health = self._health[device]
        if device.state in (DeviceState.RETIRED, DeviceState.RECOVERING):
            return
        if not (health.has_probe or health.probe_tests):
            return
        self._pending_probes[device] = self._pending_probes.get(device, False) or new_context
        if drain:
            device.state = DeviceState.DRAINING


def _is_own_crash(result: Result | None) -> bool:
    """Return True if `result` is a crash or a device fault that no lack of memory or of a device explains."""
    if result is None or result.outcome not in (Outcome.CRASH, Outcome.GPU_FAULT):
        return False
    return result.cause not in (Cause.DEVICE_OOM, Cause.NO_DEVICE)
