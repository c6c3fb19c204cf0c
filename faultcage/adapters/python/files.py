"""Resolving Python entries to files. Where pytest applies to a directory, it chooses the test files."""

import glob
import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from faultcage.adapters.interface import DiscoveryExecutor, DiscoveryScope, RunContext
from faultcage.adapters.paths import FILE_SPECIFICITY, GLOB_SPECIFICITY, ResolvedEntry, ResolvedFile
from faultcage.adapters.python.launches import LaunchBuilder, LoadSpec
from faultcage.adapters.python.listings import build_listing_request, classify_load_failure
from faultcage.adapters.python.search import find_test_files, is_searched_directory, is_test_file
from faultcage.adapters.python.source import find_pytest_configuration, is_pytest_directory
from faultcage.model.entries import Entry, EntryState
from faultcage.model.outcomes import Outcome
from faultcage.model.records import Result

#: A path that an entry matches, as the list spells it, with a test file or a directory for pytest to search under it.
type _Candidate = tuple[str, Path | LoadSpec]


class EntryResolver:
    def __init__(
        self, context: RunContext, launches: LaunchBuilder, scope: DiscoveryScope, executor: DiscoveryExecutor
    ) -> None:
        #: For the real path of each file that pytest's search found: whether only its plugins collect the file.
        self.pytest_files: dict[str, bool] = {}
        #: For the real path of each directory that pytest could not search: its result. It is treated as a file.
        self.search_failures: dict[str, Result] = {}
        self._context = context
        self._launches = launches
        self._scope = scope
        self._executor = executor
        self._search_results: dict[LoadSpec, list[Path]] = {}
        #: The real paths, each with a trailing slash, of the directories that the list comments out.
        self._excluded_directories: tuple[str, ...] = ()

    def resolve_entries(self, entries: Sequence[Entry]) -> list[ResolvedEntry]:
        """Return each of `entries` with its files."""
        self._excluded_directories = tuple(
            directory
            for entry in entries
            if not self._scope.may_run(entry) and "::" not in entry.target
            for directory in self._match_directories(entry)
        )
        candidates_by_entry = [list(self._find_candidates(entry)) for entry in entries]
        timeouts: dict[LoadSpec, float] = {}
        for entry, candidates in zip(entries, candidates_by_entry, strict=True):
            for _, spec in candidates:
                if isinstance(spec, LoadSpec):
                    timeouts[spec] = max(timeouts.get(spec, 0), entry.options.timeout or self._context.settings.timeout)
        self._search_with_pytest(timeouts)
        resolved_entries = list(map(self._build_resolved_entry, entries, candidates_by_entry, strict=True))
        for resolved in resolved_entries:
            # pytest treats a file that is named as a test module, whatever its name is.
            if resolved.specificity == FILE_SPECIFICITY and resolved.entry.state is EntryState.ACTIVE:
                self.pytest_files.pop(resolved.files[0].real_path, None)
        self._extend_commented_directories(resolved_entries)
        return resolved_entries

    def _get_absolute_path(self, name: str) -> Path:
        return Path(os.path.normpath(self._context.cwd / os.path.expanduser(name)))

    def _match_paths(self, entry: Entry) -> list[str]:
        """Return the files and directories that `entry` names, as the list would spell them."""
        pattern = os.path.normpath(entry.target.partition("::")[0])
        if os.path.exists(self._get_absolute_path(pattern)):
            return [pattern]
        if entry.is_literal:
            return []
        names = sorted(glob.glob(os.path.expanduser(pattern), root_dir=self._context.cwd, recursive=True))
        return [os.path.normpath(name) for name in names if _may_contain_tests(self._get_absolute_path(name))]

    def _match_directories(self, entry: Entry) -> list[str]:
        """Return the real path, with a trailing slash, of each directory that `entry` names."""
        paths = map(self._get_absolute_path, self._match_paths(entry))
        return [os.path.realpath(path) + "/" for path in paths if os.path.isdir(path)]

    def _find_candidates(self, entry: Entry) -> Iterator[_Candidate]:
        """Yield the test files of `entry`, and the directories in which pytest is to find them."""
        seed = self._context.get_seed(entry.options)
        for name in self._match_paths(entry):
            root = self._get_absolute_path(name)
            if not os.path.isdir(root):
                yield name, root
                continue
            for path in find_test_files(root, partial(self._should_search_with_pytest, entry, name)):
                if os.path.isdir(path):
                    yield name, self._launches.create_load_spec(str(path), entry.options, seed)
                else:
                    yield name, path

    def _should_search_with_pytest(self, entry: Entry, name: str, directory: Path) -> bool:
        """Return True if pytest is to search `directory`, which is under the path `name` of `entry`.

        pytest's search executes conftests, so it is only for a directory that the run selects.
        """
        selections = self._scope.selected_names
        overlaps_selection = any(name in selected or selected in name or "*" in selected for selected in selections)
        is_selected = not selections or name == "." or overlaps_selection or entry.options.name
        if not (is_selected and self._scope.may_run(entry)):
            return False
        if (os.path.realpath(directory) + "/").startswith(self._excluded_directories):
            return False
        return is_pytest_directory(directory, self._context.cwd / entry.options.dir)

    def _search_with_pytest(self, timeouts: dict[LoadSpec, float], has_script_arguments: bool = False) -> None:
        """Search each directory of `timeouts` within its timeout, and store the files in `_search_results`."""
        if not timeouts:
            return
        requests = []
        for spec, timeout_seconds in timeouts.items():
            launch = self._launches.build_search_launch(spec, self._excluded_directories, has_script_arguments)
            requests.append(build_listing_request(spec, launch, timeout_seconds))
        retry_timeouts = {}
        nested_searches = []
        for spec, process_exit in zip(timeouts, self._executor.run_requests(requests), strict=True):
            reply = process_exit.reply or {}
            directory = Path(spec.path)
            if reply.get("no_pytest"):
                self._search_results[spec] = list(find_test_files(directory))
            elif "files" in reply:
                self._search_results[spec] = self._record_search_reply(directory, reply)
                nested_searches += [(spec, spec._replace(path=path)) for path in _find_nested_roots(directory, reply)]
            elif reply and spec.options.args and not has_script_arguments:
                retry_timeouts[spec] = timeouts[spec]  # The arguments may be for the files' main blocks.
            else:
                self._search_results[spec] = [directory]
                self.search_failures[os.path.realpath(directory)] = classify_load_failure(process_exit, self._executor)
        self._search_with_pytest(retry_timeouts, has_script_arguments=True)
        # Each file runs under its nearest configuration, which therefore also decides what a test file is.
        self._search_with_pytest({inner_spec: timeouts[outer_spec] for outer_spec, inner_spec in nested_searches})
        for outer_spec, inner_spec in sorted(nested_searches, key=lambda specs: specs[1].path):
            self._merge_nested_search(outer_spec, inner_spec)

    def _merge_nested_search(self, outer_spec: LoadSpec, inner_spec: LoadSpec) -> None:
        """Add the files of `inner_spec` to those of `outer_spec`, in place of those that only plugins collect there."""
        files = []
        for file in self._search_results[outer_spec]:
            if not (file.is_relative_to(inner_spec.path) and self.pytest_files.get(os.path.realpath(file))):
                files.append(file)
        self._search_results[outer_spec] = files + self._search_results[inner_spec]

    def _record_search_reply(self, directory: Path, reply: dict[str, Any]) -> list[Path]:
        """Record the search of `directory`, and return the files and the failed directories that `reply` names."""
        has_configuration = bool(find_pytest_configuration(directory))
        files = []
        for name, is_test_module in reply["files"].items():
            if has_configuration or not is_test_module or is_test_file(Path(name)):
                files.append(Path(name))
                real_path = os.path.realpath(name)
                self.pytest_files[real_path] = self.pytest_files.get(real_path, True) and not is_test_module
        # The failure of an ancestor is reported for `directory`.
        failures = {max(name, str(directory), key=len): failure for name, failure in reply["troubles"].items()}
        for name, (outcome, message) in failures.items():
            self.search_failures[os.path.realpath(name)] = Result(Outcome(outcome), message=message)
        return [*files, *map(Path, failures)]

    def _build_resolved_entry(self, entry: Entry, candidates: list[_Candidate]) -> ResolvedEntry:
        path, _, selector = entry.target.partition("::")
        path = os.path.normpath(path)
        selector = selector.removesuffix("::")
        absolute_path = self._get_absolute_path(path)
        files = list(dict.fromkeys(file for candidate in candidates for file in self._expand_candidate(candidate)))

        specificity = GLOB_SPECIFICITY
        if os.path.isfile(absolute_path):
            specificity = FILE_SPECIFICITY
        elif os.path.isdir(absolute_path):
            specificity = len(absolute_path.resolve().parts)
            if not files and entry.state is not EntryState.ACTIVE and any(absolute_path.rglob("*.py")):
                # Only pytest's configuration could show which of its files are test files.
                files = [ResolvedFile(path, os.path.realpath(absolute_path))]
        if selector:
            specificity += FILE_SPECIFICITY + len(selector)
        return ResolvedEntry(entry, path, selector, files, specificity)

    def _expand_candidate(self, candidate: _Candidate) -> Iterator[ResolvedFile]:
        name, location = candidate
        if isinstance(location, LoadSpec):
            paths = self._search_results[location]
        else:
            paths = [location]
        for path in paths:
            relative_path = os.path.relpath(path, self._get_absolute_path(name))
            yield ResolvedFile(os.path.normpath(os.path.join(name, relative_path)), os.path.realpath(path))

    def _extend_commented_directories(self, resolved_entries: Sequence[ResolvedEntry]) -> None:
        """Add to each commented directory every file under it that the list names, whatever the file is called."""
        named_files = {file.real_path: file for resolved in resolved_entries for file in resolved.files}
        for resolved in resolved_entries:
            if resolved.entry.state is EntryState.ACTIVE:
                continue
            for directory in self._match_directories(resolved.entry):
                known_paths = {file.real_path for file in resolved.files}
                for real_path, file in named_files.items():
                    if real_path.startswith(directory) and real_path not in known_paths:
                        resolved.files.append(file)


def _find_nested_roots(directory: Path, reply: dict[str, Any]) -> Iterator[str]:
    """Yield the subdirectories of `directory`, from its search `reply`, that have their own pytest configuration."""
    for name in {*reply["folders"], *map(os.path.dirname, reply["files"])}:
        subdirectory = Path(name)
        if directory in subdirectory.parents:
            configuration = find_pytest_configuration(subdirectory)
            if configuration and configuration.parent == subdirectory:
                yield name


def _may_contain_tests(path: Path) -> bool:
    if os.path.isdir(path):
        return is_searched_directory(path.name)
    return path.suffix == ".py" and path.name not in ("__init__.py", "conftest.py")
