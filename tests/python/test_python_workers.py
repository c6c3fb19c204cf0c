"""Python workers: fixtures keep their scope, and each test keeps its own evidence."""

import sys

import pytest
from interpreters import prepare_environment

RECORD = """
    import os, random, sys, unittest, warnings

    def record(event):
        with open(os.environ["PROJECT_MARK"] + "/events", "a") as file:
            print(event, file=file)
"""
UNITTEST_FIXTURES = """
    from recording import *

    def setUpModule(): record("+module")
    def tearDownModule(): record("-module")

    class First(unittest.TestCase):
        @classmethod
        def setUpClass(cls):
            record("+first")
            cls.addClassCleanup(record, "cleanup")
        @classmethod
        def tearDownClass(cls): record("-first")
        def test_a(self): record("a")
        def test_b(self): self.skipTest("skipped")
        @unittest.expectedFailure
        def test_c(self): self.fail()

    class Second(unittest.TestCase):
        @classmethod
        def setUpClass(cls):
            record("+second")
            raise unittest.SkipTest("no device")
        def test_d(self): record("d")
        def test_e(self): record("e")

    class Third(unittest.TestCase):
        def test_f(self): record("f")
"""
MAIN_BLOCK = "\n    if __name__ == '__main__':\n        unittest.main()\n"


@pytest.fixture(autouse=True)
def recording_module(project):
    project.write_file("recording.py", RECORD)


def get_outcomes(run):
    """Return the outcomes of `run` by the last part of each test's name."""
    return {name.rpartition("::")[2]: outcome for name, outcome in run.outcomes.items()}


@pytest.mark.parametrize("environment", ["unittest", "pytest", "3.8"])
def test_class_and_module_fixtures_run_once_for_each_file(project, environment):
    python = prepare_environment(project, environment)
    project.write_file("test_imported.py", UNITTEST_FIXTURES)
    project.write_file("test_next.py", UNITTEST_FIXTURES)
    project.write_file("test_script.py", UNITTEST_FIXTURES + MAIN_BLOCK)
    run = project.run_list("test_*.py", "-j1", "--python", python)
    assert list(run.outcomes.values()) == ["pass", "skip", "xfail", "skip", "skip", "pass"] * 3
    assert (
        project.read_lines("events") == ["+module", "+first", "a", "-first", "cleanup", "+second", "f", "-module"] * 3
    )


def test_pytest_fixtures_run_as_often_as_under_pytest_across_files(project):
    project.write_file("pytest.ini", "[pytest]\npythonpath = .")
    project.write_file(
        "conftest.py",
        """
        import pytest
        from recording import record

        def create_fixture(scope, **options):
            @pytest.fixture(scope=scope, name=scope + "_fixture", **options)
            def fixture():
                record("+" + scope)
                yield
                record("-" + scope)
            return fixture

        session = create_fixture("session")
        module = create_fixture("module", params=[1, 2])
        function = create_fixture("function")
        """,
    )
    tests = "def test_{}(session_fixture, module_fixture, function_fixture): pass\n"
    for name in ("test_a.py", "test_b.py"):
        project.write_file(name, tests.format(1) + tests.format(2))
    run = project.run_list(".", "-j1")
    assert list(run.outcomes.values()) == ["pass"] * 8
    parameter_events = ["+module", "+function", "-function", "+function", "-function", "-module"]
    assert project.read_lines("events") == ["+session", *parameter_events * 4, "-session"]


def test_dense_failures_need_few_processes_and_each_log_has_only_its_own_output(project):
    project.write_file(
        "test_dense.py",
        """
        import pytest
        from recording import *

        @pytest.mark.parametrize("size", range(20))
        def test_op(size):
            record(os.getpid())
            print(f"output {size}.")
            warnings.warn(f"warning {size}.")
            assert size % 2, f"failure {size}."
        """,
    )
    run = project.run_list("test_dense.py", "-j1")
    assert list(run.outcomes.values()) == ["fail", "pass"] * 10
    assert len(set(project.read_lines("events"))) <= 3
    for size, name in enumerate(run.rows):
        log = project.read_log(name)
        for kind, is_expected in (("output", True), ("warning", True), ("failure", size % 2 == 0)):
            assert [other for other in range(20) if f"{kind} {other}." in log] == [size][:is_expected]


def test_scope_teardown_failure_is_not_green_whichever_test_causes_it(project):
    project.write_file(
        "test_unittest.py",
        """
        import unittest
        class Ops(unittest.TestCase):
            leaks = []
            @classmethod
            def tearDownClass(cls): assert not cls.leaks, "leaked in unittest"
            def test_a_leaks(self): self.leaks.append(1)
            def test_a_raises(self): raise KeyError("unrelated")
            def test_b(self): pass
        """,
    )
    project.write_file(
        "test_pytest.py",
        """
        import pytest
        @pytest.fixture(scope="module")
        def leaks():
            leaks = []
            yield leaks
            assert not leaks, "leaked in pytest"
        def test_c_leaks(leaks): leaks.append(1)
        @pytest.mark.xfail
        def test_d(leaks): assert False
        """,
    )
    run = project.run_list("test_*.py", "-j1")
    assert run.status == 1
    outcomes = get_outcomes(run)
    assert (outcomes["test_b"], outcomes["test_d"]) == ("pass", "xfail")
    failed_rows = [" ".join(row.values()) for row in run.rows.values() if row["outcome"] not in ("pass", "xfail")]
    assert any("leaked in unittest" in row and "test_a_leaks" in row for row in failed_rows)
    assert any("leaked in pytest" in row and "test_c_leaks" in row for row in failed_rows)


def test_seed_of_each_test_is_that_of_its_own_process(project):
    draw = "record((__name__, random.random()))"
    project.write_file(
        "test_class.py",
        f"""
        from recording import *
        def setUpModule(): random.seed(1)
        class First(unittest.TestCase):
            @classmethod
            def setUpClass(cls): random.random()
            def test_a(self): {draw}
            def test_b(self): {draw}
        class Second(unittest.TestCase):
            def test_c(self): {draw}
        """,
    )
    project.write_file(
        "test_fixture.py",
        f"""
        import pytest
        from recording import *
        @pytest.fixture(scope="module")
        def seeded(): random.seed(2)
        def test_a(seeded): {draw}
        def test_b(): {draw}
        def test_c(seeded): {draw}
        """,
    )
    project.write_file("draws.py", "import random\nVALUE = random.random()")
    for name in ("test_library_1.py", "test_library_2.py"):
        project.write_file(name, f"import draws\nfrom recording import *\ndef test_a(): {draw}\ndef test_b(): {draw}")
    for isolation in ("auto", "process"):
        assert project.run_list("test_*.py", "-j1", "--seed=5", f"--isolation={isolation}").status == 0
    events = project.read_lines("events")
    assert len(events) == 20
    assert sorted(events[:10]) == sorted(events[10:])


def test_later_file_is_imported_without_the_changes_of_earlier_tests(project):
    project.write_file(
        "test_a.py",
        """
        import os
        def test_changes():
            open(os.environ["TEST_TMPDIR"] + "/kept", "w").close()
            os.environ["MODE"] = "changed"
            os.chdir("/")
        """,
    )
    project.write_file(
        "test_b.py",
        """
        import os
        AT_IMPORT = os.getcwd(), os.environ.get("MODE")
        def test_sees_changes():
            assert AT_IMPORT == (os.environ["PROJECT_MARK"], None)
            assert (os.getcwd(), os.environ["MODE"]) == ("/", "changed")
            assert os.listdir(os.environ["TEST_TMPDIR"]) == ["kept"]
        """,
    )
    assert list(project.run_list("test_*.py", "-j1").outcomes.values()) == ["pass", "pass"]


def test_file_that_fails_to_load_only_after_another_gets_a_new_process(project):
    project.write_file("test_a.py", "import sys\ndef test_blocks(): sys.modules['colorsys'] = None")
    project.write_file("test_b.py", "import colorsys\ndef test_first(): pass\ndef test_second(): pass")
    run = project.run_list("test_*.py", "-j1", "--python", sys.executable)
    assert list(run.outcomes.values()) == ["pass"] * 3


def test_earlier_use_of_the_device_does_not_hide_a_test_on_the_cpu(project):
    project.write_file("jax/__init__.py", "from jax._src.xla_bridge import _backends\ndefault_backend = lambda: 'cpu'")
    project.write_file("jax/_src/xla_bridge.py", "_backends = {}")
    project.write_file(
        "torch.py",
        """
        class cuda:
            started = False
            def is_initialized(): return cuda.started
            def device_count(): return 1
            def synchronize(): pass
        """,
    )
    project.write_file(
        "test_devices.py",
        """
        import jax, torch
        def test_device(): torch.cuda.started = True
        def test_cpu(): jax._backends["cpu"] = 1
        def test_both(): test_device(); test_cpu()
        def test_neither(): pass
        """,
    )
    run = project.run_list("test_devices.py", "-j1", "--backend=cuda", "--devices=0", "--health=true")
    assert list(run.outcomes.values()) == ["pass", "error", "pass", "pass"]
    assert run.rows["test_devices.py::test_cpu"]["cause"] == "no_device"


def test_import_of_a_later_file_does_not_count_towards_the_timeout_of_its_first_test(project):
    test = "from recording import *\ndef test_it(): record(os.getpid())\n"
    project.write_file("test_a.py", test)
    # The temporary directory prevents forking, and the assignment is not an effect that separates workers.
    project.write_file(
        "test_b.py", test + "import tempfile, time\nKEPT = tempfile.TemporaryDirectory(), time.sleep(2.5)"
    )
    project.write_file("test_c.py", test)
    run = project.run_list("[timeout=2] test_*.py", "-j1")
    assert list(run.outcomes.values()) == ["pass"] * 3
    assert len(set(project.read_lines("events"))) == 1
