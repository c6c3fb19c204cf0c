"""The parsed form of one line of a list."""

import json
import re
from dataclasses import dataclass, field
from enum import StrEnum

from faultcage.model.options import DEFAULT_ENTRY_OPTIONS, EntryOptions

JSON_STRING = r'"(?:[^"\\]|\\.)*+"'
_ID_WITHOUT_FILE = re.compile(r"\w[\w/]*(?:\.\w[\w/]*)+(?<!\.py)|[\w.]+\[.*\]")
_COMMENT_MARKER = re.compile(r"\s#+")


class EntryState(StrEnum):
    ACTIVE = "active"
    KNOWN_FAULT = "known_fault"
    HAZARD = "hazard"


@dataclass(slots=True)
class Entry:
    #: The name of its entry parser in `adapters.registry`.
    kind: str
    #: A test name, a path, a glob or a command's name. Empty for an entire Torch7 library.
    target: str
    options: EntryOptions = DEFAULT_ENTRY_OPTIONS
    command: str = ""
    state: EntryState = EntryState.ACTIVE
    #: The trailing comment.
    reason: str = ""
    #: The line number in the concatenation of all lists.
    line_number: int = 0
    #: The target was a JSON string, so it is not a glob.
    is_literal: bool = False
    #: False for a commented entry that may be a heading or prose: it has a space after its # and no options of its own.
    is_explicit: bool = field(default=True, compare=False, kw_only=True)
    #: The line is `# name` or `# file::id and more text`: a known fault if exactly that test exists, else a comment.
    is_tentative: bool = False
    #: The line is a commented name, and neither it nor the defaults specify a library.
    is_bare_name: bool = False
    #: The line is `#name and more text`, which is also tentative. `reason` holds the entire comment.
    has_trailing_text: bool = False
    #: The backends on which a commented entry is a known fault; empty for all.
    fault_backends: tuple[str, ...] = ()
    #: The target has a `*` and no `::`, and matches files or directories, even if it also matches test names.
    is_glob: bool = field(default=False, compare=False)
    #: The path of its list, and the number of lines in the preceding lists. None for a path on the command line.
    origin: tuple[str, int] | None = field(default=("", 0), compare=False)

    @property
    def source_location(self) -> str:
        """The entry's `file:line`, for messages."""
        if self.origin is None:
            return "the command line"
        list_path, preceding_line_count = self.origin
        return f"{list_path}:{self.line_number - preceding_line_count}"


def split_reason(text: str) -> tuple[str, str]:
    """Split `text` into the entry and its trailing comment."""
    entry_text, *comments = _COMMENT_MARKER.split(text, 1)
    return entry_text.strip(), "".join(comments).strip()


def is_fileless_id(target: str) -> bool:
    """Return True if `target` is a test id without a file: `Suite.Case`, `module.Class.test` or `test[parameters]`."""
    return bool(_ID_WITHOUT_FILE.fullmatch(target))


def quote_name(name: str) -> str:
    """Return `name` as a JSON string, which a list reads literally."""
    return json.dumps(name, ensure_ascii=not name.isprintable())


def unquote_name(name: str) -> str:
    """Return `name`, decoded if it is a JSON string. Raise ValueError if it is invalid or empty."""
    if name.startswith('"'):
        try:
            name = json.loads(name)
        except ValueError:
            raise ValueError(f"{name} is not a JSON string") from None
    if re.search("[\ud800-\udfff]", name):
        raise ValueError("the name holds half of a surrogate pair")
    if not name:
        raise ValueError("the name is empty")
    return name
