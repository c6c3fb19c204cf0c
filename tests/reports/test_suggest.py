import json
import random
import re
import shutil
import subprocess
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from stored_runs import parse_result, run_command

from faultcage.adapters.interface import DiscoveredTest, Discovery, RunContext
from faultcage.lists.parser import parse_list
from faultcage.model.entries import EntryState
from faultcage.model.records import AttemptFinished, AttemptStarted, Session
from faultcage.model.settings import RunSettings
from faultcage.plan.planner import Planner
from faultcage.plan.preparation import prepare_run
from faultcage.results.journal import Journal, read_run
from faultcage.results.rows import build_rows
from faultcage.results.store import create_run_directory, mark_latest
from faultcage.triage.list_edits import FAULT_NOTE_PREFIX, ListText

LIBRARY_TESTS = ["add", "cat", "min"]
FILE_TESTS = ["T::one", "T::two[a b\n#]"]


class FakeAdapter:
    """Discovery with nothing to load: every library and every file has the same few tests."""

    def discover_tests(self, entries, scope, executor):
        return Discovery([list(self._iterate_tests(entry)) for entry in entries], "th")

    def _iterate_tests(self, entry):
        if entry.kind == "shell":
            yield DiscoveredTest(entry.target, entry.command, entry.target, 1)
        elif entry.kind == "torch7":
            names = LIBRARY_TESTS
            if entry.target:
                names = [entry.target]
            for name in names:
                yield DiscoveredTest(
                    name, name, (entry.options.lib, name), int(bool(entry.target)), is_missing=name not in LIBRARY_TESTS
                )
        else:
            path = entry.target.replace("*", "f")
            names = [path]
            if "::" not in path:
                names = [f"{path}::{test}" for test in FILE_TESTS]
            for name in names:
                yield DiscoveredTest(name, name, name, int("::" in path))


class FakeProject:
    def __init__(self, path):
        self.list = path / "list.txt"

    def record_run(self, outcomes=None, backend="cuda", **settings):
        """Plan the list, and record `outcomes`, in which a missing test passes. Return the known faults' names."""
        setup = prepare_run(RunSettings("list.txt", devices="0", backend=backend, th="embedded", **settings))
        planner: Planner = setup.planner
        plan = planner.build_plan(
            RunContext(setup.header.settings, Path.cwd(), backend),
            dict.fromkeys(("torch7", "python", "shell"), FakeAdapter()),
            None,
        )
        run_directory = create_run_directory(Path("results"))
        with closing(Journal.create(run_directory, setup.header)) as journal:
            journal.write_records(Session(0, "box", "", backend))
            journal.write_records(plan)
            for test in (test for test in plan.tests if not test.preset_result):
                journal.write_records(AttemptStarted(test.index, test.index, 0, "box", "0", "process", ""))
                journal.write_records(
                    AttemptFinished(test.index, 0, parse_result((outcomes or {}).get(test.name, "pass")))
                )
        mark_latest(run_directory)
        return [test.name for test in plan.tests if test.state is not EntryState.ACTIVE]

    def read_list_text(self):
        return re.sub(r", \d{4}-\d\d-\d\d", "", self.list.read_bytes().decode())


@pytest.fixture
def fake_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return FakeProject(tmp_path)


FAULT_NOTE = f"{FAULT_NOTE_PREFIX}crash on cuda"
TWO_TEST_COMMAND = "th -lcutorch -e \"cutorch.test({'add','cat'})\""
EDITS = [
    ("add\ncat\n", "cat", f"add\n{FAULT_NOTE}\n#cat\n"),
    ("\ufeffcat\r\nadd", "cat", f"\ufeff{FAULT_NOTE}\r\n#cat\r\nadd"),
    ("add\r\n\t[timeout=5] cat  # slow ", "cat", f"add\r\n\t{FAULT_NOTE}\r\n\t#[timeout=5] cat  # slow "),
    ("cat\nadd\ncat  # again\n", "cat", f"{FAULT_NOTE}\n#cat\nadd\n#cat  # again\n"),
    ("job $ ./job # kept\n", "job", f"{FAULT_NOTE}\n#job $ ./job # kept\n"),
    ("set -e\nset -u\njob $ ./job\n", "job", f"set -e\nset -u\n{FAULT_NOTE}\n#job $ ./job\n"),
    (f"{TWO_TEST_COMMAND}\r\n", "cat", f"{TWO_TEST_COMMAND}\r\n{FAULT_NOTE}\r\n#cat\r\n"),
    ("[timeout=9]\nf.py", "f.py::T::one", f"[timeout=9]\nf.py\n{FAULT_NOTE}\n#f.py::T::one"),
    ("*.py\n", f"f.py::{FILE_TESTS[1]}", f'*.py\n{FAULT_NOTE}\n#"f.py::T::two[a b\\n#]"\n'),
    ('th -lcunn -e "cunn.test()"\n', "min", f'th -lcunn -e "cunn.test()"\n{FAULT_NOTE}\n#[lib=cunn] min\n'),
    ("[backend=cuda] cat\n", "cat", f"[backend=cuda] cat\n{FAULT_NOTE}\n#cat\n"),
    ("cat\n[name=big seed=1] cat\n", "cat", f"cat\n{FAULT_NOTE}\n#[name=cat] cat\n[name=big seed=1] cat\n"),
    ("cat\n[name=big seed=1] cat\n", "big", f"cat\n{FAULT_NOTE}\n#[name=big seed=1] cat\n"),
    ("[name=v] f.py\n", "v/f.py::T::one", f"[name=v] f.py\n{FAULT_NOTE}\n#[name=v/f.py::T::one] f.py::T::one\n"),
]


@pytest.mark.parametrize(("before", "faulty", "after"), EDITS)
def test_fault_is_commented_out_and_restored_byte_for_byte(fake_project, before, faulty, after):
    fake_project.list.write_bytes(before.encode())
    fake_project.record_run({faulty: "crash"})
    assert run_command("suggest").out and fake_project.read_list_text() == before
    run_command("suggest", "--apply")
    assert fake_project.read_list_text() == after
    assert not run_command("suggest", "--apply").out
    assert fake_project.record_run(known_faults=True) == [faulty]
    run_command("suggest", "--apply")
    assert fake_project.read_list_text() == before


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("# FIXME page fault\n# cat # mine\n", "# FIXME page fault\ncat # mine\n"),
        ("[timeout=5] #cat\n", "[timeout=5] cat\n"),
        ("#[backend=cuda] cat\n", "cat\n"),
        ("#[backend=cuda timeout=5] cat\n", "[timeout=5] cat\n"),
        ("f.py\n#*::T::o*\n#f.py::*two*\n", "f.py\n"),
        (f"#{TWO_TEST_COMMAND}\n#f.py\n", f"{TWO_TEST_COMMAND}\nf.py\n"),
        ("f.py\n# page fault here\n#f.py::T::one\nadd\n", "f.py\n# page fault here\n\nadd\n"),
    ],
)
def test_the_users_own_known_faults_are_restored(fake_project, before, after):
    fake_project.list.write_text(before)
    fake_project.record_run(known_faults=True)
    run_command("suggest", "--apply")
    assert fake_project.read_list_text() == after and not fake_project.record_run()


@pytest.mark.parametrize(
    ("before", "failing", "after"),
    [
        ("[xfail] cat  # mine\n", "", "cat  # mine\n"),
        ("[xfail timeout=5] cat\n[seed=1 xfail=yes] add\n", "", "[timeout=5] cat\n[seed=1] add\n"),
        ("[xfail] job $ echo xfail done\n", "", "job $ echo xfail done\n"),
        ("[xfail]\ncat\nadd\n", "add", "[xfail]\n[xfail=no] cat\nadd\n"),
        ("[xfail] f.py\n", "", "f.py\n"),
        ("[xfail] f.py\n", f"f.py::{FILE_TESTS[1]}", "[xfail] f.py\n[xfail=no] f.py::T::one\n"),
        ("f.py\n[xfail] *::T::*\n[xfail] f.py::*one\n", "", "f.py\nf.py::*one\n"),
        ("f.py\n[xfail] *::T::*\n", f"f.py::{FILE_TESTS[1]}", "f.py\n[xfail=no] f.py::T::one\n[xfail] *::T::*\n"),
    ],
)
def test_a_fixed_xfail_loses_its_mark(fake_project, before, failing, after):
    fake_project.list.write_text(before)
    fake_project.record_run({failing: "fail"})
    run_command("suggest", "--apply")
    assert fake_project.read_list_text() == after
    fake_project.record_run({failing: "fail"})
    assert {row.outcome for row in build_rows(read_run(Path("results/latest")))} <= {"pass", "xfail"}


@pytest.mark.parametrize(
    ("text", "outcomes", "settings", "objection"),
    [
        ("cat\n", {"cat": "xpass"}, {}, "in its own source"),
        ("[xfail] f.py\n", {}, {"shard": (1, 2)}, "every test of the line"),
        (f"[xfail] {TWO_TEST_COMMAND}\n", {"add": "fail"}, {}, "by hand"),
        ("#cat\n", {"cat": "flaky"}, {}, "ended as flaky"),
        ("#cat\n", {"cat": "no_asserts"}, {}, "no edit"),
        ("add\n#cat\n", {}, {"known_faults": False}, "no edit"),
        ("##cat\n", {}, {"tests": ("cat",)}, "hazard"),
        (f"#{TWO_TEST_COMMAND}\n", {"add": "fail"}, {}, "add ended as fail"),
        (f"#{TWO_TEST_COMMAND}\n", {"add": "skip"}, {}, "add ended as skip"),
        (f"#{TWO_TEST_COMMAND}\n", {}, {"tests": ("cat",)}, "every test of the line"),
        ("f.py\n#*.py\n", {"f.py::T::one": "timeout"}, {}, "ended as timeout"),
        ("#f.py\n", {}, {"shard": (1, 2)}, "every test of the line"),
        ("#[backend=cuda,rocm] cat\n", {}, {}, "only on one backend"),
        ("#[backend=rocm] cat\n", {}, {}, "no edit"),
        (f"{FAULT_NOTE_PREFIX}crash on rocm, 2020-01-01\n#cat\n", {}, {}, "faulted on rocm"),
        ("a $ :\nb $ :\nc $ :\nd $ :\n", dict.fromkeys("abcd", "timeout"), {}, "machine may be at fault"),
        ("cat\nadd\n", {"cat": "fail", "add": "crash/no_device"}, {}, "no fault of the test"),
    ],
)
def test_insufficient_evidence_leaves_the_list_unchanged(fake_project, text, outcomes, settings, objection):
    fake_project.list.write_text(text)
    fake_project.record_run(outcomes, **{"known_faults": True} | settings)
    completed = run_command("suggest", "--apply")
    assert (completed.out, fake_project.list.read_text()) == ("", text) and objection in completed.err


def test_failures_in_other_runs_prevent_a_restore(fake_project):
    fake_project.list.write_text("#cat\n")
    fake_project.record_run(known_faults=True)
    passed = Path("results/latest").resolve()
    fake_project.record_run({"cat": "crash"}, known_faults=True)
    assert "failed in a later run" in run_command("suggest", passed).err
    for outcome in ("pass", "crash", "pass"):
        fake_project.record_run({"cat": outcome}, known_faults=True)
    assert "more than once" in run_command("suggest").err


@pytest.mark.parametrize(
    "current_text", ["#cat # still bad\nadd\n", "# still bad\n#cat\nadd\n", "[lib=cunn]\n#cat\n", "##cat\n"]
)
def test_changed_line_is_not_edited(fake_project, current_text):
    fake_project.list.write_text("#cat\nadd\n")
    fake_project.record_run(known_faults=True)
    fake_project.list.write_text(current_text)
    assert "has changed" in run_command("suggest", "--apply").err and fake_project.read_list_text() == current_text


def test_a_line_that_has_only_moved_is_edited_through_a_link(fake_project):
    fake_project.list.write_text("#cat\nadd\n")
    fake_project.record_run({"add": "crash/host_lost"}, known_faults=True)
    link_target = fake_project.list.rename("real.txt")
    link_target.write_text("min\nadd\n#cat\n")
    link_target.chmod(0o750)
    fake_project.list.symlink_to(link_target)
    run_command("suggest", "--apply")
    assert fake_project.read_list_text() == f"min\n{FAULT_NOTE_PREFIX}crash (host_lost) on cuda\n##add\ncat\n"
    assert fake_project.list.is_symlink() and link_target.stat().st_mode & 0o777 == 0o750


@pytest.mark.skipif(not shutil.which("patch"), reason="needs patch")
def test_patching_with_the_diff_gives_the_edited_text(tmp_path):
    generator = random.Random(7)
    for _ in range(60):
        lines = [generator.choice(["t{}", "t{}", "#t{}", f"{FAULT_NOTE}\n#t{{}}", ""]).format(n) for n in range(12)]
        text = generator.choice(["", "\ufeff"]) + "\n".join(lines) + generator.choice(["", "\n"])
        text = text.replace("\n", generator.choice(["\n", "\r\n"]))
        edits = ListText(text, "list", tmp_path)
        for entry in generator.sample(parse_list(text, "list", tmp_path), generator.choice([1, 2, 5])):
            if entry.state is not EntryState.ACTIVE:
                assert edits.restore_fault(entry.line_number, is_redundant=generator.random() < 0.5)
            elif generator.random() < 0.5:
                assert edits.comment_out(entry.line_number, EntryState.KNOWN_FAULT, "crash")
            else:
                assert edits.add_fault(entry.line_number, replace(entry, state=EntryState.KNOWN_FAULT), "crash")
        (tmp_path / "list").write_bytes(text.encode())
        patch = "".join(edits.format_diff("list")).encode()
        subprocess.run(["patch", "--binary", "-s", "-F0", "list"], input=patch, cwd=tmp_path, check=True)
        assert (tmp_path / "list").read_bytes().decode() == edits.format_edited_text()


def test_failure_group_is_marked_xfail_and_unmarked_once_fixed(project):
    project.write_file(
        "test_ops.py",
        """
        import os, unittest
        def kernel(name):
            if not os.path.exists("fixed"):
                raise NotImplementedError(f'"{name}" not implemented for BFloat16')
        class T(unittest.TestCase):
            def test_add(self): kernel("add_cuda")
            def test_mul(self): kernel("mul_cuda")
            def test_sub(self): kernel("sub_cuda")
            def test_wrong(self): self.fail("another cause")
        """,
    )
    text = "[env.HF_TOKEN=hf_0123456789abc]\ntest_ops.py::T::test_add\n[env.API_KEY=k3y-9876543210] test_ops.py\n"
    project.run_list(text, "--devices=cpu")
    largest = json.loads(project.run_command("triage", "--json").out)["groups"][0]
    assert project.run_command("suggest", "--xfail=g0").status == 2
    diff = project.run_command("suggest", "--xfail", largest["id"], "--apply").out
    assert f"+[xfail={largest['id']}] test_ops.py::T::test_add" in diff and "hf_0" not in diff and "k3y" not in diff
    assert f"[env.API_KEY=k3y-9876543210 xfail={largest['id']}] test_ops.py::T::test_mul" in project.read_lines(
        "list.txt"
    )
    completed = project.run_command("--list=list.txt", "--devices=cpu")
    assert list(completed.outcomes.values()) == ["xfail", "xfail", "xfail", "fail"]
    assert "fail: NotImplementedError" in completed.rows["test_ops.py::T::test_mul"]["reason"]
    project.write_file("fixed", "")
    project.run_command("--list=list.txt", "--devices=cpu")
    project.run_command("suggest", "--apply")
    assert (project.path / "list.txt").read_text() == text


def test_real_crash_is_commented_out_and_restored_once_fixed(project):
    text = "good $ true\nbad $ test -e fixed || kill -SEGV $$\n"
    project.run_list(text, "--devices", "cpu")
    assert "+#bad $" in project.run_command("suggest", "--apply").out
    assert "crash (host_crash) on cpu" in project.read_lines("list.txt")[1]
    project.write_file("fixed", "")
    project.run_command("--list", "list.txt", "--devices", "cpu", "--known-faults")
    assert project.run_command("suggest", "--apply").status == 0
    assert (project.path / "list.txt").read_text() == text


def record_history(fake_project, test_name, marks):
    """Record one run for each of `marks`, which gives the outcome of `test_name`."""
    outcomes_by_mark = {".": "pass", "F": "fail", "~": "flaky", "o": "flaky/order_dependent", "C": "crash"}
    for mark in marks:
        fake_project.record_run({test_name: outcomes_by_mark[mark]})


@pytest.mark.parametrize(
    ("original", "test_name", "quarantined"),
    [
        ("add\ncat\n", "cat", "add\n# Seen to be flaky: failed in 2 of 5 runs on cuda\n[quarantine] cat\n"),
        (
            "f.py\n",
            "f.py::T::one",
            "f.py\n# Listed again as flaky: failed in 2 of 5 runs on cuda\n[quarantine] f.py::T::one\n",
        ),
    ],
)
def test_flaky_test_is_quarantined_until_it_has_passed_20_runs(fake_project, original, test_name, quarantined):
    fake_project.list.write_text(original)
    record_history(fake_project, test_name, ".F.~.")
    assert f"To quarantine (1): {test_name}" in run_command("suggest", "--apply").err
    assert fake_project.read_list_text() == quarantined
    assert not run_command("suggest").out

    record_history(fake_project, test_name, "." * 18)
    assert not run_command("suggest").out
    record_history(fake_project, test_name, ".")
    assert f"No longer in quarantine (1): {test_name}" in run_command("suggest", "--apply").err
    assert fake_project.read_list_text() == original
    record_history(fake_project, test_name, ".")
    assert not run_command("suggest").out


@pytest.mark.parametrize(
    ("marks", "objection"),
    [("F.", "no edit"), (".FF.", "no edit"), ("o.o.", "no edit"), (".F.C.", "never covers"), (".F.FFF", "last 3 runs")],
)
def test_fixed_broken_crashing_or_order_dependent_test_is_not_quarantined(fake_project, marks, objection):
    fake_project.list.write_text("cat\n")
    record_history(fake_project, "cat", marks)
    completed = run_command("suggest")
    assert completed.out == "" and objection in completed.err


def test_quarantine_stays_for_another_backend_and_for_a_flaky_test_of_the_same_pattern(fake_project):
    other_backend = "# Seen to be flaky: failed in 2 of 5 runs on rocm, 2020-01-01\n[quarantine] cat\n"
    fake_project.list.write_text(f"{other_backend}f.py\n[quarantine] *::T::*\n")
    record_history(fake_project, f"f.py::{FILE_TESTS[1]}", "." * 19 + "F")
    run_command("suggest", "--apply")
    expected = f"{other_backend}f.py\n[quarantine=no] f.py::T::one\n[quarantine] *::T::*\n"
    assert fake_project.list.read_text() == expected
