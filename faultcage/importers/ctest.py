"""Importing the tests of a CMake build directory as a list."""

import os
import re
import shutil
from collections import Counter, defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from faultcage.adapters.registry import get_entry_parser
from faultcage.adapters.shell import build_command_entry
from faultcage.importers.cmake_regex import escape_literal, translate_regex
from faultcage.importers.cmake_removals import RemovedTest, find_removed_tests
from faultcage.importers.ctest_binaries import (
    DISABLED_REASON,
    DISCOVERY_PROPERTIES,
    BinaryInvocation,
    add_binary_entries,
)
from faultcage.importers.ctest_commands import (
    TH_FAIL_REGEX,
    TH_PASS_REGEX,
    UnittestCommand,
    create_torch7_entries,
    is_th_test_command,
)
from faultcage.importers.ctest_environment import EnvironmentChanges
from faultcage.importers.ctest_listing import CMakeBuild, CTestTest
from faultcage.importers.files import format_dir_option, format_list_path
from faultcage.importers.list_builder import (
    ListBuilder,
    create_error_entry,
    create_python_entry,
    format_option_values,
)
from faultcage.model.entries import Entry, EntryState
from faultcage.model.options import EntryOptions
from faultcage.model.schema import replace_fields
from faultcage.util.errors import SetupError
from faultcage.util.text import format_shell_command, make_printable

_OPTION_BY_REGEX_PROPERTY = {
    "PASS_REGULAR_EXPRESSION": "pass_regex",
    "FAIL_REGULAR_EXPRESSION": "fail_regex",
    "SKIP_REGULAR_EXPRESSION": "skip_regex",
}
_FIXTURE_PROPERTIES = ("FIXTURES_SETUP", "FIXTURES_REQUIRED", "FIXTURES_CLEANUP")
#: These affect the verdict and have no option in a list, so the entry runs the test through ctest.
_CTEST_ONLY_PROPERTIES = ("DEPENDS", *_FIXTURE_PROPERTIES, "REQUIRED_FILES", "TIMEOUT_AFTER_MATCH")
_VERDICT_PROPERTIES = (*_OPTION_BY_REGEX_PROPERTY, "SKIP_RETURN_CODE", "WILL_FAIL")
_SUPPORTED_PROPERTIES = (
    *_VERDICT_PROPERTIES,
    *_CTEST_ONLY_PROPERTIES,
    *("DISABLED", "ENVIRONMENT", "ENVIRONMENT_MODIFICATION", "RESOURCE_LOCK", "RUN_SERIAL", "TIMEOUT"),
    *("WORKING_DIRECTORY", "DEF_SOURCE_LINE", "LABELS"),
)
#: The time that ctest gets to read its files, before the timeout of a test starts.
_CTEST_STARTUP_SECONDS = 30


def import_ctest(build_directory: Path, configuration: str | None = None) -> ListBuilder:
    """Import the tests of `build_directory`. `configuration` is the value for `ctest -C`."""
    return _CTestImporter(CMakeBuild(build_directory, configuration)).import_tests()


class _CTestImporter:
    def __init__(self, build: CMakeBuild) -> None:
        self._build = build
        self._builder = ListBuilder(f"The tests of {format_list_path(build.directory)}, imported from CTest.")
        self._tests_by_name: defaultdict[str, list[CTestTest]] = defaultdict(list)
        self._setups_by_fixture: defaultdict[str, list[CTestTest]] = defaultdict(list)
        self._cleanups_by_fixture: defaultdict[str, list[CTestTest]] = defaultdict(list)
        #: The names of the tests that another test depends on.
        self._dependency_names: set[str] = set()
        self._unittest_commands: dict[CTestTest, UnittestCommand] = {}
        for test in build.tests:
            self._index_test(test)
        # A run has one --python, so the tests of all but the most common interpreter remain commands.
        interpreter_counts = Counter(command.interpreter for command in self._unittest_commands.values())
        self._interpreter = max(interpreter_counts, key=interpreter_counts.__getitem__, default="")
        self._format_dir_option = cache(format_dir_option)
        self._name_counts: Counter[str] = Counter()
        #: For each source directory, how many Python tests use each working directory and environment.
        self._python_option_counts: defaultdict[Path | None, Counter[EntryOptions]] = defaultdict(Counter)

    def _index_test(self, test: CTestTest) -> None:
        self._tests_by_name[test.name].append(test)
        for fixture in test.properties.get("FIXTURES_SETUP", ()):
            self._setups_by_fixture[fixture].append(test)
        for fixture in test.properties.get("FIXTURES_CLEANUP", ()):
            self._cleanups_by_fixture[fixture].append(test)
        self._dependency_names.update(test.properties.get("DEPENDS", ()))
        if command := UnittestCommand.parse(test.command):
            self._unittest_commands[test] = command

    def import_tests(self) -> ListBuilder:
        """Return a list with the entries of every test, and a known fault for each test that CMake removes."""
        if not self._build.tests:
            raise SetupError(f"CTest finds no tests in {self._build.directory}.")
        invocations = list(filter(None, map(self._parse_binary_invocation, self._build.tests)))
        binary_tests = add_binary_entries(invocations, self._builder)
        for test in self._build.tests:
            for property_name in test.properties:
                if property_name not in _SUPPORTED_PROPERTIES:
                    self._builder.add_note(f"{property_name} is not honoured", test.name)
            if test not in binary_tests:
                self._add_test(test)
        self._add_removed_tests()
        default_interpreters = ("python", os.path.abspath(shutil.which("python") or ""))
        if self._python_option_counts and self._interpreter not in default_interpreters:
            self._builder.add_note(f"Run this list with --python {self._interpreter}, the interpreter that CTest uses.")
        if self._build.hook_variable:
            self._builder.add_note(f"{self._build.hook_variable} is not honoured; run that command yourself.")
        return self._builder

    def _add_test(self, test: CTestTest) -> None:
        """Add the entries of `test`, under unique names."""
        unique_name = self._reserve_unique_name(test.name)
        entries = self._create_entries(test)
        for entry_number, entry in enumerate(entries, 1):
            entry_name = unique_name
            if len(entries) > 1:
                entry_name += f".{entry_number}"
            if entry.command:
                entry.target = unique_name
            elif not get_entry_parser(entry.kind).has_paths and entry.target != entry_name:
                entry.options = replace(entry.options, name=make_printable(entry_name))
            if test.is_disabled:
                entry.state = EntryState.KNOWN_FAULT
                entry.reason = DISABLED_REASON
            self._builder.add_entry(entry_name, entry)

    def _reserve_unique_name(self, name: str) -> str:
        """Return `name`, with a numeric suffix if it is in use. CTest allows one name in several directories."""
        self._name_counts[name] += 1
        if self._name_counts[name] == 1:
            return name
        return self._reserve_unique_name(f"{name}-{self._name_counts[name]}")

    def _parse_binary_invocation(self, test: CTestTest) -> BinaryInvocation | None:
        """Return None unless `test` runs a test binary and needs no property or variable that only a command has."""
        if not test.command:
            return None
        for name in (*_VERDICT_PROPERTIES, *_CTEST_ONLY_PROPERTIES):
            if name in test.properties and test.properties[name] != DISCOVERY_PROPERTIES.get(name):
                return None
        try:
            environment = EnvironmentChanges.from_test(test)
        except ValueError:
            return None
        options = replace(
            self._create_scheduling_options(test),
            dir=self._format_dir_option(test.working_directory),
            env=tuple(sorted(environment.resolve_variables().items())),
        )
        invocation = BinaryInvocation.from_test(test, options)
        if invocation is None or environment.get_command_assignments():
            return None
        self._note_resolved_extensions(test, environment)
        return invocation

    def _note_resolved_extensions(self, test: CTestTest, environment: EnvironmentChanges) -> None:
        """Add a note for each variable of `test` whose value in `environment` was fixed during the import."""
        for name in environment.extensions:
            message = f"ENVIRONMENT_MODIFICATION extends the value that {name} had during the import"
            self._builder.add_note(message, test.name)

    def _create_entries(self, test: CTestTest) -> list[Entry]:
        """Create the most specific entries that reproduce the verdict of `test`: Python, Torch7, shell or ctest."""
        options = self._create_scheduling_options(test)
        reasons_for_ctest = [
            f"{name} has no option in a list" for name in _CTEST_ONLY_PROPERTIES if name in test.properties
        ]
        if not test.command:
            reasons_for_ctest.append("The program is missing (build it, then import again)")
        regex_options: dict[str, Any] = {}
        for property_name, option_name in _OPTION_BY_REGEX_PROPERTY.items():
            try:
                regex_options[option_name] = tuple(map(translate_regex, test.properties.get(property_name, ())))
            except ValueError as error:
                reasons_for_ctest.append(f"{property_name} cannot be translated ({error})")
        try:
            environment = EnvironmentChanges.from_test(test)
        except ValueError:
            reasons_for_ctest.append("ENVIRONMENT_MODIFICATION cannot be translated")
        if reasons_for_ctest:
            for reason in reasons_for_ctest:
                self._builder.add_note(f"{reason}, so these tests run through ctest", test.name)
            return [self._create_ctest_entry(test, options)]
        options = replace(
            options,
            dir=self._format_dir_option(test.working_directory),
            env=tuple(sorted(environment.get_option_assignments().items())),
        )
        if entries := self._create_python_entries(test, options, environment):
            return entries
        if entries := self._create_torch7_entries(test, options, environment):
            return entries
        return [self._create_shell_entry(test, replace_fields(options, regex_options), environment)]

    def _create_scheduling_options(self, test: CTestTest) -> EntryOptions:
        """Create the options for the timeout, locks, labels and devices of `test`."""
        properties = test.properties
        if properties.get("TIMEOUT") == 0:
            self._builder.add_note("TIMEOUT 0 is not honoured, because every test has a timeout", test.name)
        locks = list(properties.get("RESOURCE_LOCK", ()))
        # ctest also runs a dependency for each test that needs it, and two such runs must not overlap.
        if test.name in self._dependency_names:
            locks.append(f"ctest-{test.name}")
        locks += [f"fixture-{fixture}" for fixture in _list_fixtures(test)]
        options = EntryOptions(
            timeout=properties.get("TIMEOUT") or self._build.default_timeout or None,
            alone=bool(properties.get("RUN_SERIAL")),
            lock=format_option_values(locks),
            labels=format_option_values(properties.get("LABELS", ())),
        )
        gpu_requirements = [
            requirement
            for group in properties.get("RESOURCE_GROUPS", ())
            for requirement in group["requirements"]
            if requirement[".type"].lower() in ("gpu", "gpus")
        ]
        if len(gpu_requirements) > 1:
            return replace(options, gpus=len(gpu_requirements))
        return options

    def _create_python_entries(
        self, test: CTestTest, options: EntryOptions, environment: EnvironmentChanges
    ) -> list[Entry]:
        """Create Python entries for `test` with `options` and `environment`. Return none if it remains a command."""
        command = self._unittest_commands.get(test)
        if command is None:
            return []
        result = command.create_entries(test, replace(options, env=tuple(environment.resolve_variables().items())))
        if _has_verdict_properties(test):
            reason = "they have pass or fail rules"
        elif command.interpreter != self._interpreter:
            reason = f"their interpreter is not {self._interpreter}"
        elif environment.get_command_assignments():
            reason = "they unset a variable, or put a line break in one"
        elif result is None:
            reason = "a module is not found, or a variable contains a line break"
        else:
            if result.uses_source_directory:
                message = "These modules are not in the working directory, so the source directory is used"
                self._builder.add_note(message, test.name)
            self._note_resolved_extensions(test, environment)
            shared_options = EntryOptions(dir=options.dir, env=result.entries[0].options.env)
            self._python_option_counts[test.source_directory][shared_options] += 1
            return result.entries
        self._builder.add_note(f"These unittest tests remain commands, because {reason}", test.name)
        return []

    def _create_torch7_entries(
        self, test: CTestTest, options: EntryOptions, environment: EnvironmentChanges
    ) -> list[Entry]:
        """Create Torch7 entries for `test` with `options`. Return none if it or its `environment` needs a command."""
        if not is_th_test_command(test.command) or _has_verdict_properties(test):
            return []
        if environment.extensions or environment.get_command_assignments():
            return []
        entries = create_torch7_entries(test.command, options)
        interpreter = test.command[0]
        if entries and interpreter not in ("th", shutil.which("th")):
            self._builder.add_note(f"Run this list with --th {interpreter}, the interpreter that CTest uses.")
        return entries

    def _create_shell_entry(self, test: CTestTest, options: EntryOptions, environment: EnvironmentChanges) -> Entry:
        """Create an entry that runs the command of `test` with `options` and `environment`."""
        if is_th_test_command(test.command) and not (options.pass_regex or options.fail_regex):
            options = replace(options, pass_regex=(TH_PASS_REGEX,), fail_regex=(TH_FAIL_REGEX,))
            self._builder.add_note("th exits 0 even when a test fails, so the summary line decides", test.name)
        options = replace(
            options,
            skip_code=test.properties.get("SKIP_RETURN_CODE"),
            will_fail=bool(test.properties.get("WILL_FAIL")),
            piped=bool(options.pass_regex or options.fail_regex or options.skip_regex),
        )
        program = Path(test.command[0])
        arguments = [str(program), *test.command[1:]]
        if program.parent == test.working_directory:
            arguments[0] = f"./{program.name}"
        if assignment := re.search(r"\b(\w+_VISIBLE_DEVICES)=", " ".join(arguments)):
            message = f"{assignment[1]} in a command overrides the device that the driver selects; remove it"
            self._builder.add_note(message, test.name)
        return build_command_entry(test.name, environment.format_command(arguments), options)

    def _create_ctest_entry(self, test: CTestTest, options: EntryOptions) -> Entry:
        """Create an entry, based on `options`, in which ctest runs `test` and its dependencies.

        The verdict comes from the test's own line in the output of ctest.
        """
        required_tests = self._collect_required_tests(test)
        required_options = [self._create_scheduling_options(required_test) for required_test in required_tests]
        timeouts = [item.timeout or 0 for item in required_options]
        total_timeout = None
        if all(timeouts):
            total_timeout = sum(timeouts) + _CTEST_STARTUP_SECONDS
        result_prefix = rf"(?m)^ *\d+/\d+ Test +#\d+: {escape_literal(test.name)} \.*"
        options = replace(
            options,
            dir=format_dir_option(self._build.directory),
            timeout=total_timeout,
            alone=any(item.alone for item in required_options),
            lock=tuple(sorted({lock for item in required_options for lock in item.lock})),
            pass_regex=(f"{result_prefix} +Passed",),
            fail_regex=(rf"{result_prefix}\*\*\*[^\n]*",),
            skip_regex=(rf"{result_prefix}\*\*\*(Skipped|Not Run \(Disabled\))",),
            skip_code=None,
        )
        escaped_names = [re.sub(r"[][\\^$.*+?|()]", r"\\\g<0>", item.name) for item in required_tests]
        command = format_shell_command([*self._build.ctest_command, "-V", "-R", f"^({'|'.join(escaped_names)})$"])
        return build_command_entry(test.name, command, options)

    def _collect_required_tests(self, test: CTestTest) -> list[CTestTest]:
        """Return `test`, its transitive dependencies, and the setup and cleanup tests of their fixtures."""
        required_tests = [test]
        visited_tests = {test}
        # The loop also visits the tests that it appends.
        for required_test in required_tests:
            for dependency in self._list_direct_dependencies(required_test):
                if dependency not in visited_tests:
                    visited_tests.add(dependency)
                    required_tests.append(dependency)
        return required_tests

    def _list_direct_dependencies(self, test: CTestTest) -> list[CTestTest]:
        dependencies = []
        for fixture in _list_fixtures(test):
            dependencies += self._setups_by_fixture[fixture] + self._cleanups_by_fixture[fixture]
        # CTest makes a cleanup test depend on every user of the fixture, but only to order them.
        if "FIXTURES_CLEANUP" not in test.properties:
            for name in test.properties.get("DEPENDS", ()):
                dependencies += self._tests_by_name[name]
        return dependencies

    def _add_removed_tests(self) -> None:
        """Add a known fault for each test that a CMake script removes from a list and does not add back."""
        names_by_directory = self._collect_added_names()
        all_added_names = set().union(*names_by_directory.values())
        added_python_files = self._collect_added_python_files()
        for script in filter(os.path.isfile, self._build.scripts):
            local_names = names_by_directory[script.parent]
            for removed_test in find_removed_tests(script):
                python_file = _get_python_file(removed_test)
                other_names = all_added_names
                if python_file and script.name == "CMakeLists.txt":
                    # Python files in two directories often share a name, so a test in another one does not count.
                    other_names = names_by_directory[None]
                name = removed_test.name
                if name in local_names or name in other_names or str(python_file) in added_python_files:
                    continue
                local_names.add(name)
                entry = self._create_removed_entry(name, python_file, script.parent)
                self._builder.add_entry(name, replace(entry, state=EntryState.KNOWN_FAULT, reason=removed_test.reason))

    def _collect_added_names(self) -> defaultdict[Path | None, set[str]]:
        """Return the names of the tests and the file names in their commands, by source directory."""
        names_by_directory: defaultdict[Path | None, set[str]] = defaultdict(set)
        for test in self._build.tests:
            base_names = [os.path.basename(argument) for argument in test.command if "=" not in argument]
            names_by_directory[test.source_directory].update([test.name, *re.findall(r"[\w-]+", " ".join(base_names))])
        return names_by_directory

    def _collect_added_python_files(self) -> set[str]:
        """Return the paths of the Python files that the tests' commands name, as files or as modules."""
        paths: set[str] = set()
        for test in self._build.tests:
            directory = test.working_directory
            paths.update(os.path.normpath(directory / item) for item in test.command if item.endswith(".py"))
            if command := self._unittest_commands.get(test):
                paths.update(f"{directory / name.replace('.', '/')}.py" for name in command.test_names)
        return paths

    def _create_removed_entry(self, name: str, python_file: Path | None, source_directory: Path) -> Entry:
        """Create the entry for the removed test `name`.

        A `python_file` gets the most common options of the Python tests in `source_directory`.
        """
        if python_file is None:
            message = "CMake removes this test; add it back and import again"
            return create_error_entry(self._reserve_unique_name(name), message)
        option_counts = self._python_option_counts.get(source_directory) or Counter([EntryOptions()])
        options = option_counts.most_common(1)[0][0]
        copied_file = Path(options.dir, python_file.name)
        if options.dir and copied_file.is_file():
            return create_python_entry(copied_file, options)
        return create_python_entry(python_file, options)


def _has_verdict_properties(test: CTestTest) -> bool:
    return any(name in test.properties for name in _VERDICT_PROPERTIES)


def _list_fixtures(test: CTestTest) -> list[str]:
    """Return the fixtures that `test` sets up, requires or cleans up."""
    return [fixture for name in _FIXTURE_PROPERTIES for fixture in test.properties.get(name, ())]


def _get_python_file(removed_test: RemovedTest) -> Path | None:
    if removed_test.source_file and removed_test.source_file.suffix == ".py":
        return removed_test.source_file
    return None
