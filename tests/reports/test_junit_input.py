"""Other runners' JUnit XML as the input of `compare`, `triage`, `report` and `history`."""

import csv
import json
import os
import shutil
import subprocess
import sys

import pytest

from faultcage.adapters.shell_junit import read_junit_files
from faultcage.util.errors import SetupError

GOOGLETEST_XML = """<testsuites><testsuite name="Gemm" failures="1">
<testcase classname="Gemm" name="Half" status="run" result="completed" time="0.25">
<failure message="a.cc:3&#10;Expected equality of these values:&#10;  1&#10;  2">a.cc:3</failure></testcase>
<testcase classname="Gemm" name="DISABLED_Big" status="notrun" result="suppressed"/>
</testsuite></testsuites>"""


def format_bazel_xml(target, exit_code):
    error = ""
    if exit_code:
        error = f'<error message="exited with error code {exit_code}"></error>'
    return f"""<testsuites><testsuite name="{target}"><testcase name="{target}" status="run">{error}</testcase>
        <system-out>error: no kernel for bf16\n1 failed</system-out></testsuite></testsuites>"""


def format_suite_xml(timestamp, failure=""):
    return f'<testsuite timestamp="{timestamp}"><testcase name="a"/><testcase name="b">{failure}</testcase></testsuite>'


def read_rows(project, *names):
    lines = project.run_command("report", *names, "--csv=-").out.splitlines(keepends=True)
    return {row["test"]: row for row in csv.DictReader(lines)}


def read_outcomes(path):
    return {case.name: case.outcome for case in read_junit_files([path]).cases}


def test_pytest_report_gives_failure_groups_and_every_format(project):
    project.write_file(
        "test_a.py",
        """
        import pytest
        @pytest.fixture
        def broken():
            yield
            raise OSError("in the tear-down")
        def test_pass(): pass
        def test_twice(broken): assert False
        @pytest.mark.xfail
        def test_xfail(): assert False
        @pytest.mark.parametrize("size", [1, 2])
        def test_size(size): raise ValueError(f"cannot allocate a tensor of size {size}")
        """,
    )
    subprocess.run([sys.executable, "-m", "pytest", "--junitxml=a.xml"], cwd=project.path, capture_output=True)
    assert list(read_outcomes(project.path / "a.xml").values()) == ["pass", "error", "xfail", "fail", "fail"]
    groups = json.loads(project.run_command("triage", "a.xml", "--json").out)["groups"]
    assert groups[0]["tests"] == ["test_a.test_size[1]", "test_a.test_size[2]"]
    assert "Pass rate 20.0% (1 of 5): JUnit XML from a.xml" in project.run_command("report", "a.xml").out
    assert project.run_command("report", "a.xml", "--html=a.html", "--junit=b.xml", "--markdown=a.md").status == 0
    assert "def test_size(size)" in (project.path / "a.html").read_text()
    assert "must not replace" in project.run_command("report", "a.xml", "--junit=a.xml").err
    assert not (project.path / "results").exists()


@pytest.mark.skipif(not shutil.which("ctest"), reason="needs CTest")
def test_ctest_case_that_could_not_start_is_an_error(tmp_path):
    (tmp_path / "CTestTestfile.cmake").write_text(
        """
        add_test(good "true")
        add_test(bad "false")
        add_test(absent "./absent")
        add_test(skips "false")
        set_tests_properties(skips PROPERTIES SKIP_RETURN_CODE 1)
        """
    )
    subprocess.run(["ctest", "--output-junit", "a.xml"], cwd=tmp_path, capture_output=True)
    assert read_outcomes(tmp_path / "a.xml") == {"good": "pass", "bad": "fail", "absent": "error", "skips": "skip"}


def test_bazel_directory_names_cases_by_target(project):
    for target, exit_code in {"pkg/good": 0, "pkg/bad": 1, "pkg/segv": 139, "pkg/slow": 142}.items():
        project.write_file(f"logs/{target}/test.xml", format_bazel_xml(target, exit_code))
    project.write_file("logs/pkg/good/test_attempts/attempt_1.xml", format_bazel_xml("pkg/good", 1))
    project.write_file("logs/pkg/gemm/shard_1_of_2/test.xml", GOOGLETEST_XML)
    project.write_file("logs/coverage.xml", "<coverage/>")
    os.symlink("logs", project.path / "bazel-testlogs")
    rows = read_rows(project, "bazel-testlogs")
    assert {name: row["outcome"] for name, row in rows.items()} == {
        "pkg/good": "pass",
        "pkg/bad": "fail",
        "pkg/segv": "crash",
        "pkg/slow": "timeout",
        "pkg/gemm::Gemm.Half": "fail",
        "pkg/gemm::Gemm.DISABLED_Big": "skip",
    }
    assert rows["pkg/bad"]["reason"] == "exited with error code 1: error: no kernel for bf16"
    assert rows["pkg/gemm::Gemm.Half"]["reason"] == "a.cc:3: Expected equality of these values: 1; 2"
    assert rows["pkg/gemm::Gemm.Half"]["duration_s"] == "0.25"


def test_compare_and_history_take_one_run_for_each_argument(project):
    project.write_file("old/a.xml", format_suite_xml("2026-01-01T00:00:00"))
    project.write_file("new.xml", format_suite_xml("2026-01-02T00:00:00+01:00", "<failure/>"))
    assert project.run_command("compare", "old", "new.xml").status == 1
    assert project.run_command("compare", "new.xml", "old/*.xml").status == 0
    assert "  .F  b\n" in project.run_command("history", "new.xml", "old", "b").out
    assert list(read_rows(project, "old", "new.xml")) == ["a", "b", "a (2)", "b (2)"]


@pytest.mark.parametrize("suite_start", ['<testsuite name="S" errors="1">', '<testsuite name="S"><error/>'])
def test_failure_outside_the_cases_of_a_suite_is_a_case(tmp_path, suite_start):
    (tmp_path / "a.xml").write_text(f'{suite_start}<testcase name="a"/></testsuite>')
    assert read_outcomes(tmp_path / "a.xml") == {"a": "pass", "S.(suite)": "error"}


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        ("", "is truncated"),
        ('<testsuite><testcase name="a"/>', "is truncated"),
        ("<html/>", "its root is <html>"),
        ('<!DOCTYPE testsuite [<!ENTITY a "b">]><testsuite>&a;</testsuite>', "declares an XML entity"),
        ('<!DOCTYPE testsuite [<!ENTITY a SYSTEM "b.xml">]><testsuite>&a;</testsuite>', "declares an XML entity"),
        ("<testsuite>" * 101, "limited to 100 levels"),
    ],
    ids=["empty", "truncated", "other root", "entity", "external entity", "nesting"],
)
def test_invalid_report_is_refused(tmp_path, content, expected_error):
    (tmp_path / "a.xml").write_text(content)
    with pytest.raises(SetupError, match=expected_error):
        read_junit_files([tmp_path / "a.xml"])
