"""Building the command with which a Python suite's own users run one of its tests."""

import glob
import os
import re
from pathlib import Path
from typing import Any

from faultcage.adapters.interface import RunContext
from faultcage.adapters.python.launches import build_hash_seed_environment
from faultcage.adapters.python.source import inspect_source, read_source
from faultcage.diagnostics.python_startup import add_startup_module
from faultcage.model.launch import Launch
from faultcage.model.records import Test
from faultcage.util.errors import SetupError

_CALLS_MAIN = re.compile(r"\b(?:main|run_tests|TestProgram)\(")
#: Such a main block would ignore the test's name, and run the whole file with its known faults.
_IGNORES_ARGUMENTS = re.compile(r"TextTestRunner|pytest\.main|\bargv *=")


def build_standalone_launch(context: RunContext, test: Test) -> Launch:
    """Return a launch that runs `test` with pytest, unittest or its file's main block, and no harness."""
    file_name = test.target.partition("::")[0]
    file = Path(os.path.normpath(context.cwd / os.path.expanduser(file_name)))
    cwd = context.cwd / test.options.dir
    hints = test.hints or {}
    if "module" not in hints:
        source = inspect_source(file, cwd)
        hints = {"module": source.module, "path": source.import_paths, "pytest": source.uses_pytest}
    arguments = _build_arguments(test, hints, os.path.relpath(file, cwd), _accepts_test_names(file))
    argv = (context.settings.python or "python", "-X", f"seed={test.seed}", *arguments)
    launch = context.create_launch(argv, test.options, build_hash_seed_environment(test.seed), test.seed)
    return add_startup_module(launch, *hints["path"])


def _accepts_test_names(file: Path) -> bool:
    """Return True if the main block of `file` runs only the tests that its command line names."""
    main_block = read_source(file).partition("__main__")[2]
    return bool(_CALLS_MAIN.search(main_block)) and not _IGNORES_ARGUMENTS.search(main_block)


def _build_arguments(test: Test, hints: dict[str, Any], relative_path: str, accepts_test_names: bool) -> list[str]:
    """Return the interpreter's arguments that run `test`, whose file is at `relative_path`."""
    test_id = test.target.partition("::")[2]
    module = hints["module"]
    entry_arguments = test.options.args
    if hints.get("suite_run", {}).get("test", test_id) != test_id:
        raise SetupError(f"{test.name} is a later run of a test by its main block, so no command runs it alone.")
    if not test_id:  # This is the row of a file that could not be imported.
        if hints["pytest"]:
            return ["-m", "pytest", "-s", "--collect-only", relative_path]
        return ["-c", f"__import__({module!r})"]
    if hints["pytest"] and not (accepts_test_names and entry_arguments and "::" in test_id):
        return ["-m", "pytest", "-s", *entry_arguments, f"{relative_path}::{test_id}"]

    selection = _build_unittest_selection(test, test_id)
    if accepts_test_names and "." in module:
        return ["-m", module, *entry_arguments, *selection]
    if accepts_test_names:
        return [relative_path, *entry_arguments, *selection]
    if len(selection) > 1:
        return ["-m", "unittest", module, *selection]
    return ["-m", "unittest", f"{module}.{selection[0]}"]


def _build_unittest_selection(test: Test, test_id: str) -> list[str]:
    """Return the arguments with which unittest's runner selects `test`, whose id within its file is `test_id`."""
    class_name, _, method_name = test_id.partition("::")
    if class_name == "load_tests":
        raise SetupError(f"{test.name} is made by load_tests, and unittest has no name by which to run it alone.")
    qualified_name = f"{class_name}.{method_name}"
    if "." in method_name:
        return ["-k", f"*.{glob.escape(qualified_name)}"]
    return [qualified_name]
