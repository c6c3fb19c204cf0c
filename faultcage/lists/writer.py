"""Formatting entries as the lines of a list."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby

from faultcage.adapters.registry import get_entry_parser
from faultcage.lists.parser import MAX_LINE
from faultcage.model.entries import Entry, EntryState
from faultcage.model.options import DEFAULT_ENTRY_OPTIONS, EntryOptions, format_options
from faultcage.model.schema import get_field, replace_fields, to_mapping

_STATE_PREFIXES = {EntryState.ACTIVE: "", EntryState.KNOWN_FAULT: "#", EntryState.HAZARD: "##"}
#: After `# `, text that the parser would take for a known fault, or drop.
_NOT_PROSE = re.compile(r"""\S+( \$( |$)| #|$)|(\S*/)?th |["\[]|\w+=|.*\.py( #|$)""")


def format_list(entries: Iterable[Entry]) -> Iterator[str]:
    """Yield the lines that give `entries`, in order. Options that adjacent entries share go on a defaults line."""
    current_defaults = DEFAULT_ENTRY_OPTIONS
    for _, adjacent_entries in groupby(entries, _get_required_defaults):
        group = list(adjacent_entries)
        if (defaults := _find_shared_defaults(group)) != current_defaults:
            current_defaults = defaults
            yield from ("", _validate_line(f"[{format_options(defaults)}]", group[0]))
        for entry in group:
            yield format_entry(entry, defaults)


def format_entry(entry: Entry, defaults: EntryOptions = DEFAULT_ENTRY_OPTIONS) -> str:
    """Return the line for `entry`, with its reason, under `defaults`. Raise ValueError if no line can express it."""
    inherited_names = [name for name, value in to_mapping(entry.options).items() if value == get_field(defaults, name)]
    own_options = replace_fields(
        entry.options, {name: get_field(DEFAULT_ENTRY_OPTIONS, name) for name in inherited_names}
    )
    own_options = replace(own_options, env=tuple(pair for pair in own_options.env if pair not in defaults.env))
    if entry.state is not EntryState.ACTIVE:
        if own_options.backend:
            raise ValueError(f"{entry.target}: a known fault takes the backends that it runs on from a defaults line")
        own_options = replace(own_options, backend=entry.fault_backends)
    kind = get_entry_parser(entry.kind)
    line = _STATE_PREFIXES[entry.state]
    if options_text := format_options(own_options):
        line += f"[{options_text}] "
    line += kind.format_entry(entry)
    reason = " ".join(entry.reason.split()).lstrip("# ")
    if not reason:
        return _validate_line(line, entry)
    if kind.has_commands:  # a comment behind a command would be part of it
        return f"{format_prose(reason)}\n{_validate_line(line, entry)}"
    return _validate_line(f"{line}  # {reason}", entry)


def format_prose(text: str) -> str:
    """Return `text` as a comment that the parser cannot read as a known fault."""
    text = " ".join(text.split()).lstrip("# ")[: MAX_LINE // 2]
    if "::" in text or _NOT_PROSE.match(text):
        # With words in front and a bracket behind, the parser cannot take it for a name, a path or a command.
        return f"# Note that ({text})"
    return f"# {text}"


def _get_required_defaults(entry: Entry) -> EntryOptions:
    """Return the options of `entry` that belong on a defaults line."""
    defaults = EntryOptions(dir=entry.options.dir, skip_code=entry.options.skip_code)
    if entry.state is EntryState.ACTIVE:
        return defaults
    # A backend on a commented line says where the test faults, so where it runs has to come from the defaults.
    return replace(defaults, backend=entry.options.backend)


def _find_shared_defaults(group: list[Entry]) -> EntryOptions:
    """Return the options for the defaults line above the entries in `group`."""
    required_defaults, first_options = _get_required_defaults(group[0]), group[0].options
    if len(group) == 1:
        return EntryOptions(backend=required_defaults.backend)
    env = set(first_options.env).intersection(*(entry.options.env for entry in group))
    defaults = replace(required_defaults, env=tuple(sorted(env)))
    if all(entry.options.timeout == first_options.timeout for entry in group):
        return replace(defaults, timeout=first_options.timeout)
    return defaults


def _validate_line(line: str, entry: Entry) -> str:
    """Return `line`, or raise ValueError that names `entry` if a list cannot hold it."""
    if re.search(r"[\r\n\0]", line):
        raise ValueError(f"{entry.target}: a list cannot hold a line break in a command or an option")
    if len(line) > MAX_LINE:
        raise ValueError(f"{entry.target}: a line of a list holds at most {MAX_LINE:,} characters")
    return line
