"""The environment of a CTest test, from its ENVIRONMENT and ENVIRONMENT_MODIFICATION properties."""

import os
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from faultcage.importers.ctest_listing import CTestTest
from faultcage.util.text import format_shell_command, quote_shell_argument

_MODIFICATION = re.compile(r"([A-Za-z_]\w*)=(\w+):(.*)", re.S | re.A)
_SEPARATOR_BY_VALUE_TYPE = {"string": "", "path_list": ":", "cmake_list": ";"}


class _Extension(NamedTuple):
    """Text that is appended or prepended to the value of a variable."""

    is_append: bool
    separator: str
    text: str

    def apply_to(self, value: str) -> str:
        """Return `value` with the text added. An empty `value` gets no separator."""
        if not value:
            return self.text
        if self.is_append:
            return value + self.separator + self.text
        return self.text + self.separator + value

    def format_export(self, name: str) -> str:
        """Return the shell command that does what `apply_to` does, to the variable `name`."""
        if self.is_append:
            return f'export {name}="${{{name}:+${name}{self.separator}}}"{quote_shell_argument(self.text)}'
        return f'export {name}={quote_shell_argument(self.text)}"${{{name}:+{self.separator}${name}}}"'


@dataclass
class EnvironmentChanges:
    """The changes that a test makes to the inherited environment."""

    #: A value of None unsets the variable.
    assignments: dict[str, str | None] = field(default_factory=dict)
    #: What is added to the inherited value of each variable, in order.
    extensions: dict[str, list[_Extension]] = field(default_factory=dict)

    @classmethod
    def from_test(cls, test: CTestTest) -> EnvironmentChanges:
        """Read the properties of `test`. Raise ValueError for a modification that CTest also rejects."""
        initial_assignments: dict[str, str | None] = {}
        for assignment in test.properties.get("ENVIRONMENT", ()):
            name, equals_sign, value = assignment.partition("=")
            if name and equals_sign:
                initial_assignments[name] = value
            elif name:
                initial_assignments[name] = None
        changes = cls(dict(initial_assignments))
        for modification in test.properties.get("ENVIRONMENT_MODIFICATION", ()):
            changes._apply_modification(modification, initial_assignments)
        return changes

    def _apply_modification(self, modification: str, initial_assignments: dict[str, str | None]) -> None:
        """Apply `modification`, of the form NAME=OPERATION:TEXT. `reset` restores the `initial_assignments`."""
        match = _MODIFICATION.fullmatch(modification)
        if not match:
            raise ValueError(modification)
        name, operation, text = match.groups()
        if operation not in ("set", "unset", "reset"):
            self._extend_variable(name, operation, text)
            return
        self.extensions.pop(name, None)
        if operation == "set":
            self.assignments[name] = text
        elif operation == "unset":
            self.assignments[name] = None
        elif name in initial_assignments:
            self.assignments[name] = initial_assignments[name]
        else:
            self.assignments.pop(name, None)

    def _extend_variable(self, name: str, operation: str, text: str) -> None:
        """Add `text` to the variable `name` by an `operation` such as `path_list_append`."""
        value_type, _, direction = operation.rpartition("_")
        if value_type not in _SEPARATOR_BY_VALUE_TYPE or direction not in ("append", "prepend"):
            raise ValueError(operation)
        extension = _Extension(direction == "append", _SEPARATOR_BY_VALUE_TYPE[value_type], text)
        if name in self.assignments:
            self.assignments[name] = extension.apply_to(self.assignments[name] or "")
        else:
            self.extensions.setdefault(name, []).append(extension)

    def get_option_assignments(self) -> dict[str, str]:
        """Return the assignments that an `env.NAME=` option can express."""
        return {
            name: value
            for name, value in self.assignments.items()
            if value is not None and value.isprintable() and re.fullmatch(r"[!-~]+", name)
        }

    def get_command_assignments(self) -> dict[str, str | None]:
        """Return the assignments that only a shell command can express."""
        option_assignments = self.get_option_assignments()
        return {name: value for name, value in self.assignments.items() if name not in option_assignments}

    def format_command(self, arguments: list[str]) -> str:
        """Return a shell command that makes the changes that options cannot express, and then runs `arguments`."""
        if assignments := self.get_command_assignments():
            unset_arguments = []
            set_arguments = []
            for name, value in assignments.items():
                if value is None:
                    unset_arguments += ["-u", name]
                else:
                    set_arguments.append(f"{name}={value}")
            arguments = ["env", *unset_arguments, *set_arguments, *arguments]
        command = format_shell_command(arguments)
        exports = [
            extension.format_export(name) for name, extensions in self.extensions.items() for extension in extensions
        ]
        if exports:
            return "; ".join([*exports, f"exec {command}"])
        return command

    def resolve_variables(self) -> dict[str, str]:
        """Return the option assignments, and the extensions applied to the environment of this process."""
        variables = self.get_option_assignments()
        for name, extensions in self.extensions.items():
            variables[name] = os.environ.get(name, "")
            for extension in extensions:
                variables[name] = extension.apply_to(variables[name])
        return variables
