"""What a test binary reports about its cases, in a form that does not depend on its framework."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from faultcage.model.launch import ProcessExit
from faultcage.model.outcomes import Outcome
from faultcage.model.records import Result

_OUTCOMES_BY_SEVERITY = (Outcome.SKIP, Outcome.PASS, Outcome.XFAIL, Outcome.FAIL, Outcome.ERROR, Outcome.CRASH)
LEAK_REPORT = "ERROR: LeakSanitizer"


@dataclass
class Report:
    """The report of one process. Unlike the output, it does not contain what the cases print."""

    results: dict[str, Result] = field(default_factory=dict)
    #: The framework finished its run.
    is_complete: bool = False
    #: The statuses that the framework exits with if nothing failed.
    success_statuses: tuple[int, ...] = (0,)
    #: The statuses that it exits with for the failures in this report, unless main() returns another.
    failure_statuses: tuple[int, ...] = (1,)
    #: The framework's own check at exit, such as gMock's for leaked mocks, reported an error.
    failed_exit_check: bool = False
    #: The message for each case whose set-up or tear-down failed outside the case itself.
    fixture_errors: dict[str, str] = field(default_factory=dict)
    #: For a batch: the delimiter strings that the framework printed between cases, in order.
    #: See `Launch.boundary_pattern`.
    boundaries: list[str] = field(default_factory=list)
    #: For a batch: part of the output has no boundaries, so any case may have printed it.
    has_unbounded_output: bool = False

    @property
    def has_failed_case(self) -> bool:
        return any(result.outcome is Outcome.FAIL for result in self.results.values())

    def add_result(self, case_name: str, result: Result) -> None:
        """Record `result` for `case_name`. If several cases have that name, keep the most severe result."""
        earlier_result = self.results.setdefault(case_name, result)
        if _OUTCOMES_BY_SEVERITY.index(result.outcome) > _OUTCOMES_BY_SEVERITY.index(earlier_result.outcome):
            self.results[case_name] = result

    def explains_exit(self, process_exit: ProcessExit) -> bool:
        """Return True if `process_exit` is how a process with this report should end."""
        if not self.is_complete or process_exit.exit_code is None:
            return False
        if process_exit.timed_out or process_exit.survived_sigkill:
            return False
        if process_exit.exit_code in self.success_statuses:
            return True
        # LeakSanitizer reports after the framework has finished, with a status that a failure would hide.
        has_failure = bool(self.fixture_errors) or self.has_failed_case
        return has_failure and LEAK_REPORT not in process_exit.output

    def find_reliable_boundaries(self, printed_boundaries: Sequence[str]) -> set[str]:
        """Return the boundaries that delimit exactly one case's output, given those found in the output.

        A case can print a false boundary, and a custom printer can omit one. Either way the boundary's count in
        `printed_boundaries` differs from its count in this report, and it and its neighbours are unreliable.
        """
        if self.has_unbounded_output:
            return set()
        reported_counts = Counter(self.boundaries)
        printed_counts = Counter(printed_boundaries)
        reliable_boundaries = set(self.boundaries)
        for sequence in (self.boundaries, printed_boundaries):
            for index, boundary in enumerate(sequence):
                if reported_counts[boundary] != printed_counts[boundary]:
                    reliable_boundaries.difference_update(sequence[max(index - 1, 0) : index + 2])
        return reliable_boundaries


def summarize_failures(messages: Sequence[str]) -> str:
    """Return the first of `messages`, with the number of the others."""
    if not messages:
        return "it failed, with no failed assertion to show"
    if len(messages) == 1:
        return messages[0]
    return f"{messages[0]} (and {len(messages) - 1} more)"


def replace_invalid_xml_characters(text: str) -> str:
    """Return `text` without the two noncharacters that frameworks write to XML and parsers reject."""
    return text.replace("\ufffe", "\ufffd").replace("\uffff", "\ufffd")
