"""The environment in which a test's new memory is filled with 0xff, which is NaN in every floating-point width.

It is all inherited, so it holds for every test of a worker and for every descendant of a test.
"""

import ctypes
import os
import platform
from functools import cache

from faultcage.diagnostics.perturb_library import ARCHITECTURES, build_perturb_library
from faultcage.diagnostics.python_startup import STARTUP_MODULE_PATH, add_startup_module
from faultcage.model.launch import Launch

#: The start-up module imports this one if POISON_MEMORY is set.
POISON_MODULE = STARTUP_MODULE_PATH.with_name("poisoned_pools.py")
_MFD_CLOEXEC = 1

_VARIABLES = {
    "POISON_MEMORY": "1",
    # This gives 0x7f where the library is not preloaded, as in a static executable.
    "MALLOC_PERTURB_": "128",
    "FLAGS_alloc_fill_value": "255",
    "JAX_PALLAS_POISON_BUFFERS": "1",
}
#: What is appended to variables that hold a list with colons.
_LIST_ITEMS = {
    # glibc does not fill a block that comes from its per-thread cache.
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0",
    # AddressSanitizer has its own allocator, and by default refuses to start after a preloaded library.
    "ASAN_OPTIONS": "verify_asan_link_order=0:malloc_fill_byte=255:max_malloc_fill_size=2147483647",
}


def build_host_library() -> bytes:
    """Return the library to preload on this host, or b"" if there is none for its architecture."""
    if platform.machine() not in ARCHITECTURES:
        return b""
    return build_perturb_library(platform.machine())


def poison_launch(launch: Launch, library_path: str | None = None) -> Launch:
    """Return `launch` with poisoned memory.

    `library_path` is where the caller stores `build_host_library()`. By default, this process holds the file.
    """
    list_items = dict(_LIST_ITEMS)
    if platform.machine() in ARCHITECTURES:
        list_items["LD_PRELOAD"] = library_path or _create_library_file()
    variables = dict(_VARIABLES)
    launch_variables = dict(launch.env)
    for name, item in list_items.items():
        variables[name] = item
        if original_value := launch_variables.get(name, os.environ.get(name)):
            variables[name] = f"{original_value}:{item}"
    return add_startup_module(launch._replace(env=(*launch.env, *variables.items())))


@cache
def _create_library_file() -> str:
    """Store the library in memory for the lifetime of this process, and return its path.

    A directory could be mounted `noexec`, or have a space in its path, which LD_PRELOAD cannot express.
    """
    # `os.memfd_create` is absent from some builds of Python.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"faultcage-poison", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed for the library that poisons memory")
    os.write(descriptor, build_host_library())
    return f"/proc/{os.getpid()}/fd/{descriptor}"
