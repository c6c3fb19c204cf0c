"""Choosing the commit to test next, and deciding when to stop. This module does not use git, and does no I/O."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from faultcage.flaky.bisection_result import BisectionResult, BisectionStatus
from faultcage.flaky.change_point import ChangePointModel, Mask
from faultcage.flaky.rates import Counts, compute_increase_probability

#: A posterior is calibrated only on average over the priors, so the tolerated error probability is divided by this.
_SAFETY_FACTOR = 3
#: The bad end is first measured until it has this many failures or runs. Both double for each further measurement.
_INITIAL_END_QUOTA = Counts(failures=8, runs=120)
#: The assumed probability that a commit next to an untestable one can be tested.
_MIN_TESTABLE_PROBABILITY = 0.1


class CommitSearch:
    """Commits are indexes: 0 is the good end, the last is the bad end, and parents precede their children."""

    def __init__(self, parents: Sequence[Sequence[int]], confidence: float) -> None:
        """`parents` lists the parents of each commit. A result needs at least the probability `confidence`."""
        self.counts: defaultdict[int, Counts] = defaultdict(Counts)
        #: The oldest commit of the first-parent chain that is not known to be untestable.
        self.good_commit = 0
        self.bad_commit = len(parents) - 1
        self.untestable_commits: set[int] = set()
        self._parents = parents
        self._confidence = confidence
        self._error_tolerance = (1 - confidence) / _SAFETY_FACTOR
        #: For each commit, a bit set of itself and its ancestors.
        self._ancestor_bits: list[int] = []
        for commit, commit_parents in enumerate(parents):
            bits = 1 << commit
            for parent in commit_parents:
                bits |= self._ancestor_bits[parent]
            self._ancestor_bits.append(bits)
        self._get_ancestor_mask = lru_cache(512)(lambda commit: self._unpack_bits(self._ancestor_bits[commit]))
        self._model = ChangePointModel(np.where(self._get_ancestor_mask(0), 0.0, 1.0), self._get_ancestor_mask)
        self._end_quota = _INITIAL_END_QUOTA

    def record_counts(self, commit: int, counts: Counts) -> None:
        """Add `counts`, which were observed on `commit`."""
        self.counts[commit] = self.counts[commit].add_counts(counts)
        self._model.record_counts(commit, counts)

    def choose_next_step(self, built_commit: int | None, build_cost: float) -> int | BisectionResult:
        """Return the commit to run the test on, or the result if the search has finished.

        `built_commit` needs no build. Any other commit does, which costs as much as `build_cost` runs.
        """
        if not self.counts[self.bad_commit].runs:
            return self.bad_commit
        if self.good_commit in self.untestable_commits and (commit := self._advance_good_end()) is not None:
            return commit
        if self.good_commit == self.bad_commit:
            return BisectionResult(BisectionStatus.UNTESTABLE, candidates=self.list_candidates())

        good_counts = self.counts[self.good_commit]
        increase_probability = compute_increase_probability(good_counts, self.counts[self.bad_commit])
        if increase_probability <= self._error_tolerance / 2:
            return BisectionResult(BisectionStatus.NO_DIFFERENCE)
        if increase_probability < 1 - self._error_tolerance / 2 or not good_counts.runs:
            return self._choose_end(built_commit)

        probabilities = self._model.posterior.probabilities
        top_candidate = int(probabilities.argmax())
        equivalent_commits = self._find_indistinguishable_commits(top_candidate)
        confidence = increase_probability * float(probabilities[equivalent_commits].sum())
        if confidence < 1 - self._error_tolerance:
            return self._choose_most_informative_commit(top_candidate, built_commit, build_cost)
        if len(equivalent_commits) > 1:
            candidates = [(commit, float(probabilities[commit])) for commit in equivalent_commits]
            return BisectionResult(BisectionStatus.UNTESTABLE, candidates=candidates)
        return BisectionResult(BisectionStatus.FOUND, (top_candidate,), confidence)

    def list_candidates(self) -> list[tuple[int, float]]:
        """Return the commits of the credible set with their probabilities, most probable first."""
        return self._model.compute_credible_set(self._confidence)

    def split_counts(self, ancestor: int) -> tuple[Counts, Counts]:
        """Return the total counts of the commits that lack the commit `ancestor`, and of those that include it."""
        counts_without = counts_with = Counts()
        for commit, counts in self.counts.items():
            if self._includes_commit(commit, ancestor):
                counts_with = counts_with.add_counts(counts)
            else:
                counts_without = counts_without.add_counts(counts)
        return counts_without, counts_with

    def _includes_commit(self, commit: int, ancestor: int) -> bool:
        return bool(self._ancestor_bits[commit] >> ancestor & 1)

    def _is_known_testable(self, commit: int) -> bool:
        return commit == self.bad_commit or (self.counts[commit].runs > 0 and commit not in self.untestable_commits)

    def _advance_good_end(self) -> int | None:
        """Search the first-parent chain for its oldest testable commit, since a test is often newer than the good end.

        Return the commit that the binary search must test next, or None once `good_commit` has been moved.
        """
        chain = [self.bad_commit]
        while chain[-1] and self._parents[chain[-1]]:
            chain.append(self._parents[chain[-1]][0])
        testable_index = max(index for index, commit in enumerate(chain) if self._is_known_testable(commit))
        untestable_index = testable_index
        while untestable_index < len(chain) and chain[untestable_index] not in self.untestable_commits:
            untestable_index += 1
        if untestable_index - testable_index > 1:
            return chain[(testable_index + untestable_index) // 2]
        self.good_commit = chain[testable_index]
        if self.good_commit != self.bad_commit:
            self._model.exclude_changes(self._get_ancestor_mask(self.good_commit))
        return None

    def _choose_end(self, built_commit: int | None) -> int:
        """Return the end that needs more runs. Prefer `built_commit`, since each switch of ends needs a build."""
        good_counts = self.counts[self.good_commit]
        bad_counts = self.counts[self.bad_commit]
        while True:
            pending_ends = []
            if bad_counts.failures < self._end_quota.failures and bad_counts.runs < self._end_quota.runs:
                pending_ends.append(self.bad_commit)
            if bad_counts.failures > 0 and good_counts.runs < 2 * bad_counts.runs:
                pending_ends.append(self.good_commit)
            if built_commit in pending_ends:
                return built_commit
            if pending_ends:
                return pending_ends[0]
            self._end_quota = self._end_quota.add_counts(self._end_quota)

    def _find_indistinguishable_commits(self, candidate: int) -> list[int]:
        """Return `candidate` and the commits that no testable commit distinguishes from it."""
        if not self.untestable_commits:
            return [candidate]
        remaining_bits = self._ancestor_bits[self.bad_commit]
        for commit, ancestor_bits in enumerate(self._ancestor_bits):
            if commit in self.untestable_commits:
                continue
            if self._includes_commit(commit, candidate):
                remaining_bits &= ancestor_bits
            else:
                remaining_bits &= ~ancestor_bits
        return [int(commit) for commit in np.flatnonzero(self._unpack_bits(remaining_bits) & (self._model.prior > 0))]

    def _choose_most_informative_commit(self, top_candidate: int, built_commit: int | None, build_cost: float) -> int:
        """Return the best-scoring commit of the model's shortlist, `built_commit` and `top_candidate`'s parents."""
        testable_commits = np.setdiff1d(np.arange(self.bad_commit + 1), list(self.untestable_commits))
        shortlist = self._model.shortlist_nodes(testable_commits).tolist()
        commits = np.array(
            sorted({*shortlist, *self._parents[top_candidate], built_commit or 0} - self.untestable_commits)
        )
        # Untestable commits tend to be consecutive, so the build of a commit near one is more likely to be wasted.
        known_probabilities = {commit: 1.0 for commit in list(self.counts) if self._is_known_testable(commit)}
        known_probabilities |= dict.fromkeys(self.untestable_commits, _MIN_TESTABLE_PROBABILITY)
        known_commits = sorted(known_probabilities)
        testable_probabilities = np.interp(commits, known_commits, [known_probabilities[c] for c in known_commits])
        setup_costs = np.where(commits == built_commit, 0.0, build_cost / testable_probabilities)
        return int(commits[self._model.score_nodes(commits, setup_costs).argmax()])

    def _unpack_bits(self, bits: int) -> Mask:
        """Return the bit set `bits` as an array with one element for each commit."""
        packed = np.frombuffer(bits.to_bytes(self.bad_commit // 8 + 1, "little"), np.uint8)
        return np.unpackbits(packed, count=self.bad_commit + 1, bitorder="little").astype(np.bool_)
