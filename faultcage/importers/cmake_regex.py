"""Translating CMake's regular expressions to Python's, for a search with `re.DOTALL`.

CMake has no counted repeats and no classes such as `\\d`. A backslash makes the next character literal, except between
square brackets, where it is an ordinary character. `^` and `$` match only at the ends of the whole text.
"""

import re
from typing import NamedTuple

_ATOM = re.compile(r"\\(?P<escaped>.)|\[(?P<negated>\^?+)(?P<members>.[^\]]*)\]|.", re.S)
_ANCHORS = {"^": r"\A", "$": r"\Z"}
_MAX_GROUP_DEPTH = 32


def translate_regex(pattern: str) -> str:
    """Return the CMake `pattern` as one printable line in Python's syntax. Raise ValueError if CMake rejects it."""
    parser = _RegexParser(pattern)
    translation = parser.parse_alternatives(depth=0)
    if parser.position < len(pattern):
        raise ValueError("a ) has no matching (")
    return translation.regex


def escape_literal(text: str) -> str:
    """Return a printable Python regular expression that matches `text` literally."""
    return "".join(map(_escape_character, text))


def _escape_character(character: str) -> str:
    if character in "\\.^$*+?{}[]|()":
        return f"\\{character}"
    if character.isprintable():
        return character
    return ascii(character)[1:-1]


class _Translation(NamedTuple):
    """One part of a pattern, in Python's syntax."""

    regex: str
    #: True if every match contains at least one character.
    has_width: bool


class _RegexParser:
    """A recursive-descent parser. In each method, `depth` is the number of enclosing groups."""

    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self.position = 0

    def parse_alternatives(self, depth: int) -> _Translation:
        """Parse branches that are separated by `|`."""
        branches = [self._parse_branch(depth)]
        while self._consume_one_of("|"):
            branches.append(self._parse_branch(depth))
        regex = "|".join(branch.regex for branch in branches)
        return _Translation(regex, all(branch.has_width for branch in branches))

    def _parse_branch(self, depth: int) -> _Translation:
        """Parse quantified atoms up to the next `|` or `)`."""
        pieces = []
        while self.position < len(self._pattern) and self._pattern[self.position] not in "|)":
            pieces.append(self._parse_quantified_atom(depth))
        regex = "".join(piece.regex for piece in pieces)
        return _Translation(regex, any(piece.has_width for piece in pieces))

    def _parse_quantified_atom(self, depth: int) -> _Translation:
        """Parse an atom and the optional `*`, `+` or `?` that follows it."""
        atom = self._parse_atom(depth)
        quantifier = self._consume_one_of("*+?")
        if not quantifier:
            return atom
        if atom.has_width:
            return _Translation(atom.regex + quantifier, has_width=quantifier == "+")
        if quantifier != "?":
            raise ValueError(f"the operand of {quantifier} could be empty")
        return _Translation(f"(?:{atom.regex})?", has_width=False)

    def _parse_atom(self, depth: int) -> _Translation:
        """Parse a character class, a group, an anchor or one character."""
        match = _ATOM.match(self._pattern, self.position)
        assert match
        self.position = match.end()
        token = match[0]
        if match["members"]:
            return _Translation(f"[{match['negated']}{_translate_class_members(match['members'])}]", has_width=True)
        if token == "(" and depth < _MAX_GROUP_DEPTH:
            group = self.parse_alternatives(depth + 1)
            if self._consume_one_of(")"):
                return _Translation(f"({group.regex})", group.has_width)
        if token in "(*+?[\\":
            raise ValueError(f"unexpected {token}")
        if token in _ANCHORS:
            return _Translation(_ANCHORS[token], has_width=False)
        if token == ".":
            return _Translation(token, has_width=True)
        return _Translation(escape_literal(match["escaped"] or token), has_width=True)

    def _consume_one_of(self, characters: str) -> str:
        """Consume and return the next character if it is in `characters`. Otherwise return an empty string."""
        character = self._pattern[self.position : self.position + 1]
        if not character or character not in characters:
            return ""
        self.position += 1
        return character


def _translate_class_members(members: str) -> str:
    """Translate `members`, the text between the brackets of a character class."""
    parts = [_escape_class_member(members[0])]
    position = 1
    while position < len(members):
        is_range = members[position] == "-" and position + 1 < len(members)
        if not is_range:
            parts.append(_escape_class_member(members[position]))
            position += 1
            continue
        # A range starts at the character before the dash, even if that character ended another range.
        first, last = members[position - 1], members[position + 1]
        if ord(first) > ord(last) + 1:
            raise ValueError(f"the range {first}-{last} is reversed")
        if first < last:
            if parts[-1] == _escape_class_member(first):
                parts.pop()
            parts.append(f"{_escape_class_member(first)}-{_escape_class_member(last)}")
        position += 2
    return "".join(parts)


def _escape_class_member(character: str) -> str:
    if character in "-&~":
        return f"\\{character}"
    return _escape_character(character)
