"""A comment never disables an active line by accident."""

import pytest

TEST_FILE = """
    import unittest

    class T(unittest.TestCase):
        def test_add(self): self.fail("wrong sum")
        def test_mul(self): pass
        def test_sub(self): pass

    setattr(T, "test_two words", lambda self: None)
"""
ADD, MUL, SUB, SPACED = (f"test_conv.py::T::test_{name}" for name in ("add", "mul", "sub", "two words"))


@pytest.fixture(autouse=True)
def write_test_file(project):
    project.write_file("test_conv.py", TEST_FILE)


def test_prose_that_begins_with_an_id_disables_nothing(project):
    project.write_file("test_unlisted.py", TEST_FILE)
    finished = project.run_list(
        f"""
        # test_conv.py::T is the main class
        # test_conv.py::*mul* are slow
        # *::test_sub, on the other hand, is quick
        # test_sub (__main__.T) too
        # test_unlisted.py::T::test_add was moved

        # {ADD} was fixed in March
        test_conv.py
        """
    )
    assert finished.outcomes == {ADD: "fail", MUL: "pass", SUB: "pass", SPACED: "pass"}
    assert finished.rows[MUL]["reason"] == f"{ADD} was fixed in March"
    assert finished.status == 1 and "matches no test" not in finished.out + finished.err


def test_known_faults_narrower_than_the_active_line_hold(project):
    finished = project.run_list(f"test_conv.py\n# {ADD}\n#{MUL} hangs\n# {SPACED}  # the id holds a space")
    assert finished.outcomes == {ADD: "known_fault", MUL: "known_fault", SUB: "pass", SPACED: "known_fault"}
    assert "override" not in finished.out + finished.err


@pytest.mark.parametrize(
    "list_text",
    [
        "#oob $ ./old\noob $ false",
        "##oob $ ./old\noob $ false",
        "# oob $ false\noob $ false",
        f"# test_conv.py\n{ADD}",
        "## test_conv.py\ntest_conv.py",
        "# ./test_*.py\ntest_conv.py",
        "# test_conv.py\ntest_conv.py::*add*",
        "# **conv**\ntest_conv.py",
        f"# *add*\n{ADD}",
        f"#{ADD}\n[timeout=50] {ADD}",
    ],
)
def test_comment_that_would_disable_an_active_line_is_refused(project, list_text):
    finished = project.run_list(list_text, "--dry-run")
    assert finished.status == 2 and "list.txt:1: " in finished.err and "list.txt:2" in finished.err


def test_hazard_with_a_space_and_more_words_is_refused(project):
    finished = project.run_list(f"## {ADD} hangs the machine\ntest_conv.py")
    assert finished.status == 2 and "may be a hazard or prose" in finished.err


def test_list_of_known_faults_holds_for_a_path_and_for_another_list(project):
    project.write_file("skips.txt", f"#{ADD}\n# {MUL}\n#*two*")
    finished = project.run_command("--list=skips.txt", "test_conv.py")
    assert finished.outcomes == {ADD: "known_fault", MUL: "known_fault", SUB: "pass", SPACED: "known_fault"}
    finished = project.run_list(f"{ADD}\n{SUB}", "--list=skips.txt")
    assert finished.status == 0 and finished.outcomes[ADD] == "known_fault"
    assert "list.txt:1 (by skips.txt:1)" in finished.out + finished.err
