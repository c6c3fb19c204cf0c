import os
import random
import resource
import shutil
import signal
import socket
import time
from collections import Counter
from pathlib import Path

import pytest
from project import wait_until

import faultcage
from faultcage.results.journal import Journal, read_run
from faultcage.results.rows import build_rows
from faultcage.results.store import mark_latest
from faultcage.util.errors import SetupError

BOOT_ID = Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def build_blocking_entry(name):
    return f"{name} $ echo {name} >>ran; test -e go || sleep 100"


def interrupt_run(project, arguments, started_count, signal_number=signal.SIGKILL):
    driver = project.start_command(*arguments)
    wait_until(lambda: len(project.read_lines("ran")) >= started_count)
    driver.send_signal(signal_number)
    finished = project.wait_for_command(driver)
    wait_until(lambda: not project.find_processes())
    return finished


def change_boot_id(project):
    journal = project.latest / "journal.jsonl"
    journal.write_text(journal.read_text().replace(BOOT_ID, "an-earlier-boot"))


@pytest.mark.parametrize("seed", range(2))
def test_run_killed_at_random_points_resumes_without_repeating_finished_tests(project, seed):
    random_generator = random.Random(seed)
    commands_by_outcome = {"pass": "true", "fail": "false", "skip": "exit 77", "crash": "kill -SEGV $$"}
    expected = {f"t{key}": random_generator.choice(list(commands_by_outcome)) for key in range(60)}
    project.write_file(
        "list.txt",
        "\n".join(
            f"{key} $ echo {key} >>ran; sleep 0.02; {commands_by_outcome[outcome]}" for key, outcome in expected.items()
        ),
    )
    final_run_counts = {}
    for _ in range(8):
        driver, target_count = (
            project.start_command("--list", "list.txt", "-j3", "--resume"),
            len(project.read_lines("ran")) + 3,
        )
        if random_generator.random() < 0.7:
            wait_until(lambda: len(project.read_lines("ran")) >= target_count or driver.poll() is not None)  # noqa: B023
        time.sleep(random_generator.random() ** 2 * 0.15)
        driver.send_signal(random_generator.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM]))
        project.wait_for_command(driver)
        wait_until(lambda: not project.find_processes())
        if project.latest.exists():
            table, counts = faultcage.load(project.latest), Counter(project.read_lines("ran"))
            final_run_counts = {
                name: counts[name] for name in table["test"][table["outcome"] != "not_run"]
            } | final_run_counts
            if read_run(project.latest).is_finished:
                break  # Another --resume would start a new run.
    else:
        project.run_command("--list", "list.txt", "--resume")
    table = faultcage.load(project.latest)
    assert dict(zip(table["test"], table["outcome"], strict=True)) == expected
    counts = Counter(project.read_lines("ran"))
    assert {name: counts[name] for name in final_run_counts} == final_run_counts, "a finished test ran again"


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_run_writes_its_table_and_resumes_with_stored_settings(project, signal_number):
    project.write_file("list.txt", f"a $ echo a >>ran\n{build_blocking_entry('b')}\nc $ echo $FAULTCAGE_SEED >>ran")
    finished = interrupt_run(project, ["--list", "list.txt", "--seed=9"], 2, signal_number)
    assert (finished.status, finished.outcomes) == (128 + signal_number, {"a": "pass", "b": "not_run", "c": "not_run"})
    project.write_file("list.txt", "other $ false")
    project.write_file("go", "")
    change_boot_id(project)
    assert "cannot change" in project.run_command("--resume", "--seed=10").err
    assert "must not mix" in project.run_command("--resume", "--devices=cpu").err
    assert project.run_command("--resume").status == 0
    assert project.read_lines("ran") == ["a", "b", "b", "9"]


def test_finished_partial_run_does_not_hide_the_run_to_resume(project):
    project.write_file("list.txt", f"a $ true\n{build_blocking_entry('b')}")
    interrupt_run(project, ["--list", "list.txt"], 1)
    project.write_file("go", "")
    assert project.run_command("--list", "list.txt", "a").status == 0
    assert project.run_command("--resume").outcomes == {"a": "pass", "b": "pass"}
    finished = project.run_command("--resume")
    assert finished.status == 2 and "nothing to resume" in finished.err


def test_earlier_passing_run_is_not_reported_after_resume_or_refusal(project):
    assert project.run_list("a $ test ! -e broken").status == 0
    shutil.copy(project.latest / "results.csv", project.path / "baseline.csv")
    project.write_file("broken", "")
    assert project.run_command("--list=list.txt", "--resume").outcomes == {"a": "fail"}
    for text, option in [("a $ true\nnot a line", "-j1"), ("a $ true", "--timeout=soon"), ("a $ true", "--no-such")]:
        assert project.run_command("--failed").outcomes == {"a": "fail"}
        assert (project.run_list(text, option).status, project.read_rows()) == (2, {})
        for finished in (project.run_command("report"), project.run_command("compare", "baseline.csv", "latest")):
            assert finished.status == 2 and "was refused" in finished.err
        project.write_file("list.txt", "a $ false")


def test_refused_command_invalidates_latest_and_keeps_the_run_resumable(project):
    project.write_file("list.txt", f"a $ true\n{build_blocking_entry('b')}")
    project.write_file("baseline.csv", "test,outcome\na,pass\n")
    interrupt_run(project, ["--list", "list.txt"], 1)
    project.write_file("go", "")
    run_directory = project.latest.resolve()
    for command in (
        "--resume --timeuot 5",
        "--resume --timeout soon",
        "--resume --seed 3",
        "--resume --failed",
        "merge",
    ):
        mark_latest(run_directory)
        assert project.run_command(*command.split()).status == 2
        with pytest.raises(SetupError, match="was refused"):
            faultcage.load(project.latest)
    comparison = project.run_command("compare", "baseline.csv", "latest")
    assert comparison.status == 2 and "was refused" in comparison.err
    assert project.run_command("--resume").outcomes == {"a": "pass", "b": "pass"}

    for command in ("--resume", "--failed", "--dry-run --timeuot 5", "--resume=1 --results elsewhere"):
        assert project.run_command(*command.split()).status == 2
        assert project.latest.resolve() == run_directory
    with pytest.raises(SetupError, match="soon"):
        faultcage.run("list.txt", timeout="soon", results=project.path / "results")
    assert project.latest.resolve() != run_directory


def test_damaged_journal_line_fails_compare_reports_and_resume(project):
    project.write_file("list.txt", f"a $ true\n{build_blocking_entry('b')}")
    project.write_file("baseline.csv", "test,outcome\na,pass\n")
    interrupt_run(project, ["--list", "list.txt"], 1)
    project.write_file("go", "")
    journal = project.latest / "journal.jsonl"
    header, *records = journal.read_bytes().splitlines(keepends=True)
    for damaged_line in (b"\n", b"{}\n", b"\0\xff\n", b"[" * 100_000 + b"\n", b'{"record":"fault","id":xxxx}\n'):
        journal.write_bytes(b"".join([header, *records, damaged_line]))
        assert read_run(project.latest).damaged_line_numbers == [len(records) + 2]
    resumed = project.run_command("--resume")
    assert (resumed.status, resumed.outcomes) == (1, {"a": "pass", "b": "pass", "(damaged journal)": "error"})
    report = project.run_command("report", "--junit", "-")
    assert report.status == 1 and 'errors="1"' in report.out
    for sides in (("baseline.csv", "latest"), ("latest", "baseline.csv")):
        comparison = project.run_command("compare", *sides)
        assert comparison.status == 2 and f"line {len(records) + 2} of the journal is damaged" in comparison.err


def test_run_killed_before_its_plan_is_not_reported_and_hides_no_other_run(project):
    project.write_file("list.txt", f"a $ true\n{build_blocking_entry('b')}")
    interrupt_run(project, ["--list", "list.txt"], 1)
    interrupt_run(project, ["--list", "list.txt", "--health=echo probe >>ran; sleep 100"], 2)
    assert "knowing its tests" in project.run_command("report").err
    project.write_file("go", "")
    finished = project.run_command("--resume")
    assert finished.outcomes == {"a": "pass", "b": "pass"} and len(project.read_records("session")) == 2


def test_hazard_added_after_the_run_started_blocks_resume(project):
    project.write_file("list.txt", f"{build_blocking_entry('a')}\nb $ echo b >>ran")
    interrupt_run(project, ["--list", "list.txt"], 1)
    project.write_file("list.txt", "a $ true\n[alone] ##b $ echo b >>ran")
    assert "list.txt:2: this hazard is newer" in project.run_command("--resume").err
    assert project.run_command("--failed").outcomes == {"a": "pass", "b": "known_fault"}


def test_exit_status_0_after_sigterm_to_every_process_is_not_a_pass(project):
    project.write_file("list.txt", "a $ trap 'exit 0' TERM; echo $PPID $$ >>ran; sleep 100 & wait")
    driver = project.start_command("--list", "list.txt")
    wait_until(lambda: project.read_lines("ran"))
    for pid in [*project.read_lines("ran")[0].split(), driver.pid]:
        os.kill(int(pid), signal.SIGTERM)
        time.sleep(0.01)
    assert project.wait_for_command(driver).outcomes == {"a": "not_run"}


def test_only_running_test_at_a_reboot_is_a_crash_and_is_not_restarted(project):
    project.write_file("list.txt", f"{build_blocking_entry('a')}\nb $ true")
    interrupt_run(project, ["--list", "list.txt"], 1)
    change_boot_id(project)
    finished = project.run_command("--resume")
    assert finished.outcomes == {"a": "crash", "b": "pass"} and finished.rows["a"]["cause"] == "host_lost"
    assert project.read_lines("ran") == ["a"]


def test_only_running_test_is_rerun_when_resumed_on_another_host(project):
    project.write_file("list.txt", build_blocking_entry("a"))
    interrupt_run(project, ["--list", "list.txt"], 1)
    change_boot_id(project)
    journal = project.latest / "journal.jsonl"
    journal.write_text(journal.read_text().replace(f'"{socket.gethostname()}"', '"an-earlier-host"'))
    project.write_file("go", "")
    assert project.run_command("--resume").outcomes == {"a": "pass"}


def test_concurrent_tests_at_a_reboot_are_rerun_last_in_isolation_and_once(project):
    project.write_file("list.txt", f"{build_blocking_entry('a')}\n{build_blocking_entry('b')}\nc $ echo c >>ran")
    interrupt_run(project, ["--list", "list.txt", "-j2"], 2)
    change_boot_id(project)
    interrupt_run(project, ["--resume"], 4)
    change_boot_id(project)
    project.write_file("go", "")
    assert project.run_command("--resume").outcomes == {"a": "crash", "b": "pass", "c": "pass"}
    assert project.read_lines("ran")[2:] == ["c", "a", "b"]


def test_journal_truncated_at_any_offset_gains_no_pass(project, tmp_path_factory):
    expected_outcomes = project.run_list("a $ true\nb $ false\nc $ true\nd $ kill -9 $$").outcomes
    journal_bytes, run_directory = (project.latest / "journal.jsonl").read_bytes(), tmp_path_factory.mktemp("torn")
    for length in range(journal_bytes.index(b"\n") + 1, len(journal_bytes), 7):
        for padding in (b"", b"\0" * 64):
            (run_directory / "journal.jsonl").write_bytes(journal_bytes[:length] + padding)
            assert all(
                row.outcome in (expected_outcomes[row.test], "not_run") for row in build_rows(read_run(run_directory))
            )
            Journal.reopen(run_directory).close()
            assert (run_directory / "journal.jsonl").read_bytes() == journal_bytes[
                : journal_bytes.rindex(b"\n", 0, length) + 1
            ]
    (project.latest / "journal.jsonl").write_bytes(journal_bytes[: journal_bytes.rindex(b'"finish"')])
    assert project.run_command("--resume").outcomes == expected_outcomes
    (run_directory / "journal.jsonl").write_bytes(journal_bytes.replace(b'"format":3', b'"format":99'))
    with pytest.raises(SetupError, match="upgrade"):
        read_run(run_directory)


def test_journal_has_the_start_record_before_the_test_runs_and_no_environment(project):
    finished = project.run_list(
        """a $ tail -n 1 results/latest/journal.jsonl | grep '"start"'""", env={"TOKEN": "hunter2"}
    )
    assert finished.outcomes == {"a": "pass"}
    assert not any(b"hunter2" in path.read_bytes() for path in project.latest.rglob("*.*"))


@pytest.mark.parametrize("command", ["true", "head -c 100000 /dev/zero"])
def test_full_disk_stops_the_run_and_keeps_it_resumable(project, command):
    project.write_file("list.txt", "\n".join(f"t{key} $ {command}" for key in range(40)))
    set_file_size_limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, 12_000))  # noqa: E731
    finished = project.run_command(
        "--list", "list.txt", preexec_fn=set_file_size_limit, env={"PYTHONDONTWRITEBYTECODE": "1"}
    )
    assert finished.status == 2 and "File too large" in finished.err and "--resume" in finished.err
    assert set(finished.outcomes.values()) <= {"pass", "not_run"}
    assert Counter(project.run_command("--resume").outcomes.values()) == {"pass": 40}


def test_concurrent_runs_keep_separate_results(project):
    project.write_file("one.txt", "a $ echo a >>ran; until test -e go; do sleep 0.05; done")
    first_driver = project.start_command("--list", "one.txt")
    wait_until(lambda: project.read_lines("ran"))
    run_directory = project.latest.resolve()
    assert "still running" in project.run_command("--resume").err
    assert project.run_list("b $ touch go").outcomes == {"b": "pass"}
    assert project.wait_for_command(first_driver).status == 0
    assert faultcage.load(run_directory)["test"].tolist() == ["a"]
