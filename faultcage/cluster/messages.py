"""The messages between the coordinator, the relay and the nodes, other than host commands and lists of events."""

from dataclasses import dataclass
from pathlib import Path

from faultcage.devices.hardware import Hardware
from faultcage.model.records import Build, RunHeader, Test
from faultcage.model.settings import RunSettings
from faultcage.policy.messages import HostLossKind, HostSpec

# From the coordinator to a node, in this order. Host commands come between `IdentifyBuild` and `KillProcesses`.


@dataclass
class PrepareNode:
    """Resolve the run's set-up on the node. The reply is `NodeReady`."""

    header: RunHeader
    #: The number of cores that Ray has reserved; 0 if it has reserved accelerators.
    core_count: int


@dataclass
class BeginSession:
    """Lock the devices and start monitoring them."""

    #: The node's name in the run's results.
    node_name: str
    session_number: int
    #: The position up to which a driver that died had read the node's kernel log, and how long ago that was.
    kernel_log_position: str
    position_age_seconds: float


class DiscoverTests:
    """Discover the tests. The replies are the records of the discovery, and then its `Plan`."""


@dataclass
class IdentifyBuild:
    """Fingerprint the code that `tests` use. The reply is a `Build`, or a `Failure` if `stored_builds` differ."""

    #: The coordinator's run directory. The node may not have it.
    run_directory: Path
    tests: list[Test]
    all_test_names: list[str]
    #: The builds of the run's earlier sessions.
    stored_builds: list[Build]


class KillProcesses:
    """Kill all running processes, and continue to report kernel lines."""


class StopNode:
    """Kill all running processes, send the remaining log data, and exit."""


# From a node to the coordinator.


@dataclass
class NodeReady:
    """The node can take part in the run."""

    spec: HostSpec
    boot_id: str
    #: The current end of its kernel log.
    kernel_log_position: str
    hardware: Hardware
    #: The backend's name, or a phrase such as `no accelerator`. It must be equal on all nodes.
    backend_description: str
    #: The run's settings, with `th` and `python` as resolved on the node.
    settings: RunSettings
    #: The value for `Session.variables`.
    variables: dict[str, str]
    kernel_log_unreadable: bool


@dataclass
class LogChunk:
    """The bytes `data` at `offset` of a log."""

    file_name: str
    offset: int
    data: bytes


class Heartbeat:
    """Sent periodically, so that the relay can detect an unresponsive node."""


@dataclass
class Failure:
    """The sender, a node or the relay, cannot continue and is about to exit."""

    error_message: str


# From the relay to the coordinator.


@dataclass
class NodeReservation:
    """A node on which Ray has free resources."""

    #: The value of `ray start --node-name`; empty if there was none.
    name: str
    address: str
    core_count: int


@dataclass
class ClusterInventory:
    """The relay's first message. Later messages identify a node by its index in `reservations`."""

    reservations: list[NodeReservation]
    notes: list[str]


@dataclass
class NodeDisconnected:
    """The last message about a node."""

    reason: str
    loss_kind: HostLossKind = HostLossKind.DOWN
