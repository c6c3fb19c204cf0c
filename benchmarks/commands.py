"""Time each command that reads or writes runs, on a list of 100 shell tests and on one of 100,000."""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from runners import RUNTESTS_COMMAND
from tabulate import tabulate
from timing import CommandResult, time_command

_TIMEOUT_SECONDS = 1800
#: Later commands read the run that an earlier one wrote.
_COMMANDS = {
    "--dry-run": [*RUNTESTS_COMMAND, "--list=list.txt", "--dry-run"],
    "a run, -j2": [*RUNTESTS_COMMAND, "--list=list.txt", "-j2", "--seed=1"],
    "report": [*RUNTESTS_COMMAND, "report"],
    "report --junit --html": [*RUNTESTS_COMMAND, "report", "--junit=junit.xml", "--html=report.html"],
    "compare": [*RUNTESTS_COMMAND, "compare", "latest", "results/latest/results.csv"],
    "history": [*RUNTESTS_COMMAND, "history"],
    "suggest": [*RUNTESTS_COMMAND, "suggest"],
    "faultcage.load()": [sys.executable, "-c", "import faultcage; faultcage.load()"],
    "--failed": [*RUNTESTS_COMMAND, "--failed"],
    "faultcage.run(), -j2": [sys.executable, "-c", "import faultcage; faultcage.run('list.txt', jobs=2)"],
}


def run_checked_command(argv: list[str], directory: Path) -> CommandResult:
    """Time `argv` in `directory`, and exit if it fails for any reason but a failing test."""
    result = time_command(argv, directory, directory / "output.log", _TIMEOUT_SECONDS)
    if result.exit_status not in (0, 1) or "Traceback" in result.output:
        sys.exit(f"{argv} exited with status {result.exit_status}:\n{result.output[-2000:]}")
    return result


def time_commands(directory: Path, test_count: int) -> list[str]:
    """Return the time and peak memory of each command, run in `directory` on `test_count` tests of which 1% fail."""
    with (directory / "list.txt").open("w") as list_file:
        for index in range(test_count):
            program = "/bin/true"
            if index % 100 == 0:
                program = "/bin/false"
            print(f"test_{index} $ {program}", file=list_file)
    results = [run_checked_command(argv, directory) for argv in _COMMANDS.values()]
    return [f"{result.seconds:.2f} s, {result.peak_memory_mb:.0f} MB" for result in results]


def measure_median_milliseconds(argv: list[str], directory: Path) -> float:
    """Return the median time of 21 runs of `argv` in `directory`."""
    return 1000 * statistics.median(run_checked_command(argv, directory).seconds for _ in range(21))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--test-counts", type=int, nargs="+", default=[100, 100_000])
    columns = {"command": list(_COMMANDS)}
    for test_count in parser.parse_args().test_counts:
        with tempfile.TemporaryDirectory() as directory:
            columns[f"{test_count:,} tests"] = time_commands(Path(directory), test_count)
    print(tabulate(columns, "keys", "github"))
    with tempfile.TemporaryDirectory() as directory:
        help_milliseconds = measure_median_milliseconds([*RUNTESTS_COMMAND, "--help"], Path(directory))
        click_milliseconds = measure_median_milliseconds([sys.executable, "-c", "import click"], Path(directory))
    print(f"--help takes {help_milliseconds:.0f} ms, and importing click {click_milliseconds:.0f} ms.")


if __name__ == "__main__":
    main()
