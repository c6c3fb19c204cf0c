"""The workloads that pytest can run: real suites in each scenario, and one large parametrized test."""

import json
import os
import shlex
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from measurement import Workload, measure_reference
from runners import CTest, Faultcage, Pytest, PytestXdist, Runner
from scenarios import SCENARIOS, assign_faults, get_expected_outcomes
from suites import Suite
from targets import Target

IMPORT_MODES = ("forkable", "opens-device")
_PLUGIN_DIRECTORY = Path(__file__).resolve().with_name("plugin")
_CTEST_SKIP_PROPERTY = 'SKIP_REGULAR_EXPRESSION "\\n1 (skipped|xfailed)"'
_PARAMETRIZED_TEST_SOURCE = """\
import pytest


@pytest.mark.parametrize("index", range({case_count}))
def test_case(index):
    assert index >= 0
"""


def _prepare_environment(
    suite: Suite, target: Target, options: Namespace, faults: dict[str, str], import_mode: str
) -> dict[str, str]:
    """Write the plugin's settings for `faults` and `import_mode`, and return an environment that loads the plugin."""
    settings = {
        "root_directory": str(suite.root_directory),
        "seed": options.seed,
        "sample_fraction": suite.sample_fraction,
        "target": target.name,
        "import_opens_device": import_mode == "opens-device",
        "faults": faults,
    }
    with tempfile.NamedTemporaryFile("w", suffix=".json", dir=options.work_directory, delete=False) as settings_file:
        json.dump(settings, settings_file)
    environment = target.environment | suite.environment
    environment["BENCHMARK_PLUGIN_SETTINGS"] = settings_file.name
    # A cache directory of its own keeps pytest from writing one into the checkout.
    pytest_options = ["-p", "benchmark_plugin", "-o", f"cache_dir={options.work_directory / 'pytest-cache'}"]
    environment["PYTEST_ADDOPTS"] = shlex.join([*pytest_options, *suite.pytest_options])
    python_path = [str(_PLUGIN_DIRECTORY)]
    if environment.get("PYTHONPATH"):
        python_path.append(environment["PYTHONPATH"])
    environment["PYTHONPATH"] = os.pathsep.join(python_path)
    return environment


def _create_runners(suite: Suite, target: Target, options: Namespace) -> list[Runner]:
    """Return the runners that collect `suite` themselves."""
    return [
        Faultcage([f"--python={options.python}", *target.faultcage_options, *suite.test_paths]),
        Pytest(options.python, suite.test_paths),
        PytestXdist(options.python, suite.test_paths),
    ]


def generate_suite_workloads(suite: Suite, target: Target, options: Namespace) -> Iterator[Workload]:
    """Run `suite` on `target` with pytest for reference, then yield it for each of --imports and --scenarios.

    The reference run also fills the caches of bytecode and compiled kernels, so that no timed runner pays for that.
    """
    suite = replace(suite, sample_fraction=suite.sample_fraction * options.scale)
    reference_runner = Pytest(options.python, suite.test_paths)
    reference_environment = _prepare_environment(suite, target, options, {}, "forkable")
    reference_workload = Workload(f"{suite.name}, {target.name}", suite.root_directory, reference_environment)
    reference = measure_reference(reference_runner, reference_workload, None, options.timeout, options.work_directory)
    print(f"{reference_workload.name}: reference run: {reference.seconds:.2f} s", flush=True)

    # A fault in a test with an xfail mark would be an expected failure.
    reports = reference_runner.read_reports(reference.output_directory)
    xpassed_ids = {test_id for test_id, outcome in reports if outcome == "xpassed"}
    passing_ids = {test_id for test_id, outcome in reference.outcomes.items() if outcome == "pass"} - xpassed_ids

    commands = {test_id: [options.python, "-m", "pytest", "-q", test_id] for test_id in reference.outcomes}
    runners = [*_create_runners(suite, target, options), CTest(commands, suite.root_directory, _CTEST_SKIP_PROPERTY)]
    for import_mode in options.imports:
        name_prefix = f"{suite.name}, {target.name}, {import_mode}"
        for scenario in options.scenarios:
            faults = assign_faults(passing_ids, SCENARIOS[scenario], options.seed)
            yield Workload(
                name=f"{name_prefix}, {scenario}",
                cwd=suite.root_directory,
                environment=_prepare_environment(suite, target, options, faults, import_mode),
                runners=runners,
                expected_outcomes=get_expected_outcomes(reference.outcomes, faults),
                baseline_name=f"{name_prefix}, healthy",
            )


def generate_parametrized_workloads(target: Target, options: Namespace) -> Iterator[Workload]:
    """Yield one passing test with 10,000 cases and with 100,000, times --scale. The first is the baseline."""
    baseline_name = None
    for unscaled_count in (10_000, 100_000):
        case_count = max(1, round(unscaled_count * options.scale))
        directory = Path(tempfile.mkdtemp(prefix="parametrized-", dir=options.work_directory))
        (directory / "pytest.ini").write_text("[pytest]\n")
        (directory / "test_cases.py").write_text(_PARAMETRIZED_TEST_SOURCE.format(case_count=case_count))
        suite = Suite(f"{case_count:,} parametrized cases, {target.name}", directory, ["test_cases.py"])
        baseline_name = baseline_name or suite.name
        yield Workload(
            name=suite.name,
            cwd=directory,
            environment=_prepare_environment(suite, target, options, {}, "forkable"),
            runners=_create_runners(suite, target, options),
            expected_outcomes={f"test_cases.py::test_case[{index}]": "pass" for index in range(case_count)},
            baseline_name=baseline_name,
        )
