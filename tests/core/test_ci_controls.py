"""`-- ARGS`, `-x`, `--maxfail`, `--max-time` and SIGTERM, through the command, the project file and the Python API."""

import signal
import subprocess
import sys

import pytest
from project import wait_until

import faultcage

BLOCKING_LIST = "first $ true\nblocks $ touch started; test -e go || sleep 600\nlast $ true"
BLOCKED_OUTCOMES = {"first": "pass", "blocks": "not_run", "last": "not_run"}
SIZE_OPTION = """
    def pytest_addoption(parser):
        parser.addoption("--size", action="append", default=[])
"""
SIZE_TESTS = """
    def test_size(request):
        assert request.config.getoption("--size") == ["1", "two words"]

    def test_other():
        pass
"""


def test_maxfail_counts_final_failures_and_each_resume_advances(project):
    list_text = """
        flaky $ test -e tried || { touch tried; false; }
        [xfail] expected $ false
        a $ false
        b $ kill -SEGV $$
        c $ false
        d $ true
    """
    project.write_file("faultcage.toml", "maxfail = 2\nretries = 1\njobs = 1")
    finished = project.run_list(list_text)
    assert (finished.status, " ".join(finished.outcomes.values())) == (1, "flaky xfail fail crash not_run not_run")
    assert "stopped early by --maxfail 2" in finished.out and "--resume" in finished.out
    assert list(project.run_command("--resume", "-x").outcomes.values())[-2:] == ["fail", "not_run"]
    assert project.run_command("--resume", "--maxfail=0").outcomes["d"] == "pass"


def test_exit_first_stops_a_worker_at_a_confirmed_failure_and_not_at_an_order_dependent_one(project):
    source = """
        import unittest
        leaked = []
        class T(unittest.TestCase):
            def test_a(self): leaked.append(1)
            def test_b(self): self.assertFalse(leaked)
            def test_c(self): pass
            def test_d(self): self.assertEqual(1, 2)
            def test_e(self): open("ran", "w").close()
    """
    project.write_file("test_ops.py", source)
    finished = project.run_command("test_ops.py", "-x", "-j1", "--devices=cpu")
    assert (finished.status, " ".join(finished.outcomes.values())) == (1, "pass flaky pass fail not_run")
    assert not (project.path / "ran").exists()


def test_max_time_kills_running_tests_writes_reports_and_leaves_the_run_resumable(project):
    project.write_file("faultcage.toml", 'max-time = "6s"')
    finished = project.run_list(BLOCKING_LIST, "-j1", env={"XML_OUTPUT_FILE": "bazel.xml"})
    assert (finished.status, finished.outcomes) == (1, BLOCKED_OUTCOMES)
    assert "stopped early by --max-time 6" in finished.out and not project.find_processes()
    assert 'name="blocks"' in (project.path / "bazel.xml").read_text()
    project.write_file("go", "")
    assert project.run_command("--resume", "--max-time=").status == 0


def test_max_time_during_the_closing_probe_fails_a_run_whose_tests_passed(project):
    finished = project.run_list("a $ touch ran", "--devices=0", "--health=test ! -e ran || sleep 600", "--max-time=6")
    assert (finished.status, finished.outcomes) == (1, {"a": "pass"})
    assert faultcage.load(project.latest).attrs["status"] == 1


def test_max_time_ends_discovery_and_the_wait_for_a_device(project):
    project.write_file("test_hangs.py", "import time\ntime.sleep(600)\ndef test_a(): pass")
    project.write_file("list.txt", BLOCKING_LIST)
    lock_holder = project.start_command("--list=list.txt", "--devices=0", "--results=other")
    wait_until((project.path / "started").exists)
    for arguments in (["test_hangs.py", "--devices=cpu"], ["--list=list.txt", "--devices=0"]):
        finished = project.run_command(*arguments, "--max-time=2")
        assert finished.status == 2 and "--max-time 2 before its tests were discovered" in finished.err
    lock_holder.terminate()
    project.wait_for_command(lock_holder)
    assert not project.find_processes()


def test_sigterm_to_a_program_that_uses_the_api_writes_the_table_before_it_ends(project):
    project.write_file("list.txt", BLOCKING_LIST)
    command = [sys.executable, "-c", "import faultcage; faultcage.run('list.txt', jobs=1)"]
    environment = project.env | {"PYTHONPATH": faultcage.__path__[0] + "/.."}
    with subprocess.Popen(command, cwd=project.path, env=environment) as program:
        wait_until((project.path / "started").exists)
        program.terminate()
    assert program.returncode == -signal.SIGTERM
    assert {name: row["outcome"] for name, row in project.read_rows().items()} == BLOCKED_OUTCOMES


def test_api_takes_maxfail_and_max_time_and_validates_them(project, monkeypatch):
    monkeypatch.chdir(project.path)
    project.write_file("list.txt", "a $ false\nb $ sleep 600")
    for options in ({"maxfail": 1}, {"resume": True, "max_time": 1}):
        table = faultcage.run("list.txt", jobs=1, **options)
        assert (list(table.outcome), table.attrs["status"]) == (["fail", "not_run"], 1)
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    for name, value in (("maxfail", -1), ("max_time", 0), ("args", "'unclosed"), ("args", [1])):
        with pytest.raises(faultcage.SetupError, match=f"--{name.replace('_', '-')} "):
            faultcage.run("list.txt", **{name: value})


def test_arguments_follow_those_of_the_entry_and_are_repeated_by_the_rerun_command(project):
    project.write_file("conftest.py", SIZE_OPTION)
    project.write_file("test_size.py", SIZE_TESTS)
    list_text = "[args=--size=1] test_size.py\ncommand $ test $# = 0"
    assert project.run_list(list_text, "--devices=cpu", "--", "--size", "two words").status == 0

    filtered = project.run_list(list_text, "--devices=cpu", "--", "-k", "not other")
    assert filtered.outcomes == {"test_size.py::test_size": "fail", "command": "pass"}
    assert "partial run (-- -k 'not other')" in filtered.out
    assert "test_size.py::test_size -- -k 'not other'\n" in filtered.out
    project.write_file("baseline.csv", "test,outcome\ntest_size.py::test_size,fail\ntest_size.py::test_other,pass\n")
    comparison = project.run_command("compare", "baseline.csv", "latest")
    assert comparison.status == 1 and "is partial" in comparison.out


def test_project_arguments_that_filter_nothing_keep_the_run_complete_and_stay_out_of_list_edits(project):
    project.write_file("faultcage.toml", 'args = ["-v"]')
    project.write_file("test_a.py", "import os\ndef test_a(): pass\ndef test_b(): os.abort()")
    finished = project.run_list("test_a.py", "--devices=cpu")
    assert list(finished.outcomes.values()) == ["pass", "crash"] and "partial" not in finished.out
    assert "+#test_a.py::test_b" in project.run_command("suggest").out


def test_arguments_that_reach_no_entry_are_rejected(project):
    finished = project.run_list('"-odd" $ true', "--", "-odd")
    assert finished.status == 2 and "with --test" in finished.err
    assert project.run_command("--list=list.txt", "--test", "-odd").status == 0
