"""Groups kernel log lines into faults: one for each event, regardless of how many lines the driver logs for it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from faultcage.devices.signatures import Signatures
from faultcage.devices.sysfs import format_pci_address
from faultcage.devices.vendors.interface import KernelLineTraits
from faultcage.devices.vendors.registry import get_applicable_vendors
from faultcage.model.outcomes import GPU_FAULT_CAUSES, Cause

#: If an event's lines have different causes, the earliest one here applies: a lost device, then the root cause.
_CAUSE_PRECEDENCE = (Cause.DEVICE_LOST, Cause.DEVICE_ASSERT, Cause.MEMORY_FAULT, Cause.DEVICE_HANG, Cause.KERNEL_ERROR)
_MAX_LINE_LENGTH = 2000
#: The maximum distance, in lines, from a fault to a line that continues it.
_MAX_CONTINUATION_DISTANCE = 12
_PCI_ADDRESS_PATTERN = r"(?i)(?<![\w:])(?:PCI:)?([0-9a-f]{4,8}):([0-9a-f]{2}):([0-9a-f]{2})(?:\.[0-7]|(?=[ )]))"
#: The formats in which the kernel and its drivers identify a process. The first match applies.
_PROCESS_PATTERNS = (
    r"Xid .*?\bpid='?(?P<pid>\d{1,9})'?(?:, name=(?P<name>[^,]*))?",
    r"\b[Pp]rocess:? (?!information)(?P<name>.{0,32}?) ?pid:? (?P<pid>\d{1,9})",
    r"\b[Pp]rocess (?P<pid>\d{1,9}) \((?:pasid [^)]*|(?P<name>[^)]*))\)",
    r"\btask=(?P<name>[^,]*),pid=(?P<pid>\d{1,9})",
    r"\bin (?P<name>[^\[\],]{1,32}?) \[(?P<pid>\d{1,9})\]",
    r"(?P<name>[^\s\[\]:]{1,32})\[(?P<pid>\d{1,9})\]:? (?:context reset|segfault|trap|general protection)",
    r"time out i915-\S+?\.\d:(?P<name>[^\[\]]{1,32})\[(?P<pid>\d{1,9})\]",
    r"\bpid[=: ] ?(?P<pid>\d{1,9})(?:, name=(?P<name>[^,]*))?",  # For the signatures of users and installed vendors.
)
#: Lines that are not faults themselves, but belong to a preceding fault.
_CONTINUATION_PATTERN = (
    r"(?i)(?::\s+|\b(?:for|in) |\* )process\b.{0,60}\bpid\b|in page starting at|protection_fault|faulty utcl2"
    r"|walker_error|permission_faults|mapping_error|\bRW: 0x|\bmode\d reset|\bbaco reset|\bip state\b|coredump"
    r"|more_faults|NVRM: Xid .*: 45,"
)
_DEFAULT_TRAITS = KernelLineTraits()


@dataclass(frozen=True)
class KernelFault:
    cause: Cause
    #: All lines of the event.
    text: str
    #: The PCI address in the form `0000:3b:00`; empty if the log has none.
    pci_address: str = ""
    #: The process that caused the fault, if a line identifies it reliably. The pid is in the host's PID namespace.
    pid: int | None = None
    process_name: str = ""
    #: The name of the signature that determined `cause`.
    signature_name: str = ""
    #: Whether the lines only add detail to an event that is reported separately. A detail never has a pid.
    is_detail: bool = False


@dataclass
class _Event:
    """A fault whose lines are still being collected."""

    fault: KernelFault
    #: The traits of the event's first line.
    traits: KernelLineTraits
    #: Whether its signatures have `follows`, so that it belongs to the preceding fault if there is one.
    is_follow_up: bool

    @property
    def awaits_process_line(self) -> bool:
        """Whether it consists of details whose process a later line will identify."""
        return self.fault.is_detail and self.traits.precedes_process_line

    def append_line(self, line: str, line_traits: KernelLineTraits) -> None:
        """Add `line` to the fault, and take its PCI address and process if the fault has none yet."""
        fault = self.fault
        is_first_line = not fault.text
        # After a self-contained line, a pid on a later line belongs to another process.
        may_identify_process = line_traits.has_reliable_pid and (is_first_line or not self.traits.is_self_contained)
        if fault.pid is None and may_identify_process:
            pid, process_name = _parse_process(line)
            fault = replace(fault, pid=pid, process_name=process_name)
        text = line
        if not is_first_line:
            text = f"{fault.text}\n{line}"
        self.fault = replace(fault, text=text, pci_address=fault.pci_address or _parse_pci_address(line))

    def is_continuation_of(self, previous: _Event) -> bool:
        """Return True if this is part of the event `previous`.

        If that is uncertain, return False: merging would hide the process that caused this event.
        """
        previous_fault = previous.fault
        fault = self.fault
        has_same_cause = previous_fault.cause == fault.cause
        are_both_gpu_faults = previous_fault.cause in GPU_FAULT_CAUSES and fault.cause in GPU_FAULT_CAUSES
        if not has_same_cause and not are_both_gpu_faults:
            return False
        if previous.awaits_process_line:
            return self.traits.completes_details
        if self.awaits_process_line or (previous_fault.is_detail and not fault.is_detail):
            return False
        if fault.pid is None:
            return self.is_follow_up or fault.is_detail
        if previous_fault.pid is not None:
            return previous_fault.pid == fault.pid
        # i915 logs the reset before the hang that caused it.
        return previous.is_follow_up and has_same_cause and not self.traits.is_self_contained

    def merge_continuation(self, continuation: _Event) -> None:
        """Merge the later event `continuation` into this one."""
        first = self.fault
        second = continuation.fault
        cause_source = first
        if first.cause != second.cause:
            cause_source = min(first, second, key=lambda fault: _CAUSE_PRECEDENCE.index(fault.cause))
        process_source = first
        if first.pid is None:
            process_source = second
        # Reports quote the first line, which must not be a detail with the pid of an unrelated process.
        ordered_faults = sorted((first, second), key=lambda fault: fault.is_detail)
        self.fault = KernelFault(
            cause=cause_source.cause,
            text="\n".join(fault.text for fault in ordered_faults),
            pci_address=first.pci_address or second.pci_address,
            pid=process_source.pid,
            process_name=process_source.process_name,
            signature_name=cause_source.signature_name,
            is_detail=first.is_detail and second.is_detail,
        )
        self.is_follow_up = self.is_follow_up and continuation.is_follow_up


class FaultParser:
    """Parses the kernel log incrementally, and reports each fault as soon as one of its lines has been read."""

    def __init__(self, signatures: Signatures, backend_name: str = "") -> None:
        self._signatures = signatures
        self._vendors = get_applicable_vendors(backend_name)
        #: Details that were already reported. The line that later identifies their process inherits their cause.
        self._pending_details_by_address: dict[str, _Event] = {}

    def parse_lines(self, lines: Iterable[str]) -> list[KernelFault]:
        """Return the faults in `lines`, which follow the lines of the previous call."""
        events_by_id: dict[int, _Event] = {}
        last_event_by_address = self._pending_details_by_address
        last_event = None
        for event in self._split_into_events(lines):
            previous = last_event_by_address.get(event.fault.pci_address)
            # Some drivers omit the address from some lines of an event.
            if last_event and not (event.fault.pci_address and last_event.fault.pci_address):
                previous = last_event
            if previous and event.is_continuation_of(previous):
                previous.merge_continuation(event)
                last_event = previous
            else:
                last_event = event
            events_by_id[id(last_event)] = last_event
            last_event_by_address[last_event.fault.pci_address] = last_event
        self._pending_details_by_address = {
            address: event for address, event in last_event_by_address.items() if event.awaits_process_line
        }
        return [event.fault for event in events_by_id.values()]

    def _split_into_events(self, lines: Iterable[str]) -> list[_Event]:
        """Return one event for each of `lines` that matches a signature, together with its continuation lines."""
        events: list[_Event] = []
        # The last event at each PCI address, and its line number. The empty address maps to the last of all.
        open_events: dict[str, tuple[_Event, int]] = {}
        for line_number, raw_line in enumerate(lines):
            line = raw_line[:_MAX_LINE_LENGTH].strip()
            traits = self._get_line_traits(line)
            signature = self._signatures.match_kernel_line(traits.signature_text or line)
            if signature and signature.cause:
                fault = KernelFault(signature.cause, text="", signature_name=signature.name, is_detail=traits.is_detail)
                event = _Event(fault, traits, signature.is_follow_up)
                event.append_line(line, traits)
                events.append(event)
                open_events[event.fault.pci_address] = open_events[""] = (event, line_number)
            elif events and re.search(_CONTINUATION_PATTERN, line):
                address = _parse_pci_address(line)
                event, event_line_number = open_events.get(address, open_events[""])
                is_other_device = address != "" and event.fault.pci_address not in (address, "")
                if line_number - event_line_number <= _MAX_CONTINUATION_DISTANCE and not is_other_device:
                    event.append_line(line, traits)
        return events

    def _get_line_traits(self, line: str) -> KernelLineTraits:
        for vendor in self._vendors:
            if traits := vendor.get_kernel_line_traits(line):
                return traits
        return _DEFAULT_TRAITS


def _parse_pci_address(line: str) -> str:
    """Return the first PCI address in `line` in canonical form, or an empty string."""
    match = re.search(_PCI_ADDRESS_PATTERN, line)
    if not match:
        return ""
    domain, bus, device = (int(field, 16) for field in match.groups())
    return format_pci_address(domain, bus, device)


def _parse_process(line: str) -> tuple[int | None, str]:
    """Return the pid and the process name in `line`. They are None and empty if it has none."""
    for pattern in _PROCESS_PATTERNS:
        match = re.search(pattern, line)
        # Drivers log pid 0 for an unknown process.
        if match and int(match["pid"]) != 0:
            process_name = (match["name"] or "").strip()
            if "<unknown>" in process_name:
                process_name = ""
            return int(match["pid"]), process_name
    return None, ""
