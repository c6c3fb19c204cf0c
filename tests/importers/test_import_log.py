import json
import re

import pytest
from project import DATA

from faultcage.devices.signatures import Signatures
from faultcage.importers.script_log import import_log
from faultcage.importers.tester_output import parse_attempts
from faultcage.importers.tester_processes import normalize_log
from faultcage.results.rows import build_rows
from faultcage.util.errors import SetupError
from faultcage.util.text import strip_ansi_escapes

TRANSCRIPT_LINES = (DATA / "transcripts.jsonl").read_text().splitlines()
#: The recorded output of the real `th`, by test name.
TRANSCRIPTS = {transcript["test"]: transcript for transcript in map(json.loads, TRANSCRIPT_LINES)}
SINGLE_TEST_NAMES = [name for name, transcript in TRANSCRIPTS.items() if transcript["outcome"]]
SHELL_MESSAGES = {"SIGSEGV": "Segmentation fault      (core dumped)", "SIGABRT": "Aborted    ", "SIGKILL": "Killed    "}
#: How each way of saving a log changes its text.
TRANSFORMS = {
    "as printed": lambda text: text,
    "through a pipe": lambda text: text.replace("\r\n", "\n"),
    "without colours": strip_ansi_escapes,
    "without control characters": lambda text: re.sub("[\r\x1b]", "", text),
    "cat -v": lambda text: text.replace("\r", "^M").replace("\x1b", "^["),
    "copied from the screen": lambda text: re.sub(r"(?m)^.*\r", "", strip_ansi_escapes(text).replace("\r\n", "\n")),
    "on Windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "with times": lambda text: re.sub(r"(?m)^", "2017/01/02 03:04:05 ", text),
}


def join_transcripts(*test_names):
    """Concatenate the transcripts of `test_names`, with the line that bash prints when a signal ends a command."""
    text = ""
    for test_name in test_names:
        transcript = TRANSCRIPTS[test_name]
        text += transcript["output"]
        if transcript["signal"]:
            shell_message = SHELL_MESSAGES[transcript["signal"]]
            text += f'./run.sh: line 3:  4242 {shell_message} th -lfaulty -e "{transcript["args"][-1]}"\r\n'
    return text


def format_process(*verdicts, summary=None):
    """Return a process's output. `verdicts` are like `add:PASS`, and `summary` is (asserts, failures, errors)."""
    test_count = len(verdicts)
    text = f"Running {test_count} tests\n"
    for test_number, verdict in enumerate(verdicts, 1):
        name, status = verdict.split(":")
        label = f"{test_number}/{test_count} {name} ....... "
        text += f"{label}[WAIT]"
        if status != "WAIT":
            text += f"\r{label}[{status}]\n"
    if summary:
        asserts, failures, errors = summary
        text += f"Completed {asserts} asserts in {test_count} tests with {failures} failures and {errors} errors\n"
    return text


@pytest.fixture
def import_rows(tmp_path):
    """Return a function that imports a log, given as text or bytes, and returns its rows by test name."""

    def import_rows(content):
        if isinstance(content, str):
            content = content.encode()
        (tmp_path / "old.log").write_bytes(content)
        run = import_log(tmp_path / "old.log", tmp_path / "results", None, "", None)
        return {row.test: row for row in build_rows(run)}

    return import_rows


@pytest.mark.parametrize("transform_name", TRANSFORMS)
def test_real_output_gives_the_recorded_outcomes_however_it_was_saved(import_rows, transform_name):
    rows = import_rows(TRANSFORMS[transform_name](join_transcripts(*SINGLE_TEST_NAMES)))
    # A log does not distinguish a hang that was killed from any other crash.
    assert {name: row.outcome for name, row in rows.items()} == {
        name: TRANSCRIPTS[name]["outcome"].replace("timeout", "crash") for name in SINGLE_TEST_NAMES
    }
    assert (rows["vmFault"].cause, rows["segfault"].signal) == ("memory_fault", "SIGSEGV")
    assert (rows["add"].seed, rows["add"].asserts) == (7, 1)
    assert rows["wrongValue"].reason.startswith("kernel result differs; TensorEQ")


@pytest.mark.parametrize("test_name", ["wrongValue", "raises", "printsPass", "noAsserts", "vmFault"])
def test_truncated_log_never_gives_a_false_pass(test_name):
    text = TRANSCRIPTS[test_name]["output"][:500]
    for offset in range(0, len(text), 3):
        for fragment in (text[:offset], text[offset:], text[:offset] + TRANSCRIPTS["add"]["output"]):
            attempts = parse_attempts(normalize_log(fragment), Signatures())
            passed_names = [attempt.test_name for attempt in attempts if attempt.result.outcome == "pass"]
            assert passed_names in ([], ["add"]), fragment


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (join_transcripts("add, unanchored"), {"add": "pass", "addmm": "pass"}),
        (join_transcripts("add", "library missing"), {"add": "error"}),
        (join_transcripts("warns", "library missing"), {"warns": "pass", "add": "error"}),
        (
            format_process("a:PASS", "ab:WAIT") + format_process("c:PASS", summary=(1, 0, 0)),
            {"a": "not_run", "ab": "crash", "c": "pass"},
        ),
        (
            format_process("a:PASS", "ab:WAIT") + format_process("a:PASS", summary=(1, 0, 0)),
            {"a": "pass", "ab": "crash"},
        ),
        (format_process("a:PASS", summary=(1, 0, 0)) + format_process("a:FAIL", summary=(1, 1, 0)), {"a": "fail"}),
        (format_process("a:FAIL", summary=(1, 1, 0)) + format_process("a:PASS", summary=(1, 0, 0)), {"a": "fail"}),
        (
            format_process("a:PASS", "ra:PASS", summary=(9, 0, 0)) + format_process("ra:PASS", summary=(0, 0, 0)),
            {"a": "pass", "ra": "no_asserts"},
        ),
        (
            format_process("a:PASS", "ra:PASS", summary=(1, 0, 0)) + format_process("a:PASS", summary=(1, 0, 0)),
            {"a": "pass", "ra": "no_asserts"},
        ),
        (format_process("a:PASS", summary=(1, 1, 0)), {"a": "error"}),
        (format_process("a:PASS"), {"a": "crash"}),
        (
            format_process("a:PASS", "ab:PASS", summary=(2, 0, 0)) + "Aborted (core dumped)\n",
            {"a": "crash", "ab": "crash"},
        ),
        (
            format_process("a:PASS", summary=(1, 0, 0)) + "Memory access fault by GPU node-1 on address 0x1.\n",
            {"a": "gpu_fault"},
        ),
        (
            format_process("a:PASS", summary=(1, 0, 0)) + "s: line 2: 7 Aborted  th -lx -e \"x.test('b')\"\n",
            {"a": "pass", "b": "crash"},
        ),
    ],
)
def test_pass_counts_only_if_the_summary_confirms_it_and_no_crash_follows(import_rows, text, expected):
    assert {name: row.outcome for name, row in import_rows(text).items()} == expected


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("make: all result\n", "no results"),
        ("1/1 add ...... [PASS]\n1/1 neg ...... [PASS]\n", "not a filtered one"),
        (join_transcripts("add").encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_invalid_log_is_rejected_without_creating_a_run(import_rows, tmp_path, text, expected_error):
    with pytest.raises(SetupError, match=expected_error):
        import_rows(text)
    assert not (tmp_path / "results").exists()


def test_log_imported_with_a_list_joins_the_history_of_that_list(project):
    project.write_file("old.sh", "[lib=faulty]\n#segfault  # kills the card\nwrongValue\nadd\nwarns\n")
    (project.path / "old.log").write_bytes(join_transcripts("add", "wrongValue", "chatty").encode() + b"\xff\0")
    command = ("import", "log", "old.log", "--list", "old.sh", "--backend", "rocm", "--date")
    result = project.run_command(*command, "2017-06-01")
    assert result.status == 0
    assert list(result.outcomes.items()) == [
        ("segfault", "known_fault"),
        ("wrongValue", "fail"),
        ("add", "pass"),
        ("warns", "not_run"),
        ("chatty", "pass"),
    ]
    assert "kernel result differs" in project.read_log("wrongValue") and result.rows["add"]["backend"] == "rocm"
    latest_run_directory = project.latest.resolve()
    assert "imported already" in project.run_command(*command, "2017-06-01").err
    assert project.run_command(*command, "2017-03-01").status == 0
    assert project.latest.resolve() == latest_run_directory
    history = project.run_command("history").out
    assert history.count("40.0%") >= 2 and "list old.sh" in history
