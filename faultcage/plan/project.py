"""The project's option file, and how its options combine with those of one command.

A run in a project uses the project's root as its working directory, whichever subdirectory the command was typed in.
Test names, their history, and the paths in the option file and in lists therefore do not depend on that subdirectory.
"""

import glob
import os
import re
import shlex
import stat
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from faultcage.model import values
from faultcage.model.schema import from_mapping, get_field, replace_fields
from faultcage.model.settings import OPTIONS, RunSettings, Trait, list_options_with_trait, parse_option_values
from faultcage.util.errors import SetupError
from faultcage.util.limits import TOML_LIMITS, check_toml_structure, read_input_file
from faultcage.util.secrets import register_option_secrets
from faultcage.util.text import format_relative_path

PROJECT_FILE_NAME = "faultcage.toml"
PYPROJECT = "pyproject.toml"
_REPOSITORY_MARKERS = (".git", ".hg")
_FAULTCAGE_TABLE = re.compile(rb"""tool["' ]*\.["' ]*faultcage|(?m:^)[ \t]*faultcage *[.=]""")


@dataclass(frozen=True)
class Project:
    root: Path
    #: The option file. It is None outside a project, and the root is then the current directory.
    file: Path | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    #: The value of `results` in the option file, or an empty string.
    results_name: str = ""

    @property
    def results(self) -> Path:
        """The results directory, relative to the current directory if it is below it."""
        # Bazel discards the files that a test writes outside this directory.
        default_name = os.path.join(os.environ.get("TEST_UNDECLARED_OUTPUTS_DIR", ""), "results")
        return Path(format_relative_path(self.root / os.path.expanduser(self.results_name or default_name)))


def find_project(enabled: bool = True) -> Project:
    """Return the nearest project, from the current directory up to the root of its repository.

    If there is none, or `enabled` is false, return a project without options in the current directory.
    """
    cwd = Path.cwd()
    if not enabled:
        return Project(cwd)
    for directory in (cwd, *cwd.parents):
        if project := _load_project(directory):
            return project
        if any(os.path.lexists(directory / marker) for marker in _REPOSITORY_MARKERS):
            break
    return Project(cwd)


def _load_project(directory: Path) -> Project | None:
    """Return the project whose option file is in `directory`, or None if there is no such file."""
    own_table = _read_option_table(directory / PROJECT_FILE_NAME)
    pyproject_table = _read_option_table(directory / PYPROJECT)
    if own_table is not None and pyproject_table is not None:
        raise SetupError(
            f"Both {PROJECT_FILE_NAME} and {PYPROJECT} in {directory} have options for faultcage. Keep one."
        )
    if own_table is not None:
        return _parse_project(directory / PROJECT_FILE_NAME, own_table)
    if pyproject_table is not None:
        return _parse_project(directory / PYPROJECT, pyproject_table)
    return None


def _read_option_table(file: Path) -> Any:
    """Return the unvalidated options in `file`, or None if it is missing or is a pyproject.toml without them."""
    if not os.path.isfile(file):
        return None
    content = read_input_file(file, TOML_LIMITS)
    # A pyproject.toml without a faultcage table is not parsed, so that a syntax error in it stops no run.
    if file.name == PYPROJECT and not _FAULTCAGE_TABLE.search(content):
        return None
    _check_owner(file)
    document = _parse_toml(file, content)
    tool_table = document.get("tool")
    faultcage_table = None
    if isinstance(tool_table, dict):
        faultcage_table = tool_table.get("faultcage")
    # A faultcage.toml may have the same heading as a pyproject.toml.
    if file.name == PYPROJECT or document == {"tool": {"faultcage": faultcage_table}}:
        return faultcage_table
    return document


def _check_owner(file: Path) -> None:
    """Reject another user's `file` in a directory such as /tmp, where anyone could create it to run commands."""
    is_shared_directory = file.parent.stat().st_mode & stat.S_ISVTX
    if is_shared_directory and file.lstat().st_uid not in (0, os.geteuid()):
        raise SetupError(f"{file} belongs to another user, in a shared directory. To ignore it, add --no-project.")


def _parse_toml(file: Path, content: bytes) -> dict[str, Any]:
    """Parse `content`, which was read from `file`."""
    import tomllib

    check_toml_structure(file, content)
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise SetupError(f"{format_relative_path(file)}: the file is not UTF-8 text; save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise SetupError(
            f'{format_relative_path(file)}: invalid TOML: {error}. A string needs straight quotes, as in "10m".'
        ) from None


def _parse_project(file: Path, table: Any) -> Project:
    """Validate the option `table` of `file`, and return the project that it defines."""
    if not isinstance(table, dict):
        raise SetupError(f"{format_relative_path(file)}: tool.faultcage must be a table of options.")
    command_only_names = list_options_with_trait(Trait.NOT_IN_PROJECT)
    parsers = {name: option.parse_value for name, option in OPTIONS.items() if name not in command_only_names}
    parsers["results"] = values.parse_text
    settings: dict[str, Any] = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name not in parsers:
            valid_keys = [valid_name.replace("_", "-") for valid_name in parsers]
            raise SetupError(f"{format_relative_path(file)}: {_describe_invalid_key(key, value, valid_keys)}")
        if name in settings:
            raise SetupError(f"{format_relative_path(file)}: {key} is given twice.")
        try:
            settings[name] = parsers[name](value)
        except ValueError as error:
            raise SetupError(f"{format_relative_path(file)}: {key} {error}.") from None
    results_name = settings.pop("results", "")
    register_option_secrets(settings)
    return Project(file.parent, file, _make_paths_absolute(settings, file.parent), results_name)


def _describe_invalid_key(key: str, value: object, valid_keys: list[str]) -> str:
    """Return the error message for `key`, which has `value` and is not one of `valid_keys`."""
    if key.replace("-", "_") in (*OPTIONS, "resume", "failed", "dry_run"):
        return f"{key} is not allowed in a project file. Give --{key} on the command line."
    if isinstance(value, dict):
        return f"there is no table [{key}]. Write the options without this heading."
    short_option_matches = [name for name, option in OPTIONS.items() if option.short == f"-{key}"]
    suggestions = short_option_matches or get_close_matches(key.lower().lstrip("-"), valid_keys)
    if suggestions:
        return f"there is no option {key!r}; did you mean {' or '.join(suggestions)}?"
    return f"there is no option {key!r}. Choose from: {', '.join(valid_keys)}."


def _make_paths_absolute(settings: dict[str, Any], base_directory: Path) -> dict[str, Any]:
    """Return `settings` with each relative path resolved against `base_directory`."""
    return {name: _make_value_absolute(name, value, base_directory) for name, value in settings.items()}


def _make_value_absolute(option_name: str, value: Any, base_directory: Path) -> Any:
    """Resolve `value` against `base_directory` if the option `option_name` takes a path."""
    if option_name not in OPTIONS or not value:
        return value
    traits = OPTIONS[option_name].traits
    if Trait.FILE in traits and isinstance(value, tuple):
        return tuple(_make_value_absolute(option_name, item, base_directory) for item in value)
    if Trait.FILE in traits or (Trait.PROGRAM in traits and "/" in value):
        return str(base_directory / os.path.expanduser(value))
    if Trait.PREFIX in traits and re.match(r"[\w.][\w.+-]*/", value):
        return f"{shlex.quote(str(base_directory))}/{value}"
    return value


def normalize_explicit_options(options: dict[str, Any]) -> dict[str, Any]:
    """Validate the `options` of one command or API call, and rewrite their paths for use in the project's root."""
    explicit_options = parse_option_values(options)
    cwd = Path.cwd()
    root = find_project(explicit_options.get("project", True)).root
    register_option_secrets(explicit_options)
    if cwd == root:
        return explicit_options
    explicit_options = _make_paths_absolute(explicit_options, cwd)
    for name in list_options_with_trait(Trait.SHELL_COMMAND):
        if command := explicit_options.get(name):
            explicit_options[name] = f"cd {shlex.quote(str(cwd))} || exit 127; {command}"
    for name in explicit_options.keys() & {"list", "tests"}:
        explicit_options[name] = tuple(make_relative_to_root(item, root) for item in explicit_options[name])
    return explicit_options


def make_relative_to_root(name: str, root: Path) -> str:
    """Make the list or test `name` relative to `root`. Return it unchanged unless it is an existing relative path."""
    path, separator, test_name = name.partition("::")
    if os.path.isabs(path) or not matches_existing_path(path, Path.cwd()):
        return name
    return os.path.relpath(path, root) + separator + test_name


def matches_existing_path(path: str, cwd: Path) -> bool:
    """Return True if `path`, relative to `cwd`, is a file, a directory, or a glob that matches one."""
    if not path:
        return False
    if os.path.exists(cwd / path):
        return True
    is_glob = "*" in path and ("/" in path or path.endswith(".py"))
    return is_glob and any(glob.iglob(path, root_dir=cwd, recursive=True))


def build_run_settings(explicit_options: dict[str, Any]) -> RunSettings:
    """Create the settings of a new run. `explicit_options` override the project's, which override the defaults."""
    project = find_project(explicit_options.get("project", True))
    provenance: dict[str, Any] = {
        "project_file": str(project.file or ""),
        "explicit": tuple(name for name in explicit_options if name in OPTIONS),
    }
    return from_mapping(RunSettings, project.settings | explicit_options | provenance)


def build_rerun_settings(previous_settings: RunSettings, explicit_options: dict[str, Any]) -> RunSettings:
    """Create settings with the seed and command line of `previous_settings`, overridden by `explicit_options`.

    The project file is read again, as the lists are.
    """
    if previous_settings.explicit_option_names is None:
        return replace_fields(previous_settings, explicit_options)
    inherited_names = (*previous_settings.explicit_option_names, "seed", "paths")
    inherited_options = {name: get_field(previous_settings, name) for name in inherited_names}
    settings = build_run_settings(inherited_options | explicit_options)
    return replace(settings, th=settings.th or previous_settings.th, python=settings.python or previous_settings.python)


def get_project_options(settings: RunSettings) -> dict[str, Any]:
    """Return the options in the new run's `settings` whose values come from the project file."""
    project_options = find_project(settings.project).settings
    explicit_names = settings.explicit_option_names or ()
    return {
        name: value
        for name, value in project_options.items()
        if name not in explicit_names and value == get_field(settings, name)
    }
