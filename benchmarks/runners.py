"""The test runners that are compared: how each is started, and how its outcomes are read."""

import csv
import json
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parent.parent
RUNTESTS_COMMAND = [sys.executable, str(REPOSITORY_ROOT / "runtests.py")]

#: For each test id: pass, skip or fail. faultcage also reports crash and gpu_fault, which are fail to its peers.
type Outcomes = dict[str, str]


class Runner(ABC):
    #: The value of --runners that selects this runner.
    name: str
    #: Whether the benchmark tries each of --peer-jobs, and reports the best.
    takes_job_count = True

    @abstractmethod
    def prepare_command(self, output_directory: Path, job_count: int) -> list[str]:
        """Return the command that runs `job_count` tests at a time, and keeps its files in `output_directory`."""

    @abstractmethod
    def read_outcomes(self, output_directory: Path, output: str) -> Outcomes:
        """Return the outcome of each test that finished, from `output_directory` or the command's `output`."""


@dataclass
class Faultcage(Runner):
    """Runs faultcage with `arguments`. It chooses its own job count, and has no history of earlier runs."""

    arguments: Sequence[str]
    name = "faultcage"
    takes_job_count = False

    def prepare_command(self, output_directory: Path, job_count: int) -> list[str]:
        return [*RUNTESTS_COMMAND, f"--results={output_directory / 'results'}", "--seed=1", *self.arguments]

    def read_outcomes(self, output_directory: Path, output: str) -> Outcomes:
        csv_path = output_directory / "results/latest/results.csv"
        if not csv_path.exists():
            return {}
        equivalent_outcomes = {"no_asserts": "pass", "xfail": "skip", "error": "fail", "xpass": "fail"}
        outcomes = {}
        with csv_path.open(newline="") as csv_file:
            for row in csv.DictReader(csv_file):
                if row["outcome"] != "known_fault":
                    outcomes[row["test"]] = equivalent_outcomes.get(row["outcome"], row["outcome"])
        return outcomes


@dataclass
class Pytest(Runner):
    """Runs `test_paths` in one pytest process of the interpreter `python`. The benchmark's plugin must be loaded."""

    python: str
    test_paths: Sequence[str]
    name = "pytest"
    takes_job_count = False

    def prepare_command(self, output_directory: Path, job_count: int) -> list[str]:
        outcomes_option = f"--outcomes-file={output_directory / 'outcomes.jsonl'}"
        return [self.python, "-m", "pytest", "-q", outcomes_option, *self.test_paths]

    def read_outcomes(self, output_directory: Path, output: str) -> Outcomes:
        equivalent_outcomes = {"passed": "pass", "xpassed": "pass", "skipped": "skip", "failed": "fail"}
        outcomes: Outcomes = {}
        for test_id, pytest_outcome in self.read_reports(output_directory):
            # A test has a report for each phase and subtest, and fails if any of them does.
            if outcomes.get(test_id) != "fail":
                outcomes[test_id] = equivalent_outcomes.get(pytest_outcome, "fail")
        return outcomes

    def read_reports(self, output_directory: Path) -> list[tuple[str, str]]:
        """Return the test id and pytest's outcome of each report that the plugin recorded in `output_directory`."""
        outcomes_path = output_directory / "outcomes.jsonl"
        if not outcomes_path.exists():
            return []
        return [tuple(json.loads(line)) for line in outcomes_path.read_text().splitlines()]


class PytestXdist(Pytest):
    """Runs pytest-xdist, which may replace any number of crashed workers."""

    name = "pytest-xdist"
    takes_job_count = True

    def prepare_command(self, output_directory: Path, job_count: int) -> list[str]:
        command = super().prepare_command(output_directory, job_count)
        return [*command, f"-n{job_count}", "--max-worker-restart=1000000"]


@dataclass
class CTest(Runner):
    """Runs the command of each test id in `commands`, in `cwd`, with the CTest test `properties`."""

    commands: dict[str, list[str]]
    cwd: Path
    properties: str = ""
    name = "ctest"

    def prepare_command(self, output_directory: Path, job_count: int) -> list[str]:
        properties = f"WORKING_DIRECTORY [==[{self.cwd}]==] {self.properties}"
        with (output_directory / "CTestTestfile.cmake").open("w") as cmake_file:
            for index, argv in enumerate(self.commands.values()):
                quoted_arguments = " ".join(f"[==[{argument}]==]" for argument in argv)
                print(f"add_test(t{index} {quoted_arguments})", file=cmake_file)
                print(f"set_tests_properties(t{index} PROPERTIES {properties})", file=cmake_file)
        return ["ctest", "--test-dir", str(output_directory), f"-j{job_count}"]

    def read_outcomes(self, output_directory: Path, output: str) -> Outcomes:
        test_ids = list(self.commands)
        equivalent_outcomes = {"Passed": "pass", "Skipped": "skip"}
        outcomes = {}
        for index, status in re.findall(r"Test +#\d+: t(\d+) \.* *\**(\w+)", output):
            outcomes[test_ids[int(index)]] = equivalent_outcomes.get(status, "fail")
        return outcomes


@dataclass
class GtestParallel(Runner):
    """Runs the googletest binary `binary_name`, in the current directory, with the gtest-parallel `script`."""

    script: str
    binary_name: str
    name = "gtest-parallel"

    def prepare_command(self, output_directory: Path, job_count: int) -> list[str]:
        # gtest-parallel keeps the durations of earlier runs under HOME.
        command = ["env", f"HOME={output_directory}", sys.executable, self.script, f"-w{job_count}"]
        return [*command, f"--dump_json_test_results={output_directory / 'results.json'}", f"./{self.binary_name}"]

    def read_outcomes(self, output_directory: Path, output: str) -> Outcomes:
        results_path = output_directory / "results.json"
        if not results_path.exists():
            return {}
        outcomes = {}
        for suite_name, cases in json.loads(results_path.read_text())["tests"].items():
            for case_name, case in cases.items():
                outcomes[f"{self.binary_name}::{suite_name}.{case_name}"] = {"PASS": "pass"}.get(case["actual"], "fail")
        return outcomes
