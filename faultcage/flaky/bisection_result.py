"""The result of a bisection."""

from dataclasses import dataclass, field
from enum import StrEnum


class BisectionStatus(StrEnum):
    FOUND = "found"
    #: The failure rate is no higher after the earlier tests, or at the bad commit.
    NO_DIFFERENCE = "no_difference"
    #: The test passed alone at first and now always fails, so some state persists between sequences.
    STATE_PERSISTS = "state_lingers"
    #: The candidates cannot be distinguished, since the commits between them cannot be tested.
    UNTESTABLE = "untestable"
    OUT_OF_BUDGET = "out_of_budget"
    INTERRUPTED = "interrupted"


@dataclass
class BisectionResult:
    """Tests and commits are identified by their indexes in the search."""

    status: BisectionStatus
    #: The tests, or the one commit, that raise the failure rate. Empty unless the status is `FOUND`.
    cause_indexes: tuple[int, ...] = ()
    #: The probability that `cause_indexes` is correct; 0 if it is empty.
    confidence: float = 0.0
    #: The index and the probability of each remaining candidate, most probable first.
    candidates: list[tuple[int, float]] = field(default_factory=list)
