"""When a host loads a spare, which spare a command may use, and when spares can no longer be trusted."""

from collections.abc import Collection, Sequence

from faultcage.driver.host.memory_budget import MemoryBudget
from faultcage.driver.host.pid_tracker import ProcessTreeUsage
from faultcage.driver.host.steps import StepBuilder
from faultcage.driver.host.supervisor_pool import HostProcess, SupervisorPool
from faultcage.model.launch import Launch, Step
from faultcage.model.outcomes import Outcome
from faultcage.model.records import AttemptPurpose, Result, Test
from faultcage.policy.fault_attribution import DEVICE_WIDE_CAUSES
from faultcage.policy.messages import RunTests


class SpareManager:
    """Manages the spares of `pool`, within `budget` and the host's `core_count`."""

    def __init__(self, pool: SupervisorPool, steps: StepBuilder, budget: MemoryBudget, core_count: int) -> None:
        self._pool = pool
        self._steps = steps
        self._budget = budget
        self._settings = steps.context.settings
        self._hardware = steps.hardware
        self._devices = {device.name: device for device in steps.spec.devices}
        # Loading competes with the running tests for the cores. The spare for confirmations is additional.
        self._max_replacement_count = max(core_count // 2, 1)
        self._max_spare_count = steps.spec.slot_count + self._max_replacement_count + 1

    # Using spares

    def find_for_tests(self, command: RunTests, launch: Launch) -> HostProcess | None:
        """Return the best spare for `command`, which would otherwise start `launch`."""
        start = command.starts[0]
        candidates = [spare for spare in self._pool.spares if spare.is_compatible(launch)]
        if not candidates:
            return None
        is_ordinary_worker = start.bundle_id is not None and start.purpose in (None, AttemptPurpose.CONFIRMATION)
        if start.fork_disabled:
            candidates = [spare for spare in candidates if spare.is_cold]
        elif launch.fork_servers and (not is_ordinary_worker or self._steps.loads_without_device(command.tests[0])):
            # The attempt may be a check of the fork, or else a fork is ready sooner than a cold spare may be.
            candidates = [spare for spare in candidates if not spare.is_cold]
        # Cold spares are kept for the attempts that need them.
        candidates.sort(key=lambda spare: spare.is_cold)
        if launch.worker_identity:
            file = launch.worker_identity.file
            if not is_ordinary_worker:
                # A test in a process of its own must not depend on what other files do at import.
                candidates = [spare for spare in candidates if spare.loaded_files == {file}]
            candidates.sort(key=lambda spare: file not in spare.loaded_files)
        return next(iter(candidates), None)

    def find_for_discovery(self, launch: Launch) -> HostProcess | None:
        """Return a process that has listed other files, and can list the file of `launch` too."""
        if not launch.worker_identity:
            return None
        candidates = (spare for spare in self._pool.spares if spare.has_listed_tests)
        return next((spare for spare in candidates if spare.is_compatible(launch)), None)

    def has_contexts_on(self, devices: Collection[str]) -> bool:
        """Return True if some spare may have a context on one of `devices`."""
        return self._hardware.backend != "cpu" and any(spare.holds_any(devices) for spare in self._pool.spares)

    # Loading spares

    def load_for_discovery(self, step: Step, devices: tuple[str, ...], subject: str) -> None:
        """Load `step`, which discovers `subject`, for an idle slot on `devices`, if the host has the memory."""
        if self._admits_spare(devices):
            self._pool.load_spare(step, ProcessTreeUsage(devices, discovery_subject=subject), may_hold_context=True)

    def load_for_tests(self, command: RunTests, step: Step, workers: Collection[HostProcess]) -> None:
        """Load the spares that `command`, which runs `step`, calls for. `workers` are the host's busy processes."""
        if command.requires_sole_context or command.needs_all_memory:
            return
        if self._settings.start_ahead and not step.launch.fork_servers:
            self._load_requested_spares(command, step, workers)
        elif command.prefetch_test:
            self._prefetch_test(command.prefetch_test, command.devices, step.log_path, workers)
        if (command.spare_count or command.needs_cold_spare) and self._allows_idle_contexts(command.devices):
            self._load_replacements(command, step, workers)

    def _load_requested_spares(self, command: RunTests, step: Step, workers: Collection[HostProcess]) -> None:
        """Keep as many processes like that of `step` loaded as `--start-ahead` asks for."""
        # A process that has loaded holds a context, which on an exclusive device would lock out the test.
        devices = [device for device in self._hardware.devices if device.device_id in command.devices]
        if any(device.is_exclusive and not device.has_shared_fault_domain for device in devices):
            return
        if not step.launch.uses_harness or command.requires_exclusive_device:
            return
        self._drop_unneeded_spares(command.devices, workers)
        spare_count = min(self._settings.start_ahead, command.queued_count)
        for _ in range(spare_count - self._count_spares(step.launch)):
            self._pool.load_spare(step, ProcessTreeUsage(command.devices), may_hold_context=True)

    def _prefetch_test(
        self, test: Test, devices: tuple[str, ...], log_path: str, workers: Collection[HostProcess]
    ) -> None:
        """Load `test` while another test has `devices` to itself, if loading it opens no device."""
        if not (devices and self._hardware.is_accelerated) or self._settings.isolation == "cold":
            return
        if any(self._devices[name].capacity > 1 for name in devices) or not self._steps.loads_without_device(test):
            return
        step = self._steps.build_single_test_step(test, devices, log_path)
        if not self._count_spares(step.launch):
            self._drop_unneeded_spares(devices, workers)
            self._pool.load_spare(step, ProcessTreeUsage(devices), may_hold_context=False)

    def _load_replacements(self, command: RunTests, step: Step, workers: Collection[HostProcess]) -> None:
        """Load one more spare for the worker of `command` if it has too few, and one to confirm failures in."""
        if not step.launch.uses_harness or command.requires_exclusive_device:
            return
        test = command.tests[0]
        # A fork of the loaded file is ready at once.
        is_forkable = self._steps.loads_without_device(test) and not command.starts[0].fork_disabled
        spare_count = min(command.spare_count, self._max_replacement_count)
        if not is_forkable and self._count_spares(step.launch) < spare_count:
            self._load_replacement(step, command.devices, workers)
        cold_launch = step.launch._replace(fork_servers=())
        if command.needs_cold_spare and not self._count_spares(cold_launch):
            self._load_replacement(step._replace(launch=cold_launch), command.devices, workers)

    def _load_replacement(self, step: Step, devices: tuple[str, ...], workers: Collection[HostProcess]) -> None:
        """Load `step` on `devices` if there is room, which a spare that none of `workers` resembles must give up."""
        if not self._admits_spare(devices):
            self._drop_unneeded_spares(devices, workers)
        if self._admits_spare(devices):
            self._pool.load_spare(step, ProcessTreeUsage(devices), may_hold_context=True)

    def _count_spares(self, launch: Launch) -> int:
        """Return how many spares are compatible with `launch`, and are forked or cold as its process would be."""
        is_cold = not launch.fork_servers
        return sum(spare.is_cold == is_cold and spare.is_compatible(launch) for spare in self._pool.spares)

    def _admits_spare(self, devices: Sequence[str]) -> bool:
        """Return True if the host and `devices` have room for one more spare."""
        spares = self._pool.spares
        if len(spares) >= self._max_spare_count or not self._budget.admits_host_spares(len(spares) + 1):
            return False
        for name in devices:
            context_count = sum(spare.holds_any([name]) for spare in spares)
            if not self._budget.admits_device_spares(name, context_count + 1):
                return False
        return True

    def _allows_idle_contexts(self, devices: Sequence[str]) -> bool:
        """Return True if a spare may have a context on `devices` while a test runs there."""
        return self._hardware.backend == "cpu" or all(self._devices[name].capacity > 1 for name in devices)

    # Dropping spares

    def clear_devices_for_tests(self, command: RunTests) -> None:
        """Drop the spares that must not exist while a new process runs `command`."""
        if command.requires_sole_context:
            self.drop_all()
        elif command.requires_exclusive_device or command.needs_all_memory:
            self.drop_contexts(command.devices)

    def clear_unshared_devices(self, devices: Sequence[str]) -> None:
        """Drop the idle contexts on `devices`, on which a process is starting, unless they can be shared."""
        if not (self._allows_idle_contexts(devices) or self._settings.start_ahead):
            self.drop_contexts(devices)

    def handle_fatal_result(self, result: Result, devices: Sequence[str]) -> None:
        """Drop the spares whose contexts on `devices` may not have survived the fatal `result` of another process.

        Where there is a context holder, the probe that follows shows whether older contexts still work.
        """
        if self._settings.start_ahead:
            # The option also applies to devices on which nothing is known to isolate processes.
            self.drop_on_devices(devices)
            return
        is_isolated = all(self._devices[name].has_context_holder for name in devices)
        faults_spread = any(self._devices[name].faults_spread for name in devices)
        is_host_crash = result.outcome is Outcome.CRASH and not faults_spread
        if result.cause in DEVICE_WIDE_CAUSES or not (is_isolated or is_host_crash):
            self.drop_contexts(devices)

    def drop_contexts(self, devices: Collection[str]) -> bool:
        """Drop the spares that may have a context on one of `devices`. Return False if there are none."""
        return self.has_contexts_on(devices) and self._pool.drop_spares(lambda spare: spare.holds_any(devices))

    def drop_on_devices(self, devices: Collection[str]) -> None:
        """Drop the spares that are pinned to one of `devices`, whether or not they have a context."""
        self._pool.drop_spares(lambda spare: any(device in devices for device in spare.usage.devices))

    def drop_for_subjects(self, subjects: Collection[str]) -> None:
        """Drop the spares that were started beside the discovery of one of `subjects`."""
        self._pool.drop_spares(lambda spare: spare.usage.discovery_subject in subjects and not spare.has_listed_tests)

    def drop_all(self) -> None:
        self._pool.drop_spares(lambda spare: True)

    def _drop_unneeded_spares(self, devices: tuple[str, ...], workers: Collection[HostProcess]) -> None:
        """Drop the spares on `devices` that can replace none of `workers`."""

        def is_unneeded(spare: HostProcess) -> bool:
            is_on_devices = spare.usage.devices == devices or not set(spare.usage.devices).isdisjoint(devices)
            return is_on_devices and not any(spare.is_compatible(worker.launch) for worker in workers)

        self._pool.drop_spares(is_unneeded)
