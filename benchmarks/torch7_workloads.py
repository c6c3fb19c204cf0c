"""The bundled list of cutorch tests, on the embedded Torch7 runtime."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from measurement import Workload, measure_reference
from runners import REPOSITORY_ROOT, CTest, Faultcage
from targets import Target

from faultcage.lists.parser import parse_list
from faultcage.model.entries import EntryState

_CTEST_PROPERTIES = r'PASS_REGULAR_EXPRESSION "\\[PASS\\]" SKIP_REGULAR_EXPRESSION "\\[SKIP\\]"'


def generate_list_all_workloads(target: Target, options: Namespace) -> Iterator[Workload]:
    """Yield `--list all` on `target`. The reference is each test's own `th` command, run by CTest."""
    directory = options.work_directory
    embedded_th = str(Path(sys.executable).with_name("faultcage-th"))
    commands = {}
    for entry in parse_list((REPOSITORY_ROOT / "testlists/all.txt").read_text(), "all", directory):
        if entry.state is EntryState.ACTIVE:
            commands[entry.target] = [embedded_th, "-lcutorch", "-e", f"cutorch.test('^{entry.target}$', 1)"]
    ctest = CTest(commands, directory, _CTEST_PROPERTIES)
    faultcage = Faultcage(["--list=all", "--th=embedded", *target.faultcage_options])
    workload = Workload(f"--list all, {target.name}", directory, target.environment, [faultcage, ctest])
    reference = measure_reference(ctest, workload, os.process_cpu_count(), options.timeout, directory)
    yield replace(workload, expected_outcomes=reference.outcomes)
