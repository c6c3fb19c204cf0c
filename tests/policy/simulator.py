"""Checks the result table of a simulated run against the true behaviour of its tests.

`python tests/policy/simulator.py 10000` simulates that many seeds and prints the totals.
"""

import sys
from collections import Counter

from world import World

from faultcage.model.outcomes import Outcome
from faultcage.policy.messages import ProbeStatus
from faultcage.results.rows import build_rows, compute_exit_status


def find_errors(world):
    """Return a description of each way in which the result table of the finished `world` is wrong."""
    rows = build_rows(world.run_state)
    errors = []
    has_evidence = any(behavior.damage_count and not behavior.evidence_lost for behavior in world.behaviors)
    has_crashed = any(behavior.was_affected and behavior.sensitivity == "corrupt heap" for behavior in world.behaviors)
    has_crashed &= not (world.session or world.lost_hosts)
    if (has_evidence or has_crashed or world.discovery_failed) and compute_exit_status(rows, True) == 0:
        errors.append("it exits 0 after a fault")
    is_uneventful = not any(behavior.damage_count or behavior.sensitivity for behavior in world.behaviors)
    if is_uneventful and not (world.lost_hosts or world.discovery_failed):
        errors += _find_needless_work(world, rows)
    for index, row in enumerate(rows[: len(world.behaviors)]):
        if error := _check_row(world, index, row):
            errors.append(error)
    return errors


def count_reruns(world):
    attempts = [attempt for attempt in world.run_state.attempts.values() if attempt.outcome is not Outcome.NOT_RUN]
    return len(attempts) - len({attempt.start.test_index for attempt in attempts})


def _find_needless_work(world, rows):
    """Yield the errors of a run in which no fault occurred."""
    probes_fail_in_use = world.in_use_status is ProbeStatus.FAILED
    # A failed probe remains a fault if it cannot be repeated on the drained device.
    if len(rows) > len(world.behaviors) and not (probes_fail_in_use and (world.session or world.taken_devices)):
        yield "it has a fault's row, and there was no fault"
    if world.session:
        return
    if world.idle_wait_count > 1:
        yield f"it waited {world.idle_wait_count} times with no fault"
    failure_count = sum(behavior.symptom == "fail" for behavior in world.behaviors)
    reruns_per_failure = world.retries + 1 if world.uses_workers else world.retries
    fork_check_count = int(bool(failure_count and world.uses_forks))
    has_needless_reruns = count_reruns(world) > failure_count * reruns_per_failure + fork_check_count
    if has_needless_reruns and not (world.taken_devices or probes_fail_in_use):
        yield "it ran a test again with no fault"


def _check_row(world, index, row):
    """Return what is wrong with the `row` of test `index`, if anything."""
    behavior = world.behaviors[index]
    has_one_host_left = world.lost_hosts and len(world.hosts) - len(world.lost_hosts) < 2
    lacks_devices = not world.dispatcher.healthy_devices or has_one_host_left
    if row.outcome == "not_run":
        return None if lacks_devices else f"t{index} was lost"
    if not behavior.damage_count:
        is_final = world.run_state.get_verdict(world.run_state.tests[index]).is_final
        is_undecided = lacks_devices and (behavior.sensitivity == "forked" or not is_final)
        if is_undecided or (row.outcome, row.cause) in _list_innocent_results(behavior):
            return None
        return f"t{index} is innocent, and is {row.outcome} {row.cause}"
    if not behavior.repeats or behavior.evidence_lost or lacks_devices:
        return None
    expected_outcome = "gpu_fault" if behavior.damage in ("fault", "wedge") else "crash"
    # A test that crashes can also get a wedge that no other test repeats.
    if row.outcome == expected_outcome or (row.outcome == "gpu_fault" and world.recovery != "works"):
        return None
    # One test that crashes at shutdown explains the crash of a worker, so another such test may keep its pass.
    if behavior.damage == "shutdown crash" and _has_guilty_worker_neighbor(world, index):
        return None
    return f"t{index} repeats its {behavior.damage}, and is {row.outcome}"


def _list_innocent_results(behavior):
    """Return the outcomes and causes that are right for a test that has done no damage."""
    if behavior.damage:
        return [("pass", "")]
    results = [(behavior.symptom, "")]
    if behavior.was_affected:
        # The failure may have been discarded for another reason, and a retry or a fork check may have come first.
        results += [("flaky", "order_dependent"), ("flaky", "")]
        if behavior.sensitivity == "dirty memory":
            results.append(("fail", "uninitialized_memory"))
    return results


def _has_guilty_worker_neighbor(world, index):
    run = world.run_state
    faults = [fault for attempt in run.get_attempts(run.tests[index]) for fault in attempt.faults]
    return any(fault.is_worker_failure and run.is_explained_by_candidate(fault) for fault in faults)


def main(seed_count):
    totals = Counter()
    for seed in range(seed_count):
        world = World(seed).run_to_completion()
        if errors := find_errors(world):
            totals["wrong runs"] += 1
            print(seed, errors[:3])
        faulty_count = sum(bool(behavior.damage_count) for behavior in world.behaviors)
        if faulty_count:
            mode = "in workers" if world.uses_workers else "with a process each"
            totals.update({f"faulty tests {mode}": faulty_count, f"reruns {mode}": count_reruns(world)})
            totals["runs with a fault"] += 1
        totals.update({"resumes": world.session, "lost nodes": len(world.lost_hosts)})
        totals["tests affected by a predecessor"] += sum(behavior.was_affected for behavior in world.behaviors)
        totals["(fault N) rows"] += len(world.run_state.tests) - len(world.behaviors)
        totals["runs left without a device"] += not world.dispatcher.healthy_devices
    for name, total in sorted(totals.items()):
        print(f"{name}: {total}")


if __name__ == "__main__":
    main(int(sys.argv[1]))
