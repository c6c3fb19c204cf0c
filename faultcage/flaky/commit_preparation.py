"""Building one commit for `bisect commits`, and verifying that the test would run that build and no installed copy."""

import os
import re
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from faultcage.adapters.registry import get_entry_parser
from faultcage.driver.driver import LocalDriver
from faultcage.flaky.build_workspace import BuildWorkspace
from faultcage.flaky.investigation import Investigation, find_named_test, reject_case_name
from faultcage.flaky.samples import RunConditions, Sample
from faultcage.flaky.sampling import Sampler
from faultcage.flaky.shared_libraries import enable_loader_trace, find_external_library, list_library_names
from faultcage.flaky.worktree import GitError, check_out_commit
from faultcage.lists.parser import reclassify_entries
from faultcage.model.entries import Entry, EntryState
from faultcage.model.launch import Launch, ProcessExit, Step, build_module_command
from faultcage.model.names import iterate_enclosing_names, normalize_name
from faultcage.model.records import Test
from faultcage.model.settings import EMBEDDED, RunSettings
from faultcage.policy.messages import AuxiliaryTask, ResourceRequirements
from faultcage.results.store import LOGS
from faultcage.util.errors import SetupError
from faultcage.util.programs import CANNOT_EXECUTE_STATUSES, SHELL
from faultcage.util.text import get_last_line

_BUILD_TIMEOUT_SECONDS = 24 * 3600.0
_MAX_REASON_LENGTH = 500
#: The statuses of a shell that cannot run a program, and of a script that tells `git bisect` to skip a commit.
_SKIP_COMMIT_STATUSES = (*CANNOT_EXECUTE_STATUSES, 125)
_MISSING_FILE_MESSAGE = re.compile(r"No such file|can(no|')t open|file or directory not found", re.I)
_SCRIPT_PATH = re.compile(r"[\w./+@-]+\.(?:py|sh|lua|pl|rb|js)\b")

# Each script prints `@ NAME PATH` for the modules in FAULTCAGE_MODULES, without importing them, and then the marker.
_END_MARKER = "@finished"
_PYTHON_LOCATE_SCRIPT = f"""import os
from importlib.util import find_spec
for name in os.environ["FAULTCAGE_MODULES"].split():
    spec = find_spec(name)
    if spec and spec.has_location: print("@", name, os.path.realpath(spec.origin))
print("{_END_MARKER}")"""
_LUA_LOCATE_SCRIPT = f"""local function print_location(name)
   if package.preload[name] then return end
   for pattern in (package.path .. ';' .. package.cpath):gmatch('[^;]+') do
      local path = pattern:gsub('%?', (name:gsub('%.', '/')))
      if io.open(path) then return io.write('@ ', name, ' ', path, '\\n') end
   end
end
local names = os.getenv('FAULTCAGE_MODULES')
for name in names:gmatch('%S+') do if package.loaded[name] then print_location(name) end end
require 'faultcage_prefix'
for name in names:gmatch('%S+') do print_location(name) end
io.write('{_END_MARKER}')"""


class UntestableCommit(Exception):
    """The test cannot be run on a commit. The message says why."""


class CommitPreparer:
    """Prepares the commit in a workspace for testing. Each step raises UntestableCommit if it finds an obstacle."""

    def __init__(self, investigation: Investigation, workspace: BuildWorkspace) -> None:
        self._investigation = investigation
        self._workspace = workspace
        self._test_name = investigation.settings.tests[0]

    def build_commit(self, commit_hash: str) -> None:
        """Check out `commit_hash`, and run the `--build` command with an empty prefix."""
        workspace = self._workspace
        try:
            check_out_commit(workspace.checkout_root, workspace.worktree, commit_hash)
        except GitError as error:
            raise UntestableCommit(" ".join(str(error).split())) from None
        if not workspace.cwd.is_dir():
            raise UntestableCommit(f"it has no directory {workspace.cwd.relative_to(workspace.worktree)}")
        shutil.rmtree(workspace.prefix, ignore_errors=True)
        workspace.prefix.mkdir()
        command = self._investigation.parameters["build"]
        if not command:
            return
        with self._investigation.create_driver() as driver:
            launch = Launch((SHELL, "-c", command), str(workspace.cwd), workspace.build_environment(commit_hash))
            process_exit = _run_program(driver, launch, f"build-{commit_hash[:12]}", _BUILD_TIMEOUT_SECONDS)
        if not process_exit.exited_cleanly:
            last_line = get_last_line(process_exit.output) or "no output"
            raise UntestableCommit(f"it does not build: {last_line} (see {process_exit.log_path})")

    def create_driver(self) -> LocalDriver:
        """Return a new driver for the built commit. An earlier driver's fork servers hold another commit's code."""
        entries = [_relax_unrelated_hazard(entry, self._test_name) for entry in self._investigation.entries]
        entries = reclassify_entries(entries, self._workspace.cwd)
        return self._investigation.create_driver(self._workspace.redirect_entries(entries), self._workspace.cwd)

    def discover_test(self, driver: LocalDriver) -> Test:
        """Return the investigation's test as `driver` discovers it in the commit."""
        try:
            tests = driver.discover_plan().tests
            reject_case_name(self._test_name, tests)
            test = tests[0] if len(tests) == 1 else find_named_test(self._test_name, tests)
        except SetupError as error:
            raise UntestableCommit(" ".join(str(error).split())[:_MAX_REASON_LENGTH]) from None
        if test.preset_result:
            raise UntestableCommit(test.preset_result.message or "the test is a known fault")
        return test

    def verify_modules(self, driver: LocalDriver, test: Test) -> None:
        """Verify that the file of `test`, and the modules that the commit provides, are loaded from the workspace."""
        workspace = self._workspace
        module_names = self._add_bad_end_names("modules", workspace.list_module_names(test))
        parser = get_entry_parser(test.kind)
        if target_file := parser.get_target_file(test.target):
            test_path = (workspace.cwd / os.path.expanduser(target_file)).resolve()
            if test_path.is_relative_to(workspace.checkout_root) and not test_path.is_relative_to(workspace.directory):
                raise UntestableCommit(
                    f"{test_path} is in your checkout, not in the commit. List it by a relative path."
                )
        if not module_names:
            return
        settings = driver.context.settings
        argv = _build_locate_command(settings, is_lua=parser.get_language(test.target) == "lua")
        launch = driver.context.create_launch(argv, test.options, {"FAULTCAGE_MODULES": " ".join(sorted(module_names))})
        process_exit = _run_program(driver, launch, "check", settings.timeout)
        if _END_MARKER not in process_exit.output:
            raise UntestableCommit(f"the test's modules could not be located (see {process_exit.log_path})")
        for name, path in re.findall(r"^@ (\S+) (.*?)\r?$", process_exit.output, re.M):
            if not Path(launch.cwd, path).resolve().is_relative_to(workspace.directory):
                raise UntestableCommit(
                    f"the test would load {name} from {path}, not from the commit. "
                    'Have --build install it under "$PREFIX", and see that nothing else comes first on the path.'
                )

    def verify_programs(self, test: Test) -> None:
        """Verify that the build has installed each program that `test` names and that the bad end installs."""
        installed_programs = {path.name for path in self._workspace.prefix.glob("bin/*")}
        missing_programs = self._add_bad_end_names("programs", installed_programs) - installed_programs
        missing_programs &= set(re.split(r"[\s;&|()]+", test.target))
        if missing_programs:
            raise UntestableCommit(f"it does not install {min(missing_programs)}")

    def verify_libraries(self, sampler: Sampler, test: Test) -> None:
        """Run `test` once with `sampler`, and verify that it loads the build's shared libraries from the workspace."""
        workspace = self._workspace
        # Installed libraries are certainly the project's own. A build tree may also contain stubs of other libraries.
        built_names = list_library_names(workspace.prefix) or list_library_names(workspace.directory)
        library_names = self._add_bad_end_names("libraries", built_names)
        if not library_names:
            return
        with tempfile.TemporaryDirectory(dir=workspace.directory) as trace_directory:
            # Tracing changes a test's timing and its open files, so the result of this run is discarded.
            traced_test = enable_loader_trace(test, Path(trace_directory))
            sampler.run_requests(iter([(traced_test, RunConditions())]), on_sample=lambda *_: None)
            external_path = find_external_library(
                Path(trace_directory), library_names, workspace.cwd / test.options.dir, workspace.directory
            )
        if external_path:
            raise UntestableCommit(
                f"the test loads {external_path}, not the commit's copy. Have --build install that under "
                '"$PREFIX/lib", and build the test\'s program too, or link it with no RPATH (-Wl,--enable-new-dtags).'
            )

    def is_command_missing(self, test: Test, sample: Sample) -> bool:
        """Return True if `sample` failed only because the commit lacks the program or the script that `test` runs."""
        if not get_entry_parser(test.kind).has_commands or not sample.failed:
            return False
        if sample.exit_code in _SKIP_COMMIT_STATUSES:
            return True
        directory = self._workspace.cwd / test.options.dir
        lacks_script = any(not (directory / script).exists() for script in _SCRIPT_PATH.findall(test.target))
        return lacks_script and bool(_MISSING_FILE_MESSAGE.search(sample.message))

    def _add_bad_end_names(self, note_type: str, names: set[str]) -> set[str]:
        """Return `names` plus those that the bad end, which is built first, stored under `note_type`.

        An older commit that lacks one of the bad end's modules, programs or libraries would use an installed copy.
        """
        if not self._investigation.get_notes(note_type):
            self._investigation.write_note(note_type, names=sorted(names))
        return names.union(self._investigation.get_notes(note_type)[0]["names"])


def _relax_unrelated_hazard(entry: Entry, test_name: str) -> Entry:
    """Return `entry`, as a known fault if it is a hazard that cannot concern the test `test_name`.

    A hazard that matches no test stops a run, and an older commit may lack the hazard's test.
    """
    if entry.state is not EntryState.HAZARD:
        return entry
    hazard_name = normalize_name(entry.target)
    test_name = normalize_name(test_name)
    overlaps = test_name in iterate_enclosing_names(hazard_name) or hazard_name in iterate_enclosing_names(test_name)
    if overlaps or entry.options.name or re.search(r"[*?]", hazard_name):
        return entry
    return replace(entry, state=EntryState.KNOWN_FAULT)


def _build_locate_command(settings: RunSettings, is_lua: bool) -> tuple[str, ...]:
    """Return the command that locates modules with the Python interpreter of `settings`, or its `th` if `is_lua`."""
    if not is_lua:
        return (settings.python or "python", "-c", _PYTHON_LOCATE_SCRIPT)
    if settings.th == EMBEDDED:
        return (*build_module_command("faultcage.embedded.th"), "-e", _LUA_LOCATE_SCRIPT)
    return (settings.th or "th", "-e", _LUA_LOCATE_SCRIPT)


def _run_program(driver: LocalDriver, launch: Launch, log_name: str, timeout_seconds: float) -> ProcessExit:
    """Run `launch`, which is not a test, under a supervisor of `driver`. Its log's name starts with `log_name`."""
    run = driver.journal.run
    log_path = run.directory / LOGS / f"{log_name}-{len(run.sessions)}.log"
    step = Step(launch, b"", str(log_path), timeout_seconds)
    process_exit = driver.run_auxiliary_task(AuxiliaryTask(step, ResourceRequirements(0, 0, exclusive_host=True)))
    assert process_exit
    return process_exit
