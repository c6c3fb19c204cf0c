"""The checks of `runtests doctor`. Each performs a step of a real run, and reports how to fix what fails."""

import os
import shlex
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from faultcage import api
from faultcage.devices.detection import find_accelerator_evidence
from faultcage.devices.hardware import Hardware, find_hardware
from faultcage.devices.kernel_log import KernelLog
from faultcage.devices.signatures import Signatures
from faultcage.driver.host.sharing import build_host_spec
from faultcage.driver.recording import RunObserver
from faultcage.lists.files import SHIPPED
from faultcage.model.records import DeviceChange
from faultcage.model.schema import get_field
from faultcage.model.settings import (
    OPTIONS,
    RunSettings,
    Trait,
    format_option_arguments,
    get_default,
    list_options_with_trait,
    parse_option_values,
)
from faultcage.plan.preparation import find_python
from faultcage.plan.project import PROJECT_FILE_NAME, find_project
from faultcage.reports.console.summary import format_runtime_and_device
from faultcage.util.errors import SetupError
from faultcage.util.text import format_relative_path


@dataclass(frozen=True)
class CheckResult:
    """The result of one check."""

    topic: str
    #: `ok`; `note` for a missing feature that only some runs need; `problem` for a defect that affects every run.
    status: str
    message: str


def explain_options(settings: RunSettings, results_directory: Path) -> CheckResult:
    """Report the value and origin of each non-default option in `settings`, and of `results_directory`."""
    project = find_project(settings.project)
    if project.file:
        project_file = format_relative_path(project.file)
        lines = [f"tests run in {project.root}, the directory of {project_file}"]
    else:
        project_file = ""
        lines = [f"no {PROJECT_FILE_NAME} is in use"]

    origin_by_option = dict.fromkeys(project.settings, project_file)
    for option_name in settings.explicit_option_names or ():
        if option_name in project.settings:
            origin_by_option[option_name] = f"the command line, overriding {project_file}"
        else:
            origin_by_option[option_name] = "the command line"
    option_lines = [
        _format_option(format_option_arguments(option_name, get_field(settings, option_name)), origin)
        for option_name, origin in origin_by_option.items()
    ]
    results_arguments = ["--results", str(results_directory)]
    if results_directory != project.results:
        option_lines.append(_format_option(results_arguments, "the command line"))
    elif project.results_name:
        option_lines.append(_format_option(results_arguments, project_file))

    if option_lines:
        lines += [*option_lines, "all other options have their defaults"]
    else:
        lines.append("all options have their defaults")
    return CheckResult("options", "ok", "\n".join(lines))


def _format_option(arguments: Iterable[str], origin: str) -> str:
    return f"{shlex.join(arguments)}  (from {origin})"


def check_machine(settings: RunSettings, observer: RunObserver) -> Iterator[CheckResult]:
    """Check the devices, runtimes and kernel log that `settings` select. `observer` receives progress messages."""
    try:
        hardware = find_hardware(settings.devices, settings.backend, settings.pin, os.environ)
    except SetupError as error:
        yield CheckResult("devices", "problem", str(error))
        return
    yield _check_devices(settings, hardware)
    with tempfile.TemporaryDirectory() as temporary_directory:
        yield from _check_device_health(settings, hardware, Path(temporary_directory), observer)
        yield _check_torch7(settings, Path(temporary_directory), observer)
    yield _check_python(settings)
    yield _check_kernel_log(settings, hardware)


def _build_check_options(settings: RunSettings, **overrides: object) -> dict[str, Any]:
    """Return the options of a check's run: the defaults, the machine options of `settings`, then `overrides`."""
    default_options = {name: get_default(name) for name in OPTIONS}
    machine_options = {name: get_field(settings, name) for name in list_options_with_trait(Trait.MACHINE)}
    return default_options | machine_options | parse_option_values(overrides)


def _check_devices(settings: RunSettings, hardware: Hardware) -> CheckResult:
    """Report the devices of `hardware` and the default job count."""
    job_count_text = f"-j defaults to {build_host_spec('', hardware, settings).slot_count}"
    if hardware.devices:
        descriptions = [
            " ".join(filter(None, (device.device_id, device.model, device.pci_address))) for device in hardware.devices
        ]
        return CheckResult("devices", "ok", f"{hardware.backend}: {'; '.join(descriptions)}; {job_count_text}")
    if hardware.backend == "cpu":
        return CheckResult("devices", "ok", f"the CPU; {job_count_text}")
    if accelerator := hardware.backend or find_accelerator_evidence():
        remedy = "Specify its devices with --devices, and its backend with --backend or --pin."
        return CheckResult(
            "devices", "note", f"an accelerator ({accelerator}) with unknown devices; {job_count_text}. {remedy}"
        )
    remedy = "Use --devices cpu for all cores, or list the devices with --devices."
    return CheckResult("devices", "note", f"no GPU found; {job_count_text}. {remedy}")


def _check_device_health(
    settings: RunSettings, hardware: Hardware, temporary_directory: Path, observer: RunObserver
) -> Iterator[CheckResult]:
    """Probe each device of `hardware` by running an empty test, with its results in `temporary_directory`."""
    remedy = "Specify a probe with --health."
    if not settings.health and not hardware.get_probe_command():
        if hardware.devices:
            yield CheckResult("health", "note", f"no probe, so the shortest passing test is used as one. {remedy}")
        return
    list_path = temporary_directory / "noop.txt"
    list_path.write_text("noop $ true\n")
    run = api.execute_run(_build_check_options(settings, list=list_path), temporary_directory, observer)
    error_by_device_id = {
        event.device: event.detail
        for event in run.device_events
        if event.event in (DeviceChange.UNHEALTHY, DeviceChange.RETIRED)
    }
    healthy_device_ids = {device_id for _, device_id in run.healthy_at}
    for device_id in run.device.split(","):
        if device_id in error_by_device_id:
            error_message = error_by_device_id[device_id]
            yield CheckResult(
                "health", "problem", f"device {device_id}: {error_message}. Reset it, or omit it from --devices."
            )
        elif device_id in healthy_device_ids:
            yield CheckResult("health", "ok", f"device {device_id} passes its probe")
        else:
            yield CheckResult("health", "note", f"device {device_id}: {' '.join(run.notes)} {remedy}")


def _check_torch7(settings: RunSettings, temporary_directory: Path, observer: RunObserver) -> CheckResult:
    """Check that cutorch loads, with a dry run of one shipped test in `temporary_directory`."""
    try:
        options = _build_check_options(settings, list=SHIPPED / "all.txt", tests=("add",))
        run = api.execute_dry_run(options, temporary_directory, observer)
    except SetupError as error:
        # Torch7 is optional unless --th is set.
        if settings.th:
            return CheckResult("Torch7", "problem", str(error))
        return CheckResult("Torch7", "note", str(error))
    if run.header.settings.th == "embedded" and not settings.th:
        remedy = "Your own lists need a th on PATH, or --th embedded."
        return CheckResult(
            "Torch7", "note", f"no th on PATH; the shipped lists use {format_runtime_and_device(run)}. {remedy}"
        )
    return CheckResult("Torch7", "ok", f"cutorch loads: {format_runtime_and_device(run)}")


def _check_python(settings: RunSettings) -> CheckResult:
    """Report the interpreter that runs Python tests under `settings`."""
    try:
        interpreter = find_python(settings.python)
    except SetupError as error:
        return CheckResult("Python", "problem", str(error))
    if interpreter:
        return CheckResult("Python", "ok", f"tests run under {interpreter}")
    return CheckResult("Python", "note", "no python on PATH. For Python tests, specify an interpreter with --python.")


def _check_kernel_log(settings: RunSettings, hardware: Hardware) -> CheckResult:
    """Check that the kernel log, or the vendor's event source for `hardware`, can be opened."""
    log_path = None
    if settings.kernel_log:
        log_path = Path(settings.kernel_log)
    signatures = Signatures.load_files([Path(name) for name in settings.signatures], hardware.backend)
    kernel_log = KernelLog(log_path, hardware, signatures)
    kernel_log.close()
    if not kernel_log.error_message:
        return CheckResult("kernel log", "ok", f"following {kernel_log.source_description}")
    consequence = "so a fault that only the kernel reports is not detected"
    remedy = (
        "Allow access with `sysctl kernel.dmesg_restrict=0`, or run `dmesg -W > FILE` as root "
        "and pass --kernel-log FILE."
    )
    return CheckResult("kernel log", "note", f"{kernel_log.error_message}, {consequence}. {remedy}")
