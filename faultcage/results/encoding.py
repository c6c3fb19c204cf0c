"""Conversion between records and the JSON lines of a journal. A field that has its default value is omitted."""

import json
from collections.abc import Callable
from dataclasses import MISSING, fields, is_dataclass
from enum import EnumType
from functools import cache
from types import NoneType
from typing import Any, Union, get_args, get_origin

from faultcage.model.options import EntryOptions, format_options, parse_options
from faultcage.model.outcomes import Cause
from faultcage.model.records import Purpose, Record, RunHeader, Session
from faultcage.model.schema import get_schema
from faultcage.model.settings import RunSettings

#: Increment it once in each release that adds a stored field or changes one's key, default or meaning.
FORMAT = 3
_RECORD_TYPES: dict[str, type] = {record_type.journal_tag: record_type for record_type in get_args(Record)}
_FORMAT_1_KEYS = frozenset({"settled", "aside", "partial"})

type _Decoder = Callable[[Any], Any]


class NewerFormatError(Exception):
    """The journal was written by a later release. The argument is its format version."""


def encode_record(record: Record) -> bytes:
    """Return the journal line for `record`."""
    data: dict[str, Any] = {"record": record.journal_tag}
    # A session also stores the version, so that an older release rejects a run that a newer one has resumed.
    if isinstance(record, RunHeader | Session):
        data["format"] = FORMAT
    return _to_json(data | _encode_object(record)).encode() + b"\n"


def decode_record(line: bytes) -> Record:
    """Return the record in `line`. Raise ValueError if it is not a complete record."""
    try:
        data = json.loads(line.decode())
        if (version := data.pop("format", FORMAT)) > FORMAT:
            raise NewerFormatError(version)
        record: Record = _create_object_decoder(_RECORD_TYPES[data.pop("record")])(data)
    except (AttributeError, KeyError, RecursionError, TypeError) as error:
        raise ValueError(error) from None
    return record


@cache
def _get_stored_fields(data_type: type) -> list[tuple[str, str, Any]]:
    """Return the key, the attribute name and the omitted value of each stored field of `data_type`."""
    defaults = {field.name: field.default for field in fields(data_type)}
    if data_type is RunSettings:
        # Every setting is stored, so that a resumed run keeps its own even if a default changes.
        defaults = dict.fromkeys(defaults, MISSING)
    return [(key, field.attribute_name, defaults[field.attribute_name]) for key, field in get_schema(data_type).items()]


def _encode_object(instance: Any) -> Any:
    if isinstance(instance, EntryOptions):
        return format_options(instance)
    data_type: type = type(instance)
    return {
        key: value
        for key, attribute_name, default in _get_stored_fields(data_type)
        if (value := getattr(instance, attribute_name)) != default
    }


_to_json = json.JSONEncoder(separators=(",", ":"), default=_encode_object, check_circular=False).encode


@cache
def _create_object_decoder(data_type: type) -> _Decoder:
    """Return the function that creates an instance of the dataclass `data_type` from its JSON object."""
    field_decoders = {
        key: (field.attribute_name, _create_decoder(field.value_type)) for key, field in get_schema(data_type).items()
    }

    def decode_object(data: dict[str, Any]) -> Any:
        if not _FORMAT_1_KEYS.isdisjoint(data):
            _migrate_format_1(data)
        arguments = {}
        for key, value in data.items():
            attribute_name, decode_value = field_decoders[key]
            if decode_value is not None and value is not None:
                value = decode_value(value)
            arguments[attribute_name] = value
        return data_type(**arguments)

    return decode_object


def _create_decoder(value_type: Any) -> _Decoder | None:
    """Return the function that converts a JSON value to `value_type`, or None if it needs no conversion."""
    origin = get_origin(value_type)
    if origin is Union:
        return _create_decoder(next(member for member in get_args(value_type) if member is not NoneType))
    if origin is tuple:
        return _decode_tuple
    if origin is list and (decode_item := _create_decoder(get_args(value_type)[0])):
        return lambda items: list(map(decode_item, items))
    if value_type is EntryOptions:
        return parse_options
    if isinstance(value_type, EnumType):
        return value_type
    if isinstance(value_type, type) and is_dataclass(value_type):
        return _create_object_decoder(value_type)
    return None


def _decode_tuple(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(value)
    return value  # format 1 stored `list` as one string, which `RunSettings` converts


def _migrate_format_1(data: dict[str, Any]) -> None:
    """Update `data` from format 1, which had other keys for two fields and stored two typed values as text."""
    if "aside" in data:
        data["rerun"] = data.pop("aside")
    if "settled" in data:
        data["preset"] = data.pop("settled")
        if data["preset"].get("message", "").startswith("bad merge: "):
            data["preset"]["cause"] = Cause.BAD_MERGE
    if description := data.pop("partial", ""):
        if description in Purpose:
            data["purpose"] = description
        else:
            data["bad_merge"] = "bad merge" in description
