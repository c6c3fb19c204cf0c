"""Classifying the exit of a batch: the result of each test from its own log, and the result of the process."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from faultcage.adapters.interface import BatchResult
from faultcage.devices.signatures import Signatures
from faultcage.diagnostics.classify import classify_exit
from faultcage.diagnostics.operators import count_results_before_hidden_fallbacks, has_cpu_fallback, record_operators
from faultcage.model.launch import ProcessExit
from faultcage.model.operators import get_fallback_names
from faultcage.model.outcomes import FATAL_OUTCOMES, Cause, Outcome
from faultcage.model.records import Result
from faultcage.util.secrets import mask_secrets

_SUCCESSES = (Outcome.PASS, Outcome.SKIP)


class BatchClassifier:
    """Classifies `batch`, the results that were reported by the process that ended as `process_exit`.

    `log_paths` has each test's log, which is in the directory of `process_exit.log_path`.
    `accelerated` and `kernel_log_unreadable` are as for `classify_exit`.
    """

    def __init__(
        self,
        batch: BatchResult,
        process_exit: ProcessExit,
        log_paths: Sequence[str],
        signatures: Signatures,
        accelerated: bool,
        kernel_log_unreadable: bool,
    ) -> None:
        self._batch = batch
        self._process_exit = process_exit
        self._log_paths = log_paths
        self._signatures = signatures
        self._accelerated = accelerated
        self._kernel_log_unreadable = kernel_log_unreadable
        self._clean_exit = ProcessExit(
            exit_code=0,
            duration=process_exit.duration,
            output=process_exit.output,
            output_overflowed=process_exit.output_overflowed,
        )
        # One search of the whole output usually shows that no passing test's log needs to be read.
        self._output_result = self._classify_exit(self._clean_exit, Result(Outcome.PASS))

    def classify_results(self) -> tuple[Result, list[Result | None]]:
        """Return the result of the process, and that of each test, which is None if the test must run again."""
        results = [
            reported and self._classify_test(index, reported) for index, reported in enumerate(self._batch.results)
        ]
        for index in self._find_tests_without_usable_device(results):
            result = results[index]
            if result and result.outcome in _SUCCESSES:
                results[index] = None
        process_result = self._classify_process(results)
        for index in self._record_operators(results):
            result = results[index]
            if result and result.outcome is Outcome.PASS:
                results[index] = None
        return process_result, results

    def _record_operators(self, results: list[Result | None]) -> Sequence[int]:
        """Store the operator findings in `results`. Return the indexes of the tests whose CPU fallbacks are unknown."""
        has_fallback = has_cpu_fallback(self._process_exit.output, self._signatures)
        for index, result in enumerate(results):
            if result:
                test_exit = ProcessExit()
                if index in self._batch.own_log_indexes and (has_fallback or result.outcome is not Outcome.PASS):
                    test_exit = ProcessExit(output=self._read_log(index))
                record_operators(result, test_exit, self._signatures)
        if not has_fallback:
            return ()
        started_results = {index: result for index in self._batch.start_order if (result := results[index])}
        if not any(get_fallback_names(result.operators) for result in started_results.values()):
            return range(len(results))  # The fallback is in no test's log.
        if not started_results.keys() <= self._batch.own_log_indexes:
            return range(len(results))
        valid_count = count_results_before_hidden_fallbacks(list(started_results.values()))
        return list(started_results)[valid_count:]

    def _classify_test(self, index: int, reported: Result) -> Result | None:
        """Return the result of the test at `index`, which reported `reported`."""
        has_own_log = index in self._batch.own_log_indexes
        if reported.outcome in _SUCCESSES:
            if self._output_result.outcome is Outcome.PASS:
                return reported
            if not has_own_log:  # The test may have printed the fault.
                return None
        if reported.outcome is Outcome.CRASH:
            other_seconds = sum(result.duration for result in self._batch.results if result)
            test_exit = self._process_exit._replace(duration=max(self._process_exit.duration - other_seconds, 0))
            if has_own_log:
                test_exit = test_exit._replace(output=self._read_log(index), output_overflowed=False)
            return self._classify_exit(test_exit, None)
        test_exit = ProcessExit(duration=reported.duration)
        if has_own_log:
            test_exit = test_exit._replace(output=self._read_log(index))
        return self._classify_exit(test_exit, reported)

    def _find_tests_without_usable_device(self, results: list[Result | None]) -> Sequence[int]:
        """Return the indexes of the tests that may have run after a device fault, or after a fallback to the CPU.

        A process usually reports either only once, though it holds for all its later tests.
        """
        for position, index in enumerate(self._batch.start_order):
            result = results[index]
            if result and (result.outcome is Outcome.GPU_FAULT or result.cause is Cause.NO_DEVICE):
                return self._batch.start_order[position + 1 :]
        if self._output_result.outcome is not Outcome.PASS:  # The error is in no test's log.
            return range(len(results))
        return ()

    def _classify_process(self, results: list[Result | None]) -> Result:
        """Return the result of the process as a whole, whose tests have `results`."""
        test_results = [result for result in results if result]
        for result in (*test_results, self._output_result):
            if result.outcome is Outcome.GPU_FAULT:
                return replace(result)
        for result in test_results:
            if result.outcome in FATAL_OUTCOMES:
                return replace(result)
        if not self._batch.exited_cleanly:
            result = self._classify_exit(self._process_exit, None)
            if self._batch.failed_exit_check:
                # With its exit code, the fault would be dismissed once a test fails alone with the same code.
                result.exit_code = None
            return result

        failed_indexes = {
            index for index, result in enumerate(results) if not result or result.outcome not in _SUCCESSES
        }
        if not failed_indexes:
            return self._output_result
        has_complete_logs = failed_indexes <= self._batch.own_log_indexes and not self._process_exit.output_truncated
        searched_exit = self._clean_exit
        if has_complete_logs and not self._batch.error_message:
            # Each failure's output has been searched. What a passing test printed does not explain it.
            searched_exit = searched_exit._replace(output="")
        result = self._classify_exit(searched_exit, Result(Outcome.FAIL))
        if self._batch.error_message and result.outcome not in FATAL_OUTCOMES:
            message = mask_secrets(self._batch.error_message)
            return replace(result, outcome=Outcome.ERROR, message=message, unreached=True)
        return result

    def _classify_exit(self, process_exit: ProcessExit, reported: Result | None) -> Result:
        return classify_exit(process_exit, reported, self._signatures, self._accelerated, self._kernel_log_unreadable)

    def _read_log(self, index: int) -> str:
        path = Path(self._process_exit.log_path).with_name(Path(self._log_paths[index]).name)
        try:
            return path.read_text(encoding="utf-8", errors="replace")
        except OSError:  # A test may have deleted it.
            return self._process_exit.output
