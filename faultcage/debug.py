"""Running one test in the foreground, with the pinning and locks of a run, so that a debugger has the terminal."""

import os
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from faultcage.adapters.attempts import apply_checkers
from faultcage.adapters.interface import FrameworkAdapter, RunContext
from faultcage.adapters.registry import get_entry_parser
from faultcage.api import execute_dry_run
from faultcage.devices.hardware import Hardware, find_hardware
from faultcage.devices.locks import acquire_device_locks
from faultcage.devices.signatures import Signatures
from faultcage.diagnostics.classify import classify_exit
from faultcage.diagnostics.poison import poison_launch
from faultcage.diagnostics.sanitizer import find_sanitizer
from faultcage.diagnostics.wrapping import parse_wrapper_command, wrap_launch
from faultcage.driver.host.sharing import pin_launch
from faultcage.driver.recording import RunObserver
from faultcage.model.entries import EntryState
from faultcage.model.launch import Launch
from faultcage.model.names import normalize_name
from faultcage.model.outcomes import FAILING_OUTCOMES, Outcome
from faultcage.model.records import Test, format_device_label
from faultcage.model.schema import get_field
from faultcage.model.settings import OPTIONS, Trait, get_default, list_options_with_trait
from faultcage.plan.project import find_project
from faultcage.plan.sources import matches_test_source, specifies_test_source
from faultcage.policy.messages import HostSpec
from faultcage.process.foreground import run_in_foreground
from faultcage.reports.evidence import format_outcome_with_cause
from faultcage.reports.invocation import NoSuchTest, find_test
from faultcage.results.store import list_run_directories
from faultcage.results.stored_secrets import restore_secrets
from faultcage.state.run_state import RunState
from faultcage.util.errors import SetupError
from faultcage.util.text import format_count, format_name_list, make_printable


def debug_test(
    explicit_options: dict[str, Any], debugger: str | None, results_directory: Path, observer: RunObserver
) -> int:
    """Run the test in `explicit_options["tests"]` under the command `debugger`. Return 0 if it succeeded, or 1."""
    debugger_prefix = []
    if debugger:
        debugger_prefix = parse_wrapper_command(debugger, "--with", Path.cwd())
    reset_options = {name: get_default(name) for name in list_options_with_trait(Trait.RESET_BY_DEBUG)}
    options, previous_device_ids = _inherit_from_stored_run(reset_options | explicit_options, results_directory)
    run = execute_dry_run(options, results_directory, observer)
    test = _get_single_test(run, observer)
    context = RunContext(run.header.settings, Path(run.header.cwd), run.backend)
    adapter = get_entry_parser(test.kind).create_adapter(context)
    hardware = _select_devices(adapter, test, previous_device_ids)
    launch = _build_debug_launch(adapter, test, debugger_prefix, hardware)
    harness_command = b""
    if launch.uses_harness:
        harness_command = adapter.build_harness_command(test)

    with acquire_device_locks(hardware, observer.show_message):
        device_label = format_device_label(hardware.backend, [device.device_id for device in hardware.devices])
        message = f"Running {test.name}: device {device_label}, seed {test.seed}"
        if debugger_prefix:
            message += f", under {shlex.join(debugger_prefix)}"
        observer.show_message(make_printable(message))
        process_exit = run_in_foreground(launch, harness_command)
    if not launch.uses_harness:
        description = f"exited with status {process_exit.exit_code}"
        if process_exit.signal:
            description = f"killed by {process_exit.signal}"
        observer.show_message(make_printable(f"{debugger or test.name}: {description}"))
        return int(not process_exit.exited_cleanly)
    signatures = Signatures.load_files(backend_name=hardware.backend)
    result = classify_exit(process_exit, adapter.parse_result(test, process_exit), signatures, bool(hardware.devices))
    outcome_text = format_outcome_with_cause(result.outcome, result.cause or "")
    observer.show_message(make_printable(f"{outcome_text}: {result.message or test.name}"))
    return int(result.outcome in FAILING_OUTCOMES)


def _build_debug_launch(
    adapter: FrameworkAdapter, test: Test, debugger_prefix: list[str], hardware: Hardware
) -> Launch:
    """Return the launch of `test` under `debugger_prefix`, pinned to the devices of `hardware`."""
    # A harness is preferred: it runs only this test, whatever the main block does, and then synchronizes the device.
    launch = None
    if not test.preset_result:
        launch = adapter.build_launch(test)
    if not (launch and launch.uses_harness):
        launch = adapter.build_standalone_launch(test)
    if debugger_prefix:
        launch = wrap_launch(launch, debugger_prefix)
    sanitizer_path = ""
    if adapter.context.settings.sanitize:
        sanitizer_path = find_sanitizer()
    launch = apply_checkers(adapter.context, launch, sanitizer_path)
    if adapter.context.settings.poison:
        launch = poison_launch(launch)
    device_ids = [device.device_id for device in hardware.devices] or ["unpinned"]
    return pin_launch(launch, hardware, HostSpec("", 1, ()), device_ids, test.options.streams)


def _inherit_from_stored_run(options: dict[str, Any], results_directory: Path) -> tuple[dict[str, Any], list[str]]:
    """Return `options` with the options and seed of the newest run that has the test, and its device ids there."""
    project = find_project(options.get("project", True))
    test_name = options["tests"][0]
    if not list_run_directories(results_directory):
        return options, []
    try:
        run, test = find_test(test_name, None, results_directory)
    except NoSuchTest:
        if specifies_test_source(options) or project.settings.get("list"):
            return options, []
        raise
    if test.state is EntryState.HAZARD and test.name != normalize_name(test_name):
        raise SetupError(f"{test.name} is a hazard, and only its whole name starts it.")
    list_option = {name: value for name, value in options.items() if name == "list"}
    if Path(run.header.cwd) != project.root or not matches_test_source(run.header, list_option):
        return options, []

    stored_settings = restore_secrets(run.header.settings, run.header.lists)
    inherited_names = list(OPTIONS)
    if stored_settings.explicit_option_names is not None:
        inherited_names = [*stored_settings.explicit_option_names, "seed", "paths"]
    inherited_options = {name: get_field(stored_settings, name) for name in inherited_names}
    if run.get_verdict(test).was_poisoned:
        inherited_options["poison"] = True
    device_ids = []
    if attempt_start := run.get_verdict(test).start:
        device_ids = attempt_start.device.split(",")
    return inherited_options | options | {"tests": (test.name,)}, device_ids


def _get_single_test(run: RunState, observer: RunObserver) -> Test:
    """Return the one test that the dry `run` selected. Raise SetupError if there are more, or it cannot be started."""
    exact_matches = [test for test in run.tests if test.name in run.header.settings.tests]
    candidates = exact_matches or run.planned_tests
    if len(candidates) != 1:
        names = [test.name for test in run.planned_tests]
        raise SetupError(
            f"debug runs one test, and this names {format_count(len(names), 'test')}: {format_name_list(names)}"
        )
    test = candidates[0]
    if preset_result := test.preset_result:
        message = f"{test.name} cannot be started: {preset_result.message or preset_result.outcome}"
        # A file that fails to load can be debugged too.
        is_load_failure = preset_result.log_path and preset_result.outcome is not Outcome.SKIP
        if not is_load_failure:
            raise SetupError(message)
        observer.show_message(make_printable(f"{message}. So it is only loaded."))
    return test


def _select_devices(adapter: FrameworkAdapter, test: Test, preferred_device_ids: list[str]) -> Hardware:
    """Return the hardware with only as many devices as `test` needs, `preferred_device_ids` first."""
    settings = adapter.context.settings
    hardware = find_hardware(settings.devices, settings.backend, settings.pin, os.environ)
    if test.options.gpus == 0:
        return Hardware("cpu")
    device_count = test.options.gpus or adapter.get_scheduling_constraints(test).preferred_device_count
    devices = sorted(hardware.devices, key=lambda device: device.device_id not in preferred_device_ids)
    return replace(hardware, devices=tuple(devices[:device_count]))
