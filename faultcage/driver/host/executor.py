"""One host's part in a run: executing the dispatcher's commands, and reporting their results as events."""

import os
import select
import socket
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from faultcage.adapters.interface import RunContext
from faultcage.adapters.registry import AdapterCache
from faultcage.agent.channel import STAYS_KEY
from faultcage.devices.locks import acquire_device_locks
from faultcage.driver.host.exit_classifier import ExitClassifier
from faultcage.driver.host.memory_budget import MemoryBudget
from faultcage.driver.host.monitor import SAMPLE_INTERVAL_SECONDS, HostMonitor
from faultcage.driver.host.pid_tracker import ProcessTreeUsage
from faultcage.driver.host.resources import count_usable_cores
from faultcage.driver.host.sharing import build_host_spec, supports_context_holder, update_device_memory
from faultcage.driver.host.spares import SpareManager
from faultcage.driver.host.steps import StepBuilder
from faultcage.driver.host.supervisor_pool import HostProcess, SupervisorPool
from faultcage.model.launch import Launch, ProcessExit, Step
from faultcage.model.outcomes import Outcome
from faultcage.model.settings import get_option_values
from faultcage.plan.preparation import RunSetup
from faultcage.policy import messages
from faultcage.policy.fault_attribution import DEVICE_WIDE_CAUSES
from faultcage.process.signals import STOP_SIGNALS
from faultcage.util.secrets import register_list_secrets, register_option_secrets

#: A job scheduler signals every process at once, so a test or a node may die of the signal before the driver gets it.
STOP_DELAY_SECONDS = 0.2
_STOP_SIGNAL_NAMES = frozenset(signal_number.name for signal_number in STOP_SIGNALS)


@dataclass(slots=True)
class _RunningStep:
    """A step that a supervisor has not replied to yet."""

    command: messages.HostCommand
    process: HostProcess
    step: Step
    #: The result of the command, if this step only waits for its process to exit.
    earlier_exit: ProcessExit | None = None


class HostExecutor:
    """Executes commands for the run `setup`. A `core_count` of 0 stands for all usable cores."""

    def __init__(self, setup: RunSetup, core_count: int = 0) -> None:
        self.setup = setup
        self.settings = setup.header.settings
        self.hardware = setup.hardware
        self.context = RunContext(self.settings, Path(setup.header.cwd), self.hardware.backend)
        self.adapters = AdapterCache(self.context)
        register_list_secrets(setup.header.list_text)
        register_option_secrets(get_option_values(self.settings))
        kernel_log_path = None
        if self.settings.kernel_log:
            kernel_log_path = self.context.cwd / self.settings.kernel_log
        self.monitor = HostMonitor(self.hardware, setup.signatures, kernel_log_path)
        self._core_count = core_count or count_usable_cores()
        self.spec = build_host_spec(
            socket.gethostname(), self.hardware, self.settings, self.monitor.has_kernel_log, self._core_count
        )
        self._classifier = ExitClassifier(setup, self.adapters, self.monitor)
        self._cleanup = ExitStack()
        self._cleanup.callback(self.monitor.close)
        self._pool = SupervisorPool((), self.monitor.pid_tracker)
        self._steps_by_fd: dict[int, _RunningStep] = {}
        #: The process of each busy slot, and its latest step, whose log and timeout also serve its shutdown.
        self._processes_by_slot: dict[int, HostProcess] = {}
        self._last_steps_by_slot: dict[int, Step] = {}
        self._context_holders: dict[str, HostProcess] = {}
        self._holdable_devices = {
            device.device_id for device in self.hardware.devices if supports_context_holder(self.hardware, device)
        }
        self._poll = select.poll()
        #: Events that wait for `STOP_DELAY_SECONDS`, each with the time at which it is due.
        self._delayed_events: deque[tuple[float, messages.Event]] = deque()
        self._wakeup_fd = -1

    def open(self, run_directory: Path, session_number: int, show_message: Callable[[str], None]) -> None:
        """Lock the devices, telling `show_message` if that takes a wait. Logs go to `run_directory`."""
        device_locks = self._cleanup.enter_context(acquire_device_locks(self.hardware, show_message))
        self.spec = update_device_memory(self.spec, self.hardware)
        self.steps = StepBuilder(self.context, self.adapters, self.hardware, self.spec, run_directory, session_number)
        self._pool = SupervisorPool(device_locks, self.monitor.pid_tracker)
        self._memory_budget = MemoryBudget(self.spec, self.monitor)
        self.spares = SpareManager(self._pool, self.steps, self._memory_budget, self._core_count)
        entry_count = 1
        if self.setup.planner:
            entry_count = len(self.setup.planner.entries)
        self._pool.start_supervisors(min(self.spec.slot_count, entry_count))

    def register_wakeup_fd(self, event_fd: int) -> None:
        """Make `poll_events` return as soon as another thread writes to `event_fd`."""
        self._wakeup_fd = event_fd
        self._poll.register(event_fd, select.POLLIN)

    def execute_command(self, command: messages.HostCommand) -> None:
        """Start `command`. `poll_events` returns its result."""
        match command:
            case messages.RunTests():
                self._start_tests(command)
            case messages.StopWorker():
                process = self._processes_by_slot[command.slot]
                self._wait_for_exit(command, process, self._last_steps_by_slot[command.slot])
            case messages.RunAuxiliaryTask() if command.task.subject:
                self._start_discovery(command)
            case messages.RunAuxiliaryTask():
                # The task, such as a build, may change what the spares have loaded.
                self.spares.drop_all()
                if command.task.resets_device:
                    self._prepare_reset(command.devices)
                step = self.steps.build_task_step(command.task, command.devices)
                self._start_dedicated_step(command, "task", step, command.devices)
            case messages.ProbeDevice():
                self._start_probe(command)
            case messages.RecoverDevice(device=device):
                self._prepare_reset([device])
                self._start_dedicated_step(
                    command, ("probe", device), self.steps.build_recovery_step(device), (device,)
                )

    def poll_events(self, timeout_seconds: float) -> list[messages.Event]:
        """Return the events that have occurred, waiting at most `timeout_seconds` for the first."""
        self.setup.signatures.raise_if_timed_out()
        poll_seconds = max(0, min(timeout_seconds, SAMPLE_INTERVAL_SECONDS))
        ready_fds = {fd for fd, _ in self._poll.poll(1000 * poll_seconds)}
        if self._wakeup_fd in ready_fds:
            os.eventfd_read(self._wakeup_fd)
        now = time.monotonic()
        finished_steps = [
            (running_step, self._receive_exit(fd, is_overdue=fd not in ready_fds))
            for fd, running_step in list(self._steps_by_fd.items())
            if fd in ready_fds or now > running_step.process.client.deadline
        ]
        # The monitor is read after the exits, whose pids it needs, and before their events, which need its samples.
        events: list[messages.Event] = []
        for kernel_fault in self.monitor.read_events(self.spec.name):
            if kernel_fault.result.cause in DEVICE_WIDE_CAUSES:
                self.spares.drop_contexts(kernel_fault.devices)
            events.append(kernel_fault)
        for running_step, process_exit in finished_steps:
            event = self._finish_step(running_step, process_exit)
            if event and _may_follow_stop_signal(event, process_exit):
                self._delayed_events.append((now + STOP_DELAY_SECONDS, event))
            elif event:
                events.append(event)
        while self._delayed_events and self._delayed_events[0][0] <= now:
            events.append(self._delayed_events.popleft()[1])
        return events

    def kill_processes(self) -> None:
        """Kill all processes. `poll_events` continues to report kernel faults."""
        self.monitor.pid_tracker.sample_new_processes()
        for fd in self._steps_by_fd:
            self._poll.unregister(fd)
        self._steps_by_fd.clear()
        self._delayed_events.clear()
        self._pool.close()

    def close(self) -> None:
        with self._cleanup:
            self._pool.close()
        self.setup.signatures.raise_if_timed_out()

    # Starting steps

    def _start_tests(self, command: messages.RunTests) -> None:
        """Run the tests of `command` in the slot's worker, or else in a spare or a new process."""
        step = self.steps.build_command_step(command)
        process = self._processes_by_slot.get(command.slot)
        if process is None:
            self.spares.clear_devices_for_tests(command)
            if command.needs_all_memory:
                self._release_contexts(command.devices)
            spare = self.spares.find_for_tests(command, step.launch)
            process = self._occupy_slot(command.slot, command.devices, step.launch, spare)
        usage = process.usage
        usage.discovery_subject = ""
        usage.attempt_ids += [start.id for start in command.starts]
        usage.peak_device_memory_mb = usage.device_memory_mb
        usage.memory_was_low = not self.monitor.low_memory_devices.isdisjoint(command.devices)
        self._last_steps_by_slot[command.slot] = step
        self._send_step(_RunningStep(command, process, step), len(command.tests))
        self.spares.load_for_tests(command, step, self._processes_by_slot.values())
        if not command.needs_all_memory:
            for device in self._holdable_devices.intersection(command.devices).difference(self._context_holders):
                holder_step = self.steps.build_holder_step(device)
                self._get_context_holder(device, holder_step.launch).client.preload_step(holder_step)

    def _start_discovery(self, command: messages.RunAuxiliaryTask) -> None:
        """Run the discovery of `command` in a process that has listed other files, or else in a new one."""
        task = command.task
        step = self.steps.build_task_step(task, command.devices)
        spare = None
        if task.requirements.exclusive_device:
            self.spares.drop_contexts(command.devices)
        elif not step.is_last:
            spare = self.spares.find_for_discovery(step.launch)
        process = self._occupy_slot(command.slot, command.devices, step.launch, spare)
        process.usage.discovery_subject = task.subject
        self._send_step(_RunningStep(command, process, step))

    def _occupy_slot(
        self, slot: int, devices: tuple[str, ...], launch: Launch, spare: HostProcess | None
    ) -> HostProcess:
        """Give `slot` its process on `devices`: `spare` if there is one, and otherwise a new one for `launch`."""
        if spare:
            self._pool.take_spare(spare, slot)
        self.spares.clear_unshared_devices(devices)
        process = spare
        if process is None:
            is_host_full = len(self._processes_by_slot) + len(self._pool.spares) >= self.spec.slot_count
            client = self._pool.acquire_client(slot, launch, is_host_full)
            process = self._pool.create_process(client, launch, ProcessTreeUsage(devices))
        self._processes_by_slot[slot] = process
        return process

    def _start_probe(self, command: messages.ProbeDevice) -> None:
        device = command.device
        if command.release_contexts:
            self._release_contexts([device])
        if command.quick:
            step = self.steps.build_holder_step(device)
            self._send_step(_RunningStep(command, self._get_context_holder(device, step.launch), step))
        else:
            step = self.steps.build_probe_step(device, command.probe_test)
            self._start_dedicated_step(command, ("probe", device), step, (device,))

    def _start_dedicated_step(
        self, command: messages.HostCommand, purpose: str | tuple[str, str], step: Step, devices: tuple[str, ...]
    ) -> None:
        """Run `step` for `command` on `devices`, in the supervisor that is reserved for `purpose`."""
        client = self._pool.get_dedicated_client(purpose)
        process = self._pool.create_process(client, step.launch, ProcessTreeUsage(devices))
        self._send_step(_RunningStep(command, process, step))

    def _get_context_holder(self, device: str, launch: Launch) -> HostProcess:
        """Return the context holder of `device`. If there is none, the next step starts it with `launch`."""
        if device not in self._context_holders:
            client = self._pool.get_dedicated_client(("holder", device))
            self._context_holders[device] = self._pool.create_process(client, launch, ProcessTreeUsage((device,)))
        return self._context_holders[device]

    def _wait_for_exit(
        self, command: messages.HostCommand, process: HostProcess, step: Step, earlier_exit: ProcessExit | None = None
    ) -> None:
        """Shut down `process` for `command`, with the log and the timeout of its last `step`."""
        self._send_step(_RunningStep(command, process, step._replace(command=b"", is_last=True), earlier_exit))

    def _send_step(self, running_step: _RunningStep, test_count: int = 1) -> None:
        client = running_step.process.client
        client.send_step(running_step.step, test_count)
        self._steps_by_fd[client.fileno()] = running_step
        self._poll.register(client.fileno(), select.POLLIN)

    def _prepare_reset(self, devices: Sequence[str]) -> None:
        """Close all that would block a reset of `devices`."""
        self._release_contexts(devices)
        self.monitor.detach_devices()

    def _release_contexts(self, devices: Sequence[str]) -> None:
        """End the idle processes that have a context on `devices`."""
        self.spares.drop_on_devices(devices)
        for device in devices:
            if holder := self._context_holders.pop(device, None):
                self.monitor.pid_tracker.end_usage(holder.supervisor_pid)
                holder.client.close()

    # Finishing steps

    def _receive_exit(self, fd: int, is_overdue: bool) -> ProcessExit:
        """Return the result of the step whose supervisor has the socket `fd`. With `is_overdue` it is killed."""
        running_step = self._steps_by_fd.pop(fd)
        self._poll.unregister(fd)
        process = running_step.process
        process_exit = process.client.receive_exit(is_overdue)
        process.usage.pid = process_exit.pid
        if not process_exit.is_running:
            self.monitor.pid_tracker.end_usage(process.supervisor_pid)
        if earlier_exit := running_step.earlier_exit:
            output = earlier_exit.output + process_exit.output
            return process_exit._replace(
                reply=earlier_exit.reply,
                output=output,
                duration=earlier_exit.duration,
                descendant_crashes=earlier_exit.descendant_crashes or process_exit.descendant_crashes,
                rank_failure=earlier_exit.rank_failure,
            )
        return process_exit

    def _finish_step(self, running_step: _RunningStep, process_exit: ProcessExit) -> messages.Event | None:
        """Return the event for `running_step`, which gave `process_exit`. None if its command needs another step."""
        match command := running_step.command:
            case messages.RunTests():
                return self._finish_tests(command, running_step, process_exit)
            case messages.StopWorker():
                event = self._classifier.classify_worker_shutdown(command, process_exit)
                self._vacate_slot(event, running_step.process)
                return event
            case messages.RunAuxiliaryTask() if command.task.subject:
                return self._finish_discovery(command, running_step, process_exit)
            case messages.RunAuxiliaryTask():
                if command.task.resets_device:
                    self.monitor.reattach_devices()
                return self._classifier.classify_task(command, process_exit, running_step.process.usage)
            case messages.ProbeDevice():
                return self._finish_probe(command, process_exit)
            case messages.RecoverDevice():
                self.monitor.reattach_devices()
                return messages.RecoveryFinished(command.host, command.device)

    def _finish_tests(
        self, command: messages.RunTests, running_step: _RunningStep, process_exit: ProcessExit
    ) -> messages.StepFinished | None:
        """Return the event for `command`, or None if its worker must first be shut down."""
        process = running_step.process
        event = self._classifier.classify_tests(command, process_exit, process.usage)
        if process_exit.is_running and event.ends_worker:
            self._wait_for_exit(command, process, running_step.step, process_exit)
            return None
        event.process_age_seconds = time.monotonic() - process.start_time
        event.competed_with_spares = event.resource_exhausted and self.spares.has_contexts_on(command.devices)
        if process_exit.is_running:
            event.exceeds_memory_budget = self._memory_budget.is_exceeded_by(process.usage)
        else:
            self._vacate_slot(event, process)
        return event

    def _finish_discovery(
        self, command: messages.RunAuxiliaryTask, running_step: _RunningStep, process_exit: ProcessExit
    ) -> messages.StepFinished | None:
        """Return the event for `command`, or None if its process must first be shut down."""
        process = running_step.process
        stays = process_exit.is_running and STAYS_KEY in (process_exit.reply or {})
        if process_exit.is_running and not stays:
            self._wait_for_exit(command, process, running_step.step, process_exit)
            return None
        # For the dispatcher the task has ended, whether or not its process remains as a spare.
        reported_exit = process_exit._replace(was_reused=process.has_listed_tests)
        if stays:
            reported_exit = reported_exit._replace(is_running=False, exit_code=0)
        event = self._classifier.classify_task(command, reported_exit, process.usage)
        event.competed_with_spares = event.resource_exhausted and self.spares.has_contexts_on(command.devices)
        if event.process_result.outcome is not Outcome.PASS:
            self.spares.drop_for_subjects([command.task.subject])
        if not stays:
            self._vacate_slot(event, process)
            return event
        del self._processes_by_slot[command.slot]
        self._keep_listing_process(process, running_step.step.launch, process_exit)
        if event.ends_worker or event.resource_exhausted:
            self._pool.drop_spares(lambda spare: spare is process)
        return event

    def _keep_listing_process(self, process: HostProcess, launch: Launch, process_exit: ProcessExit) -> None:
        """Keep `process` as a spare, now that it has listed the file of `launch` and replied with `process_exit`."""
        assert launch.worker_identity and process_exit.reply
        process.accepts_other_files = process_exit.reply[STAYS_KEY]
        process.loaded_files.add(launch.worker_identity.file)
        process.has_listed_tests = True
        process.is_cold = not process_exit.forked
        self._memory_budget.record_loaded_process(process.usage)
        self._pool.add_spare(process)

    def _vacate_slot(self, event: messages.StepFinished, process: HostProcess) -> None:
        """Release the supervisor of `process`, which has exited with `event`."""
        del self._processes_by_slot[event.slot]
        self._pool.release_client(process)
        if event.has_fatal_outcome:
            self.spares.handle_fatal_result(event.process_result, process.usage.devices)

    def _finish_probe(self, command: messages.ProbeDevice, process_exit: ProcessExit) -> messages.ProbeFinished | None:
        """Return the event for `command`, or None if the probe is repeated."""
        if command.quick and not process_exit.is_running:
            self._context_holders.pop(command.device, None)
        event = self._classifier.classify_probe(command, process_exit)
        if event.status in (messages.ProbeStatus.HEALTHY, messages.ProbeStatus.UNAVAILABLE):
            return event
        # Spares occupy no slot, but their contexts may have kept the probe from creating its own.
        if self.spares.drop_contexts([command.device]) and not command.quick:
            self._start_probe(command)
            return None
        return event


def _may_follow_stop_signal(event: messages.Event, process_exit: ProcessExit) -> bool:
    """Return True if a signal that also stops the driver may have caused `event`, which came from `process_exit`."""
    signal_name = process_exit.signal
    if isinstance(event, messages.StepFinished):
        signal_name = event.process_result.signal
    return process_exit.stop_signal_received or (signal_name in _STOP_SIGNAL_NAMES and not process_exit.timed_out)
