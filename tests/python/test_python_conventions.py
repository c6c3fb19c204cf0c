"""Suites that lean on pytest's settings, on their main block, or on the habits of a framework."""

import pytest

CASE = "import unittest\nclass T(unittest.TestCase):\n    def test(self): pass\n"
BOTH_RUNNERS = pytest.mark.parametrize("marker", ["unused.py", "conftest.py"])


def get_file_names(run):
    return {name.partition("::")[0] for name in run.rows}


def get_outcomes_by_test_name(run):
    return {name.partition("::")[2]: outcome for name, outcome in run.outcomes.items()}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pytest.ini", "\ufeff[pytest]\r\npython_files = test_*.py\r\n  check_*.py\r\nnorecursedirs = t/old\r\n"),
        ("setup.cfg", "[tool:pytest]\npython_files = test_*.py check_*.py\nnorecursedirs = old\n"),
        ("pyproject.toml", "[tool.pytest.ini_options]\npython_files = ['check_*', 'test_*']\nnorecursedirs = 'old'"),
    ],
)
def test_directory_search_follows_the_pytest_configuration(project, name, text):
    project.write_file(name, text)
    project.write_file("conftest.py", "collect_ignore_glob = ['*_py2.py']")
    project.write_file(
        "t/conftest.py", "collect_ignore = ['test_no.py', 'gone']\nif 0: collect_ignore.append('check_b.py')"
    )
    project.write_file("t/build/conftest.py", "collect_ignore = ['test_c.py']\nif 1: collect_ignore.clear()")
    kept = {"t/check_b.py", "t/build/test_c.py"}
    for file in (*kept, "t/a_test.py", "t/old/test_d.py", "t/test_no.py", "t/gone/test_e.py", "t/test_py2.py"):
        project.write_file(file, CASE)
    assert get_file_names(project.run_list("t")) == kept


def test_invalid_pytest_configuration_is_an_error_that_names_the_file(project):
    project.write_file("pytest.ini", "python_files = check_*.py")
    project.write_file("t/test_a.py", CASE)
    run = project.run_list("t")
    assert run.outcomes == {"t": "error"}
    assert "pytest.ini:1" in run.out


def test_unittest_file_pattern_applies_without_a_pytest_configuration(project):
    project.write_file("t/tests.py", CASE)
    project.write_file("t/testsuite.py", "def make_op(): pass")
    assert get_file_names(project.run_list("t/")) == {"t/tests.py"}


def test_paths_in_addopts_do_not_add_files(project):
    project.write_file("pytest.ini", "[pytest]\naddopts = t")
    project.write_file("t/test_a.py", "open('imported', 'w')\ndef test_wedge(): pass")
    project.write_file("t/test_b.py", CASE)
    assert project.run_list("t\n##t/test_a.py").outcomes == {
        "t/test_a.py": "known_fault",
        "t/test_b.py::T::test": "pass",
    }
    assert not (project.path / "imported").exists()


def test_hooks_cannot_hide_a_test_failure_and_their_own_failure_is_reported(project):
    project.write_file(
        "conftest.py",
        """
        import os, pytest
        def pytest_sessionfinish(session):
            if "LEAK" in os.environ: session.exitstatus = 1
        def pytest_runtest_protocol(item):
            if item.name == "test_rerun":
                item.ihook.pytest_runtest_logreport(
                    report=pytest.TestReport(item.nodeid, item.location, {}, "rerun", "first try", "call"))
            if item.name == "test_retry":
                pytest.importorskip("_pytest.runner").runtestprotocol(item, log=False)
        """,
    )
    project.write_file("test_a.py", "import os\ndef test_leak(): os.environ['LEAK'] = ''\ndef test_rerun(): pass")
    project.write_file("test_c.py", "tries = []\ndef test_retry():\n    tries.append(1)\n    assert tries[1:]")
    assert get_outcomes_by_test_name(project.run_list("test_a.py\ntest_c.py")) == {
        "test_leak": "crash",
        "test_rerun": "fail",
        "test_retry": "fail",
    }
    project.write_file(
        "test_b.py", "import os\ndef test_leak(): os.environ['LEAK'] = ''\ndef test_fails(): assert False"
    )
    bundled = project.run_list("test_b.py", "--isolation=bundle", "-j1")
    assert get_outcomes_by_test_name(bundled) == {"test_leak": "crash", "test_fails": "fail"}


@BOTH_RUNNERS
def test_known_fault_covers_its_tests_in_files_that_import_them(project, marker):
    project.write_file(marker, "")
    project.write_file("test_a.py", CASE + "    def test_wedge(self): pass")
    project.write_file("test_b.py", "from test_a import T as Base")
    run = project.run_list("test_b.py\n##test_a.py::T::test_wedge", "test_b.py")
    assert get_outcomes_by_test_name(run) == {"Base::test": "pass", "Base::test_wedge": "known_fault"}


@BOTH_RUNNERS
def test_main_function_may_configure_the_process_generate_tests_and_choose_a_loader(project, marker):
    project.write_file(marker, "")
    project.write_file(
        "test_a.py",
        """
        import unittest
        static = False
        class T(unittest.TestCase):
            def test_static(self): assert static
            def test_excluded(self): pass
        class Loader(unittest.TestLoader):
            def getTestCaseNames(self, owner):
                return [name for name in super().getTestCaseNames(owner) if "excluded" not in name]
        def main():
            global static
            static = True
            T.test_made = lambda self: self.fail()
            try: unittest.main(testLoader=Loader())
            except SystemExit: pass
        if __name__ == "__main__":
            main()
        """,
    )
    assert get_outcomes_by_test_name(project.run_list("test_a.py")) == {
        "T::test_static": "pass",
        "T::test_made": "fail",
    }


def test_second_collection_does_not_register_fixtures_twice(project):
    project.write_file("conftest.py", "import pytest\n@pytest.fixture\ndef n(): return 1")
    block = "if __name__ == '__main__':\n    T.test_made = T.test\n    unittest.main()"
    override = "import pytest\n@pytest.fixture\ndef n(n): return n + 1\ndef test_n(n): assert n == 2\n"
    project.write_file("test_a.py", override + CASE + block)
    assert get_outcomes_by_test_name(project.run_list("test_a.py", "test_a.py::test_n")) == {"test_n": "pass"}


def test_unittest_main_without_a_guard_starts_no_test(project):
    project.write_file("test_a.py", CASE + "    def test_wedge(self): open('wedged', 'w')\nunittest.main(__name__)")
    assert project.run_list("test_a.py\n##test_a.py::T::test_wedge").outcomes["test_a.py"] == "error"
    assert not (project.path / "wedged").exists()


def test_parametrized_instances_from_load_tests_are_run(project):
    project.write_file(
        "test_a.py",
        """
        import unittest
        class T(unittest.TestCase):
            def __init__(self, name, bits=32):
                super().__init__(name)
                self.bits, self.fresh = bits, object()
            def test(self): assert self.bits == 32
        def load_tests(loader, tests, pattern):
            return unittest.TestSuite([tests, T("test", 16)])
        """,
    )
    assert get_outcomes_by_test_name(project.run_list("test_a.py")) == {"T::test": "pass", "T::test[1]": "fail"}


@BOTH_RUNNERS
def test_paddle_class_audit_does_not_fail_a_single_test(project, marker):
    project.write_file(marker, "")
    project.write_file(
        "test_op.py",
        """
        import unittest
        class T(unittest.TestCase):
            @classmethod
            def tearDownClass(cls): raise AssertionError("This test of abs op needs check_grad.")
            def test_good(self): pass
            def test_bad(self): self.fail()
        """,
    )
    assert get_outcomes_by_test_name(project.run_list("test_op.py")) == {"T::test_good": "pass", "T::test_bad": "fail"}


def test_decorator_imported_by_a_script_is_not_collected(project):
    project.write_file(
        "pir.py", "def test_with_pir(function): return function\ndef test_shared(): assert False\nmain = int"
    )
    project.write_file("test_op.py", f"from pir import test_with_pir\n{CASE}if __name__ == '__main__': unittest.main()")
    project.write_file("test_more.py", "from pir import test_shared, main\nif __name__ == '__main__': main()")
    assert get_outcomes_by_test_name(project.run_list("test_*.py")) == {"T::test": "pass", "test_shared": "fail"}


def test_suggestions_are_limited_to_the_first_missing_tests(project):
    project.write_file("test_a.py", CASE)
    run = project.run_list("\n".join(f"test_a.py::T::test{number}" for number in range(30)))
    assert list(run.outcomes.values()) == ["error"] * 30
    assert sum("did you mean" in " ".join(row.values()) for row in run.rows.values()) == 10


@BOTH_RUNNERS
def test_entry_point_runs_its_setup_and_starts_no_other_test(project, marker):
    project.write_file(marker, "")
    project.write_file(
        "common.py",
        """
        import sys, unittest
        disabled = []
        def run_tests():
            disabled.extend(sys.argv[1:])
            unittest.main(argv=sys.argv[:1])
        def main(tests): [test() for test in tests]
        """,
    )
    tests = "def test_wedge(self): open('wedged', 'w')\nif __name__ == '__main__':"
    flag = "def test_flag(self): assert common.disabled == ['--off']"
    project.write_file("test_a.py", f"import common\n{CASE}    {flag}\n    {tests} common.run_tests()")
    project.write_file("test_b.py", f"import common\n{CASE}    {tests} common.main([T().test_wedge])")
    run = project.run_list("[args=--off] test_*.py\n##test_*.py::T::test_wedge")
    assert sorted(run.outcomes.values()) == ["known_fault"] * 2 + ["pass"] * 3
    assert not (project.path / "wedged").exists()
