"""Selecting the nodes of a run, and verifying that they would all run its tests in the same way."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from faultcage.cluster.messages import Failure, NodeDisconnected, NodeReady, PrepareNode
from faultcage.cluster.relay_client import RelayClient
from faultcage.model.records import RunHeader
from faultcage.util.errors import SetupError
from faultcage.util.text import format_name_list

#: The incoming messages, each with the index of its node.
Inbox = Iterator[tuple[int, object]]


@dataclass
class MemberNode:
    #: Identifies the node to the relay.
    index: int
    #: Identifies the node in the results.
    name: str
    details: NodeReady


@dataclass
class Membership:
    nodes: list[MemberNode]
    #: The run's header, with the settings that the nodes have resolved.
    header: RunHeader
    notes: list[str]

    @property
    def backend(self) -> str:
        return self.nodes[0].details.hardware.backend


def prepare_nodes(relay: RelayClient, inbox: Inbox, header: RunHeader) -> Membership:
    """Prepare every node of `relay` for the run `header`, read the replies from `inbox`, and return the ready nodes."""
    reservations = relay.inventory.reservations
    for index, reservation in enumerate(reservations):
        relay.send_message(index, PrepareNode(header, reservation.core_count))
    replies, notes = _collect_replies(relay, inbox)

    nodes = []
    name_counts: Counter[str] = Counter()
    for index, details in sorted(replies.items()):
        name = reservations[index].name or details.spec.name
        name_counts[name] += 1
        if name_counts[name] > 1:
            name = f"{name}#{name_counts[name]}"
        nodes.append(MemberNode(index, name, details))
    _require_equal_values("backend", {node.name: node.details.backend_description for node in nodes})
    _require_equal_values("th", {node.name: node.details.settings.th for node in nodes})
    _require_equal_values("python", {node.name: node.details.settings.python for node in nodes})
    return Membership(nodes, replace(header, settings=nodes[0].details.settings), notes)


def _collect_replies(relay: RelayClient, inbox: Inbox) -> tuple[dict[int, NodeReady], list[str]]:
    """Return the replies in `inbox` of the ready nodes of `relay` by index, and the notes for the run.

    A lost node is excluded. A node that rejects the run raises SetupError, since the remaining ones might be CPUs.
    """
    reservations = relay.inventory.reservations
    notes = list(relay.inventory.notes)
    replies: dict[int, NodeReady] = {}
    pending_indexes = set(range(len(reservations)))
    for index, message in inbox:
        name = reservations[index].name or reservations[index].address
        match message:
            case Failure():
                raise SetupError(f"Node {name}: {message.error_message}")
            case NodeReady():
                replies[index] = message
                pending_indexes.discard(index)
            case NodeDisconnected():
                replies.pop(index, None)
                pending_indexes.discard(index)
                notes.append(f"Node {name} was excluded: {message.reason}.")
        if not pending_indexes:
            break
    if pending_indexes or not replies:
        raise SetupError("\n".join(["No node could be started. Each needs this release of faultcage.", *notes]))
    return replies, notes


def _require_equal_values(option_name: str, values_by_node: dict[str, str | None]) -> None:
    """Raise SetupError unless all nodes in `values_by_node` have the same value for the option `option_name`."""
    nodes_by_value: defaultdict[str | None, list[str]] = defaultdict(list)
    for node_name, value in values_by_node.items():
        nodes_by_value[value].append(node_name)
    if len(nodes_by_value) > 1:
        differences = [f"{value or 'none'} on {format_name_list(names)}" for value, names in nodes_by_value.items()]
        raise SetupError(
            f"The nodes differ in their {option_name}: {'; '.join(differences)}. One run must not mix them: "
            f"set --{option_name} to a value that all nodes have, or use a cluster of identical nodes."
        )
