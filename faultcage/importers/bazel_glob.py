"""Bazel's `glob` function. Unlike Python's, it follows symbolic links and does not enter other packages."""

from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase
from pathlib import Path


def glob_package(
    directory: Path,
    include: Collection[str] = (),
    exclude: Collection[str] = (),
    exclude_directories: int = 1,
    **_ignored: object,
) -> list[str]:
    """Return the sorted relative paths below `directory` that match `include` and do not match `exclude`."""
    paths = _match_patterns(directory, include) - _match_patterns(directory, exclude) - {directory}
    if exclude_directories:
        paths = {path for path in paths if path.is_file()}
    return sorted(str(path.relative_to(directory)) for path in paths)


def _match_patterns(directory: Path, patterns: Collection[str]) -> set[Path]:
    return {path for pattern in patterns for path in _match_segments(directory, pattern.split("/"))}


def _match_segments(path: Path, segments: list[str], visited: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the paths below `path` that match `segments`. `visited` has the directories that `**` has entered."""
    if not segments:
        yield path
        return
    segment, *remaining_segments = segments
    if segment == "**":
        yield from _match_segments(path, remaining_segments, visited)
    if not path.is_dir():
        return
    resolved_path = path.resolve()
    if resolved_path in visited:
        return
    for child in _list_candidates(path, segment):
        is_other_package = any((child / name).is_file() for name in ("BUILD", "BUILD.bazel"))
        if is_other_package:
            continue
        if segment == "**":
            yield from _match_segments(child, segments, (*visited, resolved_path))
        elif _matches_segment(child.name, segment):
            yield from _match_segments(child, remaining_segments, visited)


def _list_candidates(directory: Path, segment: str) -> Iterator[Path]:
    """Yield the children of `directory` that could match `segment`."""
    if "*" in segment:
        yield from directory.iterdir()
    elif (directory / segment).exists():
        yield directory / segment


def _matches_segment(name: str, segment: str) -> bool:
    """Return True if the file `name` matches `segment`, in which brackets are ordinary characters."""
    # `*` matches a hidden file, but `*.py` does not.
    if name.startswith(".") and segment != "*" and not segment.startswith("."):
        return False
    return fnmatchcase(name, segment.replace("[", "[[]"))
