"""Splitting shell source into simple commands. Source that is not valid gives some commands, and never an error."""

import glob
import re
from dataclasses import dataclass, field

_HERE_DOCUMENT = re.compile(r"""(?<!<)<<-?[ \t]*['"\\]?([A-Za-z_]\w*)['"]?(?P<rest>.*\n)(?:.*\n)*?\t*\1$""", re.M)
_COMMON_TOKENS = r"""
    (?P<continuation>\\\n) | (?P<escape>\\.) | (?P<quote>") | (?P<backtick>`) | (?P<substitution>\$\()
    | (?P<parameter>\$(?:\{[^}]*+\}|\w+|[@*#?$!-]))
"""
_QUOTED_TOKEN = re.compile(rf"""{_COMMON_TOKENS} | (?P<literal>[^"`$\\]+|.)""", re.S | re.X)
_UNQUOTED_TOKEN = re.compile(
    rf"""{_COMMON_TOKENS} | '(?P<literal>[^']*+)' | (?P<process_substitution>[<>]\() | (?P<space>[ \t]+)
    | (?P<comment>(?<![^\s;&|(])\#[^\n]*) | (?P<redirection>(?:\d?[<>]++[&|]?|&>+)[ \t]*)
    | (?P<operator>\|[|&]?|&&?|;;?|\n) | (?P<parenthesis>[()]) | (?P<wildcard>~|\{{[^\s{{}}]++\}})
    | (?P<plain>\w+|.)""",
    re.S | re.X,
)
_STATUS_PARAMETER = re.compile(r"\$\{?\?")
#: Marks a word that is the target of a redirection.
_REDIRECTION_PREFIX = "\0"


@dataclass(eq=False)
class Command:
    """A simple command, with any keywords before it. A parenthesis counts as a keyword."""

    #: Each word as an `fnmatch` pattern, in which `*` stands for an expansion.
    words: list[str] = field(default_factory=list)
    #: The operator after it, with ";" for a line break.
    operator: str = ";"
    previous: Command | None = None
    following: Command | None = None
    #: The command whose word contains it, if it is inside a substitution.
    enclosing: Command | None = None
    has_redirection: bool = False
    reads_status: bool = False
    reads_pipeline_statuses: bool = False


@dataclass
class _CommandList:
    """The parser's state in the whole source, or in one substitution."""

    command: Command
    closing_token: str = ""
    word: str | None = None
    is_in_quotes: bool = False
    parenthesis_depth: int = 0


def parse_commands(source: str) -> list[Command]:
    """Return the simple commands in `source`, including those inside substitutions."""
    return _Parser().parse_source(_HERE_DOCUMENT.sub(r"\g<rest>", source))


class _Parser:
    def __init__(self) -> None:
        self._commands: list[Command] = []
        self._lists = [_CommandList(Command())]

    def parse_source(self, source: str) -> list[Command]:
        position = 0
        while position < len(source):
            token_pattern = _QUOTED_TOKEN if self._lists[-1].is_in_quotes else _UNQUOTED_TOKEN
            token = token_pattern.match(source, position)
            assert token and token.lastgroup
            self._handle_token(token.lastgroup, token[token.lastgroup])
            position = token.end()
        self._end_command(";")
        return self._commands

    def _handle_token(self, token_type: str, text: str) -> None:
        current = self._lists[-1]
        match token_type:
            case "plain":
                self._extend_word(text)
            case "literal":
                self._extend_word(glob.escape(text))
            case "escape" | "wildcard":
                self._extend_word("*")
            case "parameter":
                current.command.reads_status |= bool(_STATUS_PARAMETER.match(text))
                current.command.reads_pipeline_statuses |= "PIPESTATUS" in text
                self._extend_word("*")
            case "quote":
                current.is_in_quotes = not current.is_in_quotes
                self._extend_word("")
            case "space":
                self._end_word()
            case "redirection":
                self._end_word()
                current.command.has_redirection = True
                self._extend_word(_REDIRECTION_PREFIX)
            case "operator":
                self._end_command(text.replace("\n", ";").replace("|&", "|"))
            case "backtick" | "parenthesis" if text == current.closing_token and not current.parenthesis_depth:
                self._end_substitution()
            case "backtick":
                self._start_substitution("`")
            case "substitution" | "process_substitution":
                self._start_substitution(")")
            case "parenthesis":
                self._handle_parenthesis(text)

    def _handle_parenthesis(self, parenthesis: str) -> None:
        current = self._lists[-1]
        self._end_word()
        if parenthesis == "(":
            current.parenthesis_depth += 1
        elif current.parenthesis_depth:
            current.parenthesis_depth -= 1
            self._end_command(";")
        else:  # It ends a pattern of `case`.
            current.command.words.clear()
            return
        current.command.words.append(parenthesis)

    def _start_substitution(self, closing_token: str) -> None:
        self._extend_word("*")
        self._lists.append(_CommandList(Command(enclosing=self._lists[-1].command), closing_token))

    def _end_substitution(self) -> None:
        self._end_command(";")
        inner_command = self._lists.pop().command.previous
        outer_command = self._lists[-1].command
        # The first command of a substitution, such as `$(( $? - 128 ))`, sees the status from before it.
        while inner_command:
            outer_command.reads_status |= inner_command.reads_status and not inner_command.previous
            inner_command = inner_command.previous

    def _extend_word(self, pattern: str) -> None:
        current = self._lists[-1]
        current.word = (current.word or "") + pattern

    def _end_word(self) -> None:
        current = self._lists[-1]
        if current.word is not None and not current.word.startswith(_REDIRECTION_PREFIX):
            current.command.words.append(current.word)
        current.word = None

    def _end_command(self, operator: str) -> None:
        self._end_word()
        command = self._lists[-1].command
        if not command.words:
            return
        command.operator = operator
        if command.previous:
            command.previous.following = command
        self._commands.append(command)
        self._lists[-1].command = Command(previous=command, enclosing=command.enclosing)
