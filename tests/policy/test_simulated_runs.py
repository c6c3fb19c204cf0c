import cProfile
import pstats
from collections import Counter
from dataclasses import replace

import pytest
from simulator import find_errors
from world import TrueBehavior, World

from faultcage.model.records import AttemptStarted, RerunReason, Reservation
from faultcage.policy.lost_attempts import finish_abandoned_attempts
from faultcage.policy.messages import DeviceSpec, HostSpec, ProbeStatus
from faultcage.results.encoding import decode_record
from faultcage.results.rows import build_rows
from faultcage.state.run_state import RunState


def run_plain_world(behaviors, **overrides):
    """Simulate one device that takes one test at a time, with no accidents but those in `behaviors`."""
    world = World(0)
    world.behaviors = behaviors
    world.hosts = [HostSpec("a", 1, (DeviceSpec("0"),), has_probe=True, has_kernel_log=True)]
    world.mps = world.uses_forks = world.uses_workers = world.is_batch = False
    world.device_taken_time = world.foreign_line_time = world.preemption_time = world.recovery = None
    world.retries, world.kill_points, world.discovery_symptom, world.probe_seconds = 0, [], "pass", 0.003
    world.in_use_status = ProbeStatus.HEALTHY
    vars(world).update(overrides)
    return world.run_to_completion()


def list_outcomes(world):
    return [row.outcome for row in build_rows(world.run_state)]


def count_processes(world):
    return len({attempt.process_key for attempt in world.run_state.attempts.values()})


@pytest.mark.parametrize("first_seed", range(0, 400, 100))
def test_table_matches_true_behavior_in_random_worlds(first_seed):
    worlds = {seed: World(seed).run_to_completion() for seed in range(first_seed, first_seed + 100)}
    assert {seed: errors for seed, world in worlds.items() if (errors := find_errors(world))} == {}
    damaged_worlds = [world for world in worlds.values() if any(test.damage_count for test in world.behaviors)]
    assert len(damaged_worlds) > len(worlds) / 3


@pytest.mark.parametrize("seed", [3536, 4274])
def test_repeats_of_a_sticky_error_in_a_batch_do_not_account_for_other_kernel_lines(seed):
    assert find_errors(World(seed).run_to_completion()) == []


@pytest.mark.parametrize("seed", range(1000, 1012))
def test_no_result_is_lost_when_driver_is_killed_at_any_event(seed):
    def run_world(kill_points):
        world = World(seed)
        world.behaviors, world.kill_points = world.behaviors[:12], kill_points
        return world.run_to_completion()

    for event_number in range(min(run_world([]).event_count, 80)):
        assert find_errors(run_world([event_number])) == [], event_number


def test_last_tests_of_batch_are_not_restarted_for_each_crash():
    behaviors = [TrueBehavior(0.01) for _ in range(300)]
    behaviors[::5] = [TrueBehavior(0.01, "crash", "crash") for _ in range(60)]
    world = run_plain_world(behaviors, uses_workers=True, is_batch=True)
    assert find_errors(world) == []
    assert len(world.run_state.get_attempts(world.run_state.tests[299])) < 12


@pytest.mark.parametrize(("seconds", "expected_sizes"), [(0.001, [32, 168]), (1, [32] + [10] * 16 + [8])])
def test_batch_size_follows_test_duration(seconds, expected_sizes):
    world = run_plain_world([TrueBehavior(seconds)] * 200, uses_workers=True, is_batch=True)
    sizes = Counter(attempt.process_key for attempt in world.run_state.attempts.values())
    assert list(sizes.values()) == expected_sizes


@pytest.mark.parametrize(("seconds", "max_processes", "max_seconds"), [(0.01, 6, 2.5), (1, 16, 35), (20, 16, 650)])
def test_idle_slot_takes_tests_from_worker_only_if_worth_a_context(seconds, max_processes, max_seconds):
    hosts = [HostSpec("a", 4, (DeviceSpec("0", 4),))]
    behaviors = [TrueBehavior(seconds)] * 100 + [TrueBehavior(0.001)] * 300
    world = run_plain_world(behaviors, hosts=hosts, uses_workers=True, context_seconds=0.4)
    assert count_processes(world) <= max_processes
    assert world.now < max_seconds


def test_ordinary_failures_cost_one_more_worker_in_reverse_order():
    behaviors = [TrueBehavior(0.01, symptom) for symptom in ["pass", "fail"] * 100]
    world = run_plain_world(behaviors, uses_workers=True)
    assert list_outcomes(world) == ["pass", "fail"] * 100
    assert count_processes(world) == 2
    rerun_indexes = [attempt.start.test_index for attempt in world.run_state.attempts.values()][200:]
    assert rerun_indexes == list(range(199, 0, -2))


def test_crashes_of_one_failure_group_share_one_rerun():
    behaviors = [TrueBehavior(0.01) for _ in range(100)]
    behaviors[5::10] = [TrueBehavior(0.01, "crash", "crash") for _ in range(10)]
    world = run_plain_world(behaviors, uses_workers=True)
    assert find_errors(world) == []
    assert len(world.run_state.attempts) == 101


@pytest.mark.parametrize(
    ("side_effect", "sensitivity", "expected_rows"),
    [
        ("leaks state", "leaked state", [("pass", ""), ("flaky", "order_dependent")]),
        ("dirties memory", "dirty memory", [("pass", ""), ("fail", "uninitialized_memory")]),
        ("corrupts heap", "corrupt heap", [("pass", ""), ("flaky", "order_dependent"), ("crash", "host_crash")]),
    ],
)
def test_failure_caused_by_predecessor_gets_its_cause(side_effect, sensitivity, expected_rows):
    behaviors = [TrueBehavior(0.01, side_effect=side_effect), TrueBehavior(0.01, sensitivity=sensitivity)]
    world = run_plain_world(behaviors, uses_workers=True)
    assert [(row.outcome, row.cause) for row in build_rows(world.run_state)] == expected_rows


@pytest.mark.parametrize("uses_workers", [False, True])
def test_poisoned_run_gives_the_cause_only_to_failures_that_need_dirty_memory(uses_workers):
    # Each of these also dirties memory for the confirmation of the next.
    behaviors = [TrueBehavior(0.01, side_effect="dirties memory", sensitivity="dirty memory") for _ in range(3)]
    behaviors += [TrueBehavior(0.01), TrueBehavior(0.01, "fail"), TrueBehavior(0.01, "fail")]
    world = run_plain_world(behaviors, uses_workers=uses_workers, poison=True)
    expected_rows = [("fail", "uninitialized_memory")] * 3 + [("pass", ""), ("fail", ""), ("fail", "")]
    assert [(row.outcome, row.cause) for row in build_rows(world.run_state)] == expected_rows


def test_shutdown_crash_of_worker_is_attributed_in_few_processes():
    behaviors = [TrueBehavior(0.01) for _ in range(256)]
    behaviors[77] = TrueBehavior(0.01, "pass", "shutdown crash")
    world = run_plain_world(behaviors, uses_workers=True)
    assert list_outcomes(world) == ["pass"] * 77 + ["crash"] + ["pass"] * 178
    assert count_processes(world) <= 20


@pytest.mark.parametrize(("seconds", "expected_process_count"), [(5, 3), (60, 1)])
def test_worker_is_replaced_after_its_lifetime_unless_a_test_is_long(seconds, expected_process_count):
    world = run_plain_world([TrueBehavior(seconds)] + [TrueBehavior(5)] * 300, uses_workers=True)
    assert count_processes(world) == expected_process_count


def test_reserved_tests_are_candidates_when_host_crash_loses_unsynced_records():
    world = run_plain_world([TrueBehavior(0.001)] * 100, uses_workers=True)
    records = list(map(decode_record, world.journal))
    position = next(position for position, record in enumerate(records) if isinstance(record, Reservation))
    run = RunState(world.run_state.directory, world.run_state.header)
    run.apply_records(*records[: position + 1])
    running_start = [record for record in records[:position] if isinstance(record, AttemptStarted)][-1]
    run.apply_records(*finish_abandoned_attempts(run, {"a": "another boot"}))
    attempts = [attempt for attempt in run.attempts.values() if attempt.rerun_reason is RerunReason.REBOOT]
    expected_indexes = [running_start.test_index, *records[position].test_indexes]
    assert [attempt.start.test_index for attempt in attempts] == expected_indexes
    assert len(expected_indexes) > 2


def test_repeatedly_interrupted_test_still_runs():
    world = run_plain_world([TrueBehavior(0.01)], kill_points=list(range(6, 150, 3)), stops_cleanly=False)
    assert len(world.run_state.attempts) > 40
    assert list_outcomes(world) == ["pass"]


def test_crash_stands_when_another_program_then_takes_the_device():
    hosts = [HostSpec("a", 1, (DeviceSpec("0"), DeviceSpec("1")), has_probe=True)]
    world = run_plain_world([TrueBehavior(1, "crash", "crash", repeats=False)], hosts=hosts, device_taken_time=0.5)
    assert world.dispatcher.healthy_devices == ["1"]
    assert list_outcomes(world) == ["crash"]


def test_cost_of_attribution_grows_linearly_with_test_count():
    def count_calls(test_count):
        behaviors = [TrueBehavior(0.2, logged_pid="none") for _ in range(test_count)]
        behaviors[::20] = [replace(behavior, damage="fault") for behavior in behaviors[::20]]
        with cProfile.Profile() as profile:
            world = run_plain_world(behaviors)
        assert find_errors(world) == []
        return pstats.Stats(profile).total_calls

    assert count_calls(800) < 4.5 * count_calls(200)


def test_crash_stands_when_forks_only_make_other_tests_of_its_file_fail():
    crasher = TrueBehavior(0.1, "crash", "crash", repeats=False, sensitivity="forked")
    world = run_plain_world([crasher, TrueBehavior(0.1, sensitivity="forked")], uses_forks=True)
    assert world.run_state.fork_disabled_files
    assert list_outcomes(world) == ["crash", "pass"]
