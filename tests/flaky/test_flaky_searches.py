"""The searches and the statistics, on simulated tests."""

import random

import pytest

from faultcage.flaky.bisection_result import BisectionResult, BisectionStatus
from faultcage.flaky.budget import BudgetExhausted
from faultcage.flaky.commit_search import CommitSearch
from faultcage.flaky.diagnosis import FlakeKind, diagnose_failures
from faultcage.flaky.order_search import OrderSearch
from faultcage.flaky.rates import Counts, compute_increase_probability, compute_interval
from faultcage.flaky.samples import RunConditions, Sample


def test_intervals_agree_with_published_values():
    assert compute_interval(Counts(0, 100), 0.95) == pytest.approx((0, 0.0295), abs=1e-4)
    assert compute_interval(Counts(100, 100), 0.95) == pytest.approx((0.9705, 1), abs=1e-4)
    assert compute_interval(Counts(81, 263), 0.95) == pytest.approx((0.2553, 0.3662), abs=1e-4)


def test_increase_probability_is_low_for_equal_or_falling_rates():
    assert compute_increase_probability(Counts(), Counts()) == pytest.approx(0.5)
    assert compute_increase_probability(Counts(0, 50), Counts(15, 50)) > 0.99
    assert compute_increase_probability(Counts(15, 50), Counts(0, 50)) < 0.01
    assert compute_increase_probability(Counts(20_000, 100_000), Counts(20_000, 100_000)) < 0.01


def bisect_order(get_failure_rate, count=160, seed=0, budget=3000):
    rng, subsets = random.Random(seed), []

    def run_subset(subset):
        if len(subsets) == budget:
            raise BudgetExhausted
        subsets.append(subset)
        return rng.random() < get_failure_rate(set(subset.test_indexes))

    return OrderSearch(count, 0.95, run_subset).find_causes(), len(subsets)


def test_deterministic_polluter_at_any_index_is_found_within_25_runs():
    for polluter in range(160):
        result, run_count = bisect_order(lambda executed: polluter in executed)  # noqa: B023
        assert (result.cause_indexes, run_count <= 25, result.confidence >= 0.95) == ((polluter,), True, True)


@pytest.mark.parametrize("polluters", [(0,), (159,), (0, 1), (17, 140), (3, 4, 90)])
def test_jointly_required_intermittent_polluters_are_all_found(polluters):
    result, _ = bisect_order(lambda executed: 0.3 if executed.issuperset(polluters) else 0)
    assert result.cause_indexes == polluters


@pytest.mark.parametrize("seed", range(5))
def test_one_polluter_is_reported_if_several_are_sufficient(seed):
    polluters = {20, 21, 70, 100, 150}
    result, _ = bisect_order(lambda executed: 1 - 0.7 ** len(executed & polluters), seed=seed)
    assert len(result.cause_indexes) == 1 and result.cause_indexes[0] in polluters


@pytest.mark.parametrize("rate", [0, 0.2, 1])
def test_no_cause_is_reported_if_the_target_fails_as_often_alone(rate):
    assert bisect_order(lambda _: rate)[0] == BisectionResult(BisectionStatus.NO_DIFFERENCE)


def test_persistent_state_is_not_attributed_to_a_later_subset():
    all_executed = set()

    def compute_failure_rate(executed):
        all_executed.update(executed)
        return float(50 in all_executed)

    result, _ = bisect_order(compute_failure_rate)
    assert result == BisectionResult(BisectionStatus.STATE_PERSISTS)


def test_exhausted_budget_gives_candidates_and_no_cause():
    result, _ = bisect_order(lambda executed: 50 in executed, budget=10)
    candidate_indexes = [test for test, _ in result.candidates]
    assert (result.status, result.cause_indexes) == (BisectionStatus.OUT_OF_BUDGET, ())
    assert 50 in candidate_indexes and len(candidate_indexes) < 80


def build_linear_history(count):
    return [[], *([commit] for commit in range(count))]


def bisect_commits(parents, causing_commit, rate_before=0.0, rate_after=0.3, broken=(), seed=0, build_cost=20):
    has_cause = []
    for commit, commit_parents in enumerate(parents):
        has_cause.append(commit == causing_commit or any(has_cause[parent] for parent in commit_parents))
    search, rng, built_commit, build_count = CommitSearch(parents, 0.95), random.Random(seed), None, 0
    for _ in range(3000):
        if isinstance(step := search.choose_next_step(built_commit, build_cost), BisectionResult):
            return step, build_count
        if step != built_commit:
            build_count += 1
            built_commit = step
        if step in broken:
            search.untestable_commits.add(step)
            continue
        failure_rate = rate_before
        if has_cause[step]:
            failure_rate = rate_after
        search.record_counts(step, Counts(rng.random() < failure_rate, 1))
    raise AssertionError("the search does not end")


@pytest.mark.parametrize("causing_commit", [1, 23])
@pytest.mark.parametrize("rate_before", [0, 0.05])
def test_causing_commit_is_found_with_few_builds(causing_commit, rate_before):
    result, build_count = bisect_commits(build_linear_history(64), causing_commit, rate_before)
    assert result.cause_indexes == (causing_commit,) and build_count < 40


@pytest.mark.parametrize("seed", range(4))
def test_any_commit_of_a_history_with_merges_is_found(seed):
    rng = random.Random(seed)
    parents = [[]]
    for commit in range(1, 300):
        # Every odd commit merges the two before it, so all commits are ancestors of the last.
        if commit % 2 == 0:
            parents.append([rng.randrange(max(commit - 9, 0), commit)])
        else:
            parents.append([commit - 1, max(commit - 2, 0)])
    causing_commit = rng.randrange(1, 300)
    assert bisect_commits(parents, causing_commit, rate_after=1)[0].cause_indexes == (causing_commit,)


def test_long_history_takes_few_builds():
    result, build_count = bisect_commits(build_linear_history(5000), 3210, rate_after=1)
    assert result.cause_indexes == (3210,) and build_count < 20


def test_broken_commits_are_skipped_or_reported_as_candidates():
    assert bisect_commits(build_linear_history(64), 50, rate_after=1, broken=range(20, 45))[0].cause_indexes == (50,)
    result, _ = bisect_commits(build_linear_history(64), 31, rate_after=1, broken=(30, 31, 32))
    assert (result.status, result.cause_indexes) == (BisectionStatus.UNTESTABLE, ())
    assert [commit for commit, _ in result.candidates] == [30, 31, 32, 33]


def test_good_end_that_lacks_the_test_moves_to_the_oldest_commit_that_has_it():
    assert bisect_commits(build_linear_history(64), 12, broken=range(11))[0].cause_indexes == (12,)
    assert bisect_commits(build_linear_history(64), 5, broken=range(11))[0].status is BisectionStatus.NO_DIFFERENCE
    assert bisect_commits(build_linear_history(64), 5, broken=range(64))[0].status is BisectionStatus.UNTESTABLE


@pytest.mark.parametrize(("rate_before", "rate_after"), [(0, 0), (0.2, 0.2), (1, 1), (0.5, 0.1)])
def test_no_cause_is_reported_if_the_rate_does_not_rise(rate_before, rate_after):
    assert bisect_commits(build_linear_history(64), 30, rate_before, rate_after)[0] == BisectionResult(
        BisectionStatus.NO_DIFFERENCE
    )


@pytest.mark.parametrize(
    ("kind", "rate"),
    [
        (FlakeKind.SEED, lambda seed, device, under_load: seed % 4 == 0),
        (FlakeKind.DEVICE, lambda seed, device, under_load: {"0": 0, "1": 0.4}[device]),
        (FlakeKind.DEVICE, lambda seed, device, under_load: device == "1"),
        (FlakeKind.LOAD, lambda seed, device, under_load: {False: 0, True: 0.3}[under_load]),
        (FlakeKind.LOAD, lambda seed, device, under_load: under_load),
        (FlakeKind.RACE, lambda seed, device, under_load: 0.25),
        (FlakeKind.RACE, lambda seed, device, under_load: 0.8),
        (FlakeKind.ALWAYS, lambda seed, device, under_load: 1),
    ],
)
def test_flake_kind_is_diagnosed_correctly(kind, rate):
    rng = random.Random(1)

    def run_batch(batch):
        inputs = [
            (
                conditions.seed or rng.getrandbits(31),
                conditions.device or rng.choice("01"),
                not conditions.exclusive_host,
            )
            for conditions in batch
        ]
        return [Sample(rng.random() < rate(*arguments), *arguments) for arguments in inputs]

    def run_rounds(plan_round):
        samples = []
        while batch := plan_round(samples):
            samples += run_batch(batch)
        return samples

    kinds = [diagnose_failures(run_batch([RunConditions()] * 60), run_rounds, 2).kind for _ in range(40)]
    assert kinds.count(kind) >= 38
