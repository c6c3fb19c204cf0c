"""Time faultcage, with its default options, beside its peers, and count each runner's wrong outcomes.

docs/speed.md describes the method.
"""

import argparse
import compileall
import os
import resource
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from googletest_workloads import generate_googletest_workloads
from measurement import BenchmarkError, Measurement, Workload, get_sort_key, measure_runner
from pytest_workloads import IMPORT_MODES, generate_parametrized_workloads, generate_suite_workloads
from report import Report
from runners import REPOSITORY_ROOT, CTest, Faultcage, GtestParallel, Pytest, PytestXdist, Runner
from scenarios import SCENARIOS
from suites import SUITE_LOCATORS, locate_custom_suite
from targets import TARGET_NAMES, Target, create_target
from torch7_workloads import generate_list_all_workloads

WORKLOAD_GENERATORS = {
    "googletest": generate_googletest_workloads,
    "list-all": generate_list_all_workloads,
    "parametrized": generate_parametrized_workloads,
}
WORKLOAD_NAMES = [*SUITE_LOCATORS, *WORKLOAD_GENERATORS]
RUNNER_NAMES = [runner.name for runner in (Faultcage, Pytest, PytestXdist, CTest, GtestParallel)]


def resolve_path(text: str) -> Path:
    return Path(text).resolve()


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)

    add_option = parser.add_argument_group("selection").add_argument
    add_option(
        "--workloads", nargs="+", choices=WORKLOAD_NAMES, default=[], help="default: all, unless --suite is given"
    )
    add_option("--suite", action="append", type=resolve_path, default=[], help="another pytest file or directory")
    add_option("--target", choices=TARGET_NAMES, default="cpu", help="default: cpu")
    add_option("--scenarios", nargs="+", choices=list(SCENARIOS), default=list(SCENARIOS), help="default: all")
    add_option("--imports", nargs="+", choices=IMPORT_MODES, default=IMPORT_MODES, help="default: both")
    add_option("--runners", nargs="+", choices=RUNNER_NAMES, default=RUNNER_NAMES, help="default: all")
    add_option("--scale", type=float, default=1.0, help="multiplies the size of each sample and generated suite")
    add_option("--seed", type=int, default=1, help="the seed of the samples and the faults")

    add_option = parser.add_argument_group("locations").add_argument
    add_option("--python", type=os.path.abspath, default=sys.executable, help="the suites' interpreter, with xdist")
    add_option("--jax-checkout", type=resolve_path, help="a checkout of the JAX release that --python has")
    add_option("--triton-checkout", type=resolve_path, help="a checkout of the Triton release that --python has")
    add_option(
        "--gtest-parallel", type=os.path.abspath, help="the gtest-parallel script; without it that peer is omitted"
    )
    add_option("--output-directory", type=resolve_path, help="receives results.md and results.json as results arrive")
    add_option("--keep-logs", action="store_true", help="keep every runner's output and result files")

    core_count = os.process_cpu_count() or 1
    add_option = parser.add_argument_group("measurement").add_argument
    add_option("--peer-jobs", type=int, nargs="+", default=[core_count, 2 * core_count], help="the job counts to try")
    add_option("--repeats", type=int, default=1, help="report the median of this many runs")
    add_option("--peer-timeout", type=float, default=120, help="seconds after which a peer is stopped (default: 120)")
    add_option("--timeout", type=float, default=600, help="the same for faultcage and reference runs (default: 600)")

    options = parser.parse_args()
    if options.scale <= 0:
        parser.error(f"--scale must be positive: got {options.scale:g}")
    if not options.workloads and not options.suite:
        options.workloads = WORKLOAD_NAMES
    return options


def generate_workloads(selection: str | Path, target: Target, options: argparse.Namespace) -> Iterator[Workload]:
    """Return the workloads on `target` for `selection`, a value of --workloads or --suite."""
    if isinstance(selection, Path):
        return generate_suite_workloads(locate_custom_suite(selection), target, options)
    if selection in SUITE_LOCATORS:
        return generate_suite_workloads(SUITE_LOCATORS[selection](options, target), target, options)
    return WORKLOAD_GENERATORS[selection](target, options)


def measure_best_job_count(runner: Runner, workload: Workload, options: argparse.Namespace) -> Measurement:
    """Try `runner` on `workload` with each of --peer-jobs, and return the median of --repeats runs with the best."""
    timeout_seconds = options.peer_timeout
    if isinstance(runner, Faultcage):
        timeout_seconds = options.timeout
    job_counts = [None]
    if runner.takes_job_count:
        job_counts = options.peer_jobs

    def measure_job_count(job_count: int | None) -> Measurement:
        return measure_runner(runner, workload, job_count, timeout_seconds, options.work_directory)

    best = min(map(measure_job_count, job_counts), key=get_sort_key)
    if best.timed_out:
        return best
    measurements = [best, *(measure_job_count(best.job_count) for _ in range(options.repeats - 1))]
    return sorted(measurements, key=get_sort_key)[len(measurements) // 2]


def run_benchmark(options: argparse.Namespace) -> int:
    """Measure all that `options` select, and return the exit status: 1 if a workload could not be measured."""
    report = Report(options.output_directory)
    target = create_target(options.target, options.work_directory)
    exit_status = 0
    for selection in [*options.workloads, *options.suite]:
        try:
            for workload in generate_workloads(selection, target, options):
                for runner in workload.runners:
                    if runner.name in options.runners:
                        report.add_measurement(workload, measure_best_job_count(runner, workload, options))
        except (BenchmarkError, FileNotFoundError) as error:
            print(f"{selection}: not measured. {error}", file=sys.stderr, flush=True)
            exit_status = 1
    print(f"\n{report.format_markdown()}")
    return exit_status


def main() -> int:
    options = parse_options()
    if options.output_directory:
        options.output_directory.mkdir(parents=True, exist_ok=True)
    # Injected crashes must not spend time on core dumps.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Without cached bytecode every import takes several times as long, which penalizes runners that import often.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    compileall.compile_dir(REPOSITORY_ROOT / "faultcage", quiet=1)
    with tempfile.TemporaryDirectory(prefix="faultcage-benchmark-", delete=not options.keep_logs) as work_directory:
        options.work_directory = resolve_path(work_directory)
        if options.keep_logs:
            print(f"Logs are in {work_directory}", flush=True)
        return run_benchmark(options)


if __name__ == "__main__":
    sys.exit(main())
