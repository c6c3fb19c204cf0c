"""The verdict of a shell test, from its exit status, its output and its entry's options."""

import contextlib
import os
import re
import shlex
import shutil
import signal
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from faultcage.adapters.native.binaries import is_compiled
from faultcage.adapters.registry import iterate_entry_parsers
from faultcage.model.launch import ProcessExit, ShellCrash
from faultcage.model.options import EntryOptions
from faultcage.model.outcomes import Outcome
from faultcage.model.patterns import Pattern, PatternTimeoutError
from faultcage.model.records import Result, Test
from faultcage.results.groups.error_lines import find_error_line
from faultcage.util.programs import CANNOT_EXECUTE_STATUSES, SHELL
from faultcage.util.text import get_last_line, strip_ansi_escapes

if TYPE_CHECKING:
    from faultcage.adapters.shell_crashes import ShellSource

#: Programs that the shell has its own versions of, which behave differently.
_BUILTINS = frozenset({"cd", "command", "echo", "kill", "printf", "pwd", "read", "test", "time", "ulimit", "wait"})
#: A shell whose command is killed exits with 128 plus the signal number.
_SIGNAL_NAMES_BY_STATUS = {
    128 + signal.Signals[name]: name
    for name in ("SIGILL", "SIGTRAP", "SIGABRT", "SIGBUS", "SIGFPE", "SIGKILL", "SIGSEGV", "SIGTERM", "SIGSYS")
}
#: What a shell, a launcher or the loader prints when a command is killed or cannot start.
_TERMINATION_MESSAGE = re.compile(
    r"Illegal instruction|Trace/breakpoint|Aborted|Bus error|Floating point exception|Killed|Segmentation fault|"
    r"Terminated|Bad system call|core dumped|dumped core|: line \d+: |not found|No such file|Permission denied|"
    r"cannot execute|while loading shared|symbol lookup error"
)
#: What the test's bash prints, in any language, about a job that a signal ended: each process's pid, state and command.
_JOB_REPORT = re.compile(rf"{re.escape(SHELL)}: [^\d\n]{{1,20}}\d+: +\d+ (\D.*(?:\n +\d+ .* \| .*)*)")


def parse_shell_result(
    test: Test, process_exit: ProcessExit, run_cwd: Path, ignores_status: bool = False
) -> Result | None:
    """Return the result of the shell test `test`, or None if its shell was killed. `run_cwd` is the run's directory.

    With `ignores_status`, an exit status that indicates no crash, skip or start-up error is not a failure.
    """
    status = process_exit.exit_code
    if status is None:
        return None
    if status not in _SIGNAL_NAMES_BY_STATUS and (crash := _find_unchecked_crash(test, process_exit)):
        return crash

    result = None
    if status == test.options.skip_code or status in _SIGNAL_NAMES_BY_STATUS or status in CANNOT_EXECUTE_STATUSES:
        result = _interpret_reserved_status(test, status, process_exit, _find_last_program(test, run_cwd))
    elif status == 0 and process_exit.output:
        result = _find_framework_result("", process_exit)
        if result and result.outcome is Outcome.FAIL:
            result = None
    if ignores_status:
        process_exit = process_exit._replace(exit_code=0)
    return result or _apply_result_options(test.options, process_exit)


def iterate_tokens(command: str) -> Iterator[str]:
    """Yield the words and operators of `command`, up to any syntax error."""
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    with contextlib.suppress(ValueError):
        yield from lexer


@lru_cache(maxsize=4096)
def find_compiled_program(program: str, cwd: str, search_path: str | None) -> str:
    """Return the absolute path of the ELF file that a shell in `cwd` runs for `program`, or an empty string."""
    if program in _BUILTINS:
        return ""
    path = os.path.join(cwd, program)
    if "/" not in program:
        path = shutil.which(program, path=search_path) or ""
    if os.path.isabs(path) and is_compiled(path):
        return path
    return ""


def _interpret_reserved_status(test: Test, status: int, process_exit: ProcessExit, program: str) -> Result | None:
    """Return the skip, crash or start-up error that `status` indicates, or None if it is an ordinary exit status.

    `program` is the compiled program that the command ran last, if any.
    """
    if framework_result := _find_framework_result(program, process_exit):
        is_failure_count = framework_result.outcome is Outcome.FAIL
        if status == 0 and not is_failure_count:
            return framework_result
    else:
        is_failure_count = False
    if status == test.options.skip_code and not is_failure_count:
        return Result(Outcome.SKIP, message=get_last_line(process_exit.output) or f"exited with status {status}")

    # A compiled program returned 139 or 127 itself, unless a termination message was printed or may be redirected.
    redirects_stderr = re.search(r"[2&]>", test.target)
    is_program_status = is_failure_count or (program and not redirects_stderr)
    if is_program_status and not _TERMINATION_MESSAGE.search(process_exit.output[-2000:]):
        return None
    if signal_name := _SIGNAL_NAMES_BY_STATUS.get(status):
        return Result(Outcome.CRASH, message=f"its command was killed by {signal_name}", signal=signal_name)
    if status in CANNOT_EXECUTE_STATUSES:
        return Result(Outcome.ERROR, message=_describe_exit(process_exit), unreached=True)
    return None


def _find_framework_result(program: str, process_exit: ProcessExit) -> Result | None:
    """Return the first result that a test framework derives from `process_exit`, the exit of `program`."""
    for parser in iterate_entry_parsers():
        if result := parser.interpret_command_exit(program, process_exit):
            return result
    return None


def _find_last_program(test: Test, run_cwd: Path) -> str:
    """Return the path of the compiled program that the command of `test` runs last, or an empty string."""
    program = ""
    for token in iterate_tokens(test.target):
        if token in (";", "&&", "||", "|"):
            program = ""
        elif not (program or token in ("exec", "env") or re.match(r"\w+=", token)):
            program = token
    return find_compiled_program(program, str(run_cwd / test.options.dir), dict(test.options.env).get("PATH"))


def _find_unchecked_crash(test: Test, process_exit: ProcessExit) -> Result | None:
    """Return the result for a crash that the command of `test` continued after, as in `./test; echo done`."""
    if test.options.pass_regex:  # As in CTest, the pattern replaces every exit status.
        return None
    # Bash's own reports cover the processes that could not be traced.
    for crash in process_exit.shell_crashes or _parse_job_reports(test.target, process_exit.output):
        source = _parse_source(crash.shell_source)
        if source.checks_status_of(crash.argv):
            continue
        # A tracer never sees the sender of SIGKILL, nor that of a SIGTERM that goes to an untraced thread.
        is_sender_unknown = crash.signal in ("SIGKILL", "SIGTERM") or not process_exit.shell_crashes
        if is_sender_unknown and (source.sends_signals() or _parse_source(test.target).sends_signals()):
            continue
        command = shlex.join(crash.argv) or "a subshell"
        message = f"{command} was killed by {crash.signal or 'a signal'}, and its exit status was not checked"
        return Result(Outcome.CRASH, message=message, signal=crash.signal)
    return None


@lru_cache(maxsize=16)
def _parse_source(source: str) -> ShellSource:
    from faultcage.adapters.shell_crashes import ShellSource

    return ShellSource(source)


def _parse_job_reports(source: str, output: str) -> Iterator[ShellCrash]:
    """Yield each crash that bash reports in `output` while it runs `source`."""
    for report in _JOB_REPORT.findall(output):
        signal_names = (
            name for status, name in _SIGNAL_NAMES_BY_STATUS.items() if str(signal.strsignal(status - 128)) in report
        )
        command = re.split(r" {2,}|\(core dumped\)", report, maxsplit=1)[-1]
        yield ShellCrash(next(signal_names, ""), tuple(iterate_tokens(command)), source)


def _apply_result_options(options: EntryOptions, process_exit: ProcessExit) -> Result:
    """Return the result that the patterns and `will_fail` in `options` give for `process_exit`."""
    try:
        if skip_match := _search_output(options.skip_regex, options, process_exit):
            return Result(Outcome.SKIP, message=skip_match)
        failure_message = _describe_failure(options, process_exit)
    except PatternTimeoutError as error:
        return Result(Outcome.ERROR, message=str(error), unreached=True)

    # A match in the dropped part of the output could reverse the verdict.
    reversing_patterns = options.pass_regex if failure_message else options.fail_regex
    if process_exit.output_truncated and reversing_patterns:
        return Result(Outcome.ERROR, message="it printed more than a log keeps, so its patterns cannot be checked")
    if options.will_fail and not failure_message:
        return Result(Outcome.FAIL, message="it succeeded, and will_fail says that it must not")
    if failure_message and not options.will_fail:
        return Result(Outcome.FAIL, message=failure_message)
    return Result(Outcome.PASS)


def _describe_failure(options: EntryOptions, process_exit: ProcessExit) -> str:
    """Return why `process_exit` is a failure under `options`, or an empty string if it is not."""
    if fail_match := _search_output(options.fail_regex, options, process_exit):
        return f"its output has {fail_match}"
    if options.pass_regex:  # As in CTest, the pattern replaces the exit status.
        if not _search_output(options.pass_regex, options, process_exit):
            return "its output does not match pass_regex"
    elif process_exit.exit_code:
        return _describe_exit(process_exit)
    return ""


def _describe_exit(process_exit: ProcessExit) -> str:
    return f"exited with status {process_exit.exit_code}: {find_error_line(process_exit.output)}".removesuffix(": ")


def _search_output(patterns: Sequence[str], options: EntryOptions, process_exit: ProcessExit) -> str:
    """Return the first match of `patterns` in the output of `process_exit`, quoted, or an empty string."""
    if not patterns:
        return ""
    text = process_exit.output
    if not options.piped:  # Programs colour what they print to a terminal.
        text = strip_ansi_escapes(text)
    text = text.replace("\r\n", "\n")
    if text and not text.endswith("\n"):
        text += "\n"  # As in CTest, whose patterns see every line terminated.
    for pattern in patterns:
        # A leading .* does not change the result, and makes a failing search take quadratic time.
        trimmed_pattern = re.sub(r"^\^?\.\*[?+]?", "", pattern)
        if span := Pattern(re.compile(trimmed_pattern, re.S), "its pattern").search(text):
            return repr(text[slice(*span)][:200])
    return ""
