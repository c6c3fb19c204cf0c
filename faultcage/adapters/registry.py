"""Every test framework, by the name that entries and journals store. Each is imported when it is first needed."""

from collections.abc import Iterator
from functools import cache
from importlib import import_module

from faultcage.adapters.entry_parser import EntryLine, EntryParser, ParseContext, format_target
from faultcage.adapters.interface import FrameworkAdapter, RunContext
from faultcage.model.entries import Entry

#: The module that defines each framework's `PARSER`. A list line is offered to the parsers in this order.
_PARSER_MODULES = {
    "shell": "faultcage.adapters.shell",
    "catch2": "faultcage.adapters.native.catch2",
    "googletest": "faultcage.adapters.native.googletest",
    "python": "faultcage.adapters.python.entries",
    "torch7": "faultcage.adapters.torch7.entries",
}


class _NullEntryParser(EntryParser):
    """The parser for entries and rows that belong to no framework, such as a unittest id without its file."""

    def parse_entries(self, line: EntryLine, context: ParseContext) -> list[Entry] | None:
        return None

    def format_entry(self, entry: Entry) -> str:
        return format_target(entry)

    def create_adapter(self, context: RunContext) -> FrameworkAdapter:
        raise LookupError("a test that belongs to no known framework cannot be run")


@cache
def get_entry_parser(name: str) -> EntryParser:
    """Return the parser of the framework `name`, or a parser that accepts no line if there is no such framework."""
    if name not in _PARSER_MODULES:
        return _NullEntryParser()
    parser: EntryParser = import_module(_PARSER_MODULES[name]).PARSER
    return parser


def iterate_entry_parsers() -> Iterator[EntryParser]:
    return map(get_entry_parser, _PARSER_MODULES)


class AdapterCache(dict[str, FrameworkAdapter]):
    """The adapters of one run by framework name, each created on first use."""

    def __init__(self, context: RunContext) -> None:
        self._context = context

    def __missing__(self, framework_name: str) -> FrameworkAdapter:
        adapter = get_entry_parser(framework_name).create_adapter(self._context)
        return self.setdefault(framework_name, adapter)
