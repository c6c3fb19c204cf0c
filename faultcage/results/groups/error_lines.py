"""Finding the line of output that states an error, as opposed to a summary or a wrapper's message."""

import re

from faultcage.results.groups.messages import LIBRARY_STATUS, UNSUPPORTED
from faultcage.util.text import get_last_line, make_printable, strip_ansi_escapes

#: A line is searched up to this length, and output up to this length from its end.
_MAX_LINE_LENGTH = 1000
_MAX_OUTPUT_LENGTH = 64 * 2**10
_MAX_REASON_LENGTH = 300
#: What launchers and loggers put before each line: a rank, a pid, a timestamp, or a severity with a source location.
_LINE_PREFIX = re.compile(
    r"^(?:\[(?:rank|default)?\d+\]: ?|\([^()\n]{1,60}pid=\d+[^()\n]{0,40}\) |\d{4}-\d\d-\d\dT[\d:.]+Z "
    r"|(?:ERROR |[EF](?=\d{4} ))[\d:. -]{8,50}\[?[\w./-]{1,120}:\d+\] )+",
    re.MULTILINE,
)
#: The diagnostic of a compiler, an assembler or a linker. The group is its text without the location and severity.
_DIAGNOSTIC = re.compile(
    r"(?:^|[:;] +|^\S+ )(?:(?:fatal |LLVM )?error|fatal)(?: #?[A-Z]?\d+)? *: +(?P<text>\W?[a-z].*)"
    r"|: (?P<linker_text>(?:undefined reference to|cannot find -l).*)",
    re.IGNORECASE,
)
#: A diagnostic that starts with its source location.
_SOURCE_DIAGNOSTIC = re.compile(r"(?:\w+ )?\S+?(?:[:(]|, line )\d+[\d:)]*[:;] +(?:fatal )?error\b")
_EXCEPTION_LINE = re.compile(r"(?:^|\s)((?:\w+\.)*[A-Z]\w*(?:Error|Exception): +\S.*)")
#: A severity or an Abseil status. One that is followed by a fraction, as in "max error: 0.001", is a measurement.
_ERROR_LABEL = re.compile(
    r"\b(?:error|fatal|failure|exception):(?! *\d+[.e])|\bassertion\b.*\bfailed|check failed"
    r"|(?-i:\b(?:RESOURCE_EXHAUSTED|INTERNAL|INVALID_ARGUMENT|FAILED_PRECONDITION|NOT_FOUND)): ",
    re.IGNORECASE,
)
#: The summaries of build tools, and commands that are quoted with their arguments.
_COMMAND_TEXT = re.compile(r"^\w*make(?:\[\d+\])?: \*\*\*.*(?=Error \d+)|(?<=[Cc]ommand )['\"`\[].*['\"`\]]")
_TERM = re.compile(r"[A-Za-z_][\w./:+-]*\w|[A-Za-z]")
_FAILURE_TERM = re.compile(r"fail(?:s|ed|ures?)?|errors?|exception|non-zero|exited|raised|died|aborted|terminated")
#: The terms that say that something failed, or in which phase, but not why.
_GENERIC_TERM = re.compile(
    rf"{_FAILURE_TERM.pattern}|an?|the|in|at|to|of|on|for|with|while|during|when|and|has|have|was|been|s|its?"
    r"|code|status|exit|returned|result|command|subcommand|(?:sub)?process(?:es)?|proc|worker|rank|child|unexpectedly"
    r"|compil\w+|build(?:ing)?|link(?:er|ing)?|run(?:ning)?|execut\w+|initiali[sz]\w+|lowering|pass(?:es|ed)?|pipeline"
    r"|internal|unknown|occurred|detected|encountered|generated|stopped|following|tests?|skipped|warnings?|total"
    r"|please|see|check|above|below|previous|details|root|cause|logs?|output|stderr|more|information|use|invocation|v"
)
#: A generic message may name the tool that failed, as in "Engine core initialization failed".
_MAX_TOOL_NAME_TERM_COUNT = 2
_REASON_TERM = re.compile(r"invalid|illegal|missing|mismatch|timed?-?out|overflow|denied|refused|undefined|not|no")


def strip_line_prefixes(output: str) -> str:
    """Return `output` without the rank, pid or timestamp that a launcher adds to each line."""
    return _LINE_PREFIX.sub("", output)


def is_generic_message(line: str) -> bool:
    """Return True if `line` reports a failure without its reason, as "PassManager::run failed" does."""
    if UNSUPPORTED.search(line) or LIBRARY_STATUS.search(line):
        return False
    terms = _TERM.findall(_COMMAND_TEXT.sub("", line[:_MAX_LINE_LENGTH]).lower())
    specific_terms = [term for term in terms if not _GENERIC_TERM.fullmatch(term)]
    if not specific_terms:
        return True
    if len(specific_terms) > _MAX_TOOL_NAME_TERM_COUNT or any(map(_REASON_TERM.fullmatch, specific_terms)):
        return False
    # In "launch failed: queue full", the specific terms are the reason and not a tool's name.
    last_clause = line.rpartition(": ")[2].lower()
    return any(map(_FAILURE_TERM.fullmatch, _TERM.findall(last_clause or line.lower()))) or line.endswith(":")


def find_diagnostic(output: str) -> str:
    """Return the text of the first specific compiler diagnostic in `output`; empty if there is none."""
    for line in _split_lines(output):
        if text := parse_diagnostic(line):
            return text
    return ""


def parse_diagnostic(line: str) -> str:
    """Return the text of the compiler diagnostic `line`; empty if it is none, or gives no reason."""
    match = _DIAGNOSTIC.search(line)
    if not match:
        return ""
    text = match["text"] or match["linker_text"]
    if is_generic_message(text):
        return ""
    return text.strip()


def find_exception_line(output: str) -> str:
    """Return the last `SomeError: message` in `output` that gives a reason; empty if there is none."""
    for line in reversed(_split_lines(output)):
        match = _EXCEPTION_LINE.search(line)
        if match and not is_generic_message(match[1].partition(": ")[2]):
            return match[1]
    return ""


def find_error_line(output: str) -> str:
    """Return the line of a failed command's `output` that best states its error, made printable.

    That is the last line, unless it states no error and an earlier line does.
    """
    lines = strip_line_prefixes(strip_ansi_escapes(output[-_MAX_OUTPUT_LENGTH:]))
    error_line = lines.rstrip().rpartition("\n")[2].strip()[:_MAX_LINE_LENGTH]
    if not _states_error(error_line):
        error_line = find_exception_line(lines) or next(filter(_states_error, _split_lines(lines)), "")
    elif _SOURCE_DIAGNOSTIC.match(error_line):
        # A compiler's later errors are often consequences of its first.
        error_line = next(filter(_SOURCE_DIAGNOSTIC.match, _split_lines(lines)), error_line)
    return make_printable(error_line)[:_MAX_REASON_LENGTH].strip() or get_last_line(output)


def _states_error(line: str) -> bool:
    """Return True if `line` reports an error and gives a reason."""
    if match := _EXCEPTION_LINE.search(line):
        return not is_generic_message(match[1].partition(": ")[2])
    if "warn" in line.lower():
        return False
    has_error_wording = _ERROR_LABEL.search(line) or UNSUPPORTED.search(line) or LIBRARY_STATUS.search(line)
    return bool(parse_diagnostic(line)) or (bool(has_error_wording) and not is_generic_message(line))


def _split_lines(output: str) -> list[str]:
    """Return the distinct lines of `output` in order, stripped and truncated."""
    return list(dict.fromkeys(line.strip()[:_MAX_LINE_LENGTH] for line in output.splitlines()))
