"""The attempts and events on each device over time, laid out for drawing."""

import re
from bisect import bisect_right
from dataclasses import dataclass, field
from heapq import heappop, heappush
from typing import Annotated, NamedTuple

from faultcage.model.outcomes import Outcome
from faultcage.model.records import DeviceChange, DeviceEvent, Fault, FaultSource, FaultStatus
from faultcage.model.schema import Key
from faultcage.reports.evidence import escape_control_characters, truncate_text
from faultcage.state.attempts import Attempt
from faultcage.state.run_state import RunState

#: A longer interval in which nothing ran, as before a run was resumed, is cut out of the time axis.
_MAX_IDLE_SECONDS = 60.0
_MAX_DETAIL_LENGTH = 300


class Bar(NamedTuple):
    """One attempt on one device."""

    start: float
    end: float
    #: Attempts that overlap on one device are on different tracks.
    track: int
    test_index: int
    outcome: str
    #: Why the attempt does not count; empty if it does.
    rerun_reason: str


class Marker(NamedTuple):
    """One device event."""

    time: float
    event_type: str
    detail: str
    #: For a fault, the index of the test that caused it or of its own `(fault N)` row, if it has either.
    test_index: int | None


@dataclass
class Lane:
    """One device."""

    label: Annotated[str, Key("label")]
    track_count: Annotated[int, Key("tracks")] = 1
    bars: Annotated[list[Bar], Key("bars")] = field(default_factory=list)
    markers: Annotated[list[Marker], Key("events")] = field(default_factory=list)
    #: The intervals from a failed probe to the recovery, or else to the end of the session.
    quarantines: Annotated[list[list[float]], Key("quarantines")] = field(default_factory=list)


class Timeline(NamedTuple):
    total_seconds: Annotated[float, Key("seconds")]
    #: The positions on the axis at which an idle interval was cut out.
    cut_positions: Annotated[list[float], Key("cuts")]
    lanes: Annotated[list[Lane], Key("lanes")]


class _TimeAxis:
    """Converts timestamps to seconds on an axis that omits long idle intervals."""

    def __init__(self, intervals: list[tuple[float, float]]) -> None:
        """Build the axis for `intervals`, the start and end timestamps of everything that is drawn."""
        first_timestamp = min((start for start, _ in intervals), default=0.0)
        #: The timestamp at which each segment of the axis starts, and its position on the axis.
        self._segment_timestamps = [first_timestamp]
        self._segment_positions = [0.0]
        latest_end = first_timestamp
        for start, end in sorted(intervals):
            if start - latest_end > _MAX_IDLE_SECONDS:
                self._segment_positions.append(self._segment_positions[-1] + latest_end - self._segment_timestamps[-1])
                self._segment_timestamps.append(start)
            latest_end = max(latest_end, end)
        self.cut_positions = self._segment_positions[1:]
        self.total_seconds = self.convert_timestamp(latest_end)

    def convert_timestamp(self, timestamp: float) -> float:
        """Return the position of `timestamp`. One within an omitted interval gets the position of that cut."""
        index = max(0, bisect_right(self._segment_timestamps, timestamp) - 1)
        position = self._segment_positions[index] + timestamp - self._segment_timestamps[index]
        if index < len(self.cut_positions):
            position = min(position, self.cut_positions[index])
        return round(position, 4)


class _TrackAllocator:
    """Assigns the attempts on one device, in order of start time, to the lowest free track."""

    def __init__(self) -> None:
        #: Heaps of (end time, track), and of tracks.
        self._busy_tracks: list[tuple[float, int]] = []
        self._free_tracks: list[int] = []

    def allocate_track(self, start: float, end: float) -> int:
        """Return a track that is free from `start`, and reserve it until `end`."""
        while self._busy_tracks and self._busy_tracks[0][0] <= start:
            _, finished_track = heappop(self._busy_tracks)
            heappush(self._free_tracks, finished_track)
        track = len(self._busy_tracks)
        if self._free_tracks:
            track = heappop(self._free_tracks)
        heappush(self._busy_tracks, (end, track))
        return track


class _LaneRegistry:
    """The lanes of one run, by host and device id. A device that ran nothing has a lane too."""

    def __init__(self, run: RunState) -> None:
        hosts = {attempt.start.host for attempt in run.attempts.values()} | {event.host for event in run.device_events}
        self._has_several_hosts = len(hosts) > 1
        self._run = run
        self._lanes: dict[tuple[str, str], Lane] = {}
        for session in run.sessions:
            if session.devices and (session.host in hosts or not hosts):
                self.get_lanes(session.host, ",".join(session.devices))

    def get_lanes(self, host: str, device_ids: str) -> list[Lane]:
        """Return the lanes of the comma-separated `device_ids` on `host`, and create any that are missing."""
        lanes = []
        for device_id in device_ids.split(","):
            if (host, device_id) not in self._lanes:
                label = format_device_name(self._run, host, device_id, self._has_several_hosts)
                self._lanes[host, device_id] = Lane(label)
            lanes.append(self._lanes[host, device_id])
        return lanes

    def list_sorted_lanes(self) -> list[Lane]:
        """Return all lanes by label, with numbers in numeric order."""
        return sorted(self._lanes.values(), key=lambda lane: re.sub(r"\d+", _pad_number, lane.label))


def build_timeline(run: RunState) -> Timeline:
    """Lay out the attempts and device events of `run`."""
    unhealthy_events = [event for event in run.device_events if event.event == DeviceChange.UNHEALTHY]
    timed_attempts = [(_get_device_interval(attempt, unhealthy_events), attempt) for attempt in run.attempts.values()]
    timed_attempts.sort(key=lambda timed_attempt: timed_attempt[0])
    event_intervals = [(event.time, event.time) for event in run.device_events]
    axis = _TimeAxis([interval for interval, _ in timed_attempts] + event_intervals)
    lanes = _LaneRegistry(run)
    _add_bars(run, timed_attempts, axis, lanes)
    _add_markers(run, axis, lanes)
    return Timeline(axis.total_seconds, axis.cut_positions, lanes.list_sorted_lanes())


def format_device_name(run: RunState, host: str, device_id: str, include_host: bool) -> str:
    """Return a name such as `cuda 3` for `device_id` in `run`. With `include_host`, it starts with `host`."""
    if not device_id:
        name = "kernel log"  # a fault whose line does not identify a device
    elif device_id in ("cpu", "unpinned"):
        name = device_id
    else:
        name = f"{run.backend} {device_id}"
    if include_host:
        name = f"{host} {name}"
    return escape_control_characters(name.strip())


def _get_device_interval(attempt: Attempt, unhealthy_events: list[DeviceEvent]) -> tuple[float, float]:
    """Return the timestamps between which `attempt` used its devices. `unhealthy_events` are the failed probes."""
    start = attempt.start.time
    # In a batch, an attempt's finish is recorded only when the entire process has ended.
    if attempt.start.bundle_id and attempt.result:
        return start, start + attempt.result.duration
    end = max(start, attempt.end_time or start)
    # If the attempt made its device unresponsive, its finish is recorded only after the recovery.
    if attempt.outcome is Outcome.GPU_FAULT:
        for event in unhealthy_events:
            is_same_device = event.host == attempt.start.host and event.device in attempt.start.device.split(",")
            if is_same_device and event.time > start:
                end = min(end, event.time)
    return start, end


def _add_bars(
    run: RunState, timed_attempts: list[tuple[tuple[float, float], Attempt]], axis: _TimeAxis, lanes: _LaneRegistry
) -> None:
    allocators_by_label: dict[str, _TrackAllocator] = {}
    for (start, end), attempt in timed_attempts:
        test = run.tests[attempt.start.test_index]
        outcome = attempt.outcome
        if test.options.xfail and (verdict := run.get_verdict(test)).start is attempt.start:
            outcome = verdict.outcome
        rerun_reason: str = attempt.rerun_reason or ""
        if not attempt.finish:
            rerun_reason = "unfinished"
        start_position, end_position = axis.convert_timestamp(start), axis.convert_timestamp(end)
        for lane in lanes.get_lanes(attempt.start.host, attempt.start.device):
            track = allocators_by_label.setdefault(lane.label, _TrackAllocator()).allocate_track(start, end)
            lane.track_count = max(lane.track_count, track + 1)
            lane.bars.append(Bar(start_position, end_position, track, test.index, outcome, rerun_reason))


def _add_markers(run: RunState, axis: _TimeAxis, lanes: _LaneRegistry) -> None:
    kernel_faults = {
        (fault.time, fault.host, fault.device, fault.result.kernel_log_lines): fault
        for fault in run.faults.values()
        if fault.source is FaultSource.KERNEL_LOG
    }
    for event in sorted(run.device_events, key=lambda event: event.time):
        position = axis.convert_timestamp(event.time)
        detail = escape_control_characters(truncate_text(event.detail, _MAX_DETAIL_LENGTH))
        test_index = None
        if fault := kernel_faults.get((event.time, event.host, event.device, event.detail)):
            test_index = _find_faulted_test_index(run, fault)
        marker = Marker(position, event.event, detail, test_index)
        for lane in lanes.get_lanes(event.host, event.device):
            lane.markers.append(marker)
            is_quarantined = bool(lane.quarantines) and lane.quarantines[-1][1] >= position
            if event.event in (DeviceChange.UNHEALTHY, DeviceChange.RETIRED) and not is_quarantined:
                lane.quarantines.append([position, _find_session_end(run, event, axis)])
            elif event.event == DeviceChange.RECOVERED and is_quarantined:
                lane.quarantines[-1][1] = position


def _find_session_end(run: RunState, event: DeviceEvent, axis: _TimeAxis) -> float:
    """Return the position on `axis` at which the session of `event` ends. The next one probes the device anew."""
    later_times = [session.time for session in run.sessions if session.host == event.host and session.time > event.time]
    if not later_times:
        return axis.total_seconds
    return min(axis.total_seconds, axis.convert_timestamp(min(later_times)))


def _find_faulted_test_index(run: RunState, fault: Fault) -> int | None:
    """Return the index of the row of `run` that reports the kernel-log `fault`, or None if no row does."""
    if fault.attributed_attempt_id is not None:
        return run.attempts[fault.attributed_attempt_id].start.test_index
    if fault.status is FaultStatus.FOREIGN:
        return None
    for test in run.tests[len(run.planned_tests) :]:
        if test.preset_result and fault.result.kernel_log_lines in test.preset_result.kernel_log_lines:
            return test.index
    # The fault has no row of its own if a candidate's own fault explains it.
    for test in run.get_candidate_tests(fault):
        if run.get_verdict(test).outcome is Outcome.GPU_FAULT:
            return test.index
    return None


def _pad_number(match: re.Match[str]) -> str:
    return match[0].zfill(12)
