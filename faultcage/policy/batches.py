"""Choosing the size of a batch.

A batch reports its results only when it ends, so an interruption discards them all. It is therefore kept short.
"""

from collections.abc import Sequence

from faultcage.model.outcomes import Outcome
from faultcage.policy.scheduler import Job
from faultcage.state.attempts import Attempt

_FIRST_BATCH_SIZE = 32
#: Every test of a batch is journalled again when the batch restarts, and is named on its command line.
_MAX_BATCH_SIZE = 1000
#: A batch's tests take about this long, or this many times as long as its start-up and shutdown.
_TARGET_SECONDS = 10.0
_TARGET_OVERHEAD_MULTIPLE = 20


def get_batch_size(job: Job) -> int:
    """Return how many pending tests of `job` go into its next batch."""
    pending_count = len(job.pending_tests)
    # The tests of a shard, a sequence or a group rerun must share one process.
    if job.pending_tests[0].shard_count or job.as_sequence or job.purpose:
        return pending_count
    return min(pending_count, job.batch_size or _FIRST_BATCH_SIZE)


def estimate_batch_size(attempts: Sequence[Attempt], process_seconds: float) -> int:
    """Return the size of the batch that follows one whose process took `process_seconds` for its `attempts`."""
    durations = [attempt.duration for attempt in attempts if attempt.outcome is not Outcome.NOT_RUN]
    if not durations:
        return _FIRST_BATCH_SIZE
    overhead_seconds = process_seconds - sum(durations)
    target_seconds = max(_TARGET_SECONDS, _TARGET_OVERHEAD_MULTIPLE * overhead_seconds)
    mean_seconds = max(sum(durations) / len(durations), 1e-6)
    return max(2, min(_MAX_BATCH_SIZE, int(target_seconds / mean_seconds)))
