"""Inherited variables that make a framework leave tests out."""

import pytest

from faultcage.model.records import Test
from faultcage.plan.inherited_filters import add_inherited_filters


@pytest.mark.parametrize(
    ("name", "value", "affected_kinds"),
    [
        ("GTEST_FILTER", "Gemm.*", {"shell", "googletest", "python"}),
        ("GTEST_FILTER", "*", set()),
        ("GTEST_REPEAT", "0", {"shell", "googletest", "python"}),
        ("GTEST_REPEAT", "10", set()),
        ("PYTEST_ADDOPTS", "-k add", {"shell"}),
        ("PYTEST_ADDOPTS", "-vv --color=yes", set()),
    ],
)
def test_filter_is_added_for_each_kind_that_it_may_affect(monkeypatch, name, value, affected_kinds):
    monkeypatch.setenv(name, value)
    kinds = {"shell", "googletest", "python"}
    assert {kind for kind in kinds if name in add_inherited_filters("", [Test("a", kind, "a")])} == affected_kinds


def test_filter_inherited_by_a_resumed_session_makes_the_run_partial(project):
    assert "partial" not in project.run_list("a $ true").out
    journal = project.latest / "journal.jsonl"
    journal.write_text(journal.read_text().partition('"start"')[0])
    resumed = project.run_command("--resume", env={"PYTEST_ADDOPTS": "-o python_functions=test_b"})
    assert resumed.outcomes == {"a": "pass"} and "partial run (PYTEST_ADDOPTS)" in resumed.out
