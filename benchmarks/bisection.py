"""Measure the accuracy and cost of the commit search and the order search, on seeded simulations.

The peers' rows appear if they are installed: pip install git_bayesect detect-test-pollution
"""

import argparse
import contextlib
import io
import random
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from statistics import mean
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from faultcage.flaky.bisection_result import BisectionResult
from faultcage.flaky.budget import BudgetExhausted
from faultcage.flaky.commit_search import CommitSearch
from faultcage.flaky.order_search import OrderSearch
from faultcage.flaky.rates import Counts

COMMIT_COUNT = 64
PREDECESSOR_COUNT = 160
#: The cost of one build, in test runs.
BUILD_COST = 20
CONFIDENCE = 0.95
#: The commands' default budget.
MAX_RUNS = 2000


class SearchResult(NamedTuple):
    #: The indexes of the commits or tests that cause the failure, and of those that the search reported.
    expected: tuple[int, ...]
    reported: tuple[int, ...]
    run_count: int
    build_count: int = 0


class SimulatedHistory:
    """Commits on which a test fails at `rate_before` up to a random commit, and at `rate_after` from that one on.

    Commit 0 is always before it. Every change of commit counts as a build, the first included.
    """

    def __init__(self, seed: int, rate_before: float, rate_after: float) -> None:
        self._generator = random.Random(seed)
        self._rate_before = rate_before
        self._rate_after = rate_after
        self._first_bad_commit = self._generator.randint(1, COMMIT_COUNT)
        self._build_count = 0
        self.built_commit: int | None = None
        self.run_count = 0

    def run_test(self, commit: int) -> bool:
        """Run the test at `commit`, and return True if it fails."""
        if commit != self.built_commit:
            self._build_count += 1
            self.built_commit = commit
        self.run_count += 1
        failure_rate = self._rate_before
        if commit >= self._first_bad_commit:
            failure_rate = self._rate_after
        return self._generator.random() < failure_rate

    def create_result(self, reported: tuple[int, ...]) -> SearchResult:
        expected: tuple[int, ...] = ()
        if self._rate_before < self._rate_after:
            expected = (self._first_bad_commit,)
        return SearchResult(expected, reported, self.run_count, self._build_count)


class SimulatedSuite:
    """A test that fails at `polluted_rate` after all of `polluter_count` random tests, and otherwise at `base_rate`."""

    def __init__(self, seed: int, polluter_count: int, base_rate: float, polluted_rate: float) -> None:
        self._generator = random.Random(seed)
        self._base_rate = base_rate
        self._polluted_rate = polluted_rate
        self._polluters = sorted(self._generator.sample(range(PREDECESSOR_COUNT), polluter_count))
        self._run_count = 0

    def run_test(self, predecessors: list[int]) -> bool:
        """Run the test after the tests whose indexes are `predecessors`, and return True if it fails."""
        if self._run_count == MAX_RUNS:
            raise BudgetExhausted
        self._run_count += 1
        failure_rate = self._base_rate
        if set(self._polluters) <= set(predecessors):
            failure_rate = self._polluted_rate
        return self._generator.random() < failure_rate

    def create_result(self, reported: tuple[int, ...]) -> SearchResult:
        return SearchResult(tuple(self._polluters), reported, self._run_count)


def run_commit_search(history: SimulatedHistory) -> SearchResult:
    """Search `history` with faultcage's commit search."""
    parents = [[], *([commit] for commit in range(COMMIT_COUNT))]
    search = CommitSearch(parents, CONFIDENCE)
    while not isinstance(step := search.choose_next_step(history.built_commit, BUILD_COST), BisectionResult):
        if history.run_count == MAX_RUNS:
            return history.create_result(())
        search.record_counts(step, Counts(history.run_test(step), 1))
    return history.create_result(step.cause_indexes)


def run_git_bayesect(history: SimulatedHistory) -> SearchResult:
    """Search `history` with git_bayesect, whose index 0 is the newest commit."""
    from git_bayesect import Bisector

    bisector = Bisector([1.0] * COMMIT_COUNT)
    with np.errstate(all="ignore"):
        while bisector.distribution.max() < CONFIDENCE:
            if history.run_count == MAX_RUNS:
                return history.create_result(())
            index = bisector.select()
            bisector.record(index, history.run_test(COMMIT_COUNT - index))
    return history.create_result((COMMIT_COUNT - int(bisector.distribution.argmax()),))


def run_order_search(suite: SimulatedSuite) -> SearchResult:
    """Search `suite` with faultcage's order search."""
    search = OrderSearch(PREDECESSOR_COUNT, CONFIDENCE, lambda subset: suite.run_test(subset.test_indexes))
    return suite.create_result(search.find_causes().cause_indexes)


def run_detect_test_pollution(suite: SimulatedSuite) -> SearchResult:
    """Search `suite` with the bisection of detect-test-pollution, whose calls of pytest are redirected to `suite`."""
    import detect_test_pollution

    def passes_after_predecessors(_path: str, _test_id: str, predecessors: list[str]) -> bool:
        return not suite.run_test([int(test_id) for test_id in predecessors])

    output = io.StringIO()
    with (
        mock.patch.object(detect_test_pollution, "_passed_with_testlist", passes_after_predecessors),
        contextlib.redirect_stdout(output),
        contextlib.suppress(AssertionError),  # It raises this if the test passes in its final check.
    ):
        detect_test_pollution._bisect(".", "failing", [*map(str, range(PREDECESSOR_COUNT)), "failing"])
    polluter = output.getvalue().partition("the polluting test is: ")[2]
    if not polluter:
        return suite.create_result(())
    return suite.create_result((int(polluter),))


COMMIT_SCENARIOS = {
    "0% to 30%": partial(SimulatedHistory, rate_before=0, rate_after=0.3),
    "5% to 30%": partial(SimulatedHistory, rate_before=0.05, rate_after=0.3),
    "0% to 100%": partial(SimulatedHistory, rate_before=0, rate_after=1),
    "20% throughout": partial(SimulatedHistory, rate_before=0.2, rate_after=0.2),
}
ORDER_SCENARIOS = {
    "one polluter, always": partial(SimulatedSuite, polluter_count=1, base_rate=0, polluted_rate=1),
    "one polluter, 30%": partial(SimulatedSuite, polluter_count=1, base_rate=0, polluted_rate=0.3),
    "two together, 30%": partial(SimulatedSuite, polluter_count=2, base_rate=0, polluted_rate=0.3),
    "one polluter, 5% to 30%": partial(SimulatedSuite, polluter_count=1, base_rate=0.05, polluted_rate=0.3),
    "none, 20% throughout": partial(SimulatedSuite, polluter_count=0, base_rate=0.2, polluted_rate=0.2),
}


def print_rows(
    scenario: str,
    create_simulation: Callable[[int], Any],
    searches: dict[str, Callable[[Any], SearchResult]],
    case_count: int,
) -> None:
    """Print a row of `scenario` for each of `searches`, from `create_simulation` with `case_count` seeds."""
    for search_name, run_search in searches.items():
        results = [run_search(create_simulation(seed)) for seed in range(case_count)]
        right_rate = mean(result.reported == result.expected for result in results)
        wrong_rate = mean(result.reported not in ((), result.expected) for result in results)
        mean_runs = mean(result.run_count for result in results)
        max_runs = max(result.run_count for result in results)
        mean_builds = mean(result.build_count for result in results)
        costs = f"{mean_runs:.0f} | {max_runs} | {mean_builds:.1f} | {mean_runs + BUILD_COST * mean_builds:.0f}"
        print(f"| {scenario} | {search_name} | {right_rate:.1%} | {wrong_rate:.1%} | {costs} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("search", nargs="?", choices=["commits", "order"], help="default: both")
    parser.add_argument("--cases", type=int, default=300, help="the number of seeds for each row")
    options = parser.parse_args()
    print("| scenario | search | right | wrong | mean runs | max runs | mean builds | cost |")
    if options.search != "order":
        for scenario, create_history in COMMIT_SCENARIOS.items():
            commit_searches = {"faultcage": run_commit_search}
            # git_bayesect assumes that a bad commit exists, and uses the whole budget if none does.
            if find_spec("git_bayesect") and scenario != "20% throughout":
                commit_searches["git_bayesect"] = run_git_bayesect
            print_rows(scenario, create_history, commit_searches, options.cases)
    if options.search != "commits":
        order_searches = {"faultcage": run_order_search}
        if find_spec("detect_test_pollution"):
            order_searches["detect-test-pollution"] = run_detect_test_pollution
        for scenario, create_suite in ORDER_SCENARIOS.items():
            print_rows(scenario, create_suite, order_searches, options.cases)


if __name__ == "__main__":
    main()
