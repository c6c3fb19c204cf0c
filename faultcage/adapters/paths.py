"""For frameworks whose entries are paths: the files that an entry resolves to, and those that a run may load."""

from collections.abc import Sequence
from dataclasses import dataclass

from faultcage.adapters.interface import DiscoveryScope
from faultcage.model.entries import Entry, EntryState

#: The specificity of an entry that is a glob, and of one that is a file. That of a directory is its depth.
GLOB_SPECIFICITY = 1000
FILE_SPECIFICITY = 1001


@dataclass(frozen=True)
class ResolvedFile:
    #: The path as the list spells it.
    name: str
    #: The canonical path, which is the same for every spelling.
    real_path: str


@dataclass
class ResolvedEntry:
    """One entry, with the files that it resolves to."""

    entry: Entry
    path: str
    #: The part of the target after the first `::`.
    test_id: str
    files: list[ResolvedFile]
    #: The value for `DiscoveredTest.specificity`.
    specificity: int


class FileFilter:
    """Decides which files this run selects, and which it must not load because they are commented out."""

    def __init__(self, resolved_entries: Sequence[ResolvedEntry], scope: DiscoveryScope) -> None:
        self._scope = scope
        self._explicit_scope = DiscoveryScope(explicit_names=scope.explicit_names)
        self._selected_paths = {name.partition("::")[0] for name in scope.selected_names}
        self._explicit_files = {name.partition("::")[0] for name in scope.explicit_names if "::" in name}
        #: The canonical paths of the selected files.
        self.selected_real_paths = {
            file.real_path
            for resolved in resolved_entries
            for file in resolved.files
            if self.is_selected(resolved, file)
        }
        self._forbidden_variants = self._find_forbidden_variants(resolved_entries)

    def is_forbidden(self, resolved: ResolvedEntry, file: ResolvedFile) -> bool:
        """Return True if `file`, or its variant for the entry `resolved`, is commented out as a whole."""
        return not self._forbidden_variants.isdisjoint(
            [("", file.real_path), (resolved.entry.options.name, file.real_path)]
        )

    def is_selected(self, resolved: ResolvedEntry, file: ResolvedFile) -> bool:
        """Return True if the run selects `file` of the entry `resolved`, or a directory that contains it."""
        if not self._scope.selected_names:
            return True
        name = file.name
        if variant_name := resolved.entry.options.name:
            name = f"{variant_name}/{name}"
        parts = name.split("/")
        return any("/".join(parts[:count]) in self._selected_paths for count in range(1, len(parts) + 1))

    def should_load(self, resolved: ResolvedEntry, file: ResolvedFile) -> bool:
        """Return True if discovery loads `file` for the entry `resolved`."""
        may_run = self._scope.may_run(resolved.entry) or self._is_explicit(resolved, file)
        return may_run and self.is_selected(resolved, file) and not self.is_forbidden(resolved, file)

    def _find_forbidden_variants(self, resolved_entries: Sequence[ResolvedEntry]) -> set[tuple[str, str]]:
        """Return the `name=` option and the canonical path of each file that is commented out as a whole.

        A known fault with `name=` applies only to that variant of the file.
        """
        forbidden_variants = set()
        explicit_variants = set()
        for resolved in resolved_entries:
            if resolved.entry.state is EntryState.ACTIVE or resolved.test_id:
                continue
            for file in resolved.files:
                variant = (resolved.entry.options.name, file.real_path)
                if self._is_explicit(resolved, file):
                    explicit_variants.add(variant)
                elif not self._scope.may_run(resolved.entry):
                    forbidden_variants.add(variant)
        return forbidden_variants - explicit_variants

    def _is_explicit(self, resolved: ResolvedEntry, file: ResolvedFile) -> bool:
        """Return True if the entry `resolved` is active, or the command line names it or a test of `file`."""
        return self._explicit_scope.may_run(resolved.entry) or file.name in self._explicit_files
