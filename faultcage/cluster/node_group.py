"""The nodes of a run as the event loop's `HostGroup`: it forwards commands to them and processes their messages."""

import contextlib
import os
import threading
import time
from collections import deque
from dataclasses import replace
from queue import Empty, SimpleQueue

from faultcage.cluster import messages
from faultcage.cluster.membership import Inbox, MemberNode
from faultcage.cluster.relay_client import STOP_TIMEOUT_SECONDS, RelayClient
from faultcage.driver.host.executor import STOP_DELAY_SECONDS
from faultcage.driver.recording import RunObserver
from faultcage.model.records import Build, DeviceEvent, Fault, Note, Plan, Versions
from faultcage.policy.messages import Event, HostCommand, HostLossKind, HostLost
from faultcage.process.stop_conditions import check_stop_conditions
from faultcage.results.journal import Journal
from faultcage.results.store import LOGS
from faultcage.util.errors import SetupError
from faultcage.util.files import open_with_directory_permissions

#: `poll_events` returns at least this often, so that the event loop notices signals.
_MAX_POLL_SECONDS = 0.05


class NodeGroup:
    def __init__(
        self, relay: RelayClient, inbox: Inbox, nodes: list[MemberNode], journal: Journal, observer: RunObserver
    ) -> None:
        self._relay = relay
        self._journal = journal
        self._observer = observer
        self._nodes_by_name = {node.name: node for node in nodes}
        self._message_queue: SimpleQueue[tuple[MemberNode, object]] = SimpleQueue()
        #: By node name: why it disconnected, and the error that it reported beforehand, if any.
        self._disconnect_reasons: dict[str, str] = {}
        self._error_messages: dict[str, str] = {}
        self._pending_events: list[Event] = []
        #: Each loss with the monotonic time at which the dispatcher receives it.
        self._delayed_losses: deque[tuple[float, HostLost]] = deque()
        self._plan: Plan | None = None
        self._builds_by_node: dict[str, Build] = {}
        self._is_discovering = False
        #: A node numbers the faults of its discovery from 1, and a resumed run already has faults.
        self._fault_id_offset = max(journal.run.faults, default=0)
        threading.Thread(target=self._enqueue_messages, args=(inbox,), daemon=True).start()

    def discover_plan(self) -> Plan:
        """Discover the tests on the node with the most devices, so that a test is skipped only if none has enough."""
        node = max(self._nodes_by_name.values(), key=lambda node: len(node.details.hardware.devices))
        self._relay.send_message(node.index, messages.DiscoverTests())
        self._is_discovering = True
        while self._plan is None and node.name not in self._disconnect_reasons:
            check_stop_conditions()
            self._process_messages(timeout_seconds=1.0)
        self._is_discovering = False
        if self._plan is None:
            # Discovery is not retried on another node, since loading the tests may have crashed this one.
            loss_message = f"it was lost during test discovery: {self._disconnect_reasons[node.name]}."
            raise SetupError(f"Node {node.name}: {self._error_messages.get(node.name, loss_message)}")
        return self._plan

    def collect_builds(self) -> dict[str, Build]:
        """Return each node's fingerprints of the code under test, by node name. A lost node has none."""
        run = self._journal.run
        request = messages.IdentifyBuild(run.directory, run.planned_tests, run.all_test_names, run.builds)
        for node in self._nodes_by_name.values():
            self._relay.send_message(node.index, request)
        while self._nodes_by_name.keys() - self._builds_by_node.keys() - self._disconnect_reasons.keys():
            check_stop_conditions()
            self._process_messages(timeout_seconds=1.0)
        for node_name, error_message in self._error_messages.items():
            if node_name not in self._builds_by_node:
                raise SetupError(f"Node {node_name}: {error_message}")
        return dict(sorted(self._builds_by_node.items()))

    def execute_command(self, command: HostCommand) -> None:
        """Send `command` to the node that it names."""
        self._relay.send_message(self._nodes_by_name[command.host].index, command)

    def poll_events(self, timeout_seconds: float) -> list[Event]:
        """Return the new events of all nodes. Wait at most `timeout_seconds` for one."""
        if self._pending_events:
            timeout_seconds = 0
        self._process_messages(min(timeout_seconds, _MAX_POLL_SECONDS))
        while self._delayed_losses and self._delayed_losses[0][0] <= time.monotonic():
            _, loss = self._delayed_losses.popleft()
            self._pending_events.append(loss)
        events = self._pending_events
        self._pending_events = []
        return events

    def kill_processes(self) -> None:
        """Have every node kill its running processes."""
        for node in self._nodes_by_name.values():
            self._relay.send_message(node.index, messages.KillProcesses())

    def close(self) -> None:
        """Stop the nodes, and store their last logs. A node cannot exit before its logs have been received."""
        self._relay.stop_nodes()
        deadline = time.monotonic() + STOP_TIMEOUT_SECONDS + 5
        while len(self._disconnect_reasons) < len(self._nodes_by_name) and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                self._process_messages(timeout_seconds=0.1)

    def _enqueue_messages(self, inbox: Inbox) -> None:
        """Move the messages of member nodes from `inbox` to the queue, and report all as lost when `inbox` ends."""
        nodes_by_index = {node.index: node for node in self._nodes_by_name.values()}
        for index, message in inbox:
            if index in nodes_by_index:
                self._message_queue.put((nodes_by_index[index], message))
        disconnection = messages.NodeDisconnected("the connection to the cluster was lost", HostLossKind.UNCERTAIN)
        for node in nodes_by_index.values():
            self._message_queue.put((node, disconnection))

    def _process_messages(self, timeout_seconds: float) -> None:
        """Wait up to `timeout_seconds` for a message, and handle all that are queued."""
        with contextlib.suppress(Empty):
            self._handle_message(*self._message_queue.get(timeout=max(timeout_seconds, 0)))
            for _ in range(self._message_queue.qsize()):
                self._handle_message(*self._message_queue.get())

    def _handle_message(self, node: MemberNode, message: object) -> None:
        match message:
            case list():
                self._pending_events += message
            case messages.LogChunk():
                self._write_log_chunk(node, message)
            case Note() if not self._is_discovering:
                self._journal.write_records(Note(f"Node {node.name}: {message.text}"))
            case Note() | DeviceEvent() | Versions():
                self._journal.write_records(message)
            case Fault():
                self._journal.write_records(replace(message, id=message.id + self._fault_id_offset))
            case Plan():
                self._plan = message
            case Build():
                self._builds_by_node[node.name] = message
            case messages.Failure():
                self._error_messages[node.name] = message.error_message
            case messages.NodeDisconnected() if node.name not in self._disconnect_reasons:
                self._handle_disconnection(node.name, message)
            case str():
                self._observer.show_message(f"Node {node.name}: {message}")

    def _handle_disconnection(self, node_name: str, disconnection: messages.NodeDisconnected) -> None:
        """Schedule the `HostLost` event for `node_name`. A node that reported an error first did not crash."""
        reason = self._error_messages.get(node_name, disconnection.reason)
        loss_kind = disconnection.loss_kind
        if node_name in self._error_messages and loss_kind is HostLossKind.DOWN:
            loss_kind = HostLossKind.UNCERTAIN
        self._disconnect_reasons[node_name] = reason
        self._delayed_losses.append((time.monotonic() + STOP_DELAY_SECONDS, HostLost(node_name, reason, loss_kind)))

    def _write_log_chunk(self, node: MemberNode, chunk: messages.LogChunk) -> None:
        """Write `chunk`, which comes from `node`, to its log in the run directory."""
        file_name = os.path.basename(chunk.file_name)
        # The logs of probes and recoveries have the same names on every node, and no record refers to them.
        if file_name.startswith(("probe", "recover")):
            file_name = f"node-{node.index + 1}-{file_name}"
        mode = "wb"
        if chunk.offset:
            mode = "ab"
        with open(self._journal.run.directory / LOGS / file_name, mode, opener=open_with_directory_permissions) as file:
            file.write(chunk.data)
