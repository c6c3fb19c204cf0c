"""The Ray actor that reserves a node's devices, and forwards messages to and from the node process.

The node process is separate because Ray sends SIGKILL to an actor's children, and supervisors must survive to clean up.
"""

import contextlib
import os
import subprocess
from importlib.metadata import version
from multiprocessing import Pipe

import psutil

from faultcage.model.launch import build_module_command

_MAX_BATCH_BYTES = 2**20


class NodeActor:
    def start_process(self, driver_version: str) -> None:
        """Start the node process. Raise RuntimeError if the installed faultcage is not `driver_version`."""
        node_version = version("faultcage")
        if node_version != driver_version:
            raise RuntimeError(f"it has faultcage {node_version}, and the driver has {driver_version}")
        # Ray has already restricted the visible devices. The copy keeps variables that it sets later from the tests.
        environment = dict(os.environ)
        if "OMP_NUM_THREADS" not in psutil.Process(os.getppid()).environ():
            environment.pop("OMP_NUM_THREADS", None)  # set by Ray, so a run without Ray would not have it
        self._connection, child_connection = Pipe()
        with child_connection:
            self._process = subprocess.Popen(
                build_module_command("faultcage.cluster.node"),
                stdin=child_connection.fileno(),
                env=environment,
                start_new_session=True,
            )

    def send_message(self, message: bytes) -> None:
        """Forward the pickled `message` to the node process."""
        self._connection.send_bytes(message)

    def receive_messages(self) -> list[bytes]:
        """Block until the node process sends pickled messages, and return them. Return none if it has exited."""
        messages: list[bytes] = []
        byte_count = 0
        with contextlib.suppress(EOFError, OSError):
            while not messages or (byte_count < _MAX_BATCH_BYTES and self._connection.poll()):
                message = self._connection.recv_bytes()
                messages.append(message)
                byte_count += len(message)
        return messages
