"""The options in square brackets on a list entry or a defaults line."""

import math
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches
from enum import Enum, auto
from functools import lru_cache
from typing import Annotated, Any, cast

from faultcage.model.outcomes import GPU_FAULT_CAUSES
from faultcage.model.schema import Key, get_field, get_schema, replace_fields, to_mapping

#: The largest seed that NumPy, Torch7 and PYTHONHASHSEED all accept.
MAX_SEED = 2**32 - 1
#: The backend names of `BUILT_IN_VENDORS` in `faultcage.devices.vendors.registry`, for `--help`.
BACKEND_NAMES = ("cuda", "rocm", "xpu", "intel", "tpu", "ascend", "gaudi")
_SECONDS_BY_UNIT = {"": 1, "s": 1, "m": 60, "h": 3600}
_MEBIBYTES_BY_UNIT = {"M": 1, "G": 1024, "T": 1024**2}


#: False, True for any failure, or the ids of the failure groups that are expected.
type Xfail = bool | tuple[str, ...]


def merge_xfail(first: Xfail, second: Xfail) -> Xfail:
    """Return the `xfail` value that covers every failure that `first` or `second` covers."""
    if isinstance(first, tuple) and isinstance(second, tuple):
        return tuple(dict.fromkeys(first + second))
    if first is True or second is True:
        return True
    return first or second


def allows_backend(restriction: tuple[str, ...], backend_names: tuple[str, ...]) -> bool:
    """Return True if `restriction`, the value of `backend=cuda,rocm` or `backend=!cpu`, admits a backend.

    `backend_names` are the backend's name and its aliases.
    """
    if any(f"!{name}" in restriction for name in backend_names):
        return False
    included_names = [name for name in restriction if not name.startswith("!")]
    return not included_names or any(name in included_names for name in backend_names)


def parse_duration(text: str) -> float:
    """Return the duration `text`, such as `90` or `10m`, in seconds."""
    if match := re.fullmatch(r"(\d+\.?\d*|\.\d+)([smh]?)", text):
        seconds = float(match[1]) * _SECONDS_BY_UNIT[match[2]]
        if 0 < seconds < math.inf:
            return seconds
    raise ValueError("expected a positive duration, such as 90, 1.5 or 10m")


def _create_integer_parser(minimum: int, maximum: int) -> Callable[[str], int]:
    """Return a parser of integers from `minimum` to `maximum`."""

    def parse_integer(text: str) -> int:
        if not re.fullmatch("[0-9]{1,12}", text) or not minimum <= int(text) <= maximum:
            raise ValueError(f"expected an integer from {minimum} to {maximum}")
        return int(text)

    return parse_integer


def _create_pattern_parser(pattern: str, description: str) -> Callable[[str], str]:
    """Return a parser of text that matches `pattern`. Its error message says that `description` was expected."""

    def parse_text(text: str) -> str:
        if not re.fullmatch(pattern, text, re.DOTALL):
            raise ValueError(f"expected {description}")
        return text

    return parse_text


def _parse_flag(text: str) -> bool:
    if text.lower() in ("yes", "true", "1"):
        return True
    if text.lower() in ("no", "false", "0"):
        return False
    raise ValueError("expected yes or no")


def _parse_names(text: str) -> tuple[str, ...]:
    names = tuple(text.split(","))
    if not all(names):
        raise ValueError("expected comma-separated names")
    return names


def _parse_backends(text: str) -> tuple[str, ...]:
    return _parse_names(text.lower())


def _parse_fault_causes(text: str) -> tuple[str, ...]:
    causes = _parse_names(text)
    if any(cause not in GPU_FAULT_CAUSES for cause in causes):
        raise ValueError(f"expected any of {', '.join(sorted(GPU_FAULT_CAUSES))}")
    return causes


def _parse_mebibytes(text: str) -> int:
    match = re.fullmatch(r"(\d{1,9}\.?\d*)([MGT])(?:i?B)?", text, re.IGNORECASE)
    if not match:
        raise ValueError("expected a size with its unit, such as 500M or 20G")
    return math.ceil(float(match[1]) * _MEBIBYTES_BY_UNIT[match[2].upper()])


def _parse_regex(text: str) -> tuple[str, ...]:
    try:
        re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"not a regular expression: {error}") from None
    return (text,)


def _parse_xfail(text: str) -> Xfail:
    if re.fullmatch(r"g[0-9a-f]{8}(?:,g[0-9a-f]{8})*", text.lower()):
        return tuple(dict.fromkeys(text.lower().split(",")))
    try:
        return _parse_flag(text)
    except ValueError:
        raise ValueError("expected yes, no, or comma-separated ids of failure groups, such as gdf66758e") from None


def _split_arguments(text: str) -> tuple[str, ...]:
    return tuple(shlex.split(text))


def _parse_skip_code(text: str) -> int | None:
    if text == "none":
        return None
    return _create_integer_parser(0, 255)(text)


def _format_skip_code(exit_code: int | None) -> str:
    return str(exit_code).lower()


def _parse_variable(name: str, value: str) -> tuple[str, str]:
    if not re.fullmatch(r"\S+", name):
        raise ValueError("expected env.NAME=value")
    return name, value


def _parse_shard_count(backend: str, text: str) -> tuple[str, int]:
    return backend.lower(), _create_integer_parser(1, 10_000)(text)


def format_seconds(seconds: float) -> str:
    """Format `seconds` without an exponent or trailing zeros."""
    return f"{seconds:.9f}".rstrip("0").removesuffix(".")


_parse_text = _create_pattern_parser(".+", "a value")
_parse_lua_name = _create_pattern_parser(r"[A-Za-z_][\w.-]*", "a Lua name")


class Syntax(Enum):
    #: `name=value`, at most once.
    VALUE = auto()
    #: As `VALUE`, and `name` alone means `name=yes`.
    FLAG = auto()
    #: `name=value`, any number of times. The parser returns a tuple, and the tuples are concatenated.
    REPEATED = auto()
    #: `name.member=value`. The parser takes the member and the value, and returns a pair.
    MAPPING = auto()


class EntryOption(Key):
    """The declaration of one option of a list entry."""

    def __init__(
        self,
        name: str,
        parse_value: Callable[..., Any],
        format_value: Callable[[Any], str] = str,
        syntax: Syntax = Syntax.VALUE,
    ) -> None:
        super().__init__(name)
        self.parse_value = parse_value
        self.format_value = format_value
        self.syntax = syntax


@dataclass(frozen=True, slots=True)
class EntryOptions:
    """Each field declares its name and syntax in a list, and how its value is parsed and formatted."""

    #: The name in the results. The tests of a file become `NAME/id`.
    name: Annotated[str, EntryOption("name", _parse_text)] = ""
    #: The timeout of each test, such as `90` or `10m`. It overrides `--timeout`.
    timeout: Annotated[float | None, EntryOption("timeout", parse_duration, format_seconds)] = None
    #: The random seed. It overrides `--seed`.
    seed: Annotated[int | None, EntryOption("seed", _create_integer_parser(0, MAX_SEED))] = None
    #: Sets the environment variable `NAME`. It cannot override device pinning.
    env: Annotated[tuple[tuple[str, str], ...], EntryOption("env", _parse_variable, syntax=Syntax.MAPPING)] = ()
    #: The working directory.
    dir: Annotated[str, EntryOption("dir", _parse_text)] = ""
    #: The test is expected to fail. `xfail=ID,...` covers only those failure groups.
    xfail: Annotated[Xfail, EntryOption("xfail", _parse_xfail, ",".join, syntax=Syntax.FLAG)] = False
    #: The test is flaky, and its ordinary failures do not fail the run.
    quarantine: Annotated[bool, EntryOption("quarantine", _parse_flag, syntax=Syntax.FLAG)] = False
    #: The comma-separated causes of the device faults that the test triggers intentionally.
    provokes: Annotated[tuple[str, ...], EntryOption("provokes", _parse_fault_causes, ",".join)] = ()
    #: Comma-separated labels, which `-m` and `-k` match.
    labels: Annotated[tuple[str, ...], EntryOption("labels", _parse_names, ",".join)] = ()
    # Placement
    #: The number of devices that the test gets. It skips if the run has fewer. With 0, it may run on the CPU.
    gpus: Annotated[int | None, EntryOption("gpus", _create_integer_parser(0, 1024))] = None
    #: The backends that the test runs on, such as `cuda,rocm` or `!cpu`. It skips on any other. `gpu` stands for
    #: `cuda`, `rocm`, `intel` and, by default, an installed vendor's backend.
    backend: Annotated[tuple[str, ...], EntryOption("backend", _parse_backends, ",".join)] = ()
    #: The memory that the test needs on a shared device, such as `500M` or `20G`. It is stored in MiB.
    memory: Annotated[int | None, EntryOption("memory", _parse_mebibytes, "{}M".format)] = None
    #: The number of hardware queues in the CUDA context of the test. A context with one queue is faster to create.
    streams: Annotated[int | None, EntryOption("streams", _create_integer_parser(1, 32))] = None
    #: No other test runs on the host at the same time.
    alone: Annotated[bool, EntryOption("alone", _parse_flag, syntax=Syntax.FLAG)] = False
    #: Comma-separated lock names. Tests that have a name in common never run at the same time.
    lock: Annotated[tuple[str, ...], EntryOption("lock", _parse_names, ",".join)] = ()
    #: The test gets a process of its own, and never runs in a worker.
    nobundle: Annotated[bool, EntryOption("nobundle", _parse_flag, syntax=Syntax.FLAG)] = False
    #: The number of workers that the entry's tests are divided among, on the backend `NAME`. `shards=N` applies to
    #: every other backend.
    shards: Annotated[
        tuple[tuple[str, int], ...], EntryOption("shards", _parse_shard_count, syntax=Syntax.MAPPING)
    ] = ()
    # Torch7 tests
    #: Torch7: the library to load. The default is `cutorch`.
    lib: Annotated[str, EntryOption("lib", _parse_lua_name)] = "cutorch"
    #: Torch7: the library's test function. The default is `test`.
    call: Annotated[str, EntryOption("call", _parse_lua_name)] = "test"
    #: Torch7: comma-separated modules to load first.
    require: Annotated[tuple[str, ...], EntryOption("require", _parse_names, ",".join)] = ()
    #: Embedded `th`: a Lua file that defines `cutorch.test`.
    suite: Annotated[str, EntryOption("suite", _parse_text)] = ""
    #: Torch7: with `embedded`, a shipped list uses the embedded `th` on a host with no `th` and no accelerator.
    fallback: Annotated[str, EntryOption("fallback", _create_pattern_parser("embedded", "embedded"))] = ""
    # Python tests and test binaries
    #: The arguments of a Python file or a test binary, as in `args='--flag value'`.
    args: Annotated[tuple[str, ...], EntryOption("args", _split_arguments, shlex.join)] = ()
    # Shell commands
    #: Shell: the command passes only if its output matches, whatever its exit status, as in CTest.
    pass_regex: Annotated[tuple[str, ...], EntryOption("pass_regex", _parse_regex, syntax=Syntax.REPEATED)] = ()
    #: Shell: the command fails if its output matches.
    fail_regex: Annotated[tuple[str, ...], EntryOption("fail_regex", _parse_regex, syntax=Syntax.REPEATED)] = ()
    #: Shell: the command skips if its output matches.
    skip_regex: Annotated[tuple[str, ...], EntryOption("skip_regex", _parse_regex, syntax=Syntax.REPEATED)] = ()
    #: Shell: the exit status that means a skip, or `none`. The default is 77.
    skip_code: Annotated[int | None, EntryOption("skip_code", _parse_skip_code, _format_skip_code)] = 77
    #: Shell: swaps `pass` and `fail`.
    will_fail: Annotated[bool, EntryOption("will_fail", _parse_flag, syntax=Syntax.FLAG)] = False
    #: Shell: the command writes to a pipe, and its patterns are matched with color codes included, as under CTest.
    piped: Annotated[bool, EntryOption("piped", _parse_flag, syntax=Syntax.FLAG)] = False
    #: Shell: the file, directory or glob at which the command writes JUnit XML, relative to `dir`. Each case gets a
    #: row.
    junit: Annotated[str, EntryOption("junit", _parse_text)] = ""
    #: Shell: the standard output of the command is TAP. Each case gets a row.
    tap: Annotated[bool, EntryOption("tap", _parse_flag, syntax=Syntax.FLAG)] = False

    @property
    def reports_cases(self) -> bool:
        """Whether it has `junit=` or `tap`."""
        return bool(self.junit) or self.tap

    @property
    def has_mark(self) -> bool:
        """Whether it has `xfail` or `quarantine`, which a pattern passes on to the tests of other entries."""
        return bool(self.xfail) or self.quarantine

    def expects_group(self, group_id: str) -> bool:
        """Return True if `xfail` covers a failure in the group `group_id`."""
        if isinstance(self.xfail, tuple):
            return group_id in self.xfail
        return self.xfail

    def get_shard_count(self, backend_names: tuple[str, ...]) -> int | None:
        """Return the value of `shards` for the first of `backend_names` that has one, or else the default, or None."""
        counts_by_name = dict(self.shards)
        for name in (*backend_names, ""):
            if name in counts_by_name:
                return counts_by_name[name]
        return None


DEFAULT_ENTRY_OPTIONS = EntryOptions()
_DECLARATIONS = {name: cast(EntryOption, field.key) for name, field in get_schema(EntryOptions).items()}


@lru_cache(maxsize=1024)
def parse_options(text: str, base: EntryOptions = DEFAULT_ENTRY_OPTIONS) -> EntryOptions:
    """Return `base` updated with `text`, the options between the brackets. Raise ValueError if `text` is invalid."""
    changes: dict[str, Any] = {}
    for token in shlex.split(text):
        key, separator, value = token.partition("=")
        option = _get_declaration(key)
        if not separator:
            if option.syntax is not Syntax.FLAG:
                raise ValueError(f"option {key} needs a value, as in {key}=..., with no space around the =")
            value = "yes"
        try:
            _add_change(changes, option, key, value, base)
        except ValueError as error:
            raise ValueError(f"option {token}: {error}") from None
    for name, members in changes.items():
        if _DECLARATIONS[name].syntax is Syntax.MAPPING:
            changes[name] = tuple(sorted(members.items()))
    return replace_fields(base, changes)


def _get_declaration(key: str) -> EntryOption:
    """Return the option that `key`, such as `timeout` or `env.NAME`, refers to. Raise ValueError if there is none."""
    name = key.partition(".")[0]
    option = _DECLARATIONS.get(name)
    if option is not None and (key == name or option.syntax is Syntax.MAPPING):
        return option
    message = f"unknown option {key!r}"
    if matches := get_close_matches(name.lower(), _DECLARATIONS, 1):
        message += f"; did you mean {matches[0]}?"
    raise ValueError(message)


def _add_change(changes: dict[str, Any], option: EntryOption, key: str, value: str, base: EntryOptions) -> None:
    """Parse `key=value` for `option` into `changes`. A mapping starts with the members that it has in `base`."""
    name = option.name
    if option.syntax is Syntax.MAPPING:
        member, member_value = option.parse_value(key.partition(".")[2], value)
        members = changes.setdefault(name, dict(get_field(base, name)))
        members[member] = member_value
    elif option.syntax is Syntax.REPEATED:
        changes[name] = changes.get(name, ()) + option.parse_value(value)
    elif name in changes:
        raise ValueError(f"{name} is specified twice")
    else:
        changes[name] = option.parse_value(value)


@lru_cache(maxsize=1024)
def format_options(options: EntryOptions) -> str:
    """Return the text between the brackets that gives `options`. Journals store options in this form."""
    tokens: list[str] = []
    for name, value in to_mapping(options).items():
        if value != get_field(DEFAULT_ENTRY_OPTIONS, name):
            tokens += _format_tokens(_DECLARATIONS[name], value)
    return " ".join(tokens)


def _format_tokens(option: EntryOption, value: Any) -> list[str]:
    """Return the tokens that give `option` the value `value`."""
    if value is True:
        return [option.name]
    if option.syntax is Syntax.MAPPING:
        pairs = [(".".join(filter(None, (option.name, member))), item) for member, item in value]
    elif option.syntax is Syntax.REPEATED:
        pairs = [(option.name, item) for item in value]
    else:
        pairs = [(option.name, value)]
    return [f"{shlex.quote(key)}={shlex.quote(option.format_value(item))}" for key, item in pairs]
