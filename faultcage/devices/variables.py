"""The inherited environment variables that affect GPU work. A run records them so that it can be reproduced."""

import os

from faultcage.devices.hardware import Hardware
from faultcage.devices.vendors.registry import get_applicable_vendors
from faultcage.util.secrets import is_secret, mask_secrets

#: The prefixes that no vendor module declares: those of frameworks, loaders and Cambricon's MLU.
_GENERIC_PREFIXES = (
    *("PYTORCH_", "TORCH", "TRITON_", "XLA_", "JAX_", "TF_", "FLAGS_", "CUPY_", "NUMBA_", "THC_", "OMP_", "MKL_"),
    *("ASAN_OPTIONS", "LD_LIBRARY_PATH", "LD_PRELOAD", "PYTHONPATH", "PYTHONHASHSEED", "LUA_PATH", "LUA_CPATH"),
    *("PJRT_", "MLU_"),
)
#: Terraform shares TensorFlow's prefix, and its variables often contain credentials.
_EXCLUDED_PREFIXES = ("TF_VAR_", "TF_CLI_", "TF_TOKEN_")


def collect_recorded_variables(hardware: Hardware) -> dict[str, str]:
    """Return the variables to record for a run on `hardware`, sorted by name and without credentials."""
    prefixes: tuple[str, ...] = _GENERIC_PREFIXES
    for vendor in get_applicable_vendors(hardware.backend):
        prefixes += vendor.environment_prefixes
    environment = {**os.environ, **hardware.build_device_environment(hardware.devices)}
    recorded_variables = {}
    for name, value in sorted(environment.items()):
        is_relevant = name.startswith(prefixes) and not name.startswith(_EXCLUDED_PREFIXES)
        if value is not None and is_relevant and not _may_contain_credentials(name, value):
            recorded_variables[name] = value
    return recorded_variables


def _may_contain_credentials(name: str, value: str) -> bool:
    has_url_user_info = "@" in value.partition("://")[2]
    return is_secret(name) or mask_secrets(value) != value or has_url_user_info
