"""Choosing the candidates of a device fault that run again, apart from other tests, to see which one repeats it."""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache
from itertools import islice
from typing import NamedTuple

from faultcage.model.outcomes import FATAL_OUTCOMES, Outcome
from faultcage.model.records import DeviceChange, Fault, FaultSource, FaultStatus
from faultcage.policy.fault_attribution import get_other_candidates, is_implicated_by_timing, is_only_finisher
from faultcage.state.attempts import Attempt
from faultcage.state.run_state import RunState

#: Up to this many candidates of a kernel line run one at a time. More run in groups, since each round waits for lines.
_MAX_SINGLE_RERUNS = 6


class _QueueEntry(NamedTuple):
    """A pending rerun, ordered by priority. Tests without a result come first, then faults with few candidates."""

    #: A primary candidate comes last, since it may disable the last healthy device.
    is_primary: bool
    has_result: bool
    candidate_count: int
    fault_id: int
    candidate_rank: int
    test_index: int


class IsolatedRerunQueue:
    """A priority queue of pending isolated reruns. It is derived from the journal, and only saves searching it."""

    def __init__(self, run: RunState) -> None:
        self._run = run
        #: An entry may be stale, and is validated when it reaches the top.
        self._heap: list[_QueueEntry] = []
        #: Many candidates share a fault. Each public method clears the cache, since any record can invalidate it.
        self._is_unattributed = cache(lambda fault_id: run.is_unattributed(run.faults[fault_id]))

    def enqueue_candidates(self, test_indexes: Iterable[int]) -> list[int]:
        """Queue those of `test_indexes` that need an isolated rerun. Return the others that may run again."""
        self._is_unattributed.cache_clear()
        other_indexes = []
        for test_index in test_indexes:
            if entry := self._build_entry(test_index):
                heapq.heappush(self._heap, entry)
            elif not self._should_skip_rerun(test_index):
                other_indexes.append(test_index)
        return other_indexes

    def list_pending_reruns(self) -> list[_QueueEntry]:
        """Return an entry for every candidate that has not yet run again, in order of priority."""
        self._is_unattributed.cache_clear()
        faults = [fault for fault in self._run.iterate_unattributed_faults() if not fault.is_worker_failure]
        test_indexes = {test.index for fault in faults for test in self._run.get_candidate_tests(fault)}
        return sorted(filter(None, map(self._build_entry, test_indexes)))

    def select_next_tests(self, can_run: Callable[[int], bool]) -> tuple[list[int], bool]:
        """Return the indexes of the tests to rerun next, and whether late kernel lines must be awaited first.

        `can_run` says whether the test with a given index can be started.
        """
        self._is_unattributed.cache_clear()
        self._discard_stale_entries(can_run)
        if not self._heap:
            # A test can become due without a change to its own records, as when another candidate is cleared.
            self._heap = [entry for entry in self.list_pending_reruns() if can_run(entry.test_index)]
        if not self._heap:
            return [], False
        fault = self._run.faults[self._heap[0].fault_id]
        is_kernel_line = fault.source is FaultSource.KERNEL_LOG
        if not is_kernel_line or len(fault.candidate_ids) <= _MAX_SINGLE_RERUNS:
            return [self._heap[0].test_index], is_kernel_line
        entries = filter(None, (self._build_entry(test.index) for test in self._run.get_candidate_tests(fault)))
        due_indexes = (entry.test_index for entry in entries if entry.fault_id == fault.id)
        group_size = math.isqrt(len(fault.candidate_ids))
        return list(islice(filter(can_run, due_indexes), group_size)), True

    def attribute_unrepeated_faults(self) -> Iterator[Fault]:
        """Yield each fault that no rerun has repeated, attributed to its primary candidate if that failed only once."""
        for fault in self._run.iterate_unattributed_faults():
            if not fault.primary_candidate_id or self._run.is_explained_by_candidate(fault):
                continue
            primary, other_candidates = self._split_candidates(fault)
            primary_rerun = self._find_rerun(primary.start.test_index, fault)
            passed_rerun = primary_rerun is not None and not primary_rerun.failed
            is_implicated = passed_rerun and is_implicated_by_timing(primary, other_candidates, fault.time)
            if not (is_implicated or self._has_conclusive_primary(fault)):
                continue
            if all(self._find_rerun(attempt.start.test_index, fault) for attempt in other_candidates):
                yield replace(fault, attributed_attempt_id=fault.primary_candidate_id)

    def _discard_stale_entries(self, can_run: Callable[[int], bool]) -> None:
        """Update the heap until its top entry is current and satisfies `can_run`."""
        while self._heap:
            top_entry = self._heap[0]
            current_entry = self._build_entry(top_entry.test_index)
            if current_entry == top_entry and can_run(top_entry.test_index):
                return
            heapq.heappop(self._heap)
            if current_entry and current_entry != top_entry:
                heapq.heappush(self._heap, current_entry)

    def _split_candidates(self, fault: Fault) -> tuple[Attempt, list[Attempt]]:
        """Return the primary candidate of `fault`, and the candidates of other tests."""
        assert fault.primary_candidate_id
        primary = self._run.attempts[fault.primary_candidate_id]
        candidates = [self._run.attempts[attempt_id] for attempt_id in fault.candidate_ids]
        return primary, get_other_candidates(primary, candidates)

    def _has_conclusive_primary(self, fault: Fault) -> bool:
        """Return True if the primary candidate of `fault` crashed or hung in a way that needs no rerun as proof.

        A crash on an unshared device is proof, unless the device was recovered, so that a rerun cannot cost one.
        """
        primary, other_candidates = self._split_candidates(fault)
        if primary.outcome in FATAL_OUTCOMES and is_only_finisher(primary, other_candidates, fault.time):
            return True
        was_recovered = any(
            (event.event, event.host, event.device) == (DeviceChange.RECOVERED, fault.host, fault.device)
            for event in self._run.device_events
            if event.time >= fault.time
        )
        return primary.outcome is Outcome.CRASH and not (was_recovered or primary.device_was_shared)

    def _build_entry(self, test_index: int) -> _QueueEntry | None:
        """Return the entry for the fault with the fewest candidates that test `test_index` needs a rerun for."""
        test = self._run.planned_tests[test_index]
        # The failure of a worker is attributed by `WorkerFaultSearch`.
        fault_attempt_pairs = [
            (fault, attempt)
            for attempt in self._run.get_attempts(test)
            for fault in attempt.faults
            if not fault.is_worker_failure and self._is_unattributed(fault.id)
        ]
        if not fault_attempt_pairs or self._should_skip_rerun(test_index):
            return None
        verdict = self._run.get_verdict(test)
        if verdict.is_final and verdict.outcome is Outcome.GPU_FAULT:
            return None
        fault_attempt_pairs.sort(key=lambda pair: (len(pair[0].candidate_ids), pair[0].id))
        for fault, attempt in fault_attempt_pairs:
            if self._find_rerun(test_index, fault):
                continue
            primary = self._run.attempts.get(fault.primary_candidate_id or 0)
            is_primary = primary is not None and primary.start.test_index == test_index
            rank = fault.candidate_ids.index(attempt.start.id)
            has_result = is_primary or verdict.is_final
            return _QueueEntry(is_primary, has_result, len(fault.candidate_ids), fault.id, rank, test_index)
        return None

    def _should_skip_rerun(self, test_index: int) -> bool:
        """Return True if rerunning test `test_index` could disable another device.

        This applies if it is the primary candidate for an unattributed fault, its attempt ended fatally, and no
        candidate has a final verdict that explains the fault.
        """
        for attempt in self._run.get_attempts(self._run.planned_tests[test_index]):
            for fault in attempt.faults:
                if fault.primary_candidate_id != attempt.start.id or not self._has_conclusive_primary(fault):
                    continue
                if self._is_unattributed(fault.id) and not self._run.is_explained_by_candidate(fault):
                    return True
        return False

    def _find_rerun(self, test_index: int, fault: Fault) -> Attempt | None:
        """Return the first isolated rerun of test `test_index` since `fault`, unless another program disturbed it."""
        for attempt in self._run.get_attempts(self._run.planned_tests[test_index]):
            if not attempt.start.is_isolated_rerun or attempt.outcome is Outcome.NOT_RUN:
                continue
            if attempt.is_affected_by_fault and any(other.status is FaultStatus.FOREIGN for other in attempt.faults):
                continue
            if attempt.start.time >= fault.time and attempt.start.id not in fault.candidate_ids:
                return attempt
        return None
