"""The coordinator's connection to the relay process."""

import contextlib
import os
import pickle
import socket
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from importlib.util import find_spec
from multiprocessing import Pipe
from urllib.parse import urlsplit

from faultcage.cluster.messages import ClusterInventory, Failure
from faultcage.model.launch import build_module_command
from faultcage.util.errors import SetupError
from faultcage.util.text import get_last_line

CONNECT_TIMEOUT_SECONDS = 30
STOP_TIMEOUT_SECONDS = 30
_REACHABILITY_TIMEOUT_SECONDS = 5


class RelayClient:
    """Sends messages to nodes and receives theirs, by node index. The nodes stop if this process dies."""

    def __init__(self, address: str, cpu_only: bool) -> None:
        """Start a relay for the cluster at `address`. If `cpu_only`, it reserves cores instead of accelerators."""
        if not find_spec("ray"):
            raise SetupError(
                "--cluster needs Ray, which is not installed and has no build for Python 3.15. "
                "Under Python 3.14, run pip install '.[cluster]' in faultcage's checkout."
            )
        if address != "auto":
            _verify_reachable(address)
        self._send_lock = threading.Lock()
        self._connection, child_connection = Pipe()
        with tempfile.TemporaryFile() as output_file:
            with child_connection:
                self._relay_process = subprocess.Popen(
                    build_module_command("faultcage.cluster.relay"),
                    stdin=child_connection.fileno(),
                    stdout=output_file,
                    stderr=output_file,
                    cwd="/",  # Ray adds the working directory to the nodes' module path
                    start_new_session=True,  # Ctrl-C must not reach the relay
                )
            try:
                self.inventory = self._request_inventory(address, cpu_only)
            except EOFError, ConnectionError:
                self.close()
                output_file.seek(0)
                last_line = get_last_line(output_file.read().decode(errors="replace"))
                raise SetupError(f"Ray stopped while it was connecting to {address}: {last_line}") from None
            except BaseException:
                self.close()
                raise

    def send_message(self, node_index: int, message: object) -> None:
        """Send `message` to node `node_index`, from any thread. A failed delivery appears as the loss of the node."""
        data = pickle.dumps(message)
        with self._send_lock, contextlib.suppress(OSError):
            self._connection.send((node_index, data))

    def iterate_messages(self) -> Iterator[tuple[int, object]]:
        """Yield each incoming message with its node's index, until the relay exits. Only one thread may read them."""
        while True:
            try:
                node_index, pickled_messages = self._connection.recv()
            except EOFError, OSError:
                return
            for data in pickled_messages:
                yield node_index, pickle.loads(data)

    def stop_nodes(self) -> None:
        """Make every node stop, by closing the sending half of the connection. Their last messages still arrive."""
        with socket.socket(fileno=os.dup(self._connection.fileno())) as duplicate, contextlib.suppress(OSError):
            duplicate.shutdown(socket.SHUT_WR)

    def close(self, timeout_seconds: float = 0) -> None:
        """Wait up to `timeout_seconds` for the relay to exit, and then kill it."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._relay_process.wait(timeout_seconds)
        self._relay_process.kill()
        self._relay_process.wait()

    def _request_inventory(self, address: str, cpu_only: bool) -> ClusterInventory:
        """Have the relay connect to `address`, and return the nodes that it has reserved."""
        self._connection.send((address, cpu_only))
        if not self._connection.poll(CONNECT_TIMEOUT_SECONDS):
            raise SetupError(
                f"Ray did not connect to {address} in {CONNECT_TIMEOUT_SECONDS} s. Check that this is the head's port, "
                "and that this machine is a node of the cluster: ray start --address ADDRESS --num-cpus 0 --num-gpus 0"
            )
        reply: ClusterInventory | Failure = self._connection.recv()
        if isinstance(reply, Failure):
            raise SetupError(reply.error_message)
        return reply


def _verify_reachable(address: str) -> None:
    """Raise SetupError unless `address` accepts a connection. Ray would retry a wrong address for minutes."""
    try:
        socket.create_connection(_parse_address(address), _REACHABILITY_TIMEOUT_SECONDS).close()
    except ValueError:
        raise SetupError(
            f"--cluster {address!r}: give the head's HOST:PORT, as in 10.0.0.5:6379, or ray://HOST:PORT, or auto."
        ) from None
    except OSError as error:
        raise SetupError(f"Cannot reach a Ray cluster at {address}: {error.strerror or error}.") from None


def _parse_address(address: str) -> tuple[str, int]:
    """Return the host and the port of `address`. Raise ValueError unless it is HOST:PORT or ray://HOST:PORT."""
    url = address
    if "://" not in address:
        url = f"//{address}"
    parts = urlsplit(url)
    has_extra_text = bool(parts.path) or address != address.strip()
    if not parts.hostname or not parts.port or parts.scheme not in ("", "ray") or has_extra_text:
        raise ValueError(address)
    return parts.hostname, parts.port
