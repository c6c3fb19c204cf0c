import shutil

import pytest

LIST_TEXT = """
    a $ echo a >>ran
    # it used to fault
    #fixed $ echo fixed >>ran
    #still $ echo still >>ran; false
    ##hazard $ echo hazard >>ran
    b $ echo b >>ran; test -e repaired
"""


def test_known_faults_run_last_and_hazards_only_by_name(project):
    finished = project.run_list(LIST_TEXT, "--known-faults")
    assert project.read_lines("ran") == ["a", "b", "fixed", "still"]
    assert finished.outcomes == {"a": "pass", "fixed": "pass", "still": "fail", "hazard": "known_fault", "b": "fail"}
    assert "Known faults that now pass: fixed (1 of 2 tried)" in finished.out
    assert project.run_list(LIST_TEXT, "hazard").outcomes == {"hazard": "pass"}


def test_failed_option_reruns_failures_with_their_seed(project):
    first_run = project.run_list(LIST_TEXT)
    project.write_file("repaired", "")
    finished = project.run_command("--failed")
    assert (finished.status, finished.outcomes) == (0, {"b": "pass"})
    assert finished.rows["b"]["seed"] == first_run.rows["b"]["seed"]
    assert project.run_command("--failed").status == 2


def test_failed_option_reports_an_error_for_a_test_removed_from_the_list(project):
    project.run_list("a $ true\nb $ false")
    finished = project.run_list("a $ true", "--failed")
    assert (finished.status, finished.outcomes) == (1, {"b": "error"})


def test_resume_starts_a_new_run_when_the_previous_one_finished(project):
    assert project.run_list("a $ true\nb $ false", "a").status == 0
    assert project.run_list("a $ true\nb $ false", "--resume").outcomes == {"a": "pass", "b": "fail"}
    assert project.run_list("a $ false", "--resume").outcomes == {"a": "fail"}


def test_run_succeeds_when_latest_is_a_directory_instead_of_a_link(project):
    project.run_list("a $ true")
    project.latest.unlink()
    shutil.copytree(next((project.path / "results").iterdir()), project.latest)
    assert project.run_list("a $ false").outcomes == {"a": "fail"}


def test_dry_run_starts_no_test_and_stores_nothing(project):
    finished = project.run_list(LIST_TEXT, "--dry-run")
    assert finished.status == 0 and "known_fault fixed  # it used to fault" in finished.out
    assert not project.read_lines("ran") and not (project.path / "results").exists()


def test_known_fault_overrides_an_active_entry(project):
    finished = project.run_list("ok $ true\na $ touch ran\n#a\n# Heading\nb $ touch ran\n##b $ touch ran\nok $ true")
    assert finished.outcomes == {"ok": "pass", "a": "known_fault", "b": "known_fault"}
    assert (
        "override these active lines: list.txt:2 (by list.txt:3), list.txt:5 (by list.txt:6)"
        in finished.out + finished.err
    )
    assert not (project.path / "ran").exists()


@pytest.mark.parametrize(
    ("text", "arguments", "status", "message"),
    [
        ("a $ true\n[timeout=5] a $ true", [], 2, "[name=...]"),
        ("a $ true\na $ false", [], 2, "also at list.txt:1"),
        ("a $ touch ran\n##a hangs the machine", [], 2, "ambiguous"),
        ("alpha $ true", ["alpah"], 2, "did you mean alpha"),
        ("# nothing at all", [], 2, "has no tests"),
        ("a $ touch ran\nwhat is this", [], 2, "list.txt:2:"),
        ("a $ true", ["-j0"], 2, "--jobs must be"),
        ("a $ true", ["--timeout=nan"], 2, "positive duration"),
        ("a $ true", ["--shard=0/2"], 2, "count from 1"),
        ("a $ true", ["--results=list.txt/x"], 2, "Choose another directory with --results"),
        ("a $ exit 77\n#b $ true", [], 1, "Nothing passed"),
        ("a $ exit 77\n[labels=slow] b $ true", ["-m", "not slow"], 1, "Nothing passed"),
        ("a $ exit 77\nb $ true", ["a"], 0, "partial run"),
    ],
)
def test_invalid_or_empty_selection_gives_its_exit_status_and_message(project, text, arguments, status, message):
    finished = project.run_list(text, *arguments)
    assert finished.status == status and message in finished.out + finished.err
    if status == 2:
        assert not list(project.path.glob("results/*")) and not (project.path / "ran").exists()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--devices=cpu"], "skip pass pass skip"),
        (["--devices=0"], "skip pass known_fault skip"),
        (["--devices=0,1", "--backend=rocm"], "pass known_fault known_fault pass"),
    ],
)
def test_backend_options_select_entries_and_known_faults(project, arguments, expected):
    text = "[backend=rocm] a $ true\n#[backend=rocm] b $ true\nc $ true\n#[backend=!cpu] c\n[gpus=2] d $ true"
    finished = project.run_list(text, *arguments)
    assert " ".join(finished.outcomes.values()) == expected


def test_bazel_shard_variables_select_tests_and_are_not_inherited(project):
    text = "\n".join(
        f't{test_index} $ test -z "$TEST_TOTAL_SHARDS$TEST_SHARD_INDEX$TEST_SHARD_STATUS_FILE"'
        for test_index in range(2)
    )
    names_by_shard = []
    for index in range(3):
        env = {"TEST_TOTAL_SHARDS": "3", "TEST_SHARD_INDEX": str(index), "TEST_SHARD_STATUS_FILE": f"status{index}"}
        project.latest = project.path / f"outputs{index}" / "results" / "latest"
        finished = project.run_list(
            text, env=env | {"TEST_UNDECLARED_OUTPUTS_DIR": str(project.path / f"outputs{index}")}
        )
        assert finished.status == 0 and (project.path / f"status{index}").exists()
        names_by_shard.append(list(finished.rows))
    assert names_by_shard == [["t0"], ["t1"], []]
