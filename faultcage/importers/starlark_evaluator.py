"""The child process that evaluates a BUILD file without Bazel, to record the rules that it calls.

Each function that only Bazel has is replaced by a stub, which records the call.
"""

import pickle
import re
import resource
import sys
from functools import partial
from pathlib import Path
from typing import Any

import starlark

from faultcage.importers.bazel_glob import glob_package
from faultcage.importers.bazel_package import DEFAULT_CONDITION, UNKNOWN_VALUE, EvaluationRequest, Package, Rule
from faultcage.importers.files import format_list_path, read_nested_text_file
from faultcage.util.errors import SetupError
from faultcage.util.limits import (
    MAX_STARLARK_CPU_SECONDS,
    MAX_STARLARK_LOAD_DEPTH,
    MAX_STARLARK_MEMORY_BYTES,
    MAX_STARLARK_RESULT_BYTES,
    STARLARK_LIMITS,
    create_limit_error,
    format_size,
)

#: These macros are always stubbed. They take settings per backend, which a list needs and their expansion would lose.
_PER_BACKEND_MACRO = re.compile(r"jax_(\w+_)?test")
_IMPORTED_ATTRIBUTES = [
    *("name", "srcs", "main", "args", "env", "shard_count", "size", "timeout", "tags", "target_compatible_with"),
    *("enable_backends", "disable_backends", "enable_configs", "backend_tags", "backend_variant_args", "deps"),
]
# Starlark cannot pass a function to Python, so a stub passes only the imported attributes, and the others' names.
_STUB_FACTORY_SOURCE = f"""
def _create_stub(kind):
    def record_call(*args, **kwargs):
        if "name" in kwargs:
            attributes = {{key: kwargs[key] for key in {_IMPORTED_ATTRIBUTES!r} if kwargs.get(key) != None}}
            ignored_attributes = [key for key in kwargs if key not in {_IMPORTED_ATTRIBUTES!r} and kwargs[key]]
            _record_rule(kind, attributes, ignored_attributes)
        return [{UNKNOWN_VALUE!r}]
    return record_call
"""


def main() -> None:
    """Read an EvaluationRequest from standard input, and write a Package or a SetupError to standard output."""
    _lower_resource_limit(resource.RLIMIT_CORE, 0)
    _lower_resource_limit(resource.RLIMIT_CPU, MAX_STARLARK_CPU_SECONDS)
    _lower_resource_limit(resource.RLIMIT_AS, MAX_STARLARK_MEMORY_BYTES)
    request: EvaluationRequest = pickle.load(sys.stdin.buffer)
    try:
        reply = pickle.dumps(_Evaluator(request).evaluate_package())
        if len(reply) > MAX_STARLARK_RESULT_BYTES:
            location = format_list_path(request.build_file)
            raise create_limit_error(location, "the result of a BUILD file", format_size(MAX_STARLARK_RESULT_BYTES))
    except (SetupError, OSError) as error:
        reply = pickle.dumps(SetupError(str(error)))
    sys.stdout.buffer.write(reply)


def _lower_resource_limit(resource_id: int, maximum: int) -> None:
    """Set the soft limit of `resource_id` to `maximum`, unless it is lower already."""
    soft_limit, hard_limit = resource.getrlimit(resource_id)
    if soft_limit == resource.RLIM_INFINITY or soft_limit > maximum:
        resource.setrlimit(resource_id, (maximum, hard_limit))


class _Evaluator:
    """Evaluates one BUILD file and the .bzl files that it loads."""

    def __init__(self, request: EvaluationRequest) -> None:
        self._request = request
        self._package = request.package
        #: None for a file that is being evaluated, which ends a cycle of loads, or whose evaluation failed.
        self._modules_by_path: dict[Path, starlark.FrozenModule | None] = {}
        self._globals = starlark.Globals.extended_by([starlark.LibraryExtension.StructType])
        self._use_bzl_files = True
        self._load_depth = 0

    def evaluate_package(self) -> Package:
        """Evaluate the BUILD file, and return the package with its rules."""
        try:
            self._evaluate_with_fallback()
        except starlark.StarlarkError as error:
            location = format_list_path(self._request.build_file)
            raise SetupError(f"{location} cannot be evaluated without Bazel:\n{error}") from None
        return self._package

    def _evaluate_with_fallback(self) -> None:
        """Evaluate the BUILD file with the project's macros or, if that fails, with stubs for them."""
        try:
            self._evaluate_file(self._request.build_file, self._request.source)
        except starlark.StarlarkError:
            # A macro may need more of Bazel than the stubs provide.
            if not any(self._modules_by_path.values()):
                raise
            self._use_bzl_files = False
            self._package.rules.clear()
            self._evaluate_file(self._request.build_file, self._request.source)

    def _evaluate_file(self, path: Path, source: str) -> starlark.FrozenModule:
        """Evaluate `source`, the text of `path`, and return its module."""
        # Bazel accepts tabs inside brackets, and the library accepts none.
        source = re.sub(r"^[ \t]+", lambda indent: indent[0].expandtabs(), source, flags=re.M)
        file_name = format_list_path(path)
        symbols_by_label: dict[str, dict[str, str]] = {}
        for load in starlark.parse(file_name, source).loads():
            symbols_by_label.setdefault(load.module_id, {}).update(load.symbols)
        modules_by_label = {
            label: self._load_module(label, symbols, path.parent, source) for label, symbols in symbols_by_label.items()
        }
        builtin_names: list[str] = []
        while True:
            module = self._create_module({name: name for name in builtin_names}, source)
            try:
                self._execute_source(module, file_name, source, starlark.FileLoader(modules_by_label.__getitem__))
                return module.freeze()
            except starlark.StarlarkError as error:
                # Names are resolved before anything runs, so the next attempt records no rule twice.
                name = _find_missing_builtin(str(error), path, source)
                if name is None or name in builtin_names:
                    raise
                builtin_names.append(name)

    def _load_module(
        self, label: str, symbols: dict[str, str], base_directory: Path, loading_source: str
    ) -> starlark.FrozenModule:
        """Return the module for `load(label)` in `loading_source`, which is the text of a file in `base_directory`.

        `symbols` maps each local alias to its exported name. A symbol that cannot be evaluated becomes a stub.
        """
        bzl_module = self._evaluate_bzl_file(label, base_directory)
        if not bzl_module and base_directory == self._package.directory and not label.startswith("@rules_"):
            self._package.unevaluated_labels[label] = None
        stub_aliases = {
            name: alias for alias, name in symbols.items() if not bzl_module or _PER_BACKEND_MACRO.fullmatch(name)
        }
        module = self._create_module(stub_aliases, loading_source)
        evaluated_names = sorted(set(symbols.values()) - set(stub_aliases))
        if bzl_module and evaluated_names:
            statements = [f'load("bzl_module", _{name} = "{name}")\n{name} = _{name}' for name in evaluated_names]
            self._execute_source(module, label, "\n".join(statements), starlark.FileLoader(lambda _: bzl_module))
        return module.freeze()

    def _evaluate_bzl_file(self, label: str, base_directory: Path) -> starlark.FrozenModule | None:
        """Return the module of the file `label`, relative to `base_directory`, or None if it cannot be evaluated."""
        path = self._package.resolve_label(label, base_directory)
        if not (self._use_bzl_files and path and path.is_file()):
            return None
        if path in self._modules_by_path:
            return self._modules_by_path[path]
        if self._load_depth == MAX_STARLARK_LOAD_DEPTH:
            raise create_limit_error(path, "a chain of load() statements", f"{MAX_STARLARK_LOAD_DEPTH} files")
        self._modules_by_path[path] = None
        self._load_depth += 1
        try:
            self._modules_by_path[path] = self._evaluate_file(path, read_nested_text_file(path, STARLARK_LIMITS))
        except starlark.StarlarkError:
            self._package.unevaluated_labels[label] = None
        self._load_depth -= 1
        return self._modules_by_path[path]

    def _create_module(self, stub_aliases: dict[str, str], calling_source: str) -> starlark.Module:
        """Create a module with Bazel's functions and stubs. `stub_aliases` gives their names in `calling_source`."""
        module = starlark.Module()
        module.add_callable("_record_rule", self._record_rule)
        module.add_callable("select", self._select_branch)
        module.add_callable("glob", partial(glob_package, self._package.directory))
        module.add_callable("package_name", self._get_package_name)
        statements = [_STUB_FACTORY_SOURCE]
        for name, alias in stub_aliases.items():
            statements.append(f"{name} = {_format_stub(name, alias, calling_source)}")
        self._execute_source(module, "stubs", "\n".join(statements))
        return module

    def _execute_source(
        self, module: starlark.Module, file_name: str, source: str, loader: starlark.FileLoader | None = None
    ) -> None:
        """Execute `source` in `module`. Errors name `file_name`, and `loader` resolves load() statements."""
        starlark.eval(module, starlark.parse(file_name, source), self._globals, loader)

    def _record_rule(self, kind: str, attributes: dict[str, Any], ignored_attributes: list[str]) -> None:
        self._package.rules.append(Rule(kind, attributes, ignored_attributes))

    def _select_branch(self, branches: dict[str, Any], no_match_error: str = "") -> Any:
        """Implement select(): return the value in `branches` of the first true condition, or else the default."""
        self._package.conditions.update(dict.fromkeys(branches))
        for condition in (*self._request.true_conditions, DEFAULT_CONDITION):
            if condition in branches:
                return branches[condition]
        return [UNKNOWN_VALUE]

    def _get_package_name(self) -> str:
        directory = self._package.directory
        return "/".join(directory.relative_to(self._package.workspace or directory).parts)


def _find_missing_builtin(error_message: str, path: Path, source: str) -> str | None:
    """Return the name that `error_message` reports as undefined in `source`, if it can be one of Bazel's builtins.

    In a .bzl `path` any name can be. In a BUILD file it must be called or have members.
    """
    match = re.match(r"error: Variable `(\w+)` not found", error_message)
    if match and (path.suffix == ".bzl" or re.search(rf"\b{match[1]}\s*[(.]", source)):
        return match[1]
    return None


def _format_stub(name: str, alias: str, calling_source: str) -> str:
    """Return Starlark for the stub `name`: a struct, a function or a list, as `calling_source` uses `alias`."""
    member_names = sorted(set(re.findall(rf"(?<![\w./:]){alias}\.(\w+)\(", calling_source)))
    if member_names:
        members = []
        for member_name in member_names:
            if name == "native" and member_name in ("glob", "package_name"):
                members.append(f"{member_name} = {member_name}")
            else:
                members.append(f"{member_name} = _create_stub({member_name!r})")
        return f"struct({', '.join(members)})"
    if name.endswith("_test") or re.search(rf"\b{alias}\s*\(", calling_source):
        return f"_create_stub({name!r})"
    return repr([UNKNOWN_VALUE])
