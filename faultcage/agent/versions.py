"""The versions of the frameworks that this process has loaded. A build on `sys.path` has no metadata to ask."""

from __future__ import annotations

import sys

_FRAMEWORK_NAMES = (
    "absl",
    "cupy",
    "jax",
    "jaxlib",
    "numba",
    "numpy",
    "paddle",
    "pytest",
    "scipy",
    "tensorflow",
    "torch",
    "triton",
)


def get_loaded_versions(include_plugins: bool = False) -> dict[str, str]:
    """Return the versions, by name. `include_plugins` scans every module for names such as `torch_npu`."""
    names = list(_FRAMEWORK_NAMES)
    if include_plugins:
        names = [name for name in list(sys.modules) if "." not in name and name.startswith(_FRAMEWORK_NAMES)]
    versions = {name: _get_module_attribute(name, "__version__") for name in names}
    for toolkit in ("cuda", "hip"):
        versions[f"torch's {toolkit}"] = _get_module_attribute("torch.version", toolkit)
    versions["python"] = sys.version.split()[0]
    return {name: str(version)[:100] for name, version in versions.items() if isinstance(version, str)}


def _get_module_attribute(module_name: str, attribute: str) -> object:
    """Return `attribute` of a loaded module without calling its `__getattr__`, which could import or warn."""
    return getattr(sys.modules.get(module_name), "__dict__", {}).get(attribute)
