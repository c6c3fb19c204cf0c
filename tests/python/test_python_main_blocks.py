"""A file with a main block is executed as `python FILE ARGS` executes it."""

import textwrap

import pytest
from interpreters import prepare_environment, require_interpreter

DEFINITIONS = """
import os, sys, unittest
DEVICE, BUFFERS = "cpu", []
class Ops(unittest.TestCase):
    def __init__(self, name="runTest", dtype="float32"):
        super().__init__(name)
        self.dtype = dtype
    def test_add(self):
        BUFFERS.append(bytearray(4))
        self.assertEqual((DEVICE, self.dtype), ("cpu", "float32"))
def build_suite():
    return unittest.TestSuite(Ops("test_add", dtype) for dtype in ("float32", "float16"))
"""
#: For each file: its main block, and the expected outcome of `Ops::test_add` by the suffix of its id.
MAIN_BLOCKS = {
    "default_suite": ("unittest.main(defaultTest='build_suite')", {"": "pass", "[1]": "fail"}),
    "post_check": ("unittest.main(exit=False)\nassert not BUFFERS, 'buffers leaked'", {"": "fail"}),
    "exit_status": ("unittest.main(exit=False)\nsys.exit(3)", {"": "error"}),
    "loop": (
        "for DEVICE in ('cpu', 'npu', 'cpu'): assert unittest.main(exit=False).result.wasSuccessful()",
        {"": "pass", "[run2]": "fail", "[run3]": "pass"},
    ),
    "text_runner": (
        "DEVICE = 'npu'\nunittest.TextTestRunner().run(unittest.defaultTestLoader.loadTestsFromTestCase(Ops))",
        {"": "fail"},
    ),
    "case_run": ("Ops('test_add', 'float16').run()", {"": "fail"}),
    "direct_call": ("Ops('test_add', 'float16').test_add()", {"": "fail"}),
    "immediate_exit": ("os._exit(not unittest.main(exit=False).result.wasSuccessful())", {"": "pass"}),
    "unlisted_run": ("unittest.main(exit=False)\nif BUFFERS: unittest.main()", {"": "error"}),
    "warnings": (
        "import warnings\nOps.setUp = lambda _: warnings.warn('old', DeprecationWarning)\n"
        "unittest.main(warnings='error')",
        {"": "error"},
    ),
    "no_runner": ("print('usage')", {"": "pass"}),
}


def write_script(project, name, main_block, definitions=DEFINITIONS):
    guarded_block = f"\nif __name__ == '__main__':\n{textwrap.indent(main_block, '    ')}\n"
    project.write_file(name, textwrap.dedent(definitions) + guarded_block)


def get_reasons(run):
    return {name: row["reason"] for name, row in run.rows.items()}


@pytest.mark.parametrize("environment", ["unittest", "pytest", "3.8", "3.15"])
def test_rows_follow_what_the_main_block_does(project, environment):
    python = prepare_environment(project, environment)
    expected = {}
    for name, (main_block, outcomes) in MAIN_BLOCKS.items():
        write_script(project, f"test_{name}.py", main_block)
        expected |= {f"test_{name}.py::Ops::test_add{suffix}": outcome for suffix, outcome in outcomes.items()}
    run = project.run_list("test_*.py", "--devices=cpu", "--python", python)
    assert run.outcomes == expected
    assert "OK" not in project.read_log("test_text_runner.py::Ops::test_add")
    assert "buffers leaked" in get_reasons(run)["test_post_check.py::Ops::test_add"]


def test_worker_attributes_a_failing_post_check_to_the_test_that_causes_it(project):
    definitions = DEFINITIONS + "class Clean(unittest.TestCase):\n    def test(self): pass\nclass Zero(Clean): pass\n"
    write_script(project, "test_leak.py", MAIN_BLOCKS["post_check"][0], definitions)
    write_script(project, "test_loop.py", MAIN_BLOCKS["loop"][0], definitions)
    run = project.run_list("test_*.py", "--devices=cpu", "--isolation=bundle", "-j1")
    outcomes = {name: outcome for name, outcome in run.outcomes.items() if "::" in name}
    assert len(outcomes) == 12
    failing = {name for name, outcome in outcomes.items() if outcome != "pass"}
    assert failing == {"test_leak.py::Ops::test_add", "test_loop.py::Ops::test_add[run2]"}


def test_failure_before_any_suite_run_is_the_only_row_of_its_file(project):
    write_script(project, "test_arguments.py", "unittest.main()")
    write_script(project, "test_set_up.py", "assert DEVICE == 'npu', 'no device'\nunittest.main()")
    write_script(project, "test_empty.py", "unittest.TestSuite().run(unittest.TestResult())\nsys.exit(5)")
    run = project.run_list("[args=--wrong] test_arguments.py\ntest_set_up.py\ntest_empty.py", "--devices=cpu")
    assert list(run.outcomes.values()) == ["error"] * 3
    assert get_reasons(run)["test_arguments.py"].endswith("status 2: unrecognized arguments: --wrong")
    assert "no device" in get_reasons(run)["test_set_up.py"]


def test_tests_that_the_main_block_omits_are_reported_and_may_be_known_faults(project):
    definitions = DEFINITIONS + "class Slow(unittest.TestCase):\n    def test(self): pass\nclass Wedge(Slow): pass\n"
    write_script(project, "test_a.py", "unittest.main(defaultTest='Ops')", definitions)
    run = project.run_list("test_a.py\n##test_a.py::Wedge", "--devices=cpu")
    assert run.outcomes == {"test_a.py::Ops::test_add": "pass", "test_a.py::Wedge::test": "known_fault"}
    assert "Main blocks do not run these tests: test_a.py::Slow::test" in run.out + run.err


def test_pytest_main_keeps_its_arguments_and_plugins_and_starts_no_hazard(project):
    project.write_file("conftest.py", "import sys\nsys.path.append('lib')")
    project.write_file("lib/kernels.py", "")
    project.write_file("other.py", "def test_fails(): assert False\ndef test_wedge(): open('wedged', 'w')")
    definitions = """
        import sys, pytest
        class Plugin:
            @pytest.fixture
            def device(self): return "npu"
        def test_device(device): assert device == "cpu"
        def test_omitted(): assert False
    """
    main_block = "sys.exit(pytest.main([__file__, 'other.py', '-x', '-k', 'not omitted'], [Plugin()]))"
    write_script(project, "test_a.py", main_block, definitions)
    write_script(project, "test_b.py", "pytest.main()", "import kernels, pytest\ndef test_imports(): pass")
    run = project.run_list("test_a.py\ntest_b.py\nother.py::test_fails\n##other.py::test_wedge", "--devices=cpu")
    assert {name: outcome for name, outcome in run.outcomes.items() if outcome != "known_fault"} == {
        "test_a.py::test_device": "fail",
        "test_a.py::other.py::test_fails": "fail",
        "test_b.py::test_imports": "pass",
        "other.py::test_fails": "fail",
    }
    assert not (project.path / "wedged").exists()


def test_main_block_of_a_pytest_file_is_executed_only_if_it_refers_to_tests(project):
    definitions = """
        import subprocess, sys
        DEVICE = "cpu"
        def test_rank(): assert DEVICE == "cpu" and not subprocess.call([sys.executable, __file__, "0"])
    """
    write_script(project, "test_worker.py", "sys.exit(int(sys.argv[1]))", definitions)
    write_script(project, "test_direct.py", "DEVICE = 'npu'\ntest_rank()", definitions)
    write_script(project, "test_empty_suite.py", "import unittest\nunittest.main()", "def test_a(): pass")
    returning_tests = "def test_a(): return True\ndef test_b(): return False"
    write_script(project, "test_returns.py", "raise SystemExit(not (test_a() and test_b()))", returning_tests)
    assert project.run_list("test_*.py", "--devices=cpu").outcomes == {
        "test_returns.py::test_a": "pass",
        "test_returns.py::test_b": "error",
        "test_worker.py::test_rank": "pass",
        "test_direct.py::test_rank": "fail",
        "test_empty_suite.py::test_a": "pass",
    }


def test_file_whose_name_is_no_module_name_can_use_multiprocessing(project):
    definitions = """
        import multiprocessing, unittest
        def square(number): return number * number
        class T(unittest.TestCase):
            def test_pool(self):
                with multiprocessing.get_context("forkserver").Pool(1) as pool:
                    self.assertEqual(pool.map(square, [2]), [4])
    """
    write_script(project, "test-script.v2.py", "unittest.main()", definitions)
    project.write_file("test-module.v2.py", definitions)
    assert list(project.run_list("[timeout=30] test-*.py", "--devices=cpu").outcomes.values()) == ["pass", "pass"]


def test_pytorch_run_tests_applies_its_configuration_and_disabled_tests(project):
    python = require_interpreter("3", "torch", "expecttest")
    project.write_file("disabled.json", '{"test_disabled (__main__.TestSetup)": ["https://example.invalid/1", []]}')
    definitions = """
        from torch.testing._internal import common_utils
        class TestSetup(common_utils.TestCase):
            def test_disabled(self): self.fail()
            def test_arguments_parsed(self): self.assertIsNotNone(common_utils.GRAPH_EXECUTOR)
    """
    write_script(project, "test_a.py", "common_utils.run_tests()", definitions)
    run = project.run_list(
        "[args=--import-disabled-tests=disabled.json] test_a.py", "--devices=cpu", "--python", python
    )
    assert run.outcomes == {
        "test_a.py::TestSetup::test_arguments_parsed": "pass",
        "test_a.py::TestSetup::test_disabled": "skip",
    }
