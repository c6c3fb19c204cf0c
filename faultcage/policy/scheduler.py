"""Assigning queued jobs to slots and devices."""

from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from faultcage.model.records import AttemptPurpose
from faultcage.policy.messages import AuxiliaryTask, DeviceSpec, HostSpec, ResourceRequirements, ScheduledTest

#: The device memory that a test is assumed to need until some have been measured. A context alone takes about half.
_INITIAL_MEMORY_ESTIMATE_MB = 1024


class DeviceState(Enum):
    """A job starts only on a healthy device."""

    HEALTHY = auto()
    DRAINING = auto()
    PROBING = auto()
    RECOVERING = auto()
    RETIRED = auto()


@dataclass(eq=False)
class Device:
    host: Host
    spec: DeviceSpec
    #: The number of processes that it takes at once. It drops below `spec.capacity` when memory runs out.
    current_capacity: int
    state: DeviceState = DeviceState.HEALTHY
    slots: list[Slot] = field(default_factory=list)
    #: A probe is running, and counts as one process.
    is_probing: bool = False

    @property
    def key(self) -> tuple[str, str]:
        """The host's name and the device's, as journal records give them."""
        return self.host.spec.name, self.spec.name


class Host:
    """The scheduling state of one machine: its devices and its slots."""

    def __init__(self, spec: HostSpec) -> None:
        self.spec = spec
        self.devices = {device.name: Device(self, device, device.capacity) for device in spec.devices}
        self.slots = [Slot(self, number) for number in range(spec.slot_count)]
        #: The slot that was released most recently comes last.
        self.free_slots = self.slots[::-1]
        self.is_lost = False
        self.is_exclusively_used = False

    @property
    def available_slot_count(self) -> int:
        if self.is_exclusively_used:
            return 0
        return len(self.free_slots) - sum(device.is_probing for device in self.devices.values())


@dataclass(eq=False, slots=True)
class Job:
    """An auxiliary task, or tests that run one after another in a slot, to share a fork server or a worker."""

    requirements: ResourceRequirements
    pending_tests: deque[ScheduledTest]
    task: AuxiliaryTask | None = None
    #: The tests run in one process. Otherwise each gets its own.
    uses_worker: bool = False
    purpose: AttemptPurpose | None = None
    #: The worker must not be forked from a fork server.
    starts_cold: bool = False
    #: The tests are a sequence that `Submit.as_sequence` requested, and are never rerun.
    as_sequence: bool = False
    is_isolated_rerun: bool = False
    #: The number of tests in its next batch, once an earlier batch has shown how long they take.
    batch_size: int | None = None
    #: The job starts only when no other is queued or running.
    runs_last: bool = False
    #: The slot that it ran in most recently.
    slot: Slot | None = None


@dataclass(eq=False)
class Slot:
    """Capacity for one process. It keeps its last `devices` and `affinity_key`, which its fork servers depend on."""

    host: Host
    number: int
    job: Job | None = None
    devices: tuple[Device, ...] = ()
    affinity_key: Hashable = None
    reserved_memory_mb: int = 0
    #: Another process has used one of the devices since this slot's process started.
    device_was_shared: bool = False

    @property
    def device_names(self) -> tuple[str, ...]:
        return tuple(device.spec.name for device in self.devices)


class Scheduler:
    """Starts jobs in queue order. A job that must wait keeps later jobs off one host, so that it cannot starve."""

    def __init__(self, hosts: Sequence[HostSpec]) -> None:
        self.hosts = {spec.name: Host(spec) for spec in hosts}
        #: An ordered set.
        self.busy_slots: dict[Slot, None] = {}
        self._ready_jobs: deque[Job] = deque()
        self._last_jobs: deque[Job] = deque()
        #: Jobs that wait for a lock leave the ready queue, so that later jobs can start.
        self._blocked_jobs: dict[str, deque[Job]] = {}
        self._held_locks: set[str] = set()
        self._measured_process_count = 0
        self._measured_memory_mb = 0

    @property
    def live_hosts(self) -> list[Host]:
        return [host for host in self.hosts.values() if not host.is_lost]

    @property
    def queued_count(self) -> int:
        return len(self._ready_jobs) + len(self._last_jobs) + sum(map(len, self._blocked_jobs.values()))

    @property
    def next_job(self) -> Job | None:
        return next(iter(self._ready_jobs), None)

    def add_job(self, job: Job, at_front: bool = False) -> None:
        """Queue `job`. With `at_front` it precedes the other queued jobs, unless it must run last."""
        if job.runs_last:
            self._last_jobs.append(job)
        elif at_front:
            self._ready_jobs.appendleft(job)
        else:
            self._ready_jobs.append(job)

    def remove_next_job(self) -> Job:
        """Remove `next_job` from the queue, and return it."""
        return self._ready_jobs.popleft()

    def remove_last_jobs(self) -> deque[Job]:
        """Remove the queued jobs that must run last, and return them."""
        jobs = self._last_jobs
        self._last_jobs = deque()
        return jobs

    def trim_queued_jobs(self, trim_job: Callable[[Job], None]) -> None:
        """Call `trim_job` on each queued job, and drop those that it leaves with nothing to run."""
        for queue in (self._ready_jobs, self._last_jobs, *self._blocked_jobs.values()):
            for _ in range(len(queue)):
                job = queue.popleft()
                trim_job(job)
                if job.pending_tests or job.task:
                    queue.append(job)

    def is_satisfiable(self, requirements: ResourceRequirements) -> bool:
        """Return True if some host has enough devices left for `requirements`."""
        return any(_find_usable_devices(host, requirements) is not None for host in self.hosts.values())

    def start_jobs(self) -> Iterator[Slot]:
        """Assign queued jobs to slots, and yield each slot. Drop a job that needs more devices than any host has."""
        hosts = self.live_hosts
        waiting: list[tuple[deque[Job], Job]] = []
        while not hosts or any(host.available_slot_count > 0 for host in hosts):
            queue = self._select_queue(allow_last=not waiting)
            if not queue:
                break
            job = queue.popleft()
            if lock := next((lock for lock in job.requirements.locks if lock in self._held_locks), None):
                self._blocked_jobs.setdefault(lock, deque()).append(job)
            elif slot := self.assign_slot(job, hosts):
                yield slot
            elif self.is_satisfiable(job.requirements):
                waiting.append((queue, job))
                capable_hosts = [host for host in hosts if _find_usable_devices(host, job.requirements) is not None]
                if not capable_hosts or len(hosts) == 1:
                    break
                hosts.remove(capable_hosts[0])
        for queue, job in reversed(waiting):
            queue.appendleft(job)

    def has_capacity_for(self, job: Job) -> bool:
        """Return True if another job with the requirements of `job` could start now."""
        memory_mb = self._estimate_memory(job)
        return any(_find_available_devices(host, job.requirements, memory_mb) is not None for host in self.live_hosts)

    def assign_slot(self, job: Job, hosts: Sequence[Host]) -> Slot | None:
        """Give `job` a slot and devices on one of `hosts`. Return None if none has the capacity."""
        memory_mb = self._estimate_memory(job)
        previous_host = job.slot and job.slot.host
        for host in sorted(hosts, key=lambda host: (host is not previous_host, -host.available_slot_count)):
            if (available := _find_available_devices(host, job.requirements, memory_mb)) is not None:
                slot, devices = _select_slot(host, job, *available)
                self._occupy_slot(slot, job, devices, memory_mb)
                return slot
        return None

    def release_slot(self, slot: Slot) -> None:
        """Free `slot`, with its devices and the locks of its job."""
        assert slot.job
        for device in slot.devices:
            device.slots.remove(slot)
        self._held_locks.difference_update(slot.job.requirements.locks)
        slot.job = None
        slot.host.free_slots.append(slot)
        slot.host.is_exclusively_used = False
        del self.busy_slots[slot]

    def record_memory_usage(self, slot: Slot, memory_mb: int | None, ran_out_of_memory: bool) -> None:
        """Update the memory estimate with `memory_mb`, and the capacity of the devices of `slot`.

        With `ran_out_of_memory` an automatic capacity is halved. Otherwise it grows by one, up to its initial value.
        """
        if memory_mb:
            self._measured_process_count += 1
            self._measured_memory_mb += memory_mb
        for device in slot.devices:
            if not device.spec.capacity_is_automatic:
                continue
            if ran_out_of_memory:
                device.current_capacity = max(1, min(device.current_capacity, len(device.slots)) // 2)
            else:
                device.current_capacity = min(device.current_capacity + 1, device.spec.capacity)

    def _estimate_memory(self, job: Job) -> int:
        """Return the device memory, in MiB, that the next process of `job` is expected to use."""
        if job.pending_tests and job.pending_tests[0].memory_mb:
            return job.pending_tests[0].memory_mb
        if self._measured_process_count:
            return self._measured_memory_mb // self._measured_process_count
        return _INITIAL_MEMORY_ESTIMATE_MB

    def _occupy_slot(self, slot: Slot, job: Job, devices: tuple[Device, ...], memory_mb: int) -> None:
        """Assign `slot` to `job`, and reserve `memory_mb` on each of `devices`."""
        job.slot = slot
        slot.job = job
        slot.devices = devices
        slot.affinity_key = _get_affinity_key(job)
        slot.reserved_memory_mb = memory_mb
        slot.device_was_shared = False
        for device in devices:
            device.slots.append(slot)
            if len(device.slots) > 1 and device.spec.name != "cpu":
                for sharing_slot in device.slots:
                    sharing_slot.device_was_shared = True
        self._held_locks.update(job.requirements.locks)
        slot.host.free_slots.remove(slot)
        slot.host.is_exclusively_used = job.requirements.exclusive_host
        self.busy_slots[slot] = None

    def _select_queue(self, allow_last: bool) -> deque[Job] | None:
        """Return the queue whose first job is next. `allow_last` permits the jobs that must run last."""
        for lock, queue in self._blocked_jobs.items():
            if queue and lock not in self._held_locks:
                return queue
        if self._ready_jobs:
            return self._ready_jobs
        if allow_last and not self.busy_slots:
            return self._last_jobs
        return None


def _get_affinity_key(job: Job) -> Hashable:
    """Return the affinity key of the next test of `job`, or None for an auxiliary task."""
    if not job.pending_tests:
        return None
    return job.pending_tests[0].affinity_key


def _find_usable_devices(host: Host, requirements: ResourceRequirements) -> list[Device] | None:
    """Return the devices of `host` that could ever meet `requirements`, or None if there are too few."""
    if host.is_lost:
        return None
    allowed = requirements.allowed_devices
    usable = [
        device
        for name, device in host.devices.items()
        if device.state is not DeviceState.RETIRED and (not allowed or name in allowed)
    ]
    if len(usable) >= requirements.min_device_count or (usable and not host.spec.pinned):
        return usable
    return None


def _find_available_devices(
    host: Host, requirements: ResourceRequirements, memory_mb: int
) -> tuple[list[Device], int] | None:
    """Return the devices of `host` that can take a process of `memory_mb` now, and how many of them it gets.

    Return None if `host` cannot meet `requirements` now.
    """
    required_slot_count = len(host.slots) if requirements.exclusive_host else 1
    if host.available_slot_count < required_slot_count:
        return None
    usable = _find_usable_devices(host, requirements)
    if usable is None:
        return None
    device_count = min(max(requirements.min_device_count, requirements.preferred_device_count), len(usable))
    available = [device for device in usable if _can_admit(device, requirements, memory_mb)]
    if len(available) < device_count:
        return None
    return available, device_count


def _select_slot(host: Host, job: Job, available: list[Device], device_count: int) -> tuple[Slot, tuple[Device, ...]]:
    """Choose a free slot of `host` and `device_count` of the `available` devices, so that `job` reuses fork servers."""
    preferred_slot = host.free_slots[-1]
    if job.slot and job.slot in host.free_slots:
        preferred_slot = job.slot
    ranked = sorted(available, key=lambda device: (device not in preferred_slot.devices, len(device.slots)))
    devices = tuple(device for device in available if device in ranked[:device_count])
    affinity_key = _get_affinity_key(job)

    def rank_slot(slot: Slot) -> tuple[bool, bool, bool]:
        return slot.devices == devices, slot.affinity_key == affinity_key, slot is preferred_slot

    return max(reversed(host.free_slots), key=rank_slot), devices


def _can_admit(device: Device, requirements: ResourceRequirements, memory_mb: int) -> bool:
    """Return True if `device` can take one more process now, with these `requirements` and `memory_mb`."""
    if device.state is not DeviceState.HEALTHY or len(device.slots) + device.is_probing >= device.current_capacity:
        return False
    if not device.slots:
        return not (requirements.exclusive_device and device.is_probing)
    spec = device.spec
    running_requirements = [slot.job.requirements for slot in device.slots if slot.job]
    for sharer in (requirements, *running_requirements):
        if sharer.exclusive_device or (spec.capacity_is_automatic and not sharer.can_share_device):
            return False
    if spec.capacity_is_automatic and spec.memory_mb:
        return memory_mb + sum(slot.reserved_memory_mb for slot in device.slots) <= spec.memory_mb
    return True
