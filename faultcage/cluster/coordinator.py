"""The driver of a run on a cluster. It owns the journal and the dispatcher, and its nodes execute the host commands."""

import socket
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from faultcage.adapters.interface import RunContext
from faultcage.adapters.registry import AdapterCache
from faultcage.cluster.build_comparison import combine_node_builds
from faultcage.cluster.membership import Inbox, Membership, prepare_nodes
from faultcage.cluster.messages import BeginSession
from faultcage.cluster.node_group import NodeGroup
from faultcage.cluster.relay_client import RelayClient
from faultcage.driver.driver import BaseDriver, build_driver_version_records, read_boot_id
from faultcage.driver.interrupted import record_printed_faults
from faultcage.driver.recording import RunObserver
from faultcage.model.records import Build, Note, Plan, RunHeader, Session
from faultcage.model.settings import RunSettings
from faultcage.plan.preparation import build_run_header, load_run_signatures, require_same_backend
from faultcage.results.journal import Journal
from faultcage.state.run_state import RunState


@contextmanager
def connect_to_cluster(
    settings: RunSettings, resumed_run: RunState | None
) -> Iterator[tuple[RunHeader, Callable[[Journal, RunObserver], ClusterDriver]]]:
    """Reserve the nodes and validate `settings` on each. Yield the run's header and a factory for its driver.

    `resumed_run` is the stored run that is being resumed, if any.
    """
    header = replace(resumed_run.header, settings=settings) if resumed_run else build_run_header(settings)
    cpu_only = "cpu" in [(value or "").strip().lower() for value in (settings.devices, settings.backend)]
    relay = RelayClient(settings.cluster or "", cpu_only)
    try:
        inbox = relay.iterate_messages()
        membership = prepare_nodes(relay, inbox, header)
        if resumed_run:
            require_same_backend(resumed_run, membership.backend)
        yield membership.header, partial(ClusterDriver, relay, inbox, membership)
    finally:
        relay.stop_nodes()
        relay.close(timeout_seconds=3)


class ClusterDriver(BaseDriver):
    """A driver whose hosts are the nodes of a cluster."""

    def __init__(
        self, relay: RelayClient, inbox: Inbox, membership: Membership, journal: Journal, observer: RunObserver
    ) -> None:
        super().__init__(journal, observer)
        self._relay = relay
        self._membership = membership
        self._node_group = NodeGroup(relay, inbox, membership.nodes, journal, observer)
        self._hosts = self._node_group
        self._host_specs = [replace(node.details.spec, name=node.name) for node in membership.nodes]
        self.context = RunContext(membership.header.settings, Path(membership.header.cwd), membership.backend)
        self.adapters = AdapterCache(self.context)

    def discover_plan(self) -> Plan:
        return self._node_group.discover_plan()

    def _identify_build(self) -> Build:
        return combine_node_builds(self.journal.run, self._node_group.collect_builds())

    def _begin_session(self) -> None:
        nodes = self._membership.nodes
        boot_ids = {node.name: node.details.boot_id for node in nodes}
        stored_positions, position_age_seconds = self._recover_previous_session(boot_ids)
        if self.journal.run.attempts:
            signatures = load_run_signatures(self._membership.header, self.context.backend)
            monitored_hosts = [node.name for node in nodes if not node.details.kernel_log_unreadable]
            record_printed_faults(self.journal, signatures, monitored_hosts)
        self.journal.write_records(self._build_session(boot_ids, stored_positions), *map(Note, self._membership.notes))
        self.journal.write_records(*build_driver_version_records(node.details.hardware for node in nodes))
        session_number = len(self.journal.run.sessions)
        for node in nodes:
            message = BeginSession(node.name, session_number, stored_positions.get(node.name, ""), position_age_seconds)
            self._relay.send_message(node.index, message)

    def _release_hosts(self) -> None:
        self._node_group.close()

    def _build_session(self, boot_ids: dict[str, str], stored_positions: dict[str, str]) -> Session:
        """Return the session record. `boot_ids` and the kernel logs' `stored_positions` are keyed by node name."""
        nodes = self._membership.nodes
        models_by_device: defaultdict[str, set[str]] = defaultdict(set)
        for node in nodes:
            for device in node.details.hardware.devices:
                models_by_device[device.device_id].add(device.model)
        session = Session(time.time(), socket.gethostname(), read_boot_id(), self.context.backend)
        session.devices = list(models_by_device)
        session.models = [" or ".join(sorted(models - {""})) for models in models_by_device.values()]
        session.job_count = self.job_count
        session.node_boot_ids = boot_ids
        session.variables = nodes[0].details.variables
        current_positions = {node.name: node.details.kernel_log_position for node in nodes}
        session.kernel_log_positions = current_positions | stored_positions
        return session
