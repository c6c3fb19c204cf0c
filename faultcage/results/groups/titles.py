"""The title of a failure group, and the values that its masks stand for."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher
from functools import cache

from faultcage.results.groups.dtypes import IN_MESSAGE, get_dtype_family
from faultcage.results.groups.messages import MASK
from faultcage.results.groups.symptoms import Symptom

_MAX_MESSAGE_LENGTH = 140
_TOKEN = re.compile(r"[\w/]+(?:[.:+-]+[\w/]+)*")
#: Stands for `MASK` until the title is complete, since a message can contain `*` itself.
_PLACEHOLDER = "\0"


def build_title(example: Symptom, line_counts: Mapping[str, int]) -> tuple[str, list[list[str]]]:
    """Return the title of a group, and for each mask in it the distinct values, most frequent first.

    `example` is one failure of the group, and `line_counts` has the number of failures with each message line.
    """
    message = example.line
    values: list[list[str]] = []
    if len(line_counts) > 1:
        message, values = _mask_varying_tokens(example, line_counts)
    if len(message) > _MAX_MESSAGE_LENGTH:
        message = message[:_MAX_MESSAGE_LENGTH].rsplit(" ", 1)[0] + "..."
    del values[message.count(_PLACEHOLDER) :]
    title = str(example.category)
    if message:
        title += f": {message.replace(_PLACEHOLDER, MASK)}"
    if example.location:
        title += f" in {example.location}"
    return title, values


def _mask_varying_tokens(example: Symptom, line_counts: Mapping[str, int]) -> tuple[str, list[list[str]]]:
    """Return the line of `example` with a placeholder for each run of tokens that vary, and the values of each."""
    shared_tokens = set(_TOKEN.findall(example.line)).intersection(*map(_TOKEN.findall, line_counts))
    group_dtypes = example.dtypes

    @cache
    def get_anchor(token: str) -> str:
        """Return the text that the title shows for `token`; empty if it is masked."""
        if token in shared_tokens:
            return token
        families = map(get_dtype_family, IN_MESSAGE.findall(token))
        return next((family for family in families if family in group_dtypes), "")

    def list_anchors(line: str) -> tuple[str, ...]:
        return tuple(map(get_anchor, _TOKEN.findall(line)))

    # None matches no token of another line, not even a masked one.
    example_anchors = [anchor or None for anchor in list_anchors(example.line)]
    anchors_by_line = {line: list_anchors(line) for line in line_counts}
    alignments = {anchors: _align_anchors(anchors, example_anchors) for anchors in set(anchors_by_line.values())}
    # A shared token can still vary at one position, as the first 4 does between "4 of 4" and "8 of 4".
    constant_indexes = set.intersection(*(set(alignment.values()) for alignment in alignments.values()))

    def find_gaps(line: str) -> dict[int, tuple[int, int]]:
        """Return the span of each run of varying tokens in `line`, by the index of the example's token before it."""
        alignment = alignments[anchors_by_line[line]]
        gaps: dict[int, tuple[int, int]] = {}
        previous_index = -1
        for index, token in enumerate(_TOKEN.finditer(line)):
            if alignment.get(index) in constant_indexes:
                previous_index = alignment[index]
            else:
                start, _ = gaps.get(previous_index, token.span())
                gaps[previous_index] = start, token.end()
        return gaps

    value_counts: defaultdict[int, Counter[str]] = defaultdict(Counter)
    for line, failure_count in line_counts.items():
        for gap_index, (start, end) in find_gaps(line).items():
            value_counts[gap_index][line[start:end]] += failure_count

    example_gaps = find_gaps(example.line)
    message = example.line.replace(_PLACEHOLDER, " ")
    for start, end in reversed(example_gaps.values()):
        message = message[:start] + _PLACEHOLDER + message[end:]
    message = _TOKEN.sub(lambda token: get_anchor(token[0]), message)
    values = [[value for value, _ in value_counts[gap_index].most_common()] for gap_index in example_gaps]
    return message, values


def _align_anchors(anchors: Sequence[str | None], example_anchors: Sequence[str | None]) -> dict[int, int]:
    """Map each index in `anchors` to that of the corresponding item of `example_anchors`, if there is one."""
    matcher = SequenceMatcher(None, anchors, example_anchors, autojunk=False)
    return {
        start + offset: example_start + offset
        for start, example_start, size in matcher.get_matching_blocks()
        for offset in range(size)
    }
