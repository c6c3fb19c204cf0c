"""Wildcard search over test names, indexed so that it scales to many patterns and many names."""

import os
import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from difflib import SequenceMatcher, get_close_matches
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import NamedTuple

_COMPONENT_SEPARATOR = re.compile(r"::|/|\[")
_TOKEN = re.compile(r"[^\W_]+")
#: In a fragment, marks an end that must coincide with the start or end of a token.
_TOKEN_BOUNDARY = "\n"
#: Up to this number of searches, scanning every name is faster than building the index.
_MAX_UNINDEXED_SEARCH_COUNT = 10
#: Scanning this number of candidates is faster than narrowing them further.
_SMALL_CANDIDATE_COUNT = 100
_FRAGMENT_CACHE_SIZE = 256
_MAX_SUGGESTION_TOKEN_COUNT = 20


def normalize_name(name: str) -> str:
    """Return `name` as results spell it, without the leading `./` or trailing `/` that shell completion adds."""
    path, separator, remainder = name.partition("::")
    if path.startswith("./") or path.endswith("/"):
        return os.path.normpath(path) + separator + remainder
    return name


def iterate_enclosing_names(name: str) -> Iterator[str]:
    """Yield `name`, then the names of the directories, file, class and parametrized function that contain the test."""
    yield name
    for separator in _COMPONENT_SEPARATOR.finditer(name):
        yield name[: separator.start()]


def find_entry_name(case_name: str, entry_names: Container[str]) -> str | None:
    """Return the one of `entry_names` that `case_name` starts with, followed by `::`, or None if there is none."""
    name = case_name
    while name := name.rpartition("::")[0]:
        if name in entry_names:
            return name
    return None


def find_full_names(short_name: str, test_names: Iterable[str]) -> list[str]:
    """Return the `test_names`, and the names that enclose them, whose last components are `short_name`.

    If `short_name` is itself one of those names, return only that.
    """
    suffixes = (f"::{short_name}", f"/{short_name}")
    full_names: dict[str, None] = {}
    for test_name in test_names:
        if short_name not in test_name:
            continue
        for name in iterate_enclosing_names(test_name):
            if name == short_name:
                return [name]
            if name.endswith(suffixes):
                full_names[name] = None
    return list(full_names)


class _Vocabulary(NamedTuple):
    """All the tokens of an index as one string, so that `str.find` can search them for a fragment."""

    #: The tokens, with `_TOKEN_BOUNDARY` before and after each.
    text: str
    #: The offset in `text` of the boundary before each token.
    offsets: list[int]
    #: For each token, the indexes of the names that contain it.
    name_indexes: list[list[int]]


class NameIndex:
    """An inverted index from alphanumeric tokens to `names`. Searches return indexes into `names`."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self._search_count = 0
        self._find_fragment = lru_cache(_FRAGMENT_CACHE_SIZE)(self._find_fragment_uncached)

    def find_matching(self, pattern: str, anchored: bool = True) -> list[int]:
        """Return the names that `pattern` matches, entirely or up to a `::`, `/` or `[`.

        Only `*` is a wildcard, and a name that equals `pattern` takes precedence. Unless `anchored`, a match may also
        start after any `::`.
        """
        if exact_indexes := self._indexes_by_starred_name.get(pattern):
            return exact_indexes
        candidate_indexes = self._find_candidates(pattern, ends_at_boundaries=True)
        if not candidate_indexes:
            return []
        regex = _compile_wildcard_pattern(pattern, anchored)
        return [index for index in candidate_indexes if regex.match(self.names[index])]

    def find_containing(self, text: str) -> list[int]:
        """Return the names that contain `text`, in which `*` is a wildcard."""
        if "*" in text:
            return self.find_matching(f"*{text}*")
        return self._find_candidates(text, ends_at_boundaries=False)

    def suggest_keywords(self, text: str) -> list[str]:
        """Return the tokens of the names that resemble a token of `text`."""
        suggestions = []
        for token in _TOKEN.findall(text)[:_MAX_SUGGESTION_TOKEN_COUNT]:
            suggestions += get_close_matches(token, self._indexes_by_token, n=3, cutoff=0.7)
        return suggestions

    def suggest_names(self, text: str) -> list[str]:
        """Return up to three names that resemble `text`, most similar first."""
        shared_token_counts: Counter[int] = Counter()
        for token in _TOKEN.findall(text)[:_MAX_SUGGESTION_TOKEN_COUNT]:
            similar_tokens = [token]
            if token not in self._indexes_by_token:
                similar_tokens = self.suggest_keywords(token)
            for similar_token in similar_tokens:
                shared_token_counts.update(set(self._indexes_by_token[similar_token]))
        top_counts = shared_token_counts.most_common(_SMALL_CANDIDATE_COUNT)
        candidates = dict.fromkeys(self.names[index] for index, _ in top_counts)
        return sorted(candidates, key=lambda name: -SequenceMatcher(None, text[-300:], name[-300:]).ratio())[:3]

    def _find_candidates(self, pattern: str, ends_at_boundaries: bool) -> list[int]:
        """Return the names that contain each literal segment of `pattern`, in any order.

        With `ends_at_boundaries`, both ends of `pattern` are known to be token boundaries.
        """
        self._search_count += 1
        indexes: Sequence[int]
        if self._search_count <= _MAX_UNINDEXED_SEARCH_COUNT:
            indexes = range(len(self.names))
        elif ends_at_boundaries:
            indexes = self._search_index(pattern)
        else:
            indexes = self._search_index(f"*{pattern}*")
        names = self.names
        segments = [segment for segment in pattern.split("*") if segment]
        # The rarest segment eliminates the most candidates.
        for segment in sorted(segments, key=self._sampled_names.count):
            indexes = [index for index in indexes if segment in names[index]]
        return list(indexes)

    def _search_index(self, pattern: str) -> Sequence[int]:
        """Return a superset of the names that contain every token of `pattern`."""
        fragments = _split_into_fragments(pattern)
        complete_tokens = [fragment for fragment in fragments if _is_complete_token(fragment)]
        partial_tokens = [fragment for fragment in fragments if not _is_complete_token(fragment)]
        candidates: set[int] | None = None
        # Complete tokens come first, since they need only a dictionary lookup.
        for fragment_group in (complete_tokens, partial_tokens):
            for indexes in sorted(map(self._find_fragment, fragment_group), key=len):
                if len(indexes) == len(self.names):
                    break
                if candidates is not None:
                    indexes = indexes & candidates
                candidates = indexes
                if len(candidates) <= _SMALL_CANDIDATE_COUNT:
                    return sorted(candidates)
        if candidates is None:
            return range(len(self.names))
        return sorted(candidates)

    def _find_fragment_uncached(self, fragment: str) -> set[int]:
        """Return the names that have a token that contains `fragment`."""
        if _is_complete_token(fragment):
            return set(self._indexes_by_token.get(fragment.strip(), ()))
        vocabulary = self._vocabulary
        indexes: set[int] = set()
        offset = vocabulary.text.find(fragment)
        while offset >= 0:
            token_index = bisect_right(vocabulary.offsets, offset) - 1
            indexes.update(vocabulary.name_indexes[token_index])
            offset = vocabulary.text.find(fragment, vocabulary.offsets[token_index + 1])
        return indexes

    @cached_property
    def _indexes_by_starred_name(self) -> dict[str, list[int]]:
        """The names that contain `*`. Only for these does an exact match differ from a wildcard match."""
        indexes_by_name = defaultdict(list)
        for index, name in enumerate(self.names):
            if "*" in name:
                indexes_by_name[name].append(index)
        return indexes_by_name

    @cached_property
    def _indexes_by_token(self) -> dict[str, list[int]]:
        indexes_by_token = defaultdict(list)
        for index, name in enumerate(self.names):
            for token in set(_TOKEN.findall(name)):
                indexes_by_token[token].append(index)
        return dict(indexes_by_token)

    @cached_property
    def _vocabulary(self) -> _Vocabulary:
        tokens = self._indexes_by_token
        offsets = list(accumulate((len(token) + 1 for token in tokens), initial=0))
        return _Vocabulary(_TOKEN_BOUNDARY.join(["", *tokens, ""]), offsets, list(tokens.values()))

    @cached_property
    def _sampled_names(self) -> str:
        """About 200 evenly spaced names, from which the frequency of a segment is estimated."""
        step = len(self.names) // 199 + 1
        return "\n".join(self.names[::step])


def _compile_wildcard_pattern(pattern: str, anchored: bool) -> re.Pattern[str]:
    """Return the regular expression for `pattern`, as `NameIndex.find_matching` interprets it."""
    first_segment, *later_segments = pattern.split("*")
    regex = re.escape(first_segment)
    if not anchored:
        regex = f"(?:.*?::)??{regex}"
    if later_segments:
        # Atomic groups commit each segment but the last to its first match, which rules out exponential backtracking.
        middle = "".join(f"(?>.*?{re.escape(segment)})" for segment in later_segments[:-1])
        regex = f"(?>{regex}){middle}.*{re.escape(later_segments[-1])}"
    return re.compile(rf"{regex}(?=\Z|::|/|\[)", re.DOTALL)


def _split_into_fragments(pattern: str) -> list[str]:
    """Return the tokens of `pattern`, with `_TOKEN_BOUNDARY` at each end that is not adjacent to a `*`."""
    fragments = []
    for token in _TOKEN.finditer(pattern):
        fragment = token[0]
        if not pattern.endswith("*", 0, token.start()):
            fragment = _TOKEN_BOUNDARY + fragment
        if not pattern.startswith("*", token.end()):
            fragment += _TOKEN_BOUNDARY
        fragments.append(fragment)
    return fragments


def _is_complete_token(fragment: str) -> bool:
    return fragment.count(_TOKEN_BOUNDARY) == 2
