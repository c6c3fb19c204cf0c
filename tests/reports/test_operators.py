"""`runtests operators`, and CPU fallbacks in workers, reports and comparisons."""

import json
import re
import shutil

import pytest

import faultcage

OPTIONS = ("--devices", "cpu", "-j1")
BACKEND = """
    import ctypes, os, sys, warnings

    WORDING = "The operator 'aten::{}' is not currently supported and will fall back to run on the CPU."
    warned_names = set()

    def record_pid():
        with open("pids", "a") as file:
            print(os.getpid(), file=file)

    def warn(name):
        warnings.warn(WORDING.format(name))

    def warn_from_c(name):
        category = ctypes.py_object(UserWarning)
        ctypes.pythonapi.PyErr_WarnEx(category, WORDING.format(name).encode(), ctypes.c_ssize_t(1))

    def print_once(name):
        if name not in warned_names:
            warned_names.add(name)
            print(WORDING.format(name), file=sys.stderr)

    def raise_missing(name):
        raise NotImplementedError(f"Could not run 'aten::{name}' with arguments from the 'NPU' backend")
"""
PORT_SUITE = """
    import os, backend, pytest

    @pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
    @pytest.mark.parametrize("op", ["add", "linalg_eig", "histc", "roll"])
    def test_op(op, dtype):
        if op == "linalg_eig":
            backend.warn(op)
        if op == "histc":
            backend.raise_missing(op)
        if op == "roll" and dtype == "bfloat16":
            raise RuntimeError("\\"roll_npu\\" not implemented for 'BFloat16'")

    @pytest.mark.xfail
    def test_marked():
        backend.raise_missing("histc")

    def test_listed():
        backend.raise_missing("histc")

    def test_handled():
        with pytest.raises(NotImplementedError) as caught:
            backend.raise_missing("sort")
        print(caught.value)
"""
PORT_OPERATORS = [
    ("histc", "missing", [], {"test_op[histc-float32]", "test_op[histc-bfloat16]", "test_marked", "test_listed"}),
    ("linalg_eig", "cpu_fallback", [], {"test_op[linalg_eig-float32]", "test_op[linalg_eig-bfloat16]"}),
    ("roll", "unsupported_dtype", ["bfloat16"], {"test_op[roll-bfloat16]"}),
]


@pytest.fixture
def project(project):
    project.write_file("backend.py", BACKEND)
    return project


def list_operators(project, *arguments):
    finished = project.run_command("operators", "--json", *arguments)
    assert finished.status == 0
    return [
        (entry["name"], entry["status"], entry["dtypes"], {test.split("::")[-1] for test in entry["tests"]})
        for entry in json.loads(finished.out)["operators"]
    ]


def get_fallback_tests(finished):
    return {name.split("::")[-1] for name, row in finished.rows.items() if row["cause"] == "cpu_fallback"}


def test_every_report_lists_the_operators_after_the_logs_are_deleted(project):
    project.write_file("test_ops.py", PORT_SUITE)
    finished = project.run_list("test_ops.py\n[xfail] test_ops.py::test_listed", *OPTIONS)
    row = finished.rows["test_ops.py::test_op[linalg_eig-float32]"]
    assert (row["outcome"], row["cause"], row["attempts"]) == ("pass", "cpu_fallback", "1")
    assert row["reason"] == "fell back to the CPU for linalg_eig"
    assert "2 of 6 passing tests fell back to the CPU." in finished.out
    counts = "3 operators: 1 missing, 1 with an unsupported dtype, 1 with a CPU fallback"
    assert counts in finished.out

    shutil.rmtree(project.latest / "logs")
    assert list_operators(project) == PORT_OPERATORS
    assert "1 test: roll, unsupported_dtype (bfloat16)" in project.run_command("operators").out
    frame = faultcage.load_operators(project.latest)
    assert list(zip(frame["name"], frame["test_count"], strict=True)) == [("histc", 4), ("linalg_eig", 2), ("roll", 1)]
    project.run_command("report", "--markdown", "report.md", "--html", "report.html")
    assert "- 4 tests: `histc`, `missing`" in project.read_lines("report.md")
    assert counts in (project.path / "report.html").read_text()


def test_merged_shards_list_the_operators_of_the_whole_run(project):
    project.write_file("test_ops.py", PORT_SUITE)
    for shard in ("1", "2"):
        list_text = "test_ops.py\n[xfail] test_ops.py::test_listed"
        project.run_list(list_text, *OPTIONS, "--seed", "1", "--shard", f"{shard}/2", "--results", shard)
        shutil.rmtree(project.path / shard / "latest" / "logs")
    project.run_command("merge", "1/latest", "2/latest")
    assert list_operators(project) == PORT_OPERATORS


def test_run_without_stored_findings_lists_what_its_reasons_and_logs_show(project):
    project.write_file(
        "test_ops.py",
        "import backend\ndef test_a(): backend.print_once('erf')\n" + "def test_b(): backend.raise_missing('histc')",
    )
    project.run_list("test_ops.py", *OPTIONS)
    journal = project.latest / "journal.jsonl"
    journal.write_text(re.sub(r',"operators":\[.*?\]', "", journal.read_text()))
    missing = ("histc", "missing", [], {"test_b"})
    assert list_operators(project) == [missing, ("erf", "cpu_fallback", [], {"test_a"})]
    shutil.rmtree(project.latest / "logs")
    assert list_operators(project) == [missing]


@pytest.mark.parametrize(("function", "expected_process_count"), [("warn", 1), ("warn_from_c", 1), ("print_once", 5)])
def test_worker_reports_each_fallback_and_is_replaced_only_if_it_warns_once(project, function, expected_process_count):
    project.write_file("pytest.ini", "[pytest]\nfilterwarnings = ignore")
    project.write_file(
        "test_ops.py",
        f"""
        import warnings, backend, pytest

        @pytest.mark.parametrize("index", range(9))
        def test_op(index):
            backend.record_pid()
            if index % 2:
                with warnings.catch_warnings(record=True):
                    warnings.simplefilter("ignore")
                    backend.{function}("erf")
        """,
    )
    finished = project.run_list("test_ops.py", *OPTIONS)
    assert set(finished.outcomes.values()) == {"pass"}
    assert get_fallback_tests(finished) == {f"test_op[{index}]" for index in (1, 3, 5, 7)}
    pids = project.read_lines("pids")
    assert (len(pids), len(set(pids))) == (10, expected_process_count)


@pytest.mark.parametrize("is_context_aware", ["0", "1"])
def test_unittest_fallbacks_are_observed_without_changing_the_filters(project, is_context_aware):
    project.write_file(
        "test_ops.py",
        """
        import pickle, sys, unittest, warnings, backend

        class Ops(unittest.TestCase):
            def test_a(self):
                backend.warn("erf")

            def test_b(self):
                with self.assertWarns(UserWarning):
                    backend.warn("erf")

            def test_filters(self):
                warnings.resetwarnings()
                warnings.simplefilter("error")
                if not getattr(sys.flags, "context_aware_warnings", False):
                    self.assertEqual(pickle.loads(pickle.dumps(warnings.filters)), [("error", None, Warning, None, 0)])
                self.assertRaises(UserWarning, warnings.warn, "unrelated")

        if __name__ == "__main__":
            unittest.main()
        """,
    )
    finished = project.run_list(f"[env.PYTHON_CONTEXT_AWARE_WARNINGS={is_context_aware}] test_ops.py", *OPTIONS)
    assert set(finished.outcomes.values()) == {"pass"}
    assert get_fallback_tests(finished) == {"test_a", "test_b"}


def test_repeating_a_test_to_check_its_fallback_changes_no_verdict(project):
    project.write_file(
        "test_ops.py",
        """
        import backend

        calls = []

        def test_passes_once():
            backend.warn("erf")
            calls.append(1)
            assert len(calls) == 1

        def test_fails():
            backend.warn("sin")
            assert False

        def test_after():
            pass
        """,
    )
    finished = project.run_list("test_ops.py", *OPTIONS)
    verdicts = [(row["outcome"], row["cause"]) for row in finished.rows.values()]
    assert verdicts == [("pass", "cpu_fallback"), ("fail", ""), ("pass", "")]
    assert not re.search(r"fail +test_ops.py::test_passes_once", finished.out + finished.err)
    assert [name for name, *_ in list_operators(project)] == ["erf", "sin"]


def test_missing_operators_need_no_confirming_rerun(project):
    project.write_file(
        "test_ops.py",
        """
        import backend, pytest

        @pytest.mark.parametrize("index", range(10))
        def test_op(index):
            backend.record_pid()
            if index % 2:
                backend.raise_missing(f"op{index}")
        """,
    )
    finished = project.run_list("test_ops.py", *OPTIONS)
    assert list(finished.outcomes.values()) == ["pass", "error"] * 5
    pids = project.read_lines("pids")
    assert (len(pids), len(set(pids))) == (10, 1)


def test_compare_counts_only_a_new_fallback_as_a_regression(project):
    def write_table(name, **rows):
        project.write_file(
            name, "test,outcome,cause,reason\n" + "\n".join(f"{test},{row}" for test, row in rows.items())
        )

    plain_pass = "pass,,"
    one_fallback = "pass,cpu_fallback,fell back to the CPU for erf"
    two_fallbacks = 'pass,cpu_fallback,"fell back to the CPU for erf, sin"'
    write_table("old.csv", lost=plain_pass, grew=one_fallback, same=one_fallback, ported=one_fallback, works="error,,")
    write_table(
        "new.csv", lost=one_fallback, grew=two_fallbacks, same=one_fallback, ported=plain_pass, works=one_fallback
    )
    finished = project.run_command("compare", "old.csv", "new.csv")
    assert finished.status == 1
    sections = {block.split("\n")[0]: re.findall(r"^  (\w+):", block, re.M) for block in finished.out.split("\n\n")}
    assert sections["New CPU fallbacks (2), a regression:"] == ["lost", "grew"]
    assert sections["Fixed (2):"] == ["ported", "works"]
