"""Unwrapping an exception that only relays the error of another process, a compiler or an inner call."""

import re

from faultcage.results.groups.error_lines import find_diagnostic, find_exception_line, is_generic_message
from faultcage.results.groups.messages import get_headline
from faultcage.results.groups.stacks import LoggedException, find_embedded_exception

_MAX_WRAPPER_DEPTH = 8
_TYPE_AND_MESSAGE = re.compile(r"(?:[\w<>]+\.)*(\w+)(?::\s*(.*)|\n|$)", re.DOTALL)
#: An exception that a message quotes, as `str` and as `repr` print it.
_QUOTED_EXCEPTION = re.compile(
    r"(?<![\w.'\"])(?:\w+\.)*(?P<type>[A-Z]\w*(?:Error|Exception))(?:: +|\((?P<quote>['\"]))(?P<message>.+)", re.DOTALL
)
_TOOL_FAILURE = re.compile(r"compil(?:e|ation|er|ing)|codegen|\bbuild|\blink(?:er|ing)|\bexited with", re.IGNORECASE)
_SOURCE_EXCERPT = re.compile(r"at \d+:\d+:")
#: A source excerpt ends in a line that marks the column, and the error follows it.
_TEXT_AFTER_CARET = re.compile(r"^ *\^[\^~]* *\n\s*(\S.*)", re.MULTILINE)


def split_exception(text: str) -> tuple[str, str]:
    """Return the unqualified type and the message of the exception `text`. The type is `error` if it has none."""
    if _QUOTED_EXCEPTION.match(text):
        text = _parse_quoted_exception(text, text)
    if match := _TYPE_AND_MESSAGE.match(text):
        return match[1], match[2] or ""
    return "error", text


def unwrap_exception(exception: LoggedException, log: str) -> LoggedException:
    """Return the innermost error that `exception` relays, from its own text or else from `log`."""
    for _ in range(_MAX_WRAPPER_DEPTH):
        inner_exception = find_embedded_exception(exception) or _find_inner_error(exception, log)
        if inner_exception is None or inner_exception.text == exception.text:
            break
        exception = inner_exception
    return exception


def _find_inner_error(exception: LoggedException, log: str) -> LoggedException | None:
    """Return the error that the message of `exception` quotes or refers to, or None if it states its own."""
    type_name, message = split_exception(exception.text)
    # An assertion quotes the values that it compared, which may look like errors.
    if type_name in ("AssertionError", "Failed"):
        return None
    headline = get_headline(message)
    if quoted_exception := _parse_quoted_exception(message, headline):
        return LoggedException(quoted_exception, details=exception.details)
    details = exception.details or exception.text
    is_generic = bool(message) and is_generic_message(headline)
    diagnostic = ""
    # `details` can extend past the message, so a diagnostic in it is not attributed to an unrelated exception.
    if is_generic or _TOOL_FAILURE.search(f"{type_name} {headline}"):
        diagnostic = find_diagnostic(details)
    if not diagnostic and _SOURCE_EXCERPT.match(message) and (match := _TEXT_AFTER_CARET.search(details)):
        diagnostic = match[1]
    if not diagnostic and is_generic:
        diagnostic = find_diagnostic(log) or find_exception_line(log)
    if not diagnostic:
        return None
    return LoggedException(f"{type_name}: {diagnostic}")


def _parse_quoted_exception(message: str, headline: str) -> str:
    """Return the exception that starts in the `headline` of `message`, as `Type: message`; empty if there is none."""
    match = _QUOTED_EXCEPTION.search(message)
    if not match or match["type"] not in headline:
        return ""
    inner_message = match["message"]
    if quote := match["quote"]:
        inner_message = inner_message.partition(f"{quote})")[0].replace("\\n", "\n").replace(f"\\{quote}", quote)
    return f"{match['type']}: {inner_message}"
