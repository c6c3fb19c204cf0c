"""The limits on input files, and the readers that enforce them. `docs/limits.md` states them for users.

Each limit is checked before the file is parsed, so a refusal takes little time and memory.
"""

import os
import re
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO, NamedTuple

from faultcage.util.errors import SetupError

MIB = 2**20
GIB = 2**30


class FileLimits(NamedTuple):
    """The limits on one type of input file. None means that only `max_bytes` bounds the quantity."""

    #: The type of file, as an error message names it.
    description: str
    max_bytes: int
    max_lines: int | None = None
    max_nesting: int | None = None
    #: A regular expression for the format's strings and comments, in which brackets and dots are not syntax.
    literal_pattern: bytes = b""


# Each pattern also matches an unterminated string, so that no part of a file is scanned twice.
_DOUBLE_QUOTED = rb'"(?:[^"\\\n]++|\\.)*+"?'
_TRIPLE_DOUBLE_QUOTED = rb'"""(?:[^"\\]++|\\.|"(?!""))*+'
_COMMENT = rb"#[^\n]*+"
_TOML_LITERALS = b"|".join(
    [_TRIPLE_DOUBLE_QUOTED + b'"{0,5}', rb"'''(?:[^']++|'(?!''))*+'{0,5}", _DOUBLE_QUOTED, rb"'[^'\n]*+'?", _COMMENT]
)
_STARLARK_DOUBLE_QUOTED = _TRIPLE_DOUBLE_QUOTED + b'"{0,3}|' + _DOUBLE_QUOTED
_STARLARK_LITERALS = b"|".join([_STARLARK_DOUBLE_QUOTED, _STARLARK_DOUBLE_QUOTED.replace(b'"', b"'"), _COMMENT])
_NON_BRACKET_BYTES = bytes(range(256)).translate(None, b"()[]{}")
_DEPTH_CHANGES = dict.fromkeys(b"([{", 1) | dict.fromkeys(b")]}", -1)

MAX_LIST_ENTRIES = 1_000_000
LIST_LIMITS = FileLimits("a list", 256 * MIB, max_lines=MAX_LIST_ENTRIES)

#: This also applies to the parts of a dotted key, for which `tomllib` needs quadratic time and memory.
MAX_TOML_NESTING = 32
TOML_LIMITS = FileLimits("a TOML file", 2 * MIB, max_nesting=MAX_TOML_NESTING, literal_pattern=_TOML_LITERALS)
#: `tomllib` does not handle the error that `int` raises for a number with thousands of digits.
MAX_TOML_TOKEN_LENGTH = 1000

CSV_LIMITS = FileLimits("a CSV file", GIB, max_lines=2_000_000)
MAX_CSV_ROW_LENGTH = 1_000_000

SKIP_LIST_LIMITS = FileLimits("a skip list", 32 * MIB, MAX_LIST_ENTRIES, 100, _DOUBLE_QUOTED)
BUILD_INPUT_LIMITS = FileLimits("a file of a CMake or Bazel project", 64 * MIB, max_lines=1_000_000)
LOG_LIMITS = FileLimits("a log to import", 256 * MIB)

STARLARK_LIMITS = FileLimits("a BUILD or .bzl file", 16 * MIB, max_nesting=100, literal_pattern=_STARLARK_LITERALS)
MAX_STARLARK_LOAD_DEPTH = 100
MAX_STARLARK_CPU_SECONDS = 10
MAX_STARLARK_MEMORY_BYTES = GIB
MAX_STARLARK_RESULT_BYTES = 16 * MIB

JUNIT_LIMITS = FileLimits("a JUnit report", 512 * MIB)
MAX_JUNIT_NESTING = 100
MAX_JUNIT_CASE_ELEMENTS = 1_000_000
#: For the JUnit files or the TAP stream of one entry, or of one command-line argument.
MAX_CASE_COUNT = 1_000_000
#: The middle of a longer text is dropped.
MAX_CASE_MESSAGE_LENGTH = 2000
MAX_CASE_DETAILS_LENGTH = 16_000
#: All cases of one attempt are on one line of the journal. Those beyond this total are stored without their text.
MAX_TOTAL_DETAILS_LENGTH = 32_000_000

JOURNAL_LIMITS = FileLimits("a journal", 8 * GIB)
#: One line of a journal holds the text of the list, and another holds every planned test.
MAX_JOURNAL_LINE_BYTES = 768 * MIB


def format_size(byte_count: int) -> str:
    """Format `byte_count` in GiB if it is a multiple of one, and otherwise in MiB."""
    if byte_count % GIB == 0:
        return f"{byte_count // GIB} GiB"
    return f"{byte_count // MIB} MiB"


def create_limit_error(location: str | Path, description: str, maximum: str) -> SetupError:
    """Return the error for the input at `location`, of type `description`, that exceeds `maximum`."""
    return SetupError(f"{location}: {description} is limited to {maximum}.")


def read_input_file(path: Path, limits: FileLimits) -> bytes:
    """Return the content of `path`. Raise SetupError if its size or line count exceeds `limits`."""
    with path.open("rb") as file:
        _check_size(path, os.fstat(file.fileno()).st_size, limits)
        content = file.read(limits.max_bytes + 1)
    # A pipe reports a size of 0.
    _check_size(path, len(content), limits)
    if limits.max_lines and _count_lines(content) > limits.max_lines:
        raise create_limit_error(path, limits.description, f"{limits.max_lines:,} lines")
    return content


def read_toml_file(path: Path) -> bytes:
    """Return the content of the TOML file `path`. Raise SetupError if it exceeds a limit."""
    content = read_input_file(path, TOML_LIMITS)
    check_toml_structure(path, content)
    return content


def read_journal_lines(file: BinaryIO) -> Iterator[bytes]:
    """Yield the remaining lines of the journal `file`. Raise SetupError if it or one of its lines is too large."""
    _check_size(file.name, os.fstat(file.fileno()).st_size, JOURNAL_LIMITS)
    while line := file.readline(MAX_JOURNAL_LINE_BYTES + 1):
        if len(line) > MAX_JOURNAL_LINE_BYTES:
            raise create_limit_error(file.name, "a line of a journal", format_size(MAX_JOURNAL_LINE_BYTES))
        yield line


def check_nesting(path: Path, content: bytes, limits: FileLimits) -> None:
    """Raise SetupError if the brackets in `content`, which was read from `path`, are nested deeper than `limits`."""
    assert limits.max_nesting
    brackets = _replace_literals(content, limits).translate(None, _NON_BRACKET_BYTES)
    depths = accumulate(map(_DEPTH_CHANGES.__getitem__, brackets))
    if limits.max_nesting + 1 in depths:
        raise create_limit_error(path, limits.description, f"{limits.max_nesting} levels of nested brackets")


def check_toml_structure(path: Path, content: bytes) -> None:
    """Raise SetupError if the brackets, keys or numbers in the TOML `content` of `path` exceed a limit."""
    check_nesting(path, content, TOML_LIMITS)
    syntax = _replace_literals(content, TOML_LIMITS)
    if re.search(rb"(?:\.[ \t]*+[\w-]++[ \t]*+){%d}" % MAX_TOML_NESTING, syntax):
        raise create_limit_error(path, "a dotted key", f"{MAX_TOML_NESTING} parts")
    if re.search(rb"(?<![\w-])[\w-]{%d}" % (MAX_TOML_TOKEN_LENGTH + 1), syntax):
        raise create_limit_error(path, "a number or an unquoted key", f"{MAX_TOML_TOKEN_LENGTH:,} characters")


def check_entry_count(location: str, entry_count: int) -> None:
    """Raise SetupError if the list at `location` has too many entries. One line can hold several."""
    if entry_count > MAX_LIST_ENTRIES:
        raise create_limit_error(location, LIST_LIMITS.description, f"{MAX_LIST_ENTRIES:,} entries")


def check_case_count(path: Path, case_count: int) -> None:
    """Raise SetupError if `case_count`, which includes the cases of the report `path`, is too large."""
    if case_count > MAX_CASE_COUNT:
        raise create_limit_error(path, JUNIT_LIMITS.description, f"{MAX_CASE_COUNT:,} cases")


def _check_size(path: str | Path, byte_count: int, limits: FileLimits) -> None:
    if byte_count > limits.max_bytes:
        raise create_limit_error(path, limits.description, format_size(limits.max_bytes))


def _count_lines(content: bytes) -> int:
    """Count the lines in `content`, which may end in LF, CR or CRLF."""
    line_count = content.count(b"\n") + content.count(b"\r") - content.count(b"\r\n")
    if content and not content.endswith((b"\n", b"\r")):
        line_count += 1
    return line_count


def _replace_literals(content: bytes, limits: FileLimits) -> bytes:
    """Replace each string and comment in `content` with one letter."""
    return re.sub(limits.literal_pattern, b"s", content, flags=re.DOTALL)
