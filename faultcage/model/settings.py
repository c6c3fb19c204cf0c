"""The options of a run. A run directory stores them, so they never include the inherited environment.

To add an option, add one field to `RunSettings`. The commands, the project file and the API are derived from it.
"""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from enum import Flag, auto
from typing import Annotated, Any

from faultcage.model import values
from faultcage.model.filter_arguments import may_filter_tests
from faultcage.model.options import BACKEND_NAMES, MAX_SEED, format_seconds
from faultcage.model.schema import Key, get_field, get_schema
from faultcage.util.errors import SetupError
from faultcage.util.text import format_name_list

ISOLATIONS = ("auto", "process", "cold", "bundle")
#: The value of `th` that selects the built-in runtime.
EMBEDDED = "embedded"
SANITIZER_TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck")


class Trait(Flag):
    """The properties of an option that determine which commands accept, inherit or compare it."""

    NONE = 0
    #: It describes the host, so `doctor` accepts it too.
    MACHINE = auto()
    #: It applies only to a run of many tests, so `stress`, `bisect` and `debug` reject it.
    RUN_ONLY = auto()
    #: It affects where or how fast tests run, but not the selection or the verdicts, so `--resume` may change it.
    CHANGEABLE = auto()
    #: It can affect a single test's outcome, so a command that reproduces the test repeats it.
    DECISIVE = auto()
    #: It applies to one invocation, so a project file must not set it.
    NOT_IN_PROJECT = auto()
    #: `debug` accepts it.
    DEBUG = auto()
    #: It could deselect the test or conflict with a debugger, so `debug` ignores an earlier run's or project's value.
    RESET_BY_DEBUG = auto()
    #: Shards may differ in it, as when one is rerun with a longer timeout, and `merge` reports the difference.
    COMPARED_BY_MERGE = auto()
    #: It selects the hardware, and `cpu` in one such option conflicts with the others.
    DEVICE_SELECTION = auto()
    #: Unlike their other options, `stress` and `bisect` do not inherit it from the run that they investigate.
    NOT_INHERITED = auto()
    # The remaining traits locate a relative path in the value, which is resolved against the project's root.
    #: The value is the path of a file.
    FILE = auto()
    #: The value is a path, or the name of a program on PATH.
    PROGRAM = auto()
    #: The value is the leading arguments of a command that runs in the test's working directory.
    PREFIX = auto()
    #: The value is a shell command.
    SHELL_COMMAND = auto()


@dataclass(frozen=True, eq=False)
class Option(Key):
    """The declaration of one option."""

    #: The API keyword and journal key. With hyphens for underscores, it is the command-line flag and the TOML key.
    name: str
    parse_value: values.ValueParser
    #: Empty for a flag.
    metavar: str
    help: str
    traits: Trait = Trait.NONE
    short: str = ""
    #: The default as `--help` describes it, if the value itself is not informative.
    default_text: str = ""


_HARDWARE = Trait.MACHINE | Trait.CHANGEABLE | Trait.DECISIVE


@dataclass(frozen=True)
class RunSettings:
    """The settings of a run. Users can set each field that declares an `Option`; these are validated on creation."""

    list: Annotated[
        tuple[str, ...],
        Option(
            "list",
            values.parse_paths,
            "NAME|PATH",
            "The test list: a file, testlists/NAME.txt, or a built-in list such as all. May be repeated.",
            Trait.DEBUG | Trait.NOT_INHERITED,
        ),
    ] = ()
    #: The tests named on the command line.
    tests: Annotated[tuple[str, ...], Key("tests")] = ()
    #: The failed tests of the previous run, with `--failed`.
    failed_tests: Annotated[tuple[str, ...], Key("failed_tests")] = ()
    #: The files and directories on the command line, each of which is treated as a list entry.
    paths: Annotated[tuple[str, ...], Key("paths")] = ()
    keyword: Annotated[
        str | None,
        Option(
            "keyword",
            values.parse_expression,
            "EXPR",
            "Run only tests whose names or labels match EXPR, such as 'conv and not bfloat16'.",
            Trait.RUN_ONLY,
            short="-k",
        ),
    ] = None
    marks: Annotated[
        str | None,
        Option(
            "marks",
            values.parse_expression,
            "EXPR",
            "Run only tests whose marks, tags or labels match EXPR, such as 'not slow'.",
            Trait.RUN_ONLY,
            short="-m",
        ),
    ] = None
    #: Quoted as for a shell.
    test_arguments: Annotated[
        str,
        Option(
            "args",
            values.parse_arguments,
            "ARGS",
            "Arguments for each Python file and test binary, after its entry's args=. The same as -- ARGS.",
            Trait.DECISIVE | Trait.DEBUG | Trait.COMPARED_BY_MERGE,
        ),
    ] = ""
    known_faults: Annotated[
        bool,
        Option(
            "known_faults", values.parse_flag, "", "Also run the known faults, last and one at a time.", Trait.RUN_ONLY
        ),
    ] = False
    #: The shard's number, starting at 1, and the shard count.
    shard: Annotated[
        tuple[int, int] | None,
        Option(
            "shard",
            values.parse_shard,
            "I/N",
            "Run shard I of N. I starts at 1.",
            Trait.RUN_ONLY | Trait.NOT_IN_PROJECT | Trait.RESET_BY_DEBUG,
        ),
    ] = None
    jobs: Annotated[
        int | None,
        Option(
            "jobs",
            values.create_integer_parser(1, 1024, allow_auto=True),
            "N",
            "The maximum number of concurrent tests.",
            Trait.CHANGEABLE | Trait.NOT_INHERITED,
            short="-j",
            default_text="one for each device slot, as cores and memory allow",
        ),
    ] = None
    timeout: Annotated[
        float,
        Option(
            "timeout",
            values.parse_seconds,
            "SECONDS",
            "The timeout for each test.",
            Trait.DECISIVE | Trait.COMPARED_BY_MERGE,
        ),
    ] = 300.0
    retries: Annotated[
        int,
        Option(
            "retries",
            values.create_integer_parser(0, 1000),
            "N",
            "Retry a test up to N times after a failed assertion or an error.",
            Trait.RUN_ONLY | Trait.COMPARED_BY_MERGE,
        ),
    ] = 0
    max_failures: Annotated[
        int,
        Option(
            "maxfail",
            values.create_integer_parser(0, 1_000_000_000),
            "N",
            "Start no more tests after N failures; 0 is no limit. --resume runs the rest.",
            Trait.RUN_ONLY | Trait.CHANGEABLE,
        ),
    ] = 0
    max_seconds: Annotated[
        float | None,
        Option(
            "max_time",
            values.parse_optional_seconds,
            "DURATION",
            "Stop the run after this long, such as 90, 10m or 2h. --resume runs the rest.",
            Trait.RUN_ONLY | Trait.CHANGEABLE,
        ),
    ] = None
    seed: Annotated[
        int | None,
        Option(
            "seed",
            values.create_integer_parser(0, MAX_SEED, allow_auto=True),
            "N",
            "The random seed for every test.",
            Trait.DEBUG | Trait.NOT_INHERITED,
            default_text="random",
        ),
    ] = None
    th: Annotated[
        str | None,
        Option(
            "th",
            values.parse_optional_text,
            "PATH|embedded",
            "The Torch7 interpreter.",
            Trait.MACHINE | Trait.DECISIVE | Trait.PROGRAM | Trait.DEBUG,
            default_text="th on PATH",
        ),
    ] = None
    python: Annotated[
        str | None,
        Option(
            "python",
            values.parse_optional_text,
            "PATH",
            "The interpreter for Python tests.",
            Trait.MACHINE | Trait.DECISIVE | Trait.PROGRAM | Trait.DEBUG,
            default_text="python on PATH",
        ),
    ] = None
    isolation: Annotated[
        str,
        Option(
            "isolation",
            values.create_choice_parser(*ISOLATIONS),
            "|".join(ISOLATIONS),
            "auto: Python and native tests run in reusable workers. bundle: Torch7 tests do too. "
            "process: one process for each test. cold: the same, never forked.",
            Trait.DECISIVE | Trait.COMPARED_BY_MERGE,
        ),
    ] = "auto"
    poison: Annotated[
        bool,
        Option(
            "poison",
            values.parse_flag,
            "",
            "Fill new host and device allocations with NaN, to find reads of uninitialized memory.",
            Trait.DECISIVE | Trait.DEBUG | Trait.COMPARED_BY_MERGE,
        ),
    ] = False
    start_ahead: Annotated[
        int,
        Option(
            "start_ahead",
            values.create_integer_parser(0, 64),
            "N",
            "The number of processes to start in advance, while another test uses the device.",
            Trait.CHANGEABLE | Trait.NOT_INHERITED,
        ),
    ] = 0
    wrap: Annotated[
        str | None,
        Option(
            "wrap",
            values.parse_optional_text,
            "CMD",
            "Run each test under CMD, such as valgrind. Its exit code and output affect the outcome.",
            Trait.DECISIVE | Trait.PREFIX | Trait.RESET_BY_DEBUG,
        ),
    ] = None
    sanitize: Annotated[
        bool,
        Option(
            "sanitize",
            values.parse_flag,
            "",
            "Run each test under Compute Sanitizer.",
            Trait.DECISIVE | Trait.DEBUG | Trait.RESET_BY_DEBUG,
        ),
    ] = False
    sanitizer_tool: Annotated[
        str,
        Option(
            "sanitizer_tool",
            values.create_choice_parser(*SANITIZER_TOOLS),
            "NAME",
            f"The Compute Sanitizer tool: {', '.join(SANITIZER_TOOLS)}.",
            Trait.DECISIVE | Trait.DEBUG,
        ),
    ] = "memcheck"
    devices: Annotated[
        str | None,
        Option(
            "devices",
            values.parse_devices,
            "0,1|cpu",
            "The devices to use.",
            _HARDWARE | Trait.DEBUG | Trait.DEVICE_SELECTION,
            default_text="every detected GPU",
        ),
    ] = None
    backend: Annotated[
        str | None,
        Option(
            "backend",
            values.parse_optional_text,
            "NAME",
            f"The backend: {', '.join(BACKEND_NAMES)}, an installed vendor's, or cpu.",
            _HARDWARE | Trait.DEBUG | Trait.DEVICE_SELECTION,
        ),
    ] = None
    pin: Annotated[
        str | None,
        Option(
            "pin",
            values.parse_text_keeping_empty,
            "VAR",
            "The environment variable that selects a device, for hardware with no backend.",
            _HARDWARE | Trait.DEBUG | Trait.DEVICE_SELECTION,
        ),
    ] = None
    #: None means `auto`.
    per_device: Annotated[
        int | None,
        Option(
            "per_device",
            values.create_integer_parser(1, 256, allow_auto=True),
            "N|auto",
            "The maximum number of concurrent tests on one device.",
            Trait.CHANGEABLE,
            default_text="auto",
        ),
    ] = None
    health: Annotated[
        str | None,
        Option(
            "health",
            values.parse_optional_text,
            "CMD",
            "The health probe: a command that exits with 0 if the device that it is pinned to works.",
            _HARDWARE | Trait.SHELL_COMMAND,
        ),
    ] = None
    health_timeout: Annotated[
        float,
        Option(
            "health_timeout",
            values.parse_seconds,
            "SECONDS",
            "The timeout for a health probe.",
            Trait.MACHINE | Trait.CHANGEABLE,
        ),
    ] = 60.0
    recover: Annotated[
        str | None,
        Option(
            "recover",
            values.parse_optional_text,
            "CMD",
            "A command that recovers an unhealthy device, which is then probed again.",
            Trait.CHANGEABLE | Trait.SHELL_COMMAND,
        ),
    ] = None
    kernel_log: Annotated[
        str | None,
        Option(
            "kernel_log",
            values.parse_optional_text,
            "FILE",
            "Read kernel messages from FILE instead of /dev/kmsg.",
            _HARDWARE | Trait.FILE,
        ),
    ] = None
    signatures: Annotated[
        tuple[str, ...],
        Option(
            "signatures",
            values.parse_paths,
            "FILE",
            "A file of additional fault signatures. May be repeated.",
            Trait.MACHINE | Trait.DECISIVE | Trait.FILE,
        ),
    ] = ()
    cluster: Annotated[
        str | None,
        Option(
            "cluster",
            values.parse_text_keeping_empty,
            "ADDRESS",
            "Distribute the tests over the Ray cluster at ADDRESS.",
            Trait.RUN_ONLY | Trait.CHANGEABLE | Trait.DECISIVE | Trait.RESET_BY_DEBUG,
        ),
    ] = None
    project: Annotated[
        bool,
        Option(
            "project",
            values.parse_flag,
            "",
            "Read options from faultcage.toml, or from [tool.faultcage] in pyproject.toml. This is the default.",
            Trait.MACHINE | Trait.DECISIVE | Trait.NOT_IN_PROJECT | Trait.DEBUG,
        ),
    ] = True
    #: The path of the project file; empty if there was none.
    project_file: Annotated[str, Key("project_file")] = ""
    #: The names of the options that the command specified, rather than the project file. None if unknown.
    explicit_option_names: Annotated[tuple[str, ...] | None, Key("explicit")] = None

    def __post_init__(self) -> None:
        option_values = parse_option_values(get_option_values(self))
        if option_values["wrap"] or option_values["sanitize"]:
            # A checker must observe one test's process from its start, and no other test.
            option_values |= {"isolation": "cold", "start_ahead": 0}
        for name, value in option_values.items():
            object.__setattr__(self, get_schema(RunSettings)[name].attribute_name, value)
        if self.start_ahead and self.isolation == "cold":
            raise SetupError(f"--isolation cold cannot be combined with --start-ahead {self.start_ahead}.")

    @property
    def list_is_configured(self) -> bool:
        """Whether `list` comes from the project file rather than the command."""
        return bool(self.project_file) and "list" not in (self.explicit_option_names or ())

    @property
    def source_description(self) -> str:
        """The paths and lists, formatted for a message."""
        return format_name_list([*self.paths, *self.list])

    @property
    def expression_arguments(self) -> str:
        """The `-k` and `-m` options, as typed on a command line."""
        arguments = []
        if self.keyword:
            arguments += ["-k", self.keyword]
        if self.marks:
            arguments += ["-m", self.marks]
        return shlex.join(arguments)

    @property
    def selection_description(self) -> str:
        """A description of the filters that make the run partial; empty if it covers the entire list."""
        reasons = []
        if self.tests:
            reasons.append("named tests")
        if self.failed_tests:
            reasons.append("failed tests")
        if self.expression_arguments:
            reasons.append(self.expression_arguments)
        if may_filter_tests(shlex.split(self.test_arguments)):
            reasons.append(f"-- {self.test_arguments}")
        if self.shard:
            reasons.append("shard {}/{}".format(*self.shard))
        return ", ".join(reasons)


#: By option name, which is also the key in every dictionary of option values.
OPTIONS = {name: field.key for name, field in get_schema(RunSettings).items() if isinstance(field.key, Option)}


def get_option_values(settings: RunSettings) -> dict[str, Any]:
    """Return the value of each option in `settings`, by option name."""
    return {name: get_field(settings, name) for name in OPTIONS}


def get_default(name: str) -> Any:
    """Return the default value of the option `name`."""
    return getattr(RunSettings, get_schema(RunSettings)[name].attribute_name)


def list_options_with_trait(trait: Trait) -> list[str]:
    """Return the names of the options that have `trait`."""
    return [name for name, option in OPTIONS.items() if trait in option.traits]


def format_long_option(name: str) -> str:
    """Return the command-line flag of the option `name`, such as `--per-device` for `per_device`."""
    return f"--{name.replace('_', '-')}"


def format_option_value(value: object) -> str:
    """Format `value` as a command-line argument."""
    if isinstance(value, float):
        return format_seconds(value)
    return str(value)


def format_option_arguments(name: str, value: object) -> list[str]:
    """Return the command-line arguments that set the option `name` to `value`."""
    flag = format_long_option(name)
    if value is True:
        return [flag]
    if value is False:
        return [f"--no-{flag.removeprefix('--')}"]
    if value is None:
        if OPTIONS[name].metavar.startswith("N"):
            return [flag, "auto"]
        return [flag, ""]
    if not isinstance(value, tuple):
        return [flag, format_option_value(value)]
    arguments = []
    for item in value:
        arguments += [flag, format_option_value(item)]
    return arguments


def format_option_values(option_values: Mapping[str, object]) -> str:
    """Return the command-line text that gives `option_values`, which are keyed by option name."""
    return shlex.join(
        argument for name, value in option_values.items() for argument in format_option_arguments(name, value)
    )


def parse_option_values(option_values: Mapping[str, object]) -> dict[str, Any]:
    """Validate `option_values`, keyed by option name or `tests`, and convert each to the type of its field."""
    return {name: _parse_setting(name, value) for name, value in option_values.items()}


def _parse_setting(name: str, value: object) -> Any:
    """Return `value` as the field `name` stores it. Raise SetupError if `name` or `value` is invalid."""
    parse_value: values.ValueParser
    if name == "tests":
        label = "A named test"
        parse_value = values.parse_text_list
    elif name in OPTIONS:
        label = format_long_option(name)
        parse_value = OPTIONS[name].parse_value
    else:
        valid_names = [*OPTIONS, "tests"]
        suggestions = get_close_matches(name, valid_names) or valid_names
        raise SetupError(f"There is no option {name!r}. Choose from: {', '.join(suggestions)}.")
    try:
        return parse_value(value)
    except ValueError as error:
        raise SetupError(f"{label} {error}.") from None
