"""A stalled reader blocks neither the tests nor SIGTERM, and receives all output when it continues."""

import fcntl
import os
import signal
import termios

import pytest
from project import wait_until

LONG_NAMES = [f"{index}{'x' * 40_000}" for index in range(30)]  # more than the spool keeps in memory


def open_small_pipe():
    reader, writer = os.pipe()
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
    return reader, writer


def open_paused_terminal():
    reader, writer = os.openpty()
    termios.tcflow(writer, termios.TCOOFF)
    return reader, writer


def start_stalled_run(project, open_channel, last_command):
    project.write_file(
        "list.txt", "".join(f"{name} $ false\n" for name in LONG_NAMES) + f"last $ touch reached; {last_command}\n"
    )
    reader, writer = open_channel()
    env = {"CI": "", "TERM": "xterm"}
    process = project.start_command("--list=list.txt", "--devices=cpu", "-j1", stdout=writer, stderr=writer, env=env)
    os.close(writer)
    wait_until((project.path / "reached").exists)
    return process, reader


@pytest.mark.parametrize(
    ("open_channel", "last_command"),
    [(open_small_pipe, "sleep 600"), (open_paused_terminal, "sleep 600"), (open_small_pipe, "")],
)
def test_sigterm_ends_a_run_whose_reader_is_stalled(project, open_channel, last_command):
    process, reader = start_stalled_run(project, open_channel, last_command)
    if not last_command:
        wait_until((project.latest / "results.csv").exists)
    process.send_signal(signal.SIGTERM)
    finished = project.wait_for_command(process, timeout=30)
    os.close(reader)
    assert finished.status == (143 if last_command else 1)
    assert list(finished.outcomes.values()) == ["fail"] * 30 + ["not_run" if last_command else "pass"]


def test_resumed_reader_gets_every_line_in_order(project):
    process, reader = start_stalled_run(project, open_small_pipe, "")
    wait_until((project.latest / "results.csv").exists)
    with open(reader) as stream:
        lines = stream.read().splitlines()
    assert project.wait_for_command(process).status == 1
    assert [line.split()[-3] for line in lines if line.startswith("[")] == [*LONG_NAMES, "last"]
    assert any(line.startswith("Results") for line in lines)
