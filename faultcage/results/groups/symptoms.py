"""The symptom of one failure: a description that is equal for failures with one root cause.

A symptom depends on nothing but the failure itself, which keeps a group's id the same from run to run.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from faultcage.model.launch import format_rank_heading
from faultcage.model.outcomes import FATAL_OUTCOMES, Cause, Outcome
from faultcage.model.records import Result, Test
from faultcage.results.groups.crash_frames import find_crash_frame, strip_signature
from faultcage.results.groups.error_lines import find_error_line, parse_diagnostic
from faultcage.results.groups.messages import LIBRARY_STATUS, MASK, UNSUPPORTED, Template, create_template, get_headline
from faultcage.results.groups.stacks import LoggedException, find_root_exception
from faultcage.results.groups.wrappers import split_exception, unwrap_exception
from faultcage.util.text import get_last_line

_EXCEPTION_TYPE = re.compile(r"(?<![\w.])(?:\w+\.)*(\w*(?:Error|Exception|Warning|Exit))(?::\s*|$|\(['\"])")
#: How googletest reports an exception that escaped from a test.
_GOOGLETEST_EXCEPTION = re.compile(r'exception with description "(.+)" thrown', re.S)
#: pytest shows an exception that had the wrong message without its type or its frames.
_PYTEST_MESSAGE_MISMATCH = re.compile(r"(?s)Regex pattern did not match.*?(?:Actual message|Input): ['\"]([^\n]*)['\"]")
#: How test frameworks word a failed assertion.
_ASSERTION_WORDING = re.compile(
    r"(?i)^assert\b|^$|not (?:\w+ ){0,3}(?:equal|close|true|false|less|greater|ordered|none|found in)|[!=]=|\bdiffer"
    r"|mismatch|do(?:es)? not match|expected equality|value of:|\bactual\b|expected\b.*\b(?:got|but)\b|violation"
    r"| for: |not raise|n't throw|throws nothing|not warn|not triggered|max(?:imum)? (?:\w+ )?(?:diff|err)"
)
_ASSERTION_SEPARATOR = re.compile(r'\n|; |Which is: |Actual: |Expected: | for: |(?<!\w)"|"(?!\w)')
_ERROR_WORDING = re.compile(r"(?i)\b(?:invalid|cannot|could not|unable to|failed to|out of|error:) [a-z]")
#: The categories of failed assertions. The first whose pattern matches applies.
_MISMATCH_PATTERNS = {
    "an expected error or warning did not come": r"not raise|n't throw|throws nothing|not warn|not triggered",
    "wrong shape": r"shapes?\W.{0,80}(?:mismatch|not match|differ)|^assert \([\d, ]*\) == \(|^assert torch.Size",
    "NaN in the result": r"nan location|(?:absolute difference:|\bis:?|^assert|obtained:|actual:) (?:[\w.]+\()?-?nan\b",
    "wrong dtype": r"dtypes?\W.{0,40}(?:mismatch|not match|differ)|^(?:assert )?dtype\(",
}
#: Python raises these for a programming error, and their messages identify little without the frame.
_PROGRAMMING_ERRORS = re.compile(
    r"(?:Assertion|Index|Name|Overflow|Recursion|UnboundLocal|ZeroDivision)Error|StopIteration"
)
#: The condition that C's assert or glog's CHECK prints, without the values that follow it.
_NATIVE_ASSERTION = re.compile(r"Assertion [`'\"].{1,400}[`'\"] failed|Check failed: \S+(?: [<>=!]=? \S+)?")
_FATAL_MESSAGE = re.compile(r"(?:(?<=what\(\):)|LLVM ERROR: |panicked at ).*")
_SHARED_LIBRARY = re.compile(r"\blib[\w+-]+\.so\b")
#: A message with fewer words needs its exception type and its frame to identify a cause.
_MIN_WORD_COUNT = 3
#: A message with this many words identifies a cause wherever it is raised.
_SPECIFIC_WORD_COUNT = 6
#: Every backend has these, so a message that names one is not about it.
_UNIVERSAL_DTYPES = frozenset({"float32", "int32", "bool"})
_EMPTY_TEMPLATE = create_template("")


class Symptom(NamedTuple):
    #: The exception's type, or else the outcome or the cause.
    category: str
    #: The message's first line, as it was printed.
    line: str = ""
    template: Template = _EMPTY_TEMPLATE
    #: The frame or the GPU kernel, if it distinguishes causes.
    location: str = ""

    @property
    def is_unsupported(self) -> bool:
        """True if the message says that the backend lacks a feature."""
        return bool(UNSUPPORTED.search(f"{self.category} {self.line}"))

    @property
    def dtypes(self) -> frozenset[str]:
        """The dtypes in the message that may be the cause."""
        return self.template.dtypes - _UNIVERSAL_DTYPES

    @property
    def is_vague(self) -> bool:
        """True if the message is too short to identify a cause."""
        return len(self.template.words) < _MIN_WORD_COUNT and not self.template.masked_names

    @property
    def id_category(self) -> str:
        """The category that the group's id is computed from.

        One error reaches tests under several types, through wrappers and bindings, or with none, as in a command's
        output. So every error with an informative message counts as a RuntimeError.
        """
        if self.is_vague or self.category.startswith(Outcome.CRASH):
            return str(self.category)
        return "RuntimeError"


def extract_symptom(test: Test, outcome: Outcome, result: Result, read_log: Callable[[], str]) -> Symptom:
    """Return the symptom of `result`, which gives `test` its `outcome`. Call `read_log` only if the log is needed."""
    if not test.target and result.details is None and outcome in FATAL_OUTCOMES:
        return Symptom(f"{result.cause or outcome} that no test is blamed for")
    if outcome is Outcome.XPASS:
        return Symptom("passed, though expected to fail")
    if result.outcome is Outcome.GPU_FAULT or result.cause in (Cause.NO_DEVICE, Cause.RESOURCE_LIMIT):
        return _describe_device_failure(outcome, result)
    if result.cause and result.cause is not Cause.HOST_CRASH:
        return Symptom(result.cause)
    if result.outcome is Outcome.TIMEOUT:
        return Symptom(outcome)
    log = result.details
    if log is None:
        log = _select_rank_traceback(read_log(), result.message)
    output_line = _get_quoted_output_line(result, log)
    if result.outcome is Outcome.CRASH:
        return _describe_crash(result, log, output_line)
    return _describe_failure(result, log, output_line)


def _select_rank_traceback(log: str, message: str) -> str:
    """Return the traceback in `log` of the rank that `message` starts with, or all of `log` if there is none."""
    rank_name = message.partition(": ")[0]
    return log.rpartition(format_rank_heading(rank_name))[2]


def _get_quoted_output_line(result: Result, log: str) -> str:
    """Return the error line of `log` if the message of `result` quotes output, as for a program without a harness."""
    may_be_program_case = result.details and not _EXCEPTION_TYPE.match(result.message)
    if not (result.exit_code or may_be_program_case):
        return ""
    error_line = find_error_line(log)
    if result.exit_code and result.message.endswith((error_line, get_last_line(log))):
        return error_line
    # A case of a report has no exit code.
    if result.details and result.message.endswith(f": {error_line}"):
        return error_line
    return ""


def _describe_device_failure(outcome: Outcome, result: Result) -> Symptom:
    """Return the symptom of a `result` whose cause is a device fault, a missing device or a resource limit."""
    kernel_name = strip_signature(result.kernel_name)
    category = str(result.cause or outcome)
    if not kernel_name and result.signature.replace("-", "_") not in ("", result.cause):
        category += f" ({result.signature})"
    if result.outcome is Outcome.GPU_FAULT:
        return Symptom(category, location=kernel_name)
    # These causes have many remedies, so the title shows the message. Only a library's name splits the group.
    line = get_headline(result.message)
    return Symptom(category, line, _EMPTY_TEMPLATE._replace(words=tuple(_SHARED_LIBRARY.findall(line)[:1])))


def _describe_crash(result: Result, log: str, output_line: str) -> Symptom:
    if assertion := _NATIVE_ASSERTION.search(log):
        return Symptom(f"crash: {get_headline(assertion[0])}")
    if fatal_message := _FATAL_MESSAGE.search(log):
        return _describe_message(Outcome.CRASH, fatal_message[0])
    if result.signal:
        return Symptom(f"crash ({result.signal})", location=find_crash_frame(log))
    if result.exit_code is None:
        return _describe_message(Outcome.CRASH, result.message)
    return _describe_message(f"crash (status {result.exit_code})", output_line)


def _describe_failure(result: Result, log: str, output_line: str) -> Symptom:
    """Return the symptom of a `result` that is `fail` or `error`."""
    if exception := find_root_exception(log, result.message, default_to_last=bool(output_line)):
        return _describe_exception(unwrap_exception(exception, log))
    if match := _GOOGLETEST_EXCEPTION.search(result.message):
        return _describe_message("exception", match[1])
    message = output_line or result.message
    if match := _EXCEPTION_TYPE.search(message):
        return _describe_exception(unwrap_exception(LoggedException(message[match.start() :]), log))
    if output_line:
        return _describe_message(result.outcome, parse_diagnostic(output_line) or output_line)
    return _describe_message(result.outcome, message, may_be_assertion=result.outcome is Outcome.FAIL)


def _describe_exception(exception: LoggedException) -> Symptom:
    type_name, message = split_exception(exception.text)
    if type_name == "AssertionError" and (mismatch := _PYTEST_MESSAGE_MISMATCH.match(message)):
        return _describe_message("not the expected error", mismatch[1].partition("\\n")[0])
    is_library_assertion = bool(exception.frame) and exception.source_line.startswith("assert ")
    is_test_assertion = type_name in ("AssertionError", "Failed") and not is_library_assertion
    symptom = _describe_message(type_name, message, may_be_assertion=is_test_assertion)
    if not exception.frame or symptom.category != type_name or (symptom.line and symptom.is_unsupported):
        return symptom
    # What a library's assertion prints, and the key that a lookup missed, are data. The line of code is the cause.
    if is_library_assertion or type_name == "KeyError":
        return Symptom(f"{type_name}: {get_headline(exception.source_line)}", location=exception.frame)
    if symptom.is_vague or _PROGRAMMING_ERRORS.fullmatch(type_name) or "NoneType" in symptom.line:
        return symptom._replace(location=exception.frame)
    # An error from native code has only its caller for a frame, and one fault has many callers.
    if not exception.source_line.startswith("raise ") or symptom.template.has_operator:
        return symptom
    # A function that names itself is one of many operators that raise the same error.
    function_name = exception.frame.partition(":")[2]
    masked_line = re.sub(rf"\b{re.escape(function_name)}\b", MASK, symptom.line)
    if masked_line != symptom.line:
        return symptom._replace(template=create_template(masked_line))
    if len(symptom.template.words) < _SPECIFIC_WORD_COUNT:
        return symptom._replace(location=exception.frame)
    return symptom


def _describe_message(category: str, message: str, may_be_assertion: bool = False) -> Symptom:
    """Return the symptom of `message`. If `may_be_assertion`, a failed comparison replaces `category` with its own."""
    message = re.sub(r"^\S+:\d+: | \(and \d+ more\)$", "", message)
    line = get_headline(message)
    if may_be_assertion and _ASSERTION_WORDING.search(line):
        line = _find_library_error(message)
        if not line:
            return Symptom(_classify_mismatch(message))
    return Symptom(category, line, create_template(line))


def _classify_mismatch(assertion_message: str) -> str:
    prefix = " ".join(assertion_message[:600].split())
    for category, pattern in _MISMATCH_PATTERNS.items():
        if re.search(pattern, prefix, re.I):
            return category
    return "wrong values"


def _find_library_error(assertion_message: str) -> str:
    """Return the library's error that `assertion_message` quotes, as when it checks a call's status; else ""."""
    if status := LIBRARY_STATUS.search(assertion_message):
        return status[0]
    for part in _ASSERTION_SEPARATOR.split(assertion_message):
        if UNSUPPORTED.search(part) or _ERROR_WORDING.search(part):
            return get_headline(part)
    return ""
