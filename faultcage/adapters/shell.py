"""Shell tests: list lines of the form `NAME $ command`. `shell_results` decides their verdicts."""

import os
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from faultcage.adapters.entry_parser import EntryLine, EntryParser, ParseContext, format_target
from faultcage.adapters.interface import (
    DiscoveredTest,
    Discovery,
    DiscoveryExecutor,
    DiscoveryScope,
    FrameworkAdapter,
    RunContext,
    SchedulingConstraints,
)
from faultcage.adapters.shell_results import find_compiled_program, iterate_tokens, parse_shell_result
from faultcage.model.entries import JSON_STRING, Entry, unquote_name
from faultcage.model.launch import Launch, ProcessExit
from faultcage.model.options import DEFAULT_ENTRY_OPTIONS, EntryOptions
from faultcage.model.records import Result, Test
from faultcage.util.programs import SHELL

_COMMAND_LINE = re.compile(rf'({JSON_STRING}|[^\s"]\S*)\s+\$(?:\s+(.*))?')
_PLAIN_NAME_PATTERN = r"\w[^\s#=]*"
_QUOTED_TEXT_OR_COMMENT = rf"'[^']*'|{JSON_STRING}|\s#.*"
#: A `th -e` command that runs a test function and does not turn its result into an exit status.
_UNCHECKED_TH_COMMAND = re.compile(
    r"(?!.*(?:os\.exit|grep))(?=.*\s-e\s)(?=.*\.test\w*\s*[({'\"])(?:\S+\s+){0,4}?(?:\S*/)?th\s+-.*"
)
#: A program and its arguments, without any shell syntax.
_PLAIN_COMMAND = re.compile(r"[\w./+-]+(?: +[\w./+,:=@%-]+)*", re.A)
_PYTHON_VARIABLE = "FAULTCAGE_PYTHON"


class ShellEntryParser(EntryParser):
    name = "shell"
    has_commands = True

    def parse_entries(self, line: EntryLine, context: ParseContext) -> list[Entry] | None:
        if line.target is not None:
            return None
        options = context.options
        name, command = _COMMAND_LINE.findall(line.text)[0]
        if not command:
            raise ValueError("no command follows the $")
        if "\xa0" in command and "\xa0" in re.sub(_QUOTED_TEXT_OR_COMMENT, "", command):
            raise ValueError("the command holds a no-break space, which the shell does not take for a space")
        if _UNCHECKED_TH_COMMAND.fullmatch(command) and not (options.pass_regex or options.fail_regex):
            raise ValueError("th exits 0 even when its test fails: write the th line by itself, without NAME $")
        if options.junit and options.tap:
            raise ValueError(f"tap cannot be combined with junit={options.junit}: a command has one report")
        if options.reports_cases and (options.pass_regex or options.will_fail):
            raise ValueError("pass_regex and will_fail cannot be combined with junit= or tap, whose cases decide")
        return [build_command_entry(unquote_name(name), command, options)]

    def format_entry(self, entry: Entry) -> str:
        return f"{format_target(entry, _PLAIN_NAME_PATTERN)} $ {entry.command}"

    def create_adapter(self, context: RunContext) -> FrameworkAdapter:
        return ShellAdapter(context)

    def owns_line(self, text: str) -> bool:
        return bool(_COMMAND_LINE.fullmatch(text))

    def is_known_fault(self, text: str, touches_hash: bool, options: EntryOptions, cwd: Path) -> bool | None:
        if match := _COMMAND_LINE.fullmatch(text):
            return bool(match[2])
        return None

    def build_entry(self, test: Test) -> Entry:
        return build_command_entry(test.name, test.target, replace(test.options, name=""))

    def get_language(self, target: str) -> str:
        if re.search(r"\bpy(thon|test)", target):
            return "python"
        return ""


PARSER = ShellEntryParser()


def build_command_entry(name: str, command: str, options: EntryOptions = DEFAULT_ENTRY_OPTIONS) -> Entry:
    """Return the entry for the line `name $ command`."""
    return Entry(PARSER.name, name, options, command)


class ShellAdapter(FrameworkAdapter):
    def discover_tests(self, entries: Sequence[Entry], scope: DiscoveryScope, executor: DiscoveryExecutor) -> Discovery:
        return Discovery([[DiscoveredTest(entry.target, entry.command, entry.target)] for entry in entries], "shell")

    def get_scheduling_constraints(self, test: Test) -> SchedulingConstraints:
        return SchedulingConstraints(may_share_device=False)

    def build_launch(self, test: Test) -> Launch:
        command = test.target
        if _needs_pipefail(command):
            command = f"set -o pipefail; {command}"
        # The shell gets the list's own bytes, whatever the locale.
        argv = (SHELL, "-c", os.fsdecode(command.encode()))
        launch = self.context.create_launch(argv, test.options, {_PYTHON_VARIABLE: sys.executable}, test.seed)
        launch = launch._replace(piped=test.options.piped, traces_shell=SHELL.endswith("bash"), observes_ranks=True)
        if test.options.tap:
            launch = launch._replace(writes_report=True, reports_on_stdout=True, log_report=True)
        elif test.options.junit:
            launch = launch._replace(watched_path=test.options.junit)
        if not _PLAIN_COMMAND.fullmatch(test.target) or "BASH_ENV" in os.environ or "PYTHONPATH=" in test.target:
            return launch

        # A compiled program is started directly, because starting a shell takes longer than many tests.
        program, *arguments = test.target.split()
        path = find_compiled_program(program, launch.cwd, dict(test.options.env).get("PATH"))
        if not path:
            return launch
        if "/" not in program:
            program = path
        return launch._replace(argv=(program, *arguments))

    def build_standalone_launch(self, test: Test) -> Launch:
        launch = self.build_launch(test)
        env = launch.env
        if _PYTHON_VARIABLE not in test.target:
            env = tuple((name, value) for name, value in env if name != _PYTHON_VARIABLE)
        return Launch(launch.argv, launch.cwd, env)

    def parse_result(self, test: Test, process_exit: ProcessExit) -> Result | None:
        if test.reports_cases:
            from faultcage.adapters.shell_cases import parse_harness_result

            return parse_harness_result(test, process_exit, self.context.cwd)
        return parse_shell_result(test, process_exit, self.context.cwd)


def _needs_pipefail(command: str) -> bool:
    """Return True if every pipe in `command` leads to a program that only copies, as in `./test | tee log`.

    Other pipelines keep the shell's rule: `grep -q` or `head` may end its writer by SIGPIPE, which is not a failure.
    """
    if "|" not in command or not SHELL.endswith("bash"):
        return False
    token_pairs = pairwise(iterate_tokens(command))
    readers = {os.path.basename(token) for previous_token, token in token_pairs if previous_token in ("|", "|&")}
    return bool(readers) and readers <= {"tee", "cat", "tail"}
