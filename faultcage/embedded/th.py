"""The `faultcage-th` command, and its interpreter, which a fork server can initialize once and fork for each test."""

import contextlib
import ctypes
import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

DEVICE_VARIABLE = "FAULTCAGE_TH_DEVICE"
# The compute nodes of NVIDIA and AMD under /dev.
_GPU_NODE_PATTERNS = ("nvidia[0-9]*", "kfd")
_THREAD_COUNT_VARIABLES = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OMP_NUM_THREADS")
_PACKAGE_DIRECTORY = Path(__file__).resolve().parent


def select_device_type() -> str:
    """Return the device type for Cuda tensors: FAULTCAGE_TH_DEVICE if set, else "gpu" if one exists, else "cpu"."""
    if requested_type := os.environ.get(DEVICE_VARIABLE):
        return requested_type
    for pattern in _GPU_NODE_PATTERNS:
        if any(Path("/dev").glob(pattern)):
            return "gpu"
    return "cpu"


def _find_lua_modules() -> dict[bytes, bytes]:
    """Return the path of each shipped Lua module, keyed by the name that `require` takes."""
    # The suite is inside the package in a wheel, and next to it in a source checkout.
    suite_directory = _PACKAGE_DIRECTORY.parent / "cutorch_tests"
    if not suite_directory.is_dir():
        suite_directory = _PACKAGE_DIRECTORY.parent.parent / "cutorch_tests"
    paths_by_module = {}
    for package, directory in (("faultcage", _PACKAGE_DIRECTORY / "lua"), ("cutorch_tests", suite_directory)):
        for path in directory.glob("*.lua"):
            module_name = f"{package}.{path.stem}".removesuffix(".init")
            paths_by_module[os.fsencode(module_name)] = os.fsencode(path)
    return paths_by_module


class Interpreter:
    """A Lua state with `torch` loaded. It has no thread and has initialized no device, so it is safe to fork."""

    def __init__(self) -> None:
        # BLAS sizes its thread pool as it loads. The variables are restored afterwards for the test's subprocesses.
        inherited_thread_counts = {name: os.environ[name] for name in _THREAD_COUNT_VARIABLES if name in os.environ}
        os.environ.update(dict.fromkeys(_THREAD_COUNT_VARIABLES, "1"))
        from lupa.luajit21 import LuaRuntime

        from faultcage.embedded.bridge import Bridge

        if select_device_type() == "gpu":
            with contextlib.suppress(Exception):  # `require 'cutorch'` imports it again, and reports the failure.
                import faultcage.embedded.gpu  # noqa: F401
        for name in _THREAD_COUNT_VARIABLES:
            del os.environ[name]
        os.environ.update(inherited_thread_counts)

        self._flush_c_streams = ctypes.CDLL(None).fflush
        self._bridge = Bridge()
        lua = LuaRuntime(encoding=None, unpack_returned_tuples=True, register_eval=False, register_builtins=False)
        initialize_lua = lua.globals().loadfile(os.fsencode(_PACKAGE_DIRECTORY / "lua" / "th.lua"))
        # The only reference to the Lua state: lupa closes a state when its last reference is deleted.
        self._run_th_command = initialize_lua(
            lua.table_from(_find_lua_modules()), lua.table_from(self._bridge.build_exports())
        )

    def run_command_line(self, args: list[str]) -> NoReturn:
        """Run `th` with `args` in this process, using its current environment and directory, and then exit."""
        # Python's handlers cannot run while Lua does, and Python ignores signals that terminate a real `th`.
        for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(signal_number, signal.SIG_DFL)
        exit_code = 1
        try:
            exit_code = self._execute_command(args)
        except Exception as error:
            print(f"th: {type(error).__name__}: {error}", file=sys.stderr, flush=True)
        finally:
            self._flush_c_streams(None)
            os._exit(exit_code)

    def _execute_command(self, args: list[str]) -> int:
        device_type = select_device_type()
        if device_type not in ("cpu", "gpu"):
            print(f"th: {DEVICE_VARIABLE} must be cpu or gpu, not {device_type!r}", file=sys.stderr, flush=True)
            return 2
        exit_code: int = self._run_th_command(device_type.encode(), *map(os.fsencode, args))
        del self._run_th_command
        self._bridge.backend.synchronize_used_devices()
        return exit_code


def main() -> NoReturn:
    Interpreter().run_command_line(sys.argv[1:])
