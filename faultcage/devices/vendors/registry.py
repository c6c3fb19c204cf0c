"""Maps backend names to vendors: the built-in ones, and those that installed packages register."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from difflib import get_close_matches
from functools import cache
from typing import TYPE_CHECKING

from faultcage.devices.vendors.amd import AmdVendor
from faultcage.devices.vendors.ascend import AscendVendor
from faultcage.devices.vendors.gaudi import GaudiVendor
from faultcage.devices.vendors.google import GoogleVendor
from faultcage.devices.vendors.intel import IntelVendor
from faultcage.devices.vendors.interface import Vendor
from faultcage.devices.vendors.kunlun import KunlunVendor
from faultcage.devices.vendors.nvidia import NvidiaVendor
from faultcage.util.errors import SetupError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

ENTRY_POINT_GROUP = "faultcage.vendors"

#: In detection order.
BUILT_IN_VENDORS: tuple[Vendor, ...] = (
    NvidiaVendor(),
    AmdVendor(),
    KunlunVendor(),
    IntelVendor(),
    GoogleVendor(),
    AscendVendor(),
    GaudiVendor(),
)
#: The vendor of the devices in `--devices` if none is detected or specified.
DEFAULT_VENDOR = BUILT_IN_VENDORS[0]


def iterate_vendors() -> Iterator[Vendor]:
    """Yield the built-in vendors, then the installed ones. A caller that stops early avoids the entry point scan."""
    yield from BUILT_IN_VENDORS
    for backend_name in _find_entry_points():
        yield _load_installed_vendor(backend_name)


def find_vendor(backend_name: str) -> Vendor | None:
    """Return the vendor of `backend_name`, or None if it has none. No other vendor's package is imported."""
    if backend_name in ("", "cpu"):
        return None
    for vendor in BUILT_IN_VENDORS:
        if vendor.backend_name == backend_name:
            return vendor
    if backend_name in _find_entry_points():
        return _load_installed_vendor(backend_name)
    return None


def get_applicable_vendors(backend_name: str) -> tuple[Vendor, ...]:
    """Return the built-in vendors, preceded by the installed vendor of `backend_name` if there is one."""
    vendor = find_vendor(backend_name)
    if vendor is None or vendor in BUILT_IN_VENDORS:
        return BUILT_IN_VENDORS
    return (vendor, *BUILT_IN_VENDORS)


def supports_compute_sanitizer(backend_name: str) -> bool:
    """Return True if `--sanitize` can check the kernels of `backend_name`."""
    vendor = find_vendor(backend_name)
    return vendor is not None and vendor.supports_compute_sanitizer


def list_backend_names() -> list[str]:
    """Return the backend names of the built-in and installed vendors."""
    return [vendor.backend_name for vendor in BUILT_IN_VENDORS] + list(_find_entry_points())


def get_backend_names(backend_name: str) -> tuple[str, ...]:
    """Return the names by which a list refers to `backend_name`: that name in lower case, then its aliases."""
    vendor = find_vendor(backend_name)
    if vendor is None:
        return (backend_name.lower(),)
    return (backend_name, *vendor.backend_aliases)


def check_backend_spelling(name: str) -> None:
    """Raise ValueError if `name`, from a list's `backend=`, is no backend's name or alias but resembles one.

    Any other name is accepted, since `--pin` can give a run any backend.
    """
    known_names = ["cpu"]
    for vendor in BUILT_IN_VENDORS:
        known_names += vendor.backend_name, *vendor.backend_aliases
    if name in known_names:
        return
    known_names += _find_entry_points()
    matches = get_close_matches(name, known_names, n=1, cutoff=0.72)
    # The installed vendors are imported last, and only to learn their aliases.
    if not matches or name in known_names or any(name in vendor.backend_aliases for vendor in iterate_vendors()):
        return
    raise ValueError(f"no backend is called {name}; did you mean {matches[0]}?")


@cache
def _find_entry_points() -> dict[str, EntryPoint]:
    """Return the entry points of the installed vendors by backend name, sorted by name."""
    if not _is_entry_point_group_declared():
        return {}
    from importlib.metadata import entry_points

    used_names = {"cpu", *(vendor.backend_name for vendor in BUILT_IN_VENDORS)}
    entry_points_by_name = {}
    for entry_point in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry_point: entry_point.name):
        if not re.fullmatch("[a-z][a-z0-9_]*", entry_point.name):
            raise _create_load_error(entry_point, "its name must consist of lower-case letters, digits and underscores")
        if entry_point.name in used_names:
            raise _create_load_error(entry_point, f"the backend name {entry_point.name!r} is already in use")
        used_names.add(entry_point.name)
        entry_points_by_name[entry_point.name] = entry_point
    return entry_points_by_name


def _is_entry_point_group_declared() -> bool:
    """Return True if a package on sys.path mentions the group. This is much faster than importing its parser."""
    for path_entry in sys.path:
        directory = path_entry or os.curdir
        try:
            file_names = os.listdir(directory)
        except OSError:
            continue
        for file_name in file_names:
            if file_name.endswith((".dist-info", ".egg-info")):
                with suppress(OSError), open(f"{directory}/{file_name}/entry_points.txt", "rb") as file:
                    if ENTRY_POINT_GROUP.encode() in file.read():
                        return True
    return False


@cache
def _load_installed_vendor(backend_name: str) -> Vendor:
    """Import, instantiate and validate the vendor class that is registered as `backend_name`.

    A failure raises SetupError. Ignoring the vendor would run its tests without pinning or fault detection.
    """
    entry_point = _find_entry_points()[backend_name]
    try:
        vendor = entry_point.load()()
    except Exception as error:
        raise _create_load_error(entry_point, f"{type(error).__name__}: {error}") from error
    if not isinstance(vendor, Vendor):
        raise _create_load_error(entry_point, f"it is not a subclass of {Vendor.__module__}.Vendor")
    if getattr(vendor, "backend_name", None) != backend_name:
        raise _create_load_error(entry_point, f"its backend_name must be {backend_name!r}")
    if not getattr(vendor, "visibility_variable", None):
        raise _create_load_error(entry_point, "it does not set visibility_variable")
    return vendor


def _create_load_error(entry_point: EntryPoint, reason: str) -> SetupError:
    return SetupError(
        f"Cannot load the {ENTRY_POINT_GROUP} entry point '{entry_point.name} = {entry_point.value}': {reason}. "
        "Fix or uninstall its package."
    )
