"""The result of one run of a test in an investigation, and the conditions that a run can be given."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from faultcage.flaky.rates import Counts


class RunConditions(NamedTuple):
    """The constraints on one run. The default is a random seed, any device, and other runs at the same time."""

    seed: int | None = None
    device: str = ""
    exclusive_host: bool = False


class Sample(NamedTuple):
    """The result of one run. `investigation.jsonl` stores it as an array, so the order of the fields is fixed."""

    failed: bool
    seed: int
    #: Comma-separated device tokens; empty if the run was not pinned to a device.
    device: str = ""
    #: Other tests ran at the same time.
    under_load: bool = False
    outcome: str = ""
    message: str = ""
    log_path: str = ""
    exit_code: int | None = None


#: Takes the samples of the rounds so far, and returns the runs of the next round, or none to stop.
RoundPlanner = Callable[[list[Sample]], Sequence[RunConditions]]


def count_failures(samples: Iterable[Sample]) -> Counts:
    """Return the number of failures among `samples`, and the number of samples."""
    failure_flags = [sample.failed for sample in samples]
    return Counts(failure_flags.count(True), len(failure_flags))


def store_sample(samples: list[Sample], sample: Sample, superseded: Sample | None) -> None:
    """Append `sample` to `samples`, or put it at the index of the last occurrence of `superseded`, if that is given."""
    if superseded is None:
        samples.append(sample)
        return
    index = next(index for index in reversed(range(len(samples))) if samples[index] == superseded)
    samples[index] = sample
