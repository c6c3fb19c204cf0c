"""Merging the listings of a script's suite runs into the listing of its file."""

from __future__ import annotations

from collections import Counter
from typing import Any

#: The fields of a listing that map test names to values.
_TEST_FIELDS = ("tests", "marks", "timeouts", "places", "identities", "unidentified")


class ScriptListing:
    """A test that occurs in several suite runs has the suffix `[run2]`, `[run3]` and so on after the first."""

    def __init__(self) -> None:
        self._merged: dict[str, Any] = {field: {} for field in (*_TEST_FIELDS, "homes", "suite_runs")}
        self._merged.update(pytest=False, needs_pytest=False, unrunnable=[], deselected=[], omitted=[])
        self._occurrence_counts: Counter[str] = Counter()
        #: For each test that some suite run did not select: that run's listing and index.
        self._deselected: dict[str, tuple[dict[str, Any], int]] = {}

    @property
    def has_selected_tests(self) -> bool:
        return bool(self._occurrence_counts) or self._merged["needs_pytest"]

    def add_suite_run(self, listing: dict[str, Any], suite_run_index: int, skip_listed: bool) -> None:
        """Add the tests of `listing`. With `skip_listed`, leave out those that an earlier suite run has."""
        for flag in ("pytest", "needs_pytest"):
            self._merged[flag] |= listing.get(flag, False)
        if report_session := listing.get("report_session"):
            self._merged["report_session"] = report_session
        self._merged["homes"].update(listing.get("homes", {}))
        self._merged["omitted"] += listing.get("omitted", ())
        deselected, unrunnable = set(listing.get("deselected", ())), set(listing.get("unrunnable", ()))
        for name in listing.get("tests", ()):
            is_listed = name in self._occurrence_counts
            if name in deselected:
                self._deselected.setdefault(name, (listing, suite_run_index))
            elif not (is_listed and (skip_listed or name in unrunnable)):
                self._occurrence_counts[name] += 1
                unique_name = name
                if is_listed:
                    unique_name += f"[run{self._occurrence_counts[name]}]"
                if name in unrunnable:
                    self._merged["unrunnable"].append(name)
                self._add_test(unique_name, name, listing, suite_run_index)

    def build_reply(self) -> dict[str, Any]:
        """Return the merged listing. A test is deselected only if no suite run selects it."""
        for name, (listing, suite_run_index) in self._deselected.items():
            if name not in self._occurrence_counts:
                self._merged["deselected"].append(name)
                self._add_test(name, name, listing, suite_run_index)
        self._merged["omitted"] = sorted(set(self._merged["omitted"]) - set(self._occurrence_counts))
        return self._merged

    def _add_test(self, unique_name: str, name: str, listing: dict[str, Any], suite_run_index: int) -> None:
        for field in _TEST_FIELDS:
            if name in listing.get(field, ()):
                self._merged[field][unique_name] = listing[field][name]
        if suite_run_index:
            self._merged["suite_runs"][unique_name] = {"index": suite_run_index, "test": name}
