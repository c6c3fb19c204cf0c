"""`bisect commits`: measuring the test's failure rate on each commit that the search requests."""

import shutil
import tempfile
import time
from pathlib import Path
from statistics import mean

from faultcage.flaky.bisection_result import BisectionResult, BisectionStatus
from faultcage.flaky.budget import Budget, BudgetExhausted
from faultcage.flaky.build_workspace import BuildWorkspace
from faultcage.flaky.commit_preparation import CommitPreparer, UntestableCommit
from faultcage.flaky.commit_search import CommitSearch
from faultcage.flaky.host_losses import find_host_losses
from faultcage.flaky.investigation import Investigation
from faultcage.flaky.rates import Counts
from faultcage.flaky.samples import RunConditions, Sample, count_failures
from faultcage.flaky.sampling import Sampler
from faultcage.flaky.worktree import find_checkout_root, read_commit_range, remove_worktree
from faultcage.model.outcomes import Outcome
from faultcage.model.records import Test
from faultcage.model.schema import to_mapping
from faultcage.util.errors import SetupError

_WORKSPACE_NAME_PREFIX = "faultcage-bisect-"
#: The index of the commit to test next, or the result.
_SearchStep = int | BisectionResult


class CommitBisection:
    """The public attributes have the results so far, even if `find_causes` raises an exception."""

    _preparer: CommitPreparer

    def __init__(self, investigation: Investigation, budget: Budget, confidence: float) -> None:
        self.investigation = investigation
        self.confidence = confidence
        self.result = BisectionResult(BisectionStatus.INTERRUPTED)
        self._budget = budget
        self._checkout_root = find_checkout_root(investigation.cwd)
        parameters = investigation.parameters
        self.commits = read_commit_range(self._checkout_root, parameters["good"], parameters["bad"])
        self.search = CommitSearch(self.commits.parents, confidence)
        self._indexes_by_hash = {commit_hash: index for index, commit_hash in enumerate(self.commits.hashes)}
        for note in investigation.get_notes("runs") + investigation.get_notes("host_loss"):
            self.search.record_counts(self._indexes_by_hash[note["commit"]], Counts(note["failures"], note["runs"]))
        self.untestable_reasons: dict[int, str] = {
            self._indexes_by_hash[note["commit"]]: note["why"] for note in investigation.get_notes("untestable")
        }
        self.search.untestable_commits.update(self.untestable_reasons)

    @property
    def run_count(self) -> int:
        return sum(counts.runs for counts in self.search.counts.values())

    @property
    def build_count(self) -> int:
        return len(self.investigation.get_notes("build")) + len(self.untestable_reasons)

    def find_causes(self) -> None:
        """Build and test commits in a temporary workspace until the search has a result or the budget is spent."""
        investigation = self.investigation
        if self.commits.hashes[0] != investigation.parameters["good"]:
            investigation.show_message(
                f"--good is on another branch, so the good end is the merge base: {self.commits.format_commit(0)}"
            )
        for note in investigation.get_notes("workshop"):
            # A driver that was killed leaves its workspace behind.
            self._remove_workspace(BuildWorkspace(self._checkout_root, investigation.cwd, Path(note["folder"])))
        # The workspace is outside the checkout, so that no search of parent directories finds the user's files.
        directory = Path(tempfile.mkdtemp(prefix=_WORKSPACE_NAME_PREFIX)).resolve()
        workspace = BuildWorkspace(self._checkout_root, investigation.cwd, directory)
        self._preparer = CommitPreparer(investigation, workspace)
        try:
            investigation.write_note("workshop", folder=str(directory))
            investigation.keep_run_directory()
            workspace.cache_directory.mkdir()
            self._record_host_losses()
            step = self._choose_next_step(built_commit=None)
            while not isinstance(step, BisectionResult):
                step = self._process_commit(step)
            self.result = step
        except BudgetExhausted:
            self.result = BisectionResult(BisectionStatus.OUT_OF_BUDGET, candidates=self.search.list_candidates())
        finally:
            self._remove_workspace(workspace)

    def _record_host_losses(self) -> None:
        """Count each run of an earlier session during which the host went down as a failure of its commit."""
        investigation = self.investigation
        run = investigation.journal.run
        if run.running_attempts:
            with investigation.create_driver():
                pass  # opening a driver records how the attempts of the last session ended
        recorded_rows = {note["row"] for note in investigation.get_notes("host_loss")}
        for loss in find_host_losses(run):
            earlier_notes = [note for note in investigation.get_notes("visit") if note["first_row"] <= loss.row_index]
            if not earlier_notes or loss.row_index in recorded_rows:
                continue
            commit_hash = earlier_notes[-1]["commit"]
            commit = self._indexes_by_hash[commit_hash]
            counts = Counts(failures=1, runs=1)
            investigation.write_note("host_loss", commit=commit_hash, row=loss.row_index, **to_mapping(counts))
            self.search.record_counts(commit, counts)
            self._show_progress(commit, f"{loss.sample.message}, which counts as a failure.")

    def _remove_workspace(self, workspace: BuildWorkspace) -> None:
        # The path may come from the notes file, so check it before deleting anything.
        if workspace.directory.name.startswith(_WORKSPACE_NAME_PREFIX):
            remove_worktree(self._checkout_root, workspace.worktree)
            shutil.rmtree(workspace.directory, ignore_errors=True)

    def _show_progress(self, commit: int, message: str) -> None:
        self.investigation.show_message(f"{self.commits.format_commit(commit)}: {message}")

    def _choose_next_step(self, built_commit: int | None) -> _SearchStep:
        """Return the search's next step after `built_commit`, given the measured durations of builds and runs."""
        run_notes = self.investigation.get_notes("runs")
        if not run_notes:
            return self.search.choose_next_step(built_commit, build_cost=0)
        seconds_per_run = sum(note["seconds"] for note in run_notes) / sum(note["runs"] for note in run_notes)
        build_notes = self.investigation.get_notes("build")
        # The first build is often the only one that is not incremental.
        seconds_per_build = mean(note["seconds"] for note in build_notes[1:] or build_notes)
        return self.search.choose_next_step(built_commit, seconds_per_build / seconds_per_run)

    def _process_commit(self, commit: int) -> _SearchStep:
        """Measure `commit` or mark it as untestable, and return the search's next step."""
        self._budget.spend_runs(0)
        try:
            step = self._build_and_measure(commit)
        except UntestableCommit as error:
            if commit == self.search.bad_commit:
                description = self.commits.format_commit(commit)
                raise SetupError(f"The bad end, {description}, cannot be tested: {error}") from None
            self.investigation.write_note("untestable", commit=self.commits.hashes[commit], why=str(error))
            self.untestable_reasons[commit] = str(error)
            self.search.untestable_commits.add(commit)
            self._show_progress(commit, f"skipped, since {error}")
            return self._choose_next_step(built_commit=None)
        top_candidates = [
            f"{self.commits.hashes[candidate][:8]} {probability:.0%}"
            for candidate, probability in self.search.list_candidates()[:3]
        ]
        self._show_progress(commit, f"{self.search.counts[commit]} failed. Candidates: {', '.join(top_candidates)}")
        return step

    def _build_and_measure(self, commit: int) -> _SearchStep:
        """Build `commit`, verify the build, and run the test on it. Return the search's next step."""
        investigation = self.investigation
        start_time = time.monotonic()
        commit_hash = self.commits.hashes[commit]
        self._preparer.build_commit(commit_hash)
        with self._preparer.create_driver() as driver:
            test = self._preparer.discover_test(driver)
            self._preparer.verify_modules(driver, test)
            investigation.write_note("visit", commit=commit_hash, first_row=len(driver.journal.run.planned_tests))
            sampler = Sampler(investigation, driver)
            self._preparer.verify_programs(test)
            self._preparer.verify_libraries(sampler, test)
            return self._measure_commit(commit, test, sampler, driver.job_count, time.monotonic() - start_time)

    def _measure_commit(
        self, commit: int, test: Test, sampler: Sampler, job_count: int, build_seconds: float
    ) -> _SearchStep:
        """Run `test` in rounds of `job_count` until the search's step is no longer `commit`, and return that step.

        `build_seconds` is stored with the first counted run.
        """
        commit_hash = self.commits.hashes[commit]
        initial_fault_count = self._count_unattributed_faults()
        recorded_counts = Counts()
        round_start_time = time.monotonic()
        step: _SearchStep = commit

        def plan_round(samples: list[Sample]) -> list[RunConditions]:
            nonlocal recorded_counts, round_start_time, step
            failures, runs = count_failures(self._select_valid_samples(commit, test, samples))
            # Only this test runs, so a fault that is attributed to none of its runs is still a failure of one.
            new_fault_count = self._count_unattributed_faults() - initial_fault_count
            counts = Counts(min(failures + new_fault_count, runs), runs)
            if counts != recorded_counts:
                if not recorded_counts.runs:
                    self.investigation.write_note("build", commit=commit_hash, seconds=build_seconds)
                # A late kernel line can change an earlier sample, so the increment is a difference of totals.
                increment = counts.subtract_counts(recorded_counts)
                seconds = time.monotonic() - round_start_time
                self.investigation.write_note("runs", commit=commit_hash, seconds=seconds, **to_mapping(increment))
                self.search.record_counts(commit, increment)
                recorded_counts = counts
                round_start_time = time.monotonic()
                step = self._choose_next_step(built_commit=commit)
            if step != commit:
                return []
            return [RunConditions()] * max(1, int(min(job_count, self._budget.remaining_runs)))

        sampler.run_rounds(test, plan_round, self._budget)
        return step

    def _count_unattributed_faults(self) -> int:
        return len(list(self.investigation.journal.run.iterate_fault_rows()))

    def _select_valid_samples(self, commit: int, test: Test, samples: list[Sample]) -> list[Sample]:
        """Return the `samples` in which `test` really ran. Raise UntestableCommit if `commit` has had only others."""
        valid_samples = [
            sample
            for sample in samples
            if sample.outcome != Outcome.SKIP and not self._preparer.is_command_missing(test, sample)
        ]
        if samples and not valid_samples and not self.search.counts[commit].runs:
            raise UntestableCommit(f"the test does not run there: {samples[0].outcome}, {samples[0].message}")
        return valid_samples
