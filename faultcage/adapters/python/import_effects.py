"""Finding what a file's import does to the process besides defining tests. Only equal files may share a worker."""

import ast
from collections.abc import Iterator, Sequence
from pathlib import Path

from faultcage.adapters.python.source import find_module_files, parse_source, read_source


def find_import_effects(file: Path, directories: Sequence[Path]) -> tuple[str, ...]:
    """Return the text of each statement that changes the process, such as `paddle.enable_static()`.

    The statements are those of `file`, and of the helper modules that it imports from beside it or from `directories`.
    """
    return tuple(_iterate_effects(file, [file.parent, *directories], {file}))


def _iterate_effects(file: Path, directories: Sequence[Path], visited_files: set[Path]) -> Iterator[str]:
    statements = parse_source(read_source(file))
    if statements is None:
        yield str(file)  # Its syntax may be newer than the driver's.
        return
    nodes = [node for statement in statements for node in _walk_executed_nodes(statement)]
    namespace = _ModuleNamespace(file, nodes)
    imported_packages: set[str] = set()
    for node in nodes:
        for module in _get_imported_modules(node):
            imported_packages.add(module.partition(".")[0])
            for helper_file in _find_helper_files(module, directories):
                if helper_file not in visited_files:
                    visited_files.add(helper_file)
                    yield from _iterate_effects(helper_file, directories, visited_files)
        effect = namespace.describe_effect(node)
        if "env" in effect:
            # A library reads environment variables as it loads, so it matters which ones are imported already.
            effect += f" after {sorted(imported_packages)}"
        if effect:
            yield effect


class _ModuleNamespace:
    """The names that the `nodes` of `file` define. A change to their values affects no other file."""

    def __init__(self, file: Path, nodes: Sequence[ast.AST]) -> None:
        self._file = file
        self._function_names = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        #: The names of the objects that tests can be added to.
        self._container_names = {node.name for node in nodes if isinstance(node, ast.ClassDef)} | {"globals", "locals"}
        variable_names = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        self._own_names = self._container_names | variable_names

    def describe_effect(self, node: ast.AST) -> str:
        """Return text that identifies the effect of `node` outside the module; empty if it has none."""
        match node:
            case ast.Expr(ast.Call(ast.Name(name))) if name in self._function_names:
                return f"{self._file}: {name}"  # The function may do anything.
            case ast.Expr(ast.Call(function, arguments)):
                generates_tests = any(_get_root_name(argument) in self._container_names for argument in arguments)
                is_local = generates_tests or _get_root_name(function) in self._own_names
            case ast.Assign([*targets]) | ast.Delete([*targets]):
                is_local = self._own_names.issuperset(filter(None, map(_get_root_name, targets)))
            case ast.AugAssign(target):
                is_local = _get_root_name(target) in self._own_names
            case _:
                is_local = True
        if is_local:
            return ""
        return ast.unparse(node)


def _get_imported_modules(node: ast.AST) -> list[str]:
    match node:
        case ast.Import(names) | ast.ImportFrom(None, names):
            return [alias.name for alias in names]
        case ast.ImportFrom(str(module)):
            return [module]
    return []


def _find_helper_files(module: str, directories: Sequence[Path]) -> list[Path]:
    """Return the files of `module` that are directly in one of `directories`."""
    files = (file for directory in directories for file in find_module_files(directory, module))
    return [file for file in files if file.parent in directories]


def _walk_executed_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Yield `node` and its descendants, except those in a function, a class or a main block."""
    yield node
    if isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'":
        return
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda):
        for child in ast.iter_child_nodes(node):
            yield from _walk_executed_nodes(child)


def _get_root_name(node: ast.expr) -> str:
    """Return the name that `node` begins with, such as `a` for `a.b[c](d)`; empty if there is none."""
    match node:
        case ast.Name(name):
            return name
        case ast.Attribute(parent) | ast.Subscript(parent) | ast.Call(parent):
            return _get_root_name(parent)
    return ""
