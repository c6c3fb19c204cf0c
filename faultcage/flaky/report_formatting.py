"""The text that the reports of stress and of the bisections share."""

import shlex
from dataclasses import replace

from faultcage.flaky.investigation import Investigation, JsonObject
from faultcage.flaky.rates import Counts, compute_interval
from faultcage.flaky.samples import Sample
from faultcage.model.records import Test
from faultcage.model.schema import replace_fields
from faultcage.reports.console.summary import format_rerun_command
from faultcage.state.run_state import RunState
from faultcage.util.text import format_relative_path

#: The number of messages or commits that a report lists.
MAX_LISTED_ITEMS = 10
_MAX_MESSAGE_LENGTH = 200


def format_failure_rate(counts: Counts, confidence: float) -> str:
    """Return `counts`, and the interval of the failure rate at the level `confidence`."""
    lower_bound, upper_bound = (f"{100 * bound:.3g}%" for bound in compute_interval(counts, confidence))
    level = f"{100 * confidence:g}%"
    if not counts.failures:
        return f"{counts} failed; the rate is below {upper_bound} with {level} confidence"
    percentage = 100 * counts.failures / counts.runs
    return f"{counts} failed, {percentage:.3g}% ({level} interval {lower_bound} to {upper_bound})"


def format_sample_message(sample: Sample) -> str:
    """Return the start of the message of `sample`, on one line."""
    return " ".join(sample.message.split())[:_MAX_MESSAGE_LENGTH]


def format_reproduction_command(
    investigation: Investigation, test: Test, sample: Sample, command_prefix: str, overrides: JsonObject
) -> str:
    """Return `command_prefix` and the arguments that run `test` with the seed of `sample`.

    The options are the settings of `investigation`, except for `overrides`.
    """
    settings = replace_fields(investigation.settings, overrides)
    run = RunState(investigation.run_directory, replace(investigation.header, settings=settings))
    return format_rerun_command(run, replace(test, seed=sample.seed), command_prefix)


def format_resume_hint(investigation: Investigation, program: str) -> str:
    """Return a line with the command of `program` that resumes `investigation`."""
    arguments = ["--resume"]
    results_directory = format_relative_path(investigation.run_directory.parent)
    if results_directory != "results":
        arguments += ["--results", results_directory]
    names = investigation.settings.tests or investigation.settings.paths
    if names[0].startswith("-"):
        arguments.append("--")
    arguments += names
    return f"To continue: {program} {investigation.header.partial_reason} {shlex.join(arguments)}"
