"""Finding in a log the exception that started a failure, and its innermost frame."""

import re
import textwrap
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

_CAUSE_SEPARATOR = "The above exception was the direct cause of the following exception:"
_CONTEXT_SEPARATOR = "During handling of the above exception, another exception occurred:"
#: The last frame of a traceback with the exception under it, as Python prints them and as pytest does. An exception
#: that `assertRaises` has caught is printed with no frame.
_EXCEPTION = re.compile(
    r'\n  File "(?P<file>.*)", line \d+, in (?P<function>.*)\n(?P<source>(?:    .*\n|  \[Previous .*\n)*+)'
    r"(?P<text>\w.*(?:\n(?!Traceback |The above exception |During handling ).*){0,12})"
    r"|\n(?:(?P<pytest_file>\S+):\d+: in (?P<pytest_function>.*)\n(?P<pytest_source>(?:    .*\n)*+))?"
    r"(?P<pytest_text>E   .*(?:\nE(?: .*)?$)*+)"
    r"|\n(?P<frameless>[\w.]+(?:Error|Exception): .*(?:\n.+){0,12})(?=\n\nDuring handling )",
    re.M,
)
#: A traceback that a message introduces, as a parent does with that of a worker process. The group is its indentation.
_EMBEDDED_TRACEBACK = re.compile(
    r"(?:[:\"]\s*\n( *)|^( *)\w[\w :]{0,20} )Traceback \(most recent call last\):$", re.MULTILINE
)
#: An embedded traceback starts within this many characters of the start of its wrapper.
_MAX_WRAPPER_LENGTH = 2000
_MAX_DETAILS_LENGTH = 32 * 2**10
_TEST_FILE = re.compile(r"(?:^|/)(?:testing|unittest|_pytest)/|(?:^|[/_])(?:abs[a-z]*)?tests?(?:_[^/]*|utils?)?\.py$")


class LoggedException(NamedTuple):
    #: The exception's type and message.
    text: str
    #: As `file.py:function`; empty if the innermost frame is in the test or in a library of assertions.
    frame: str = ""
    #: The frame's line of code.
    source_line: str = ""
    #: `text` and the output after it, since a log does not show where a long message ends.
    details: str = ""


def find_root_exception(log: str, message: str, default_to_last: bool) -> LoggedException | None:
    """Return the first exception in the chain in `log` that `message` reports.

    If `message` reports none, use the last chain if `default_to_last`, and otherwise return None.
    """
    message = " ".join(message.split())
    root_exception = None
    for exception, root_exception, _ in _parse_chains(log):
        if _get_identifying_prefix(exception.text) in message:
            return root_exception
    if default_to_last:
        return root_exception
    return None


def find_embedded_exception(wrapper: LoggedException) -> LoggedException | None:
    """Return the root exception of the first traceback in the message of `wrapper`, or None if it has none."""
    text = wrapper.details or wrapper.text
    heading = _EMBEDDED_TRACEBACK.search(text, 0, _MAX_WRAPPER_LENGTH)
    if not heading or _find_separator(text[: heading.end()]):
        return None
    indentation = heading[1] or heading[2] or ""
    traceback = text[heading.end() :].replace(f"\n{indentation}", "\n")
    embedded_exception = None
    for _, root_exception, separator in _parse_chains(traceback):
        if embedded_exception and not separator:
            break
        embedded_exception = root_exception
    return embedded_exception


def _parse_chains(log: str) -> Iterator[tuple[LoggedException, LoggedException, str]]:
    """Yield each exception in `log`, the first exception of its chain, and the separator that precedes it."""
    chain: list[LoggedException] = []
    for exception, separator in _parse_exceptions(f"\n{log}"):
        # An exception that was handled is usually no fault, unless the handler is a test that expected another.
        is_rejection = separator == _CONTEXT_SEPARATOR and exception.text.startswith(("AssertionError", "Failed"))
        is_chained = separator == _CAUSE_SEPARATOR or is_rejection
        # Some libraries attach a copy of an exception as its cause, to show a second stack.
        is_copy = bool(chain) and _get_identifying_prefix(exception.text) in chain[-1].text
        if is_copy or not is_chained:
            chain.clear()
        chain.append(exception)
        yield exception, chain[0], separator


def _find_separator(text: str) -> str:
    """Return the sentence in `text` with which Python chains two exceptions; empty if there is none."""
    return next((separator for separator in (_CAUSE_SEPARATOR, _CONTEXT_SEPARATOR) if separator in text), "")


def _get_identifying_prefix(text: str) -> str:
    """Return the start of the exception `text`, without the module of its type, which not every runner prints."""
    first_line = text.partition("\n")[0][:200]
    unqualified_line = re.sub(r"^[\w.]+\.(?=\w+(?::|$))|^Failed: ", "", first_line)
    return " ".join(unqualified_line.split())[:80]


def _parse_exceptions(log: str) -> Iterator[tuple[LoggedException, str]]:
    """Yield each exception in `log`, with the separator that chains it to the previous one, or else ""."""
    previous_end = 0
    for match in _EXCEPTION.finditer(log):
        separator = ""
        if previous_end:
            separator = _find_separator(log[previous_end : match.start()])
        previous_end = match.end()
        yield _create_exception(match), separator


def _create_exception(match: re.Match[str]) -> LoggedException:
    """Return the exception that a `match` of `_EXCEPTION` describes."""
    if text := match["text"] or match["frameless"]:
        file_path, function, source_line = match.group("file", "function", "source")
        start = match.end() - len(text)
        details = match.string[start : start + _MAX_DETAILS_LENGTH]
    else:
        file_path, function, source_line = match.group("pytest_file", "pytest_function", "pytest_source")
        marked_text = match["pytest_text"][:_MAX_DETAILS_LENGTH]
        details = textwrap.dedent(marked_text[1:].replace("\nE", "\n")).strip()
        text = details[:2000]
        if text.startswith("assert "):
            text = f"AssertionError: {text}"
    if not file_path:
        return LoggedException(text, details=details)
    return LoggedException(text, format_python_frame(file_path, function), source_line.strip(), details)


@lru_cache(maxsize=4096)
def format_python_frame(file_path: str, function: str) -> str:
    """Return `file.py:function`; empty for a frame of a test or of a test framework."""
    if _TEST_FILE.search(file_path) or function.startswith("test"):
        return ""
    # Directories and line numbers differ between checkouts, and a group's id must not.
    file_name = file_path.removesuffix("/__init__.py").rpartition("/")[2]
    return f"{file_name}:{function}"
