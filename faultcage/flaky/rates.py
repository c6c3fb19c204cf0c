"""Estimating and comparing failure rates from counts of failures."""

import math
from statistics import NormalDist
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray

from faultcage.model.schema import Key

FloatArray = NDArray[np.float64]


class Counts(NamedTuple):
    failures: Annotated[int, Key("failures")] = 0
    runs: Annotated[int, Key("runs")] = 0

    def add_counts(self, other: Counts) -> Counts:
        return Counts(self.failures + other.failures, self.runs + other.runs)

    def subtract_counts(self, other: Counts) -> Counts:
        return Counts(self.failures - other.failures, self.runs - other.runs)

    def __str__(self) -> str:
        return f"{self.failures} of {self.runs}"


def compute_interval(counts: Counts, confidence: float) -> tuple[float, float]:
    """Return Wilson's interval for the failure rate of `counts` at the level `confidence`.

    If all runs failed, or none did, return the exact one-sided interval instead.
    """
    failures, runs = counts
    if not runs:
        return 0.0, 1.0
    one_sided_bound: float = (1 - confidence) ** (1 / runs)
    if failures == 0:
        return 0.0, 1 - one_sided_bound
    if failures == runs:
        return one_sided_bound, 1.0
    z = NormalDist().inv_cdf((1 + confidence) / 2)
    center = failures + z * z / 2
    half_width = z * math.sqrt(failures * (runs - failures) / runs + z * z / 4)
    denominator = runs + z * z
    return (center - half_width) / denominator, (center + half_width) / denominator


_LOG_ODDS = np.concatenate([[-9.0], np.arange(-5.3, 4.3, 0.35), [9.0]])
#: The failure rates that the model considers: almost 0, 0.5% to 98.5% in equal steps of log odds, and almost 1.
RATE_GRID: FloatArray = 1 / (1 + np.exp(-_LOG_ODDS))


def _build_rate_prior(never_fails: float, always_fails: float) -> FloatArray:
    """Return Jeffreys' prior over `RATE_GRID`, with the probabilities `never_fails` and `always_fails` at its ends."""
    interior = np.sqrt(RATE_GRID * (1 - RATE_GRID))[1:-1]
    interior = interior / interior.sum() * (1 - never_fails - always_fails)
    return np.concatenate([[never_fails], interior, [always_fails]])


def _build_increase_prior() -> FloatArray:
    """Return the joint prior of two rates, given that the second has at least twice the odds of the first.

    Without such a minimum effect size, no number of runs could show that there is no increase.
    """
    is_increase = _LOG_ODDS[None, :] - _LOG_ODDS[:, None] > math.log(2)
    weights = np.where(is_increase, np.outer(_build_rate_prior(0.5, 0), _build_rate_prior(0, 0.3)), 0)
    prior: FloatArray = weights / weights.sum()
    return prior


#: The joint priors of the rates before (rows) and after (columns) a change.
INCREASE_PRIOR = _build_increase_prior()
_NO_INCREASE_PRIOR: FloatArray = 0.9 * np.diag(_build_rate_prior(0.4, 0.1)) + 0.1 * INCREASE_PRIOR.T


def compute_likelihoods(failures: FloatArray | float, runs: FloatArray | float) -> tuple[FloatArray, FloatArray]:
    """Return the likelihood of each rate in `RATE_GRID` for `failures` in `runs`, along a new last axis.

    To avoid underflow the likelihoods are divided by their maximum, whose logarithm is the second result.
    """
    log_likelihoods = np.multiply.outer(failures, _LOG_ODDS) + np.multiply.outer(runs, np.log1p(-RATE_GRID))
    log_maximum = log_likelihoods.max(axis=-1)
    return np.exp(log_likelihoods - log_maximum[..., None]), log_maximum


def compute_increase_probability(before: Counts, after: Counts) -> float:
    """Return the posterior probability that the rate of `after` is higher than that of `before`, from even odds."""
    likelihoods_before, _ = compute_likelihoods(*before)
    likelihoods_after, _ = compute_likelihoods(*after)
    increase_evidence = likelihoods_before @ INCREASE_PRIOR @ likelihoods_after
    no_increase_evidence = likelihoods_before @ _NO_INCREASE_PRIOR @ likelihoods_after
    return float(increase_evidence / (increase_evidence + no_increase_evidence))
