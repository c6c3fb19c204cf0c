"""The process that calls Ray on behalf of the coordinator.

Ray replaces the signal handlers of a process that uses it, and terminates that process when the cluster's head is lost.
The driver must still write its results then, so it never imports Ray.
"""

import contextlib
import logging
import os
import pickle
import signal
import threading
import time
from importlib.metadata import version
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

import ray
from ray.exceptions import ActorDiedError, GetTimeoutError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from faultcage.cluster.actor import NodeActor
from faultcage.cluster.messages import ClusterInventory, Failure, NodeDisconnected, NodeReservation, StopNode
from faultcage.cluster.relay_client import CONNECT_TIMEOUT_SECONDS, STOP_TIMEOUT_SECONDS
from faultcage.policy.messages import HostLossKind
from faultcage.util.errors import SetupError
from faultcage.util.text import strip_ansi_escapes

#: An element of `ray.nodes()`.
_RayNode = dict[str, Any]
#: The keyword arguments of an actor class's `options`.
_ActorOptions = dict[str, Any]

#: The resources for which Ray restricts a variable such as CUDA_VISIBLE_DEVICES to the devices that it has granted.
_ACCELERATOR_RESOURCES = ("GPU", "TPU", "NPU", "HPU", "MLU", "neuron_cores")
#: A cluster can be configured not to restrict these variables, which would expose the devices of other jobs.
_DEVICE_RESTRICTION_ENVIRONMENT = {
    f"RAY_EXPERIMENTAL_NOSET_{variable}": ""
    for variable in (
        "CUDA_VISIBLE_DEVICES",
        "HIP_VISIBLE_DEVICES",
        "ZE_AFFINITY_MASK",
        "TPU_VISIBLE_CHIPS",
        "ASCEND_RT_VISIBLE_DEVICES",
        "HABANA_VISIBLE_MODULES",
        "CN_VISIBLE_DEVICES",
        "NEURON_RT_VISIBLE_CORES",
    )
}
_GRANTABLE_TPU_COUNTS = (0, 1, 2, 4, 8)
#: Ray reports with a delay that the previous run has released its resources.
_RELEASE_TIMEOUT_SECONDS = 5.0
_START_TIMEOUT_SECONDS = 60.0
_HEARTBEAT_TIMEOUT_SECONDS = 120.0
#: The `DeathReason` of a node that Ray lost without warning.
_UNEXPECTED_TERMINATION = 2
_MAX_ERROR_LENGTH = 300


def select_nodes(cpu_only: bool) -> tuple[ClusterInventory, list[_ActorOptions]]:
    """Return the nodes to use, and for each the options of an actor that reserves all its free resources.

    The resource is an accelerator if the cluster has one, unless `cpu_only`.
    """
    nodes = sorted(_list_ray_nodes(), key=lambda node: (node["NodeName"], node["NodeID"]))
    resource = "CPU"
    if not cpu_only:
        resource = _choose_resource(nodes)
    # In a cluster with accelerators, a node without one, as the head often is, runs nothing.
    nodes = [node for node in nodes if node["Alive"] and node["Resources"].get(resource)]

    inventory = ClusterInventory([], [])
    actor_options = []
    for node, free_count in zip(nodes, _wait_for_free_resource(nodes, resource), strict=True):
        total_count = int(node["Resources"][resource])
        if free_count < total_count:
            inventory.notes.append(
                f"Node {node['NodeName']}: Ray has given {total_count - free_count} of its {total_count} {resource}s "
                "to other jobs."
            )
        reserved_count = free_count
        if resource == "TPU":
            reserved_count = max(count for count in _GRANTABLE_TPU_COUNTS if count <= free_count)
        if reserved_count:
            inventory.reservations.append(_build_reservation(node, resource, reserved_count))
            actor_options.append(_build_actor_options(node, resource, reserved_count))
    return inventory, actor_options


def _list_ray_nodes() -> list[_RayNode]:
    return list(ray.nodes())  # type: ignore[no-untyped-call]


def _choose_resource(nodes: list[_RayNode]) -> str:
    """Return the first accelerator resource that one of `nodes` has, or `CPU`."""
    for resource in _ACCELERATOR_RESOURCES:
        if any(node["Resources"].get(resource) for node in nodes):
            return resource
    return "CPU"


def _wait_for_free_resource(nodes: list[_RayNode], resource: str) -> list[int]:
    """Return the free amount of `resource` on each of `nodes`, as soon as one has any."""
    from ray._private.state import available_resources_per_node

    deadline = time.monotonic() + _RELEASE_TIMEOUT_SECONDS
    while True:
        available = available_resources_per_node()  # type: ignore[no-untyped-call]
        free_counts = [int(available.get(node["NodeID"], {}).get(resource, 0)) for node in nodes]
        if any(free_counts):
            return free_counts
        if time.monotonic() > deadline:
            raise SetupError(f"No node of the cluster has a {resource} free. `ray status` shows what is in use.")
        time.sleep(0.2)


def _build_reservation(node: _RayNode, resource: str, count: int) -> NodeReservation:
    """Return the coordinator's description of `node`, on which `count` units of `resource` are reserved."""
    reservation = NodeReservation(name="", address=node["NodeManagerAddress"], core_count=0)
    if node["NodeName"] != reservation.address:
        reservation.name = node["NodeName"]
    if resource == "CPU":
        reservation.core_count = count
    return reservation


def _build_actor_options(node: _RayNode, resource: str, count: int) -> _ActorOptions:
    """Return the options of an actor that reserves `count` units of `resource` on `node`."""
    options: _ActorOptions = {
        "num_cpus": 0,
        "scheduling_strategy": NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
        "max_concurrency": 2,
        "max_restarts": 0,
        "runtime_env": {"env_vars": _DEVICE_RESTRICTION_ENVIRONMENT},
    }
    if resource in ("CPU", "GPU"):
        options[f"num_{resource.lower()}s"] = count
    else:
        options["resources"] = {resource: count}
    return options


class Relay:
    """Forwards pickled messages between the coordinator and one actor on each node."""

    def __init__(self, coordinator: Connection, actor_options: list[_ActorOptions]) -> None:
        self._coordinator = coordinator
        self._send_lock = threading.Lock()
        actor_class: Any = ray.remote(NodeActor)
        self._actors = [actor_class.options(**options).remote() for options in actor_options]
        self._node_ids = [options["scheduling_strategy"].node_id for options in actor_options]
        self._outboxes: list[SimpleQueue[bytes]] = [SimpleQueue() for _ in actor_options]

    def forward_messages(self) -> None:
        """Forward messages until the coordinator disconnects or dies. Then stop the nodes and wait for them."""
        threads = [threading.Thread(target=self._serve_node, args=(index,)) for index in range(len(self._actors))]
        for thread in threads:
            thread.start()
        with contextlib.suppress(EOFError, OSError):
            while True:
                node_index, message = self._coordinator.recv()
                self._outboxes[node_index].put(message)
        signal.alarm(STOP_TIMEOUT_SECONDS)
        for outbox in self._outboxes:
            outbox.put(pickle.dumps(StopNode()))
        for thread in threads:
            thread.join()

    def _serve_node(self, node_index: int) -> None:
        """Start node `node_index`, forward its messages, and finally send the coordinator its `NodeDisconnected`."""
        actor = self._actors[node_index]
        death_error = None
        # Each value of `reason` applies if the next call times out or the node process exits.
        reason = "Ray did not start an actor there in time"
        try:
            ray.get(actor.start_process.remote(version("faultcage")), timeout=_START_TIMEOUT_SECONDS)
            threading.Thread(target=self._deliver_outbox, args=(node_index,), daemon=True).start()
            reason = f"it sent no heartbeat for {_HEARTBEAT_TIMEOUT_SECONDS:g} s"
            while messages := ray.get(actor.receive_messages.remote(), timeout=_HEARTBEAT_TIMEOUT_SECONDS):
                self._send_to_coordinator(node_index, messages)
            reason = "the process that ran its tests has ended"
        except GetTimeoutError:
            pass
        except RayError as error:
            reason = _summarize_error(error)
            if isinstance(error, ActorDiedError):
                death_error = error
        disconnection = NodeDisconnected(reason, self._release_node(node_index, death_error))
        self._send_to_coordinator(node_index, [pickle.dumps(disconnection)])

    def _release_node(self, node_index: int, death_error: ActorDiedError | None) -> HostLossKind:
        """Kill the actor of node `node_index`, and classify the loss. `death_error` is set if the actor had died."""
        try:
            # Both calls need the head. If the head is lost, every node only seems to have crashed.
            ray.kill(self._actors[node_index])
            nodes_by_id = {node["NodeID"]: node for node in _list_ray_nodes()}
            if not death_error or nodes_by_id[self._node_ids[node_index]]["DeathReason"] == _UNEXPECTED_TERMINATION:
                return HostLossKind.DOWN
            if death_error.preempted:
                return HostLossKind.PREEMPTED
        except Exception:
            pass
        return HostLossKind.UNCERTAIN

    def _deliver_outbox(self, node_index: int) -> None:
        """Send the queued messages to node `node_index` until a delivery fails."""
        actor = self._actors[node_index]
        try:
            while True:
                # Wait for each call, since Ray does not order the calls of a threaded actor.
                ray.get(actor.send_message.remote(self._outboxes[node_index].get()))
        except RayTaskError:
            pass  # the node process has exited, and its last messages may not have been received yet
        except RayError:
            ray.kill(actor)  # a node that has missed a message would block forever

    def _send_to_coordinator(self, node_index: int, messages: list[bytes]) -> None:
        with self._send_lock, contextlib.suppress(OSError):
            self._coordinator.send((node_index, messages))


def _summarize_error(error: Exception) -> str:
    """Return one line for `error`: the last exception line of the traceback in its message, or else its first line."""
    lines = strip_ansi_escapes(str(error)).strip().splitlines() or [type(error).__name__]
    summary = lines[0]
    for line in lines:
        exception_name = line.partition(":")[0]
        if exception_name.endswith("Error") and " " not in exception_name:
            summary = line
    return summary.strip().rstrip(".")[:_MAX_ERROR_LENGTH]


def _connect_and_select_nodes(address: str, cpu_only: bool) -> tuple[ClusterInventory, list[_ActorOptions]]:
    """Connect to the cluster at `address`, and return the result of `select_nodes(cpu_only)`."""
    ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    if "://" not in address:
        return select_nodes(cpu_only)
    # Ray Client cannot query the free resources of each node, so a task in the cluster does.
    remote_function: Any = ray.remote(num_cpus=0)(select_nodes)
    inventory, actor_options = ray.get(remote_function.remote(cpu_only))
    return inventory, actor_options


def _format_connection_error(address: str, error: Exception) -> str:
    """Return the message for `error`, which prevented the use of the cluster at `address`."""
    cause = getattr(error, "cause", error)
    if isinstance(cause, SetupError):
        return str(cause)
    return f"Cannot use the Ray cluster at {address}: {_summarize_error(error)}."


def main() -> None:
    """Connect to the cluster and forward messages. Standard input is the connection to the coordinator."""
    coordinator = Connection(0)
    address, cpu_only = coordinator.recv()
    signal.alarm(2 * CONNECT_TIMEOUT_SECONDS)  # in case the coordinator dies while Ray is still connecting
    try:
        inventory, actor_options = _connect_and_select_nodes(address, cpu_only)
        relay = Relay(coordinator, actor_options)
    except Exception as error:
        coordinator.send(Failure(_format_connection_error(address, error)))
    else:
        signal.alarm(0)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Ray's handler would end only this thread
        coordinator.send(inventory)
        relay.forward_messages()
    ray.shutdown()
    os._exit(0)
