"""Wildcards, -k and -m, in names on the command line and in the lines of a list."""

import random
import re

import pytest

from faultcage.lists.parser import parse_list
from faultcage.model.names import NameIndex, iterate_enclosing_names
from faultcage.util.errors import SetupError
from faultcage.util.expressions import evaluate_expression

TEST_SOURCE = """
    import unittest
    import pytest

    @pytest.mark.parametrize("dtype", ["f16", "bf16", "f64", "x*y", "x-y"])
    def test_dot(dtype):
        assert dtype != "f64"

    @pytest.mark.slow
    def test_conv_bf16():
        pass

    class TestNNCPU(unittest.TestCase):
        def test_wedge(self): pass
        def test_pad_cpu_float32(self): pass
        def test_pad_edge_float32(self): pass
        def test_one(self): pass
        def test_two(self): pass
        def test_three(self): pass
"""


def get_dry_run_actions(project, *arguments):
    """Return the action that a dry run with `arguments` prints for each test id, and the finished command."""
    finished = project.run_command(*arguments, "--dry-run")
    rows = re.findall(r"^(run|known_fault|error|skip) +(?:t/test_ops.py::)?(?:TestNNCPU::)?(\S+)", finished.out, re.M)
    return {name: action for action, name in rows}, finished


def test_name_index_agrees_with_a_linear_search():
    random_generator = random.Random(1)
    parts = ["a", "ab", "b1", "1", "::", "/", "[", "]", "_", ".", " ", "\n", "é", "?"]
    names = ["".join(random_generator.choices(parts, k=7)) for _ in range(400)]
    index = NameIndex(names)
    for _ in range(300):
        name = random_generator.choice(names)
        offsets = sorted(random_generator.choices(range(len(name) + 1), k=random_generator.choice([2, 4])))
        pattern = "*".join(
            name[start:end] for start, end in zip([0, *offsets[1::2]], [*offsets[::2], len(name)], strict=True)
        )
        match_reference = re.compile(".*".join(map(re.escape, pattern.split("*"))), re.S).fullmatch
        assert index.find_matching(pattern) == [
            position
            for position, candidate in enumerate(names)
            if any(map(match_reference, iterate_enclosing_names(candidate)))
        ]
        assert index.find_containing(name[2:6]) == [
            position for position, candidate in enumerate(names) if name[2:6] in candidate
        ]
    assert not NameIndex(["a" * 5000]).find_matching("*a" * 200 + "*b")


def test_expression_operators_have_python_precedence():
    matches_by_term = {
        term: {position for position in range(8) if position >> bit & 1} for bit, term in enumerate("abc")
    }
    for text in ("a or b and c", "not a and b", "not (a or b) or not not c", "not a and not b", "(a or b) and (c)"):
        expected = {
            position
            for position in range(8)
            if eval(text, {term: position in members for term, members in matches_by_term.items()})
        }
        assert evaluate_expression(text, matches_by_term.get, set(range(8))) == expected
    for text in ("a b", "a and", "(a", "a)", "not", "or a", "(" * 5000):
        with pytest.raises(ValueError, match=r"needs|at most"):
            evaluate_expression(text, matches_by_term.get, set())


def test_list_patterns_select_tests_and_mark_known_faults_and_xfails(project):
    project.write_file("t/test_ops.py", TEST_SOURCE)
    (project.path / "link").symlink_to("t")
    finished = project.run_list(
        """
        t
        [xfail] t/test_ops.py::*f64*  # inexact
        [xfail] *test_one
        #link/test_ops.py::*bf16* no such type here
        ##t/test_ops.py::test_dot[x*y]
        #"t/test_ops.py::test_dot[f*]"
        #[backend=rocm] *test_two
        [timeout=9] t/test_ops.py::*::test_th*
        t/test_ops.py::*nothing*
        #*gone*
        """,
        "--devices=cpu",
        "--isolation=bundle",
    )
    nonpassing_outcomes = {
        name.rpartition("::")[2]: outcome for name, outcome in finished.outcomes.items() if outcome != "pass"
    }
    assert nonpassing_outcomes == {
        "test_dot[f64]": "xfail",
        "test_one": "xpass",
        "*nothing*": "error",
        **dict.fromkeys(["test_dot[bf16]", "test_conv_bf16", "test_dot[x*y]", "test_dot[f*]"], "known_fault"),
    }
    assert (
        "inexact" in finished.rows["t/test_ops.py::test_dot[f64]"]["reason"]
        and ":10: the known fault *gone*" in finished.out
    )
    assert [
        test["name"][-10:] for test in project.read_records("plan")[0]["tests"] if test.get("options") == "timeout=9"
    ] == ["test_three"]


def test_known_faults_match_in_the_syntax_of_other_tools(project):
    project.write_file("t/test_ops.py", TEST_SOURCE)
    lines = [
        't/test_ops.py\n#t/test_ops.py::test_dot[r".*64"]@regexp',
        "##test_wedge (__main__.TestNN) hangs\n# test_pad (__main__.TestNN)\n# test_conv_bf16\n",
        "# TestNNCPU.test_one\n#t/test_ops.py::test_two\n#test_three\n#test_dot[x-y] is slow\n#Gone.Case",
    ]
    project.write_file("list.txt", "\n".join(lines))
    rows, finished = get_dry_run_actions(project, "--list", "list.txt")
    assert "runtime python," in finished.out and "Gone.Case matches no test" in finished.out
    expected_names = ["test_dot[f16]", "test_dot[bf16]", "test_dot[x*y]", "test_conv_bf16", "test_pad_edge_float32"]
    assert [name for name in rows if rows[name] == "run"] == expected_names and len(rows) == 12


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("Gemm.Half", "lacks its file"),
        ("test_add (__main__.TestOps)", "import skips"),
        ("test_dot[f16]", "lacks its file"),
        ("Gemm.*", "import skips"),
        ("#Gemm.Half:Conv.*", "import skips"),
        ("# --gtest_filter=-Gemm.*", "import skips"),
        ("#--deselect a.py::test_b", "import skips"),
        ('#a.py::test_b[r"("]@regexp', "not a regular expression"),
        ("test/nn.lua", "is a Lua file"),
    ],
)
def test_unsupported_syntax_of_other_tools_is_rejected(tmp_path, line, message):
    with pytest.raises(SetupError, match=message):
        parse_list(line, "list", tmp_path)


def test_lua_call_without_th_loads_its_library(tmp_path):
    entries = parse_list("# nn.test()\nnn.test()\n#nn.test('Abs') # slow", "list", tmp_path)
    assert [(entry.options.lib, entry.target, entry.state) for entry in entries] == [
        ("nn", "", "active"),
        ("nn", "Abs", "known_fault"),
    ]


def test_long_reason_is_truncated_only_on_the_terminal(project):
    project.write_file("test_a.py", "def test_a():\n    raise ValueError('a' * 900 + '\\nb' * 50)")
    finished = project.run_command("test_a.py")
    assert "a" * 200 not in finished.out and finished.out.count("    b\n") < 4
    assert "a" * 900 in finished.rows["test_a.py::test_a"]["reason"]


def test_keyword_and_mark_expressions_select_tests_and_keep_load_failures(project):
    project.write_file("t/test_ops.py", TEST_SOURCE)
    assert list(get_dry_run_actions(project, "t", "-k", "BF16 and not (conv or two)")[0]) == ["test_dot[bf16]"]
    assert "did you mean conv" in get_dry_run_actions(project, "t", "-k", "covn")[1].err
    project.write_file("t/test_broken.py", "import not_there")
    rows, finished = get_dry_run_actions(project, "t", "-m", "slow")
    assert rows == {"t/test_broken.py": "error", "test_conv_bf16": "run"} and finished.status == 1


def test_command_line_pattern_starts_no_known_fault_or_hazard(project):
    text = "[labels=a,b] add $ true\n##add2 $ true\nadd3 $ true\n##add*3\n#add4 $ true\n##x*y $ true\nx-y $ true"
    finished = project.run_list(text, "add*", "add*3", "x*y")
    assert [name for name in finished.rows if finished.outcomes[name] == "pass"] == ["add", "x*y"] and len(
        finished.rows
    ) == 5
    finished = project.run_list(text, "-m", "a and not c")
    assert (
        list(finished.rows) == ["add"]
        and "partial run (-m" in finished.out
        and "no test has the label c" in finished.out
    )
    rejected = project.run_list(text, "adds*")
    assert rejected.status == 2 and "did you mean add" in rejected.err
    assert "hazard *renamed* matches no test" in project.run_list("a $ true\n##*renamed*").err
