"""A shell script that runs one test as its own suite would, for people who have neither this tool nor the list."""

import base64
import math
import os
import re
import shlex
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from faultcage.adapters.registry import get_entry_parser
from faultcage.devices.vendors.registry import get_applicable_vendors
from faultcage.diagnostics.poison import POISON_MODULE, build_host_library, poison_launch
from faultcage.diagnostics.python_startup import STARTUP_MODULE_PATH
from faultcage.model.launch import Launch
from faultcage.model.options import EntryOptions, format_options
from faultcage.model.outcomes import Outcome
from faultcage.model.records import Test
from faultcage.model.schema import get_field
from faultcage.reports.evidence import format_outcome_with_cause
from faultcage.reports.invocation import build_invocation
from faultcage.reports.versions import get_versions
from faultcage.state.run_state import RunState
from faultcage.util.secrets import is_secret, mask_secrets
from faultcage.util.text import make_printable

_SECRET_REFERENCE = r"@secret:\$?(?P<secret>\w+)[^@\s]*@"
_POISON_LIBRARY_NAME = "poison.so"


class _ShellQuoter:
    """Quotes shell arguments, with a variable in place of each machine-specific path and each secret."""

    def __init__(self, paths_by_variable: dict[str, str]) -> None:
        """Each path in `paths_by_variable` is replaced by `$TEST_` followed by its key."""
        longest_first = sorted(paths_by_variable.items(), key=lambda item: -len(item[1]))
        path_patterns = (rf"(?<![^\s=:'\"])(?P<{name}>{re.escape(path)})(?![^\s/:'\"])" for name, path in longest_first)
        self._replaced_part = re.compile("|".join([_SECRET_REFERENCE, *path_patterns]))

    def quote_argument(self, argument: str) -> str:
        parts = []
        position = 0
        for match in self._replaced_part.finditer(argument):
            if match.start() > position:
                parts.append(shlex.quote(argument[position : match.start()]))
            variable = match["secret"] or f"TEST_{match.lastgroup}"
            parts.append(f'"${variable}"')
            position = match.end()
        if position < len(argument) or not argument:
            parts.append(shlex.quote(argument[position:]))
        return "".join(parts)


def render_reproducer(run: RunState, test: Test) -> str:
    """Return the script that runs `test` as `run` did."""
    launch, device_variables = build_invocation(run, test)
    is_poisoned = run.header.settings.poison or run.get_verdict(test).was_poisoned
    if is_poisoned:
        launch = poison_launch(launch, str(STARTUP_MODULE_PATH.with_name(_POISON_LIBRARY_NAME)))
    paths_by_variable = _find_machine_specific_paths(run, test, launch)
    quoter = _ShellQuoter(paths_by_variable | {"SCRATCH": str(STARTUP_MODULE_PATH.parent)})
    variables = {name: value for name, value in launch.env if name != "PWD" and name not in device_variables}
    lines = [
        "#!/bin/sh",
        *(f"# {make_printable(line)}".rstrip() for line in _describe_test(run, test)),
        "",
        *_format_path_defaults(paths_by_variable),
        'TEST_ROOT=$(cd "$TEST_ROOT" && pwd) || exit 2',
        f"cd {quoter.quote_argument(launch.cwd)} || exit 2",
        "TEST_SCRATCH=$(mktemp -d) || exit 2",
        """trap 'rm -rf "$TEST_SCRATCH"' EXIT""",
        'export TEST_TMPDIR="$TEST_SCRATCH/tmp"',
        'mkdir "$TEST_TMPDIR"',
        "",
        *_format_startup_module(launch),
        *_format_poison_files(is_poisoned),
        *_format_exports(variables, quoter),
        *_describe_withheld_variables(run),
        *_format_device_selection(device_variables),
        *_format_commands(run, test, launch, quoter),
        "",
    ]
    return mask_secrets("\n".join(lines))


def _find_machine_specific_paths(run: RunState, test: Test, launch: Launch) -> dict[str, str]:
    """Return the project root of `run` and the interpreters in `launch`, by the variable that overrides each."""
    paths_by_variable = {"ROOT": run.header.cwd}
    for option_name in get_entry_parser(test.kind).runtime_options:
        program = get_field(run.header.settings, option_name)
        if program in launch.argv:
            paths_by_variable[option_name.upper()] = program
    return paths_by_variable


def _format_path_defaults(paths_by_variable: dict[str, str]) -> Iterator[str]:
    yield f"# On another machine, set {' and '.join(f'TEST_{name}' for name in paths_by_variable)}."
    for name, path in paths_by_variable.items():
        default = shlex.quote(path)
        if name != "ROOT":
            default = f"$(command -v {default} || echo {shlex.quote(os.path.basename(path))})"
        yield f'[ -n "$TEST_{name}" ] || TEST_{name}={default}'


def _describe_test(run: RunState, test: Test) -> Iterator[str]:
    """Yield the lines of the script's opening comment, which gives the result of `test` in `run`."""
    verdict = run.get_verdict(test)
    options = test.options
    date = datetime.fromtimestamp(run.header.created, UTC).date()
    outcome = format_outcome_with_cause(verdict.outcome, verdict.result.cause or "")
    yield f"Runs {test.name}"
    yield f"On {date}, with seed {test.seed}, it ended as {outcome}."
    criteria = EntryOptions(pass_regex=options.pass_regex, fail_regex=options.fail_regex, will_fail=options.will_fail)
    sections = {
        "Reason": verdict.result.message,
        "Kernel": verdict.result.kernel_name,
        "Judged by": format_options(criteria),
        "Versions": "\n".join(f"{name} {version}" for name, version in get_versions(run).items()),
        "Kernel log": verdict.result.kernel_log_lines,
    }
    for title, text in sections.items():
        if text:
            yield ""
            yield f"{title}:"
            yield from (f"  {line}" for line in text.splitlines())


def _format_startup_module(launch: Launch) -> Iterator[str]:
    """Yield the commands that write the Python startup module, if `launch` has it on its PYTHONPATH."""
    python_path = dict(launch.env).get("PYTHONPATH") or ""
    if str(STARTUP_MODULE_PATH.parent) in python_path.split(os.pathsep):
        yield _format_file_copy(STARTUP_MODULE_PATH)


def _format_poison_files(is_poisoned: bool) -> Iterator[str]:
    """Yield the commands that write the files that poison memory, if the test `is_poisoned`."""
    if not is_poisoned:
        return
    yield _format_file_copy(POISON_MODULE)
    yield "# This library only calls mallopt(M_PERTURB, 256), so that malloc fills each block with 0xff."
    yield f"""base64 -d > "$TEST_SCRATCH/{_POISON_LIBRARY_NAME}" <<'END'"""
    yield f"{base64.encodebytes(build_host_library()).decode()}END\n"


def _format_file_copy(path: Path) -> str:
    """Return the command that writes a copy of the text file `path` to the scratch directory."""
    return f"""cat > "$TEST_SCRATCH/{path.name}" <<'END'\n{path.read_text()}END\n"""


def _format_exports(variables: dict[str, str | None], quoter: _ShellQuoter) -> Iterator[str]:
    for name, value in variables.items():
        if not (name.isascii() and name.isidentifier()):
            yield f"# It also had the variable {make_printable(name)}, which a shell cannot set."
        elif value is None:
            yield f"unset {name}"
        elif is_secret(name) or name in re.findall(_SECRET_REFERENCE, value):
            yield f"# It also had the secret {name}. Set that yourself if the test needs it."
        else:
            yield f"export {name}={quoter.quote_argument(value)}"


def _describe_withheld_variables(run: RunState) -> list[str]:
    """Return a comment for each variable that the code of `run` names, but whose value was not stored."""
    names = {name for build in run.builds for name in build.withheld_variables or ()}
    return [
        f"# It also had {make_printable(name)}, which may be secret. Set that yourself if the test needs it."
        for name in sorted(names)
    ]


def _format_device_selection(device_variables: dict[str, str | None]) -> Iterator[str]:
    if any(device_variables.values()):
        yield "# The devices that it had, unless you choose others."
    for name, value in device_variables.items():
        if not name.isidentifier():
            continue
        if value is None:
            yield f"unset {name}"
        elif value:
            yield f'[ -n "${name}" ] || export {name}={shlex.quote(value)}'
        else:
            yield f"export {name}="


def _format_commands(run: RunState, test: Test, launch: Launch, quoter: _ShellQuoter) -> list[str]:
    """Return the lines that run `launch`. If `test` may have had a device error in `run`, they run it twice."""
    verdict = run.get_verdict(test)
    arguments = list(launch.argv)
    if verdict.outcome is Outcome.TIMEOUT:
        arguments = ["timeout", "-k", "5", str(math.ceil(verdict.result.duration)), *arguments]
    command = " ".join(map(quoter.quote_argument, arguments))
    if verdict.outcome not in (Outcome.GPU_FAULT, Outcome.ERROR) or run.backend == "cpu":
        return ["", command]
    # Blocking launches can hide a race between streams, so only the second attempt uses them.
    variables = [vendor.blocking_launch_variable for vendor in get_applicable_vendors(run.backend)]
    assignments = " ".join(f"{variable}=1" for variable in variables if variable)
    return [
        "",
        f"{command} || exit",
        "",
        "# A kernel's error can come too late for the test to see it.",
        "echo 'It passed. Trying again with blocking launches.' >&2",
        f"export {assignments}",
        "",
        command,
    ]
