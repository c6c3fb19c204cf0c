"""Other runners' JUnit XML as a run, which exists only in memory."""

import os
from collections.abc import Sequence
from pathlib import Path

from faultcage.adapters.shell_cases import classify_cases
from faultcage.adapters.shell_junit import read_junit_files
from faultcage.devices.signatures import Signatures
from faultcage.model.records import Plan, RunHeader, SessionEnded, Test
from faultcage.model.settings import RunSettings
from faultcage.results.journal import JOURNAL, read_run
from faultcage.results.store import LATEST, find_run, list_run_directories
from faultcage.state.run_state import RunState
from faultcage.util.errors import SetupError
from faultcage.util.files import find_xml_files, get_search_directory

#: The runtime and the list name of such a run.
_SOURCE_NAME = "junit"


def is_junit_source(name: str) -> bool:
    """Return True if `name` is an XML file, or a glob or a directory that has XML files and is not a stored run."""
    path = Path(name)
    if path.is_dir():
        is_stored = os.path.lexists(path / JOURNAL) or os.path.lexists(path / LATEST) or list_run_directories(path)
        return not is_stored and bool(find_xml_files("", name))
    if path.is_file():
        with path.open("rb") as file:
            return path.suffix.lower() == ".xml" or file.read(100).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<")
    return name.lower().endswith(".xml") and bool(find_xml_files("", name))


def load_runs(names: Sequence[str], results_directory: Path) -> list[RunState]:
    """Return the runs `names`, or else the latest in `results_directory`. The JUnit sources among them are one run."""
    if not names:
        return [read_run(find_run(None, results_directory))]
    junit_names = [name for name in names if is_junit_source(name)]
    runs = []
    for name in dict.fromkeys(names):
        if name not in junit_names:
            runs.append(read_run(find_run(name, results_directory)))
        elif name == junit_names[0]:
            runs.append(load_junit_run(junit_names))
    return runs


def load_run(names: Sequence[str], results_directory: Path) -> RunState:
    """Return the only run that `load_runs` gives for `names`. Raise SetupError if there are several."""
    run, *other_runs = load_runs(names, results_directory)
    if other_runs:
        raise SetupError(f"Expected one run, or only JUnit reports: got {', '.join(names)}.")
    return run


def load_junit_run(names: Sequence[str]) -> RunState:
    """Return one run with the cases in the files, globs and directories `names`. Raise SetupError if there are none."""
    cwd = Path.cwd()
    cases = []
    start_times = []
    read_paths: dict[str, str] = {}
    for name in names:
        paths = [path for path in find_xml_files(cwd, name) if os.path.realpath(path) not in read_paths]
        read_paths |= {os.path.realpath(path): path for path in paths}
        directory = get_search_directory(cwd, name)
        report = read_junit_files(map(Path, paths), directory)
        cases += report.cases
        if report.start_time:
            start_times.append(report.start_time)
    if not cases:
        raise SetupError(f"{', '.join(names)} has no JUnit test cases.")
    classify_cases(cases, Signatures())

    start_time = min(start_times or map(os.path.getmtime, read_paths))
    header = RunHeader(start_time, str(cwd), _SOURCE_NAME, "", RunSettings())
    run = RunState(cwd / names[0], header)
    run.junit_sources = list(names)
    tests = [Test(case.name, "", "", runtime=_SOURCE_NAME, preset_result=case.build_result()) for case in cases]
    run.apply_records(Plan(tests), SessionEnded(start_time))
    return run
