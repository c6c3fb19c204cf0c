"""Building the step that a supervisor runs for each kind of command."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from faultcage.adapters.attempts import build_test_step
from faultcage.adapters.interface import RunContext
from faultcage.adapters.python.records import PYTEST_DIRECTORY
from faultcage.adapters.registry import AdapterCache
from faultcage.agent.job import PYTEST_DIRECTORY_VARIABLE
from faultcage.devices.hardware import Hardware
from faultcage.diagnostics.poison import poison_launch
from faultcage.driver.host.sharing import pin_launch
from faultcage.model.launch import Launch, Step
from faultcage.model.records import Test
from faultcage.policy.messages import AuxiliaryTask, HostSpec, RunTests
from faultcage.results.store import LOGS, format_batch_log_path
from faultcage.util.programs import SHELL

DEVICE_VARIABLE = "FAULTCAGE_DEVICE"
#: A reset can take minutes where a probe takes seconds.
_RECOVERY_TIMEOUT_FACTOR = 5
_MAX_CACHED_LAUNCHES = 256


class StepBuilder:
    """Builds the steps of session number `session_number` on the host `spec`, with their logs in `run_directory`."""

    def __init__(
        self,
        context: RunContext,
        adapters: AdapterCache,
        hardware: Hardware,
        spec: HostSpec,
        run_directory: Path,
        session_number: int,
    ) -> None:
        self.context = context
        self.hardware = hardware
        self.spec = spec
        self._adapters = adapters
        self._run_directory = str(run_directory)
        self._session_number = session_number
        self._get_pinned_launch = lru_cache(_MAX_CACHED_LAUNCHES)(self._build_pinned_launch)

    def format_log_path(self, purpose: str, number: int) -> str:
        """Return the path of this session's log number `number` for `purpose`."""
        return f"{self._run_directory}/{LOGS}/{purpose}-{self._session_number}-{number}.log"

    def loads_without_device(self, test: Test) -> bool:
        """Return True if `test` is forked from a fork server that has loaded it without opening a device."""
        return self._adapters[test.kind].get_scheduling_constraints(test).loads_without_device

    def build_command_step(self, command: RunTests) -> Step:
        """Return the step that runs the tests of `command`."""
        start = command.starts[0]
        log_path = f"{self._run_directory}/{start.log_path}"
        test_log_paths: tuple[str, ...] = ()
        if len(command.starts) > 1:
            log_path = f"{self._run_directory}/{format_batch_log_path(start.bundle_id)}"
            test_log_paths = tuple(f"{self._run_directory}/{other.log_path}" for other in command.starts)
        test = command.tests[0]
        in_worker = start.bundle_id is not None
        step = build_test_step(self._adapters[test.kind], command.tests, log_path, command.next_test, in_worker)
        launch = self._get_pinned_launch(step.launch, command.devices, test.options.streams, start.fork_disabled)
        if start.poisoned:
            launch = poison_launch(launch)
        step = step._replace(launch=launch, is_last=command.is_last, test_log_paths=test_log_paths)
        if command.timeout_seconds:
            timeout_seconds = min(step.timeout_seconds, command.timeout_seconds)
            step = step._replace(timeout_seconds=timeout_seconds, min_load_timeout_seconds=timeout_seconds)
        return step

    def build_single_test_step(self, test: Test, devices: tuple[str, ...], log_path: str) -> Step:
        """Return the step that runs `test` in a process of its own on `devices`, with its log at `log_path`."""
        step = build_test_step(self._adapters[test.kind], [test], log_path)
        return self._pin_step(step, devices, test.options.streams)

    def build_task_step(self, task: AuxiliaryTask, devices: tuple[str, ...]) -> Step:
        """Return the step of `task` on `devices`."""
        # A task that needs no device and loads no test, such as a build, keeps the environment that it was given.
        if not (task.requirements.preferred_device_count or task.subject):
            return task.step
        return self._pin_step(task.step, devices)

    def build_probe_step(self, device: str, probe_test: Test | None) -> Step:
        """Return the step that probes `device` in a new process, with `probe_test` if there is one."""
        settings = self.context.settings
        if probe_test:
            step = self.build_single_test_step(probe_test, (device,), self._format_device_log_path("probe", device))
            timeout_seconds = min(step.timeout_seconds, settings.health_timeout)
            return step._replace(timeout_seconds=timeout_seconds, min_load_timeout_seconds=timeout_seconds)
        if settings.health:
            return self._build_device_step((SHELL, "-c", settings.health), device)
        return self._build_device_step(self.hardware.get_probe_command() or (), device)

    def build_holder_step(self, device: str) -> Step:
        """Return the step that starts the context holder of `device` or, if that is running, has it probe `device`."""
        step = self._build_device_step(self.hardware.get_context_holder_command() or (), device)
        return step._replace(launch=step.launch._replace(uses_harness=True), command=b"{}", is_last=False)

    def build_recovery_step(self, device: str) -> Step:
        """Return the step that runs `--recover` for `device`."""
        step = self._build_device_step((SHELL, "-c", self.context.settings.recover or ""), device)
        return step._replace(
            log_path=self._format_device_log_path("recover", device),
            timeout_seconds=step.timeout_seconds * _RECOVERY_TIMEOUT_FACTOR,
        )

    def _build_device_step(self, argv: Sequence[str], device: str) -> Step:
        """Return the step that runs `argv` on `device`, with the log and the timeout of a probe."""
        device_id = ""
        if self.spec.pinned:
            device_id = device
        launch = Launch(tuple(argv), str(self.context.cwd), ((DEVICE_VARIABLE, device_id),))
        step = Step(launch, b"", self._format_device_log_path("probe", device), self.context.settings.health_timeout)
        return self._pin_step(step, (device,))

    def _pin_step(self, step: Step, devices: tuple[str, ...], stream_count: int | None = None) -> Step:
        return step._replace(launch=self._get_pinned_launch(step.launch, devices, stream_count, starts_cold=False))

    def _build_pinned_launch(
        self, launch: Launch, devices: tuple[str, ...], stream_count: int | None, starts_cold: bool
    ) -> Launch:
        """Return `launch` pinned to `devices` with `stream_count` streams. `starts_cold` removes its fork servers."""
        if starts_cold or self.context.settings.isolation == "cold":
            launch = launch._replace(fork_servers=())
        # The run directory of a cluster's node is temporary.
        if launch.uses_harness and not self.context.settings.cluster:
            pytest_directory = f"{self._run_directory}/{PYTEST_DIRECTORY}"
            launch = launch._replace(env=(*launch.env, (PYTEST_DIRECTORY_VARIABLE, pytest_directory)))
        return pin_launch(launch, self.hardware, self.spec, devices, stream_count)

    def _format_device_log_path(self, purpose: str, device: str) -> str:
        """Return the log that all of this session's steps for `purpose` on `device` share."""
        device_names = [device_spec.name for device_spec in self.spec.devices]
        return self.format_log_path(purpose, device_names.index(device))
