"""A googletest binary of many small cases, like a kernel library's sweep over sizes."""

import subprocess
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from measurement import BenchmarkError, Workload
from runners import CTest, Faultcage, GtestParallel, Runner
from scenarios import assign_faults, get_expected_outcomes
from targets import Target

_BINARY_NAME = "sum_test"
#: CRASHING_SIZES is a list such as ",3,17,". It is read at run time, so that one binary serves both scenarios.
_SOURCE = """
#include <gtest/gtest.h>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <string>
#include <vector>

class Sum : public testing::TestWithParam<long> {};
TEST_P(Sum, Size) {
  std::vector<long> values(GetParam());
  std::iota(values.begin(), values.end(), 1);
  EXPECT_EQ(std::accumulate(values.begin(), values.end(), 0L), GetParam() * (GetParam() + 1) / 2);
  std::string size = "," + std::to_string(GetParam()) + ",";
  if (std::strstr(std::getenv("CRASHING_SIZES"), size.c_str())) std::raise(SIGSEGV);
}
INSTANTIATE_TEST_SUITE_P(sweep, Sum, testing::Range(0L, long(CASE_COUNT)));
"""


def _build_binary(directory: Path, case_count: int) -> None:
    """Compile a test binary with `case_count` cases in `directory`."""
    (directory / "sum.cc").write_text(_SOURCE)
    command = ["g++", "-O2", f"-DCASE_COUNT={case_count}", "sum.cc", "-lgtest_main", "-lgtest", "-pthread"]
    result = subprocess.run([*command, "-o", _BINARY_NAME], cwd=directory, capture_output=True, text=True)
    if result.returncode:
        raise BenchmarkError(f"The workload 'googletest' failed to compile:\n{result.stderr}")


def generate_googletest_workloads(target: Target, options: Namespace) -> Iterator[Workload]:
    """Yield 2,000 cases, times --scale, on `target`: all passing, and with 1% crashing."""
    case_count = max(1, round(2000 * options.scale))
    directory = Path(tempfile.mkdtemp(prefix="googletest-", dir=options.work_directory))
    _build_binary(directory, case_count)
    case_names = [f"sweep/Sum.Size/{size}" for size in range(case_count)]
    commands = {f"{_BINARY_NAME}::{name}": [f"./{_BINARY_NAME}", f"--gtest_filter={name}"] for name in case_names}
    runners: list[Runner] = [Faultcage([*target.faultcage_options, _BINARY_NAME]), CTest(commands, directory)]
    if options.gtest_parallel:
        runners.append(GtestParallel(options.gtest_parallel, _BINARY_NAME))
    name_prefix = f"{case_count:,} googletest cases, {target.name}"
    for scenario, fault_fractions in {"healthy": {}, "1% crashes": {"crash": 0.01}}.items():
        faults = assign_faults(commands, fault_fractions, options.seed)
        crashing_sizes = ",".join(test_id.rpartition("/")[2] for test_id in faults)
        yield Workload(
            name=f"{name_prefix}, {scenario}",
            cwd=directory,
            environment=target.environment | {"CRASHING_SIZES": f",{crashing_sizes},"},
            runners=runners,
            expected_outcomes=get_expected_outcomes(dict.fromkeys(commands, "pass"), faults),
            baseline_name=f"{name_prefix}, healthy",
        )
