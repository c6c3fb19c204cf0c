"""The expressions of -k and -m: keywords combined with `and`, `or`, `not` and parentheses."""

import re
from collections.abc import Callable

_TOKEN = re.compile(r"[()]|[^\s()]+")
_MAX_DEPTH = 100
_END_TOKEN = ""


def evaluate_expression(expression: str, find_matches: Callable[[str], set[int]], all_indexes: set[int]) -> set[int]:
    """Return the members of `all_indexes` that satisfy `expression`. Raise ValueError for a syntax error.

    `find_matches` returns the indexes that match one keyword.
    """
    return _Evaluator(expression, find_matches, all_indexes).evaluate_expression()


class _Evaluator:
    """A recursive-descent parser that evaluates an expression as it reads it."""

    def __init__(self, expression: str, find_matches: Callable[[str], set[int]], all_indexes: set[int]) -> None:
        #: The unread tokens, with the next one last.
        self._tokens = [_END_TOKEN, *reversed(_TOKEN.findall(expression))]
        self._find_matches = find_matches
        self._all_indexes = all_indexes

    def evaluate_expression(self) -> set[int]:
        indexes = self._evaluate_disjunction(depth=0)
        if self._tokens[-1] != _END_TOKEN:
            raise self._create_syntax_error("'and' or 'or'")
        return indexes

    def _evaluate_disjunction(self, depth: int) -> set[int]:
        indexes = self._evaluate_conjunction(depth)
        while self._accept_token("or"):
            indexes |= self._evaluate_conjunction(depth)
        return indexes

    def _evaluate_conjunction(self, depth: int) -> set[int]:
        terms = [self._evaluate_term(depth)]
        while self._accept_token("and"):
            terms.append(self._evaluate_term(depth))
        included_sets = [indexes for indexes, is_negated in terms if not is_negated] or [self._all_indexes]
        # Subtracting a negated term is cheaper than computing its complement.
        excluded_sets = [indexes for indexes, is_negated in terms if is_negated]
        return set.intersection(*included_sets).difference(*excluded_sets)

    def _evaluate_term(self, depth: int) -> tuple[set[int], bool]:
        """Return the indexes that match the next keyword or parenthesized expression, and whether it is negated."""
        is_negated = False
        while self._accept_token("not"):
            is_negated = not is_negated
        if self._accept_token("("):
            if depth == _MAX_DEPTH:
                raise ValueError(f"may nest at most {_MAX_DEPTH} parentheses")
            indexes = self._evaluate_disjunction(depth + 1)
            if not self._accept_token(")"):
                raise self._create_syntax_error("'and', 'or' or ')'")
            return indexes, is_negated
        if self._tokens[-1] in (_END_TOKEN, ")", "and", "or"):
            raise self._create_syntax_error("a keyword")
        return self._find_matches(self._tokens.pop()), is_negated

    def _accept_token(self, token: str) -> bool:
        """Consume the next token and return True if it is `token`."""
        if self._tokens[-1] != token:
            return False
        self._tokens.pop()
        return True

    def _create_syntax_error(self, expected: str) -> ValueError:
        next_token = self._tokens[-1]
        if next_token == _END_TOKEN:
            return ValueError(f"needs {expected} at its end")
        return ValueError(f"needs {expected} before {next_token!r}")
