"""Redaction of the secrets in a journal, and their restoration when the run is resumed.

Text that only people read, such as a message, is masked irreversibly. In text that a test needs in order to run, such
as its options, a secret is replaced by a reference to its value in the list or the environment. Each field of a record
declares which applies, as a `Redaction`.
"""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import fields, is_dataclass, replace
from enum import EnumType
from functools import cache, lru_cache, partial
from pathlib import Path
from types import NoneType
from typing import Any, cast, get_args

from faultcage.model.options import EntryOptions
from faultcage.model.records import Record, RunHeader
from faultcage.model.schema import FieldSchema, Redaction, get_schema
from faultcage.model.settings import RunSettings, get_option_values
from faultcage.util.errors import SetupError
from faultcage.util.limits import LIST_LIMITS, read_input_file
from faultcage.util.masking import MASK, SecretFinder, encode_secret, is_distinctive
from faultcage.util.secrets import (
    ENV_OPTION,
    find_secret_variables,
    find_secrets_in_text,
    get_known_secrets,
    get_option_secrets,
    mask_secrets,
    parse_secret_option,
    register_list_secrets,
    register_option_secrets,
)

#: The key is `$NAME` for an inherited variable, `NAME` for a list's, `NAME:LINE` if it has several values, and
#: `--OPTION:NAME` for one that an option's command sets. `~ENCODING` follows it if the value was encoded.
_REFERENCE = re.compile(r"@secret:([^@\s]+?)(?:~([a-z\d-]+))?@")
_NAME_PLACEHOLDER = re.compile(r"<\$?(\w+)(?:~([a-z\d-]+))?>")


class SecretRedactor:
    """Redacts the secrets in `list_text`, in `settings` and in the environment."""

    def __init__(self, list_text: str, settings: RunSettings | None = None) -> None:
        register_list_secrets(list_text)
        if settings:
            register_option_secrets(get_option_values(settings))
        self._keys_by_value = {value: key for key, value in _collect_secrets_by_key(list_text).items()}
        self._replacements = _build_replacements(self._keys_by_value)
        self._finder = SecretFinder(self._replacements)
        self._redact_options = cache(self._redact_options_uncached)

    def redact_record(self, record: Record) -> Record:
        """Return `record` with each field redacted as it declares.

        Masks and test names are also applied to `record` itself, so that the run in memory matches its journal.
        """
        if not self._keys_by_value:
            return record
        self._mask_in_place(record)
        return cast(Record, self._insert_references(record))

    def _mask_in_place(self, instance: Any) -> Any:
        """Redact the `MASK` and `TEST_NAME` fields of the dataclass `instance`, and return it."""
        if isinstance(instance, EntryOptions):
            return instance  # shared between tests, and always stored with references
        data_type: type = type(instance)
        for field in _get_text_fields(data_type):
            value = getattr(instance, field.attribute_name)
            if value and field.redaction is Redaction.MASK:
                object.__setattr__(
                    instance, field.attribute_name, _map_values(value, mask_secrets, self._mask_in_place)
                )
            elif value and field.redaction is Redaction.TEST_NAME:
                object.__setattr__(instance, field.attribute_name, _map_strings(value, self.redact_test_name))
        return instance

    def _insert_references(self, instance: Any) -> Any:
        """Return the dataclass `instance`, or a copy of it with its `REFERENCE` and `LIST_TEXT` fields redacted."""
        changes = {}
        data_type: type = type(instance)
        for field in _get_text_fields(data_type):
            value = redacted = getattr(instance, field.attribute_name)
            if isinstance(value, EntryOptions):
                redacted = self._redact_options(value)
            elif field.redaction is Redaction.LIST_TEXT:
                redacted = self.redact_list_text(value)
            elif field.redaction is Redaction.REFERENCE:
                redacted = self.redact_secrets(value)
            elif field.redaction is Redaction.MASK:
                redacted = _map_values(value, str, self._insert_references)
            if redacted != value:
                changes[field.attribute_name] = redacted
        if changes:
            return replace(instance, **changes)
        return instance

    def redact_list_text(self, text: str) -> str:
        """Return `text`, the text of a list, with each secret replaced by a reference."""

        def redact_option(option: re.Match[str]) -> str:
            name, value = parse_secret_option(option[0]) or ("", "")
            if value in self._keys_by_value:
                return f"env.{name}=@secret:{self._keys_by_value[value]}@"
            return option[0]

        if not self._keys_by_value:
            return text
        return self._replace_secrets(ENV_OPTION.sub(redact_option, text))

    def redact_test_name(self, name: str) -> str:
        """Return the test name `name` with each secret replaced by its key, so that distinct names stay distinct."""
        return self._replace_secrets(name, "<{}>")

    def _redact_options_uncached(self, options: EntryOptions) -> EntryOptions:
        variables = dict(options.env)
        for name, secret in find_secret_variables(options.env):
            if secret == variables[name] and secret in self._keys_by_value:
                variables[name] = f"@secret:{self._keys_by_value[secret]}@"
        return self.redact_secrets(replace(options, env=tuple(variables.items())))

    def redact_secrets[T](self, value: T) -> T:
        """Return a copy of `value` with each secret replaced by a reference, which `restore_secrets` resolves."""
        return cast(T, _map_strings(value, self._replace_secrets))

    def _replace_secrets(self, text: str, template: str = "@secret:{}@") -> str:
        """Return `text` with `template`, formatted with the secret's key, in place of each secret."""
        parts: list[str] = []
        position = 0
        for start, end in sorted(self._finder.find_spans(text), key=lambda span: (span[0], -span[1])):
            if start >= position:
                prefix, key = self._replacements[text[start:end]]
                parts += text[position:start], prefix, template.format(key)
                position = end
        return "".join(parts) + text[position:]


def _build_replacements(keys_by_value: dict[str, str]) -> dict[str, tuple[str, str]]:
    """Map each string that discloses a secret in `keys_by_value` to the prefix that is kept and the reference's key."""
    replacements: dict[str, tuple[str, str]] = {}
    for value, key in keys_by_value.items():
        for encoding, encoded in encode_secret(value).items():
            replacements.setdefault(encoded, ("", f"{key}~{encoding}"))
        if is_distinctive(value):
            replacements[value] = ("", key)
    # A short value or a plain word can occur by chance, so it is replaced only in an assignment to its variable.
    for name, value in get_known_secrets():
        if value in keys_by_value and not is_distinctive(value):
            for prefix in (f"{name}=", f"{name}='", f'{name}="'):
                replacements[prefix + value] = (prefix, keys_by_value[value])
    return replacements


def _encode_value(value: str | None, encoding: str | None) -> str | None:
    """Return the secret `value` in the `encoding` that a reference names, or None if it has no such encoding."""
    if value and encoding:
        return encode_secret(value).get(encoding)
    return value


def restore_name_secrets(name: str) -> str:
    """Return the test name that discovery reports, given the redacted `name` that results show."""

    def restore_secret(placeholder: re.Match[str]) -> str:
        variable_name, encoding = placeholder.groups()
        return _encode_value(dict(get_known_secrets()).get(variable_name), encoding) or placeholder[0]

    return _NAME_PLACEHOLDER.sub(restore_secret, name)


def strip_secrets(text: str) -> str:
    """Return the list `text` with its secrets and references masked, so that a file and a journal can be compared."""
    return _REFERENCE.sub(MASK, SecretRedactor(text).redact_list_text(text))


def restore_secrets[T](value: T, list_paths: Collection[str]) -> T:
    """Return a copy of `value`, a stored header, test, settings or list of them, with its references resolved.

    The secrets are read from the environment, the options and `list_paths`. Raise SetupError if one is missing.
    """
    load_secrets = cache(partial(_load_secrets, list_paths))

    def resolve_reference(reference: re.Match[str]) -> str:
        key, encoding = reference.groups()
        secrets_by_key = load_secrets()
        secret = _encode_value(secrets_by_key.get(key) or secrets_by_key.get(f"${key}"), encoding)
        if not secret:
            raise _create_missing_secret_error(key, list_paths)
        return secret

    def restore_text(text: str) -> str:
        return _REFERENCE.sub(resolve_reference, text)

    def restore_option(option: re.Match[str]) -> str:
        option_value = option[0].partition("=")[2]
        if _REFERENCE.fullmatch(option_value):
            return shlex.quote(restore_text(option[0]))
        return option[0]

    if isinstance(value, RunHeader):
        value = replace(value, list_text=ENV_OPTION.sub(restore_option, value.list_text))
    return cast(T, _map_strings(value, restore_text))


def _load_secrets(list_paths: Collection[str]) -> dict[str, str]:
    """Register the secrets in the current content of `list_paths`, and return all secrets by key."""
    contents = [read_input_file(Path(path), LIST_LIMITS) for path in list_paths if os.path.isfile(path)]
    list_text = "\n".join(content.decode("utf-8-sig", "replace") for content in contents)
    list_text = re.sub(r"\r\n?", "\n", list_text)
    register_list_secrets(list_text)
    return _collect_secrets_by_key(list_text)


def _create_missing_secret_error(key: str, list_paths: Collection[str]) -> SetupError:
    """Return the error for a reference to `key` that cannot be resolved."""
    prefix, _, suffix = key.lstrip("$").partition(":")
    if key.startswith("--"):
        variable_name = suffix.partition(":")[0]
        advice = f"Give {prefix} again"
    elif suffix:
        variable_name = prefix
        advice = f"Set it again on line {suffix} of {' + '.join(list_paths)}"
    else:
        variable_name = prefix
        advice = "Set it in the environment"
    return SetupError(
        f"The run needs the secret {variable_name}, and a run directory stores none. {advice}, or start a new run."
    )


def _collect_secrets_by_key(list_text: str) -> dict[str, str]:
    """Return the secrets in the options, the environment and `list_text`, by the key that a reference uses."""
    inherited_secrets = {f"${name}": value for name, value in find_secret_variables(os.environ.items())}
    return {**get_option_secrets(), **inherited_secrets, **_collect_list_secrets(list_text)}


@lru_cache(maxsize=1)
def _collect_list_secrets(list_text: str) -> dict[str, str]:
    """Return the secrets that `list_text` sets, by key."""
    first_line_numbers: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for line_number, name, value in find_secrets_in_text(list_text):
        if not _REFERENCE.search(value):
            first_line_numbers[name].setdefault(value, line_number)
    secrets_by_key: dict[str, str] = {}
    for name, line_numbers_by_value in first_line_numbers.items():
        for value, line_number in line_numbers_by_value.items():
            key = name
            if len(line_numbers_by_value) > 1:
                key += f":{line_number}"
            # One line can give a variable several values.
            if key in secrets_by_key:
                key += f":{len(secrets_by_key)}"
            secrets_by_key[key] = value
    return secrets_by_key


@cache
def _get_text_fields(data_type: type) -> list[FieldSchema]:
    """Return the fields of `data_type` whose declared type can hold text."""
    return [field for field in get_schema(data_type).values() if _can_hold_text(field.value_type)]


def _can_hold_text(value_type: Any) -> bool:
    if arguments := get_args(value_type):
        return any(map(_can_hold_text, arguments))
    return not (value_type in (int, float, bool, NoneType) or isinstance(value_type, EnumType))


def _map_strings(value: Any, convert: Callable[[str], str]) -> Any:
    """Return a copy of `value` in which `convert` has been applied to each string, at any depth."""

    def convert_fields(instance: Any) -> Any:
        changes = {field.name: _map_strings(getattr(instance, field.name), convert) for field in fields(instance)}
        return replace(instance, **changes)

    return _map_values(value, convert, convert_fields)


def _map_values(value: Any, convert_string: Callable[[str], str], convert_dataclass: Callable[[Any], Any]) -> Any:
    """Return `value` with each string and each dataclass in it converted. Dictionary keys and enums are unchanged."""
    if type(value) is str:
        return convert_string(value)
    if isinstance(value, list | tuple):
        items = [_map_values(item, convert_string, convert_dataclass) for item in value]
        if type(value) in (list, tuple):
            return type(value)(items)
        return type(value)(*items)  # a named tuple
    if isinstance(value, dict):
        return {key: _map_values(item, convert_string, convert_dataclass) for key, item in value.items()}
    if is_dataclass(value):
        return convert_dataclass(value)
    return value
