"""Multi-process tests: each job's rendezvous port, the first rank's failure, and the stack of every rank."""

import pytest

#: As in PyTorch's launchers, the parent polls for its ranks' error status and relays the lowest rank's failure.
LAUNCHER = """
import ctypes, multiprocessing, os, pathlib, signal, subprocess, sys

ERROR_STATUS = 10

def wait_for_collective():
    signal.pause()

def run_body(rank, mode):
    if mode == "hang":
        wait_for_collective()
    if rank == 0 and mode in ("raise", "segfault"):
        raise RuntimeError("Connection closed by peer")
    if rank == 1 and mode == "raise":
        raise ValueError("the shard size does not divide this layout")
    if rank == 1 and mode.endswith("segfault"):
        ctypes.string_at(0)

def run_rank(rank, mode):
    try:
        run_body(rank, mode)
    except Exception:
        sys.exit(ERROR_STATUS)

def launch(mode, start_method="spawn"):
    context = multiprocessing.get_context(start_method)
    processes = [context.Process(target=run_rank, args=(rank, mode), name=f"p{rank}") for rank in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    for process in processes:
        if process.exitcode == ERROR_STATUS:
            raise RuntimeError(f"Process {process.name} exited with error code {ERROR_STATUS}")

def launch_programs(mode):
    command = [sys.executable, __file__, "run_program", mode]
    processes = [
        subprocess.Popen(command, env={**os.environ, "RANK": str(rank)}, stderr=subprocess.DEVNULL) for rank in range(2)
    ]
    if any([process.wait() for process in processes]):
        sys.exit("ChildFailedError")

def run_program(mode):
    run_body(int(os.environ["RANK"]), mode)

if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
"""
RANK_TESTS = """
import subprocess, sys, unittest
from launcher import launch

class T(unittest.TestCase):
    def test_crash_of_grandchild(self):
        subprocess.run([sys.executable, "launcher.py", "launch", "late_segfault", "fork"], check=True)

    def test_pass(self): launch("pass")
    def test_raise(self): launch("raise")
    def test_raise_in_fork(self): launch("raise", "fork")
    def test_segfault(self): launch("segfault")
    def test_late_segfault(self): launch("late_segfault")
    def test_direct(self): raise ValueError("the shard size does not divide this layout")

    def test_expected_failure_then_own_failure(self):
        with self.assertRaises(RuntimeError):
            launch("raise", "fork")
        self.assertEqual(1, 2)
"""
UNCHECKED_CRASH_SCRIPT = """
import multiprocessing, os, sys
if __name__ == "__main__":
    process = multiprocessing.get_context(sys.argv[1]).Process(target=os.abort)
    process.start()
    process.join()
    if "check" in sys.argv:
        assert process.exitcode == -6
    if "exit" in sys.argv:
        os._exit(0)
"""
PORT_TEST = """
import os, pathlib, socket, sys, time
own_name, other_name = sys.argv[1:]
assert os.environ["PET_MASTER_PORT"] == os.environ["MASTER_PORT"]
with socket.socket() as server:
    server.bind((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
    server.listen()
    pathlib.Path(own_name).write_text(os.environ["MASTER_ADDR"])
    while not os.path.exists(other_name):
        time.sleep(0.01)
"""


@pytest.fixture(autouse=True)
def remove_inherited_rendezvous(project):
    for name in ("MASTER_ADDR", "MASTER_PORT", "PET_MASTER_PORT", "RANK"):
        project.env.pop(name, None)


def test_concurrent_jobs_listen_on_different_loopback_ports(project):
    project.write_file("listen.py", PORT_TEST)
    list_text = """
        a $ python listen.py a b
        b $ python listen.py b a
        [env.MASTER_PORT=123] entry $ test $MASTER_PORT = 123
    """
    finished = project.run_list(list_text, "-j2", "--devices=cpu", "--timeout=30")
    assert finished.outcomes == {"a": "pass", "b": "pass", "entry": "pass"}
    assert project.read_lines("a") == ["127.0.0.1"]


def test_inherited_port_is_kept(project):
    finished = project.run_list('t $ test "$MASTER_PORT/$PET_MASTER_PORT" = 123/', env={"MASTER_PORT": "123"})
    assert finished.outcomes == {"t": "pass"}


def test_reason_and_group_come_from_the_first_rank_that_failed(project):
    project.write_file("launcher.py", LAUNCHER)
    project.write_file("test_ranks.py", RANK_TESTS)
    list_text = """
        test_ranks.py
        program_raise $ python launcher.py launch_programs raise
        program_segfault $ python launcher.py launch_programs segfault
    """
    finished = project.run_list(list_text, "--devices=cpu", "-j2")
    rows = {name.rpartition("::")[2]: row for name, row in finished.rows.items()}
    error = "ValueError: the shard size does not divide this layout"
    fatal_error = "Fatal Python error: Segmentation fault"
    unchecked = "a child process was killed by SIGSEGV, and the test did not check its exit status"
    assert {name: (row["outcome"], row["reason"]) for name, row in rows.items()} == {
        "test_pass": ("pass", ""),
        "test_direct": ("error", error),
        "test_raise": ("error", f"child process p1: {error}"),
        "test_raise_in_fork": ("error", f"child process p1: {error}"),
        "test_segfault": ("crash", f"{fatal_error} (child process p1 was killed by SIGSEGV)"),
        "test_crash_of_grandchild": ("crash", f"{fatal_error} ({unchecked})"),
        "test_late_segfault": ("crash", f"{fatal_error} ({unchecked})"),
        "test_expected_failure_then_own_failure": ("fail", "AssertionError: 1 != 2"),
        "program_raise": ("fail", f"rank 1: {error}"),
        "program_segfault": ("crash", "rank 1 was killed by SIGSEGV"),
    }
    assert len({row["group"] for row in rows.values() if error in row["reason"]}) == 1


def test_timeout_logs_the_stack_of_every_rank(project):
    project.write_file("launcher.py", LAUNCHER)
    project.write_file("test_hang.py", "from launcher import launch\ndef test_hang(): launch('hang')")
    list_text = "test_hang.py\nprograms $ python launcher.py launch_programs hang"
    finished = project.run_list(list_text, "--devices=cpu", "-j2", "--timeout=6", "--isolation=cold")
    expected_names = {
        "test_hang.py::test_hang": ("child process p0", "child process p1"),
        "programs": ("rank 0", "rank 1"),
    }
    assert finished.outcomes == dict.fromkeys(expected_names, "timeout")
    for test_name, rank_names in expected_names.items():
        stacks = project.read_log(test_name).split("\nStack of ")
        for rank_name in rank_names:
            assert any(stack.startswith(rank_name) and "in wait_for_collective" in stack for stack in stacks)


def test_python_command_crashes_unless_it_checks_its_crashed_child(project):
    project.write_file("x.py", UNCHECKED_CRASH_SCRIPT)
    project.write_file("site/sitecustomize.py", "import builtins; builtins.customized = True")
    list_text = """
        crash_fork $ python x.py fork
        crash_forkserver $ python x.py forkserver
        crash_before_exit $ python x.py spawn exit; true
        crash_own_path $ PYTHONPATH=site python x.py fork
        crash_env_path $ env PYTHONPATH=site python x.py fork
        crash_unset_path $ unset PYTHONPATH; python x.py fork; true
        pass_own_path $ A=1 PYTHONPATH=site B=2 python -c 'import os; assert customized and os.environ["B"] == "2"'
        pass_checked $ python x.py fork check
        [env.PYTHONPATH=site] pass_customized $ python -c 'import sys; assert customized and sys.path[1][-4:] == "site"'
    """
    finished = project.run_list(list_text, "--devices=cpu", "-j2")
    assert finished.outcomes == {name: name.partition("_")[0] for name in finished.rows}
    assert finished.rows["crash_fork"]["signal"] == "SIGABRT"
