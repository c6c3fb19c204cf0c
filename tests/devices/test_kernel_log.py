import json
import os
import random
from contextlib import closing

import pytest
from project import DATA

from faultcage.devices import kernel_log, log_sources
from faultcage.devices.hardware import Hardware, find_hardware
from faultcage.devices.kernel_events import FaultParser
from faultcage.devices.kernel_log import KernelLog
from faultcage.devices.signatures import Signatures

BUILT_IN_SIGNATURES = Signatures.load_files([])
PCI_A, PCI_B = "0000:1a:00", "0000:1b:00"
AMD_PREFIX, AMD_B_PREFIX, INTEL_PREFIX = (
    f"amdgpu {PCI_A}.0: amdgpu: ",
    f"amdgpu {PCI_B}.0: amdgpu: ",
    f"i915 {PCI_A}.0: [drm] ",
)
JETSON_PREFIX = "nvgpu: 17000000.gv11b gv11b_fb_mmu_fault_info_dump:294 [ERR] [MMU FAULT] "
PAGE_FAULT = "[gfxhub] page fault (src_id:0 ring:1 vmid:2 pasid:3)"


def format_xid(number, pid=None, message="Ch 00000001", pci=PCI_A):
    process = "pid='<unknown>', name=<unknown>"
    if pid:
        process = f"pid={pid}, name=scan"
    return f"NVRM: Xid (PCI:{pci}): {number}, {process}, {message}"


def parse_faults(lines, signatures):
    return FaultParser(signatures).parse_lines(lines)


def summarize_faults(faults):
    return [(fault.cause, fault.pci_address, fault.pid) for fault in faults]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([format_xid(31, 7, pci="0000:1A:00")], [("memory_fault", PCI_A, 7)]),
        (
            [format_xid(13, 8, "ESR 0x1"), format_xid(13, 8, "Misaligned Address"), format_xid(43, 7)],
            [("memory_fault", PCI_A, 7)],
        ),
        ([f"nvidia-nvswitch0: SXid (PCI:{PCI_A}.0): 20009, Non-fatal, Link 3"], []),
        ([format_xid(999, 7)], [("kernel_error", PCI_A, 7)]),
        ([format_xid(63), format_xid(92), format_xid(45, 7), format_xid(145, message="Nonfatal")], []),
        ([format_xid(45, 7, "Ch 1 caused by previous Xid 109")], [("device_hang", PCI_A, None)]),
        (
            [
                format_xid(44),
                format_xid(154, message="GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)"),
            ],
            [],
        ),
        ([format_xid(156)], [("device_lost", PCI_A, None)]),
        (
            [JETSON_PREFIX + "mmu engine id: 64, ch id: 503", JETSON_PREFIX + "protected mode: 0"],
            [("memory_fault", "", None)],
        ),
        # Only a line about a channel has its owner's pid.
        ([format_xid(13, 7, "Graphics Exception: ChID 0008, Class 0000c5c0")], [("kernel_error", PCI_A, 7)]),
        ([format_xid(119, 7, "Timeout waiting for RPC from GSP0!")], [("device_hang", PCI_A, None)]),
        ([format_xid(8), "audit: process x pid 7"], [("device_hang", PCI_A, None)]),
        # Events without a pid are neither merged nor attributed to the process of an adjacent fault.
        ([format_xid(43), format_xid(43)], [("kernel_error", PCI_A, None)] * 2),
        (
            [format_xid(31), format_xid(31), format_xid(43, 7)],
            [("memory_fault", PCI_A, None)] * 2 + [("kernel_error", PCI_A, 7)],
        ),
        ([format_xid(31, 7), format_xid(43)], [("memory_fault", PCI_A, 7), ("kernel_error", PCI_A, None)]),
        # The processes that are removed from a lost GPU did not cause the loss.
        (
            [format_xid(79), format_xid(45, 7), format_xid(45, 8, "caused by previous Xid 79")],
            [("device_lost", PCI_A, None)],
        ),
        # The faults of different processes are never merged.
        ([format_xid(31, 7), format_xid(31, 8)], [("memory_fault", PCI_A, 7), ("memory_fault", PCI_A, 8)]),
        ([format_xid(31, 7), format_xid(79)], [("memory_fault", PCI_A, 7), ("device_lost", PCI_A, None)]),
        ([format_xid(79), format_xid(31, 7)], [("device_lost", PCI_A, None), ("memory_fault", PCI_A, 7)]),
        (
            [format_xid(8, 7), format_xid(8, pci=PCI_B), format_xid(43, 7)],
            [("device_hang", PCI_A, 7), ("device_hang", PCI_B, None)],
        ),
        (
            [
                AMD_PREFIX + PAGE_FAULT,
                AMD_B_PREFIX + PAGE_FAULT,
                AMD_PREFIX + " for process a pid 7 thread b pid 70)",
                AMD_B_PREFIX + " Process c pid 8 thread d pid 80",
            ],
            [("memory_fault", PCI_A, 7), ("memory_fault", PCI_B, 8)],
        ),
        (
            [
                "[drm:amdgpu_job_timedout [amdgpu]] *ERROR* ring sdma1 timeout, signaled seq=1, emitted seq=2",
                "[drm:amdgpu_job_timedout [amdgpu]] *ERROR* Process information: process a pid 7 thread a pid 7",
                AMD_PREFIX + "GPU reset begin!",
                AMD_PREFIX + "GPU reset(3) failed",
            ],
            [("device_lost", PCI_A, 7)],
        ),
        # The program whose ring stalls need not be the one that made the page fault.
        (
            [AMD_PREFIX + PAGE_FAULT, AMD_PREFIX + "ring gfx timeout", AMD_PREFIX + " Process a pid 7"],
            [("memory_fault", PCI_A, None), ("device_hang", PCI_A, 7)],
        ),
        # The process that invoked the OOM killer is seldom the one that is killed.
        (["a invoked oom-killer: order=0", "CPU: 0 PID: 7 Comm: a"], []),
        ([AMD_PREFIX + "GPU reset begin!", "amdgpu: Failed to suspend process pid 7"], [("device_hang", PCI_A, None)]),
        ([AMD_PREFIX + PAGE_FAULT, AMD_PREFIX + " Process  pid 0 thread  pid 0"], [("memory_fault", PCI_A, None)]),
        ([AMD_PREFIX + "0 uncorrectable hardware errors detected in umc block", AMD_PREFIX + "SMU is resuming..."], []),
        (
            [
                INTEL_PREFIX + "Resetting rcs0 for preemption time out",
                INTEL_PREFIX + "GPU HANG: ecode 1:1:0, in my scan [7]",
            ],
            [("device_hang", PCI_A, 7)],
        ),
        ([f"xe {PCI_A}.0: [drm] GT0: Timedout job: seqno=1, flags=0x0 in a [7]"], [("device_hang", PCI_A, 7)]),
        (
            ["oom-kill:constraint=CONSTRAINT_MEMCG,task=a,pid=7,uid=0", "Out of memory: Killed process 7 (a) total-vm"],
            [("host_oom", "", 7)],
        ),
        ([format_xid(31, 7), "a[7]: segfault at 0 ip 0"], [("memory_fault", PCI_A, 7), ("host_crash", "", 7)]),
        (["usb 1-1: reset high-speed USB device", "nvme nvme0: I/O 5 QID 1 timeout, aborting"], []),
    ],
)
def test_lines_are_grouped_into_faults(lines, expected):
    assert summarize_faults(parse_faults(lines, BUILT_IN_SIGNATURES)) == expected


def test_h100_trace_attributes_each_fault_once_for_any_split():
    rows = list(map(json.loads, (DATA / "xid-trace.jsonl").read_text().splitlines()))
    lines = [row["text"] for row in rows if row["type"] == "kmsg"]
    causes = dict.fromkeys(["far_write", "misaligned", "shared_oob"], "memory_fault")
    expected_faults = sorted((row["pid"], causes.get(row["kind"], "kernel_error")) for row in rows if row.get("error"))
    assert len(expected_faults) == 25 and not any(fault.is_detail for fault in parse_faults(lines, BUILT_IN_SIGNATURES))
    splits = [[lines[:split_index], lines[split_index:]] for split_index in range(len(lines))]
    for batches in [*splits, [[line] for line in lines]]:
        parser = FaultParser(BUILT_IN_SIGNATURES)
        faults = [fault for batch in batches for fault in parser.parse_lines(batch)]
        assert sorted((fault.pid, fault.cause) for fault in faults if not fault.is_detail) == expected_faults
        assert all(fault.signature_name and fault.pci_address == "0000:00:06" for fault in faults)
        assert all(f"pid={fault.pid}," in fault.text.splitlines()[0] for fault in faults if not fault.is_detail)
        assert all(fault.pid is None for fault in faults if fault.is_detail)


def test_details_are_reported_without_channel_line():
    faults = parse_faults(
        [format_xid(31, 7), format_xid(13, 7, "Warp Exception"), format_xid(13, 7, "ESR 0x1"), format_xid(31, 8)],
        BUILT_IN_SIGNATURES,
    )
    assert [(fault.pid, fault.is_detail) for fault in faults] == [(7, False), (None, True), (8, False)]


def test_fault_has_only_its_own_lines_and_process_name():
    lines = [AMD_PREFIX + PAGE_FAULT, "eth0: link up", AMD_PREFIX + " Process my scan pid 7 thread x pid 9"]
    [fault] = parse_faults(lines, BUILT_IN_SIGNATURES)
    assert (fault.text, fault.process_name) == (f"{lines[0]}\n{lines[2]}", "my scan")


def test_user_signature_matches_unknown_driver(tmp_path):
    (tmp_path / "npu.toml").write_text("[[signature]]\nsource='kernel_log'\ncause='device_hang'\ntext='core stuck'")
    faults = parse_faults([f"npu {PCI_A}.0: core stuck, pid=7"], Signatures.load_files([tmp_path / "npu.toml"]))
    assert summarize_faults(faults) == [("device_hang", PCI_A, 7)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "kern.log"


def open_log(path, start_position=""):
    return closing(KernelLog(path, Hardware(""), BUILT_IN_SIGNATURES, start_position))


def append_text(path, text):
    with path.open("a") as file:
        file.write(text)


def read_pids(log):
    return [fault.pid for fault in log.read_faults()]


def test_only_appended_lines_are_read_for_any_write_boundaries(path):
    path.write_text(format_xid(31, 99) + "\n")
    text = "".join(format_xid(31, pid) + "\r\n" for pid in range(100, 150))
    rng = random.Random(1)
    pids = []
    with open_log(path) as log:
        while text:
            split_index = rng.randint(0, 150)
            append_text(path, text[:split_index])
            text = text[split_index:]
            pids += read_pids(log)
        assert (pids, log.read_faults(), log.error_message) == (list(range(100, 150)), [], "")


@pytest.mark.parametrize("pid", [2, 22, 22222])
def test_rewritten_file_is_read_from_start(path, pid):
    path.write_text(format_xid(31, 11) + "\n")
    with open_log(path) as log:
        path.write_text(format_xid(31, pid) + "\n")
        assert read_pids(log) == [pid]


def test_log_rotation_loses_no_lines(path):
    path.touch()
    with open_log(path) as log:
        rotated_path = path.rename(path.with_suffix(".1"))
        assert (log.read_faults(), log.error_message) == ([], "")
        append_text(rotated_path, format_xid(31, 1))
        path.write_bytes(b"\xff\x00\n" + format_xid(31, 2).encode() + b"\n")
        assert read_pids(log) == [1, 2]


def test_reader_resumes_from_saved_position(path):
    def resume_reading(start_position):
        with open_log(path, start_position) as log:
            return read_pids(log), log.position

    _, initial_position = resume_reading("")
    append_text(path, format_xid(31, 1) + "\n" + format_xid(31, 2)[:30])
    pids, mid_line_position = resume_reading(initial_position)
    append_text(path, format_xid(31, 2)[30:] + "\n")
    assert (pids, resume_reading(mid_line_position)[0], resume_reading(resume_reading(mid_line_position)[1])[0]) == (
        [1],
        [2],
        [],
    )
    assert resume_reading("kmsg another-log 5")[0] == []
    path.write_text(format_xid(31, 3) + "\n" + format_xid(31, 4) + "\n")
    assert resume_reading(mid_line_position)[0] == [3, 4]


def test_missing_file_is_reported_until_created(path):
    with open_log(path) as log:
        assert log.read_faults() == [] and "No such file" in log.error_message
        path.write_text(format_xid(31, 1) + "\n")
        assert (read_pids(log), log.error_message) == ([1], "")
    with open_log(path.parent) as log:
        assert log.read_faults() == [] and "directory" in log.error_message


def test_reading_named_pipe_does_not_block(path):
    os.mkfifo(path)
    with open_log(path) as log:
        assert log.read_faults() == []
        with path.open("w") as pipe:
            print(format_xid(31, 1), file=pipe, flush=True)
            assert (read_pids(log), log.read_faults(), log.position) == ([1], [], "")


def test_kmsg_reader_unescapes_resumes_and_reports_gaps(path, monkeypatch):
    def format_record(sequence, text):
        return f"4,{sequence},500,-;{text}\n DEVICE=+pci:{PCI_B}.0\n".encode()

    def read_record(descriptor, size):
        if not unread_records:
            raise BlockingIOError
        record_or_error = unread_records.pop(0)
        if isinstance(record_or_error, OSError):
            raise record_or_error
        return record_or_error

    path.touch()
    records = [
        format_record(9, format_xid(31, 9)),
        format_record(10, format_xid(31, 1)),
        format_record(11, f"NVRM: note\\x0a{format_xid(8, 2)}"),
    ]
    monkeypatch.setattr(kernel_log, "KMSG_PATH", path)
    monkeypatch.setattr(log_sources, "is_kmsg", lambda path: True)
    with monkeypatch.context() as patch:
        patch.setattr(os, "read", read_record)
        unread_records = records[:1]
        with open_log(None) as log:
            start_position = log.position
            unread_records += records[1:]
            assert ([fault.text for fault in log.read_faults()], log.error_message) == (
                [format_xid(31, 1), format_xid(8, 2)],
                "",
            )
            unread_records += [BrokenPipeError(), format_record(90, format_xid(31, 3))]
            assert read_pids(log) == [3] and "overwritten" in log.error_message
        for retained_records, expected in [(records, ([1, 2], False)), (records[2:], ([2], True))]:
            unread_records = list(retained_records)
            with open_log(None, start_position) as log:
                assert (read_pids(log), "overwritten" in log.error_message) == expected


def test_kmsg_linked_to_dev_null_is_reported_as_unreadable(path, monkeypatch):
    path.symlink_to(os.devnull)
    monkeypatch.setattr(kernel_log, "KMSG_PATH", path)
    with open_log(None) as log:
        assert log.read_faults() == [] and "not the kernel's log" in log.error_message


def test_nvml_events_replace_unreadable_kmsg(path, fake_host, monkeypatch):
    monkeypatch.setattr(kernel_log, "KMSG_PATH", path)
    fake_host.add_nvidia_gpus({}, {})
    with closing(KernelLog(None, find_hardware(None, None, None, {}), BUILT_IN_SIGNATURES)) as log:
        fake_host.nvml.events = [(1, 79), (0, 63)]
        assert (summarize_faults(log.read_faults()), log.read_faults(), log.error_message) == (
            [("device_lost", PCI_B, None)],
            [],
            "",
        )
    assert fake_host.nvml.open_count == 0


def test_nvml_recovery_action_determines_xid_severity(path, fake_host, monkeypatch):
    monkeypatch.setattr(kernel_log, "KMSG_PATH", path)
    fake_host.add_nvidia_gpus({}, {"recovery": 1})
    with closing(KernelLog(None, find_hardware(None, None, None, {}), BUILT_IN_SIGNATURES)) as log:
        fake_host.nvml.events = [(0, 145), (0, 154), (1, 145), (0, 13), (0, 43)]
        faults = log.read_faults()
    assert summarize_faults(faults) == [("device_lost", PCI_B, None)] + [("kernel_error", PCI_A, None)] * 2
    assert not any(fault.is_detail for fault in faults)


@pytest.mark.parametrize("gpus", [[{"no_events": True}], [{"no_events": True}, {}], [{"mig": ["MIG-a"]}]])
def test_gpu_without_xid_events_is_reported(path, fake_host, monkeypatch, gpus):
    monkeypatch.setattr(kernel_log, "KMSG_PATH", path)
    fake_host.add_nvidia_gpus(*gpus)
    with closing(KernelLog(None, find_hardware(None, None, None, {}), BUILT_IN_SIGNATURES)) as log:
        assert log.read_faults() == [] and "no Xid events for GPU 0" in log.error_message
    assert fake_host.nvml.open_count == 0
