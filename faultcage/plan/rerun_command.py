"""The command line that reruns one test of a stored run."""

import os
import shlex
from pathlib import Path

from faultcage.adapters.registry import get_entry_parser
from faultcage.model.records import RunHeader, Test
from faultcage.model.schema import get_field
from faultcage.model.settings import (
    OPTIONS,
    RunSettings,
    Trait,
    format_option_arguments,
    get_default,
    list_options_with_trait,
)


def build_rerun_arguments(header: RunHeader, test: Test) -> list[str]:
    """Return the arguments that rerun `test` from `header.cwd`, and in a project from the current directory too."""
    settings = header.settings
    arguments = _build_list_arguments(header)
    arguments += ["--seed", str(test.seed)]
    trailing_arguments = []
    for name in list_options_with_trait(Trait.DECISIVE):
        if not _is_required_for_rerun(name, settings, test):
            continue
        value = get_field(settings, name)
        if name == "args" and value:
            trailing_arguments = ["--", *shlex.split(value)]
        else:
            arguments += format_option_arguments(name, value) or format_option_arguments(name, "")
    test_name = _disambiguate_path(test.name, header)
    if test_name.startswith("-"):
        arguments.append("--test")
    return [*arguments, test_name, *trailing_arguments]


def _build_list_arguments(header: RunHeader) -> list[str]:
    """Return the `--list` arguments of a rerun."""
    settings = header.settings
    if settings.project_file and not (settings.list or settings.list_is_configured):
        return format_option_arguments("list", "")
    if settings.paths and settings.list_is_configured:
        return []  # With an explicit --list, a path would only select from that list.
    return format_option_arguments("list", tuple(_disambiguate_path(name, header) for name in settings.list))


def _is_required_for_rerun(name: str, settings: RunSettings, test: Test) -> bool:
    """Return True if the command that reruns `test` must repeat the option `name` of `settings`."""
    value = get_field(settings, name)
    if name == "isolation" and value == "bundle":
        return False
    if Trait.PROGRAM in OPTIONS[name].traits:
        return bool(value) and name in get_entry_parser(test.kind).runtime_options
    if settings.project_file:
        # The project supplies its options again. An explicit option overrode them, even if it has the default value.
        return name in (settings.explicit_option_names or ())
    return bool(value != get_default(name))


def _disambiguate_path(name: str, header: RunHeader) -> str:
    """Return `name`, made relative to the current directory if a file there would shadow the one in the project."""
    path, separator, test_id = name.partition("::")
    is_in_subdirectory = header.settings.project_file and Path(header.cwd) in Path.cwd().parents
    if is_in_subdirectory and not os.path.isabs(path) and os.path.exists(path):
        return os.path.relpath(Path(header.cwd, path)) + separator + test_id
    return name
