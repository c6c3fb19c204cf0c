import random
from pathlib import Path

import pytest

from faultcage.devices.vendors.registry import get_backend_names
from faultcage.lists.files import SHIPPED, read_list
from faultcage.lists.parser import MAX_LINE, parse_list
from faultcage.model.entries import EntryState
from faultcage.model.options import EntryOptions, allows_backend, format_options, parse_options
from faultcage.util.errors import SetupError

DEFAULT_CWD = Path(__file__).parent


def parse_text(text, cwd=DEFAULT_CWD):
    return parse_list(text, "l.txt", cwd)


@pytest.mark.parametrize(
    "line",
    [
        "add",
        '"add"',
        "th -lcutorch -e \"cutorch.test('add')\"",
        "th -l cutorch -e 'cutorch.test(\"add\")'",
        'th -lcutorch -e "cutorch.test(\\"add\\")"',
        "th  -lcutorch\t-e \"cutorch.test{'add'}\";",
        "th -lcutorch -e \"cutorch.test( { 'add', } );\"",
        "th -lcutorch -e \"cutorch.test 'add'\"",
        "th -lcutorch -e \"cutorch.test('^add$')\"",
        "th -e \"require 'cutorch'; cutorch.test('add')\"",
        "th -lcutorch -e \"cutorch.test('add')\" >> 'my log' 2>&1",
        "th -lcutorch -e \"cutorch.test('add')\" 2>/dev/null",
        "th -lcutorch -e \"cutorch.test('add')\" 2>&1 | tee -a log || true",
        "th -lcutorch -e \"cutorch.test('add')\"&>log",
        "time th -lcutorch \\\n  -e \"cutorch.test('add')\" || echo FAILED &\nwait\nexit 0\n",
        'set -e; set -x\necho "Running $HOME"\nadd',
        "#!/bin/bash\nset -euo pipefail\nset -x\n\n   add  ",
    ],
)
def test_equivalent_spellings_parse_to_the_same_entry(line):
    (entry,) = parse_text(line)
    assert (entry.kind, entry.target, entry.options, entry.state, entry.reason) == (
        "torch7", "add", EntryOptions(), EntryState.ACTIVE, ""
    )  # fmt: skip


def test_th_line_provides_names_seed_libraries_and_environment():
    entries = parse_text("A='x y' th -lcunn -lnn -e \"nn.testcuda({'a','b'}, 7)\" # why")
    options = EntryOptions(seed=7, env=(("A", "x y"),), lib="nn", call="testcuda", require=("cunn",))
    assert [(entry.target, entry.options, entry.reason) for entry in entries] == [
        ("a", options, "why"),
        ("b", options, "why"),
    ]


@pytest.mark.parametrize(
    ("line", "kind", "target", "state", "tentative"),
    [
        ("#cat", "torch7", "cat", EntryState.KNOWN_FAULT, False),
        ("##topk", "torch7", "topk", EntryState.HAZARD, False),
        ("# #topk", "torch7", "topk", EntryState.HAZARD, False),
        ("##topk: hangs the machine", "torch7", "topk", EntryState.HAZARD, True),
        ("##t/a.py hangs the machine", "python", "t/a.py", EntryState.HAZARD, False),
        ("## timeout 60 th -lcutorch -e \"cutorch.test('topk')\"", "torch7", "topk", EntryState.HAZARD, False),
        ("echo $ echo", "shell", "echo", EntryState.ACTIVE, False),
        ("# cat", "torch7", "cat", EntryState.KNOWN_FAULT, True),
        ("# th -lcutorch -e \"cutorch.test('cat')\"", "torch7", "cat", EntryState.KNOWN_FAULT, False),
        ("# [gpus=2] cat", "torch7", "cat", EntryState.KNOWN_FAULT, False),
        ("[gpus=2] #cat", "torch7", "cat", EntryState.KNOWN_FAULT, False),
        ("# t/a.py", "python", "t/a.py", EntryState.KNOWN_FAULT, False),
        ("# t/a.py::T::x[1, 2]  # why", "python", "t/a.py::T::x[1, 2]", EntryState.KNOWN_FAULT, False),
        ('#"t/a.py::T::x\\n # y"', "python", "t/a.py::T::x\n # y", EntryState.KNOWN_FAULT, False),
        ("# oob $ ./oob", "shell", "oob", EntryState.KNOWN_FAULT, False),
        ("t/*_test.py", "python", "t/*_test.py", EntryState.ACTIVE, False),
        ('"my test" $ true', "shell", "my test", EntryState.ACTIVE, False),
    ],
)
def test_line_syntax_determines_kind_target_and_state(line, kind, target, state, tentative):
    (entry,) = parse_text(line)
    assert (entry.kind, entry.target, entry.state, entry.is_tentative) == (kind, target, state, tentative)


@pytest.mark.parametrize(
    "line",
    ["# two words", "#####", "# ---", "# https://example.com/a.py", "# see a.py for more", "# and/or", "# [timeout=5]",
     "# [WIP] reductions", "# th is the interpreter", "# std::vector overflows", "# it costs 5 $ an hour"],
)  # fmt: skip
def test_prose_comment_produces_no_entry(line):
    assert parse_text(line) == []


def test_bare_name_is_a_directory_only_if_it_contains_python_tests(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\npython_files = check_*.py")
    for directory, file in (("checks", "check_a.py"), ("sort", "kernel.cu")):
        (tmp_path / directory).mkdir()
        (tmp_path / directory / file).touch()
    assert [entry.kind for entry in parse_text("checks\nsort", tmp_path)] == ["python", "torch7"]


def test_comment_reason_applies_to_one_entry():
    entries = parse_text("# the header\n\n# first line\n# second line\n#a  # trailing\nb\nc $ echo # the shell's")
    assert [entry.reason for entry in entries] == ["first line second line trailing", "", ""]
    assert entries[2].command == "echo # the shell's"


def test_default_options_are_replaced_by_a_later_line_and_overridden_by_an_entry():
    first, second, third = parse_text("[timeout=2m env.A=1]\na\n[env.B='] #' timeout=5] b\n[xfail]  # from here on\nc")
    assert first.options == EntryOptions(timeout=120, env=(("A", "1"),))
    assert second.options == EntryOptions(timeout=5, env=(("A", "1"), ("B", "] #")))
    assert third.options == EntryOptions(xfail=True)


def test_only_the_backend_option_on_a_known_fault_sets_fault_on():
    explicit, inherited = parse_text("#[backend=rocm] a\n[backend=rocm]\n#b")
    assert (explicit.fault_backends, explicit.options.backend) == (("rocm",), ())
    assert (inherited.fault_backends, inherited.options.backend) == ((), ("rocm",))
    assert [allows_backend(("gpu", "!rocm"), get_backend_names(name)) for name in ("cuda", "rocm", "cpu")] == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("[timout=5] a", "did you mean timeout"),
        ("##[alon] a", "did you mean alone"),
        ("# [rocm] a.py::test_a", "unknown option 'rocm'"),
        ("[timeout=0] a", "positive duration"),
        ("[timeout=nan] a", "positive duration"),
        ("[timeout = 5] a", "no space around"),
        ("[timeout=5 a", "no closing ]"),
        ("#[backend=rcom] a", "did you mean rocm"),
        ("[fail_regex='('] a $ true", "not a regular expression"),
        ("th -lcutorch -e \"cutorch.test('a')", "quote is not closed"),
        ("##th -lcutorch -e \"cutorch.test('a'\"", "expected a call"),
        ("th -lcutorch -e \"cutorch.test('$name')\"", "not expanded"),
        ("th -lcutorch -e \"cutorch.test('a')\" && reboot", "cannot understand '&& reboot'"),
        ("th -lcutorch -e \u201ccutorch.test('a')\u201d", "typographic"),
        ("/opt/th -lcutorch -e \"cutorch.test('a')\"", "--th /opt/th"),
        ("export A=1", "[env.NAME=value]"),
        ("add mul", "cannot understand"),
        ("my test $ true", "one word"),
        ("a $", "no command"),
        ("a $ nice th -lcutorch -e \"cutorch.test('a')\"", "th exits 0"),
        ("a $ test\xa01 = 2", "no-break space"),
        ("a\u200bdd", "U+200B"),
        pytest.param("a" * (MAX_LINE + 1), "longer than", id="overlong"),
    ],
)
def test_invalid_line_is_rejected_with_location_and_cause(line, cause):
    with pytest.raises(SetupError, match=r"^l\.txt:2: ") as error:
        parse_text(f"fine\n{line}")
    assert cause in str(error.value)


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_line_endings_bom_and_whitespace_do_not_change_the_entries(tmp_path, newline):
    original_text = read_list(SHIPPED / "all.txt")
    saved_path = tmp_path / "saved.txt"
    saved_path.write_bytes(newline.join(f"\t{line} " for line in original_text.splitlines()).encode("utf-8-sig"))
    assert parse_text(read_list(saved_path)) == parse_text(original_text)
    saved_path.write_bytes(original_text.encode("utf-16"))
    with pytest.raises(SetupError, match="save the list as UTF-8"):
        read_list(saved_path)


def test_random_text_is_parsed_or_raises_setup_error():
    tokens = ["#", " ", "[", "]", '"', "'", "\\", "$", "th -", "lx -e ", "x.test(", ")", "::", "a.py", "=", "gpus", "2"]
    random_generator, outcomes = random.Random(1), set()
    for _ in range(5_000):
        try:
            outcomes.add(
                len(
                    parse_text(
                        "".join(
                            random_generator.choices([*tokens, "/", "*", ">", "\n"], k=random_generator.randint(1, 9))
                        )
                    )
                )
                > 0
            )
        except SetupError:
            outcomes.add("refused")
    assert outcomes == {True, False, "refused"}


def test_options_round_trip_through_their_journal_format():
    random_generator = random.Random(2)
    for _ in range(500):
        first, second, third = (
            "".join(random_generator.choices("ab ]'\"\\#=é", k=random_generator.randint(1, 6))) for _ in range(3)
        )
        options = EntryOptions(
            name=first,
            env=(("K", second),),
            args=(first, third),
            lock=(second,),
            timeout=random_generator.choice([None, 0.25, 100.0]),
            gpus=random_generator.choice([None, 0, 2]),
            shards=(("", 2), ("cpu", 3)),
            pass_regex=("a b", "c"),
            alone=True,
        )
        assert parse_options(format_options(options)) == options
        assert parse_text(f"[{format_options(options)}] x")[0].options == options
