"""Time the selection of tests from 100,000 with 1,000 patterns.

Only the planner is timed, on tests that are already discovered. The row "no pattern" is its cost without selection.
"""

import itertools
import random
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from faultcage.adapters.interface import DiscoveredTest, Discovery, RunContext
from faultcage.devices.hardware import Hardware
from faultcage.lists.parser import parse_list
from faultcage.model.settings import RunSettings
from faultcage.plan.planner import Planner

TEST_FILE = "tests/test_ops.py"
DTYPES = ["float16", "bfloat16", "float32", "float64", "int8", "int32", "int64", "bool", "complex64", "uint8"]


class PrediscoveredAdapter:
    """A framework adapter that returns the tests `test_ids` for every entry, without running a process."""

    def __init__(self, test_ids: list[str]) -> None:
        self._tests = []
        for test_id in test_ids:
            name = f"{TEST_FILE}::{test_id}"
            self._tests.append(DiscoveredTest(name, name, test_id))

    def discover_tests(self, entries: Sequence[object], scope: object, executor: object) -> Discovery:
        return Discovery([self._tests] * len(entries), "python")


def create_operator_suite() -> tuple[list[str], list[str]]:
    """Return test ids in the style of PyTorch's operator tests, and patterns that each name an operator."""
    combinations = itertools.product(range(500), range(20), DTYPES)
    test_ids = [f"TestOpsCUDA::test_op{operator}_{shape}_cuda_{dtype}" for operator, shape, dtype in combinations]
    patterns = [f"*op{operator}_*_{dtype}" for operator in range(500) for dtype in ("bfloat16", "int8")]
    return test_ids, patterns


def create_size_suite() -> tuple[list[str], list[str]]:
    """Return the test ids of a sweep over sizes, in which no token is rare, and patterns that match any first size."""
    sizes = [str(2**exponent) for exponent in range(10)]
    combinations = list(itertools.product(sizes, sizes, sizes, sizes, DTYPES))
    test_ids = [f"test_dot[{'-'.join(parameters)}]" for parameters in combinations]
    patterns = [f"test_dot[*-{'-'.join(parameters[1:])}]" for parameters in random.Random(1).sample(combinations, 1000)]
    return test_ids, patterns


def time_planning(title: str, adapter: PrediscoveredAdapter, list_lines: Sequence[str] = (), **options: Any) -> None:
    """Print, under `title`, the time to plan the tests of `adapter` with `list_lines` and the run's `options`."""
    start_time = time.perf_counter()
    start_cpu_time = time.process_time()
    settings = RunSettings(("list",), **options)
    entries = parse_list("\n".join([TEST_FILE, *list_lines]), "list", Path.cwd())
    planner = Planner(entries, settings, Hardware("cpu"))
    tests = planner.build_plan(RunContext(settings, Path.cwd(), "cpu"), {"python": adapter}, None).tests
    times = f"{time.perf_counter() - start_time:5.2f} s, CPU {time.process_time() - start_cpu_time:.2f} s"
    unmarked_count = sum(not (test.preset_result or test.options.xfail) for test in tests)
    print(f"  {title:<14}{times}, {unmarked_count:,} tests selected and unmarked")


def main() -> None:
    for name, (test_ids, patterns) in {"operators": create_operator_suite(), "sizes": create_size_suite()}.items():
        print(f"{name}: {len(test_ids):,} tests, {len(patterns):,} patterns")
        adapter = PrediscoveredAdapter(test_ids)
        qualified_patterns = [f"{TEST_FILE}::{pattern}" for pattern in patterns]
        time_planning("no pattern", adapter)
        time_planning("named", adapter, tests=tuple(qualified_patterns))
        time_planning("-k", adapter, keyword=" or ".join(patterns))
        time_planning("known faults", adapter, [f"#{pattern}" for pattern in qualified_patterns])
        time_planning("xfail", adapter, [f"[xfail] {pattern}" for pattern in qualified_patterns])


if __name__ == "__main__":
    main()
