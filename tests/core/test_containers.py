"""Running in a container: cgroup limits, each test's memory, and the OOM killer."""

import os
import subprocess
import sys
from contextlib import closing

import pytest

from faultcage.devices.hardware import Hardware
from faultcage.driver.host import resources
from faultcage.driver.host.cgroups import Cgroups
from faultcage.driver.host.pid_tracker import PidTracker, ProcessTreeUsage
from faultcage.driver.host.sharing import CONTEXT_MEMORY_MB, build_host_spec
from faultcage.model.settings import RunSettings

GIB = 2**30
V2_FILES = {
    "proc/self/cgroup": "0::/pod/job\n",
    "proc/self/mountinfo": "30 20 0:26 / /cgroup\\040root rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n",
    "cgroup root/pod/cpu.max": "250000 100000\n",
    "cgroup root/pod/memory.max": f"{4 * GIB}\n",
    "cgroup root/pod/memory.current": f"{3 * GIB}\n",
    "cgroup root/pod/memory.stat": f"anon {GIB}\nactive_file {GIB}\ninactive_file {GIB}\n",
    "cgroup root/pod/job/cpu.max": "max 100000\n",
    "cgroup root/pod/job/memory.max": "max\n",
    "cgroup root/pod/job/memory.high": "max\n",
    "cgroup root/pod/job/memory.events": "oom 0\noom_kill 0\noom_group_kill 0\n",
}
#: As under Docker, the container's own cgroup is the root of each mount.
V1_FILES = {
    "proc/self/cgroup": "4:memory:/docker/abc/job\n2:cpu,cpuacct:/docker/abc/job\n1:cpuset:/\n0::/\n",
    "proc/self/mountinfo": (
        "30 20 0:26 / /cg/cpuset ro - cgroup cgroup rw,cpuset\n"
        "31 20 0:27 /docker/abc /cg/cpu ro - cgroup cgroup rw,cpu,cpuacct\n"
        "32 20 0:28 /docker/abc /cg/memory ro - cgroup cgroup rw,memory\n"
        "33 20 0:29 / /cg/unified ro - cgroup2 cgroup2 rw\n"
    ),
    "cg/cpu/cpu.cfs_quota_us": "150000\n",
    "cg/cpu/cpu.cfs_period_us": "50000\n",
    "cg/cpu/job/cpu.cfs_quota_us": "-1\n",
    "cg/cpu/job/cpu.cfs_period_us": "100000\n",
    "cg/memory/job/memory.limit_in_bytes": "9223372036854771712\n",
    "cg/memory/job/memory.usage_in_bytes": f"{2 * GIB}\n",
    "cg/memory/job/memory.stat": f"inactive_file 0\nhierarchical_memory_limit {4 * GIB}\ntotal_inactive_file {GIB}\n",
}
MEMORY_TESTS = """
import subprocess, sys, unittest

def allocate_in_child(megabytes):
    subprocess.run([sys.executable, "-c", f"b'x' * ({megabytes} << 20)"], check=True)

class T(unittest.TestCase):
    def test_1_large(self): len(b"x" * (300 << 20))
    def test_2_small(self): pass
    def test_3_large_child(self): allocate_in_child(250)
    def test_4_smaller_child(self): allocate_in_child(120)
    def test_5_small(self): pass
"""
FAKE_TORCH = """
class cuda:
    reserved = {"current": 0, "peak": 0}
    def is_initialized(): return True
    def device_count(): return 1
    def synchronize(): pass
    def memory_stats_as_nested_dict(index): return {"reserved_bytes": {"all": cuda.reserved}}
"""
DEVICE_MEMORY_TESTS = """
import unittest, torch

class T(unittest.TestCase):
    def test_1_large(self): torch.cuda.reserved["peak"] = 900 << 20
    def test_2_small(self): torch.cuda.reserved["current"] = 100 << 20
    def test_3_none(self): torch.cuda.reserved["current"] = 0
"""
#: It does what the kernel does: increment the counter, and then send SIGKILL.
OOM_TESTS = """
import os, pathlib, signal, unittest

def simulate_oom_kill():
    with open("cgroup root/pod/job/memory.events", "r+") as counter_file:
        counter_file.write(f"oom 0\\noom_kill {os.getpid()}\\n")
    os.kill(os.getpid(), signal.SIGKILL)

class T(unittest.TestCase):
    def test_bystander(self):
        if not os.path.exists("was_killed"):
            pathlib.Path("was_killed").touch()
            simulate_oom_kill()

    def test_too_large(self): simulate_oom_kill()
"""
MOCK_CGROUP_COMMAND = """
from pathlib import Path
from faultcage.cli import main
from faultcage.driver.host import cgroups, resources
resources.get_cgroups = lambda: cgroups.Cgroups(Path.cwd())
main()
"""


def create_cgroups(project, files):
    for name, text in files.items():
        project.write_file(name, text)
    return Cgroups(project.path)


@pytest.mark.parametrize("files", [V1_FILES, V2_FILES], ids=["v1", "v2"])
def test_limits_of_ancestors_apply_and_page_cache_is_available(project, files):
    cgroups = create_cgroups(project, files)
    assert cgroups.read_core_limit() == 3
    assert (cgroups.read_memory_limit_bytes(), cgroups.read_available_memory_bytes()) == (4 * GIB, 3 * GIB)


def test_host_without_cgroups_has_no_limits(tmp_path):
    cgroups = Cgroups(tmp_path)
    assert (cgroups.read_core_limit(), cgroups.read_memory_limit_bytes(), cgroups.find_oom_counter_path()) == (
        None,
    ) * 3


@pytest.mark.parametrize(
    ("cpu_max", "memory_max", "expected_job_count"),
    [("250000 100000", 4 * GIB, 3), ("10000 100000", 4 * GIB, 1), ("max 100000", 2 * GIB, 2), ("max 100000", 2**20, 1)],
)
def test_default_job_count_follows_the_limits(project, monkeypatch, cpu_max, memory_max, expected_job_count):
    limits = {"cgroup root/pod/cpu.max": cpu_max, "cgroup root/pod/memory.max": str(memory_max)}
    cgroups = create_cgroups(project, V2_FILES | limits)
    monkeypatch.setattr(resources, "get_cgroups", lambda: cgroups)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(128)))
    assert build_host_spec("host", Hardware("cpu"), RunSettings()).slot_count == expected_job_count
    assert build_host_spec("host", Hardware("cpu"), RunSettings(jobs=9)).slot_count == 9
    assert resources.measure_available_memory_mb() <= max(memory_max - GIB, 0) >> 20


def test_host_memory_is_each_tests_own_in_a_worker(project):
    project.write_file("test_memory.py", MEMORY_TESTS)
    finished = project.run_list("test_memory.py\ncommand $ python -c \"b'x' * (200 << 20)\"", "-j1", "--devices=cpu")
    assert [row["isolation"] for row in finished.rows.values()] == ["auto"] * 5 + ["process"]
    for row, allocated_mb in zip(finished.rows.values(), [300, 0, 250, 120, 0, 200], strict=True):
        assert allocated_mb < int(row["host_memory_mb"]) < allocated_mb + 100, row["test"]


def test_oom_killed_test_is_judged_alone_without_a_kernel_log(project):
    create_cgroups(project, V2_FILES)
    project.write_file("test_oom.py", OOM_TESTS)
    project.write_file("list.txt", "test_oom.py")
    command = [sys.executable, "-c", MOCK_CGROUP_COMMAND, "--list", "list.txt", "-j2", "--devices=cpu"]
    environment = project.env | {"PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.run(command, cwd=project.path, env=environment, capture_output=True, text=True).stdout
    assert [(row["outcome"], row["cause"], row["reason"]) for row in project.read_rows().values()] == [
        ("pass", "", ""),
        ("crash", "host_oom", "ended by the OOM killer: killed by SIGKILL"),
    ]
    assert "The OOM killer ended test_oom.py::T::test_bystander" in output


def test_sigkill_is_not_an_oom_kill_if_the_counter_is_unchanged(project):
    row = project.run_list("t $ kill -KILL $$", "--devices=cpu").rows["t"]
    assert (row["outcome"], row["attempts"], "OOM" in row["reason"]) == ("crash", "1", False)


def test_harness_reports_each_tests_device_memory_where_no_pid_matches(project):
    project.write_file("torch.py", FAKE_TORCH)
    project.write_file("test_device.py", DEVICE_MEMORY_TESTS)
    rows = project.run_list("test_device.py", "-j1", "--devices=cpu").rows
    expected_sizes = [str(size_mb + CONTEXT_MEMORY_MB) for size_mb in (900, 100)]
    assert [row["device_memory_mb"] for row in rows.values()] == [*expected_sizes, ""]


def test_device_pids_in_a_container_count_only_if_all_are_local():
    with closing(PidTracker()) as tracker:
        tracker._has_kernel_pids = False
        tracker.begin_usage(os.getpid(), usage := ProcessTreeUsage(("0",)))
        assert tracker.find_device_owners([os.getpid()], "0") == {os.getpid(): usage}
        assert tracker.find_device_owners([os.getpid()], "1") == {}
        assert tracker.find_device_owners([os.getpid(), 2**23], "0") == {}
