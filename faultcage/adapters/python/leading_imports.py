"""Finding what a file imports before it does anything that an import could observe.

A fork server that executes these statements first reaches the same state as a cold start. Each library gets a statement
of its own, even if a local module imports it, so that files can share the library where they cannot share that module.
The standard library is left out, so that more files have the same statements.
"""

import ast
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from faultcage.adapters.python.source import SourceInfo, find_module_files, parse_source, read_source

#: Code without these nodes only binds names.
_SIDE_EFFECT_NODES = (
    *(ast.Call, ast.Import, ast.ImportFrom, ast.Delete),
    *(ast.AugAssign, ast.Raise, ast.With, ast.ClassDef),
)


def find_leading_imports(file: Path, source: SourceInfo, cwd: Path, python_path: Sequence[Path]) -> tuple[str, ...]:
    """Return statements equivalent to the leading imports of `file`, which is loaded as `source` describes.

    `cwd` is the working directory of its process, and `python_path` has the directories of PYTHONPATH.
    """
    if file.suffix != ".py":
        return ()
    package = source.module.rpartition(".")[0]
    scanner = _ImportScanner(package, [*map(Path, source.import_paths), *python_path], cwd)
    if package:
        scanner.add_import(package, (), is_helper=False)
    scanner.scan_file(file, is_helper=False)
    return tuple(scanner.statements)


class _ImportScanner:
    """Each method returns True if the scan may continue. `is_helper` is True inside a local module of the test file."""

    def __init__(self, package: str, local_directories: list[Path], cwd: Path) -> None:
        self.statements: dict[str, None] = {}
        self._package = package
        self._local_directories = local_directories
        self._cwd = cwd
        self._scanned_files: set[Path] = set()

    def scan_file(self, file: Path, is_helper: bool) -> bool:
        """Scan `file`, and return True if it has only imports and definitions."""
        if file in self._scanned_files:
            return True
        self._scanned_files.add(file)
        statements = parse_source(read_source(file))
        return statements is not None and all(self._scan_statement(node, is_helper) for node in statements)

    def add_import(self, module: str, members: Sequence[str], is_helper: bool) -> bool:
        """Record the import of `members` from `module`, and scan the files of a local module."""
        top_level_name = module.partition(".")[0]
        # A member may be a module. By convention, one that starts with a capital letter is not.
        members = [member for member in members if member[0].islower() or member[0] == "_"]
        if directory := self._find_local_directory(top_level_name):
            modules = [module, *(f"{module}.{member}" for member in members)]
            files = (file for name in modules for file in find_module_files(directory, name))
            has_only_definitions = all(self.scan_file(file, is_helper=True) for file in files)
            if is_helper:
                return has_only_definitions
        elif top_level_name in sys.stdlib_module_names:
            return True
        statements = [f"import {top_level_name}", f"import {module}"]
        statements += [f"from {module} import {member}" for member in members]
        self.statements.update(dict.fromkeys(statements))
        return True

    def _find_local_directory(self, module: str) -> Path | None:
        for directory in self._local_directories:
            if any(find_module_files(directory, module)):
                return directory
        return None

    def _scan_statement(self, node: ast.stmt, is_helper: bool) -> bool:
        match node:
            case ast.Import() | ast.ImportFrom() if getattr(node, "is_lazy", False):
                return True
            case ast.Assign([ast.Name("__lazy_modules__")]):
                return False
            case ast.Import(names):
                return all(self.add_import(alias.name, (), is_helper) for alias in names)
            case ast.ImportFrom(module, names, level) if not (level and is_helper):
                module = self._resolve_module_name(module, level)
                return bool(module) and self.add_import(module, [alias.name for alias in names], is_helper)
            case ast.Expr(ast.Call(call, [ast.Constant(str(path))])) if ast.unparse(call) == "sys.path.append":
                self._local_directories.append(self._cwd / path)
                self.statements[f"import sys; sys.path.append({path!r})"] = None
                return True
            case ast.Expr(ast.Call(call, [ast.Constant(str(name)), *_])) | ast.Assign(
                [ast.Name()], ast.Call(call, [ast.Constant(str(name)), *_])
            ) if ast.unparse(call) == "pytest.importorskip" and re.fullmatch(r"\w+(\.\w+)*", name):
                return self.add_import(name, (), is_helper)
            case ast.FunctionDef():
                return not node.decorator_list and _only_binds_names(node.args)
        return _only_binds_names(node)

    def _resolve_module_name(self, module: str | None, level: int) -> str:
        """Return the absolute name of `module`, which the test file imports with `level` leading dots."""
        package_names = []
        if level:
            package_names = self._package.split(".")[: 1 - level or None]
        return ".".join(filter(None, (*package_names, module)))


def _only_binds_names(tree: ast.AST) -> bool:
    for node in ast.walk(tree):
        if isinstance(node, _SIDE_EFFECT_NODES):
            return False
        if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            return False
    return True
