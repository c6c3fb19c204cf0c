"""Which tests of a suite get which fault, and what their outcomes must then be."""

import random
from collections.abc import Iterable

from runners import Outcomes

_NONFATAL_FAULTS = {"wrong_values": 0.15, "missing_operator": 0.15}
#: For each scenario, the fraction of the passing tests that get each fault. The plugin implements the faults.
SCENARIOS: dict[str, dict[str, float]] = {
    "healthy": {},
    "failures": _NONFATAL_FAULTS,
    "crashes": {"crash": 0.01, **_NONFATAL_FAULTS},
    "young-port": {"sticky_error": 0.002, "crash": 0.01, **_NONFATAL_FAULTS},
}
_EXPECTED_OUTCOMES = {"wrong_values": "fail", "missing_operator": "fail", "crash": "crash", "sticky_error": "gpu_fault"}


def assign_faults(test_ids: Iterable[str], fault_fractions: dict[str, float], seed: int) -> dict[str, str]:
    """Return the fault of each of `test_ids` that gets one. Each fault of `fault_fractions` occurs at least once."""
    remaining_ids = sorted(test_ids)
    test_count = len(remaining_ids)
    random.Random(seed).shuffle(remaining_ids)
    faults = {}
    for fault, fraction in fault_fractions.items():
        fault_count = max(1, round(fraction * test_count))
        faults |= dict.fromkeys(remaining_ids[:fault_count], fault)
        del remaining_ids[:fault_count]
    return faults


def get_expected_outcomes(reference_outcomes: Outcomes, faults: dict[str, str]) -> Outcomes:
    """Return `reference_outcomes`, with the outcome of each test in `faults` replaced by that of its fault."""
    return reference_outcomes | {test_id: _EXPECTED_OUTCOMES[fault] for test_id, fault in faults.items()}
