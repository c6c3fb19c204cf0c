"""Host-wide locks that prevent two runs from using one device at the same time."""

import fcntl
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import product
from pathlib import Path
from urllib.parse import quote

from faultcage.devices.hardware import Hardware
from faultcage.process.stop_conditions import check_stop_conditions
from faultcage.util.errors import SetupError

#: All users must lock in the same directories, so these ignore TMPDIR. A run locks in both, because Bazel's sandbox
#: gives each test a private /tmp.
_TMP_DIRECTORY = Path("/tmp")
_SHM_DIRECTORY = Path("/dev/shm")
_POLL_INTERVAL_SECONDS = 0.05


@contextmanager
def acquire_device_locks(hardware: Hardware, on_wait: Callable[[str], None]) -> Iterator[list[int]]:
    """Lock all devices of `hardware`, and yield the file descriptors of the locks.

    If another run holds a lock, call `on_wait` once with a message, and block. A lock is released when the last
    process that has its descriptor closes it or exits.
    """
    device_id_by_lock_name = {}
    for device in hardware.devices:
        for lock_name in device.physical_ids or [f"{hardware.backend}-{device.device_id}"]:
            device_id_by_lock_name[lock_name] = device.device_id
    with ExitStack() as exit_stack:
        descriptors = []
        has_waited = False
        # All runs acquire their locks in the same order, which prevents a deadlock.
        for lock_name, directory in product(sorted(device_id_by_lock_name), _get_lock_directories()):
            device_id = device_id_by_lock_name[lock_name]
            lock_path = directory / f"faultcage-{quote(lock_name, safe='')}.lock"
            try:
                descriptor = _open_lock_file(lock_path)
                exit_stack.callback(os.close, descriptor)
                is_acquired = _try_acquire_lock(descriptor)
            except OSError as error:
                raise SetupError(
                    f"Cannot lock device {device_id} with {lock_path}: {error.strerror}. "
                    "Set FAULTCAGE_LOCK_DIR to a local directory that all users of these devices can write to."
                ) from None
            if not is_acquired:
                if not has_waited:
                    on_wait(f"Waiting for device {device_id}: another run holds {lock_path}")
                has_waited = True
                _wait_for_lock(descriptor)
            descriptors.append(descriptor)
        yield descriptors


def _get_lock_directories() -> list[Path]:
    if configured_directory := os.environ.get("FAULTCAGE_LOCK_DIR"):
        return [Path(configured_directory)]
    if not os.access(_SHM_DIRECTORY, os.W_OK):
        return [_TMP_DIRECTORY]
    # Locking the same file twice would deadlock.
    if _TMP_DIRECTORY.exists() and _SHM_DIRECTORY.samefile(_TMP_DIRECTORY):
        return [_TMP_DIRECTORY]
    return [_TMP_DIRECTORY, _SHM_DIRECTORY]


def _try_acquire_lock(descriptor: int) -> bool:
    """Lock `descriptor` without blocking. Return False if another process holds the lock."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _wait_for_lock(descriptor: int) -> None:
    """Lock `descriptor`. This polls, because a blocking call could not end at the run's `--max-time`."""
    while not _try_acquire_lock(descriptor):
        check_stop_conditions()
        time.sleep(_POLL_INTERVAL_SECONDS)


def _open_lock_file(path: Path) -> int:
    """Open the lock file `path`, creating it if necessary, and return its descriptor.

    Lock files are never deleted: a run that waited on the old file would share the device with a run on the new one.
    """
    if not os.path.lexists(path):
        _create_shared_directory(path.parent)
        # Publish it with a hard link, so that it never exists without being world-readable.
        with tempfile.NamedTemporaryFile(dir=path.parent) as temporary_file, suppress(FileExistsError):
            os.fchmod(temporary_file.fileno(), 0o444)
            os.link(temporary_file.name, path)
    # flock needs only read access, and Linux denies O_CREAT on another user's file in /tmp.
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    with suppress(OSError):
        # A recent timestamp protects the file from tools that delete old files in /tmp.
        os.utime(descriptor)
    return descriptor


def _create_shared_directory(directory: Path) -> None:
    """Create `directory` with the mode of /tmp, ignoring the umask: anyone can add a lock, but not delete another's."""
    missing_paths = [path for path in (directory, *directory.parents) if not path.exists()]
    for path in reversed(missing_paths):
        with suppress(FileExistsError):
            path.mkdir()
            if path == directory:
                path.chmod(0o1777)
            else:
                path.chmod(0o755)
