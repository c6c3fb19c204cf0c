"""pytest's plugins give the results of the whole run, although several processes run its tests."""

import json
import sys
from xml.etree import ElementTree

import pytest
from project import wait_until

from faultcage.adapters.attempts import build_test_step
from faultcage.adapters.interface import RunContext
from faultcage.adapters.registry import AdapterCache
from faultcage.model import records
from faultcage.model.settings import RunSettings

KERNELS = """
    def add(left, right):
        return left + right

    def multiply(left, right):
        return left * right

    def subtract(left, right):
        return left - right
"""
KERNEL_TESTS = """
    import os, signal, pytest, kernels

    def test_add(record_property, record_testsuite_property):
        record_property("max_error", 0.003)
        record_testsuite_property("board", "rev2")
        print("adding")
        assert kernels.add(1, 2) == 3

    def test_crash():
        os.kill(os.getpid(), signal.SIGSEGV)

    def test_multiply():
        assert kernels.multiply(1, 2) == 3

    @pytest.mark.skip(reason="no hardware")
    def test_skip():
        pass

    def test_subtract():
        assert kernels.subtract(1, 2) == -1
"""


def read_junit_cases(path):
    return list(ElementTree.parse(path).iter("testcase"))


def get_result_tags(cases):
    """Return the name of each of `cases`, with the tags of its results."""
    result_tags = ("failure", "error", "skipped")
    return [(case.get("name"), [child.tag for child in case if child.tag in result_tags]) for case in cases]


def get_properties(element):
    return {child.get("name"): child.get("value") for child in element.iterfind("properties/property")}


@pytest.mark.parametrize("isolation", ["auto", "process", "cold"])
def test_coverage_and_junit_xml_have_every_test_when_one_crashes(project, isolation):
    options = "-n2 --cov=kernels --cov-report=json --cov-fail-under=100 --junitxml=report.xml"
    project.write_file("pytest.ini", f"[pytest]\naddopts = {options}\njunit_logging = system-out\n")
    project.write_file("kernels.py", KERNELS)
    project.write_file("test_kernels.py", KERNEL_TESTS)
    project.write_file("test_broken.py", "import missing_module")

    run = project.run_list("test_*.py", "--devices", "cpu", "-j2", "--isolation", isolation)

    assert list(run.outcomes.values()) == ["error", "pass", "crash", "fail", "skip", "pass"]
    assert json.loads((project.path / "coverage.json").read_text())["totals"]["percent_covered"] == 100
    assert [path.name for path in project.path.glob(".coverage*")] == [".coverage"]
    assert "Total coverage is 100%" in run.out
    cases = read_junit_cases(project.path / "report.xml")
    assert get_result_tags(cases) == [
        ("test_broken", ["failure"]),
        ("test_add", []),
        ("test_crash", ["failure"]),
        ("test_multiply", ["failure"]),
        ("test_skip", ["skipped"]),
        ("test_subtract", []),
    ]
    assert {case.get("classname") for case in cases[1:]} == {"test_kernels"}
    assert get_properties(cases[1]) == {"max_error": "0.003"}
    assert "adding" in cases[1].findtext("system-out")
    assert "SIGSEGV" in cases[2].find("failure").text
    assert get_properties(ElementTree.parse(project.path / "report.xml").find("testsuite")) == {"board": "rev2"}


def test_coverage_minimum_applies_to_the_total_of_a_resumed_run(project):
    project.write_file("kernels.py", KERNELS)
    project.write_file(
        "test_kernels.py",
        """
        import kernels

        def test_add():
            assert kernels.add(1, 2) == 4

        def test_multiply():
            assert kernels.multiply(1, 2) == 2
        """,
    )
    options = ("--cov=kernels", "--cov-fail-under=90", "--junitxml=report.xml")
    stopped = project.run_list(
        "test_kernels.py", "--devices", "cpu", "-j1", "--isolation", "process", "-x", "--", *options
    )
    assert list(stopped.outcomes.values()) == ["fail", "not_run"]

    resumed = project.run_command("--resume")

    assert list(resumed.outcomes.values()) == ["fail", "pass", "fail"]
    assert resumed.rows["(pytest's reports)"]["reason"] == "the total coverage of 83% is less than --cov-fail-under=90"
    cases = read_junit_cases(project.path / "report.xml")
    assert get_result_tags(cases) == [("test_add", ["failure"]), ("test_multiply", [])]


def test_files_of_unknown_plugins_are_replayed_or_kept_for_each_process(project):
    project.write_file("pytest.ini", "[pytest]\nlog_file = suite.log\n")
    project.write_file(
        "conftest.py",
        """
        import json, os, pathlib

        outcomes = {}

        def pytest_runtest_logreport(report):
            if report.when == "call":
                outcomes[report.nodeid] = report.outcome

        def pytest_sessionfinish():
            pathlib.Path("outcomes.json").write_text(json.dumps(outcomes))

        pytest_plugins = ["timings"]
        """,
    )
    project.write_file(
        "timings.py",
        """
        import os, pathlib

        names = []

        def pytest_runtest_call(item):
            names.append(item.name)

        def pytest_unconfigure():
            pathlib.Path("timings.txt").write_text(" ".join([*names, os.environ["API_TOKEN"]]))
        """,
    )
    project.write_file(
        "test_a.py",
        """
        import logging

        def test_one():
            logging.error("first record")

        def test_two():
            logging.error("second record")
        """,
    )

    run = project.run_list(
        "test_a.py", "--devices", "cpu", "--isolation", "process", env={"API_TOKEN": "tok-93hd82hf7s"}
    )

    assert run.status == 0
    outcomes = json.loads((project.path / "outcomes.json").read_text())
    assert outcomes == {"test_a.py::test_one": "passed", "test_a.py::test_two": "passed"}
    copies = project.latest.glob("pytest/*/files/*-timings.txt/*.txt")
    assert sorted(path.read_text() for path in copies) == ["test_one ***", "test_two ***"]
    assert project.read_lines("timings.txt")[0].startswith("test_")
    assert "Several pytest processes wrote" in run.out
    assert sorted(line.split()[-2] for line in project.read_lines("suite.log")) == ["first", "second"]


def test_timeout_mark_sets_the_timeout_unless_the_entry_has_one(project):
    project.write_file("pytest.ini", "[pytest]\naddopts = -p no:timeout\nmarkers = timeout\n")
    project.write_file(
        "test_a.py",
        """
        import time, pytest

        pytestmark = pytest.mark.timeout(60)

        def test_slow():
            time.sleep(1)

        @pytest.mark.timeout(timeout=0.3)
        def test_hang():
            time.sleep(600)

        def test_entry():
            time.sleep(600)
        """,
    )

    run = project.run_list("test_a.py\n[timeout=0.4] test_a.py::test_entry", "--devices", "cpu", "--timeout", "0.5")

    assert run.outcomes["test_a.py::test_slow"] == "pass"
    assert "limit of 0.3 s" in run.rows["test_a.py::test_hang"]["reason"]
    assert "limit of 0.4 s" in run.rows["test_a.py::test_entry"]["reason"]


def test_short_timeout_mark_does_not_shorten_the_load_timeout(tmp_path):
    adapter = AdapterCache(RunContext(RunSettings(timeout=300, python=sys.executable), tmp_path, "cpu"))["python"]
    (tmp_path / "test_a.py").touch()
    test = records.Test("test_a.py::test_one", "python", "test_a.py::test_one", hints={"timeout": 1})

    step = build_test_step(adapter, [test], "test.log")

    assert (step.timeout_seconds, step.load_timeout_seconds) == (1, 300)


def test_junit_xml_is_written_when_the_only_file_fails_at_import(project):
    project.write_file("test_a.py", "import pytest, missing_module\ndef test_one():\n    pass")

    project.run_list("test_a.py", "--devices", "cpu", "--", "--junitxml=report.xml")

    assert get_result_tags(read_junit_cases(project.path / "report.xml")) == [("test_a", ["failure"])]


def test_junit_xml_has_every_test_after_sigterm(project):
    project.write_file(
        "test_a.py",
        """
        import pathlib, time

        def test_pass():
            pass

        def test_hang():
            pathlib.Path("started").touch()
            time.sleep(600)
        """,
    )
    process = project.start_command("test_a.py", "--devices", "cpu", "-j1", "--", "--junitxml=report.xml")
    wait_until((project.path / "started").exists)

    process.terminate()
    project.wait_for_command(process)

    cases = read_junit_cases(project.path / "report.xml")
    assert get_result_tags(cases) == [("test_pass", []), ("test_hang", ["failure"])]


def test_properties_reach_the_reports_as_masked_text(project):
    project.write_file(
        "test_a.py",
        """
        import os

        def test_values(record_property):
            record_property("max_error", 0.003)
            record_property("size", 1)
            record_property("size", 2)
            record_property("ratio", float("nan"))
            record_property("note", "</script><b>\\x00" + os.environ["API_TOKEN"])

        def test_none():
            pass
        """,
    )
    secret = "tok-93hd82hf7s"

    run = project.run_list("test_a.py", "--devices", "cpu", env={"API_TOKEN": secret})

    project.run_command("report", "--junit", "junit.xml", "--html", "page.html")

    expected = {"max_error": 0.003, "size": [1, 2], "ratio": "nan", "note": "</script><b>\0***"}
    assert json.loads(run.rows["test_a.py::test_values"]["properties"]) == expected
    assert run.rows["test_a.py::test_none"]["properties"] == ""
    assert get_properties(read_junit_cases(project.path / "junit.xml")[0])["max_error"] == "0.003"
    page = (project.path / "page.html").read_text()
    assert '["max_error","0.003"]' in page
    assert "</script><b>" not in page
    assert secret not in (project.latest / "journal.jsonl").read_text()


def test_hooks_and_autouse_fixtures_apply_inside_a_custom_suite(project):
    project.write_file(
        "conftest.py",
        """
        import pytest

        @pytest.fixture(autouse=True)
        def check_leaks(request):
            yield
            assert not getattr(request.instance, "has_leaked", False), "leaked"

        def pytest_runtest_setup(item):
            assert item.name != "test_rejected", "rejected"
        """,
    )
    project.write_file(
        "test_a.py",
        """
        import unittest

        events = []

        class DeviceSuite(unittest.TestSuite):
            def run(self, result, debug=False):
                events.append("suite")
                return super().run(result, debug)

        class Ops(unittest.TestCase):
            @classmethod
            def setUpClass(cls):
                events.append("class")

            def test_fail(self):
                self.assertEqual(1, 2)

            def test_leak(self):
                self.has_leaked = True

            def test_order(self):
                self.assertEqual(events[-2:], ["suite", "class"])
                self.assertEqual(events.count("suite"), events.count("class") + 1)  # The outer suite runs once.

            def test_rejected(self):
                pass

            def test_skip(self):
                self.skipTest("no hardware")

        if __name__ == "__main__":
            loader = unittest.TestLoader()
            loader.suiteClass = DeviceSuite
            unittest.main(testLoader=loader)
        """,
    )

    run = project.run_list("test_a.py", "--devices", "cpu", "-j1")

    assert list(run.outcomes.values()) == ["fail", "error", "pass", "error", "skip"]
    assert "leaked" in run.rows["test_a.py::Ops::test_leak"]["reason"]
