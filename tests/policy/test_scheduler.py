import random
from collections import Counter, deque

import pytest

from faultcage.policy.messages import DeviceSpec, HostSpec, ResourceRequirements, ScheduledTest
from faultcage.policy.scheduler import DeviceState, Job, Scheduler


def create_host(name, devices, jobs=8, **device):
    return HostSpec(name, jobs, tuple(DeviceSpec(str(n), **device) for n in range(devices)))


def create_job(*requirements, memory=None, **options):
    requirements = ResourceRequirements(*requirements, **options)
    return Job(requirements, deque([ScheduledTest(None, requirements, memory_mb=memory)]))


@pytest.mark.parametrize("seed", range(200))
def test_random_jobs_all_start_within_their_requirements(seed):
    rng = random.Random(seed)
    capacity = rng.randint(1, 3)
    scheduler = Scheduler(
        [create_host(n, rng.randint(1, 4), rng.randint(1, 8), capacity=capacity) for n in "ab"[: seed % 2 + 1]]
    )
    devices = [device for item in scheduler.hosts.values() for device in item.devices.values()]
    jobs, last, started = [], set(), []
    for _ in range(40):
        count, locks = rng.choice([0, 1, 1, 1, 2]), tuple(rng.sample("abc", rng.choice([0, 0, 1, 2])))
        jobs.append(create_job(count, rng.choice([count, 2]), rng.random() < 0.1, rng.random() < 0.1, locks=locks))
        last |= {jobs[-1]} if rng.random() < 0.1 else set()
        jobs[-1].runs_last = jobs[-1] in last
        scheduler.add_job(jobs[-1])

    while scheduler.queued_count or scheduler.busy_slots:
        for slot in scheduler.start_jobs():
            started.append(slot.job)
            healthy_devices = [device for device in slot.host.devices.values() if device.state is DeviceState.HEALTHY]
            assert set(slot.devices) <= set(healthy_devices)
            assert (
                len(slot.devices)
                == min(slot.job.requirements.preferred_device_count, len(healthy_devices))
                >= slot.job.requirements.min_device_count
            )
        assert scheduler.busy_slots or not scheduler.queued_count, "stuck with nothing running"
        assert (
            max(Counter(lock for s in scheduler.busy_slots for lock in s.job.requirements.locks).values(), default=0)
            <= 1
        )
        for slot in scheduler.busy_slots:
            assert all(
                len(d.slots) <= (1 if slot.job.requirements.exclusive_device else capacity) for d in slot.devices
            )
            assert not slot.job.requirements.exclusive_host or [
                s for s in scheduler.busy_slots if s.host is slot.host
            ] == [slot]
        if scheduler.busy_slots:
            scheduler.release_slot(rng.choice(list(scheduler.busy_slots)))
        if rng.random() < 0.01:
            rng.choice(devices).state = DeviceState.RETIRED

    assert len(started) == len(set(started))
    assert {item for item in jobs if scheduler.is_satisfiable(item.requirements)} <= set(started)
    assert started == sorted(started, key=last.__contains__)


def test_two_device_job_is_not_overtaken_and_blocks_only_one_host():
    scheduler = Scheduler([create_host("a", 2), create_host("b", 1)])
    first, pair, third, fourth = jobs = [create_job(), create_job(2, 2), create_job(), create_job()]
    for item in jobs:
        scheduler.add_job(item)
    assert [(slot.job, slot.host.spec.name) for slot in scheduler.start_jobs()] == [(first, "a"), (third, "b")]
    scheduler.release_slot(first.slot)
    assert [slot.job for slot in scheduler.start_jobs()] == [pair] and scheduler.next_job is fourth


def test_shared_device_admits_by_memory_and_backs_off_when_it_runs_out():
    scheduler = Scheduler([create_host("a", 1, capacity=8, capacity_is_automatic=True, memory_mb=10_000)])
    for memory in [3000] * 4 + [10] * 20:
        scheduler.add_job(create_job(memory=memory))
    first, *others = scheduler.start_jobs()
    assert len(others) == 2
    scheduler.record_memory_usage(first, None, ran_out_of_memory=True)
    for slot in list(scheduler.busy_slots):
        scheduler.release_slot(slot)
    (only,) = scheduler.start_jobs()
    scheduler.record_memory_usage(only, 10, ran_out_of_memory=False)
    assert len(list(scheduler.start_jobs())) == 1
