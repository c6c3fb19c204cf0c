"""Reading the tests and the settings of a CMake build directory."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from faultcage.importers.files import read_text_file
from faultcage.util.errors import SetupError

_TEST_FILE = "CTestTestfile.cmake"
_CUSTOM_FILE = "CTestCustom.cmake"
_CACHE_FILE = "CMakeCache.txt"
LISTING_TIMEOUT_SECONDS = 600


@dataclass(eq=False)
class CTestTest:
    """One test, as `ctest --show-only` describes it."""

    name: str
    #: Empty if the test's program does not exist.
    command: list[str]
    properties: dict[str, Any]
    #: The directory of the CMakeLists.txt that added the test, if CTest knows it.
    source_directory: Path | None

    @property
    def working_directory(self) -> Path:
        return Path(self.properties["WORKING_DIRECTORY"])

    @property
    def is_disabled(self) -> bool:
        return bool(self.properties.get("DISABLED"))


class CMakeBuild:
    """A build directory that CMake has configured."""

    def __init__(self, directory: Path, configuration: str | None) -> None:
        """Read the tests of `directory`. `configuration` is the value for `ctest -C`."""
        self.directory = Path(os.path.abspath(directory))
        if not (self.directory / _TEST_FILE).is_file():
            raise SetupError(
                f"{directory} has no {_TEST_FILE}. "
                "BUILD_DIR must be a directory that CMake has configured with testing enabled."
            )
        configurations = self._read_cache_variable("CMAKE_CONFIGURATION_TYPES")
        if configurations and not configuration and "Multi" in self._read_cache_variable("CMAKE_GENERATOR"):
            raise SetupError(f"{directory} has several configurations. Choose one with --config: {configurations}.")
        #: The program and the options that every call of ctest starts with.
        self.ctest_command = [self._find_ctest_program()]
        if configuration:
            self.ctest_command += ["-C", configuration]
        #: In seconds, for a test without a TIMEOUT. It is 0 if the project sets none.
        self.default_timeout = float(self._read_setting("DartConfiguration.tcl", "TimeOut: ", r"\d+\.?\d*") or 0)
        #: The name of a variable that makes ctest run a command before or after the tests. Empty if none is set.
        self.hook_variable = self._read_setting(_CUSTOM_FILE, r"[^#\n]*?", "CTEST_CUSTOM_(?:PRE|POST)_TEST")
        # This comes before ctest runs, so that its input files are checked against the limits first.
        source_directories = list(_find_source_directories(self.directory))
        listing = self._query_ctest()
        backtrace_graph = listing["backtraceGraph"]
        self.tests = [_parse_test(test, backtrace_graph) for test in listing["tests"]]
        scripts = [source_directory / "CMakeLists.txt" for source_directory in source_directories]
        if source_directories:
            project_root = source_directories[0]
            scripts += [path for path in map(Path, backtrace_graph["files"]) if path.is_relative_to(project_root)]
        #: The project's own CMake scripts that add tests or may remove them.
        self.scripts = list(dict.fromkeys(scripts))

    def _find_ctest_program(self) -> str:
        """Return the ctest that configured the build or, if it no longer exists, the one on PATH."""
        program = shutil.which(self._read_cache_variable("CMAKE_CTEST_COMMAND")) or shutil.which("ctest")
        if not program:
            raise SetupError("ctest was not found on PATH. It is installed with CMake.")
        return program

    def _read_cache_variable(self, name: str) -> str:
        return self._read_setting(_CACHE_FILE, rf"{name}:\w+=")

    def _read_setting(self, file_name: str, key_pattern: str, value_pattern: str = ".*") -> str:
        """Return the match of `value_pattern` after `key_pattern` in the file `file_name`, or an empty string."""
        path = self.directory / file_name
        if not path.is_file():
            return ""
        if match := re.search(f"^{key_pattern}({value_pattern})", read_text_file(path), re.M):
            return match[1]
        return ""

    def _query_ctest(self) -> Any:
        """Return the parsed output of `ctest --show-only=json-v1`."""
        # In the build directory itself, ctest would overwrite the log of its last run.
        with tempfile.TemporaryDirectory() as temporary_directory:
            Path(temporary_directory, _TEST_FILE).write_text('subdirs("$ENV{FAULTCAGE_BUILD}")')
            include_command = f'include("$ENV{{FAULTCAGE_BUILD}}/{_CUSTOM_FILE}" OPTIONAL)'
            Path(temporary_directory, _CUSTOM_FILE).write_text(include_command)
            try:
                process = subprocess.run(
                    [*self.ctest_command, "--show-only=json-v1"],
                    cwd=temporary_directory,
                    env=os.environ | {"FAULTCAGE_BUILD": str(self.directory)},
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    errors="surrogateescape",
                    timeout=LISTING_TIMEOUT_SECONDS,
                )
            except subprocess.TimeoutExpired:
                raise SetupError(f"ctest did not list the tests within {LISTING_TIMEOUT_SECONDS} s.") from None
        # A script that discovers tests may print before the listing.
        json_start = re.search(r'^\{\s*"backtraceGraph"', process.stdout, re.M)
        if process.returncode or not json_start:
            output = (process.stderr or process.stdout).strip()[-2000:]
            raise SetupError(f"ctest (3.14 or newer is required) cannot list the tests of {self.directory}:\n{output}")
        return json.JSONDecoder().raw_decode(process.stdout, json_start.start())[0]


def _parse_test(test: dict[str, Any], backtrace_graph: dict[str, Any]) -> CTestTest:
    """Convert the JSON object `test`. The root of its node in `backtrace_graph` gives its source directory."""
    source_directory = None
    if "backtrace" in test:
        node = backtrace_graph["nodes"][test["backtrace"]]
        while "parent" in node:
            node = backtrace_graph["nodes"][node["parent"]]
        source_directory = Path(backtrace_graph["files"][node["file"]]).parent
    properties = {item["name"]: item["value"] for item in test["properties"]}
    return CTestTest(test["name"], test.get("command", []), properties, source_directory)


def _find_source_directories(build_directory: Path) -> Iterator[Path]:
    """Yield the source directories of `build_directory` and of its subdirectories, depth first.

    This reads CTest's input files, because the listing omits a directory whose tests were all removed.
    """
    pending_directories = [build_directory]
    visited_directories = set()
    while pending_directories:
        directory = pending_directories.pop()
        if not (directory / _TEST_FILE).is_file() or directory.resolve() in visited_directories:
            continue
        visited_directories.add(directory.resolve())
        text = read_text_file(directory / _TEST_FILE)
        if match := re.search(r"^# Source directory: (.*)", text, re.M):
            yield Path(match[1])
        subdirectory_names = re.findall(r'^subdirs\("(.*)"\)', text, re.M)
        pending_directories += [directory / name for name in reversed(subdirectory_names)]
