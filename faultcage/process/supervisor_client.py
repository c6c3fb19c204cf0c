"""The driver's end of a supervisor."""

import contextlib
import os
import pickle
import socket
import subprocess
import time
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

from faultcage.model.launch import (
    DISCARD_PROCESS,
    PRELOAD_STEP,
    RUN_STEP,
    SUPERVISOR_VARIABLE,
    Launch,
    ProcessExit,
    Step,
    build_module_command,
)
from faultcage.process import scratch, tree
from faultcage.util.errors import SetupError
from faultcage.util.secrets import get_known_secrets

#: Bazel sets these for the driver. A test that obeyed them too would run only part of itself, or none.
_HIDDEN_VARIABLES = frozenset(
    [
        f"{prefix}_{name}"
        for prefix in ("TEST", "GTEST")
        for name in ("TOTAL_SHARDS", "SHARD_INDEX", "SHARD_STATUS_FILE")
    ]
    + ["TESTBRIDGE_TEST_ONLY", "TEST_PREMATURE_EXIT_FILE", "XML_OUTPUT_FILE"]
    # An inherited PYTHONOPTIMIZE would remove the assert statements of every Python process in a test.
    + ["PYTHONOPTIMIZE"]
)


#: A supervisor enforces the tests' timeouts. This margin detects one that has been stopped, or is stuck itself.
_RESPONSE_TIMEOUT_SECONDS = 60


class SupervisorClient:
    """Gives a supervisor one step at a time. One that dies is replaced at the next step."""

    def __init__(self, device_locks: Sequence[int]) -> None:
        self._device_locks = device_locks
        self._process: subprocess.Popen[bytes] | None = None
        #: When the supervisor is taken for dead, if it has not answered the step.
        self.deadline = 0.0
        self._is_busy = False

    @property
    def pid(self) -> int:
        return self._process.pid if self._process else 0

    def fileno(self) -> int:
        """Return the descriptor that becomes readable when the step has a reply."""
        return self._socket.fileno()

    def start(self) -> None:
        if self._process:
            return
        self._is_busy = False
        self._secrets_sent: object = None
        self._launch_sent: Launch | None = None
        self._supervisor_id = os.urandom(8).hex()
        environment = {name: value for name, value in os.environ.items() if name not in _HIDDEN_VARIABLES}
        self._socket, supervisor_socket = socket.socketpair()
        with supervisor_socket:
            # Its own session keeps it alive, to clean up, when the driver's whole group is killed.
            self._process = subprocess.Popen(
                [*build_module_command("faultcage.process.supervisor"), *map(str, self._device_locks)],
                stdin=supervisor_socket.fileno(),
                stdout=subprocess.DEVNULL,
                env=environment | {SUPERVISOR_VARIABLE: self._supervisor_id},
                pass_fds=self._device_locks,
                start_new_session=True,
            )
        self._socket.settimeout(_RESPONSE_TIMEOUT_SECONDS)
        self._replies = self._socket.makefile("rb")

    def send_step(self, step: Step, test_count: int = 1) -> None:
        """Have the supervisor run `step`, which has `test_count` tests. `receive` returns the result."""
        self._log_path = step.log_path
        self.deadline = (
            time.monotonic()
            + test_count * step.timeout_seconds
            + step.load_timeout_seconds * (2 * len(step.launch.fork_servers) + 4)
            + _RESPONSE_TIMEOUT_SECONDS
        )
        self._send_request(RUN_STEP, step)

    def preload_step(self, step: Step) -> None:
        """Have the supervisor start the process of `step`, which then waits for a step. There is no reply."""
        self._send_request(PRELOAD_STEP, step)

    def discard_process(self) -> None:
        """Have the supervisor end its process, which has run no test, and keep its fork servers. There is no reply."""
        self._send_request(DISCARD_PROCESS, None)

    def _send_request(self, action: str, step: Step | None) -> None:
        self.start()
        self._is_busy = True
        secrets = None
        if get_known_secrets() is not self._secrets_sent:
            secrets = get_known_secrets()
            self._secrets_sent = secrets
        # A worker has many steps with one launch, which is sent once. Plain tuples unpickle faster than named ones.
        launch = None
        step_fields = None
        if step:
            step_fields = step[1:]
            if step.launch != self._launch_sent:
                launch = step.launch
                self._launch_sent = launch
        with contextlib.suppress(OSError):  # a supervisor that has died may have left an error to read
            self._socket.sendall(pickle.dumps((action, launch, step_fields, secrets)))

    def receive_exit(self, overdue: bool = False) -> ProcessExit:
        """Return the exit of the current step, or raise the supervisor's error. With `overdue`, kill it instead."""
        reply: tuple[Any, ...] | OSError | SetupError | None = None
        if not overdue:
            with contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
                reply = pickle.load(self._replies)
        self._is_busy = False
        if reply is None:
            if not overdue:
                self._raise_if_failed()
            self.close(0)
            error_message = "the process that supervised it was killed"
            return ProcessExit(log_path=self._log_path, pid=-1, stop_signal_received=True, error_message=error_message)
        if isinstance(reply, SetupError):
            raise reply
        if isinstance(reply, OSError):
            raise OSError(reply.errno, reply.strerror, reply.filename or self._log_path)
        process_exit = ProcessExit._make(reply)
        if process_exit.survived_sigkill:
            self.close(0, kills_descendants=False)  # or every later test here would be taken for stuck too
        return process_exit

    def _raise_if_failed(self) -> None:
        """Raise SetupError if the supervisor exited with an exception that it could not send, as at import."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            if self._process and (exit_code := self._process.wait(1)) > 0:
                raise SetupError(f"A supervisor process exited with status {exit_code}; its traceback is above.")

    def request_exit(self) -> None:
        """Ask the supervisor to terminate its descendants and exit, without waiting for that."""
        if self._process:
            with contextlib.suppress(OSError):
                if self._is_busy:
                    self._socket.shutdown(socket.SHUT_WR)
                else:
                    self._socket.sendall(pickle.dumps(None))

    def close(self, timeout_seconds: float = tree.KILL_TIMEOUT_SECONDS + 5, kills_descendants: bool = True) -> None:
        """Dismiss the supervisor. After `timeout_seconds`, kill it and, with `kills_descendants`, its processes."""
        self.request_exit()
        process, self._process = self._process, None
        if process is None:
            return
        # Waiting for the socket to close is prompter than polling for the exit.
        with contextlib.suppress(OSError), self._socket, self._replies:
            self._socket.settimeout(timeout_seconds)
            # A socket that is closed with a request unread, such as a second dismissal, gives a reset and no EOF.
            with contextlib.suppress(ConnectionResetError):
                while self._socket.recv(65536):
                    pass
            process.wait()
        if process.poll() != 0:
            process.kill()
            if kills_descendants:
                tree.terminate_processes(
                    partial(tree.find_processes_with_variable, SUPERVISOR_VARIABLE, self._supervisor_id), 0
                )
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
            scratch.remove_path(scratch.get_scratch_path(self._supervisor_id))


def close_all(clients: Collection[SupervisorClient]) -> None:
    for client in clients:
        client.request_exit()
    for client in clients:
        client.close()
