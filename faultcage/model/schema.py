"""External names of fields, declared apart from their Python identifiers.

A field of a dataclass or named tuple that is stored or shown to users declares its name in its annotation:

    exit_code: Annotated[int | None, Key("exit_code")] = None

Code that has a field's external name as a string reaches the field through this module, never through `getattr`.
"""

from annotationlib import get_annotations
from collections.abc import Mapping
from copy import replace
from enum import Enum, auto
from functools import cache
from typing import Annotated, Any, ClassVar, NamedTuple, get_args, get_origin


class Key:
    """The external name of a field: a JSON key, a CSV column or an option name."""

    def __init__(self, name: str) -> None:
        self.name = name


#: In place of a `Key`, for a field that exists only in memory.
TRANSIENT = Key("")


class Redaction(Enum):
    """How secrets are removed from the text in a field before the journal stores it."""

    #: Replace each secret with `***`. This is the default.
    MASK = auto()
    #: Replace each secret with a reference that a resumed run resolves. For text that a test needs in order to run.
    REFERENCE = auto()
    #: As `REFERENCE`, for the text of a list, whose `env.` options can hold short secrets too.
    LIST_TEXT = auto()
    #: Replace each secret with the name of its variable, so that distinct test names stay distinct.
    TEST_NAME = auto()
    #: Store the text unchanged. For identifiers and paths that must match exactly when they are read back.
    NONE = auto()


class FieldSchema(NamedTuple):
    key: Key
    attribute_name: str
    value_type: Any
    redaction: Redaction


@cache
def get_schema(data_type: type) -> dict[str, FieldSchema]:
    """Return the fields of `data_type` by external name, in declaration order and without the transient ones."""
    schema: dict[str, FieldSchema] = {}
    for attribute_name, annotation in get_annotations(data_type).items():
        origin: object = get_origin(annotation)
        if origin is ClassVar:
            continue
        field_name = f"{data_type.__name__}.{attribute_name}"
        if origin is not Annotated:
            raise TypeError(f'{field_name} has no external name: declare it as Annotated[..., Key("name")]')
        value_type, key, *redactions = get_args(annotation)
        if key.name in schema:
            raise TypeError(f"{field_name} repeats the external name {key.name!r}")
        if key is not TRANSIENT:
            schema[key.name] = FieldSchema(key, attribute_name, value_type, next(iter(redactions), Redaction.MASK))
    return schema


def get_field(instance: object, name: str) -> Any:
    """Return the value of the field of `instance` whose external name is `name`."""
    data_type: type = type(instance)
    return getattr(instance, get_schema(data_type)[name].attribute_name)


def to_mapping(instance: object) -> dict[str, Any]:
    """Return the values of the fields of `instance` by external name."""
    data_type: type = type(instance)
    return {name: getattr(instance, field.attribute_name) for name, field in get_schema(data_type).items()}


def from_mapping[T](data_type: type[T], values: Mapping[str, Any]) -> T:
    """Create a `data_type` from `values`, which are keyed by external name."""
    return data_type(**_rekey_by_attribute(data_type, values))


def replace_fields[T](instance: T, values: Mapping[str, Any]) -> T:
    """Return a copy of `instance` with `values`, which are keyed by external name."""
    return replace(instance, **_rekey_by_attribute(type(instance), values))  # type: ignore[arg-type]


def _rekey_by_attribute(data_type: type, values: Mapping[str, Any]) -> dict[str, Any]:
    schema = get_schema(data_type)
    return {schema[name].attribute_name: value for name, value in values.items()}
