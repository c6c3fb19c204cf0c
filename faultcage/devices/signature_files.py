"""The parser of signature files. Built-in, vendor and user files have the same format."""

import re
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from faultcage.model.operators import UNNAMED_OPERATOR, OperatorFinding, OperatorStatus
from faultcage.model.outcomes import Cause
from faultcage.model.patterns import Pattern
from faultcage.util.errors import SetupError
from faultcage.util.limits import read_toml_file

SOURCES = ("output", "no_device", "kernel_log", "operator")
#: No line of output determines these causes by itself.
_DERIVED_CAUSES = ("bad_merge", "order_dependent", "uninitialized_memory", "quarantined", "cpu_fallback")
_CAUSES_BY_NAME: dict[str, Cause | None] = {
    **{cause.value: cause for cause in Cause if cause not in _DERIVED_CAUSES},
    "none": None,
}
_VALID_KEYS = ("name", "cause", "source", "text", "regex", "unless", "near", "follows", "vague")
_VALID_OPERATOR_KEYS = ("name", "status", "source", "text", "regex", "unless", "near", "operator")
_OPERATOR_GROUPS = ("operator", "dtype")


@dataclass(frozen=True)
class Signature:
    """One `[[signature]]` table: the conditions under which a line indicates a cause or an operator's status."""

    #: Short, and stable across runs. A result stores the name of the signature that determined its cause.
    name: str
    #: None marks a matching line as harmless, so that later signatures ignore it. It is None for an operator too.
    cause: Cause | None
    #: One of `SOURCES`.
    source: str
    #: The key `text`, in lower case. If it is not empty, a line must contain one of the phrases.
    phrases: tuple[str, ...]
    #: The key `regex`, which must match in the line.
    required_pattern: Pattern | None
    #: The key `unless`, which must not match in the line.
    excluded_pattern: Pattern | None
    #: The key `near`, which must match in the line or in the output around it.
    context_pattern: Pattern | None
    #: The key `follows`: the kernel log line belongs to the preceding fault, if there is one.
    is_follow_up: bool
    #: The key `vague`: a program can print the line and continue, so it explains a failure but fails no passing test.
    is_inconclusive: bool
    #: The key `status`, which only the source `operator` has.
    operator_status: OperatorStatus | None = None
    #: The key `operator`: the name to use where `required_pattern` captures none.
    default_operator_name: str = UNNAMED_OPERATOR

    def filter_matching_lines(self, lines: list[str]) -> list[str]:
        """Return those of the lower-case `lines` that match, ignoring `context_pattern`."""
        if self.phrases:
            lines = [line for line in lines if any(phrase in line for phrase in self.phrases)]
        return self.filter_lines_by_patterns(lines)

    def filter_lines_by_patterns(self, lines: list[str]) -> list[str]:
        """Return those of `lines` that match `required_pattern` and do not match `excluded_pattern`.

        It takes a list because each search with a user's pattern costs a round trip to another process.
        """
        if self.required_pattern and lines:
            matching_indices = self.required_pattern.find_matches(lines, anywhere=True)
            lines = [lines[index] for index in matching_indices]
        if self.excluded_pattern and lines:
            excluded_indices = set(self.excluded_pattern.find_matches(lines, anywhere=True))
            lines = [line for index, line in enumerate(lines) if index not in excluded_indices]
        return lines

    def extract_operators(self, line: str) -> list[OperatorFinding]:
        """Return the operators that `line`, which matches this operator signature, names."""
        assert self.operator_status
        if self.required_pattern is None:
            return [OperatorFinding(self.default_operator_name, self.operator_status)]
        findings = []
        # `spans` has a timeout, and matching again at a known offset takes no longer than it did.
        for start, _ in self.required_pattern.find_spans(line):
            if match := self.required_pattern.compiled.match(line, start):
                groups = match.groupdict()
                operator_name = groups.get("operator") or self.default_operator_name
                findings.append(OperatorFinding(operator_name, self.operator_status, groups.get("dtype") or ""))
        return findings


def read_signatures(path: Path, default_source: str = "output", is_built_in: bool = False) -> list[Signature]:
    """Return the signatures in the file `path`, or raise SetupError if it is invalid.

    `default_source` applies to a table without the key `source`. Patterns have a timeout unless `is_built_in`.
    """
    document = _read_toml_document(path)
    tables = document.pop("signature", None)
    if document or not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise SetupError(f"{path} must contain only signatures, each under a [[signature]] header.")
    signatures = []
    for table_number, table in enumerate(tables, start=1):
        location = f"{path}, signature {table_number}"
        # A pattern with an empty origin has no timeout.
        pattern_origin = ""
        if not is_built_in:
            pattern_origin = f"{location}: a pattern"
        try:
            signatures.append(_parse_signature(table, default_source, pattern_origin))
        except ValueError as error:
            raise SetupError(f"{location}: {error}") from None
    return signatures


def _read_toml_document(path: Path) -> dict[str, Any]:
    import tomllib

    try:
        text = read_toml_file(path).decode("utf-8-sig").replace("\r\n", "\n")
        return tomllib.loads(text)
    except OSError as error:
        raise SetupError(f"Cannot read the signatures in {path}: {error.strerror}") from None
    except UnicodeError:
        raise SetupError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        invalid_line = text.split("\n")[error.lineno - 1]
        message = f"{path} is not valid TOML: {error}"
        if invalid_line:
            message += f": {invalid_line!r}"
        message += "."
        if "\\" in invalid_line:
            message += " A string with a backslash needs 'single quotes'."
        raise SetupError(message) from None


def _parse_signature(table: dict[str, Any], default_source: str, pattern_origin: str) -> Signature:
    """Convert `table` to a signature, or raise ValueError. `pattern_origin` names its patterns in a timeout error."""
    source = _validate_choice("source", table.get("source", default_source), SOURCES)
    if source == "operator":
        return _parse_operator_signature(table, pattern_origin)
    if "status" in table:
        raise ValueError(f"status needs source = 'operator', got source {source!r}")
    for key in table:
        _validate_choice("a key", key, _VALID_KEYS)
    cause_name = _validate_choice("cause", table.get("cause"), tuple(_CAUSES_BY_NAME))
    cause = _CAUSES_BY_NAME[cause_name]
    if source == "no_device" and cause not in (Cause.NO_DEVICE, None):
        raise ValueError(f"with source 'no_device', cause must be no_device or none, got {cause_name!r}")
    if "near" in table and (source == "kernel_log" or cause is None):
        raise ValueError(
            f"near is for output and a cause other than none, got source {source!r} and cause {cause_name!r}"
        )
    return _build_signature(table, source, cause, pattern_origin)


def _parse_operator_signature(table: dict[str, Any], pattern_origin: str) -> Signature:
    """Convert `table`, whose source is `operator`, to a signature, or raise ValueError."""
    for key in table:
        _validate_choice("with source 'operator', a key", key, _VALID_OPERATOR_KEYS)
    status_name = _validate_choice("status", table.get("status"), tuple(status.value for status in OperatorStatus))
    operator_name = table.get("operator", UNNAMED_OPERATOR)
    if not isinstance(operator_name, str) or not operator_name.strip():
        raise ValueError(f"operator must be a non-blank string, got {operator_name!r}")
    signature = _build_signature(table, "operator", None, pattern_origin)
    if signature.required_pattern:
        for group_name in signature.required_pattern.compiled.groupindex:
            _validate_choice("a named group of regex", group_name, _OPERATOR_GROUPS)
    return replace(signature, operator_status=OperatorStatus(status_name), default_operator_name=operator_name)


def _build_signature(table: dict[str, Any], source: str, cause: Cause | None, pattern_origin: str) -> Signature:
    """Return a signature with `source`, `cause` and the conditions in `table`, or raise ValueError."""
    phrases = _parse_phrases(table)
    if not phrases and "regex" not in table:
        raise ValueError("a signature needs text or a regex")
    return Signature(
        name=_parse_name(table, phrases),
        cause=cause,
        source=source,
        phrases=phrases,
        required_pattern=_parse_pattern(table, "regex", pattern_origin),
        excluded_pattern=_parse_pattern(table, "unless", pattern_origin),
        context_pattern=_parse_pattern(table, "near", pattern_origin),
        is_follow_up=_parse_flag(table, "follows"),
        is_inconclusive=_parse_flag(table, "vague"),
    )


def _validate_choice(label: str, value: object, choices: tuple[str, ...]) -> str:
    """Return `value` if it is one of `choices`. Otherwise raise a ValueError that refers to it as `label`."""
    if value is None:
        raise ValueError(f"{label} is missing; choose from {', '.join(choices)}")
    if value not in choices:
        raise ValueError(f"{label} cannot be {value!r}; choose from {', '.join(choices)}")
    return str(value)


def _parse_phrases(table: dict[str, Any]) -> tuple[str, ...]:
    """Return the string or strings under the key `text` of `table`, in lower case."""
    phrases = table.get("text", [])
    if not isinstance(phrases, list):
        phrases = [phrases]
    for phrase in phrases:
        if not isinstance(phrase, str) or not phrase.strip() or "\n" in phrase:
            raise ValueError(f"text must be a non-blank, single-line string or a list of them, got {phrase!r}")
    return tuple(phrase.lower() for phrase in phrases)


def _parse_name(table: dict[str, Any], phrases: tuple[str, ...]) -> str:
    """Return the key `name` of `table`. The default is derived from its cause, its regex and the first of `phrases`."""
    checksum = zlib.crc32(repr((phrases[:1], table.get("regex"))).encode())
    prefix = table.get("cause") or table["status"]
    name = table.get("name", f"{prefix}-{checksum:08x}")
    if not isinstance(name, str) or not re.fullmatch(r"[\w.-]{1,64}", name):
        raise ValueError(f"name must be a string of up to 64 letters, digits, dots, hyphens and underscores: {name!r}")
    return name


def _parse_flag(table: dict[str, Any], key: str) -> bool:
    value = table.get(key, False)
    if not isinstance(value, bool):
        raise ValueError(f"{key} must be true or false, got {value!r}")
    return value


def _parse_pattern(table: dict[str, Any], key: str, pattern_origin: str) -> Pattern | None:
    """Compile the regular expression under `key` of `table`. Return None if the key is absent."""
    if key not in table:
        return None
    try:
        pattern = Pattern(re.compile(table[key], re.IGNORECASE | re.MULTILINE), pattern_origin)
    except (re.error, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"{key} is not a regular expression: {error}") from None
    if pattern.search(""):
        raise ValueError(f"{key} must not match an empty line, got {table[key]!r}")
    return pattern
