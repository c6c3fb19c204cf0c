"""Finding the earlier tests that make a target test fail. This module does no I/O: a callback runs the tests.

The shortest prefix of the sequence that raises the failure rate ends in a required test. That test is selected, and the
search repeats on the tests before it, until the selected tests suffice. A direct comparison then verifies them.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from faultcage.flaky.bisection_result import BisectionResult, BisectionStatus
from faultcage.flaky.budget import BudgetExhausted
from faultcage.flaky.change_point import ChangePointModel
from faultcage.flaky.rates import Counts, compute_increase_probability

#: This many consecutive failures of the target alone, after only passes, show that state persists on the machine.
_PERSISTENT_FAILURE_COUNT = 6
#: The confidence of each search step. A wrong step only costs runs, since the verification rejects its result.
_STEP_CONFIDENCE = 0.97
#: Below this probability that the selected tests suffice, the search looks for another one.
_MIN_SUFFICIENCY_PROBABILITY = 0.15
#: After this many runs, a step also checks that the rates at its two ends differ.
_RUNS_BEFORE_END_CHECKS = 60
#: The number of failures that the verification of an intermittent failure needs.
_MIN_INTERMITTENT_FAILURES = 4
#: In a step's model, node 0 is the target alone, node 1 adds the selected tests, and each later node adds one test.
_FIRST_TEST_NODE = 2


class Subset(NamedTuple):
    """The first `prefix_length` earlier tests, followed by those at `later_indexes`."""

    prefix_length: int = 0
    later_indexes: tuple[int, ...] = ()

    @classmethod
    def from_indexes(cls, indexes: tuple[int, ...], prefix_length: int = 0) -> Subset:
        """Return the first `prefix_length` tests plus the sorted `indexes`, in canonical form: the longest prefix."""
        while indexes and indexes[0] == prefix_length:
            indexes = indexes[1:]
            prefix_length += 1
        return cls(prefix_length, indexes)

    @property
    def test_indexes(self) -> list[int]:
        return [*range(self.prefix_length), *self.later_indexes]


#: The target runs alone.
EMPTY_SUBSET = Subset()


class _StatePersists(Exception):
    """The target passed alone at first, and now always fails."""


class _WrongSelection(Exception):
    """An earlier step selected a wrong test."""


class OrderSearch:
    def __init__(self, test_count: int, confidence: float, run_subset: Callable[[Subset], bool]) -> None:
        """Search `test_count` earlier tests for a result that has at least the probability `confidence`.

        `run_subset` runs a subset of them and then the target, and returns True if the target failed.
        """
        self.counts: defaultdict[Subset, Counts] = defaultdict(Counts)
        self.full_subset = Subset(test_count)
        self._confidence = confidence
        self._error_tolerance = 1 - confidence
        self._run_subset = run_subset
        #: Whether the target failed, for each of its runs alone.
        self._baseline_history: list[bool] = []
        self._selected_indexes: tuple[int, ...] = ()
        #: The model of the current step, if one is in progress.
        self._model: ChangePointModel | None = None

    def find_causes(self) -> BisectionResult:
        """Run subsets until the search has a result or `run_subset` raises BudgetExhausted."""
        tolerance = self._error_tolerance
        try:
            self._sample_subset(EMPTY_SUBSET)
            while self._test_increase(EMPTY_SUBSET, self.full_subset, tolerance, reject_below=tolerance / 4):
                with suppress(_WrongSelection):
                    self._select_required_tests()
                    return self._verify_selection()
                # More runs at both ends may show that the rates do not differ.
                self._selected_indexes = ()
                self._model = None
                self._sample_subset(EMPTY_SUBSET)
                self._sample_subset(self.full_subset)
        except _StatePersists:
            return BisectionResult(BisectionStatus.STATE_PERSISTS)
        except BudgetExhausted:
            return BisectionResult(BisectionStatus.OUT_OF_BUDGET, candidates=self.list_candidates())
        return BisectionResult(BisectionStatus.NO_DIFFERENCE)

    def list_candidates(self) -> list[tuple[int, float]]:
        """Return the selected tests and then the current step's candidates, each with its probability."""
        candidates = [(index, _STEP_CONFIDENCE) for index in self._selected_indexes]
        if self._model:
            for node, probability in self._model.compute_credible_set(self._confidence):
                if node >= _FIRST_TEST_NODE:
                    candidates.append((node - _FIRST_TEST_NODE, probability))
        elif not candidates:
            test_count = self.full_subset.prefix_length
            candidates = [(index, 1 / test_count) for index in range(test_count)]
        return candidates

    def _sample_subset(self, subset: Subset) -> None:
        """Run `subset` once and count the result. After a failure, check whether its cause persists."""
        failed = self._run_subset(subset)
        self.counts[subset] = self.counts[subset].add_counts(Counts(int(failed), 1))
        if subset != EMPTY_SUBSET:
            if failed:
                self._sample_subset(EMPTY_SUBSET)
            return
        history = self._baseline_history
        history.append(failed)
        has_switched_to_failing = failed and not history[0] and history == sorted(history)
        if has_switched_to_failing:
            if history.count(True) >= _PERSISTENT_FAILURE_COUNT:
                raise _StatePersists
            self._sample_subset(EMPTY_SUBSET)

    def _compute_increase_probability(self, baseline: Subset, subset: Subset) -> float:
        return compute_increase_probability(self.counts[baseline], self.counts[subset])

    def _test_increase(self, baseline: Subset, subset: Subset, tolerance: float, reject_below: float) -> bool:
        """Return True if the target fails more often after `subset` than after `baseline`.

        Run both until the probability of that reaches 1 - `tolerance` or falls to `reject_below`.
        """
        while reject_below < (probability := self._compute_increase_probability(baseline, subset)) < 1 - tolerance:
            has_failed = self.counts[subset].failures > 0
            if not has_failed and probability < self._error_tolerance:
                return False  # a failure that has never occurred does not justify more runs
            if has_failed and self.counts[baseline].runs < self.counts[subset].runs:
                self._sample_subset(baseline)
            else:
                self._sample_subset(subset)
        return probability > reject_below

    def _select_required_tests(self) -> None:
        """Select required tests, last first, until they raise the failure rate by themselves."""
        prefix_length = self.full_subset.prefix_length
        while (required_index := self._find_last_required_test(prefix_length)) is not None:
            self._selected_indexes = (required_index, *self._selected_indexes)
            prefix_length = required_index
            if not prefix_length:
                return
            selection = Subset.from_indexes(self._selected_indexes)
            if self._test_increase(EMPTY_SUBSET, selection, self._error_tolerance / 4, _MIN_SUFFICIENCY_PROBABILITY):
                return
            with_prefix = Subset.from_indexes(self._selected_indexes, prefix_length)
            if not self._test_increase(EMPTY_SUBSET, with_prefix, 1 - _STEP_CONFIDENCE, self._error_tolerance):
                raise _WrongSelection

    def _find_last_required_test(self, prefix_length: int) -> int | None:
        """Return the last of the first `prefix_length` tests that is required besides the selected ones, if any is."""
        subsets = [EMPTY_SUBSET]
        subsets += [Subset.from_indexes(self._selected_indexes, length) for length in range(prefix_length + 1)]
        nodes = np.arange(len(subsets))
        prior = np.concatenate([[0, 0], np.ones(prefix_length)])
        if self._selected_indexes:
            prior[1] = prefix_length / 4
        self._model = model = ChangePointModel(prior, lambda node: nodes <= node)
        nodes_by_subset = {subset: node for node, subset in enumerate(subsets)} | {EMPTY_SUBSET: 0}
        recorded_counts: defaultdict[Subset, Counts] = defaultdict(Counts)
        for iteration in itertools.count(1):
            # The model assumes that the rates at its two ends differ. A long step spends some runs on checking that.
            if iteration > _RUNS_BEFORE_END_CHECKS and iteration % 4 == 0:
                self._sample_subset(min(EMPTY_SUBSET, subsets[-1], key=lambda subset: self.counts[subset].runs))
                if self._compute_increase_probability(EMPTY_SUBSET, subsets[-1]) < 0.5:
                    break
            for subset, counts in self.counts.items():
                if subset in nodes_by_subset and counts != recorded_counts[subset]:
                    model.record_counts(nodes_by_subset[subset], counts.subtract_counts(recorded_counts[subset]))
                    recorded_counts[subset] = counts
            credible_set = model.compute_credible_set(_STEP_CONFIDENCE)
            if len(credible_set) == 1:
                self._model = None
                node, _ = credible_set[0]
                if node < _FIRST_TEST_NODE:
                    return None
                return node - _FIRST_TEST_NODE
            shortlist = model.shortlist_nodes(nodes[1:])
            self._sample_subset(subsets[shortlist[model.score_nodes(shortlist).argmax()]])
        raise _WrongSelection

    def _verify_selection(self) -> BisectionResult:
        """Show directly that the selected tests raise the failure rate, and drop any that is not required."""
        selection = Subset.from_indexes(self._selected_indexes)
        reduced_selections = []
        for omitted_index in self._selected_indexes:
            reduced = Subset.from_indexes(tuple(index for index in self._selected_indexes if index != omitted_index))
            if reduced != EMPTY_SUBSET:
                reduced_selections.append(reduced)
        baselines = [EMPTY_SUBSET, *reduced_selections]
        tolerance = self._error_tolerance / (4 * len(baselines))

        # A single intermittent failure may be one that the target also has alone.
        if self._has_passed_after_selection():
            while self.counts[selection].failures < _MIN_INTERMITTENT_FAILURES:
                if not self._test_increase(EMPTY_SUBSET, selection, tolerance, self._error_tolerance):
                    break
                self._sample_subset(selection)
        if not self._test_increase(EMPTY_SUBSET, selection, tolerance, self._error_tolerance):
            raise _WrongSelection
        for reduced in reduced_selections:
            is_required = self._test_increase(reduced, selection, tolerance, self._error_tolerance)
            if not is_required or self._test_increase(EMPTY_SUBSET, reduced, tolerance, _MIN_SUFFICIENCY_PROBABILITY):
                self._selected_indexes = tuple(reduced.test_indexes)
                return self._verify_selection()

        confidence = math.prod(self._compute_increase_probability(baseline, selection) for baseline in baselines)
        if confidence < self._confidence:
            return self._verify_selection()
        return BisectionResult(BisectionStatus.FOUND, self._selected_indexes, confidence)

    def _has_passed_after_selection(self) -> bool:
        """Return True if the target has ever passed after a subset that includes all the selected tests."""
        selected_indexes = set(self._selected_indexes)
        for subset, counts in self.counts.items():
            if counts.failures < counts.runs and selected_indexes.issubset(subset.test_indexes):
                return True
        return False
