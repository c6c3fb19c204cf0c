"""The sources of a run's tests: its list files, and the paths on the command line."""

import os
import time
import zlib
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from faultcage.lists.files import find_list, read_list
from faultcage.lists.forms import is_annotation_only
from faultcage.lists.parser import build_path_entries, parse_list
from faultcage.model.entries import Entry, EntryState
from faultcage.model.options import EntryOptions
from faultcage.model.records import RunHeader, join_lists
from faultcage.model.settings import RunSettings
from faultcage.plan.entry_arguments import remove_test_arguments
from faultcage.plan.project import find_project, matches_existing_path
from faultcage.state.run_state import RunState
from faultcage.util.errors import SetupError
from faultcage.util.text import format_name_list, format_relative_path


def read_sources(settings: RunSettings) -> RunHeader:
    """Read the lists of `settings`, separate its paths from its test names, and return the header of a new run."""
    cwd = Path.cwd()
    if settings.project_file:
        cwd = Path(settings.project_file).parent
    list_paths = dict.fromkeys(find_list(name, cwd) for name in settings.list)
    texts_by_path = {str(path): read_list(path) for path in list_paths}
    line_counts = {path: _count_lines(text) for path, text in texts_by_path.items()}
    joined_text = join_lists([*texts_by_path.values()])
    header = RunHeader(time.time(), str(cwd), "", joined_text, settings, list_lengths=line_counts)
    if settings.paths:
        header.settings = _extend_paths(settings, cwd)
    else:
        header.settings = _extract_paths(header)

    sources = [*texts_by_path, *sorted(str(cwd / path) for path in header.settings.paths)]
    if not sources:
        raise SetupError("Name the tests to run, as in runtests tests/, or a list of them, as in --list all.")
    header.list_path = sources[0]
    if other_sources := sources[1:]:
        header.list_path += f" + {zlib.crc32(os.fsencode(repr(other_sources))):08x}"
    return header


def _count_lines(text: str) -> int:
    return text.count("\n") + text.count("\r") - text.count("\r\n") + 1


def _extract_paths(header: RunHeader) -> RunSettings:
    """Return the settings of `header` with `paths` taken from `tests`.

    With an explicit list that has tests of its own, the names select from that list and are not paths.
    """
    settings = header.settings
    cwd = Path(header.cwd)
    paths_by_name = {name: path for name in settings.tests if (path := find_path_prefix(name, cwd))}
    if not settings.list:
        for name in settings.tests:
            _validate_path(name, name in paths_by_name, cwd)
    elif paths_by_name and settings.list_is_configured:
        command_names = {entry.target for entry in read_entries(header) if entry.command}
        paths_by_name = {name: path for name, path in paths_by_name.items() if name not in command_names}
    elif not paths_by_name or not all(map(is_annotation_only, read_entries(header))):
        return settings

    settings = replace(settings, paths=tuple(dict.fromkeys(paths_by_name.values())))
    if all(name in paths_by_name and "::" not in name for name in settings.tests):
        return replace(settings, tests=())
    test_names = []
    for name in settings.tests:
        path, separator, test_id = name.partition("::")
        test_names.append(paths_by_name.get(name, path) + separator + test_id)
    return replace(settings, tests=tuple(test_names))


def _extend_paths(settings: RunSettings, cwd: Path) -> RunSettings:
    """Add to `settings.paths`, which come from an earlier run, the path of each named test that is outside them."""
    paths = list(settings.paths)
    for name in settings.tests:
        path = find_path_prefix(name, cwd)
        if path and not any(map(Path(path).is_relative_to, settings.paths)):
            paths.append(path)
    return replace(settings, paths=tuple(dict.fromkeys(paths)))


def find_path_prefix(name: str, cwd: Path) -> str:
    """Return the normalized file, directory or glob that `name` starts with, or an empty string."""
    path = name.partition("::")[0]
    if not matches_existing_path(path, cwd):
        return ""
    return format_relative_path(Path(os.path.normpath(cwd / path)), cwd)


def _validate_path(name: str, exists: bool, cwd: Path) -> None:
    """Raise SetupError if the path in `name` does not exist, or is a list file."""
    path = name.partition("::")[0]
    if exists:
        if path.endswith((".sh", ".txt")) and os.path.isfile(cwd / path):
            raise SetupError(f"To run {path} as a list of tests, give --list {path}.")
        return
    directory = os.path.dirname(path)
    if os.path.isdir(cwd / directory):
        sibling_paths = [os.path.join(directory, file_name) for file_name in os.listdir(cwd / directory)]
        if similar_paths := get_close_matches(path, sibling_paths):
            raise SetupError(f"There is no file or directory {path}; did you mean {', '.join(similar_paths)}?")
    raise SetupError(
        f"There is no file or directory {path}. To select tests by name, give their directory and -k, or their list, "
        "as in --list all."
    )


def read_entries(header: RunHeader) -> list[Entry]:
    """Return the entries of each list of `header`, then those of its paths. Line numbers continue across them."""
    cwd = Path(header.cwd)
    entries: list[Entry] = []
    line_count = 0
    for path, text in header.lists.items():
        entries += parse_list(text, format_relative_path(Path(path), cwd), cwd, line_count)
        line_count += _count_lines(text)
    if not header.settings.paths:
        return entries

    # A path takes the options of the entry that contains it, so that its file is not also loaded without them.
    options_by_path = {
        os.path.normpath(entry.target): entry.options
        for entry in reversed(entries)
        if entry.state is EntryState.ACTIVE and not (entry.options.name or entry.command)
    }
    for line, path in enumerate(header.settings.paths, line_count + 1):
        inherited_options = _find_enclosing_options(path, options_by_path)
        for entry in build_path_entries(path, cwd):
            entries.append(replace(entry, line_number=line, options=inherited_options or entry.options))
    return entries


def _find_enclosing_options(path: str, options_by_path: dict[str, EntryOptions]) -> EntryOptions | None:
    """Return the value in `options_by_path` for `path`, or else for its nearest parent directory."""
    for candidate in (path, *map(str, Path(path).parents)):
        if candidate in options_by_path:
            return options_by_path[candidate]
    return None


def narrow_to_list(run: RunState, list_name: str | None) -> None:
    """Make `list_name` the only list of the loaded `run`, for editing it. The tests of other lists get line 0."""
    texts_by_path = run.header.lists
    selected_path = _select_list_path(list(texts_by_path), list_name)
    line_offset = 0
    for path, text in texts_by_path.items():
        if path == selected_path:
            break
        line_offset += _count_lines(text)
    selected_text = texts_by_path[selected_path]
    line_count = _count_lines(selected_text)
    for test in run.tests:
        test.line -= line_offset
        if not 1 <= test.line <= line_count:
            test.line = 0
    remove_test_arguments(run.tests, run.header.settings)
    run.header = replace(run.header, list_path=selected_path, list_text=selected_text, list_lengths=None)


def _select_list_path(list_paths: list[str], list_name: str | None) -> str:
    """Return the one of `list_paths` that `list_name` refers to, by its path or else by its file name."""
    if not list_paths:
        raise SetupError(
            "The run had no list to edit. Write its paths in a file, one a line, and run that with --list."
        )
    matches = []
    if list_name:
        requested_path = find_list(list_name, Path.cwd())
        matches = [path for path in list_paths if Path(path) == requested_path]
        matches = matches or [path for path in list_paths if Path(path).name == requested_path.name]
    matches = matches or list_paths
    if len(matches) != 1:
        names = format_name_list([format_relative_path(Path(path)) for path in list_paths])
        raise SetupError(f"The run joined {names}. Choose one with --list.")
    return matches[0]


def specifies_test_source(explicit_options: dict[str, Any]) -> bool:
    """Return True if `explicit_options` have a list or a path, so that neither a stored run nor the project decides."""
    return "list" in explicit_options or bool(_get_explicit_paths(explicit_options))


def _find_project_root(explicit_options: dict[str, Any]) -> Path:
    return find_project(explicit_options.get("project", True)).root


def _get_explicit_paths(explicit_options: dict[str, Any]) -> set[str]:
    root = _find_project_root(explicit_options)
    return {find_path_prefix(name, root) for name in explicit_options.get("tests", ())} - {""}


def matches_test_lists(header: RunHeader, list_names: tuple[str, ...], root: Path) -> bool:
    """Return True if the run of `header` has exactly the lists `list_names` of the project at `root`."""
    return {str(find_list(name, root, must_exist=False)) for name in list_names} == header.lists.keys()


def matches_test_source(header: RunHeader, explicit_options: dict[str, Any]) -> bool:
    """Return True if the run of `header` has the lists and paths in `explicit_options`, or if those have none."""
    has_list = "list" in explicit_options
    if has_list and not matches_test_lists(header, explicit_options["list"], _find_project_root(explicit_options)):
        return False
    if header.settings.paths:
        if not specifies_test_source(explicit_options):
            return True
        return _get_explicit_paths(explicit_options) == set(header.settings.paths)
    has_same_tests = explicit_options.get("tests") == header.settings.tests
    return has_list or has_same_tests or not _get_explicit_paths(explicit_options)


def remove_source_options(explicit_options: dict[str, Any], stored_settings: RunSettings) -> dict[str, Any]:
    """Return `explicit_options` without the lists and paths that identified the run of `stored_settings`."""
    remaining_options = {name: value for name, value in explicit_options.items() if name != "list"}
    if stored_settings.paths and "tests" in remaining_options:
        root = _find_project_root(explicit_options)
        if all("::" not in name and find_path_prefix(name, root) for name in remaining_options["tests"]):
            del remaining_options["tests"]
    return remaining_options


def read_current_lists(header: RunHeader) -> dict[str, str]:
    """Return, by path, the lists that the command of `header` would read now. A deleted one keeps its stored text."""
    settings = header.settings
    list_paths = list(header.lists)
    project = find_project(settings.project)
    if (
        settings.explicit_option_names is not None
        and "list" not in settings.explicit_option_names
        and project.root == Path(header.cwd)
    ):
        list_paths += [str(find_list(name, project.root)) for name in project.settings.get("list", ())]
    texts_by_path = {}
    for path in list_paths:
        if os.path.isfile(path):
            texts_by_path[path] = read_list(Path(path))
        else:
            texts_by_path[path] = header.lists.get(path, "")
    return texts_by_path
