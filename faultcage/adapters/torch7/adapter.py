"""Torch7 tests, which `harness.lua` runs under a real `th` or the embedded one."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from faultcage.adapters.interface import (
    DiscoveredTest,
    Discovery,
    DiscoveryExecutor,
    DiscoveryRequest,
    DiscoveryScope,
    FrameworkAdapter,
    RunContext,
    SchedulingConstraints,
    WorkerSupport,
    build_missing_test_result,
    parse_harness_reply,
)
from faultcage.adapters.torch7.interpreter_selection import needs_th
from faultcage.model.entries import Entry
from faultcage.model.launch import Launch, ProcessExit, build_module_command
from faultcage.model.options import EntryOptions
from faultcage.model.outcomes import Outcome
from faultcage.model.records import Result, Test
from faultcage.model.settings import EMBEDDED
from faultcage.util.errors import SetupError
from faultcage.util.text import format_name_list, strip_ansi_escapes

_HARNESS_PATH = str(Path(__file__).with_name("harness.lua"))
_ASCII_PUNCTUATION = re.compile(r"[!-/:-@\[-`{-~]")

#: The test names of one library, as an ordered set.
type TestNames = dict[str, None]


class Torch7Adapter(FrameworkAdapter):
    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._th = context.settings.th or "th"
        self._get_harness_launch = cache(self._build_harness_launch)
        self._runtime = EMBEDDED if self._th == EMBEDDED else "th"

    def discover_tests(self, entries: Sequence[Entry], scope: DiscoveryScope, executor: DiscoveryExecutor) -> Discovery:
        options_by_launch = {
            self._get_harness_launch(entry.options): entry.options for entry in entries if needs_th(entry, scope)
        }
        requests = [DiscoveryRequest(options.lib, launch, b"list") for launch, options in options_by_launch.items()]
        names_by_launch: dict[Launch, TestNames] = {}
        names_by_function: dict[tuple[str, str], TestNames] = {}
        for request, process_exit in zip(requests, executor.run_requests(requests), strict=True):
            options = options_by_launch[request.launch]
            listed_names = self._parse_test_names(options, process_exit, executor)
            names_by_launch[request.launch] = listed_names
            names_by_function[options.lib, options.call] = listed_names

        tests_by_entry = []
        for entry in entries:
            names = None
            if names_by_launch:
                names = names_by_launch.get(self._get_harness_launch(entry.options))
                names = names or names_by_function.get((entry.options.lib, entry.options.call))
            tests_by_entry.append(self._find_tests(entry, names))
        discovery = Discovery(tests_by_entry, self._runtime)
        if not scope.selected_names:
            discovery.notes = _describe_omitted_tests(tests_by_entry, names_by_function)
        return discovery

    def get_scheduling_constraints(self, test: Test) -> SchedulingConstraints:
        # Half of upstream's cutorch tests make more assertions when they see a second device.
        device_count = 1 if test.runtime == EMBEDDED else 2
        worker_key = self.build_launch(test)
        return SchedulingConstraints(WorkerSupport.ON_REQUEST, worker_key, preferred_device_count=device_count)

    def build_launch(self, test: Test) -> Launch:
        return self._get_harness_launch(test.options)

    def build_standalone_launch(self, test: Test) -> Launch:
        options = test.options
        pattern = _format_lua_string("^" + _ASCII_PUNCTUATION.sub(r"%\g<0>", test.target) + "$")
        library = f"(_G['{options.lib}'] or require '{options.lib}')"
        # Without os.exit, th exits with 0 when a test fails.
        code = (
            f"torch.manualSeed({test.seed}); "
            f"os.exit(xpcall(function() {library}.{options.call}({pattern}, {test.seed}) end, print) and 0 or 1)"
        )
        arguments = [*(f"-l{name}" for name in options.require), "-e", code]
        if self._th == EMBEDDED:
            harness_launch = self.build_launch(test)
            return Launch(("faultcage-th", *arguments), harness_launch.cwd, harness_launch.env)
        return self.context.create_launch((self._th, *arguments), options, {})

    def parse_result(self, test: Test, process_exit: ProcessExit) -> Result | None:
        result = parse_harness_reply(process_exit)
        if result:
            message = result.message.removeprefix(f"{test.target}\n").removeprefix(" Function call failed\n")
            lines = message.partition("stack traceback:")[0].strip().splitlines()
            result.message = "; ".join(filter(None, lines))
        return result

    def build_harness_command(self, test: Test, next_test: Test | None = None) -> bytes:
        return f"run {test.seed} {test.target.encode(errors='replace').hex()}".encode()

    def _build_harness_launch(self, options: EntryOptions) -> Launch:
        """Return the launch of the harness for the library in `options`."""
        arguments = (_HARNESS_PATH, options.lib, options.call, *options.require)
        # A real th gets the variables too, because it may be a link to the embedded one.
        env = {"FAULTCAGE_TH_DEVICE": "gpu"}
        if self.context.backend in ("", "cpu") or options.gpus == 0:
            env["FAULTCAGE_TH_DEVICE"] = "cpu"
        if options.suite:
            env["FAULTCAGE_TH_SUITE"] = str(self.context.cwd / options.suite)
        if self._th != EMBEDDED:
            return self.context.create_launch((self._th, *arguments), options, env, harness=True)
        argv = (*build_module_command("faultcage.embedded.th"), *arguments)
        fork_server = build_module_command("faultcage.adapters.torch7.fork_server")
        return self.context.create_launch(argv, options, env, harness=True, parents=(fork_server,))

    def _parse_test_names(
        self, options: EntryOptions, process_exit: ProcessExit, executor: DiscoveryExecutor
    ) -> TestNames:
        """Return the sorted test names in `process_exit`. Raise SetupError if the library could not be loaded."""
        reply = process_exit.reply or {}
        if "names" not in reply:
            message = reply.get("message")
            if not message:
                message = f"{executor.classify_exit(process_exit, None).message}\n{process_exit.output[-2000:]}"
            program = "The embedded th" if self._th == EMBEDDED else self._th
            details = strip_ansi_escapes(message).strip()
            raise SetupError(f"{program} cannot load the tests of {options.lib}:\n{details}")
        if reply["embedded"]:
            self._runtime = EMBEDDED
        elif options.suite:
            raise SetupError(f"suite={options.suite} is for --th embedded; {self._th} runs its own {options.lib}.test.")
        return dict.fromkeys(sorted(reply["names"]))

    def _find_tests(self, entry: Entry, names: TestNames | None) -> list[DiscoveredTest]:
        """Return the tests of `entry` among its library's `names`, which is None if the run does not load it."""
        library = entry.options.lib
        is_loaded = names is not None
        if not entry.target:
            if names:
                return [DiscoveredTest(name, name, (library, name)) for name in names]
            function_name = f"{library}.{entry.options.call}"
            error = Result(Outcome.ERROR, message=f"{function_name} has no tests")
            return [DiscoveredTest(function_name, "", function_name, preset_result=error, is_missing=is_loaded)]

        test = DiscoveredTest(entry.target, entry.target, (library, entry.target), specificity=1)
        if names and entry.target in names:
            return [test]
        test.is_missing = is_loaded or entry.is_tentative
        message = f"{library} has no test {entry.target}"
        if entry.is_tentative:
            # A commented name is usually prose, and must not use up the suggestions.
            test.preset_result = build_missing_test_result(message, entry.target, ())
        else:
            test.preset_result = self.report_missing_test(message, entry.target, names or ())
        return [test]


def _describe_omitted_tests(
    tests_by_entry: list[list[DiscoveredTest]], names_by_function: dict[tuple[str, str], TestNames]
) -> list[str]:
    """Return a note for each library in `names_by_function` that has tests which are not in `tests_by_entry`."""
    listed_keys = {test.key for tests in tests_by_entry for test in tests}
    notes = []
    for (library, _), names in names_by_function.items():
        if omitted_names := [name for name in names if (library, name) not in listed_keys]:
            notes.append(f"The list omits {len(omitted_names)} of {library}'s tests: {format_name_list(omitted_names)}")
    return notes


def _format_lua_string(text: str) -> str:
    return "'" + re.sub(r"['\\\x00-\x1f]", lambda match: f"\\{ord(match[0]):03}", text) + "'"
