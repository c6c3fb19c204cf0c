"""Validating a run and resolving its options, before any process starts or any file is written."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from faultcage.adapters.attempts import check_wrappers
from faultcage.adapters.registry import get_entry_parser
from faultcage.devices.hardware import Hardware, find_hardware
from faultcage.devices.signatures import Signatures
from faultcage.diagnostics.wrapping import require_exit_status_preserved
from faultcage.lists.files import is_shipped
from faultcage.model.entries import Entry, EntryState
from faultcage.model.records import Purpose, RunHeader
from faultcage.model.settings import RunSettings
from faultcage.plan.planner import Planner
from faultcage.plan.sources import read_entries, read_sources
from faultcage.state.run_state import RunState
from faultcage.util.errors import SetupError
from faultcage.util.programs import find_program
from faultcage.util.text import format_relative_path


@dataclass
class RunSetup:
    """A run that has passed every check that needs no test process."""

    header: RunHeader
    hardware: Hardware
    signatures: Signatures
    #: None for a resumed run that already has a plan.
    planner: Planner | None


def prepare_run(settings: RunSettings, purpose: Purpose = Purpose.RUN) -> RunSetup:
    """Validate and resolve `settings` for a new run on this host."""
    return resolve_setup(build_run_header(settings, purpose))


def build_run_header(settings: RunSettings, purpose: Purpose = Purpose.RUN) -> RunHeader:
    """Read the lists of `settings` and choose the seed. Neither depends on the host that runs the tests."""
    if settings.seed is None:
        settings = replace(settings, seed=int.from_bytes(os.urandom(4)) >> 1)
    return replace(read_sources(settings), purpose=purpose)


def resolve_setup(header: RunHeader) -> RunSetup:
    """Resolve the settings of `header` that depend on this host, so that a resumed run uses the same values."""
    settings = header.settings
    entries = read_entries(header)
    hardware = find_hardware(settings.devices, settings.backend, settings.pin, os.environ)
    planner = Planner(entries, settings, hardware)
    shipped_paths = {
        format_relative_path(Path(path), Path(header.cwd))
        for path, text in header.lists.items()
        if is_shipped(Path(path), text)
    }
    for kind in dict.fromkeys(entry.kind for entry in planner.entries):
        kind_entries = [entry for entry in planner.entries if entry.kind == kind]
        settings, usable_hardware = get_entry_parser(kind).choose_runtime(
            settings, hardware, kind_entries, planner.scope, _are_all_shipped(kind_entries, shipped_paths)
        )
        if usable_hardware != hardware:
            hardware = usable_hardware
            planner = Planner(entries, settings, hardware)
    check_wrappers(settings, Path(header.cwd), hardware.backend)
    if settings.wrap and any(get_entry_parser(entry.kind).has_commands for entry in planner.entries):
        require_exit_status_preserved(settings.wrap, header.cwd)
    header = replace(header, settings=replace(settings, python=find_python(settings.python)))
    return RunSetup(header, hardware, load_run_signatures(header, hardware.backend), planner)


def _are_all_shipped(entries: list[Entry], shipped_paths: set[str]) -> bool:
    """Return True if the run has `shipped_paths`, and every active one of `entries` comes from those lists."""
    if not shipped_paths:
        return False
    active_entries = (entry for entry in entries if entry.state is EntryState.ACTIVE)
    return all(entry.origin and entry.origin[0] in shipped_paths for entry in active_entries)


def prepare_resumed_run(run: RunState, settings: RunSettings) -> RunSetup:
    """Validate `settings`, the stored settings with the user's changes, for resuming `run` on this host."""
    header = replace(run.header, settings=settings)
    if not os.path.isdir(header.cwd):
        raise SetupError(f"The run was started in {header.cwd}, which is not there now.")
    hardware = find_hardware(settings.devices, settings.backend, settings.pin, os.environ)
    require_same_backend(run, hardware.backend)
    planner = None
    if not run.is_planned:
        planner = Planner(read_entries(header), settings, hardware)
    check_wrappers(settings, Path(header.cwd), hardware.backend)
    return RunSetup(header, hardware, load_run_signatures(header, hardware.backend), planner)


def require_same_backend(run: RunState, backend: str) -> None:
    """Raise SetupError if `run` was planned for a backend other than `backend`."""
    if run.is_planned and backend != run.backend:
        raise SetupError(
            f"The run was on {run.backend or 'no known backend'}, and now finds {backend or 'none'}. "
            "One table must not mix them: restore the hardware, or start a new run."
        )


def find_python(option_value: str | None) -> str | None:
    """Return the path of the interpreter that `option_value` of `--python` names, or else of the one on PATH."""
    if not option_value:
        return find_program("python") or find_program("python3")
    if python := find_program(option_value):
        return python
    raise SetupError(f"--python {option_value}: there is no such program.")


def load_run_signatures(header: RunHeader, backend: str) -> Signatures:
    """Load the built-in fault signatures of `backend`, and the `--signatures` files of `header`."""
    return Signatures.load_files([Path(header.cwd, name) for name in header.settings.signatures], backend)
