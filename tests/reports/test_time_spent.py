from pathlib import Path

import pytest

from faultcage.model.outcomes import Outcome
from faultcage.model.records import AttemptFinished, AttemptStarted, Plan, ProbePassed, Result, RunHeader, Session, Test
from faultcage.model.settings import RunSettings
from faultcage.reports.analysis.time_breakdown import format_time_breakdown
from faultcage.state.run_state import RunState


def describe_run(test_seconds, loading=0, shutdown=0, probe=0, kind="python", job_count=2, **settings):
    """Return the time breakdown of consecutive tests that take `test_seconds`, plus the other phases' seconds."""
    run = RunState(Path(), RunHeader(0, "", "", "", RunSettings(**settings)))
    run.apply_records(Session(0, "host", "", "cpu", job_count=job_count))
    run.apply_records(Plan([Test(f"test{index}", kind, "") for index in range(len(test_seconds))]))
    time = 0
    for index, seconds in enumerate(test_seconds):
        run.apply_records(AttemptStarted(index + 1, index, time, "host", "cpu", "process", ""))
        time += loading + seconds + shutdown
        result = Result(Outcome.PASS, duration=seconds + shutdown)
        run.apply_records(AttemptFinished(index + 1, time, result, shutdown_seconds=shutdown))
        run.apply_records(ProbePassed(time, "host", "cpu", probe))
    return " ".join(format_time_breakdown(run))


def test_time_breakdown_is_shown_only_for_a_slow_run():
    expected = "Time breakdown: loading 50%, tests 25%, shutdown 25%, probes 0%."
    assert describe_run([0.5] * 20, loading=1, shutdown=0.5).startswith(expected)
    assert describe_run([0.5] * 3, loading=1, shutdown=0.5) == ""


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ({"loading": 3, "isolation": "process"}, "--isolation auto"),
        ({"loading": 3, "isolation": "cold"}, "Leaving out --isolation cold"),
        ({"loading": 3, "isolation": "bundle"}, "--shard"),
        ({"loading": 3, "isolation": "process", "kind": "shell"}, "--shard"),
        ({"probe": 5, "health": "slow"}, "--health"),
        ({"job_count": 1}, "-j N"),
        ({}, "--shard"),
    ],
)
def test_advice_addresses_the_largest_share(arguments, advice):
    assert advice in describe_run([2] * 20, **arguments)


def test_parallelism_is_not_advised_when_it_cannot_shorten_the_run():
    assert describe_run([30], loading=40, isolation="process").endswith("probes 0%.")
    assert describe_run([30], job_count=1).endswith("probes 0%.")
    assert describe_run([10] * 3, job_count=4).endswith("probes 0%.")
    assert describe_run([1, 1, 30, 1]).endswith("The longest test, test2, took 30 s.")
