"""Selecting the `th` of a run. Only for a shipped list does the embedded one replace a missing real one by default."""

from collections.abc import Sequence

from faultcage.adapters.interface import DiscoveryScope
from faultcage.devices.detection import find_accelerator_evidence
from faultcage.devices.hardware import Hardware
from faultcage.model.entries import Entry, EntryState, is_fileless_id
from faultcage.model.settings import EMBEDDED, RunSettings
from faultcage.util.errors import SetupError
from faultcage.util.programs import find_program

_ADVICE = "Put Torch7's th on PATH or name it with --th PATH, or use the built-in runtime with --th embedded."


def needs_th(entry: Entry, scope: DiscoveryScope) -> bool:
    """Return True if a run with `scope` must load the library of `entry`."""
    name = entry.options.name or entry.target
    if entry.is_bare_name and is_fileless_id(entry.target):
        return False
    if entry.is_tentative and name not in scope.explicit_names:
        return False
    is_selected = not scope.selected_names or not entry.target or name in scope.selected_names
    return is_selected and scope.may_run(entry)


def choose_th(settings: RunSettings, entries: Sequence[Entry], is_shipped_list: bool, hardware: Hardware) -> str:
    """Return the absolute path of the `th` that runs `entries`, or EMBEDDED. Raise SetupError if there is none."""
    if settings.th == EMBEDDED:
        return EMBEDDED
    if path := find_program(settings.th or "th"):
        return path
    if settings.th is not None:
        raise SetupError(f"--th {settings.th}: there is no such program. {_ADVICE}")
    if not (is_shipped_list and all(entry.options.fallback == EMBEDDED for entry in entries)):
        first_entry = next((entry for entry in entries if entry.state is EntryState.ACTIVE), entries[0])
        raise SetupError(
            f"{first_entry.source_location}: {first_entry.target or 'this'} is read as a Torch7 test, and there is no "
            f"th on PATH. {_ADVICE} Any other test needs its file in front, as in ops.py::test_add."
        )
    evidence = find_accelerator_evidence()
    if not evidence and hardware.backend != "cpu":
        evidence = hardware.backend
    if evidence:
        raise SetupError(f"There is no th on PATH, and this machine has an accelerator ({evidence}). {_ADVICE}")
    return EMBEDDED


def select_embedded_hardware(hardware: Hardware) -> Hardware:
    """Return `hardware` if the embedded th can use it, or the CPU on a machine with no accelerator."""
    if hardware.backend in ("cpu", "cuda", "rocm"):
        return hardware
    if evidence := hardware.backend or find_accelerator_evidence():
        raise SetupError(
            f"The embedded th runs on CUDA, ROCm or the CPU, and cannot use this accelerator ({evidence}). "
            "To run on the CPU, add --devices cpu."
        )
    return Hardware("cpu")
