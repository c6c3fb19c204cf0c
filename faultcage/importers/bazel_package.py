"""The result of evaluating a BUILD file, and the child process that evaluates it.

The Starlark library is native code, so a file can exhaust its stack or memory where Python cannot intervene.
"""

import pickle
import signal
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from faultcage.importers.files import format_list_path, read_nested_text_file
from faultcage.model.launch import build_module_command
from faultcage.util.errors import SetupError
from faultcage.util.limits import (
    MAX_STARLARK_CPU_SECONDS,
    MAX_STARLARK_MEMORY_BYTES,
    STARLARK_LIMITS,
    create_limit_error,
    format_size,
)
from faultcage.util.text import get_last_line

#: The placeholder for a value that only Bazel can compute.
UNKNOWN_VALUE = "<unknown to faultcage>"
DEFAULT_CONDITION = "//conditions:default"
_WORKSPACE_FILES = ("MODULE.bazel", "WORKSPACE", "WORKSPACE.bazel", "REPO.bazel")


class Rule(NamedTuple):
    """One call of a rule or of a macro that was not evaluated."""

    kind: str
    attributes: dict[str, Any]
    #: The names of the other attributes that the call sets. Their values are not read.
    ignored_attributes: list[str]


@dataclass
class Package:
    """A Bazel package: the directory of a BUILD file, and the rules that the file calls."""

    directory: Path
    #: The root of the workspace, or None if none was found.
    workspace: Path | None
    rules: list[Rule] = field(default_factory=list)
    #: The labels of the .bzl files that were not evaluated, as an ordered set.
    unevaluated_labels: dict[str, None] = field(default_factory=dict)
    #: The conditions of every select(), as an ordered set.
    conditions: dict[str, None] = field(default_factory=dict)

    def resolve_label(self, label: str, base_directory: Path | None = None) -> Path | None:
        """Return the file that `label` names. A relative label starts in `base_directory`, by default the package's.

        Return None for a label in another repository, or in a workspace that was not found.
        """
        if label.removeprefix("@").startswith("//"):
            if self.workspace is None:
                return None
            return self.workspace / label.lstrip("@/").replace(":", "/").lstrip("/")
        if label.startswith("@"):
            return None
        return (base_directory or self.directory) / label.removeprefix(":")


class EvaluationRequest(NamedTuple):
    """What the child process reads from its standard input. It replies with a Package or a SetupError."""

    #: The package to fill in.
    package: Package
    build_file: Path
    source: str
    #: The conditions of select() that are true.
    true_conditions: tuple[str, ...]


def evaluate_build_file(build_file: Path, true_conditions: tuple[str, ...]) -> Package:
    """Evaluate the absolute path `build_file` in a child process, with the `true_conditions` of select()."""
    package = Package(build_file.parent, _find_workspace(build_file))
    source = read_nested_text_file(build_file, STARLARK_LIMITS)
    request = EvaluationRequest(package, build_file, source, true_conditions)
    command = build_module_command("faultcage.importers.starlark_evaluator")
    child = subprocess.run(command, input=pickle.dumps(request), capture_output=True)
    if child.returncode != 0:
        raise _explain_child_failure(build_file, child)
    reply: Package | SetupError = pickle.loads(child.stdout)
    if isinstance(reply, SetupError):
        raise reply
    return reply


def _find_workspace(build_file: Path) -> Path | None:
    """Return the nearest directory above `build_file` that is the root of a workspace."""
    for directory in build_file.parents:
        if any((directory / name).is_file() for name in _WORKSPACE_FILES):
            return directory
    return None


def _explain_child_failure(build_file: Path, child: subprocess.CompletedProcess[bytes]) -> SetupError:
    """Return the error for a `child` that ended without a reply while it evaluated `build_file`."""
    location = format_list_path(build_file)
    description = "the evaluation of a BUILD file"
    if child.returncode == -signal.SIGXCPU:
        return create_limit_error(location, description, f"{MAX_STARLARK_CPU_SECONDS} s of CPU time")
    if child.returncode < 0:
        cause = signal.strsignal(-child.returncode)
    else:
        cause = get_last_line(child.stderr.decode(errors="replace"))
    memory_limit = format_size(MAX_STARLARK_MEMORY_BYTES)
    maximum = f"{memory_limit} of memory and {STARLARK_LIMITS.max_nesting} levels of nesting"
    return create_limit_error(location, description, f"{maximum}, and this one ended with: {cause}")
