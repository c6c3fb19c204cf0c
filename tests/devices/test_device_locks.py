import fcntl
import os
import signal
import subprocess
import sys

import pytest

from faultcage.devices import locks
from faultcage.devices.hardware import Device, Hardware, find_hardware
from faultcage.devices.locks import acquire_device_locks
from faultcage.util.errors import SetupError

LOCKING_SCRIPT = """
import signal, sys
from faultcage.devices.hardware import Device, Hardware
from faultcage.devices.locks import acquire_device_locks
signal.signal(signal.SIGINT, signal.default_int_handler)
with acquire_device_locks(Hardware("cuda", tuple(map(Device, sys.argv[1:]))), print):
    print("held")
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def lock_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("FAULTCAGE_LOCK_DIR", str(tmp_path / "locks"))
    return tmp_path / "locks"


def lock_devices(*device_ids):
    return acquire_device_locks(Hardware("cuda", tuple(map(Device, device_ids))), pytest.fail)


def start_locking_process(*device_ids):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-u", "-c", LOCKING_SCRIPT, *device_ids], text=True, **pipes)


def is_locked(path):
    with path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def test_second_run_reports_waiting_once_and_locks_in_sorted_order(lock_directory):
    with lock_devices("0", "1"):
        process = start_locking_process("2", "1", "0")
        assert process.stdout.readline().startswith("Waiting for device 0")
        with lock_devices("2"):
            pass
    assert process.communicate(timeout=60)[0] == "held\n"


def test_sigint_interrupts_waiting_for_lock():
    with lock_devices("0"):
        process = start_locking_process("0")
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in process.communicate(timeout=60)[1]


def test_lock_is_released_when_holder_is_killed(lock_directory):
    with start_locking_process("0") as process:
        assert process.stdout.readline() == "held\n"
        [path] = lock_directory.iterdir()
        assert is_locked(path)
        process.kill()
    assert not is_locked(path)


def test_child_with_inherited_descriptor_keeps_lock(lock_directory):
    with lock_devices("0") as descriptors:
        child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=descriptors)
    [path] = lock_directory.iterdir()
    assert is_locked(path)
    child.communicate(timeout=60)
    assert not is_locked(path)


def test_lock_file_is_world_readable_for_any_umask_and_device_id(lock_directory):
    previous_umask = os.umask(0o077)
    try:
        with lock_devices("MIG-GPU-1/2/0"):
            assert [path.stat().st_mode & 0o777 for path in lock_directory.iterdir()] == [0o444]
            assert lock_directory.stat().st_mode & 0o7777 == 0o1777
    finally:
        os.umask(previous_umask)


def test_index_and_uuid_of_same_gpu_share_one_lock(fake_host, lock_directory):
    fake_host.add_nvidia_gpus({}, {})
    for device_id in ("1", "GPU-11aa"):
        with acquire_device_locks(find_hardware(device_id, None, None, {}), pytest.fail):
            assert len(list(lock_directory.iterdir())) == 1


def test_run_with_private_tmp_also_locks_in_shared_memory_directory(tmp_path, monkeypatch):
    monkeypatch.delenv("FAULTCAGE_LOCK_DIR")
    monkeypatch.setattr(locks, "_SHM_DIRECTORY", tmp_path)
    for tmp_directory in (tmp_path / "tmp", tmp_path):
        monkeypatch.setattr(locks, "_TMP_DIRECTORY", tmp_directory)
        with lock_devices("0"):
            assert is_locked(tmp_path / "faultcage-cuda-0.lock") and is_locked(tmp_directory / "faultcage-cuda-0.lock")


def test_run_without_devices_creates_no_lock(lock_directory):
    with acquire_device_locks(Hardware("cpu"), pytest.fail) as descriptors:
        assert descriptors == [] and not lock_directory.exists()


def test_unusable_lock_directory_error_names_environment_variable(lock_directory):
    lock_directory.write_text("")
    with pytest.raises(SetupError, match="FAULTCAGE_LOCK_DIR"), lock_devices("0"):
        pass
