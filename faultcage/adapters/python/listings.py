"""Importing each file, to list its tests and to learn how they can be started."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from faultcage.adapters.interface import DiscoveryExecutor, DiscoveryRequest
from faultcage.adapters.python.launches import LaunchBuilder, LoadSpec, StartPlan
from faultcage.agent.job import LOADED
from faultcage.model.launch import Launch, ProcessExit
from faultcage.model.outcomes import Outcome
from faultcage.model.records import Result
from faultcage.util.text import get_last_line, strip_ansi_escapes

#: Matches where a prefix of a test id ends that an entry may name.
ID_BOUNDARY = re.compile(r"::|\[|\Z")
_PYTEST_ERROR = re.compile(r"(?:ERROR|: error): (?!usage: )(.*)")
#: Collecting more cases than this costs a test's process more than a few milliseconds.
_NARROWING_THRESHOLD = 50


@dataclass
class FileDemand:
    """What the entries that select tests of one file ask of its discovery."""

    timeout_seconds: float = 0.0
    #: As `DiscoveryRequest.max_worker_count`.
    max_worker_count: int = 0


@dataclass
class Listing:
    start_plan: StartPlan
    #: The harness's reply to the listing command.
    reply: dict[str, Any] = field(default_factory=dict)
    #: The ids of the tests that each test, class and parametrized function selects. The empty name selects all.
    test_ids_by_selector: dict[str, list[str]] = field(default_factory=dict)
    #: The result of the file's only row, if it could not be loaded.
    preset_result: Result | None = None
    #: As `ProcessExit.was_reused`.
    was_process_reused: bool = False
    #: Why the loaded file cannot be forked; empty if it can.
    fork_obstacle: str = ""
    #: The duration of the part of the import that each process repeats because of `fork_obstacle`.
    repeated_import_seconds: float = 0.0


def build_listing_request(spec: LoadSpec, launch: Launch, timeout_seconds: float) -> DiscoveryRequest:
    """Return the request that asks the harness `launch` what it finds in `spec`."""
    device_count = spec.options.gpus
    if device_count is None:
        device_count = 1
    return DiscoveryRequest(spec.path, launch, b'{"list": true}', timeout_seconds, device_count)


def classify_load_failure(process_exit: ProcessExit, executor: DiscoveryExecutor) -> Result:
    """Return the result of a file or directory whose process ended with `process_exit` and gave no listing."""
    reply = process_exit.reply or {}
    if "outcome" not in reply:
        result = executor.classify_exit(process_exit, None)
        return replace(result, message=f"at import: {result.message}")
    message = reply["message"]
    if reply.get("reason_in_output"):
        message += f": {_find_error_line(process_exit.output)}".rstrip(": ")
    return executor.classify_exit(process_exit, Result(Outcome(reply["outcome"]), message=message))


def _find_error_line(output: str) -> str:
    if match := _PYTEST_ERROR.search(strip_ansi_escapes(output)):
        return match[1].strip()
    return get_last_line(output)


class FileLister:
    """Lists the files that are the keys of `demands`."""

    def __init__(
        self, launches: LaunchBuilder, demands: Mapping[LoadSpec, FileDemand], executor: DiscoveryExecutor
    ) -> None:
        self._launches = launches
        self._demands = demands
        self._executor = executor

    def list_files(self) -> dict[LoadSpec, Listing]:
        listings = self._request_listings(self._launches.plan_starts(self._demands))
        pytest_specs = [spec for spec, listing in listings.items() if self._needs_pytest(spec, listing)]
        listings |= self._request_listings(self._launches.plan_starts(pytest_specs, requires_pytest=True))
        listings |= self._retry_in_new_processes(listings)
        if self._launches.can_fork:
            listings |= self._retry_without_shared_imports(listings)
        return listings

    def _needs_pytest(self, spec: LoadSpec, listing: Listing) -> bool:
        """Return True if `listing` shows that `spec` must be loaded again, inside a pytest session."""
        source = self._launches.get_source_info(spec)
        if source.uses_pytest and source.calls_pytest and not listing.reply.get("pytest"):
            # It did not reach `pytest.main`, perhaps because its imports depend on a conftest.
            return not listing.preset_result or listing.preset_result.outcome is Outcome.ERROR
        return bool(listing.reply.get("needs_pytest"))

    def _retry_in_new_processes(self, listings: dict[LoadSpec, Listing]) -> dict[LoadSpec, Listing]:
        """Return new listings for the files of `listings` that failed to load where other files had been loaded."""
        plans = {
            spec: listing.start_plan._replace(reuses_process=False)
            for spec, listing in listings.items()
            if listing.was_process_reused and _has_failed(listing)
        }
        return self._request_listings(plans)

    def _retry_without_shared_imports(self, listings: dict[LoadSpec, Listing]) -> dict[LoadSpec, Listing]:
        """Return new listings for the files of `listings` that fail to load only in a fork of a shared server."""
        failed_plans = {}
        for spec, listing in listings.items():
            if _has_failed(listing):
                shares_imports = len(listing.start_plan.shared_import_counts) > 1
                if shares_imports or self._launches.get_pytest_anchor(spec).endswith("/conftest.py"):
                    failed_plans[spec] = listing.start_plan._replace(reuses_process=False)
        unshared_plans = {spec: plan._replace(shared_import_counts=()) for spec, plan in failed_plans.items()}
        unshared_listings = self._request_listings(unshared_plans)
        loaded = {spec: listing for spec, listing in unshared_listings.items() if not listing.preset_result}
        # The fork server is the cause only if the failure repeats under it. An intermittent failure is kept.
        repeated = self._request_listings({spec: failed_plans[spec] for spec in loaded})
        return {spec: listing for spec, listing in loaded.items() if repeated[spec].preset_result}

    def _request_listings(self, plans: dict[LoadSpec, StartPlan]) -> dict[LoadSpec, Listing]:
        """Load each file of `plans` according to its plan, and return its listing."""
        if not plans:
            return {}
        launches = {spec: self._launches.get_file_launch(spec, plan) for spec, plan in plans.items()}
        # Files that share a fork server are listed consecutively.
        specs = sorted(plans, key=lambda spec: (launches[spec].cwd, launches[spec].env, launches[spec].fork_servers))
        requests = [self._build_request(spec, launches[spec]) for spec in specs]
        exits = self._executor.run_requests(requests)
        return {
            spec: self._parse_listing(plans[spec], process_exit)
            for spec, process_exit in zip(specs, exits, strict=True)
        }

    def _build_request(self, spec: LoadSpec, launch: Launch) -> DiscoveryRequest:
        """Return the request that lists the file `spec`, in a process like that of `launch`."""
        demand = self._demands[spec]
        command = {"list_file": spec.path, "module": self._launches.get_source_info(spec).module}
        request = build_listing_request(spec, launch, demand.timeout_seconds)
        return request._replace(command=json.dumps(command).encode(), max_worker_count=demand.max_worker_count)

    def _parse_listing(self, plan: StartPlan, process_exit: ProcessExit) -> Listing:
        """Return the listing in `process_exit`, whose process was started according to `plan`."""
        reply = process_exit.reply or {}
        if reply.get("needs_pytest"):
            return Listing(plan, reply)
        if "tests" not in reply:
            result = classify_load_failure(process_exit, self._executor)
            failure_reply = {"report_session": reply.get("report_session")}
            return Listing(plan, failure_reply, preset_result=result, was_process_reused=process_exit.was_reused)
        working_plan = StartPlan(
            plan.requires_pytest,
            shared_import_counts=plan.shared_import_counts[: reply["shared"]],
            fork_checkpoint=reply.get("fork_at", LOADED),
            narrows_collection=len(reply.get("places", ())) > _NARROWING_THRESHOLD,
        )
        return Listing(
            working_plan,
            reply,
            _index_test_ids(reply["tests"]),
            fork_obstacle=reply.get("obstacle", ""),
            repeated_import_seconds=reply.get("seconds", 0),
        )


def _has_failed(listing: Listing) -> bool:
    result = listing.preset_result
    return result is not None and result.outcome in (Outcome.ERROR, Outcome.CRASH, Outcome.TIMEOUT)


def _index_test_ids(tests: Mapping[str, str]) -> dict[str, list[str]]:
    """Return `Listing.test_ids_by_selector`. `tests` maps each id to the method that it was generated from, if any."""
    test_ids_by_selector = defaultdict(list)
    for test_id, template_name in tests.items():
        selectors = {"", *(test_id[: boundary.start()] for boundary in ID_BOUNDARY.finditer(test_id))}
        if template_name:
            selectors.add(f"{test_id.partition('::')[0]}::{template_name}")
        for selector in selectors:
            test_ids_by_selector[selector].append(test_id)
    return dict(test_ids_by_selector)
