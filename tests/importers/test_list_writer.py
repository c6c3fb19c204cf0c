import random
from dataclasses import replace

import pytest

from faultcage.lists.parser import parse_list
from faultcage.lists.writer import format_entry, format_list, format_prose
from faultcage.model.entries import Entry, EntryState
from faultcage.model.options import EntryOptions

FRAGMENTS = [
    "a",
    "th",
    "-l",
    " ",
    " ",
    "#",
    "$",
    " $ ",
    '"',
    "'",
    "[",
    "]",
    "\\",
    "=",
    "::",
    ".py",
    "/",
    "*",
    "é",
    "set",
]


def generate_text(rng, fragments=FRAGMENTS):
    return "".join(rng.choices(fragments, k=rng.randint(1, 6))).strip() or "x"


def generate_entry(rng):
    kind = rng.choice(["torch7", "python", "shell"])
    options = EntryOptions(
        name=rng.choice(["", generate_text(rng)]),
        timeout=rng.choice([None, 1.5, 1.5]),
        env=tuple((name, rng.choice(["", "1", generate_text(rng)])) for name in "AB"[: rng.randint(0, 2)]),
        dir=rng.choice(["", "", "a b"]),
        backend=rng.choice([(), (), ("!cpu",)]),
        args=tuple(generate_text(rng) for _ in range(rng.randint(0, 2))),
        skip_code=rng.choice([77, 77, None, 0]),
    )
    target = {
        "shell": generate_text(rng, [*FRAGMENTS, "\n"]),
        "python": "t/"
        + generate_text(rng)
        + ".py"
        + rng.choice(["", "::A::" + generate_text(rng, [*FRAGMENTS, "\n"])]),
        "torch7": generate_text(rng, [fragment for fragment in FRAGMENTS if fragment not in ("/", ".py")]),
    }[kind]
    state = rng.choice(list(EntryState))
    command = ""
    if kind == "shell":
        command = generate_text(rng)
    reason = rng.choice(["", "FIXME(a): https://example.org/1#c-2"])
    fault_on = ()
    if state is not EntryState.ACTIVE:
        fault_on = rng.choice([(), ("rocm",)])
    return Entry(
        kind,
        target,
        options,
        command=command,
        state=state,
        reason=reason,
        fault_backends=fault_on,
    )


def test_formatted_entries_round_trip_through_the_parser(tmp_path):
    rng = random.Random(1)
    entries = [generate_entry(rng) for _ in range(3000)]
    parsed_entries = parse_list("\n".join(format_list(entries)), "list", tmp_path)
    assert len(parsed_entries) == len(entries)
    for entry, parsed_entry in zip(entries, parsed_entries, strict=True):
        assert replace(parsed_entry, line_number=0, is_literal=False, is_bare_name=False) == entry


def test_formatted_prose_is_never_parsed_as_a_known_fault(tmp_path):
    rng = random.Random(2)
    for prose in (generate_text(rng) + rng.choice(["", " " + generate_text(rng)]) for _ in range(10_000)):
        assert parse_list(format_prose(prose), "list", tmp_path) == [], prose


def test_adjacent_entries_with_common_options_share_a_defaults_line():
    options = EntryOptions(dir="build", env=(("A", "1"),))
    entries = [Entry("shell", "a", options, "./a"), Entry("shell", "b", replace(options, alone=True), "./b")]
    assert list(format_list(entries)) == ["", "[env.A=1 dir=build]", "a $ ./a", "[alone] b $ ./b"]


def test_command_with_a_line_break_is_rejected():
    with pytest.raises(ValueError, match="line break"):
        format_entry(Entry("shell", "a", command="true\nfalse"))
