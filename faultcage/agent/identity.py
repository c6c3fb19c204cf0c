"""Finding, in this process, the case that discovery saw in another.

A name is not enough: `op3` is whichever object a set yields fourth, and a name may contain an address or a uuid. So
discovery also records digests of each function and each set of parameters. A case is found among its siblings by its
exact digest; failing that, by its stable digest, which ignores such values as times; and failing that, by position.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from typing import Any, Dict, List, NamedTuple

from .digests import MEMORY_ADDRESS, Digester, combine_checksums, mask_volatile_values

_NUMBER = re.compile(r"\d+")
_SET_ORDER_MESSAGE = (
    "its case cannot be told from its siblings in another process, since they come from a set, which has another "
    "order each time. Make them from a list"
)
_VANISHED_MESSAGE = "the file did not define this test when it was imported again"
#: The levels at which siblings are compared, strictest first. At the last, all are equal.
_EXACT, _STABLE, _POSITIONAL = _LEVELS = range(3)

#: The records of `_SiblingGroup.build_records` for a case, under the keys `function` and `parameters`.
Identity = Dict[str, List[int]]


class CaseNotFoundError(Exception):
    """The message says why the case cannot be found."""


class Case(NamedTuple):
    #: What the loader's `TestRunner` runs.
    runnable: Any
    #: The case's name without pytest's parameters.
    function_id: str
    #: The class or module that has the function, and the name that the function has there.
    owner: Any = None
    attribute: str = ""
    parameters: dict[str, Any] | None = None


class CaseIndex:
    """The tests of one file, by name."""

    def __init__(self) -> None:
        self.by_name: dict[str, Case] = {}
        self._duplicate_counts: Counter[str] = Counter()
        self._digester = Digester()
        # These are filled on demand, so that finding all cases of a file takes linear time.
        self._names_by_function: dict[str, list[str]] = {}
        self._functions_by_pattern: dict[str, list[str]] = {}
        self._sibling_groups: dict[tuple[str, str], _SiblingGroup] = {}

    def add_case(self, name: str, case: Case) -> None:
        """Add `case` under `name`, made unique, and without addresses so that it is the same in every run."""
        base_name = name = MEMORY_ADDRESS.sub("", name)
        while name in self.by_name:
            self._duplicate_counts[base_name] += 1
            name = f"{base_name}+{self._duplicate_counts[base_name]}"
        if case.parameters is None:
            case = case._replace(function_id=name)
        self.by_name[name] = case

    def build_listing(self) -> dict[str, Any]:
        """Return the fields of a listing with the identities of the cases, and with the cases that can have none."""
        self._index_functions()
        identities: dict[str, Identity] = defaultdict(dict)
        ambiguous_names = []
        for pattern, function_ids in self._functions_by_pattern.items():
            if function_ids == [pattern]:
                continue  # Its name has no number and no volatile value.
            siblings = self._get_function_siblings(pattern)
            for function_id, record in siblings.build_records().items():
                for name in self._names_by_function[function_id]:
                    identities[name]["function"] = record
            for function_id in siblings.find_ambiguous_names(_EXACT):
                ambiguous_names += self._names_by_function[function_id]
        for function_id, names in self._names_by_function.items():
            if self.by_name[names[0]].parameters is not None:
                siblings = self._get_parameter_siblings(function_id)
                for name, record in siblings.build_records().items():
                    identities[name]["parameters"] = record
                ambiguous_names += siblings.find_ambiguous_names(_EXACT)
        return {"identities": identities, "unidentified": dict.fromkeys(ambiguous_names, _SET_ORDER_MESSAGE)}

    def find_runnable(self, name: str, identity: Identity | None) -> Any:
        """Return the runnable of the case that had `name` and `identity` in discovery, or raise CaseNotFoundError."""
        identity = identity or {}
        case = self.by_name.get(name)
        is_same_function = case and self.is_same_function(case.owner, case.attribute, identity)
        if case and is_same_function and self.has_same_parameters(case.parameters, identity):
            return case.runnable

        self._index_functions()
        function_id = name
        if "parameters" in identity:
            function_id = name.partition("[")[0]
        if "function" in identity:
            siblings = self._get_function_siblings(_get_name_pattern(function_id))
            function_id = siblings.find_name(function_id, identity["function"])
        if function_id not in self._names_by_function:
            raise CaseNotFoundError(_VANISHED_MESSAGE)
        if "parameters" in identity:
            expected_name = function_id + name[name.find("[") :]
            name = self._get_parameter_siblings(function_id).find_name(expected_name, identity["parameters"])
        else:
            name = self._names_by_function[function_id][0]
        return self.by_name[name].runnable

    def is_same_function(self, owner: Any, attribute: str, identity: Identity) -> bool:
        """Return True if the function `attribute` of `owner` has exactly the digest that `identity` records, if any."""
        record = identity.get("function")
        if not record:
            return True
        return self._digester.compute_digest(self._digester.get_function_state(owner, attribute)).exact == record[0]

    def has_same_parameters(self, parameters: dict[str, Any] | None, identity: Identity) -> bool:
        """Return True if `parameters` have exactly the digest that `identity` records, if any."""
        record = identity.get("parameters")
        return not record or self._digester.compute_digest(dict(parameters or {})).exact == record[0]

    def _index_functions(self) -> None:
        if self._names_by_function:
            return
        for name, case in self.by_name.items():
            self._names_by_function.setdefault(case.function_id, []).append(name)
        for function_id in self._names_by_function:
            self._functions_by_pattern.setdefault(_get_name_pattern(function_id), []).append(function_id)

    def _get_function_siblings(self, pattern: str) -> _SiblingGroup:
        key = "function", pattern
        if key not in self._sibling_groups:
            states = {}
            for function_id in self._functions_by_pattern.get(pattern, ()):
                case = self.by_name[self._names_by_function[function_id][0]]
                states[function_id] = self._digester.get_function_state(case.owner, case.attribute)
            self._sibling_groups[key] = _SiblingGroup(states, self._digester)
        return self._sibling_groups[key]

    def _get_parameter_siblings(self, function_id: str) -> _SiblingGroup:
        key = "parameters", function_id
        if key not in self._sibling_groups:
            names = self._names_by_function[function_id]
            parameters = {name: dict(self.by_name[name].parameters or {}) for name in names}
            self._sibling_groups[key] = _SiblingGroup(parameters, self._digester)
        return self._sibling_groups[key]


def _get_name_pattern(name: str) -> str:
    """Return a pattern that is equal for functions that may have been numbered, or named after a volatile value."""
    return _NUMBER.sub("#", mask_volatile_values(name))


class _SiblingGroup:
    """`objects` whose names may be permuted in another process."""

    def __init__(self, objects: dict[str, Any], digester: Digester) -> None:
        self._objects = objects
        self._digester = digester
        #: For each name: its checksum at each level.
        self._checksums = {
            name: (*digester.compute_digest(objects[name]), 0) for name in sorted(objects, key=mask_volatile_values)
        }
        #: For each level: the names that have each checksum.
        self._names_by_checksum: list[dict[int, list[str]]] = [defaultdict(list) for _ in _LEVELS]
        for name, checksums in self._checksums.items():
            for level in _LEVELS:
                self._names_by_checksum[level][checksums[level]].append(name)
        #: For each level: a checksum of all siblings together.
        self._group_checksums = [
            combine_checksums(sorted(checksums[level] for checksums in self._checksums.values())) for level in _LEVELS
        ]
        self._ambiguous_names: dict[int, dict[str, None]] = {}

    def build_records(self) -> dict[str, list[int]]:
        """Return for each name: its two checksums, the group's three, and its index among its equals at each level."""
        records = {name: [*checksums[:2], *self._group_checksums] for name, checksums in self._checksums.items()}
        for names_by_checksum in self._names_by_checksum:
            for names in names_by_checksum.values():
                for index, name in enumerate(names):
                    records[name].append(index)
        return records

    def find_name(self, name: str, record: list[int]) -> str:
        """Return the current name of the object that had `name` and `record` in discovery."""
        checksums = (*record[:2], 0)
        group_checksums = record[2:5]
        indexes = record[5:]
        level = next((level for level in _LEVELS if group_checksums[level] == self._group_checksums[level]), None)
        current_name = name
        if level is None:  # A sibling has been added or removed.
            level = _POSITIONAL
            exact_matches = self._names_by_checksum[_EXACT][checksums[_EXACT]]
            if len(exact_matches) == 1:
                level = _EXACT
                current_name = exact_matches[0]
        elif level != _POSITIONAL or name not in self._checksums:
            current_name = self._names_by_checksum[level][checksums[level]][indexes[level]]
        is_renamed = mask_volatile_values(current_name) != mask_volatile_values(name)
        if current_name not in self._checksums or (level == _POSITIONAL and is_renamed):
            raise CaseNotFoundError(_VANISHED_MESSAGE)
        if current_name in self.find_ambiguous_names(level):
            raise CaseNotFoundError(_SET_ORDER_MESSAGE)
        return current_name

    def find_ambiguous_names(self, level: int) -> dict[str, None]:
        """Return the names that only their order distinguishes at `level`, where a set may have decided that order."""
        if level not in self._ambiguous_names:
            ambiguous_names = self._ambiguous_names[level] = {}
            for names in self._names_by_checksum[level].values():
                if len(names) > 1 and self._digester.may_differ_by_set_order(map(self._objects.get, names)):
                    ambiguous_names.update(dict.fromkeys(names))
        return self._ambiguous_names[level]
