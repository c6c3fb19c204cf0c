"""Python tests: unittest, absltest and pytest, run by `faultcage.agent` in the user's interpreter."""

import json
from collections.abc import Hashable, Sequence

from faultcage.adapters.interface import (
    Discovery,
    DiscoveryExecutor,
    DiscoveryScope,
    FrameworkAdapter,
    RunContext,
    SchedulingConstraints,
    WorkerSupport,
    parse_harness_reply,
)
from faultcage.adapters.python.discovery import PythonDiscovery
from faultcage.adapters.python.hints import parse_start_plan
from faultcage.adapters.python.launches import LaunchBuilder, LoadSpec
from faultcage.adapters.python.standalone_command import build_standalone_launch
from faultcage.agent.job import LOADED
from faultcage.agent.protocol import Command, TestLocation
from faultcage.model.entries import Entry
from faultcage.model.launch import Launch, ProcessExit
from faultcage.model.records import Result, Test


class PythonAdapter(FrameworkAdapter):
    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._launches = LaunchBuilder(context)

    def discover_tests(self, entries: Sequence[Entry], scope: DiscoveryScope, executor: DiscoveryExecutor) -> Discovery:
        return PythonDiscovery(self, self._launches, entries, scope, executor).build_result()

    def get_scheduling_constraints(self, test: Test) -> SchedulingConstraints:
        file_name, _, test_id = test.target.partition("::")
        class_names = test_id.partition("[")[0].split("::")[:-1]
        forks_when_loaded = parse_start_plan(test.hints or {}).fork_checkpoint == LOADED
        return SchedulingConstraints(
            WorkerSupport.BY_DEFAULT,
            self._get_worker_key(test),
            scope=(file_name, *class_names),
            fork_group=file_name,
            loads_without_device=forks_when_loaded and bool(self.build_launch(test).fork_servers),
        )

    def build_launch(self, test: Test) -> Launch:
        return self._launches.get_file_launch(self._create_load_spec(test), parse_start_plan(test.hints or {}))

    def build_worker_launch(self, test: Test) -> Launch:
        plan = parse_start_plan(test.hints or {})._replace(narrows_collection=False)
        return self._launches.get_file_launch(self._create_load_spec(test), plan)

    def build_standalone_launch(self, test: Test) -> Launch:
        return build_standalone_launch(self.context, test)

    def parse_result(self, test: Test, process_exit: ProcessExit) -> Result | None:
        return parse_harness_reply(process_exit)

    def build_harness_command(self, test: Test, next_test: Test | None = None) -> bytes:
        hints = test.hints or {}
        command = Command(
            self._locate_test(test),
            module=hints.get("module", ""),
            case_position=hints.get("place"),
            suite_run_count=hints.get("suite_run_count", 1),
            expects_accelerator=self.context.backend not in ("", "cpu") and test.options.gpus != 0,
        )
        if next_test:
            command = command._replace(next_test=self._locate_test(next_test))
        return json.dumps(command.to_message()).encode()

    def get_declared_timeout(self, test: Test) -> float | None:
        return (test.hints or {}).get("timeout")

    def _locate_test(self, test: Test) -> TestLocation:
        hints = test.hints or {}
        file = self._create_load_spec(test).path
        if suite_run := hints.get("suite_run"):
            return TestLocation(file, suite_run["test"], hints.get("identity"), suite_run["index"])
        return TestLocation(file, test.target.partition("::")[2], hints.get("identity"))

    def _get_worker_key(self, test: Test) -> Hashable:
        hints = test.hints or {}
        suite_run_index = hints.get("suite_run", {}).get("index", 0)
        if self.context.settings.isolation in ("process", "cold"):
            return self.build_launch(test), suite_run_index
        requires_pytest = parse_start_plan(hints).requires_pytest
        file_key = self._launches.get_worker_key(self._create_load_spec(test), requires_pytest, suite_run_index)
        # A worker starts each test from the state that its first file left the random generators in.
        return file_key, hints.get("random_state")

    def _create_load_spec(self, test: Test) -> LoadSpec:
        plugins_only = (test.hints or {}).get("plugins_only", False)
        return self._launches.create_load_spec(test.target.partition("::")[0], test.options, test.seed, plugins_only)
