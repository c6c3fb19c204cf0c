"""Computing digests that are equal in every process for equal objects."""

from __future__ import annotations

import contextlib
import gc
import re
from binascii import crc32
from collections import Counter, defaultdict
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, Iterable, Iterator, NamedTuple

MEMORY_ADDRESS = re.compile(r"(?<= at 0x)[0-9a-f]{6,}|(?<= id=')\d{6,}")
#: What looks like an address, a pid, a time, a uuid, a random number or a temporary name.
_VOLATILE_VALUE = re.compile(r"tmp\w+|-?\d+\.\d+(?:e-?\d+)?|\d\d:\d\d:\d\d|[0-9a-f]{4,}")
_MAX_DEPTH = 6
#: The parts of an object that has more are only counted.
_MAX_PART_COUNT = 100
_MAX_SET_MEMBER_DEPTH = 4
_CONTAINER_TYPES = (list, tuple, dict, set, frozenset)


class Digest(NamedTuple):
    #: A checksum of all that an object contains.
    exact: int
    #: A checksum that ignores volatile values, and the order of a list.
    stable: int


def mask_volatile_values(text: str) -> str:
    return _VOLATILE_VALUE.sub("#", text)


def combine_checksums(checksums: Iterable[int]) -> int:
    return hash(tuple(checksums)) & 0xFFFFFFFF


class Digester:
    """Reads objects without calling their methods, except `repr` of one with no visible parts, such as an array."""

    def __init__(self) -> None:
        #: By id and depth. Each entry keeps its object alive, so that no other object gets the same id.
        self._cache: dict[tuple[int, int], tuple[Digest, Any]] = {}
        self._class_attributes: dict[int, dict[str, Any]] = {}
        #: For the id of each member of any set: the ids of those sets.
        self._containing_sets: dict[int, list[int]] | None = None

    def get_function_state(self, owner: Any, attribute: str) -> Any:
        """Return the function `attribute` of `owner` with its class's attributes, since the class may be generated."""
        if id(owner) not in self._class_attributes:
            attributes = self._class_attributes[id(owner)] = {}
            if isinstance(owner, type):
                for name, value in vars(owner).items():
                    if not name.startswith(("test", "_", "pytestmark")):
                        attributes[name] = value
        return getattr(owner, attribute, None), self._class_attributes[id(owner)]

    def compute_digest(self, value: Any, depth: int = _MAX_DEPTH) -> Digest:
        """Return the digest of `value` and of `depth` levels of its parts."""
        key = id(value), depth
        if key not in self._cache:
            self._cache[key] = self._compute_new_digest(value, depth), value
        return self._cache[key][0]

    def _compute_new_digest(self, value: Any, depth: int) -> Digest:
        value_type = type(value)
        label, parts = _decompose_object(value)
        if not (parts or label or value_type in _CONTAINER_TYPES):
            with contextlib.suppress(Exception):
                label = MEMORY_ADDRESS.sub("", repr(value))
        stable_label = ""
        if value_type is not float:
            stable_label = mask_volatile_values(label)
        exact_header = crc32(f"{value_type.__name__} {label}".encode(errors="replace"))
        stable_header = crc32(f"{value_type.__name__} {stable_label}".encode(errors="replace"))
        if not depth or len(parts) > _MAX_PART_COUNT:
            return Digest(combine_checksums((exact_header, len(parts))), combine_checksums((stable_header, len(parts))))

        part_digests = [self.compute_digest(part, depth - 1) for part in parts]
        exact_checksums = [digest.exact for digest in part_digests]
        stable_checksums = [digest.stable for digest in part_digests]
        if value_type is dict:
            exact_checksums = _combine_pairs(exact_checksums)
            stable_checksums = _combine_pairs(stable_checksums)
        if value_type in (dict, set, frozenset):
            exact_checksums.sort()
        if value_type in (dict, set, frozenset, list):
            stable_checksums.sort()
        exact = combine_checksums((exact_header, *exact_checksums))
        return Digest(exact, combine_checksums((stable_header, *stable_checksums)))

    def may_differ_by_set_order(self, values: Iterable[Any]) -> bool:
        """Return True if two of `values` contain different members of one set, which are hashed by their addresses."""
        id_sets = [set(_find_address_hashed_ids(value, _MAX_SET_MEMBER_DEPTH)) for value in values]
        differing_ids = set.union(*id_sets) - set.intersection(*id_sets)
        if not differing_ids:
            return False
        if self._containing_sets is None:
            self._containing_sets = _index_set_members()
        containing_sets = self._containing_sets
        member_counts = Counter(set_id for member_id in differing_ids for set_id in containing_sets.get(member_id, ()))
        return any(count > 1 for count in member_counts.values())


def _combine_pairs(checksums: list[int]) -> list[int]:
    """Return a checksum for each item of a dictionary, whose keys and values alternate in `checksums`."""
    return list(map(combine_checksums, zip(checksums[::2], checksums[1::2])))


def _index_set_members() -> dict[int, list[int]]:
    """Return the ids of the sets that contain each object, by its id. An object in a tuple counts too."""
    containing_sets = defaultdict(list)
    for container in gc.get_objects():
        if type(container) not in (set, frozenset):
            continue
        for member in container:
            if type(member) is not tuple:
                member = (member,)
            for part in member:
                containing_sets[id(part)].append(id(container))
    return containing_sets


def _find_address_hashed_ids(value: Any, depth: int) -> Iterator[int]:
    """Yield the id of each object that is hashed by its address, in `value` and `depth` levels of its parts."""
    if type(value).__hash__ is object.__hash__:  # type: ignore[comparison-overlap]
        yield id(value)
    _, parts = _decompose_object(value)
    if depth and len(parts) <= _MAX_PART_COUNT:
        for part in parts:
            yield from _find_address_hashed_ids(part, depth - 1)


def _decompose_object(value: Any) -> tuple[str, list[Any]]:
    """Return a label for `value`, if it has one, and the objects that it refers to."""
    value_type = type(value)
    if issubclass(value_type, (type, ModuleType, BuiltinFunctionType)):
        return str(getattr(value, "__name__", "")), []
    if value_type is FunctionType:
        code = value.__code__
        constants = [constant for constant in code.co_consts if type(constant) in (int, float, str)]
        closure_values = gc.get_referents(*value.__closure__ or ())
        label = f"{value.__qualname__} {code.co_firstlineno} {code.co_names} {crc32(code.co_code)} {constants}"
        return label, [*closure_values, *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    if value_type is dict:
        return "", [part for item in list(value.items()) for part in item]
    if value_type in _CONTAINER_TYPES:
        return "", list(value)
    if issubclass(value_type, (str, bytes, int, float)):
        return "", []
    attributes = {}
    with contextlib.suppress(AttributeError):
        attributes = object.__getattribute__(value, "__dict__")
    referents = [part for part in gc.get_referents(value) if part is not value_type and part is not attributes]
    return "", [*list(attributes.values()), *referents]
