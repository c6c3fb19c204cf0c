"""The directories in which `bisect commits` builds, and the environment that makes a test load code from them."""

import os
import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePath

from faultcage.adapters.registry import get_entry_parser
from faultcage.flaky.worktree import GIT_VARIABLES, run_git
from faultcage.model.entries import Entry
from faultcage.model.records import Test

_LUA_SHIM = Path(__file__).with_name("faultcage_prefix.lua")
_SITE_PACKAGES_PATTERNS = ("lib*/python*/*-packages", "local/lib/python*/*-packages")
#: The directories of a repository that may contain its own Python packages.
_SOURCE_DIRECTORIES = ("", "src", "python", "lib")
#: Many projects have these packages, so they do not show which copy of a library is loaded.
_GENERIC_PACKAGES = frozenset(
    {"test", "tests", "testing", "docs", "examples", "benchmarks", "tools", "scripts", "build"}
)


@dataclass(frozen=True)
class BuildWorkspace:
    """A worktree, an installation prefix and a cache, all inside the temporary `directory`."""

    #: The top of the user's checkout, and the directory in it where the command was run.
    checkout_root: Path
    original_cwd: Path
    directory: Path

    @property
    def worktree(self) -> Path:
        return self.directory / "tree"

    @property
    def prefix(self) -> Path:
        return self.directory / "prefix"

    @property
    def cache_directory(self) -> Path:
        return self.directory / "cache"

    @property
    def cwd(self) -> Path:
        """The directory of the worktree that corresponds to `original_cwd`."""
        return self.worktree / self.original_cwd.resolve().relative_to(self.checkout_root)

    def build_environment(self, commit_hash: str) -> tuple[tuple[str, str | None], ...]:
        """Return the variables for the build of `commit_hash`. None unsets a variable."""
        variables: dict[str, str | None] = dict.fromkeys(GIT_VARIABLES)
        variables |= dict.fromkeys(("PREFIX", "CMAKE_INSTALL_PREFIX", "FAULTCAGE_PREFIX"), str(self.prefix))
        variables["FAULTCAGE_CACHE"] = str(self.cache_directory)
        variables["FAULTCAGE_COMMIT"] = commit_hash
        variables["PWD"] = str(self.cwd)
        return tuple(variables.items())

    def redirect_entries(self, entries: list[Entry]) -> list[Entry]:
        """Return `entries` with the prefix and the worktree first on every search path."""
        search_paths = self._list_search_paths()
        return [self._redirect_entry(entry, search_paths) for entry in entries]

    def list_module_names(self, test: Test) -> set[str]:
        """Return the modules that the current commit or its build provides in the language of `test`."""
        language = get_entry_parser(test.kind).get_language(test.target)
        if language == "lua":
            return self._list_lua_modules(test)
        if language == "python":
            return self._list_python_modules()
        return set()

    def _list_site_directories(self) -> list[Path]:
        return [path for pattern in _SITE_PACKAGES_PATTERNS for path in sorted(self.prefix.glob(pattern))]

    def _list_search_paths(self) -> dict[str, list[str]]:
        """Return the items to prepend to each search path variable."""
        prefix = self.prefix
        source_directories = [self.cwd, self.worktree]
        lua_directories = [prefix / "share/lua/5.1", prefix, *source_directories]
        lua_native_directories = [prefix / "lib/lua/5.1", prefix / "lib", prefix, *source_directories]
        paths_by_variable = {
            "PATH": [prefix / "bin"],
            "LD_LIBRARY_PATH": [prefix / "lib", prefix / "lib64"],
            "PYTHONPATH": [*self._list_site_directories(), prefix, *source_directories, self.worktree / "src"],
            "LUA_PATH": [directory / pattern for directory in lua_directories for pattern in ("?.lua", "?/init.lua")],
            "LUA_CPATH": [directory / "?.so" for directory in lua_native_directories],
        }
        return {name: list(dict.fromkeys(map(str, paths))) for name, paths in paths_by_variable.items()}

    def _redirect_entry(self, entry: Entry, search_paths: dict[str, list[str]]) -> Entry:
        """Return `entry` with `search_paths` prepended to its variables, and its paths moved to the worktree."""
        options = entry.options
        env = {name: self._redirect_paths(value) for name, value in options.env}
        env |= dict.fromkeys(("PREFIX", "FAULTCAGE_PREFIX"), str(self.prefix))
        for name, new_items in search_paths.items():
            old_value = self._redirect_paths(env.get(name, os.environ.get(name, "")))
            if name.startswith("LUA"):
                worktree_items = [item for item in old_value.split(";") if item.startswith(str(self.worktree))]
                env[f"FAULTCAGE_{name}"] = ";".join([*new_items, *worktree_items])
                # Lua replaces ";;" with its default path.
                env[name] = ";".join([*new_items, str(_LUA_SHIM.with_name("?.lua")), old_value or ";"])
            else:
                env[name] = ":".join(filter(None, [*new_items, old_value]))
        if get_entry_parser(entry.kind).get_language(entry.target) == "lua":
            required_modules = (_LUA_SHIM.stem, *options.require)
            options = replace(options, require=required_modules, suite=self._redirect_paths(options.suite))
        options = replace(options, env=tuple(sorted(env.items())), dir=self._redirect_paths(options.dir))
        return replace(entry, options=options, command=self._redirect_paths(entry.command))

    def _redirect_paths(self, text: str) -> str:
        """Move the absolute paths in `text` from the user's checkout to the worktree.

        A path that is untracked and does not exist in the worktree is left unchanged.
        """

        def redirect_match(match: re.Match[str]) -> str:
            suffix = match[1] or ""
            worktree_path = f"{self.worktree}{suffix}"
            if os.path.exists(worktree_path) or PurePath(f".{suffix}") in self._tracked_paths:
                return worktree_path
            return match[0]

        # The user may have reached the checkout through a symbolic link.
        cwd_suffix = str(self.cwd).removeprefix(str(self.worktree))
        root_spellings = {str(self.checkout_root), str(self.original_cwd).removesuffix(cwd_suffix)}
        root_pattern = "|".join(re.escape(root) for root in root_spellings if root)
        return re.sub(rf"""(?<![\w./-])(?:{root_pattern})(/[^\s'":;?*|&<>)]*)?(?![\w.-])""", redirect_match, text)

    @cached_property
    def _tracked_paths(self) -> set[PurePath]:
        """The files and directories that the user's checkout has under version control."""
        return {path for file in _list_tracked_files(self.checkout_root) for path in (file, *file.parents)}

    def _list_python_modules(self) -> set[str]:
        names = set()
        for file in _list_tracked_files(self.worktree):
            if file.name == "__init__.py" and "/".join(file.parts[:-2]) in _SOURCE_DIRECTORIES:
                names.add(file.parent.name)
        for directory in (self.prefix, *self._list_site_directories()):
            names |= {path.parent.name for path in directory.glob("*/__init__.py")}
            names |= {path.name.partition(".")[0] for pattern in ("*.py", "*.so") for path in directory.glob(pattern)}
        return {name for name in names - _GENERIC_PACKAGES if name.isidentifier()}

    def _list_lua_modules(self, test: Test) -> set[str]:
        """Return the installed Lua modules, and the library of `test` if the commit has its source."""
        names = {path.name.removesuffix(".lua") for path in self.prefix.glob("share/lua/5.1/*")}
        if test.options.suite:
            return names
        source_pattern = re.compile(rf"(.*/)?{re.escape(test.options.lib)}(\.lua|/init\.lua|-.*\.rockspec)")
        if any(source_pattern.fullmatch(str(file)) for file in _list_tracked_files(self.worktree)):
            names.add(test.options.lib)
        return names


def _list_tracked_files(checkout: Path) -> list[PurePath]:
    return [PurePath(name) for name in run_git(checkout, "ls-files", "-z").split("\0") if name]
