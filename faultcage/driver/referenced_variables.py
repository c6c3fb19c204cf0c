"""Choosing the inherited variables that a reproducer needs, without knowing the vendor that reads them.

A variable is recorded if the code under test names it, or if its value is a mere switch. Any other may be private.
"""

import re
from collections.abc import Mapping

from faultcage.util.secrets import is_secret, mask_secrets

#: These describe the login session, the job or the driver, and would be wrong on the reader's machine.
_SESSION_VARIABLE = re.compile(
    r"_|PATH|HOME|USER(NAME)?|LOGNAME|MAIL|SHELL|SHLVL|(OLD)?PWD|TERM|COLUMNS|LINES|DISPLAY|HOST(NAME)?|TMP(DIR)?|TEMP"
    r"|VIRTUAL_ENV|CONDA_PREFIX|PYTHONOPTIMIZE|PYTEST_CURRENT_TEST|GTEST_RANDOM_SEED|XML_OUTPUT_FILE|TESTBRIDGE_\w+"
    r"|TEST_(ROOT|PYTHON|TH|SCRATCH|TMPDIR|PREMATURE_EXIT_FILE)|G?TEST_(TOTAL_SHARDS|SHARD_\w+)"
    r"|(FAULTCAGE|SSH|XDG|SLURM)_\w+|(?i:\w+_proxy)"
)
_SCALAR = r"(?i:-?\d{1,5}(\.\d{1,5})?|true|false|on|off|yes|no)"
#: One item of a value such as `1`, `0,1` or `--fuse=true --level=2`.
_SWITCH = re.compile(rf"([A-Za-z_-]+[=:])?{_SCALAR}|--[a-z_-]+")
_NUMERIC_SECRET_NAME = re.compile(r"(^|_)(PIN|OTP|CODE|PASSCODE)($|_)", re.I)
#: A name that the value assigns, as in `--password=x`.
_ASSIGNED_NAME = re.compile(r"(?<![\w-])([\w-]+)[=: ]")
_LONG_TOKEN = re.compile(r"[A-Za-z0-9+]{16,}|[0-9a-fA-F-]{32,}")


def select_referenced_variables(
    environment: Mapping[str, str], identifiers: set[str]
) -> tuple[dict[str, str] | None, list[str] | None]:
    """Return the variables of `environment` to record, and the names of those that are needed but may be secret.

    `identifiers` are those in the code under test. One that ends in an underscore stands for the names that it starts.
    """
    variables = {}
    withheld_names = []
    for name, value in sorted(environment.items()):
        if _SESSION_VARIABLE.fullmatch(name):
            continue
        prefixes = [name[: match.end()] for match in re.finditer(r"(?<=[^_])_", name)]
        is_referenced = not identifiers.isdisjoint([name, *prefixes])
        if not (is_referenced or _is_switch(value)):
            continue
        if not _may_be_secret(name, value):
            variables[name] = value
        elif is_referenced:
            withheld_names.append(name)
    return variables or None, withheld_names or None


def _is_switch(value: str) -> bool:
    return all(_SWITCH.fullmatch(item) for item in re.split("[ ,;]+", value.strip()))


def _may_be_secret(name: str, value: str) -> bool:
    if is_secret(name) or _NUMERIC_SECRET_NAME.search(name) or mask_secrets(value) != value:
        return True
    if "://" in value or any(map(is_secret, _ASSIGNED_NAME.findall(value))):
        return True
    # A generated key is longer than a word, and is not all lowercase letters.
    return any(not (token.isalpha() and token.islower()) for token in _LONG_TOKEN.findall(value))
