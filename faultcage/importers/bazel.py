"""Importing the test targets of a Bazel BUILD file as a list."""

import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from faultcage.adapters.entry_parser import GLOB
from faultcage.adapters.native.entries import find_native_parser, list_native_parsers
from faultcage.adapters.shell import build_command_entry
from faultcage.importers.bazel_package import DEFAULT_CONDITION, UNKNOWN_VALUE, Package, Rule, evaluate_build_file
from faultcage.importers.files import format_dir_option, format_list_path, read_text_file
from faultcage.importers.list_builder import (
    ListBuilder,
    create_error_entry,
    create_python_entry,
    format_option_values,
)
from faultcage.model.entries import Entry, EntryState
from faultcage.model.options import EntryOptions, format_options, parse_options
from faultcage.util.errors import SetupError
from faultcage.util.text import format_shell_command

_BACKENDS = ("cpu", "gpu", "tpu")
_SECONDS_BY_TIMEOUT = {"short": 60, "moderate": 300, "long": 900, "eternal": 3600}
_TIMEOUT_BY_SIZE = {"small": "short", "medium": "moderate", "large": "long", "enormous": "eternal"}
_STANDARD_TEST_RULES = ("py_test", "sh_test", "cc_test")
#: The macros of jaxlib/jax.bzl, which set PYTHONWARNINGS=error unless `env` has it. The older `jax_test` does not.
_JAX_TEST_MACRO = re.compile(r"jax_\w+_test")
#: Attributes that control the build or the visibility of a target, and do not affect how a test runs.
_BUILD_ONLY_ATTRIBUTE = re.compile(
    r"visibility|testonly|licenses|deprecation|features|(\w+_)?(copts|cxxopts|linkopts|defines|includes|hdrs)|"
    r"linkstatic|malloc|stamp|(srcs|python)_version|legacy_create_init|env_inherit"
)
_MAKE_VARIABLE = re.compile(r"\$(?:\$|\((?:(?:location|rootpath|execpath)s? +(?P<label>[^)]+)|[^)]*)\))")


def import_bazel(path: Path, true_conditions: tuple[str, ...] = ()) -> ListBuilder:
    """Import the tests of `path`, a BUILD file or its directory, with the `true_conditions` of select()."""
    build_file = _find_build_file(path)
    package = evaluate_build_file(Path(os.path.abspath(build_file)), true_conditions)
    for condition in true_conditions:
        if condition not in package.conditions:
            raise SetupError(f"--select {condition}: no select() in {build_file} has this condition.")
    builder = ListBuilder(f"The tests of {format_list_path(build_file)}, imported from Bazel.")
    target_names = set()
    for rule in package.rules:
        target_name = str(rule.attributes["name"])
        if rule.kind.endswith("_test"):
            if target_name in target_names:
                raise SetupError(f"{build_file} has two targets named {target_name}.")
            target_names.add(target_name)
            _add_test_rule(package, rule, builder)
        elif _may_define_tests(rule):
            builder.add_note(f"{rule.kind} is not a rule for one test, and is not imported", target_name)
    if package.unevaluated_labels:
        message = "These files were not evaluated, so any tests that their macros generate are missing"
        builder.add_note(message, *package.unevaluated_labels)
    if not target_names:
        raise SetupError("\n".join([f"{build_file} has no test targets.", *builder.format_notes()]))
    false_conditions = [label for label in package.conditions if label not in (*true_conditions, DEFAULT_CONDITION)]
    if false_conditions:
        builder.add_note("These conditions of select() are assumed to be false (see --select)", *false_conditions)
    return builder


def _find_build_file(path: Path) -> Path:
    """Return the BUILD file in `path` if that is a directory, and otherwise `path`."""
    if not path.is_dir():
        return path
    if (path / "BUILD.bazel").is_file():
        return path / "BUILD.bazel"
    return path / "BUILD"


def _may_define_tests(rule: Rule) -> bool:
    """Return True if `rule`, which is not a `*_test` rule, appears to be a suite or a generator of tests."""
    if rule.kind == "test_suite":
        return True
    return "test" in rule.kind and "srcs" in rule.attributes and not rule.kind.endswith(("library", "binary"))


def _add_test_rule(package: Package, rule: Rule, builder: ListBuilder) -> None:
    """Add the entries and notes for the test `rule` of `package` to `builder`."""
    target_name = str(rule.attributes["name"])
    if _JAX_TEST_MACRO.fullmatch(rule.kind):
        builder.add_note("Of the settings that these macros add, only PYTHONWARNINGS is imported", rule.kind)
    elif rule.kind not in _STANDARD_TEST_RULES:
        builder.add_note("The settings that these macros add to their arguments are not imported", rule.kind)
    for attribute in rule.ignored_attributes:
        if not _BUILD_ONLY_ATTRIBUTE.fullmatch(attribute):
            builder.add_note(f"{attribute} is not honoured", target_name)
    try:
        entries = list(_TargetConverter(package, rule, builder).create_entries())
    except ValueError as error:
        builder.add_note(f"These targets are errors until you write their entries, because {error}", target_name)
        entries = [create_error_entry(target_name, f"not imported from Bazel, because {error}")]
    for entry in entries:
        builder.add_entry(target_name, entry)


class _TargetConverter:
    """Converts one test target to entries. Its methods raise ValueError if the target cannot be imported."""

    def __init__(self, package: Package, rule: Rule, builder: ListBuilder) -> None:
        self._package = package
        self._rule_kind = rule.kind
        self._attributes = rule.attributes
        self._builder = builder
        self._name = self._get_attribute("name", str)
        #: Bazel runs a test at the root of a tree that mirrors the workspace.
        self._root = package.workspace or Path.cwd()
        self._binary_path = Path(self._root, "bazel-bin", os.path.relpath(package.directory, self._root), self._name)

    def create_entries(self) -> Iterator[Entry]:
        """Yield one entry for each backend that has its own arguments, and one for the remaining backends."""
        enabled_backends = self._get_enabled_backends()
        disabled_reason = self._get_disabled_reason(enabled_backends)
        # A target that is disabled on every backend becomes a known fault on all of them.
        backends = enabled_backends or list(_BACKENDS)
        options = self._create_options()
        arguments = self._expand_arguments(self._get_strings("args"))
        arguments_by_backend = self._get_attribute("backend_variant_args", dict)
        remaining_backends = []
        for backend in backends:
            if arguments_by_backend.get(backend):
                extra_arguments = self._expand_arguments(self._get_strings("backend_variant_args", backend))
                backend_options = replace(options, backend=(backend,))
                yield self._create_entry(backend_options, [*arguments, *extra_arguments], disabled_reason)
            else:
                remaining_backends.append(backend)
        if not remaining_backends:
            return
        if "enable_backends" in self._attributes and len(backends) < len(_BACKENDS):
            backend_filter = tuple(remaining_backends)
        else:
            # Without an explicit list of backends, a test also runs on hardware that the BUILD file does not know.
            backend_filter = tuple(f"!{backend}" for backend in _BACKENDS if backend not in remaining_backends)
        yield self._create_entry(replace(options, backend=backend_filter), arguments, disabled_reason)

    def _create_entry(self, options: EntryOptions, arguments: list[str], disabled_reason: str) -> Entry:
        """Create and validate an entry with `options` and `arguments`. A `disabled_reason` makes it a known fault."""
        entry = self._create_active_entry(options, arguments)
        options_text = format_options(entry.options)
        if re.search(r"[\r\n]", options_text):
            raise ValueError("an argument or a variable contains a line break")
        # This rejects what the list parser would reject, such as a shard count that is out of range.
        parse_options(options_text)
        if disabled_reason:
            return replace(entry, state=EntryState.KNOWN_FAULT, reason=disabled_reason)
        return entry

    def _create_active_entry(self, options: EntryOptions, arguments: list[str]) -> Entry:
        """Create a Python, shell or binary entry with `options` and `arguments`, according to the target's sources."""
        sources = self._get_strings("srcs")
        options_with_arguments = replace(options, args=tuple(arguments))
        if main_label := self._find_python_main(sources):
            return create_python_entry(self._resolve_label(main_label), options_with_arguments)
        if self._rule_kind == "sh_test" and len(sources) == 1:
            return self._create_shell_entry(self._resolve_label(sources[0]), arguments, options)
        if not self._package.workspace:
            raise ValueError("the binary is built in a workspace, and none was found")
        if framework := self._detect_framework():
            path = format_list_path(self._binary_path)
            return Entry(framework, path, options_with_arguments, is_literal=bool(GLOB.search(path)))
        return self._create_shell_entry(self._binary_path, arguments, options)

    def _detect_framework(self) -> str | None:
        """Return the name of the test framework of the binary or, before that is built, the one that `deps` names."""
        if self._binary_path.is_file():
            if framework := find_native_parser(str(self._binary_path)):
                return framework.name
            return None
        dependencies = str(self._attributes.get("deps")).lower()
        for framework in list_native_parsers():
            if re.search(framework.library_name_pattern, dependencies):
                return framework.name
        message = "These targets are not built, so they are commands; build them and import again to run their cases"
        self._builder.add_note(message, self._name)
        return None

    def _create_shell_entry(self, program: Path, arguments: list[str], options: EntryOptions) -> Entry:
        """Create a shell entry that runs `program` with `arguments` and `options`."""
        if options.shards:
            self._builder.add_note("shard_count is not honoured for a command, which runs whole", self._name)
        relative_program = os.path.join(".", os.path.relpath(program, self._root))
        command = format_shell_command([relative_program, *arguments])
        return build_command_entry(self._name, command, replace(options, skip_code=None, shards=()))

    def _get_runfiles_environment(self) -> dict[str, str]:
        """Return the variables that make `$TEST_SRCDIR/$TEST_WORKSPACE/PATH` the workspace's file PATH, as in Bazel."""
        runfiles_directory = Path(f"{self._binary_path}.runfiles")
        for workspace_name in ("_main", self._read_workspace_name()):
            if (runfiles_directory / workspace_name).is_dir():
                return {"TEST_SRCDIR": str(runfiles_directory), "TEST_WORKSPACE": workspace_name}
        return {"TEST_SRCDIR": str(self._root.parent), "TEST_WORKSPACE": self._root.name}

    def _read_workspace_name(self) -> str:
        """Return the name that a WORKSPACE file declares, or Bazel's default."""
        texts = [read_text_file(path) for path in self._root.glob("WORKSPACE*") if path.is_file()]
        if match := re.search(r"""^workspace\(\s*name\s*=\s*["']([\w.-]+)""", "\n".join(texts), re.M):
            return match[1]
        return "__main__"

    def _find_python_main(self, sources: list[str]) -> str | None:
        """Return the label of the main Python file: `main`, or else one of `sources`. Return None if there is none."""
        if main_label := self._get_attribute("main", str):
            return str(main_label)
        python_sources = [source for source in sources if source.endswith(".py")]
        named_after_target = [source for source in python_sources if re.split("[/:]", source)[-1] == f"{self._name}.py"]
        candidates = named_after_target or python_sources
        if len(candidates) > 1:
            raise ValueError("srcs has several Python files and main is not set")
        return next(iter(candidates), None)

    def _get_enabled_backends(self) -> list[str]:
        """Return the backends on which Bazel runs the target."""
        backends = list(_BACKENDS)
        if "enable_backends" in self._attributes:
            configurations = [*self._get_strings("enable_backends"), *self._get_strings("enable_configs")]
            backends = [backend for backend in backends if any(name.startswith(backend) for name in configurations)]
        disabled_backends = self._get_strings("disable_backends")
        return [
            backend
            for backend in backends
            if backend not in disabled_backends and "manual" not in self._get_strings("backend_tags", backend)
        ]

    def _get_disabled_reason(self, enabled_backends: list[str]) -> str:
        """Return why Bazel never runs the target, given its `enabled_backends`, or an empty string if Bazel runs it."""
        if not enabled_backends:
            return "disabled on every backend in Bazel"
        if "@platforms//:incompatible" in str(self._attributes.get("target_compatible_with")):
            return "marked incompatible in Bazel"
        if "manual" in self._get_strings("tags"):
            return "tagged manual in Bazel"
        return ""

    def _create_options(self) -> EntryOptions:
        """Create the options that all of the target's entries share."""
        timeout_name = self._get_attribute("timeout", str) or _TIMEOUT_BY_SIZE.get(self._get_attribute("size", str), "")
        shard_counts = self._get_shard_counts()
        environment = self._get_runfiles_environment() | self._get_environment()
        tags = self._get_strings("tags")
        return EntryOptions(
            timeout=_SECONDS_BY_TIMEOUT.get(timeout_name),
            env=tuple(sorted(environment.items())),
            labels=format_option_values(tag for tag in tags if UNKNOWN_VALUE not in tag),
            dir=format_dir_option(self._root),
            alone="exclusive" in tags or "exclusive-if-local" in tags,
            shards=tuple(sorted(shard_counts.items())),
        )

    def _get_shard_counts(self) -> dict[str, int]:
        """Return the shard count of each backend. The empty key applies to all other backends."""
        shard_counts = self._attributes.get("shard_count", {})
        if not isinstance(shard_counts, dict):
            shard_counts = {"": shard_counts}
        elif shard_counts and not shard_counts.keys() >= set(_BACKENDS):
            shard_counts = {"": 1, **shard_counts}
        if not all(isinstance(count, int) for count in shard_counts.values()):
            raise _create_unknown_value_error("shard_count")
        return {backend: count for backend, count in shard_counts.items() if count > 0}

    def _get_environment(self) -> dict[str, str]:
        """Return the `env` attribute over the defaults of the target's macro, with its Make variables expanded."""
        environment = self._get_attribute("env", dict)
        if _JAX_TEST_MACRO.fullmatch(self._rule_kind):
            environment = {"PYTHONWARNINGS": "error"} | environment
        if not all(isinstance(value, str) and UNKNOWN_VALUE not in value for value in environment.values()):
            raise _create_unknown_value_error("env")
        return {name: self._expand_make_variables(value) for name, value in environment.items()}

    def _expand_arguments(self, arguments: list[str]) -> list[str]:
        """Expand the Make variables in `arguments`, and split each as a shell would, which is what Bazel does."""
        return [token for argument in arguments for token in shlex.split(self._expand_make_variables(argument))]

    def _expand_make_variables(self, text: str) -> str:
        """Expand `$$`, and `$(location LABEL)` for a source file, in `text`."""

        def expand_variable(variable: re.Match[str]) -> str:
            if variable[0] == "$$":
                return "$"
            if variable["label"]:
                path = self._package.resolve_label(variable["label"].strip())
                if path and path.is_file():
                    return os.path.relpath(path, self._root)
            raise _create_unknown_value_error(variable[0])

        return _MAKE_VARIABLE.sub(expand_variable, text)

    def _resolve_label(self, label: str) -> Path:
        path = self._package.resolve_label(label)
        if path is None:
            raise ValueError(f"{label} cannot be resolved without Bazel")
        return path

    def _get_attribute(self, name: str, expected_type: type) -> Any:
        """Return the attribute `name`, or the empty value of `expected_type` if it is not set."""
        value = self._attributes.get(name, expected_type())
        if not isinstance(value, expected_type) or (isinstance(value, str) and UNKNOWN_VALUE in value):
            raise _create_unknown_value_error(name)
        return value

    def _get_strings(self, name: str, backend: str | None = None) -> list[str]:
        """Return the list attribute `name` or, with a `backend`, that item of the dictionary attribute `name`."""
        if backend is None:
            strings = self._get_attribute(name, list)
        else:
            strings = self._get_attribute(name, dict).get(backend, [])
        if not isinstance(strings, list) or not all(isinstance(string, str) for string in strings):
            raise ValueError(f"{name} is not a list of strings")
        # Tags that come from another repository only select the machines that Bazel uses.
        if not name.endswith("tags") and any(UNKNOWN_VALUE in string for string in strings):
            raise _create_unknown_value_error(name)
        return strings


def _create_unknown_value_error(name: str) -> ValueError:
    """Return the error for the attribute or Make variable `name`, whose value was not evaluated."""
    return ValueError(f"the value of {name} is known only to Bazel")
