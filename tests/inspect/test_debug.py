import shutil
import signal
import subprocess

import pexpect
import pytest
from project import COMMAND, wait_until

GPU_OPTIONS = ("--devices=0,1", "--health=true")


def spawn_on_terminal(project, *arguments):
    return pexpect.spawn(COMMAND[0], [*COMMAND[1:], *arguments], cwd=project.path, env=project.env, encoding="utf-8")


def wait_for_exit_status(terminal):
    terminal.expect(pexpect.EOF)
    terminal.close()
    return terminal.exitstatus


def is_device_locked(project, device_id):
    return subprocess.call(["flock", "-n", next((project.path / ".locks").glob(f"*-{device_id}.lock")), "true"]) != 0


def test_breakpoint_stops_on_the_terminal_with_the_stored_seed_and_a_locked_device(project):
    project.write_file(
        "test_ops.py",
        """
        import os, random, time
        def test_draw():
            drawn = random.random()
            if os.isatty(0):
                breakpoint()
            assert False, f"drew {drawn}"
        def test_draw_again():
            print("the other test")
        """,
    )
    row = project.run_list("[timeout=5] test_ops.py", *GPU_OPTIONS).rows["test_ops.py::test_draw"]
    terminal = spawn_on_terminal(project, "debug", "test_draw")
    terminal.expect_exact("(Pdb)")
    terminal.sendline("p drawn, os.environ['CUDA_VISIBLE_DEVICES']")
    terminal.expect(r"\((0\.\d+), '(\d)'\)")
    assert terminal.match[1] in row["reason"] and terminal.match[2] == row["device"]
    assert [device_id for device_id in "01" if is_device_locked(project, device_id)] == [row["device"]]
    terminal.sendline("print('wait' + 'ing'); time.sleep(100)")
    terminal.expect("waiting")
    terminal.sendintr()  # this interrupts the debugger's command, and not the session
    terminal.expect_exact("(Pdb)")
    terminal.sendline("continue")
    assert wait_for_exit_status(terminal) == 1
    assert "fail: AssertionError: drew" in terminal.before and "the other test" not in terminal.before
    assert len(list((project.path / "results").glob("2*"))) == 1


def test_debug_needs_no_stored_run_and_accepts_only_one_test(project):
    project.write_file(
        "test_a.py", "import unittest\nclass T(unittest.TestCase):\n  test_1 = test_2 = lambda self: None"
    )
    assert project.run_command("debug", "test_a.py::T::test_1", "--devices=cpu").status == 0
    ambiguous_run = project.run_command("debug", "test_a.py", "--devices=cpu")
    assert ambiguous_run.status == 2 and "2 tests" in ambiguous_run.err
    project.write_file("test_broken.py", "import sys\nprint('load' + 'ing')\nraise ImportError('no kernel')")
    load_failure_run = project.run_command("debug", "test_broken.py", "--devices=cpu", stderr=subprocess.STDOUT)
    assert load_failure_run.status == 1 and "loading" in load_failure_run.out and "only loaded" in load_failure_run.out


def test_sigterm_to_debug_leaves_no_process(project):
    project.write_file("list.txt", 'a $ setsid sleep 100 & touch "$TEST_TMPDIR/x" started; sleep 100')
    session = project.start_command("debug", "a", "--list=list.txt", "--devices=cpu")
    wait_until((project.path / "started").exists)
    session.send_signal(signal.SIGTERM)
    assert project.wait_for_command(session).status == 128 + signal.SIGTERM and not project.find_processes()


@pytest.mark.skipif(not shutil.which("gdb"), reason="needs gdb")
def test_gdb_catches_the_crash_on_every_run_command(project):
    project.write_file(
        "test_a.py", "import ctypes, unittest\nclass T(unittest.TestCase):\n  test = lambda _: ctypes.string_at(0)"
    )
    finished = project.run_command(
        "debug", "test_a.py", "--devices=cpu", "--with", "gdb -nx -batch -ex run -ex run --args"
    )
    assert finished.status == 1 and finished.out.count("received signal SIGSEGV") == 2


def test_partial_name_does_not_start_a_hazard(project):
    project.run_list("fine $ true\n##reset_gpu $ touch ran", "--devices=cpu")
    assert project.run_command("debug", "reset").status == 2 and not (project.path / "ran").exists()
    assert project.run_command("debug", "reset_gpu").status == 0 and (project.path / "ran").exists()
