import csv
import io
import json
import re
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from project import wait_until
from stored_runs import UNSAFE_NAMES, run_command, store_run

import faultcage
from faultcage.model.outcomes import FAILING_OUTCOMES, Outcome
from faultcage.model.records import DeviceEvent, Result
from faultcage.reports.analysis.matrices import build_matrices, find_other_backend_runs
from faultcage.reports.analysis.timeline import build_timeline
from faultcage.results.journal import read_run
from faultcage.results.rows import build_rows
from faultcage.util.errors import SetupError


def read_junit_suite(run_directory):
    return ElementTree.fromstring(run_command("report", run_directory, "--junit", "-").out)[0]


def test_junit_fails_exactly_the_outcomes_that_fail_a_run(tmp_path):
    suite = read_junit_suite(store_run(tmp_path, {outcome.value: outcome.value for outcome in Outcome}))
    tags_by_name = {case.get("name"): [child.tag for child in case] for case in suite.iter("testcase")}
    assert {name for name, tags in tags_by_name.items() if tags in (["failure"], ["error"])} == FAILING_OUTCOMES
    assert {name for name, tags in tags_by_name.items() if not tags} == {"pass", "flaky"}
    assert [suite.get(count) for count in ("tests", "failures", "errors", "skipped")] == ["13", "2", "5", "4"]
    assert [child.tag for child in suite] == ["properties", *["testcase"] * 13, "system-out", "system-err"]


def test_junit_has_an_error_if_nothing_passed(tmp_path):
    assert read_junit_suite(store_run(tmp_path, {"a": "skip"})).get("errors") == "1"
    assert read_junit_suite(store_run(tmp_path, {"a": "skip"}, partial="named tests")).get("errors") == "0"


def test_junit_class_names_split_at_their_last_dot_into_a_package_and_a_class(tmp_path):
    classes = {
        "tests/ops/test_add.py::TestAdd::test_x[a.b::c]": "tests.ops.test_add.TestAdd",
        "../v1.2/test_add.py::test_x": "v1_2.test_add",
        "build/gemm_test::Sizes/Gemm.Half/0": "build.gemm_test.Sizes/Gemm",
        "build/catch_test::adds 0.5 to it": "build.catch_test",
        "addmm": "port_v2",
    }
    suite = read_junit_suite(store_run(tmp_path, dict.fromkeys(classes, "pass"), name="port.v2"))
    assert {case.get("name"): case.get("classname") for case in suite.iter("testcase")} == classes


@pytest.fixture
def unsafe_run(tmp_path):
    outcomes = {name: Result(Outcome.FAIL, message=name, kernel_log_lines=name) for name in UNSAFE_NAMES}
    return store_run(tmp_path, outcomes, log=b"\x1b[1mbold\x1b[0m \x00\xff</failure>")


def test_junit_keeps_any_text_as_text(unsafe_run):
    cases = list(read_junit_suite(unsafe_run).iter("testcase"))
    assert [case.get("name") for case in cases][:6] == UNSAFE_NAMES[:6]
    assert cases[7].get("name").startswith(r"bell\x07 nul\x00")
    assert all("bold \\x00\ufffd</failure>" in case[0].text for case in cases)


def test_markdown_keeps_any_text_as_text(unsafe_run):
    text = run_command("report", unsafe_run, "--markdown", "-").out
    html = MarkdownIt().enable("table").render(text)
    assert not re.search(r"<(?!/|h[23]>|p>|strong|code|ul>|li>|t[a-z]+[ >])", html)
    assert html.count("<li>") == len(UNSAFE_NAMES)
    assert f"<code>{UNSAFE_NAMES[5]}</code>" in html
    assert "failed" in text.splitlines()[0] and "0.0% (0 of 10)" in text


def test_no_cell_is_a_formula_and_no_terminal_output_has_a_control_character(unsafe_run, tmp_path):
    cells = [
        cell for row in csv.reader(io.StringIO(run_command("report", unsafe_run, "--csv", "-").out)) for cell in row
    ]
    assert "'=SUM(1,2)" in cells and not any(cell.startswith(tuple("=+-@")) for cell in cells)
    passing = store_run(tmp_path, dict.fromkeys(UNSAFE_NAMES, "pass"))
    for arguments in (["report", unsafe_run], ["compare", passing, unsafe_run], ["history", "--results", tmp_path]):
        out = run_command(*arguments).out
        assert "bell" in out and out.replace("\n", "").isprintable()


def test_real_tests_keep_their_names_in_the_api_and_their_logs_in_the_run(project):
    names = [name.replace("\udcff", "").replace("\x00", "") for name in UNSAFE_NAMES]
    completed = project.run_list("".join(f"{json.dumps(name)} $ printf '\\033[2Jx'; exit 1\n" for name in names))
    assert completed.status == 1 and completed.out.replace("\n", "").isprintable()
    frame = faultcage.load(project.latest)
    assert list(frame.test) == names
    assert {(project.latest / log).resolve(strict=True).parent for log in frame.log} == {
        project.latest.resolve() / "logs"
    }


def test_report_reads_no_log_outside_the_run_directory(tmp_path):
    (tmp_path / "private").write_text("confidential")
    logs = ["../../private", str(tmp_path / "private"), "logs/link"]
    run_directory = store_run(tmp_path / "results", {log: Result(Outcome.FAIL, log_path=log) for log in logs})
    (run_directory / "logs/link").symlink_to(tmp_path / "private")
    for option in ("--junit", "--html"):
        assert "confidential" not in run_command("report", run_directory, option, "-").out


def test_excerpt_of_a_long_log_has_its_start_and_end(tmp_path):
    run_directory = store_run(tmp_path, {"a": "crash"}, log=b"FIRST" + b"x" * 10**6 + b"LAST")
    text = read_junit_suite(run_directory).find("testcase/error").text
    assert "FIRST" in text and text.endswith("LAST") and "left out" in text and len(text) < 40_000


def test_a_report_never_replaces_the_journal_or_another_report(tmp_path):
    run_directory = store_run(tmp_path, {"a": "pass"})
    with pytest.raises(SetupError, match="only record"):
        run_command("report", run_directory, "--html", tmp_path / "latest/journal.jsonl")
    with pytest.raises(SetupError, match="one file"):
        run_command("report", run_directory, "--html", tmp_path / "x", "--junit", tmp_path / "x")


def test_killed_run_is_reported_with_its_unreached_tests(project):
    project.write_file("list.txt", "a $ true\nb $ touch started; sleep 60\nc $ true\n")
    driver = project.start_command("--list", "list.txt", "-j", "1")
    wait_until((project.path / "started").exists)
    driver.kill()
    project.wait_for_command(driver)
    completed = project.run_command("report")
    assert (completed.status, completed.outcomes) == (0, {"a": "pass", "b": "not_run", "c": "not_run"})
    reported = project.run_command("report", "--junit", "out/j.xml", "--html", "out/r.html", "--csv", "out/r.csv")
    assert reported.status == 0
    assert ElementTree.parse(project.path / "out/j.xml").getroot()[0].get("errors") == "2"
    assert "its driver died" in (project.path / "out/r.html").read_text()
    assert (project.path / "out/r.csv").read_bytes() == (project.latest / "results.csv").read_bytes()


def test_dtype_matrix_groups_names_that_differ_in_a_dtype(tmp_path):
    names = ["f.py::T::add_float16[2]", "f.py::T::add_bfloat16[2]", "f.py::T::add_float32[2]", "f.py::TestMulFP16Op::t"]
    names += ["int8_test.py::T::point16", "indexAddHalf", "boolean_mask"]
    run = read_run(store_run(tmp_path, dict.fromkeys(names, "pass") | {names[0]: "fail"}))
    (matrix,) = build_matrices(run, build_rows(run), [])
    assert {name: {key: cell.outcome for key, cell in cells.items()} for name, cells in matrix.cells.items()} == {
        "f.py::T::add_*[2]": {"float16": "fail", "bfloat16": "pass", "float32": "pass"},
        "f.py::TestMul*Op::t": {"fp16": "pass"},
        "indexAdd*": {"Half": "pass"},
    }


def test_backend_matrix_has_the_newest_full_run_of_the_list_per_backend(tmp_path):
    store_run(tmp_path, {"a": "pass"}, backend="rocm")
    store_run(tmp_path, {"a": "crash"}, backend="rocm")
    store_run(tmp_path, {"a": "fail"}, backend="rocm", partial="named tests")
    store_run(tmp_path, {"a": "fail"}, backend="xpu", name="other")
    run = read_run(store_run(tmp_path, {"a": "pass"}))
    (matrix,) = build_matrices(run, build_rows(run), find_other_backend_runs(run))
    cells = {column.split()[0]: cell for column, cell in matrix.cells["a"].items()}
    assert cells == {"cuda": ("pass", 0), "rocm": ("crash", 0)}


def test_the_timeline_marks_quarantines_and_cuts_out_pauses(tmp_path):
    event_fields = [
        (1, "0", "sick"),
        (2, "0", "recovered"),
        (3, "1", "sick"),
        (4, "1", "retired"),
        (5000, "0", "fault"),
    ]
    events = [DeviceEvent(time, "box", device, event) for time, device, event in [*event_fields, (5001, "0", "fault")]]
    outcomes = {name: Result(Outcome.PASS, duration=1) for name in "abc"}
    seconds, cuts, (first, second) = build_timeline(read_run(store_run(tmp_path, outcomes, events=events)))
    assert (seconds, cuts) == (5, [4])
    assert (first.label, first.quarantines, second.quarantines) == ("cuda 0", [[1, 2]], [[3, 5]])
    assert [bar.track for bar in first.bars] == [0, 1]


def test_triage_exits_1_if_the_journal_is_damaged(tmp_path):
    run_directory = store_run(tmp_path, {"a": "fail"})
    assert run_command("triage", run_directory).status == 0
    with (run_directory / "journal.jsonl").open("a") as journal:
        journal.write("not a record\n")
    for options in ([], ["--json"]):
        completed = run_command("triage", run_directory, *options)
        assert completed.status == 1 and "journal is damaged" in completed.err
