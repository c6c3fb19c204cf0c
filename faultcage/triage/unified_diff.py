"""A unified diff that is built from known edits, because `difflib` takes quadratic time on a long list."""

from collections.abc import Iterable
from dataclasses import dataclass

_CONTEXT_LINE_COUNT = 3

#: A line of the old file and the lines that it becomes, all with their line endings.
type LineReplacement = tuple[str, list[str]]


@dataclass
class _Hunk:
    """A slice of the prefixed lines."""

    start: int
    end: int


def format_unified_diff(file_name: str, replacements: Iterable[LineReplacement]) -> list[str]:
    """Return the lines of the diff of `file_name`, from the `replacements` of all its lines."""
    prefixed_lines = _prefix_lines(replacements)
    hunks = _find_hunks(prefixed_lines)
    if not hunks:
        return []
    diff_lines = [f"--- {file_name}\n", f"+++ {file_name}\n"]
    total_added = 0
    total_removed = 0
    for hunk in hunks:
        lines = prefixed_lines[hunk.start : hunk.end]
        added_count = sum(line.startswith("+") for line in lines)
        removed_count = sum(line.startswith("-") for line in lines)
        old_length = len(lines) - added_count
        new_length = len(lines) - removed_count
        old_start = hunk.start - total_added + 1
        # An empty range is identified by the line before it.
        new_start = hunk.start - total_removed
        if new_length:
            new_start += 1
        diff_lines.append(f"@@ -{old_start},{old_length} +{new_start},{new_length} @@\n")
        diff_lines += map(_terminate_line, lines)
        total_added += added_count
        total_removed += removed_count
    return diff_lines


def _prefix_lines(replacements: Iterable[LineReplacement]) -> list[str]:
    """Return the old and new lines of `replacements`, each after `-`, `+` or a space."""
    lines = []
    for old_line, new_lines in replacements:
        if old_line not in new_lines:
            lines.append(f"-{old_line}")
        for new_line in new_lines:
            if new_line == old_line:
                lines.append(f" {new_line}")
            else:
                lines.append(f"+{new_line}")
    return lines


def _find_hunks(prefixed_lines: list[str]) -> list[_Hunk]:
    hunks: list[_Hunk] = []
    for index, line in enumerate(prefixed_lines):
        if line.startswith(" "):
            continue
        start = max(0, index - _CONTEXT_LINE_COUNT)
        end = index + 1 + _CONTEXT_LINE_COUNT
        if hunks and start <= hunks[-1].end:
            hunks[-1].end = end
        else:
            hunks.append(_Hunk(start, end))
    return hunks


def _terminate_line(line: str) -> str:
    if line.endswith("\n"):
        return line
    return f"{line}\n\\ No newline at end of file\n"
