"""Running one test after another in a process, and keeping the evidence of each test apart from the others'."""

from __future__ import annotations

import contextlib
import os
from typing import Any, Iterator, NamedTuple, Protocol

from .child_crashes import collect_crash_report
from .crash_dumps import CrashDumpRedirector
from .frameworks import DeviceStatus, synchronize_devices
from .identity import CaseIndex, CaseNotFoundError
from .memory_meter import MemoryMeter
from .protocol import Command, TestLocation
from .seeds import GeneratorStates, RandomSeeder
from .verdicts import Verdict, combine_verdicts, discard_class_audits
from .versions import get_loaded_versions
from .warning_observer import get_warning_texts, observe_warnings, reset_warnings


class OtherFile(NamedTuple):
    """Stands for a next test that is in another file, which may not have been imported yet."""

    path: str


class TestRunner(Protocol):
    """Runs the tests of one loaded file. A `next_test` is a `Case.runnable`, an `OtherFile`, or None for no test."""

    def run_test(self, runnable: Any, next_test: Any) -> Verdict:
        """Run `runnable`, and tear down the fixtures that `next_test` does not share with it."""

    def tear_down(self, next_test: Any) -> list[Verdict]:
        """Tear down the fixtures that are still set up and that `next_test` does not need. Return the failures."""


class _ProcessState(NamedTuple):
    """What each test of the first file would start from in a process of its own."""

    generator_states: GeneratorStates
    working_directory: str
    environment: dict[str, str]


class Worker:
    def __init__(self, seeder: RandomSeeder) -> None:
        self.test_count = 0
        #: The failures of tear-downs that ran between two commands, and that no reply has reported yet.
        self.unreported_failures: list[Verdict] = []
        #: Further fields for the running test's reply.
        self.reply_fields: dict[str, Any] = {}
        self._seeder = seeder
        self._crash_dumps = CrashDumpRedirector()
        self._memory_meter = MemoryMeter()
        self._initial_state: _ProcessState | None = None
        self._first_file = ""
        self._device_status_at_load = DeviceStatus()
        self._has_fixtures_set_up = False
        self._has_synchronization_failed = False
        observe_warnings()

    def run_test(self, command: Command, cases: CaseIndex, runner: TestRunner) -> Verdict:
        """Run the test of `command`, which is one of `cases`, with `runner`."""
        assert command.test
        self._crash_dumps.redirect_dumps()
        self._memory_meter.start_test()
        if not self._initial_state:
            self._record_initial_state(command)
        elif command.test.file != self._first_file:
            # The effect of this file's import alone on the frameworks is unknown.
            self._device_status_at_load = DeviceStatus()
        try:
            runnable = cases.find_runnable(command.test.test_id, command.test.identity)
        except CaseNotFoundError as error:
            return Verdict("error", str(error), unreached=True)
        if self.test_count and self._initial_state:
            self.unreported_failures += runner.tear_down(runnable)  # The previous command may have named another test.
            self._seeder.restore_states(self._initial_state.generator_states)
        reset_warnings()
        next_test = _find_next_test(command.test, command.next_test, cases)
        self._has_fixtures_set_up = next_test is not None
        return runner.run_test(runnable, next_test)

    def finish_test(self, command: Command, verdict: Verdict) -> dict[str, Any]:
        """Synchronize the device, and return the reply to `command`, whose test gave `verdict`."""
        device_status = synchronize_devices()
        reply = combine_verdicts([verdict, *device_status.failures, *self.unreported_failures]).to_reply()
        self.unreported_failures = []
        reply.update(self.reply_fields)
        self.reply_fields = {}
        reply["synchronised"] = device_status.used_accelerator
        if device_status.fell_back_to_cpu:
            reply["cause"] = "no_device"
        may_hide_fallback = command.expects_accelerator and device_status.may_hide_fallback(self._device_status_at_load)
        if device_status.failures:
            self._has_synchronization_failed = True
            reply["synchronization_failed"] = True
        # A failed synchronization may fail again after each later test.
        if may_hide_fallback or device_status.failures:
            reply["requires_own_process"] = True
        if warning_texts := get_warning_texts():
            reply["warnings"] = warning_texts
        reply.update(self._memory_meter.build_report(device_status.used_accelerator))
        if not self.test_count:
            reply["versions"] = get_loaded_versions()
        self.test_count += 1
        return {**reply, **collect_crash_report()}

    def leave_file(self, runner: TestRunner, next_command: Command | None) -> None:
        """Tear down what `runner` has set up and `next_command`, which is for another file or is None, cannot use."""
        if not self._has_fixtures_set_up:
            return
        failures = []
        if next_command and next_command.test:
            failures += runner.tear_down(OtherFile(next_command.test.file))
        else:
            self._has_fixtures_set_up = False
            failures += runner.tear_down(None)
            if not self._has_synchronization_failed:  # A sticky error would be reported twice.
                failures += synchronize_devices().failures
        self.unreported_failures += discard_class_audits(failures)

    @contextlib.contextmanager
    def suspend_test_changes(self) -> Iterator[None]:
        """Undo the tests' changes to the working directory and the environment, for the import of another file.

        A suite's own runner imports every file before it runs a test.
        """
        if not self._initial_state:
            yield
            return
        initial_environment = self._initial_state.environment
        changes = {
            name: os.environ.get(name)
            for name in {*initial_environment, *os.environ}
            if os.environ.get(name) != initial_environment.get(name)
        }
        directory_descriptor = os.open(".", os.O_PATH)  # A test may have removed the directory.
        _update_environment({name: initial_environment.get(name) for name in changes})
        with contextlib.suppress(OSError):
            os.chdir(self._initial_state.working_directory)
        try:
            yield
        finally:
            initial_environment.update(os.environ)
            _update_environment(changes)
            os.fchdir(directory_descriptor)
            os.close(directory_descriptor)

    def _record_initial_state(self, command: Command) -> None:
        assert command.test
        self._first_file = command.test.file
        self._initial_state = _ProcessState(self._seeder.save_states(), os.getcwd(), dict(os.environ))
        if command.expects_accelerator and command.next_test:
            self._device_status_at_load = synchronize_devices()
            self.unreported_failures += self._device_status_at_load.failures


def _find_next_test(test: TestLocation, next_test: TestLocation | None, cases: CaseIndex) -> Any:
    """Return what stands for `next_test` in a call of the `TestRunner` of `test`, whose file has `cases`."""
    if not next_test:
        return None
    if next_test.file != test.file:
        return OtherFile(next_test.file)
    try:
        return cases.find_runnable(next_test.test_id, next_test.identity)
    except CaseNotFoundError:
        return None


def _update_environment(values: dict[str, str | None]) -> None:
    """Set each variable of `values`, or remove it if its value is None."""
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
