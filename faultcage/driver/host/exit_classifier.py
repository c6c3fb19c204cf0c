"""Converting the result of a supervisor's step into an event for the dispatcher."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from faultcage.adapters.attempts import classify_test_exit
from faultcage.adapters.batches import BatchClassifier
from faultcage.adapters.interface import BatchAdapter
from faultcage.adapters.python.records import save_pytest_record
from faultcage.adapters.registry import AdapterCache
from faultcage.devices.hardware import PROBE_EXIT_BUSY, PROBE_EXIT_UNAVAILABLE
from faultcage.diagnostics.classify import classify_exit
from faultcage.diagnostics.operators import record_operators
from faultcage.driver.host.monitor import HostMonitor
from faultcage.driver.host.pid_tracker import ProcessTreeUsage
from faultcage.driver.host.sharing import CONTEXT_MEMORY_MB, is_resource_exhausted
from faultcage.model.launch import ProcessExit
from faultcage.model.outcomes import FAILING_OUTCOMES, FATAL_OUTCOMES, Outcome
from faultcage.model.records import Result, Test
from faultcage.plan.preparation import RunSetup
from faultcage.policy.messages import (
    ProbeDevice,
    ProbeFinished,
    ProbeStatus,
    RunAuxiliaryTask,
    RunTests,
    StepFinished,
    StopWorker,
)
from faultcage.results.groups import assign_group_ids
from faultcage.results.store import LOGS
from faultcage.util.errors import SetupError
from faultcage.util.programs import CANNOT_EXECUTE_STATUSES
from faultcage.util.secrets import mask_secrets
from faultcage.util.text import get_last_line

_PROBE_STATUS_BY_EXIT_CODE = {PROBE_EXIT_BUSY: ProbeStatus.BUSY, PROBE_EXIT_UNAVAILABLE: ProbeStatus.UNAVAILABLE}


class ExitClassifier:
    def __init__(self, setup: RunSetup, adapters: AdapterCache, monitor: HostMonitor) -> None:
        self._setup = setup
        self._signatures = setup.signatures
        self._adapters = adapters
        self._monitor = monitor
        self._has_classified_probe = False

    def classify_tests(self, command: RunTests, process_exit: ProcessExit, usage: ProcessTreeUsage) -> StepFinished:
        """Return the event for the tests of `command`, whose process tree is `usage` and gave `process_exit`."""
        if len(command.tests) > 1:
            process_result, results = self._classify_batch(command, process_exit)
            if process_result.outcome not in FATAL_OUTCOMES:
                # The exit status of a failed test does not invalidate the other results.
                process_exit = process_exit._replace(exit_code=0)
        else:
            process_result = self._classify_test(command.tests[0], process_exit, command.devices)
            _record_memory_usage(process_result, process_exit, usage)
            process_result.log_path = command.starts[0].log_path
            record_operators(process_result, process_exit, self._signatures)
            save_pytest_record(process_exit)
            results = [process_result]
        was_oom_killed = self._monitor.oom_kills.mark_if_killed(process_result, process_exit)
        for test, result in zip(command.tests, results, strict=True):
            if not result:
                continue
            if was_oom_killed and result is not process_result:
                self._monitor.oom_kills.mark_if_killed(result, process_exit)
            # The coordinator of a cluster cannot mask this node's secrets.
            result.message = mask_secrets(result.message)
            if result.outcome is not Outcome.PASS:
                log_path = Path(process_exit.log_path).with_name(Path(result.log_path).name)
                assign_group_ids([(test, result)], str(log_path))

        # Another test's lack of memory does not excuse the death of the process.
        exhaustion_candidates = [process_result]
        if process_result.outcome not in FATAL_OUTCOMES:
            exhaustion_candidates += filter(None, results)
        reply = process_exit.reply or {}
        failed_at_exit = (
            "outcome" in reply and not process_exit.exited_cleanly and process_result.outcome is not Outcome.GPU_FAULT
        )
        # An error from the device is a fault even if no signature matches it, and even if it does not repeat.
        options = command.tests[0].options
        is_unexplained = not (process_result.cause or options.xfail or options.quarantine)
        failed_to_synchronize = bool(reply.get("synchronization_failed")) and is_unexplained
        return StepFinished(
            command.host,
            command.slot,
            results,
            process_result,
            process_exit._replace(output="", reply=None, report="", events="", boundaries=()),
            failed_after_test=failed_at_exit or failed_to_synchronize or bool(reply.get("scope_teardown_failed")),
            was_oom_killed=was_oom_killed,
            requires_own_process=bool(reply.get("requires_own_process")),
            versions=reply.get("versions"),
            resource_exhausted=any(
                is_resource_exhausted(result, usage.memory_was_low) for result in exhaustion_candidates
            ),
        )

    def classify_worker_shutdown(self, command: StopWorker, process_exit: ProcessExit) -> StepFinished:
        """Return the event for the worker that `command` stopped, and that ended with `process_exit`."""
        result = self._classify_process(process_exit, command.devices, has_failed=False)
        has_failed = result.outcome in FAILING_OUTCOMES
        return StepFinished(command.host, command.slot, (), result, process_exit._replace(output=""), has_failed)

    def classify_task(
        self, command: RunAuxiliaryTask, process_exit: ProcessExit, usage: ProcessTreeUsage
    ) -> StepFinished:
        """Return the event for the task of `command`, whose process tree is `usage` and gave `process_exit`."""
        reply = process_exit.reply or {}
        has_failed = not process_exit.exited_cleanly or "message" in reply
        process_result = self._classify_process(process_exit, command.devices, has_failed)
        was_oom_killed = self._monitor.oom_kills.mark_if_killed(process_result, process_exit)
        # A file may skip itself for lack of memory, as a test may.
        reported_result = process_result
        if reply.get("outcome") == Outcome.SKIP:
            reported_result = Result(Outcome.SKIP, message=reply["message"])
        return StepFinished(
            command.host,
            command.slot,
            (),
            process_result,
            process_exit,
            versions=reply.get("versions"),
            was_oom_killed=was_oom_killed,
            resource_exhausted=is_resource_exhausted(reported_result, usage.memory_was_low),
        )

    def classify_probe(self, command: ProbeDevice, process_exit: ProcessExit) -> ProbeFinished:
        """Return the event for the probe `command`. Raise SetupError if the first shows that `--health` cannot run."""
        is_first_probe = not self._has_classified_probe
        self._has_classified_probe = True
        is_built_in = not self._setup.header.settings.health
        last_line = process_exit.error_message or get_last_line(process_exit.output)
        reply = process_exit.reply or {}
        error_message = _describe_probe_failure(process_exit, last_line)
        status = ProbeStatus.HEALTHY
        if command.probe_test:
            outcome = self._classify_test(command.probe_test, process_exit, [command.device]).outcome
            error_message = f"{command.probe_test.name}, which had passed there, now gives {outcome}"
            if outcome is not Outcome.PASS:
                status = ProbeStatus.FAILED
        elif is_built_in and process_exit.exit_code in _PROBE_STATUS_BY_EXIT_CODE:
            status = _PROBE_STATUS_BY_EXIT_CODE[process_exit.exit_code]
            error_message = reply.get("problem") or last_line
        elif command.quick and ("problem" not in reply or reply["problem"]):
            # The context holder passes only by saying that it found no problem.
            status = ProbeStatus.FAILED
            error_message = reply.get("problem") or error_message
        elif is_first_probe and not is_built_in and process_exit.exit_code in CANNOT_EXECUTE_STATUSES:
            raise SetupError(f"--health cannot be run: {last_line}")
        elif not process_exit.exited_cleanly:
            status = ProbeStatus.FAILED
        return ProbeFinished(command.host, command.device, status, error_message, process_exit.duration)

    def _classify_test(self, test: Test, process_exit: ProcessExit, devices: Sequence[str]) -> Result:
        """Return the result of `test`, which ran on `devices` and gave `process_exit`."""
        return classify_test_exit(
            self._adapters[test.kind],
            test,
            process_exit,
            self._signatures,
            self._is_accelerated(devices),
            self._monitor.kernel_log_unreadable,
        )

    def _classify_batch(self, command: RunTests, process_exit: ProcessExit) -> tuple[Result, list[Result | None]]:
        """Return the result of the process that ran the batch `command`, and the result of each test."""
        adapter = self._adapters[command.tests[0].kind]
        assert isinstance(adapter, BatchAdapter)
        batch = adapter.parse_batch_result(command.tests, process_exit)
        log_paths = [start.log_path for start in command.starts]
        process_result, results = BatchClassifier(
            batch,
            process_exit,
            log_paths,
            self._signatures,
            self._is_accelerated(command.devices),
            self._monitor.kernel_log_unreadable,
        ).classify_results()
        process_result.log_path = f"{LOGS}/{Path(process_exit.log_path).name}"
        for index, result in enumerate(results):
            if result and index in batch.own_log_indexes:
                result.log_path = log_paths[index]
            elif result:
                result.log_path = process_result.log_path
        return process_result, results

    def _classify_process(self, process_exit: ProcessExit, devices: Sequence[str], has_failed: bool) -> Result:
        """Return the result of a process on `devices` that is not one test's. `has_failed` is what it reported."""
        reported_result = Result(Outcome.PASS)
        if has_failed:
            reported_result = Result(Outcome.FAIL)
        result = classify_exit(
            process_exit,
            reported_result,
            self._signatures,
            self._is_accelerated(devices),
            self._monitor.kernel_log_unreadable,
        )
        return replace(result, log_path=f"{LOGS}/{Path(process_exit.log_path).name}")

    def _is_accelerated(self, devices: Sequence[str]) -> bool:
        return bool(devices) and self._setup.hardware.is_accelerated


def _record_memory_usage(result: Result, process_exit: ProcessExit, usage: ProcessTreeUsage) -> None:
    """Store in `result` the peak memory of the test that gave `process_exit`, in the process tree `usage`."""
    reply = process_exit.reply or {}
    result.host_memory_mb = reply.get("host_memory_mb")
    if not result.host_memory_mb and len(usage.attempt_ids) == 1:
        result.host_memory_mb = process_exit.peak_memory_mb or None
    result.device_memory_mb = usage.peak_device_memory_mb
    if not result.device_memory_mb and "device_memory_mb" in reply:
        # A harness sees only its allocators, while a sample includes the context.
        result.device_memory_mb = reply["device_memory_mb"] + CONTEXT_MEMORY_MB


def _describe_probe_failure(process_exit: ProcessExit, last_line: str) -> str:
    """Return why a probe failed, if it did, given its `process_exit` and the `last_line` that it printed."""
    if process_exit.timed_out:
        return f"its probe did not finish in {process_exit.timed_out:g} s"
    termination = process_exit.signal or f"status {process_exit.exit_code}"
    message = f"its probe failed with {termination}"
    if last_line:
        message += f": {last_line}"
    return message
