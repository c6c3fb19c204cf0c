"""What each way of passing, failing and dying comes to, with and without pytest."""

import subprocess
import sys

import pytest
from interpreters import prepare_environment

CASES = """
    import atexit, ctypes, functools, os, sys, threading, time, unittest

    def hidden(method):
        return functools.wraps(method)(lambda self: method(self))

    def launch():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    class Bomb:
        def __del__(self, abort=os.abort):
            abort()

    class T(unittest.TestCase):
        def test_pass(self): pass
        def test_fail(self): self.assertEqual(1, 2)
        def test_raise(self): raise KeyError("k")
        def test_skip(self): self.skipTest("no such card")
        def test_sys_exit(self): sys.exit(0)
        def test_os_exit(self):
            print('{"outcome": "pass"}', flush=True)
            os._exit(0)
        def test_segfault(self): ctypes.string_at(0)
        def test_atexit(self): atexit.register(os.abort)
        def test_finaliser(self): unittest.bomb = Bomb()
        def test_native_exit(self):
            libc = ctypes.CDLL(None)
            libc.on_exit(libc.abort, None)
        def test_late_thread(self): threading.Timer(0.2, os._exit, [3]).start()
        def test_subtests(self):
            for n in range(3):
                with self.subTest(n=n):
                    self.assertNotEqual(n, 1)
        def test_copy_passes(self):
            if os.fork():
                os.wait()
                self.fail("the real one")
        def test_clears_environment(self): os.environ.clear()
        @unittest.expectedFailure
        def test_xfail(self): self.fail()
        @unittest.expectedFailure
        def test_xfail_fault(self):
            with self.assertRaisesRegex(RuntimeError, "shape"): launch()
        def test_skip_for_fault(self):
            try: launch()
            except RuntimeError: self.skipTest("unsupported")
        @unittest.expectedFailure
        def test_xpass(self): pass
        @hidden
        async def test_coroutine(self): pass
        @hidden
        def test_generator(self): yield

    class Async(unittest.IsolatedAsyncioTestCase):
        async def test_awaited(self): self.fail()

    class Hollow(unittest.TestCase):
        def run(self, result=None): pass
        def test_nothing(self): pass

    class BadSetUp(unittest.TestCase):
        @classmethod
        def setUpClass(cls): assert False
        def test_it(self): pass

    class BadTearDown(unittest.TestCase):
        @classmethod
        def tearDownClass(cls): raise OSError
        def test_it(self): pass
"""
EXPECTED = {
    "pass": "T::test_pass T::test_clears_environment",
    "fail": "T::test_fail T::test_subtests T::test_copy_passes Async::test_awaited",
    "error": "T::test_raise T::test_sys_exit T::test_coroutine T::test_generator Hollow::test_nothing "
    "BadSetUp::test_it BadTearDown::test_it",
    "crash": "T::test_os_exit T::test_segfault T::test_atexit T::test_finaliser T::test_native_exit "
    "T::test_late_thread",
    "gpu_fault": "T::test_xfail_fault",
    "skip": "T::test_skip T::test_skip_for_fault",
    "xfail": "T::test_xfail",
    "xpass": "T::test_xpass",
}


@pytest.mark.parametrize("runner", ["unittest", "pytest", "3.8", "3.15"])
def test_unittest_outcomes_are_classified_under_each_runner(project, runner):
    python = prepare_environment(project, runner)
    project.write_file("test_cases.py", CASES)
    run = project.run_list("test_cases.py", "--devices=cpu", "--isolation=process", "--python", python)
    assert run.outcomes == {f"test_cases.py::{n}": outcome for outcome, ns in EXPECTED.items() for n in ns.split()}
    assert "no such card" in run.rows["test_cases.py::T::test_skip"].values()
    assert "illegal memory access" in project.read_log("test_cases.py::T::test_skip_for_fault")
    assert "in test_segfault" in project.read_log("test_cases.py::T::test_segfault")


def test_pytest_outcomes_are_classified(project):
    project.write_file(
        "pytest.ini", "[pytest]\naddopts = -n 2\nfilterwarnings = error\npython_functions = test check\n"
    )
    project.write_file(
        "conftest.py",
        """
        import pytest
        def pytest_addoption(parser): parser.addoption("--size", type=int)
        @pytest.fixture
        def size(request): return request.config.getoption("size")
        @pytest.fixture(scope="session")
        def leaky():
            yield
            raise OSError("leak")
        """,
    )
    project.write_file(
        "test_style.py",
        """
        import logging, warnings, pytest
        @pytest.mark.parametrize("x", [1, "a b::c[0]"])
        def test_param(x):
            logging.warning("trying %s", x)
            assert x == 1
        def check_option(size, capsys):
            print(size)
            assert capsys.readouterr().out == "4\\n"
        def test_teardown(leaky): pass
        def test_fixture(absent): pass
        def test_warns(): warnings.warn("w")
        def test_exit(): pytest.exit("bye", 0)
        def test_raises_not():
            with pytest.raises(KeyError): pass
        class TestMarks:
            @pytest.mark.skipif(True, reason="why")
            def test_skip(self): pass
            @pytest.mark.xfail
            def test_xfail(self): raise KeyError
            @pytest.mark.xfail
            def test_fault(self): raise KeyError from RuntimeError("CUDA error: device-side assert triggered")
            @pytest.mark.xfail(strict=True)
            def test_xpass(self): pass
        """,
    )
    run = project.run_list("[args='--size 4'] test_style.py", "--devices=cpu", "--isolation=process")
    assert {name.partition("::")[2]: outcome for name, outcome in run.outcomes.items()} == {
        "test_param[1]": "pass",
        "test_param[a b::c[0]]": "fail",
        "check_option": "pass",
        "test_teardown": "error",
        "test_fixture": "error",
        "test_warns": "error",
        "test_exit": "error",
        "test_raises_not": "fail",
        "TestMarks::test_skip": "skip",
        "TestMarks::test_xfail": "xfail",
        "TestMarks::test_fault": "gpu_fault",
        "TestMarks::test_xpass": "xpass",
    }
    log = project.read_log("test_style.py::test_param[a b::c[0]]")
    assert log.count("in test_param") == log.count("trying a b") == 1


def test_generated_tests_have_pytest_ids_and_run_in_their_script(project):
    project.write_file(
        "suite/lax_test.py",
        """
        import os, sys
        from absl import flags
        from absl.testing import absltest, parameterized
        SIZE = flags.DEFINE_integer("size", 1, "")
        class LaxTest(parameterized.TestCase):
            @parameterized.named_parameters(("_shape=f32[5, 8]", 1), ("_two\\nlines", 2))
            def testAdd(self, n):
                self.assertEqual(SIZE.value, 7)
                self.assertEqual(sys.argv[1:], ["--size=7"])
                self.assertEqual(sys.path[0], os.path.dirname(sys.argv[0]))
                self.assertFalse([path for path in sys.path if path.endswith("agent")])
                self.create_tempfile()
        if __name__ == "__main__":
            absltest.main()
        """,
    )
    project.write_file("suite/op_support.py", "static = False")
    project.write_file(
        "suite/test_op_xpu.py",
        """
        import contextlib, unittest
        import op_support
        for dtype in ("float16", "int8"):
            name = f"TestAbs_{dtype}"
            globals()[name] = type(name, (unittest.TestCase,), {"test": lambda t: t.assertTrue(op_support.static)})
        if __name__ == '__main__':
            op_support.static = True
            with contextlib.nullcontext():
                unittest.main()
        """,
    )
    run = project.run_list("suite\n[args=--size=7] suite/lax_test.py", "--devices=cpu")
    listing = "def pytest_collection_finish(session): print(sorted(i.nodeid for i in session.items))"
    project.write_file("conftest.py", listing)
    by_pytest = subprocess.check_output([sys.executable, "-m", "pytest", "--co", "-qq"], cwd=project.path, text=True)
    assert str(sorted(run.rows)) in by_pytest
    assert list(run.outcomes.values()) == ["pass"] * 4


def test_file_that_fails_to_import_is_one_row(project):
    test = "\nimport unittest\nclass T(unittest.TestCase):\n    def test_a(self): pass\n    def test_b(self): pass\n"
    files = {
        "raises": ("import absent", "error"),
        "syntax": ("def (", "error"),
        "exits": ("raise SystemExit(0)", "error"),
        "crashes": ("import os; os.abort()", "crash"),
        "vanishes": ("import os; os._exit(0)", "crash"),
        "skips": ("import unittest; raise unittest.SkipTest('no')", "skip"),
        "pytest_skips": ("import pytest; pytest.importorskip('absent')", "skip"),
        "pytest_raises": ("import pytest, absent", "error"),
        "hangs": ("import time; time.sleep(600)", "timeout"),
    }
    for name, (text, _) in files.items():
        project.write_file(f"test_{name}.py", text + test)
    project.write_file("test_empty.py", "")
    project.write_file("odd.py", "def test_a(): pass")
    run = project.run_list(
        "[args=--wrong] odd.py\n[timeout=1]\ntest_*.py\n[timeout=2] test_crashes.py::T::test_a", "--devices=cpu"
    )
    assert "unrecognized arguments: --wrong" in run.rows.pop("odd.py")["reason"]
    assert run.outcomes == {"test_empty.py": "error"} | {f"test_{name}.py": end for name, (_, end) in files.items()}
    assert 'test_hangs.py", line 1' in project.read_log("test_hangs.py")


def test_timeout_logs_the_python_stack(project):
    project.write_file("test_hang.py", "import time\ndef test_stuck():\n    print('so far')\n    time.sleep(600)")
    assert project.run_list("[timeout=1] test_hang.py").outcomes == {"test_hang.py::test_stuck": "timeout"}
    assert "so far" in project.read_log("test_hang.py::test_stuck")
    assert "line 4 in test_stuck" in project.read_log("test_hang.py::test_stuck")


def test_timeout_in_tear_down_keeps_the_earlier_exception_in_the_reason(project):
    test_case = """
        import time, unittest
        class T(unittest.TestCase):
            def test(self): raise RuntimeError("no kernel for sort")
            def tearDown(self): time.sleep(600)
    """
    project.write_file("test_unittest.py", test_case)
    project.write_file("test_pytest.py", test_case + "\n        import pytest\n        pytestmark = []")
    project.write_file(
        "test_fixture.py",
        """
        import time, pytest
        @pytest.fixture
        def device():
            yield
            time.sleep(600)
        def test(device): raise RuntimeError("no kernel for sort")
        """,
    )
    run = project.run_list("[timeout=1] test_*.py", "--devices=cpu")
    assert list(run.outcomes.values()) == ["timeout"] * 3
    assert all("RuntimeError: no kernel for sort" in row["reason"] for row in run.rows.values())


def test_pytest_style_tests_are_never_dropped(project):
    project.write_file(
        "test_mixed.py",
        """
        import unittest
        class T(unittest.TestCase):
            def test_a(self): pass
        class TestPlain:
            def test_b(self): assert False
        """,
    )
    run = project.run_list("test_mixed.py")
    assert run.outcomes == {"test_mixed.py::T::test_a": "pass", "test_mixed.py::TestPlain::test_b": "fail"}
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", project.path / "bare"], check=True)
    run = project.run_list("test_mixed.py", "--python=bare/bin/python")
    assert run.outcomes == {"test_mixed.py::T::test_a": "pass", "test_mixed.py::TestPlain::test_b": "error"}
    assert "needs pytest" in run.out


def test_tests_that_load_tests_adds_are_run(project):
    project.write_file(
        "test_doc.py",
        '''
        """
        >>> 1 + 1
        3
        """
        import doctest
        def load_tests(loader, tests, pattern):
            return doctest.DocTestSuite(__name__)
        ''',
    )
    assert list(project.run_list("test_doc.py").outcomes.values()) == ["fail"]
