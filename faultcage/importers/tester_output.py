"""Deriving each test's result from the concatenated output of `th` processes.

The text has no exit statuses, and a test can print anything. A verdict therefore counts only if the summary of its
process agrees with it, and a pass only if nothing after that summary shows that the process crashed.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from faultcage.adapters.torch7.th_lines import strip_pattern_anchors
from faultcage.devices.signatures import Signatures
from faultcage.importers.tester_processes import LoggedProcess, LoggedTest, split_processes
from faultcage.model.outcomes import GPU_FAULT_CAUSES, Cause, Outcome
from faultcage.model.records import Result

#: The line of dashes that torch.Tester prints around each failure message. The group is the line's prefix.
_SEPARATOR_LINE = re.compile(r"^(.{0,80}?)-{60,}[ \t]*$\n?", re.M)
_SIGNAL_BY_SHELL_MESSAGE = {
    "segmentation fault": "SIGSEGV",
    "aborted": "SIGABRT",
    "abort": "SIGABRT",
    "bus error": "SIGBUS",
    "illegal instruction": "SIGILL",
    "floating point exception": "SIGFPE",
    "trace/breakpoint trap": "SIGTRAP",
    "killed": "SIGKILL",
    "terminated": "SIGTERM",
    "hangup": "SIGHUP",
    "^c": "SIGINT",
}
#: The line in which a shell reports that a signal terminated a command.
_SIGNAL_REPORT = re.compile(
    rf"^(?:.{{0,200}}?[ :\]])?({'|'.join(map(re.escape, _SIGNAL_BY_SHELL_MESSAGE))})"
    r"(?: *\(core dumped\).*| .*?\bth .*| *)$",
    re.M | re.I | re.A,
)
_TH_COMMAND = re.compile(r"""\bth .{0,200}?\b\w+\.test\w*\(?\s*\\?['"](?P<pattern>[^'"\n]{1,200}?)\\?['"]""")
#: The first output of a later process, which has not run a test yet and may never run one.
_NEXT_PROCESS_START = re.compile(r"could not load \S+, skipping|seed:\s*\d|^(?:\S+ )?\++ th ", re.M)
_MISSING_LIBRARY_ERROR = re.compile(
    r"""\[string "\w+\.test\w*\(['"](?P<pattern>[^'"\n]{1,200})['"][^\n]*attempt to index[^\n]*"""
)
_OUTCOME_BY_STATUS = {"PASS": Outcome.PASS, "FAIL": Outcome.FAIL, "ERROR": Outcome.ERROR, "SKIP": Outcome.SKIP}
_MAX_TRAILING_OUTPUT_LENGTH = 20_000
_MAX_MESSAGE_LINES = 5


@dataclass
class LoggedAttempt:
    """One execution of a test. Torch7 treats a name as a pattern, so a script runs many tests more than once."""

    test_name: str
    result: Result
    output: str
    seed: int | None = None


def parse_attempts(text: str, signatures: Signatures) -> Iterator[LoggedAttempt]:
    """Yield the attempts in `text`, which is a result of `normalize_log`. `signatures` give their causes."""
    processes = split_processes(text)
    end_offsets = [*(process.start_offset for process in processes[1:]), len(text)]
    for process, end_offset in zip(processes, end_offsets, strict=True):
        yield from _ProcessAnalyzer(text, process, end_offset, signatures).parse_attempts()


class _ProcessAnalyzer:
    """Analyzes one process, and the output that follows it up to the next process that runs a test."""

    def __init__(self, text: str, process: LoggedProcess, end_offset: int, signatures: Signatures) -> None:
        self._text = text
        self._process = process
        self._signatures = signatures
        #: The failure messages that follow the summary, by test name.
        self._failure_details: defaultdict[str, str] = defaultdict(str)
        if process.summary:
            remainder = self._extract_failure_details(text[process.summary.end() : end_offset])
        elif process.tests:
            remainder = text[process.tests[-1].start_offset : end_offset]
        else:
            remainder = text[process.start_offset : end_offset]
        boundary = self._find_process_end(remainder)
        #: The output of this process from the tester's last message on.
        self._trailing_output = remainder[:boundary]
        #: The output of later processes that did not reach a test.
        self._later_output = remainder[boundary:]

    def parse_attempts(self) -> Iterator[LoggedAttempt]:
        """Yield an attempt for each test of the process, and for each later process that failed at startup."""
        process = self._process
        for test_index, test in enumerate(process.tests):
            output = self._get_test_output(test_index)
            yield LoggedAttempt(test.name, self._determine_result(test, output), output, process.seed)
        if pattern := process.unmatched_pattern:
            result = Result(Outcome.ERROR, message=f"Couldn't find test '{pattern}'", unreached=True)
            yield LoggedAttempt(strip_pattern_anchors(pattern), result, self._later_output, process.seed)
        yield from self._parse_startup_failures()

    def _extract_failure_details(self, remainder: str) -> str:
        """Store the failure messages at the start of `remainder`, and return the text after them.

        Each message is between two separator lines and begins with the name of a test.
        """
        test_names = {test.name for test in self._process.tests}
        test_name = ""
        consumed_length = 0
        for opening, closing in pairwise(_SEPARATOR_LINE.finditer(remainder)):
            # A prefix of the separator, such as a timestamp, is also a prefix of every other line.
            prefix_length = len(opening[1])
            lines = [line[prefix_length:] for line in remainder[opening.end() : closing.start()].splitlines()]
            if lines and lines[0].strip() in test_names:
                test_name = lines.pop(0).strip()
            elif not test_name or _SIGNAL_REPORT.search(remainder, opening.end(), closing.start()):
                break
            self._failure_details[test_name] += "\n".join([*lines, ""])
            consumed_length = closing.end()
        return remainder[consumed_length:]

    def _find_process_end(self, remainder: str) -> int:
        """Return the offset in `remainder` at which the output of later processes starts."""
        if not self._process.tests:
            return 0
        boundary = len(remainder)
        if next_start := _NEXT_PROCESS_START.search(remainder):
            boundary = next_start.start()
        for report in _SIGNAL_REPORT.finditer(remainder, 0, boundary):
            if command := _TH_COMMAND.search(report[0]):
                pattern = strip_pattern_anchors(command["pattern"])
                names_other_test = re.fullmatch(r"\w+", pattern) and pattern not in self._process.tests[0].name
                if names_other_test:
                    return report.start()
        return boundary

    def _get_test_output(self, test_index: int) -> str:
        """Return the log of test `test_index`. The first test also gets the output that precedes it."""
        process = self._process
        test = process.tests[test_index]
        start_offset = test.start_offset
        if test_index == 0:
            start_offset = process.start_offset
        if test is not process.tests[-1]:
            end_offset = process.tests[test_index + 1].start_offset
        elif process.summary:
            end_offset = process.summary.end()
        else:
            return self._text[start_offset : test.start_offset] + self._trailing_output
        trailing_output = self._trailing_output[:_MAX_TRAILING_OUTPUT_LENGTH]
        return f"{self._text[start_offset:end_offset]}\n{self._failure_details[test.name]}{trailing_output}"

    def _determine_result(self, test: LoggedTest, output: str) -> Result:
        """Return the result of `test`, whose log is `output`."""
        summary = self._process.summary
        result = Result(_OUTCOME_BY_STATUS.get(test.status, Outcome.CRASH))
        if result.outcome is not Outcome.PASS:
            result.message = self._format_failure_message(test.name)
        if summary and self._process.test_count == 1:
            result.assertion_count = int(summary["asserts"])
        if summary and result.outcome is Outcome.SKIP:
            return result
        if self._process_crash:
            result = self._attribute_crash(test, result, self._process_crash)
        elif result.outcome is Outcome.CRASH:
            result.message = "the log has no verdict for it"
        elif result.outcome is Outcome.PASS:
            return self._verify_pass(result)
        if result.outcome not in (Outcome.NOT_RUN, Outcome.SKIP):
            self._add_diagnosis(result, output)
        return result

    def _attribute_crash(self, test: LoggedTest, printed_result: Result, crash: Result) -> Result:
        """Return the result of `test`, which printed `printed_result` in a process that ended with `crash`."""
        process = self._process
        last_test = process.tests[-1]
        if test.status == "WAIT":
            message = f"{crash.message} without a verdict"
        elif test is last_test and (process.test_count == 1 or not process.summary):
            message = f"{crash.message} after printing [{test.status}]"
        elif printed_result.outcome is Outcome.PASS:
            # Any test may have caused a crash after the summary. A crash before it belongs to the last test.
            message = "it printed [PASS], and its process, shared with other tests, then died"
            if process.summary:
                return Result(Outcome.CRASH, message=message, signal=crash.signal)
            return Result(Outcome.NOT_RUN, message=f"{message} in {last_test.name}")
        else:
            return printed_result
        return Result(
            Outcome.CRASH, message=message, signal=crash.signal, assertion_count=printed_result.assertion_count
        )

    def _format_failure_message(self, test_name: str) -> str:
        """Return the start of the failure details of `test_name` as one line, without the traceback."""
        details = self._failure_details[test_name].partition("stack traceback:")[0]
        lines = details.replace("Function call failed", "").splitlines()[:_MAX_MESSAGE_LINES]
        return "; ".join(filter(None, map(str.strip, lines)))

    @cached_property
    def _process_crash(self) -> Result | None:
        """How the process crashed, or None if the log shows no crash."""
        if report := _SIGNAL_REPORT.search(self._trailing_output):
            signal = _get_reported_signal(report)
            return Result(Outcome.CRASH, message=f"killed by {signal}", signal=signal)
        if not self._process.summary:
            return Result(Outcome.CRASH, message="its process ended")
        if self._trailing_output.strip() and self._signatures.diagnose_failure(self._trailing_output, None):
            return Result(Outcome.CRASH, message="its process ended badly")
        return None

    @cached_property
    def _status_counts(self) -> Counter[str]:
        return Counter(test.status for test in self._process.tests)

    def _verify_pass(self, pass_result: Result) -> Result:
        """Return `pass_result` if the summary of the process confirms it, and otherwise the result that it implies."""
        process = self._process
        summary = process.summary
        assert summary
        status_counts = self._status_counts
        assert_count = int(summary["asserts"])
        failure_count = int(summary["failures"])
        error_count = int(summary["errors"])
        # A test that fails an assertion and then raises an error is in both counts.
        failures_match = status_counts["FAIL"] <= failure_count <= status_counts["FAIL"] + error_count
        errors_match = error_count == status_counts["ERROR"]
        tests_match = int(summary["tests"]) == process.test_count and process.test_count >= len(process.tests)
        if not (failures_match and errors_match and tests_match):
            return Result(Outcome.ERROR, message=f"it printed [PASS], which does not agree with: {summary[0]}")
        if assert_count == 0:
            return Result(Outcome.NO_ASSERTS, assertion_count=0)
        if assert_count < status_counts["PASS"] + status_counts["FAIL"]:
            return Result(Outcome.NO_ASSERTS, message="it may be the test in its process that made no assertion")
        return pass_result

    def _add_diagnosis(self, result: Result, output: str) -> None:
        """Update the cause, outcome and message of `result` if a signature matches `output`."""
        # A test's first output is on the same line as [WAIT].
        finding = self._signatures.diagnose_failure(output.replace("[WAIT]", "[WAIT]\n"), result.signal or None)
        if not finding:
            return
        result.cause = finding.cause
        if finding.cause in GPU_FAULT_CAUSES:
            result.outcome = Outcome.GPU_FAULT
        if finding.cause is Cause.HOST_CRASH or finding.line in result.message:
            return
        if result.message:
            result.message = f"{finding.line} ({result.message})"
        else:
            result.message = finding.line

    def _parse_startup_failures(self) -> Iterator[LoggedAttempt]:
        """Yield an attempt for each later process that reached no test, if the shell or Lua quotes its command."""
        text = self._later_output
        reports = sorted([*_MISSING_LIBRARY_ERROR.finditer(text), *_SIGNAL_REPORT.finditer(text)], key=re.Match.start)
        start_offset = 0
        for report in reports:
            output = text[start_offset : report.end()]
            start_offset = report.end()
            if report.re is _MISSING_LIBRARY_ERROR:
                pattern = report["pattern"]
                result = Result(Outcome.ERROR, message="its library could not be loaded")
            elif command := _TH_COMMAND.search(report[0]):
                pattern = command["pattern"]
                signal = _get_reported_signal(report)
                result = Result(Outcome.CRASH, message=f"killed by {signal} at start", signal=signal)
            else:
                continue
            result.unreached = True
            self._add_diagnosis(result, output)
            yield LoggedAttempt(strip_pattern_anchors(pattern), result, output)


def _get_reported_signal(report: re.Match[str]) -> str:
    """Return the name of the signal in `report`, a match of `_SIGNAL_REPORT`."""
    return _SIGNAL_BY_SHELL_MESSAGE[report[1].lower()]
