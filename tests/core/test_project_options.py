"""Runs with no list or with several, and the project's option file."""

import os
import shlex

import pytest

import faultcage
from faultcage.plan.project import build_run_settings, find_project, normalize_explicit_options
from faultcage.util.errors import SetupError

TEST_SOURCE = """
    import os, unittest

    class T(unittest.TestCase):
        def test_good(self):
            pass

        def test_bad(self):
            self.assertTrue(os.path.exists("fixed"))

        def test_wedge(self):
            open("wedged", "w").close()
"""


def get_rerun_arguments(finished):
    (line,) = (line for line in finished.out.splitlines() if "reproduce:" in line)
    return shlex.split(line.partition("runtests.py ")[2])


def test_paths_run_without_a_list(project):
    project.write_file("tests/test_a.py", TEST_SOURCE)
    first_run = project.run_command("./tests/")
    failing_name = "tests/test_a.py::T::test_bad"
    assert (first_run.status, len(first_run.rows), first_run.outcomes[failing_name]) == (
        1,
        3,
        "fail",
    ) and "partial" not in first_run.out
    assert project.run_list("other $ false").status == 1
    assert project.run_command(*get_rerun_arguments(first_run)).outcomes == {failing_name: "fail"}
    project.write_file("fixed", "")
    assert project.run_command("tests", "--failed").outcomes == {failing_name: "pass"}
    assert "66.6%" in project.run_command("history", "--list", "tests").out
    assert "did you mean tests/test_a.py" in project.run_command("tests/test_b.py").err
    assert "neither a Python file" in project.run_command(project.write_file("notes.md", "")).err
    assert "--list list.txt" in project.run_command("list.txt").err


def test_run_of_paths_can_be_resumed(project):
    project.write_file("test_a.py", TEST_SOURCE)
    project.write_file("marks.txt", "[xfail] *_bad")
    project.run_command("test_a.py", "--list=marks.txt", "-j1")
    journal = project.latest / "journal.jsonl"
    text = journal.read_text()
    journal.write_text(text[: text.rindex('{"record":"start"')])
    finished = project.run_command("test_a.py", "--resume")
    assert "Resuming" in finished.out and sorted(finished.outcomes.values()) == ["pass", "pass", "xfail"]


def test_joined_lists_keep_their_own_defaults_and_line_numbers(project):
    project.write_file("a.txt", "[env.X=1]\r\none $ test $X = 1\r\nthree $ touch ran")
    project.write_file("b.txt", 'two $ test -n "$X"\n#three\nfour $ kill -SEGV $$\n#gone\n')
    list_arguments = ["--list", "a.txt", "--list", "b.txt"]
    finished = project.run_command(*list_arguments)
    assert list(finished.outcomes.values()) == ["pass", "known_fault", "fail", "crash", "known_fault"]
    assert "b.txt:4: the known fault gone" in finished.out and "--list a.txt --list b.txt" in finished.out
    assert "Choose one with --list" in project.run_command("suggest").err
    assert "+#four $" in project.run_command("suggest", "--list", "b.txt").out
    assert list(project.run_command("--failed").rows) == ["two", "four"]


def test_secret_in_a_joined_list_is_redacted_and_restored_on_resume(project):
    project.write_file("a.txt", "one $ true")
    project.write_file("b.txt", "[env.MY_TOKEN=hunter2hunter2] two $ test ${#MY_TOKEN} = 14").chmod(0o600)
    project.run_command("--list", "a.txt", "--list", "b.txt", "-j1")
    journal = project.latest / "journal.jsonl"
    text = journal.read_text()
    assert "hunter2" not in text and not project.latest.stat().st_mode & 0o077
    journal.write_text(text[: text.rindex('{"record":"start"')])
    assert project.run_command("--resume").outcomes == {"one": "pass", "two": "pass"}


def test_project_options_apply_in_a_subdirectory(project):
    project.write_file("tests/test_a.py", TEST_SOURCE)
    project.write_file("tests/tests/test_a.py", "raise SystemExit('the wrong file')")
    project.write_file("ci/probe", "#!/bin/sh\ntouch probed")
    project.write_file("skips.txt", "##tests/test_a.py::T::test_wedge")
    project.write_file("faultcage.toml", 'list = "skips.txt"\ndevices = [0]\nhealth = "ci/probe"\ntimeout = "1m"')
    in_subdirectory = {"cwd": project.path / "tests"}
    finished = project.run_command("test_a.py", "--timeout=300", **in_subdirectory)
    assert sorted(finished.outcomes.values()) == ["fail", "known_fault", "pass"] and (project.path / "probed").exists()
    assert "faultcage.toml: --list skips.txt --devices 0 --health ci/probe\n" in finished.out + finished.err
    assert "--timeout" in get_rerun_arguments(finished)
    assert project.run_command(*get_rerun_arguments(finished), **in_subdirectory).outcomes == {
        "tests/test_a.py::T::test_bad": "fail"
    }

    project.write_file(
        "faultcage.toml", 'list = "skips.txt"\ndevices = [1]\nhealth = "A_PW=hunter2 true"\ntimeout = 60'
    )
    rerun = project.run_command("--failed", **in_subdirectory)
    (row,) = rerun.rows.values()
    assert "--health 'A_PW=*** true'" in rerun.err and "hunter2" not in rerun.out + rerun.err
    assert row["device"] == "1" and project.read_records("header")[0]["settings"]["timeout"] == 300
    doctor_output = project.run_command("doctor", "--devices=cpu", "--th=none", **in_subdirectory).out
    assert "--devices cpu  (from the command line, over" in doctor_output and "--timeout 60  (from /" in doctor_output
    assert not (project.path / "wedged").exists() and not (project.path / "tests/results").exists()


def test_command_without_arguments_and_api_run_the_configured_list(project, monkeypatch):
    assert "Usage:" in project.run_command().err
    project.write_file("pyproject.toml", '[tool.faultcage]\nlist = ["a.txt"]\nknown-faults = true\nresults = "out"')
    project.write_file("a.txt", "a $ true\n#b $ false")
    assert project.run_command().status == 1
    monkeypatch.chdir(project.path / "out")
    assert list(faultcage.run(known_faults=False).outcome) == ["pass", "known_fault"] == list(faultcage.load().outcome)


def test_explicit_options_override_the_project_and_paths_are_resolved(tmp_path, monkeypatch):
    (tmp_path / "faultcage.toml").write_bytes(
        b'\xef\xbb\xbfper-device = 4\r\nsanitize = true\r\nwrap = "tools/w -q"\r\nhealth = "x"\r\npython = "env/python"'
    )
    (tmp_path / "sub/repository/.git").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "sub")
    settings = build_run_settings(
        normalize_explicit_options({"per_device": "auto", "sanitize": False, "health": "", "kernel_log": "k"})
    )
    assert (settings.per_device, settings.sanitize, settings.health) == (None, False, None)
    assert (settings.wrap, settings.python) == (f"{tmp_path}/tools/w -q", f"{tmp_path}/env/python")
    assert settings.kernel_log == f"{tmp_path}/sub/k"
    assert build_run_settings({"project": False}).wrap is None
    monkeypatch.chdir("repository")
    assert find_project().file is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("per-devices = 2", "did you mean per-device"),
        ("j = 2", "did you mean jobs"),
        ("jobs = 0", "faultcage.toml: jobs must be"),
        ("jobs = true", "jobs must be"),
        ('sanitize = "no"', "true or false"),
        ("timeout = 10m", "line 1"),
        ('shard = "1/2"', "on the command line"),
        ("[options]\njobs = 2", "no table"),
        ("per_device = 1\nper-device = 2", "twice"),
    ],
)
def test_invalid_project_file_is_rejected(tmp_path, monkeypatch, text, message):
    (tmp_path / "faultcage.toml").write_text(text)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SetupError, match=message):
        find_project()


@pytest.mark.skipif(os.geteuid() != 0, reason="changing the owner of a file requires root")
def test_project_file_of_another_user_in_a_shared_directory_is_rejected(tmp_path, monkeypatch):
    (tmp_path / "faultcage.toml").write_text('health = "anything"')
    os.chown(tmp_path / "faultcage.toml", 12345, -1)
    monkeypatch.chdir(tmp_path)
    assert find_project().settings
    tmp_path.chmod(0o1777)
    with pytest.raises(SetupError, match="--no-project"):
        find_project()
