"""`bisect order`: running the subsets that the search requests, and writing a list that reproduces the failure."""

from collections import defaultdict, deque
from dataclasses import replace
from pathlib import Path

from faultcage.adapters.registry import get_entry_parser
from faultcage.flaky.bisection_result import BisectionResult, BisectionStatus
from faultcage.flaky.budget import Budget
from faultcage.flaky.host_losses import find_host_losses
from faultcage.flaky.investigation import (
    Investigation,
    find_named_test,
    is_active_and_runnable,
    list_predecessors,
    require_runnable,
)
from faultcage.flaky.order_search import EMPTY_SUBSET, OrderSearch, Subset
from faultcage.flaky.order_sequences import LIST_SOURCE, CandidateSequence, build_list_sequences, read_stored_sequence
from faultcage.flaky.samples import Sample
from faultcage.flaky.sampling import Sampler
from faultcage.lists.writer import format_entry, format_prose
from faultcage.model.outcomes import Outcome
from faultcage.model.records import Test
from faultcage.model.schema import from_mapping, to_mapping
from faultcage.util.errors import SetupError
from faultcage.util.files import replace_file
from faultcage.util.secrets import find_secret_variables, mask_secrets
from faultcage.util.text import format_name_list

REPRODUCTION_FILE = "reproduce.txt"


class OrderBisection:
    """The public attributes have the results so far, even if `find_causes` raises an exception.

    In the notes, a `lineup` is a `CandidateSequence`, and a `probe` is one run of a subset and the target.
    """

    target: Test
    _sampler: Sampler

    def __init__(self, investigation: Investigation, budget: Budget, confidence: float) -> None:
        self.investigation = investigation
        self.confidence = confidence
        self.run_count = 0
        #: The sequence that was searched last, and its search.
        self.sequence: CandidateSequence | None = None
        self.search: OrderSearch | None = None
        self.result = BisectionResult(BisectionStatus.INTERRUPTED)
        #: A failure of the target after only the tests that cause it.
        self.example_failure: Sample | None = None
        self.reproduction_path: Path | None = None
        self._budget = budget
        self._runnable_tests: dict[str, Test] = {}

    def find_causes(self) -> None:
        """Search the candidate sequences in turn, until one raises the target's failure rate."""
        investigation = self.investigation
        with investigation.create_driver(discover_all=True) as driver:
            tests = driver.discover_plan().tests
            self.target = find_named_test(investigation.settings.tests[0], tests)
            require_runnable(self.target)
            self._runnable_tests = {test.name: test for test in tests if is_active_and_runnable(test)}
            self._sampler = Sampler(investigation, driver)
            self._record_host_loss()
            sequences = self._load_sequences(tests)
            used_tests = {name: self._runnable_tests[name] for sequence in sequences for name in sequence.test_names}
            investigation.record_build([*used_tests.values(), self.target])
            for sequence_index, sequence in enumerate(sequences):
                search = self._search_sequence(sequence_index, sequence)
                # State that leaks between processes also leaks within a worker. The list's order with a process
                # each can therefore add something only if the target never failed, which a worker may have caused.
                is_conclusive = sequence.source == LIST_SOURCE and search.counts[EMPTY_SUBSET].failures > 0
                if self.result.status is not BisectionStatus.NO_DIFFERENCE or is_conclusive:
                    return

    def list_candidate_names(self) -> list[str]:
        """Return the names of the tests that the current search has not excluded."""
        assert self.sequence and self.search
        return [self.sequence.test_names[index] for index, _ in self.search.list_candidates()]

    def _record_host_loss(self) -> None:
        """If the host went down while the target ran after the last started subset, store that run as a failure."""
        investigation = self.investigation
        start_notes = investigation.get_notes("probe_start")
        if not start_notes or start_notes[-1]["probe_count"] < len(investigation.get_notes("probe")):
            return
        start_note = start_notes[-1]
        for loss in find_host_losses(investigation.journal.run):
            if loss.row_index < start_note["first_row"]:
                continue
            if loss.test_names == [investigation.get_stored_name(self.target)]:
                investigation.write_note("probe", **start_note["probe"], sample=loss.sample)
            else:
                investigation.show_message(
                    f"The machine went down while {format_name_list(loss.test_names)} ran, so that sequence is "
                    "repeated. If it happens again, make that test a known fault and start a new search."
                )

    def _load_sequences(self, tests: list[Test]) -> list[CandidateSequence]:
        """Return the sequences of `tests` to search. They are stored, so that later runs do not change a search."""
        if not self.investigation.get_notes("lineup"):
            self.investigation.write_note("lineup", lineups=list(map(to_mapping, self._choose_sequences(tests))))
        stored_sequences = self.investigation.get_notes("lineup")[0]["lineups"]
        sequences = [from_mapping(CandidateSequence, mapping) for mapping in stored_sequences]
        missing_names = {name for sequence in sequences for name in sequence.test_names} - self._runnable_tests.keys()
        if missing_names:
            raise SetupError(
                f"These tests were removed after the search began: {format_name_list(sorted(missing_names))}. "
                "Leave out --resume."
            )
        return sequences

    def _choose_sequences(self, tests: list[Test]) -> list[CandidateSequence]:
        """Return the order of the latest run, if the list does not cover it, and then the order of `tests`."""
        predecessors = list_predecessors(tests, self.target)
        sequences = build_list_sequences(self.investigation, self._sampler, predecessors, self.target)
        stored = read_stored_sequence(self.investigation, self.target, self._runnable_tests)
        if stored and (stored.uses_workers or set(stored.test_names) - {test.name for test in predecessors}):
            sequences.insert(0, stored)
        if not sequences:
            raise SetupError(f"No test runs before {self.target.name} in the list. Try: runtests stress")
        return sequences

    def _search_sequence(self, sequence_index: int, sequence: CandidateSequence) -> OrderSearch:
        """Search `sequence`, which has `sequence_index` in the notes. Set `result`, and return the search."""
        self.investigation.show_message(
            f"Searching the {len(sequence.test_names)} tests before {self.target.name} in {sequence.source}, "
            f"{describe_isolation(sequence)}."
        )
        # The search is deterministic, so replaying the stored samples restores its state.
        stored_samples: defaultdict[Subset, deque[Sample]] = defaultdict(deque)
        for note in self.investigation.get_notes("probe"):
            if note["lineup"] == sequence_index:
                stored_samples[Subset(note["prefix"], tuple(note["later"]))].append(Sample(*note["sample"]))
        latest_failures: dict[Subset, Sample] = {}

        def sample_subset(subset: Subset) -> bool:
            pending_samples = stored_samples[subset]
            sample = pending_samples.popleft() if pending_samples else self._run_subset(sequence_index, subset)
            self.run_count += 1
            if sample.failed:
                latest_failures[subset] = sample
            return sample.failed

        self.sequence = sequence
        self.result = BisectionResult(BisectionStatus.INTERRUPTED)
        self.search = OrderSearch(len(sequence.test_names), self.confidence, sample_subset)
        self.result = self.search.find_causes()
        if cause_indexes := self.result.cause_indexes:
            self.example_failure = latest_failures[Subset.from_indexes(cause_indexes)]
            self._write_reproduction([self._runnable_tests[sequence.test_names[index]] for index in cause_indexes])
        return self.search

    def _run_subset(self, sequence_index: int, subset: Subset) -> Sample:
        """Run `subset` of the current sequence and then the target. Store the sample under `sequence_index`."""
        investigation = self.investigation
        sequence = self.sequence
        assert sequence
        self._budget.spend_runs(1)
        seed = sequence.seed
        if seed is None:
            seed = investigation.choose_seed()
        test_names = [sequence.test_names[index] for index in subset.test_indexes]
        subset_fields = {"lineup": sequence_index, "prefix": subset.prefix_length, "later": subset.later_indexes}
        investigation.write_note(
            "probe_start",
            probe=subset_fields,
            probe_count=len(investigation.get_notes("probe")),
            first_row=len(investigation.journal.run.planned_tests),
        )
        predecessors = [self._runnable_tests[name] for name in test_names]
        sample = self._sampler.run_sequence(predecessors, self.target, seed, sequence.uses_workers)
        if sample.outcome == Outcome.SKIP and not self.run_count:
            raise SetupError(f"{self.target.name} skips, so it cannot be bisected: {sample.message}")
        investigation.write_note("probe", **subset_fields, sample=sample)
        investigation.show_message(
            f"[{self.run_count + 1}] {sample.outcome} {_describe_predecessors(test_names)}; "
            f"candidates: {format_name_list(self.list_candidate_names(), 3)}"
        )
        return sample

    def _write_reproduction(self, causing_tests: list[Test]) -> None:
        """Write a list of `causing_tests` and the target to the run directory, without the values of secrets."""
        lines = [format_prose("The last test fails after the others, as runtests bisect order found.")]
        for test in (*causing_tests, self.target):
            secret_variables = dict(find_secret_variables(test.options.env))
            lines += [format_prose(f"Set the secret {name} in the environment.") for name in secret_variables]
            public_env = tuple((name, value) for name, value in test.options.env if name not in secret_variables)
            public_test = replace(test, options=replace(test.options, env=public_env))
            lines.append(format_entry(get_entry_parser(test.kind).build_entry(public_test)))
        self.reproduction_path = self.investigation.run_directory / REPRODUCTION_FILE
        replace_file(self.reproduction_path, mask_secrets("\n".join(lines) + "\n").encode())


def describe_isolation(sequence: CandidateSequence) -> str:
    """Return a phrase that says whether the tests of `sequence` share processes."""
    if sequence.uses_workers:
        return "sharing a process where they can"
    return "each in a process of its own"


def _describe_predecessors(test_names: list[str]) -> str:
    """Return a phrase that says that the target ran after `test_names`."""
    if not test_names:
        return "alone"
    if len(test_names) > 2:
        return f"after {len(test_names)} tests"
    return f"after {format_name_list(test_names)}"
