"""Parsers for the values of run options.

A parser accepts command-line text, a TOML value, an API argument or its own earlier result. It returns the value as
`RunSettings` stores it, or raises ValueError with a message that the caller prefixes with the option's name.
"""

import math
import os
import re
import shlex
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from faultcage.model.options import parse_duration
from faultcage.util.expressions import evaluate_expression

type ValueParser = Callable[[object], Any]


def parse_text(value: object) -> str:
    """Return `value`, a string or a path, as a string."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str) or "\0" in value:
        raise ValueError(f"must be text, not {value!r}")
    return value


def parse_optional_text(value: object) -> str | None:
    """Return `value` as a string, or None if it is empty. An empty argument thus unsets the project's value."""
    if value is None:
        return None
    return parse_text(value) or None


def parse_text_keeping_empty(value: object) -> str | None:
    """Return `value` as a string, or None if it is None.

    An empty string is kept so that it is rejected later: an unset shell variable must not select other hardware.
    """
    if value is None:
        return None
    return parse_text(value)


def parse_text_list(value: object) -> tuple[str, ...]:
    """Return `value`, one string or an iterable of strings, as a tuple."""
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | dict):
        return tuple(parse_text(item) for item in value)
    return (parse_text(value),)


def parse_paths(value: object) -> tuple[str, ...]:
    """Return the paths in `value`, without empty strings and duplicates."""
    paths = [path for path in parse_text_list(value) if path]
    return tuple(dict.fromkeys(paths))


def parse_expression(value: object) -> str | None:
    """Validate the `-k` or `-m` expression `value`, and return it with normalized whitespace."""
    tokens = (parse_optional_text(value) or "").split()
    if not tokens:
        return None
    expression = " ".join(tokens)
    evaluate_expression(expression, lambda _: set(), set())
    return expression


def parse_flag(value: object) -> bool:
    """Return `value` as a boolean. Strings are rejected, since "false" would be true."""
    if value not in (True, False):
        raise ValueError(f"must be true or false, without quotes, not {value!r}")
    return bool(value)


def create_integer_parser(minimum: int, maximum: int, allow_auto: bool = False) -> ValueParser:
    """Return a parser of integers from `minimum` to `maximum`. With `allow_auto`, it returns None for `auto`."""
    valid_values = f"from {minimum} to {maximum}"
    if allow_auto:
        valid_values = f"auto or {valid_values}"

    def parse_integer(value: object) -> int | None:
        if allow_auto and value in (None, "auto"):
            return None
        text = str(value)
        if not re.fullmatch(r"\+?[0-9]{1,12}", text) or not minimum <= int(text) <= maximum:
            raise ValueError(f"must be {valid_values}, not {value!r}")
        return int(text)

    return parse_integer


def parse_seconds(value: object) -> float:
    """Return the duration `value`, a number or a string such as `10m`, in seconds."""
    with suppress(ValueError, TypeError, OverflowError):
        if isinstance(value, str):
            return parse_duration("".join(value.split()))
        seconds = float(value)  # type: ignore[arg-type]
        if not isinstance(value, bool) and 0 < seconds < math.inf:
            return seconds
    raise ValueError(f"must be a positive duration, such as 90, 10m or 2h, not {value!r}")


def parse_optional_seconds(value: object) -> float | None:
    """Return the duration `value` in seconds, or None if it is empty, which unsets a project's or a stored value."""
    if value in (None, ""):
        return None
    return parse_seconds(value)


def parse_arguments(value: object) -> str:
    """Return `value`, a list of arguments or a string with shell quoting, as a normalized string with shell quoting."""
    if not isinstance(value, str):
        return shlex.join(parse_text_list(value))
    text = parse_text(value)
    try:
        return shlex.join(shlex.split(text))
    except ValueError:
        raise ValueError(f"has an unclosed quote or a trailing backslash: {text}") from None


def create_choice_parser(*choices: str) -> ValueParser:
    """Return a parser that accepts only the strings in `choices`."""

    def parse_choice(value: object) -> object:
        if value not in choices:
            raise ValueError(f"must be one of {', '.join(choices)}, not {value!r}")
        return value

    return parse_choice


def parse_devices(value: object) -> str | None:
    """Return `value`, a string, an index or a list of either, as comma-separated device ids.

    An empty string is kept so that it is rejected later: an unset shell variable must not select every device.
    """
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, bool | dict | float):
        raise ValueError(f'must be devices, such as "0,1" or "cpu", not {value!r}')
    if isinstance(value, Iterable):
        return ",".join(str(device_id) for device_id in value)
    return str(value)


def parse_shard(value: object) -> tuple[int, int] | None:
    """Return `value`, a pair or a string such as `1/4`, as the shard's number and the shard count."""
    if value is None:
        return None
    text = str(value)
    if isinstance(value, tuple | list):
        text = "/".join(str(item) for item in value)
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise ValueError(f"must be I/N, and shards count from 1, as in 1/4 up to 4/4, not {text}")
    return int(match[1]), int(match[2])
