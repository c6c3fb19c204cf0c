"""The traits that the tests of a failure group share and that the passing tests lack."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property
from random import Random
from typing import NamedTuple

from faultcage.model.outcomes import Outcome
from faultcage.results.groups import FailureGroup, dtypes
from faultcage.results.rows import ResultRow
from faultcage.state.run_state import RunState

#: The description of each category of trait. Of two traits that hold for the same tests, the earlier is shown first.
_TEMPLATES = {
    "dtype": "are {}",
    "device": "ran on device {}",
    "host": "ran on {}",
    "label": "are labelled {}",
    "file": "are in {}",
    "token": "have {} in their names",
}
_NAME_TOKEN = re.compile(r"[A-Z]?[a-z]{2,}|[A-Z]{2,}(?![a-z])")
_MAX_TRAITS_SHOWN = 3
#: A trait must hold for at least this share of the group.
_MIN_GROUP_SHARE = 0.25
#: Its share of the passing tests must be at most this fraction of its share of the group.
_MAX_RELATIVE_PASSING_SHARE = 0.55
#: The likelihood that the group and the passing tests have the trait at the same rate must be below this ratio.
_MAX_LIKELIHOOD_RATIO = 0.01
#: The passing tests are sampled, which bounds the cost for a very large run.
_PASSING_SAMPLE_SIZE = 5000


class _Trait(NamedTuple):
    category: str
    value: str


class GroupTraits:
    """Describes the failure groups of one run."""

    def __init__(self, run: RunState, rows: list[ResultRow]) -> None:
        self._run = run
        self._rows = rows
        self._passing_indexes = [index for index, row in enumerate(rows) if row.outcome == Outcome.PASS]
        self._sample_size = min(_PASSING_SAMPLE_SIZE, len(self._passing_indexes))
        self._has_several_hosts = len({row.host for row in rows}) > 1

    def describe_group(self, group: FailureGroup) -> str:
        """Return the significant traits of `group`, such as "22 of 22 are bfloat16", or "" if it has none."""
        group_size = len(group.tests)
        if group_size < 2 or not self._passing_indexes:
            return ""
        indexes_by_trait: dict[_Trait, set[int]] = defaultdict(set)
        for test_index in group.tests:
            for trait in self._iterate_traits(test_index):
                indexes_by_trait[trait].add(test_index)
        significant_traits = [
            trait
            for trait, indexes in indexes_by_trait.items()
            if self._is_significant(trait, len(indexes), group_size)
        ]
        significant_traits.sort(key=lambda trait: self._build_sort_key(trait, len(indexes_by_trait[trait])))

        descriptions = []
        described_indexes: set[int] = set()
        for trait in significant_traits:
            indexes = indexes_by_trait[trait]
            # A name token or a file often only repeats what another trait has said about the same tests.
            is_redundant = len(indexes - described_indexes) < _MIN_GROUP_SHARE * group_size
            if trait.category in ("token", "file") and is_redundant:
                continue
            descriptions.append(f"{len(indexes)} of {group_size} {_TEMPLATES[trait.category].format(trait.value)}")
            described_indexes |= indexes
        return "; ".join(descriptions[:_MAX_TRAITS_SHOWN])

    def _build_sort_key(self, trait: _Trait, test_count: int) -> tuple[int, bool, float, int, str]:
        """Return a key that puts `trait`, which `test_count` tests have, first if it is the most informative."""
        category_rank = list(_TEMPLATES).index(trait.category)
        return -test_count, trait.category == "token", self._passing_shares[trait], category_rank, trait.value

    def _is_significant(self, trait: _Trait, test_count: int, group_size: int) -> bool:
        """Return True if `trait`, which `test_count` of `group_size` tests have, is rarer among the passing tests."""
        group_share = test_count / group_size
        passing_share = self._passing_shares[trait]
        if test_count < 2 or group_share < _MIN_GROUP_SHARE:
            return False
        if passing_share > _MAX_RELATIVE_PASSING_SHARE * group_share:
            return False
        # A likelihood ratio test is needed, because a few passing tests give only a rough rate.
        passing_count = passing_share * self._sample_size
        group_likelihood = _compute_log_likelihood(test_count, group_size)
        passing_likelihood = _compute_log_likelihood(passing_count, self._sample_size)
        pooled_likelihood = _compute_log_likelihood(test_count + passing_count, group_size + self._sample_size)
        return pooled_likelihood - (group_likelihood + passing_likelihood) < math.log(_MAX_LIKELIHOOD_RATIO)

    @cached_property
    def _passing_shares(self) -> dict[_Trait, float]:
        sample = Random(0).sample(self._passing_indexes, self._sample_size)
        counts = Counter(trait for test_index in sample for trait in set(self._iterate_traits(test_index)))
        return defaultdict(float, {trait: count / len(sample) for trait, count in counts.items()})

    def _iterate_traits(self, test_index: int) -> Iterator[_Trait]:
        row = self._rows[test_index]
        file, separator, name = row.test.partition("::")
        if separator:
            yield _Trait("file", file)
        else:
            name = row.test
        for dtype in dtypes.IN_NAME.findall(name):
            yield _Trait("dtype", dtypes.get_dtype_family(dtype))
        for token in _NAME_TOKEN.findall(dtypes.IN_NAME.sub(" ", name)):
            yield _Trait("token", token.lower())
        for label in self._run.tests[test_index].labels or ():
            yield _Trait("label", label)
        if row.attempts:
            yield _Trait("host", row.host)
            if self._has_several_hosts:
                yield _Trait("device", f"{row.device} of {row.host}")
            else:
                yield _Trait("device", row.device)


def _compute_log_likelihood(success_count: float, total_count: int) -> float:
    """Return the binomial log-likelihood of `success_count` in `total_count`, at the rate that maximizes it."""
    counts = (success_count, total_count - success_count)
    return sum(count * math.log(count / total_count) for count in counts if count > 0)
