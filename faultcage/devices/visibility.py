"""The environment variables that restrict which devices a process can use."""

from collections.abc import Mapping

from faultcage.devices.vendors.interface import Environment, Vendor
from faultcage.devices.vendors.registry import iterate_vendors

_FRAMEWORK_CPU_ENVIRONMENT: Environment = {"JAX_PLATFORMS": "cpu", "JAX_PLATFORM_NAME": None, "PJRT_DEVICE": "CPU"}
#: The value with which Slurm specifies no devices.
_SLURM_NO_DEVICES = "NoDevFiles"


class PinVariableVendor(Vendor):
    """The vendor of hardware that is known only by the variable given to `--pin`."""

    def __init__(self, backend_name: str, visibility_variable: str) -> None:
        self.backend_name = backend_name
        self.visibility_variable = visibility_variable


def build_cpu_only_environment() -> Environment:
    """Return the environment changes that hide the devices of every vendor."""
    environment: Environment = {}
    for vendor in iterate_vendors():
        environment |= vendor.build_cpu_only_environment()
    return environment | _FRAMEWORK_CPU_ENVIRONMENT


def get_inherited_device_ids(vendor: Vendor, environ: Mapping[str, str]) -> list[str] | None:
    """Return the IDs of the devices of `vendor` that `environ` allows, or None if it sets no restriction.

    The IDs are valid values for `vendor.visibility_variable`.
    """
    visible_ids = None
    if vendor.visibility_variable in environ:
        visible_ids = _parse_visible_ids(environ[vendor.visibility_variable])
    selector_values = [environ[variable] for variable in vendor.selector_variables if variable in environ]
    if not selector_values:
        return visible_ids
    selectors = _parse_visible_ids(selector_values[0])
    if visible_ids is None:
        return selectors
    return _apply_selectors(selectors, visible_ids)


def format_inherited_variables(vendor: Vendor, environ: Mapping[str, str]) -> str:
    """Return the visibility and selector variables of `vendor` that are set in `environ`, for an error message."""
    variables = (vendor.visibility_variable, *vendor.selector_variables)
    return " ".join(f"{variable}={environ[variable]!r}" for variable in variables if variable in environ)


def _parse_visible_ids(value: str) -> list[str]:
    """Return the distinct IDs in `value`. As in the runtimes, parsing stops at the first invalid entry."""
    device_ids = []
    for entry in value.split(","):
        device_id = entry.strip()
        if not device_id[:1].isalnum() or device_id == _SLURM_NO_DEVICES:
            break
        device_ids.append(device_id)
    return list(dict.fromkeys(device_ids))


def _apply_selectors(selectors: list[str], visible_ids: list[str]) -> list[str]:
    """Resolve each of `selectors`, an index into `visible_ids` or a UUID in it, up to the first invalid one."""
    id_by_selector = {device_id: device_id for device_id in visible_ids if not device_id.isdecimal()}
    id_by_selector |= {str(index): device_id for index, device_id in enumerate(visible_ids)}
    selected_ids = []
    for selector in selectors:
        if selector not in id_by_selector:
            break
        selected_ids.append(id_by_selector[selector])
    return selected_ids
