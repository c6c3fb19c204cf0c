"""Selection of a run's devices from its options, the inherited environment and the detected GPUs."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from faultcage.devices.detection import Detection, detect_any_vendor, detect_vendor
from faultcage.devices.vendors.interface import Environment, Gpu, IndexOrder, Vendor
from faultcage.devices.vendors.registry import DEFAULT_VENDOR, find_vendor, iterate_vendors, list_backend_names
from faultcage.devices.visibility import (
    PinVariableVendor,
    build_cpu_only_environment,
    format_inherited_variables,
    get_inherited_device_ids,
)
from faultcage.util.errors import SetupError

#: The exit status of a probe that cannot load its runtime library. It says nothing about the device's health.
PROBE_EXIT_UNAVAILABLE = 77
#: The exit status of a probe that cannot get a context or memory because of other processes. The device is healthy.
PROBE_EXIT_BUSY = 75
#: An index, UUID or path. The lookahead rejects common mistakes, such as `all`, `cuda:0` and `0-3`.
_DEVICE_ID_PATTERN = r"(?!cpu$|all$|cuda:|gpu$|\d+-\d+$)[\w/][\w.:/-]{0,99}"
_CPU_HINT = "or run on the CPU with --devices cpu."


@dataclass(frozen=True)
class Device:
    """A GPU or a partition on which tests are scheduled."""

    #: The index or UUID that selects the device and appears in results.
    device_id: str
    #: The PCI address in the form `0000:3b:00`; empty if unknown.
    pci_address: str = ""
    model: str = ""
    #: The IDs of the physical devices that it may refer to; empty if it was not detected on this host.
    physical_ids: tuple[str, ...] = ()
    #: The free memory in MiB at the time of detection; 0 if unknown.
    free_memory_mb: int = 0
    #: Whether the driver admits at most one process.
    is_exclusive: bool = False
    #: Whether a fault in one process affects every process on the device, as under NVIDIA's MPS.
    has_shared_fault_domain: bool = False


@dataclass(frozen=True)
class Hardware:
    """The backend and the devices of a run on one host."""

    #: A backend name, `cpu`, or empty if no hardware was detected or specified.
    backend: str
    devices: tuple[Device, ...] = ()
    #: Whether the vendor's driver is present on this host.
    is_detected: bool = False
    #: The variable from `--pin` that replaces the vendor's visibility variable; empty if there is none.
    pin_variable: str = ""
    #: The variables that make the runtime index the devices in detection order.
    index_order_environment: tuple[tuple[str, str], ...] = ()
    driver_version: str = ""

    @property
    def is_accelerated(self) -> bool:
        return self.backend not in ("", "cpu")

    @property
    def vendor(self) -> Vendor | None:
        """The backend's vendor. It is not a field, because instances are sent between hosts."""
        return find_vendor(self.backend)

    def build_device_environment(self, devices: Sequence[Device]) -> Environment:
        """Return the environment changes that restrict a child process to `devices`."""
        if self.backend == "cpu":
            return build_cpu_only_environment()
        if not self.devices:
            return {}
        return self.build_environment_for_ids([device.device_id for device in devices])

    def build_environment_for_ids(self, device_ids: Sequence[str]) -> Environment:
        """Return the environment changes that select `device_ids`. They are empty if the backend is unknown."""
        vendor = self.vendor
        if self.pin_variable and (vendor is None or vendor.visibility_variable != self.pin_variable):
            vendor = PinVariableVendor(self.backend, self.pin_variable)
        if vendor is None:
            return {}
        environment = vendor.build_device_environment(device_ids)
        environment.update(self.index_order_environment)
        return environment

    def build_stream_environment(self, stream_count: int | None) -> dict[str, str]:
        """Return the variables that apply `streams=stream_count`, if it is set and the vendor supports it."""
        if not stream_count or self.vendor is None or self.vendor.stream_count_variable is None:
            return {}
        return {self.vendor.stream_count_variable: str(stream_count)}

    def get_vendor_with_driver(self) -> Vendor | None:
        """Return the vendor if its driver is present on this host, so that its probe and events can be used."""
        vendor = self.vendor
        if vendor is None or self.is_detected:
            return vendor
        # If the vendor has no detection, selecting its backend asserts that the driver is present.
        if not vendor.supports_detection and not self.pin_variable:
            return vendor
        return None

    def get_probe_command(self) -> list[str] | None:
        """Return a command that exits with 0 only if its visible devices work, or None if there is none."""
        if vendor := self.get_vendor_with_driver():
            return vendor.get_probe_command(persistent=False)
        return None

    def get_context_holder_command(self) -> list[str] | None:
        """Return a harness command that keeps a context open and probes on request, or None if there is none."""
        if vendor := self.get_vendor_with_driver():
            return vendor.get_probe_command(persistent=True)
        return None


def find_hardware(devices: str | None, backend: str | None, pin: str | None, environ: Mapping[str, str]) -> Hardware:
    """Return the hardware that the values of `--devices`, `--backend` and `--pin` select under `environ`."""
    requested_ids = None
    if devices is not None:
        requested_ids = _parse_device_ids(devices)
    backend_name = (backend or "").strip().lower()
    if requested_ids == ["cpu"] or backend_name == "cpu":
        if pin or requested_ids not in (None, ["cpu"]) or backend_name not in ("", "cpu"):
            options = {"--devices": devices, "--backend": backend, "--pin": pin}
            option_text = ", ".join(f"{option}={value!r}" for option, value in options.items() if value)
            raise SetupError(
                f"'cpu' cannot be combined with other devices, another backend or --pin: got {option_text}. "
                "Use --devices cpu alone."
            )
        return Hardware("cpu")

    vendor = None
    if pin is not None:
        vendor = _find_vendor_for_pin(pin, backend_name)
    elif backend_name:
        vendor = _require_vendor(backend_name)
    if isinstance(vendor, PinVariableVendor):
        return _select_pinned_hardware(vendor, requested_ids, environ)
    return _select_vendor_hardware(vendor, requested_ids, environ)


def _parse_device_ids(option_value: str) -> list[str]:
    """Return the device IDs in `option_value`, the value of `--devices`, with leading zeros removed."""
    device_ids = []
    for token in option_value.replace(",", " ").split():
        if re.fullmatch("[0-9]{1,9}", token):
            device_ids.append(str(int(token)))
        else:
            device_ids.append(token)
    if len(device_ids) == 1 and device_ids[0].lower() == "cpu":
        return ["cpu"]
    for device_id in device_ids or [""]:
        if not re.fullmatch(_DEVICE_ID_PATTERN, device_id, re.IGNORECASE | re.ASCII):
            raise SetupError(
                f"--devices {option_value!r}: {device_id!r} is not a device. List each index or UUID, as in "
                f"--devices 0,1, omit the option to use every GPU, {_CPU_HINT}"
            )
        if device_ids.count(device_id) > 1:
            raise SetupError(f"--devices lists {device_id} twice. To run several tests on a device, use --per-device.")
    return device_ids


def _require_vendor(backend_name: str) -> Vendor:
    """Return the vendor of `backend_name`, the value of `--backend`, or raise SetupError."""
    vendor = find_vendor(backend_name)
    if vendor is None:
        raise SetupError(
            f"Unknown backend {backend_name!r} in --backend. Choose from {', '.join(list_backend_names())} and cpu, "
            "install its vendor package, or specify the variable that selects its devices with --pin."
        )
    return vendor


def _find_vendor_for_pin(pin_variable: str, backend_name: str) -> Vendor:
    """Return the vendor whose visibility variable is `pin_variable`. `backend_name`, if not empty, must match."""
    if not re.fullmatch(r"[A-Za-z_]\w*", pin_variable, re.ASCII):
        raise SetupError(
            f"--pin {pin_variable!r}: expected only a variable name, as in --pin NPU_VISIBLE_DEVICES --devices 0,1."
        )
    for vendor in iterate_vendors():
        if backend_name not in ("", vendor.backend_name):
            continue
        if pin_variable == vendor.visibility_variable:
            return vendor
        if pin_variable in vendor.selector_variables:
            return PinVariableVendor(vendor.backend_name, pin_variable)
    return PinVariableVendor(backend_name or pin_variable, pin_variable)


def _select_pinned_hardware(
    vendor: PinVariableVendor, requested_ids: list[str] | None, environ: Mapping[str, str]
) -> Hardware:
    """Return the hardware for a `--pin` variable that is not a vendor's visibility variable."""
    device_ids = _get_allowed_device_ids(vendor, requested_ids, environ)
    if not device_ids:
        raise SetupError(f"--pin {vendor.visibility_variable} requires --devices. Add, for example, --devices 0,1.")
    return Hardware(vendor.backend_name, tuple(map(Device, device_ids)), pin_variable=vendor.visibility_variable)


def _select_vendor_hardware(
    vendor: Vendor | None, requested_ids: list[str] | None, environ: Mapping[str, str]
) -> Hardware:
    """Return the hardware of `vendor`, or of the first detected vendor if `vendor` is None."""
    detection = detect_vendor(vendor) if vendor else detect_any_vendor()
    if detection:
        return _select_detected_hardware(detection, requested_ids, environ)
    if vendor is None and requested_ids is None:
        return Hardware("")
    vendor = vendor or DEFAULT_VENDOR
    device_ids = _get_allowed_device_ids(vendor, requested_ids, environ)
    if vendor.supports_detection and requested_ids is None:
        raise SetupError(
            f"No {vendor.backend_name} GPU was found. Specify the devices, as in --devices 0,1, {_CPU_HINT}"
        )
    return Hardware(vendor.backend_name, tuple(map(Device, device_ids or ())))


def _select_detected_hardware(
    detection: Detection, requested_ids: list[str] | None, environ: Mapping[str, str]
) -> Hardware:
    """Return the hardware for `requested_ids`, or for all allowed GPUs in `detection` if it is None."""
    vendor = detection.vendor
    if not detection.gpus and requested_ids is None:
        raise SetupError(f"{detection.error_message}, specify the devices with --devices, {_CPU_HINT}")
    device_ids = _get_allowed_device_ids(vendor, requested_ids, environ) or _list_device_ids(detection.gpus)
    # A runtime can work although detection fails, as CUDA can without NVML. The probe then checks the devices.
    index_order = IndexOrder()
    if detection.gpus:
        index_order = vendor.get_index_order(detection.gpus, environ)

    devices = []
    for device_id in device_ids:
        if device := _resolve_device(device_id, detection, index_order):
            devices.append(device)
        elif requested_ids is not None:
            # A requested ID that matches no GPU is kept, so that its probe reports the failure.
            devices.append(Device(device_id))
        else:
            # As in the runtimes, an inherited list ends at its first entry that matches no GPU.
            break
    if not devices:
        raise _create_no_visible_device_error(vendor, environ)
    _reject_aliased_devices(devices)

    has_shared_fault_domain = vendor.has_shared_fault_domain(environ)
    return Hardware(
        backend=vendor.backend_name,
        devices=tuple(replace(device, has_shared_fault_domain=has_shared_fault_domain) for device in devices),
        is_detected=True,
        index_order_environment=index_order.environment,
        driver_version=max((gpu.driver_version for gpu in detection.gpus), default=""),
    )


def _get_allowed_device_ids(
    vendor: Vendor, requested_ids: list[str] | None, environ: Mapping[str, str]
) -> list[str] | None:
    """Return `requested_ids`, else the inherited IDs, else None. Raise SetupError if `environ` excludes an ID."""
    inherited_ids = get_inherited_device_ids(vendor, environ)
    if inherited_ids is None:
        return requested_ids
    if not inherited_ids:
        raise _create_no_visible_device_error(vendor, environ)
    for device_id in requested_ids or ():
        if device_id not in inherited_ids:
            raise SetupError(
                f"Device {device_id} in --devices is outside the inherited "
                f"{format_inherited_variables(vendor, environ)}, and may belong to another job. "
                f"Choose from {','.join(inherited_ids)}, or omit --devices to use them all."
            )
    return requested_ids or inherited_ids


def _create_no_visible_device_error(vendor: Vendor, environ: Mapping[str, str]) -> SetupError:
    variables = format_inherited_variables(vendor, environ)
    return SetupError(f"The inherited {variables} leaves no device visible. Correct or unset it, {_CPU_HINT}")


def _list_device_ids(gpus: list[Gpu]) -> list[str]:
    """Return an ID for each partition in `gpus` and for each unpartitioned GPU."""
    if not any(gpu.partition_uuids for gpu in gpus):
        return [str(index) for index in range(len(gpus))]
    # With partitions, the runtime's indices no longer follow the detection order, so use UUIDs.
    device_ids: list[str] = []
    for gpu in gpus:
        if gpu.partition_uuids:
            device_ids += gpu.partition_uuids
        elif gpu.uuid:
            device_ids.append(gpu.uuid)
    return device_ids


def _resolve_device(device_id: str, detection: Detection, index_order: IndexOrder) -> Device | None:
    """Return the device that `device_id`, an index or a UUID, selects in `detection`, or None if there is none."""
    gpus = detection.gpus
    if device_id.isdecimal():
        if int(device_id) >= len(gpus):
            return None
        if not index_order.matches_detection:
            is_any_exclusive = any(gpu.is_exclusive for gpu in gpus)
            return Device(device_id, physical_ids=_collect_physical_ids(gpus), is_exclusive=is_any_exclusive)
        return _create_device(device_id, gpus[int(device_id)])
    for gpu in gpus:
        if detection.vendor.is_partition_of(device_id, gpu):
            free_mb = gpu.free_mb_by_uuid.get(device_id, 0)
            return replace(_create_device(device_id, gpu), physical_ids=(device_id,), free_memory_mb=free_mb)
    # A unique prefix of a UUID is valid.
    matching_gpus = [gpu for gpu in gpus if gpu.uuid.lower().startswith(device_id.lower())]
    if len(matching_gpus) != 1:
        return None
    return _create_device(device_id, matching_gpus[0])


def _create_device(device_id: str, gpu: Gpu) -> Device:
    """Return the device for all of `gpu`, selected by `device_id`."""
    free_mb = gpu.free_mb_by_uuid.get(gpu.uuid, 0)
    return Device(device_id, gpu.pci_address, gpu.model, _collect_physical_ids([gpu]), free_mb, gpu.is_exclusive)


def _collect_physical_ids(gpus: list[Gpu]) -> tuple[str, ...]:
    """Return the ID of each partition in `gpus` and of each unpartitioned GPU."""
    physical_ids: list[str] = []
    for gpu in gpus:
        physical_ids += gpu.partition_uuids or [gpu.physical_id]
    return tuple(physical_ids)


def _reject_aliased_devices(devices: list[Device]) -> None:
    """Raise SetupError if two of `devices` are known to be the same physical device."""
    device_id_by_physical_id: dict[str, str] = {}
    for device in devices:
        # A device without a model is an ambiguous index, whose physical IDs are only candidates.
        if not device.model:
            continue
        for physical_id in device.physical_ids:
            first_id = device_id_by_physical_id.setdefault(physical_id, device.device_id)
            if first_id != device.device_id:
                raise SetupError(f"Devices {first_id} and {device.device_id} are the same GPU. List it only once.")
