"""The rendezvous port of a supervisor's tests, which keeps the distributed tests of different jobs apart.

The port is in the supervisor's environment and in no `Launch`, so it does not divide workers or fork servers.
"""

import contextlib
import os
import socket

_LOOPBACK_ADDRESS = "127.0.0.1"
#: `init_process_group` reads the first variable, and `torchrun` the second.
_PORT_VARIABLES = ("MASTER_PORT", "PET_MASTER_PORT")
#: These are below the default ephemeral range, so no outgoing connection takes the port between two tests.
_PORTS = range(20000, 29000)


def export_rendezvous_port() -> socket.socket | None:
    """Put a free port in the environment, unless the user has set one. Return the socket that reserves it."""
    if any(name in os.environ for name in _PORT_VARIABLES):
        return None
    first_index = int.from_bytes(os.urandom(4)) % len(_PORTS)
    for offset in range(len(_PORTS)):
        port = _PORTS[(first_index + offset) % len(_PORTS)]
        if reservation := _reserve_port(port):
            os.environ.update(dict.fromkeys(_PORT_VARIABLES, str(port)))
            os.environ.setdefault("MASTER_ADDR", _LOOPBACK_ADDRESS)
            return reservation
    return None


def _reserve_port(port: int) -> socket.socket | None:
    """Return a socket that keeps the supervisors of every run from choosing `port`, or None if `port` is in use.

    The port itself stays unbound, for the test. An abstract socket name has the same scope: the network namespace.
    """
    with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
        reservation = cleanup.enter_context(socket.socket(socket.AF_UNIX))
        reservation.bind(f"\0faultcage-port-{port}")
        with socket.socket() as tcp_socket:
            tcp_socket.bind((_LOOPBACK_ADDRESS, port))
        cleanup.pop_all()
        return reservation
    return None
