"""A test's short name, in every command that takes a test."""

import pytest

from faultcage.model.names import find_full_names

FULL_NAME = "suite/test_ops.py::TestOps::test_empty"


@pytest.fixture
def ran_project(project):
    project.write_file(
        "suite/test_ops.py",
        """
        cache = []
        class TestOps:
            def test_fill(self): cache.append(1)
            def test_empty(self): assert not cache
            def test_empty_view(self): pass
            def test_shared(self): pass
        def test_shared(): pass
        def test_hazard(): pass
        """,
    )
    project.run_list("suite/test_ops.py\n##suite/test_ops.py::test_hazard\n", "--devices=cpu", "--isolation=process")
    return project


def test_short_name_is_trailing_components_and_yields_to_a_full_name():
    names = ["dir/f.py::T::add[1]", "dir/f.py::T::add[2]", "dir/f.py::T::addmm", "g.py::mul", "mul"]
    assert find_full_names("add", names) == find_full_names("f.py::T::add", names) == ["dir/f.py::T::add"]
    assert find_full_names("add[2]", names) == ["dir/f.py::T::add[2]"]
    assert find_full_names("mul", names) == ["mul"]
    assert find_full_names("addm", names) == find_full_names("dd", names) == []


def test_short_name_works_in_every_command(ran_project):
    commands = [
        ["log"],
        ["reproducer"],
        ["history"],
        ["debug"],
        ["stress", "--runs=1"],
        ["bisect", "order", "--max-runs=2"],
        ["--list=list.txt", "--devices=cpu"],
        ["--devices=cpu"],
    ]
    for command in commands:
        completed = ran_project.run_command(*command, "test_empty")
        output = completed.out + completed.err
        assert completed.status in (0, 1) and FULL_NAME in output and "test_empty_view" not in output, command


def test_short_name_is_refused_if_ambiguous_or_a_hazard_and_yields_to_a_list_entry(ran_project):
    for name, message in [("test_shared", "short name of several tests"), ("test_hazard", "is a hazard")]:
        completed = ran_project.run_command("--list=list.txt", "--devices=cpu", name)
        assert completed.status == 2 and message in completed.err
    completed = ran_project.run_list("suite/test_ops.py\ntest_fill $ false\n", "--devices=cpu", "test_fill")
    assert completed.outcomes == {"test_fill": "fail"}
