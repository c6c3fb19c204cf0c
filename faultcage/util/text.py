"""Formatting of text, such as a test's output, so that it is safe to print or to use in a shell command."""

import os
import re
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path

from faultcage.util.secrets import mask_secrets

_ANSI_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\))")
#: A byte that needs an escape inside `$'...'`: a quote, a backslash, or anything but printable ASCII.
_UNSAFE_SHELL_BYTE = re.compile(rb"[^ -&(-\[\]-~]")


def strip_ansi_escapes(text: str) -> str:
    """Return `text` without the escape sequences for colors, cursor movements and window titles."""
    return _ANSI_ESCAPE.sub("", text)


def make_printable(text: str) -> str:
    """Return `text` as one line, with control characters escaped and secrets masked."""
    # Escape sequences are removed first, since one can occur inside a secret.
    text = mask_secrets(strip_ansi_escapes(text))
    if text.isprintable():
        return text
    return "".join(map(_escape_character, text))


def _escape_character(character: str) -> str:
    if character.isprintable():
        return character
    if character in "\t\xa0":
        return " "
    return ascii(character)[1:-1]


def get_last_line(output: str) -> str:
    """Return up to 300 characters from the end of the last non-blank line of `output`, made printable."""
    last_line = output[-2000:].rstrip().rpartition("\n")[2]
    return make_printable(last_line).strip()[-300:]


def join_lines(text: str) -> str:
    """Return the non-blank lines of `text`, separated by semicolons."""
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    return "; ".join(lines).replace(":; ", ": ")


def format_shell_command(arguments: Iterable[str]) -> str:
    """Return a one-line shell command that consists of `arguments`."""
    return " ".join(map(quote_shell_argument, arguments))


def quote_shell_argument(argument: str) -> str:
    """Quote `argument` for bash. The result is one line, even if `argument` contains control characters."""
    if argument.isprintable():
        return shlex.quote(argument)
    escaped = _UNSAFE_SHELL_BYTE.sub(lambda match: b"\\x%02x" % ord(match[0]), os.fsencode(argument))
    return f"$'{escaped.decode()}'"


def format_relative_path(path: Path, cwd: Path | None = None) -> str:
    """Return `path` relative to `cwd` if it is inside that directory, and otherwise unchanged."""
    cwd = cwd or Path.cwd()
    if path.is_relative_to(cwd):
        return str(path.relative_to(cwd))
    return str(path)


def format_name_list(names: list[str], max_count: int = 8) -> str:
    """Return the first `max_count` of `names`, separated by commas and followed by the number of the others."""
    text = ", ".join(names[:max_count])
    if len(names) > max_count:
        text += f" and {len(names) - max_count} more"
    return text


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, which is made plural unless `count` is 1."""
    if count == 1:
        return f"1 {noun}"
    return f"{count} {noun}s"


def print_line(text: str) -> None:
    """Print `text` with secrets masked. A closed stdout, as after `| head`, is ignored so that the run continues."""
    try:
        print(mask_secrets(text), flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
