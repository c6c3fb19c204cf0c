"""Tests that create process groups and sessions, or signal their own group."""

import pytest

SOURCE = """
import os, signal, subprocess

def record_parent():
    with open("parents", "a") as file:
        print(os.getppid(), file=file)

def start_daemon():
    subprocess.Popen(["sleep", "100"])

def test_setpgrp():
    record_parent()
    os.setpgrp()
    start_daemon()

def test_setsid():
    os.setsid()
    start_daemon()

def test_kills_its_group():
    os.killpg(0, signal.SIGKILL)

def test_reads_the_terminal():
    record_parent()
    with open("/dev/tty") as terminal:
        assert os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
        assert terminal.read() == ""
"""


@pytest.mark.parametrize("isolation", ["process", "cold"])
def test_changing_or_killing_the_process_group_affects_only_that_test(project, isolation):
    project.write_file("test_groups.py", SOURCE)
    finished = project.run_list("test_groups.py", f"--isolation={isolation}", "-j1", "--devices=cpu")
    assert list(finished.outcomes.values()) == ["pass", "pass", "crash", "pass"]
    assert len(set(project.read_lines("parents"))) == 1
    assert not project.find_processes()
