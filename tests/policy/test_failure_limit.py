"""`--maxfail` in simulated runs."""

import cProfile
import pstats
from dataclasses import replace

import pytest
from simulator import find_errors
from world import TrueBehavior, World

from faultcage.model.outcomes import FAILING_OUTCOMES, Outcome
from faultcage.policy import messages
from faultcage.results.rows import build_rows, compute_exit_status


class LimitedWorld(World):
    def __init__(self, seed, max_failures):
        super().__init__(seed)
        self.max_failures = max_failures

    def _send_event(self, event):
        if isinstance(event, messages.Submit):
            event = replace(event, max_failures=self.max_failures)
        super()._send_event(event)

    def resume(self):
        self._restart_driver()
        while not self._run_session():
            self._restart_driver()

    def count_failures(self):
        return sum(row.outcome in FAILING_OUTCOMES - {Outcome.NOT_RUN} for row in build_rows(self.run_state))


def run_in_one_worker(behaviors, max_failures, is_batch=False):
    world = LimitedWorld(0, max_failures)
    world.behaviors = behaviors
    world.hosts = [messages.HostSpec("a", 1, (messages.DeviceSpec("0"),), has_probe=True, has_kernel_log=True)]
    world.uses_workers = True
    world.is_batch = is_batch
    world.mps = world.uses_forks = False
    world.device_taken_time = world.foreign_line_time = world.preemption_time = None
    world.retries, world.kill_points, world.discovery_symptom = 0, [], "pass"
    world.run_to_completion()
    return [row.outcome for row in build_rows(world.run_state)]


@pytest.mark.parametrize("max_failures", [1, 3])
def test_run_stops_only_with_enough_failures_and_resumes_to_the_true_table(max_failures):
    stopped_count = 0
    for seed in range(60):
        world = LimitedWorld(seed, max_failures).run_to_completion()
        stopped_count += world.dispatcher.has_withheld_tests
        for _ in world.behaviors:
            if not world.dispatcher.has_withheld_tests:
                break
            assert compute_exit_status(build_rows(world.run_state), True) == 1, seed
            is_undisturbed = world.dispatcher.healthy_devices and not world.lost_hosts
            assert world.count_failures() >= max_failures or not is_undisturbed, seed
            world.resume()
        assert find_errors(world) == [], seed
    assert stopped_count > 15


@pytest.mark.parametrize(("symptom", "damage"), [("fail", ""), ("crash", "crash")])
def test_failure_in_a_worker_is_confirmed_before_the_next_test_starts(symptom, damage):
    behaviors = [TrueBehavior(0.1), TrueBehavior(0.1, symptom, damage), TrueBehavior(0.1), TrueBehavior(0.1)]
    assert run_in_one_worker(behaviors, 1) == ["pass", symptom, "not_run", "not_run"]


def test_long_batch_does_not_run_far_past_the_limit():
    behaviors = [TrueBehavior(0.1) for _ in range(100)]
    behaviors[4].symptom = "fail"
    assert run_in_one_worker(behaviors, 1, is_batch=True) == [*["pass"] * 4, "fail", "pass", "pass", *["not_run"] * 93]


def test_order_dependent_failure_does_not_count_towards_the_limit():
    behaviors = [
        TrueBehavior(0.1, side_effect="leaks state"),
        TrueBehavior(0.1, sensitivity="leaked state"),
        TrueBehavior(0.1),
        TrueBehavior(0.1, "fail"),
        TrueBehavior(0.1),
    ]
    assert run_in_one_worker(behaviors, 1) == ["pass", "flaky", "pass", "fail", "not_run"]


def test_cost_after_a_crash_grows_linearly_with_test_count():
    def count_calls(test_count):
        behaviors = [TrueBehavior(0.01) for _ in range(test_count)]
        behaviors[test_count // 2] = TrueBehavior(0.01, "crash", "crash")
        with cProfile.Profile() as profile:
            outcomes = run_in_one_worker(behaviors, max_failures=10)
        assert outcomes.count("pass") == test_count - 1
        return pstats.Stats(profile).total_calls

    assert count_calls(400) < 4.5 * count_calls(100)
