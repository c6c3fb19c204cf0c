"""Splitting the concatenated output of `th` processes into processes, and each process into its tests."""

import re
from dataclasses import dataclass, field

from faultcage.util.text import strip_ansi_escapes

#: Colour codes as `cat -v`, an editor or a web page displays them.
_VISIBLE_COLOUR_CODE = re.compile(r"(?:\^\[|\\e|\\033|\\x1b|\\u001b|[\ufffd\u241b\u2190])?\[[0-9][0-9;]{0,12}m")
#: What torch.Tester prints: a test's status, the summary, the start of a run, or that no test matches a pattern.
_TESTER_MESSAGE = re.compile(
    r"""(?<!\d)(?P<test_number>\d{1,9})/(?P<test_count>\d{1,6})[ ](?P<name>(?:(?!\d/\d+[ ])[^\n]){1,200}?)
        [ ]\.*+[ ]?\[(?P<status>WAIT|PASS|FAIL|ERROR|SKIP)\]
    | Completed[ ](?P<asserts>\d{1,18})[ ]asserts?[ ]in[ ](?P<tests>\d{1,6})[ ]tests?[ ]with[ ]
        (?P<failures>\d{1,6})[ ]failures?[ ]and[ ](?P<errors>\d{1,6})[ ]errors?
    | Running[ ]\d+[ ]tests?(?=[ \t]*\n[^\n]{0,80}1/\d)
    | Couldn't[ ]find[ ]test[ ]'(?P<unmatched_pattern>[^\n]{1,200})'""",
    re.X,
)
_SEED_LINE = re.compile(r"seed:\s*(\d{1,18})[ \t]*\n[^\n]*\Z")
_SEED_SEARCH_LENGTH = 400


@dataclass
class LoggedTest:
    """One test's part of the output of its process."""

    name: str
    start_offset: int
    #: The last status that was printed. WAIT means that the test has no verdict.
    status: str
    printed_wait: bool


@dataclass
class LoggedProcess:
    start_offset: int
    seed: int | None = None
    #: The number of tests that the process announced.
    test_count: int = 0
    tests: list[LoggedTest] = field(default_factory=list)
    #: The `Completed` line, with the groups `asserts`, `tests`, `failures` and `errors`.
    summary: re.Match[str] | None = None
    #: The pattern that matched no test, if there is one.
    unmatched_pattern: str = ""


def normalize_log(log_text: str) -> str:
    """Return `log_text` without colour codes and NUL characters, and with a line feed for each line break."""
    text = _VISIBLE_COLOUR_CODE.sub("", strip_ansi_escapes(log_text))
    text = text.replace("\0", "").replace("\xa0", " ").replace("^M", "\r")
    return re.sub(r"\r++\n?", "\n", text)


def split_processes(text: str) -> list[LoggedProcess]:
    """Return the processes whose output is in `text`, which is a result of `normalize_log`."""
    processes = [LoggedProcess(start_offset=0)]
    previous_message_end = 0
    for message in _TESTER_MESSAGE.finditer(text):
        if message["asserts"]:
            _record_summary(processes[-1], message)
        elif message["status"]:
            _record_status(processes, message)
        else:
            processes.append(_create_process(text, message, previous_message_end))
        previous_message_end = message.end()
    return processes


def _record_summary(process: LoggedProcess, summary: re.Match[str]) -> None:
    """Set the `summary` of `process`. A later summary replaces an earlier one only if it reports a failure."""
    # A second summary means that a test printed the first, or that the lines of a process are missing.
    reports_failure = (summary["failures"], summary["errors"]) != ("0", "0")
    if process.summary is None or reports_failure:
        process.summary = summary


def _create_process(text: str, message: re.Match[str], previous_message_end: int) -> LoggedProcess:
    """Create the process that begins with `message` in `text`, or with a seed line after `previous_message_end`."""
    process = LoggedProcess(message.start(), unmatched_pattern=message["unmatched_pattern"] or "")
    search_start = max(previous_message_end, message.start() - _SEED_SEARCH_LENGTH)
    if seed_line := _SEED_LINE.search(text, search_start, message.start()):
        process.start_offset = seed_line.start()
        process.seed = int(seed_line[1])
    return process


def _record_status(processes: list[LoggedProcess], message: re.Match[str]) -> None:
    """Apply the status `message` to the last of `processes`, or to a new one if it does not continue that one."""
    process = processes[-1]
    status = message["status"]
    test_count = int(message["test_count"])
    continues_process = False
    if process.tests and not process.summary:
        current_test = process.tests[-1]
        if status != "WAIT" and message["name"] == current_test.name:
            current_test.status = status
            return
        if status != "WAIT" and current_test.printed_wait:
            # The tester prints WAIT before each verdict here, so the current test printed this line itself.
            return
        continues_process = int(message["test_number"]) == len(process.tests) + 1 and test_count == process.test_count
    if not continues_process and (process.tests or process.summary or process.unmatched_pattern):
        process = LoggedProcess(message.start())
        processes.append(process)
    process.test_count = test_count
    process.tests.append(LoggedTest(message["name"], message.start(), status, printed_wait=status == "WAIT"))
