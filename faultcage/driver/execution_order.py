"""The scheduling data of each test, from its adapter and from earlier runs, and the order in which tests start."""

import csv
import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from faultcage.adapters.interface import FrameworkAdapter, RunContext, SchedulingConstraints, WorkerSupport
from faultcage.devices.vendors.registry import get_backend_names
from faultcage.model.options import EntryOptions
from faultcage.model.records import Test
from faultcage.policy.messages import ResourceRequirements, ScheduledTest
from faultcage.results.journal import read_header
from faultcage.results.store import list_run_directories
from faultcage.results.table import CSV, escape_spreadsheet_text
from faultcage.state.run_state import RunState
from faultcage.util.errors import SetupError

_MAX_CONSULTED_RUNS = 10

#: The fork servers of a test, outermost first, or else a value that no other test has.
type _ServerChain = tuple[Hashable, ...]

#: Equal requirements share one object, since a run may have very many tests.
_get_requirements = cache(ResourceRequirements)


class PastCost(NamedTuple):
    """What a test took in an earlier run."""

    seconds: float
    device_memory_mb: int | None


def read_past_costs(run: RunState) -> dict[str, PastCost]:
    """Return the cost of each test, by its name as the CSV spells it, from the latest runs of the list of `run`."""
    costs: dict[str, PastCost] = {}
    for run_directory in list_run_directories(run.directory.parent)[:_MAX_CONSULTED_RUNS]:
        try:
            if not (run_directory / CSV).exists():
                continue
            header = read_header(run_directory)
            if header.list_path != run.header.list_path:
                continue
            for name, cost in _read_costs(run_directory / CSV):
                costs.setdefault(name, cost)
        except OSError, ValueError, LookupError, csv.Error, SetupError:
            # History only makes a run faster, so an unreadable run is skipped.
            continue
        if not header.partial_reason:
            break
    return costs


def build_scheduled_tests(
    tests: Sequence[Test],
    adapters: Mapping[str, FrameworkAdapter],
    context: RunContext,
    past_costs: Mapping[str, PastCost],
    longest_first: bool = False,
) -> list[ScheduledTest]:
    """Return `tests` with their scheduling data, keeping those that share a fork server together.

    With `longest_first` they are ordered by their `past_costs`, and otherwise as in `tests`.
    """
    items_by_chain: dict[_ServerChain, list[ScheduledTest]] = {}
    for test in tests:
        item, chain = _build_scheduled_test(test, adapters[test.kind], context)
        item.memory_mb = test.options.memory
        if past_costs and (cost := past_costs.get(escape_spreadsheet_text(test.name))):
            item.expected_seconds = cost.seconds
            item.memory_mb = item.memory_mb or cost.device_memory_mb
        items_by_chain.setdefault(chain, []).append(item)
    if longest_first and past_costs:
        # A test that has never run may be the longest of all.
        items_by_chain = _sort_longest_first(items_by_chain, max(cost.seconds for cost in past_costs.values()))
    return [item for chain in _group_by_prefix(list(items_by_chain)) for item in items_by_chain[chain]]


def _read_costs(csv_path: Path) -> Iterator[tuple[str, PastCost]]:
    """Yield the name and the cost of each test that has a duration in the file `csv_path`."""
    with csv_path.open(newline="", encoding="utf-8") as csv_file:
        for row in csv.DictReader(csv_file):
            if row["duration_s"]:
                device_memory_mb = int(row.get("device_memory_mb") or 0) or None
                yield row["test"], PastCost(float(row["duration_s"]), device_memory_mb)


def _sort_longest_first(
    items_by_chain: dict[_ServerChain, list[ScheduledTest]], default_seconds: float
) -> dict[_ServerChain, list[ScheduledTest]]:
    """Sort the tests of each chain, and then the chains. A test that has never run counts as `default_seconds`."""

    def get_sort_key(item: ScheduledTest) -> float:
        if item.expected_seconds is None:
            return -default_seconds
        return -item.expected_seconds

    for items in items_by_chain.values():
        items.sort(key=get_sort_key)
    return dict(sorted(items_by_chain.items(), key=lambda pair: get_sort_key(pair[1][0])))


def _group_by_prefix(chains: list[_ServerChain]) -> list[_ServerChain]:
    """Move each of `chains` next to the first that begins as it does, so that no shared fork server loads twice."""
    ranks_by_prefix: dict[_ServerChain, int] = {}

    def rank_prefixes(chain: _ServerChain) -> list[int]:
        prefixes = (chain[:length] for length in range(1, len(chain) + 1))
        return [ranks_by_prefix.setdefault(prefix, len(ranks_by_prefix)) for prefix in prefixes]

    return sorted(chains, key=rank_prefixes)


def _build_scheduled_test(
    test: Test, adapter: FrameworkAdapter, context: RunContext
) -> tuple[ScheduledTest, _ServerChain]:
    """Return `test` with the scheduling data that `adapter` provides, and its chain of fork servers."""
    options = test.options
    constraints = adapter.get_scheduling_constraints(test)
    item = ScheduledTest(test, _build_requirements(options, constraints), fork_group=constraints.fork_group)
    if constraints.runs_in_worker(context.settings.isolation) and not (options.nobundle or options.alone):
        item.runs_in_worker = True
        item.affinity_key = (constraints.worker_key, options.streams)
        item.is_batch = constraints.is_batch
        item.scope = constraints.scope
        item.shard_count = options.get_shard_count(get_backend_names(context.backend or "cpu"))
    if constraints.worker_support is WorkerSupport.NEVER or constraints.is_batch:
        return item, (test.index,)
    launch = adapter.build_launch(test)
    if not launch.fork_servers:
        return item, (test.index,)
    item.affinity_key = item.affinity_key or (launch, options.streams)
    return item, tuple((argv, launch.cwd, launch.env) for argv in launch.fork_servers)


def _build_requirements(options: EntryOptions, constraints: SchedulingConstraints) -> ResourceRequirements:
    """Return the requirements of a test with `options` and `constraints`."""
    min_device_count = 1
    preferred_device_count = constraints.preferred_device_count
    if options.gpus is not None:
        min_device_count = options.gpus
        preferred_device_count = options.gpus
    locks = options.lock
    if options.junit:
        # Two commands that write one report at the same time could each be judged by the other's.
        locks += (f"junit={os.path.normpath(os.path.join(options.dir, options.junit))}",)
    return _get_requirements(
        min_device_count,
        preferred_device_count,
        exclusive_host=options.alone,
        can_share_device=constraints.may_share_device,
        locks=locks,
    )
