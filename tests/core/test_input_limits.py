"""An input file that exceeds a limit is rejected with exit status 2 and a message that states the limit."""

import os
import resource
import tomllib
from importlib.util import find_spec
from pathlib import Path

import pytest

from faultcage.lists.parser import parse_list
from faultcage.reports.analysis.saved_table import read_table
from faultcage.util import limits
from faultcage.util.errors import SetupError
from faultcage.util.limits import GIB, MIB, FileLimits

needs_starlark = pytest.mark.skipif(not find_spec("starlark"), reason="needs starlark-pyo3")
RUN_LIST = ("--list", "list.txt", "--devices", "cpu")
COMPARE_TABLES = ("compare", "input.csv", "input.csv")
IMPORT_SKIPS = ("import", "skips", "skips.txt")
IMPORT_BAZEL = ("import", "bazel", "BUILD")


def nest_brackets(depth):
    return "[" * depth + "]" * depth


def assert_rejected(project, arguments, expected_limit):
    """Assert that the command with `arguments` exits with 2 in `project`, and that it states `expected_limit`."""
    result = project.run_command(*arguments)
    assert result.status == 2
    assert f"is limited to {expected_limit}" in result.err
    assert len(result.err) < 500


@pytest.mark.parametrize(
    ("file_name", "byte_count", "arguments", "expected_limit"),
    [
        ("list.txt", 256 * MIB, RUN_LIST, "256 MiB"),
        ("faultcage.toml", 2 * MIB, RUN_LIST, "2 MiB"),
        ("signatures.toml", 2 * MIB, (*RUN_LIST, "--signatures", "signatures.toml"), "2 MiB"),
        ("input.csv", GIB, COMPARE_TABLES, "1 GiB"),
        ("skips.txt", 32 * MIB, IMPORT_SKIPS, "32 MiB"),
        ("old.log", 256 * MIB, ("import", "log", "old.log"), "256 MiB"),
        ("journal.jsonl", 8 * GIB, ("report", "."), "8 GiB"),
        pytest.param("BUILD", 16 * MIB, IMPORT_BAZEL, "16 MiB", marks=needs_starlark),
        ("CMakeCache.txt", 64 * MIB, ("import", "ctest", "."), "64 MiB"),
    ],
)
def test_file_above_its_size_limit_is_rejected(project, file_name, byte_count, arguments, expected_limit):
    project.write_file("list.txt", "a $ true")
    project.write_file("CTestTestfile.cmake", "")
    os.truncate(project.write_file(file_name, ""), byte_count + 1)
    assert_rejected(project, arguments, expected_limit)


@pytest.mark.parametrize(
    ("file_name", "create_text", "arguments", "expected_limit"),
    [
        ("list.txt", lambda: "a\n" * 3_000_000, RUN_LIST, "1,000,000 lines"),
        ("faultcage.toml", lambda: "a." * 40_000 + "a = 1", RUN_LIST, "32 parts"),
        ("faultcage.toml", lambda: "jobs = " + "9" * 5000, RUN_LIST, "1,000 characters"),
        ("pyproject.toml", lambda: "[tool.faultcage]\n" + "'a' . " * 40_000 + "a = 1", RUN_LIST, "32 parts"),
        ("own.toml", lambda: f"a = {nest_brackets(1000)}", (*RUN_LIST, "--signatures", "own.toml"), "32 levels"),
        ("input.csv", lambda: "test,outcome\n" + "a" * 50_000_000 + ",pass", COMPARE_TABLES, "1,000,000 characters"),
        ("input.csv", lambda: "test,outcome\n" + '"\n",' * 300_000, COMPARE_TABLES, "1,000,000 characters"),
        ("input.csv", lambda: "test,outcome\n" + "a,pass\n" * 2_000_000, COMPARE_TABLES, "2,000,000 lines"),
        ("skips.txt", lambda: nest_brackets(100_000), IMPORT_SKIPS, "100 levels"),
    ],
)
def test_content_above_a_limit_is_rejected(project, file_name, create_text, arguments, expected_limit):
    project.write_file("list.txt", "a $ true")
    (project.path / file_name).write_text(create_text())
    assert_rejected(project, arguments, expected_limit)


@needs_starlark
@pytest.mark.parametrize(
    ("source", "expected_limit"),
    [
        pytest.param(f"x = {nest_brackets(5000)}", "100 levels", id="brackets"),
        pytest.param("load(':nested.bzl', 'x')", "100 levels", id="brackets in a .bzl file"),
        pytest.param("load(':0.bzl', 'x')", "100 files", id="chain of loads"),
        pytest.param("x = " + "-" * 100_000 + "1", "1 GiB of memory and 100 levels", id="stack"),
        pytest.param("x = list(range(2000000000))", "1 GiB of memory", id="memory"),
        pytest.param("[py_test(name = 'a' * 1000000) for i in range(20)]", "16 MiB", id="result"),
    ],
)
def test_build_file_above_an_evaluation_limit_is_rejected(project, source, expected_limit):
    project.write_file("nested.bzl", f"x = {nest_brackets(5000)}")
    for index in range(101):
        project.write_file(f"{index}.bzl", f"load(':{index + 1}.bzl', y = 'x')\nx = y")
    project.write_file("BUILD", source)
    assert_rejected(project, IMPORT_BAZEL, expected_limit)


@needs_starlark
def test_build_file_is_stopped_at_the_cpu_limit(project):
    # The child keeps an inherited limit that is lower than its own, which saves most of the 10 s here.
    project.write_file("BUILD", "[0 for i in range(2000000000) for j in range(2000000000) if False]")
    result = project.run_command(*IMPORT_BAZEL, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CPU, (2, 60)))
    assert result.status == 2
    assert "is limited to 10 s of CPU time" in result.err


@pytest.mark.parametrize("line_number", [1, 2])
def test_deeply_nested_journal_line_is_reported_as_damaged(project, line_number):
    project.run_list("a $ true", "--devices", "cpu")
    journal_path = project.latest / "journal.jsonl"
    lines = journal_path.read_text().splitlines(keepends=True)
    lines.insert(line_number - 1, '{"record":"note","text":' + nest_brackets(200_000) + "}\n")
    journal_path.write_text("".join(lines))
    assert project.run_command("compare", "latest", "latest").status != 0


def test_journal_line_above_the_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_JOURNAL_LINE_BYTES", MIB)
    (tmp_path / "journal").write_bytes(b"{}\n" + b" " * MIB + b"\n")
    with (tmp_path / "journal").open("rb") as file, pytest.raises(SetupError, match="limited to 1 MiB"):
        list(limits.read_journal_lines(file))


def test_entries_that_share_a_line_count_towards_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LIST_ENTRIES", 2)
    with pytest.raises(SetupError, match="limited to 2 entries"):
        parse_list("""th -lcutorch -e "cutorch.test({'a', 'b', 'c'})" """, "list", tmp_path)


def test_stream_without_a_size_is_read_only_up_to_the_limit():
    with pytest.raises(SetupError, match="limited to 1 MiB"):
        limits.read_input_file(Path("/dev/zero"), FileLimits("a stream", MIB))


@pytest.mark.parametrize("line_break", [b"\n", b"\r\n", b"\r"])
def test_line_limit_is_inclusive_for_each_line_break(tmp_path, line_break):
    path = tmp_path / "lines"
    two_lines = FileLimits("a file", MIB, max_lines=2)
    path.write_bytes((b"a" + line_break) * 2)
    assert limits.read_input_file(path, two_lines) == path.read_bytes()
    path.write_bytes(path.read_bytes() + b"a")
    with pytest.raises(SetupError, match="limited to 2 lines"):
        limits.read_input_file(path, two_lines)


def test_toml_at_the_limits_is_accepted_and_strings_and_comments_do_not_count(tmp_path):
    filler = "[{(" * 50 + "a." * 50 + "9" * 2000
    lines = [
        f"# it's {filler}",
        f'basic = "\\" {filler}"',
        f"literal = ['\\', '{filler}']",
        f'multiline = ["""\n"{filler}"""", "{filler}"]',
        f"multiline_literal = '''\n'{filler}'''",
        f"nested = {nest_brackets(32)}",
        "a." * 31 + "a = 1",
        f"floats = {[1.5] * 100}",
    ]
    (tmp_path / "input.toml").write_text("\n".join(lines))
    assert len(tomllib.loads(limits.read_toml_file(tmp_path / "input.toml").decode())) == 7


def test_csv_row_limit_applies_to_each_row_separately(tmp_path):
    long_names = [letter * 900_000 for letter in "ab"]
    (tmp_path / "input.csv").write_text("test,outcome\n" + "".join(f"{name},pass\n" for name in long_names))
    assert [row.test for row in read_table(tmp_path / "input.csv")] == long_names
