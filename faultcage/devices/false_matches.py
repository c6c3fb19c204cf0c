"""Detects false matches: lines that mention an error in source code, a test name or an expectation.

All text and patterns in this module are in lower case.
"""

import re
from bisect import bisect_right
from functools import cached_property, lru_cache

#: The prefix that launchers and log collectors add to each line of a traceback.
_LOG_PREFIX = (
    r"(?:[\d:.tz-]{8,32} )?(?:\[\w{1,20}\]: ?|\([^()\n]{0,60}pid=[^()\n]{1,60}\) )?"
    r"(?:error [\d: -]{14} \[?[\w./]{1,60}:\d+\] )?"
)
_TRACEBACK_FRAME = _LOG_PREFIX + r'e? *file "[^\n]*", line \d+[^\n]*'
#: Python shows a few lines of source under each frame of a traceback.
_SOURCE_BELOW_FRAME = rf"(?m)^{_TRACEBACK_FRAME}\n(?=(?P<source>(?:{_LOG_PREFIX}e? {{4,}}\S[^\n]*\n){{0,8}}[^\n]*))"
_INDENTED_LINE = _LOG_PREFIX + r"e? {4}"
_ERROR_REPORT = _LOG_PREFIX + r"e? *(?:[\w.]*(?:error|exception)\b ?:|what\(\):|\[hint:)"
#: pytest shows a function's source, indented, down to the line that failed.
_INDENTED_BLOCK = r"(?m)^(?P<block>(?:(?: {4}[^\n]*)?\n)++)(?P<failure_marker>>   |e   )?"
_MAX_SOURCE_LINES = 200
#: Traceback frames, source listings, comments and skip messages.
_NON_REPORT_LINE = (
    rf"{_TRACEBACK_FRAME}|>   |\s*(?:-+> )?\d+ +\| |-+> \d+ |\s+#(?!\d)|\s*(?:skipped|xfail)\b|.*\.\.\. skipped\b"
    r"|\s+(?:raise|assert|def|class|with|except|case|return|if|elif)[ (]|\s*@\w"
)
#: On these lines, a quoted string is a literal from the test's source.
_COMPARISON = (
    r"assertionerror|\bassert\w*[ (]|did not raise|not raised|\bregex\b|\bmatch=|\bnot found in\b"
    r"|^\s*\w+ += |^e +[-+?] |\bvalue of:"
)
_QUOTED_STRING = r"""(?<![^\Wbrf])(['"])(?:\\.|(?!\1).)*(?:\1|$)"""
_TEST_NAME = r"(?:\btest\w*|::test\w*\[[^\]]*|\btest_\w*\[[^\]]*)$"
_EXPECTATION = r"\b(?:expect(?:ed|ing|s)?|should|did not (?:raise|throw|see))\b(?!.*(?:\b(?:got|but|actual\w*)\b|\. ))"
#: The number of characters before a match that are searched for `_TEST_NAME` and `_EXPECTATION`.
_LOOKBEHIND_LENGTH = 200

#: Disjoint ranges of offsets, as a sorted list of alternating starts and ends. The last end may be omitted.
type _RangeBounds = list[int]


class FalseMatchDetector:
    """Classifies the matches in `lowercase_text`. It caches its analysis, so that no match rescans the text."""

    def __init__(self, lowercase_text: str) -> None:
        self._text = lowercase_text

    def is_false_match(self, offset: int, line_start: int, line_end: int) -> bool:
        """Return True if the match at `offset`, in the line from `line_start` to `line_end`, reports no error."""
        ignored_ranges, may_be_source = _analyze_line(self._text[line_start:line_end])
        if _is_in_ranges(offset - line_start, ignored_ranges):
            return True
        if may_be_source and self._is_source_line(line_start):
            return True
        lookbehind_start = max(line_start, offset - _LOOKBEHIND_LENGTH)
        return _is_test_name_or_expectation(self._text[lookbehind_start:offset])

    def _is_source_line(self, line_start: int) -> bool:
        return _is_in_ranges(line_start, self._traceback_source) or _is_in_ranges(line_start, self._pytest_source)

    @cached_property
    def _traceback_source(self) -> _RangeBounds:
        """The ranges of the source code below traceback frames."""
        bounds: _RangeBounds = []
        for frame_match in re.finditer(_SOURCE_BELOW_FRAME, self._text):
            start, end = frame_match.span("source")
            if bounds and bounds[-1] >= start:
                bounds[-1] = end
            else:
                bounds += [start, end]
        return bounds

    @cached_property
    def _pytest_source(self) -> _RangeBounds:
        """The ranges of the source code above the lines that pytest marks as failing."""
        bounds: _RangeBounds = []
        for block_match in re.finditer(_INDENTED_BLOCK, self._text):
            if block_match["failure_marker"]:
                source_lines = block_match["block"].split("\n")[-1 - _MAX_SOURCE_LINES :]
                end = block_match.end("block")
                bounds += [end - len("\n".join(source_lines)), end]
        return bounds


def _is_in_ranges(offset: int, bounds: _RangeBounds) -> bool:
    """Return True if `offset` is inside a range, which is when an odd number of `bounds` precede it."""
    return bisect_right(bounds, offset) % 2 == 1


@lru_cache(maxsize=256)
def _analyze_line(line: str) -> tuple[_RangeBounds, bool]:
    """Return the ranges of `line` that cannot report an error, and whether the line may be source code."""
    if re.match(_NON_REPORT_LINE, line):
        return [0], False
    quoted_ranges: _RangeBounds = []
    has_quotes = "'" in line or '"' in line
    if has_quotes and re.search(_COMPARISON, line):
        for string_match in re.finditer(_QUOTED_STRING, line):
            quoted_ranges += [string_match.start() + 1, string_match.end()]
    may_be_source = re.match(_INDENTED_LINE, line) is not None and re.match(_ERROR_REPORT, line) is None
    return quoted_ranges, may_be_source


@lru_cache(maxsize=256)
def _is_test_name_or_expectation(preceding_text: str) -> bool:
    """Return True if a match that follows `preceding_text` is part of a test name or of an expected value."""
    if "test" in preceding_text and re.search(_TEST_NAME, preceding_text):
        return True
    return re.search(_EXPECTATION, preceding_text) is not None
