"""Neither inherited variables nor features of newer interpreters hide a result."""

import pytest
from interpreters import require_interpreter

from faultcage.adapters.python.inherited_filters import find_inherited_filters


@pytest.mark.parametrize(
    ("addopts", "is_filter"),
    [
        ("", False),
        ("-vx -n 4 --tb short --color=yes -p no:cacheprovider -W error --cov pkg -rA", False),
        ("-o python_functions=test_b", True),
        ("--override-ini=python_classes=None", True),
        ("-c other.ini", True),
        ("-vk fast", True),
        ("--cov -m slow", True),
        ("--tb=short tests/fast", True),
        ("-p no:doctest", True),
        ("--splits 4 --group 1", True),
        ("-k 'unbalanced", True),
    ],
)
def test_pytest_addopts_is_a_filter_unless_every_option_is_known_not_to_be(monkeypatch, addopts, is_filter):
    monkeypatch.delenv("PYTEST_PLUGINS", raising=False)
    monkeypatch.setenv("PYTEST_ADDOPTS", addopts)
    assert (find_inherited_filters() == ["PYTEST_ADDOPTS"]) is is_filter


def test_inherited_pytest_settings_and_plugins_make_the_run_partial(project):
    project.write_file("test_a.py", "def test_a(): assert False\ndef test_b(): pass")
    environment = {"PYTEST_ADDOPTS": "-o python_functions=test_b", "PYTEST_PLUGINS": "json"}
    run = project.run_list("test_a.py", "--devices=cpu", env=environment)
    assert run.outcomes == {"test_a.py::test_b": "pass"}
    assert project.read_records("plan")[0]["narrowed_by"] == "PYTEST_ADDOPTS, PYTEST_PLUGINS"


def test_inherited_pythonoptimize_removes_no_assertion(project):
    project.write_file("test_a.py", "import unittest\nclass T(unittest.TestCase):\n    def test(self): assert 1 == 2")
    run = project.run_list("test_a.py\nshell $ python -c 'assert 1 == 2'", "--devices=cpu", env={"PYTHONOPTIMIZE": "1"})
    assert run.outcomes == {"test_a.py::T::test": "fail", "shell": "fail"}


def test_fork_warning_does_not_break_a_suite_whose_warnings_are_errors(project):
    project.write_file("pytest.ini", "[pytest]\nfilterwarnings = error")
    project.write_file(
        "test_a.py",
        """
        import ctypes, os
        # The harness forks despite this thread, which is named as the allocator's that pyarrow starts.
        libc, thread = ctypes.CDLL(None), ctypes.c_ulong()
        libc.pthread_create(ctypes.byref(thread), None, libc.pause, None)
        libc.pthread_setname_np(thread, b"jemalloc_bg_thd")
        IMPORTED_BY = os.getpid()
        def test_is_forked(): assert os.getpid() != IMPORTED_BY
        """,
    )
    pythons = ["--python", require_interpreter("3.15", "pytest")]
    run = project.run_list("test_a.py", "--devices=cpu", "--isolation=process", *pythons)
    assert run.outcomes == {"test_a.py::test_is_forked": "pass"}


def test_lazily_imported_test_classes_are_run_and_reasons_have_no_colour_on_python_3_15(project):
    python = require_interpreter("3.15", "pytest")
    project.write_file(
        "shared.py", "import unittest\nclass Shared(unittest.TestCase):\n    def test(self): self.fail()"
    )
    project.write_file("test_module.py", "lazy import absent\nlazy from shared import Shared")
    project.write_file("test_pytest.py", "import pytest\nlazy import absent\nlazy from shared import Shared")
    project.write_file(
        "test_script.py", "import unittest\nlazy from shared import Shared\nif __name__ == '__main__': unittest.main()"
    )
    project.write_file("one.py", "def test_a(): pass")
    run = project.run_list("test_*.py\n[args=--wrong] one.py", "--devices=cpu", "--python", python)
    assert run.rows.pop("one.py")["reason"] == "pytest stopped with status 4: unrecognized arguments: --wrong"
    assert run.outcomes == {f"test_{name}.py::Shared::test": "fail" for name in ("module", "pytest", "script")}
