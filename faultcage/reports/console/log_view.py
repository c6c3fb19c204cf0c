"""One test's log, under a header that gives its result and how it was started."""

import os
import shlex
from collections.abc import Iterator, Mapping

from faultcage.model.records import Test
from faultcage.reports.evidence import escape_control_characters, format_outcome_with_cause
from faultcage.reports.invocation import build_invocation
from faultcage.results.logs import read_log_excerpt
from faultcage.state.run_state import RunState
from faultcage.util.errors import SetupError
from faultcage.util.secrets import is_secret
from faultcage.util.text import format_relative_path, make_printable

#: This exceeds the size of any stored log, so that the excerpt is the entire log.
_MAX_LOG_BYTES = 2**30
_LABEL_WIDTH = 13


def format_log_with_header(run: RunState, test: Test) -> str:
    """Return the log of `test` in `run`, below its header. A field with no value is omitted."""
    header_lines = []
    for label, value in _iterate_header_fields(run, test):
        prefix = f"{label}:"
        for line in value.splitlines():
            header_lines.append(f"{prefix:<{_LABEL_WIDTH}}{make_printable(line)}")
            prefix = ""
    output = "[it has no log]"
    result = run.get_verdict(test).result
    if result.details:
        output = result.details
    elif result.log_path:
        output = read_log_excerpt(os.path.realpath(run.directory), result.log_path, _MAX_LOG_BYTES)
    output = escape_control_characters(output).removesuffix("\n")
    return "\n".join([*header_lines, "", output or "[it printed nothing]"])


def _iterate_header_fields(run: RunState, test: Test) -> Iterator[tuple[str, str]]:
    verdict = run.get_verdict(test)
    result = verdict.result
    yield "test", make_printable(test.name)
    yield "outcome", format_outcome_with_cause(verdict.outcome, result.cause or "")
    yield "reason", "; ".join(filter(None, (result.message, test.reason)))
    yield "kernel", result.kernel_name
    yield "kernel log", result.kernel_log_lines
    if verdict.start:
        yield "run", f"{run.directory.name} on {verdict.start.host}, {result.duration:.2f} s"
    else:
        yield "run", run.directory.name
    yield from _iterate_invocation_fields(run, test)
    yield "seed", str(test.seed)
    if result.log_path:
        yield "log", format_relative_path(run.directory / result.log_path)
    other_attempts = [
        f"{attempt.result.outcome}: {format_relative_path(run.directory / log_path)}"
        for attempt in run.get_attempts(test)
        if attempt.result and (log_path := attempt.result.log_path or attempt.start.log_path) != result.log_path
        if (run.directory / log_path).exists()  # A batch creates no log for a test that it never reached.
    ]
    yield "also ran", "\n".join(other_attempts)


def _iterate_invocation_fields(run: RunState, test: Test) -> Iterator[tuple[str, str]]:
    try:
        launch, device_variables = build_invocation(run, test)
    except SetupError:
        return
    variables = {name: value for name, value in launch.env if name != "PWD" and name not in device_variables}
    yield "command", shlex.join(launch.argv)
    yield "directory", launch.cwd
    yield "environment", f"TEST_TMPDIR=$(mktemp -d) {_format_assignments(variables)}"
    yield "pinning", _format_assignments(device_variables) or "none"


def _format_assignments(variables: Mapping[str, str | None]) -> str:
    """Format `variables` as shell assignments. Omit those that are unset, and mask secrets."""
    assignments = []
    for name, value in variables.items():
        if value is None:
            continue
        if is_secret(name):
            assignments.append(f"{name}=***")
        else:
            assignments.append(f"{name}={shlex.quote(value)}")
    return " ".join(assignments)
