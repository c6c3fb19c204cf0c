"""Detection of the secrets in the environment, in lists and in options, and the registry of their values."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from faultcage.util.masking import Masker, is_trivial

#: A name is a secret's if any of its components ends in one of these, as PGPASSWORD does.
_SECRET_SUFFIXES = (
    *("TOKEN", "SECRET", "SECRETS", "PASSWORD", "PASSWORDS", "PASSWD", "PASSPHRASE", "CREDENTIAL", "CREDENTIALS"),
    *("APIKEY", "ACCESSKEY", "SECRETKEY", "PRIVATEKEY", "AUTHKEY", "AUTHORIZATION", "COOKIE", "WEBHOOK"),
)
#: These indicate a secret only as the last of several components: SORT_KEY_BITS, PASS_MANAGER and PWD are not secret.
_SECRET_LAST_COMPONENTS = frozenset({"KEY", "PASS", "PWD", "PW", "PAT", "AUTH", "JWT", "DSN", "CREDS"})
_SECRET_COMPONENT_SEQUENCE = re.compile("(API|ACCESS|PRIVATE)_KEYS?_|_AUTH_CONFIG|CONNECTION_STRING")
#: A variable whose name ends in one of these holds metadata about a secret, such as its location.
_METADATA_LAST_COMPONENTS = frozenset(
    {"FILE", "PATH", "DIR", "NAME", "TYPE", "LENGTH", "LEN", "SIZE", "COUNT", "LIMIT", "TIMEOUT"}
)
#: An `env.NAME=value` option, delimited by the shell's quoting rules.
ENV_OPTION = re.compile(r"""(?<![^\s\[])(?=['"]?env\.)(?:[^\s\]'"\\]|\\.|'[^'\n]*'|"(?:[^"\\\n]|\\.)*+")++""")
#: `NAME=value` before a command, with a value that the shell does not expand.
_ASSIGNMENT = re.compile(r"""(?<![^\s;(])([A-Z_][A-Z\d_]*)=(?:'([^'\n]*)'|"([^"$`\\\n]*)"|([^\s'"$`\\;&|)]+))""")
#: The user and password, or the token, in a URL. The address of a proxy or a package index often includes them.
_URL_CREDENTIALS = re.compile(r"://(?:[^\s/:@]*:[^\s/@]+|[^\s/:@]{20,})@")


@lru_cache(maxsize=4096)
def is_secret(name: str) -> bool:
    """Return True if the variable `name` holds a secret, as HF_TOKEN and apiKey do but MAX_TOKENS does not."""
    snake_case_name = re.sub("(?<=[a-z])(?=[A-Z])", "_", name)
    components = re.findall("[A-Z]+", snake_case_name.upper())
    if not components or components[-1] in _METADATA_LAST_COMPONENTS:
        return False
    if any(component.endswith(_SECRET_SUFFIXES) for component in components):
        return True
    if len(components) > 1 and components[-1] in _SECRET_LAST_COMPONENTS:
        return True
    return bool(_SECRET_COMPONENT_SEQUENCE.search("_".join(components) + "_"))


def find_secret_variables(variables: Iterable[tuple[str, str | None]]) -> list[tuple[str, str]]:
    """Return the variable name and the value of each secret in `variables`.

    If a name does not indicate a secret, only the credentials of a URL in its value are returned.
    """
    secrets = []
    for name, value in variables:
        if not value:
            continue
        if _holds_secret(name, value):
            secrets.append((name, value))
        else:
            secrets += [(name, credentials) for credentials in _URL_CREDENTIALS.findall(value)]
    return secrets


def _holds_secret(name: str, value: str) -> bool:
    if not is_secret(name) or is_trivial(value):
        return False
    # SSH_KEY and GOOGLE_APPLICATION_CREDENTIALS often hold a path.
    return not (value.startswith("/") and os.path.exists(value))


def parse_secret_option(option_text: str) -> tuple[str, str] | None:
    """Return the name and value in `option_text`, a match of `ENV_OPTION`, or None if it sets no secret."""
    name, value = _parse_env_option(option_text)
    if _holds_secret(name, value):
        return name, value
    return None


def _parse_env_option(option_text: str) -> tuple[str, str]:
    """Return the name and value in `option_text`, or two empty strings if its quoting is invalid."""
    try:
        assignment = shlex.split(option_text)[0].removeprefix("env.")
    except ValueError:
        return "", ""
    name, _, value = assignment.partition("=")
    return name, value


def find_secrets_in_text(text: str) -> Iterator[tuple[int, str, str]]:
    """Yield the line number, name and value of each secret that `text`, a list or a command, sets or comments out."""
    if "=" not in text:
        return
    for line_number, line in enumerate(text.splitlines(), 1):
        if "=" not in line:
            continue
        variables = [(name, "".join(alternatives)) for name, *alternatives in _ASSIGNMENT.findall(line)]
        if "env." in line:
            variables = [*map(_parse_env_option, ENV_OPTION.findall(line)), *variables]
        for name, value in find_secret_variables(variables):
            yield line_number, name, value


@dataclass
class _SecretRegistry:
    """The secrets that this process has found."""

    variables: frozenset[tuple[str, str]] = frozenset()
    #: None until the environment has been scanned.
    masker: Masker | None = None
    #: The secrets in options, keyed by option and variable, as in `--health:TOKEN`.
    option_secrets: dict[str, str] = field(default_factory=dict)


#: Global, so that no message can be printed unmasked.
_registry = _SecretRegistry()


def register_list_secrets(list_text: str) -> Masker:
    """Register the secrets in `list_text` and in the current environment, and return the masker of all secrets."""
    variables = set(find_secret_variables(os.environ.items()))
    variables.update((name, value) for _, name, value in find_secrets_in_text(list_text))
    if _registry.masker is None or not variables <= _registry.variables:
        _registry.variables |= variables
        _registry.masker = Masker(_registry.variables)
    return _registry.masker


def register_option_secrets(option_values: Mapping[str, Any]) -> None:
    """Register the secrets that any text in `option_values` assigns, as in `--recover 'IPMI_PASSWORD=... reset'`."""
    for option_name, text in option_values.items():
        if not (isinstance(text, str) and "=" in text):
            continue
        register_list_secrets(text)
        for index, (_, variable_name, value) in enumerate(find_secrets_in_text(text)):
            key = f"--{option_name.replace('_', '-')}:{variable_name}"
            if index:
                key += f":{index}"
            _registry.option_secrets[key] = value


def get_option_secrets() -> Mapping[str, str]:
    """Return the secrets that `register_option_secrets` found, by key."""
    return _registry.option_secrets


def get_known_secrets() -> frozenset[tuple[str, str]]:
    """Return the name and value of each registered secret. The result is the same object until another is added."""
    if _registry.masker is None:
        register_list_secrets("")
    return _registry.variables


def mask_secrets(text: str) -> str:
    """Return `text` with each registered secret replaced by `***`."""
    masker = _registry.masker or register_list_secrets("")
    return masker.mask_text(text)


def mask_json_secrets(value: Any) -> Any:
    """Return a copy of the JSON data `value` with the secrets in its strings and keys masked."""
    if isinstance(value, str):
        return mask_secrets(value)
    if isinstance(value, list):
        return [mask_json_secrets(item) for item in value]
    if isinstance(value, dict):
        return {mask_secrets(key): mask_json_secrets(item) for key, item in value.items()}
    return value
