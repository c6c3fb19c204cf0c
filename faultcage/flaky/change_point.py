"""A Bayesian model of which change raised a failure rate, and of the information that a further run would give."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from faultcage.flaky.rates import INCREASE_PRIOR, RATE_GRID, Counts, FloatArray, compute_likelihoods

Mask = NDArray[np.bool_]
IndexArray = NDArray[np.intp]
#: With more nodes than this, only a shortlist is scored.
_MAX_SCORED_NODES = 64
#: The numbers of consecutive runs that are considered for a node that has a set-up cost.
_BATCH_SIZES = (1, 4, 12, 40, 150)
_RATE_BIN_COUNT = 256
_EPSILON = 1e-300


class Posterior(NamedTuple):
    #: For each change, the probability that it raised the rate, given that one did.
    probabilities: FloatArray
    #: For each change, the expected rates without it and with it, given that it raised the rate.
    rates_before: FloatArray
    rates_after: FloatArray


class ChangePointModel:
    """Node `n` is a configuration in which the test can run, and change `n` is what it adds to the nodes before it.

    The test fails at one unknown rate on the nodes that lack the causing change, and at a higher one on the others.
    """

    def __init__(self, prior: FloatArray, get_change_mask: Callable[[int], Mask]) -> None:
        """`prior` has a weight for each change. `get_change_mask` returns the changes that a node includes."""
        self.prior = prior
        self._get_change_mask = get_change_mask
        self._total_counts = Counts()
        #: For each change, the failures and the runs on the nodes that include it.
        self._failures = np.zeros(len(prior))
        self._runs = np.zeros(len(prior))
        self._posterior: Posterior | None = None

    @property
    def posterior(self) -> Posterior:
        if self._posterior is None:
            self._posterior = self._compute_posterior()
        return self._posterior

    def record_counts(self, node: int, counts: Counts) -> None:
        """Add `counts`, which were observed on `node`."""
        change_mask = self._get_change_mask(node)
        self._failures[change_mask] += counts.failures
        self._runs[change_mask] += counts.runs
        self._total_counts = self._total_counts.add_counts(counts)
        self._posterior = None

    def exclude_changes(self, change_mask: Mask) -> None:
        """Set the prior of the changes in `change_mask` to 0."""
        self.prior = np.where(change_mask, 0.0, self.prior)
        self._posterior = None

    def compute_credible_set(self, confidence: float) -> list[tuple[int, float]]:
        """Return the fewest changes whose probabilities sum to `confidence`, each with its own, most probable first."""
        probabilities = self.posterior.probabilities
        ranked_changes = np.argsort(-probabilities, kind="stable")
        change_count = int(np.searchsorted(np.cumsum(probabilities[ranked_changes]), confidence)) + 1
        return [(int(change), float(probabilities[change])) for change in ranked_changes[:change_count]]

    def shortlist_nodes(self, nodes: IndexArray) -> IndexArray:
        """Return those of the sorted `nodes` that are next to the posterior's quantiles or on an evenly spaced grid.

        The grid shifts with every run, so that each node is eventually considered.
        """
        if len(nodes) <= _MAX_SCORED_NODES:
            return nodes
        levels = np.concatenate([[1e-3], np.linspace(0.01, 0.99, 15), [1 - 1e-3]])
        quantiles = np.searchsorted(np.cumsum(self.posterior.probabilities), levels)
        quantile_indexes = np.searchsorted(nodes, quantiles)
        stride = len(nodes) // 16
        grid_indexes = np.arange(self._total_counts.runs % stride, len(nodes), stride)
        indexes = np.concatenate([quantile_indexes, quantile_indexes - 1, grid_indexes])
        return nodes.take(np.unique(np.clip(indexes, 0, len(nodes) - 1)))

    def score_nodes(self, nodes: IndexArray, setup_costs: FloatArray | None = None) -> FloatArray:
        """Return the expected information per unit of cost for each of `nodes`, at its best batch size.

        A run costs 1, and `setup_costs` are paid once for each batch. Each change predicts a rate for the node, and
        runs there are informative to the extent that the predictions differ.
        """
        probabilities, rates_before, rates_after = self.posterior
        bins_before = _compute_rate_bins(rates_before)
        bins_after = _compute_rate_bins(rates_after)
        rate_distributions = np.zeros((len(nodes), _RATE_BIN_COUNT))
        for index, node in enumerate(nodes):
            predicted_bins = np.where(self._get_change_mask(node), bins_after, bins_before)
            rate_distributions[index] = np.bincount(predicted_bins, probabilities, _RATE_BIN_COUNT)
        if setup_costs is None:
            return _compute_information(rate_distributions, run_count=1)
        scores = np.zeros(len(nodes))
        for run_count in _BATCH_SIZES:
            scores = np.maximum(scores, _compute_information(rate_distributions, run_count) / (run_count + setup_costs))
        return scores

    def _compute_posterior(self) -> Posterior:
        total_failures, total_runs = self._total_counts
        likelihoods_before, log_scale_before = compute_likelihoods(
            total_failures - self._failures, total_runs - self._runs
        )
        likelihoods_after, log_scale_after = compute_likelihoods(self._failures, self._runs)
        # For each change (rows), the unnormalized marginal posterior of a rate (columns).
        marginal_before = (likelihoods_after @ INCREASE_PRIOR.T) * likelihoods_before
        marginal_after = (likelihoods_before @ INCREASE_PRIOR) * likelihoods_after
        evidence = marginal_after.sum(axis=1) + _EPSILON
        with np.errstate(divide="ignore"):
            log_weights = np.log(self.prior) + np.log(evidence) + log_scale_before + log_scale_after
        probabilities = np.exp(log_weights - log_weights.max())
        probabilities /= probabilities.sum()
        return Posterior(probabilities, marginal_before @ RATE_GRID / evidence, marginal_after @ RATE_GRID / evidence)


def _compute_rate_bins(rates: FloatArray) -> IndexArray:
    """Return the bin of each of `rates`. Bins are narrow near 0 and 1, where small differences are easy to detect."""
    angles = np.arcsin(np.sqrt(np.clip(rates, 0, RATE_GRID[-1])))
    bins: IndexArray = (angles * _RATE_BIN_COUNT / (np.pi / 2)).astype(np.intp)
    return bins


def _compute_information(rate_distributions: FloatArray, run_count: int) -> FloatArray:
    """Return the mutual information of the rate and the failures in `run_count` runs, for each `rate_distributions`."""
    binomial_distributions, binomial_entropies = _compute_binomial_distributions(run_count)
    predictive_entropies = _compute_entropy(rate_distributions @ binomial_distributions)
    information: FloatArray = np.maximum(predictive_entropies - rate_distributions @ binomial_entropies, 0)
    return information


@cache
def _compute_binomial_distributions(run_count: int) -> tuple[FloatArray, FloatArray]:
    """Return the distribution of the number of failures in `run_count` runs for each rate bin, and its entropy."""
    rates = np.sin((np.arange(_RATE_BIN_COUNT)[:, None] + 0.5) / _RATE_BIN_COUNT * np.pi / 2) ** 2
    failures = np.arange(run_count + 1)
    coefficients = np.array([float(math.comb(run_count, count)) for count in range(run_count + 1)])
    distributions = coefficients * rates**failures * (1 - rates) ** (run_count - failures)
    return distributions, _compute_entropy(distributions)


def _compute_entropy(probabilities: FloatArray) -> FloatArray:
    """Return the entropy of the distributions along the last axis of `probabilities`."""
    entropy: FloatArray = -(probabilities * np.log(probabilities + _EPSILON)).sum(axis=-1)
    return entropy
