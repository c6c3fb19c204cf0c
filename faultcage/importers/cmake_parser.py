"""Parsing a CMake script into commands, with the comments that belong to each command and argument."""

import re
from dataclasses import dataclass, field

_TOKEN = re.compile(
    r"""\#\[(?P<comment_level>=*)\[(?P<block_comment>.*?)(?:\](?P=comment_level)\]|\Z) | \#(?P<line_comment>[^\n]*)
    | \[(?P<argument_level>=*)\[(?P<bracketed>.*?)(?:\](?P=argument_level)\]|\Z) | "(?P<quoted>(?:[^"\\]|\\.)*+)"
    | (?P<unquoted>(?:[^\s()#"\\]|\\.)++) | [()\n]""",
    re.S | re.X,
)


@dataclass
class CMakeCommand:
    #: In lower case.
    name: str
    line_number: int
    #: The comment above the command or at the end of its line.
    comment: str
    arguments: list[str] = field(default_factory=list)
    #: The comment above or after each argument, by the argument's index.
    argument_comments: dict[int, str] = field(default_factory=dict)


def parse_commands(source: str) -> list[CMakeCommand]:
    """Return the commands of the CMake script `source`, in order."""
    parser = _Parser()
    for token in _TOKEN.finditer(source):
        parser.consume_token(token)
    return parser.commands


class _Parser:
    def __init__(self) -> None:
        self.commands: list[CMakeCommand] = []
        #: The comment lines directly above the current position.
        self._pending_comments: list[str] = []
        self._line_number = 1
        self._parenthesis_depth = 0
        self._line_has_code = False
        self._line_has_comment = False

    def consume_token(self, token: re.Match[str]) -> None:
        """Update the commands with `token`, the next match of `_TOKEN`."""
        text = token[0]
        if text.startswith("#"):
            comment = token["block_comment"] or token["line_comment"] or ""
            self._add_comment(comment.strip("# \t\n"))
        elif text == "\n":
            self._end_line()
        elif text in ("(", ")"):
            self._parenthesis_depth += text.count("(") - text.count(")")
            self._line_has_code = bool(self.commands)
        else:
            self._add_name_or_argument(token["unquoted"] or token["quoted"] or token["bracketed"] or "")
        self._line_number += text.count("\n")

    def _add_comment(self, comment: str) -> None:
        """Attach `comment` to the code on its line or, if there is none, keep it for the next line."""
        self._line_has_comment = True
        if self._line_has_code:
            command = self.commands[-1]
            # In list(REMOVE_ITEM VARIABLE ITEM...), the items start at the third argument.
            if self._parenthesis_depth and len(command.arguments) > 2:
                command.argument_comments[len(command.arguments) - 1] = comment
            else:
                command.comment = comment
        elif re.fullmatch(r"\w+\(.*\)", comment) and comment[:4].islower():
            # Commented-out code is not an explanation.
            self._pending_comments.clear()
        else:
            self._pending_comments.append(comment)

    def _end_line(self) -> None:
        if self._line_has_code or not self._line_has_comment:
            self._pending_comments.clear()
        self._line_has_code = False
        self._line_has_comment = False

    def _add_name_or_argument(self, text: str) -> None:
        """Add `text` as an argument if it is inside parentheses, and otherwise as the name of a new command."""
        comment = " ".join(self._pending_comments).strip()
        if self._parenthesis_depth and self.commands:
            command = self.commands[-1]
            command.argument_comments[len(command.arguments)] = comment
            command.arguments.append(text)
        else:
            self.commands.append(CMakeCommand(text.lower(), self._line_number, comment))
        self._pending_comments.clear()
        self._line_has_code = True
