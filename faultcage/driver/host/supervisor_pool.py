"""The supervisors of a host, and the spares in them: processes that have loaded, or are loading, before their turn."""

import time
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field

from faultcage.driver.host.pid_tracker import PidTracker, ProcessTreeUsage
from faultcage.model.launch import Argv, Launch, Step
from faultcage.process.supervisor_client import SupervisorClient, close_all


@dataclass(eq=False)
class HostProcess:
    """The process of one supervisor, from its start until it exits, whether it is busy or a spare."""

    client: SupervisorClient
    supervisor_pid: int
    #: The launch that started it.
    launch: Launch
    usage: ProcessTreeUsage
    #: It was not forked from a fork server.
    is_cold: bool
    #: False if it is known to have loaded without opening a device, and has run no test.
    may_hold_context: bool = True
    #: The files that it has loaded without running a test.
    loaded_files: set[str] = field(default_factory=set)
    #: It has answered a discovery request, so it is not still loading.
    has_listed_tests: bool = False
    #: It has said that it can load further files as a new process would.
    accepts_other_files: bool = False
    start_time: float = field(default_factory=time.monotonic)

    def is_compatible(self, launch: Launch) -> bool:
        """Return True if the process can run the commands of a process that `launch` would start."""
        own_identity = self.launch.worker_identity
        if not (own_identity and launch.worker_identity):
            return launch == self.launch
        identity = launch.worker_identity
        if (identity.group, launch.cwd, launch.env) != (own_identity.group, self.launch.cwd, self.launch.env):
            return False
        if self.accepts_other_files or identity.file in self.loaded_files:
            return True
        return identity.random_state is not None and identity.random_state == own_identity.random_state

    def holds_any(self, devices: Collection[str]) -> bool:
        """Return True if the process may have a context on any of `devices`."""
        return self.may_hold_context and any(device in devices for device in self.usage.devices)


class SupervisorPool:
    """Each supervisor that runs tests is busy, idle or holds a spare. An idle one may still have fork servers."""

    def __init__(self, device_locks: Sequence[int], pid_tracker: PidTracker) -> None:
        #: Oldest first.
        self.spares: list[HostProcess] = []
        self._device_locks = device_locks
        self._pid_tracker = pid_tracker
        self._all_clients: list[SupervisorClient] = []
        #: The supervisors for probes, context holders and other auxiliary programs.
        self._dedicated_clients: dict[Hashable, SupervisorClient] = {}
        #: The supervisor that each slot used last. The dispatcher chooses slots so that its fork servers are reused.
        self._clients_by_slot: dict[int, SupervisorClient] = {}
        #: Each idle supervisor, with the fork servers of its last launch.
        self._idle_clients: dict[SupervisorClient, tuple[Argv, ...]] = {}

    def start_supervisors(self, slot_count: int) -> None:
        """Start the supervisors of the first `slot_count` slots, without waiting for them."""
        for slot in range(slot_count):
            client = self._create_client()
            client.start()
            self._clients_by_slot[slot] = client
            self._idle_clients[client] = ()

    def get_dedicated_client(self, purpose: Hashable) -> SupervisorClient:
        """Return the supervisor that is reserved for `purpose`."""
        if purpose not in self._dedicated_clients:
            self._dedicated_clients[purpose] = self._create_client()
        return self._dedicated_clients[purpose]

    def create_process(self, client: SupervisorClient, launch: Launch, usage: ProcessTreeUsage) -> HostProcess:
        """Return the process that `client` is about to start for `launch`, and begin its `usage`."""
        client.start()
        self._pid_tracker.begin_usage(client.pid, usage)
        process = HostProcess(client, client.pid, launch, usage, is_cold=not launch.fork_servers)
        if launch.worker_identity:
            process.loaded_files.add(launch.worker_identity.file)
        return process

    def acquire_client(self, slot: int, launch: Launch, is_host_full: bool) -> SupervisorClient:
        """Return a supervisor without a process, in which `slot` can start `launch`.

        With `is_host_full`, a process that discovery left in the slot is ended, since its fork servers may be shared.
        """
        client = self._clients_by_slot.get(slot)
        own_spare = next((spare for spare in self.spares if spare.client is client), None)
        if is_host_full and own_spare and own_spare.has_listed_tests:
            self.evict_spare(own_spare)
        if client is None or client not in self._idle_clients:
            client = self._select_unassigned_client(launch)
        elif not self._count_shared_fork_servers(client, launch):
            # After a cold spare, the supervisor that the slot had before may still have the fork servers.
            candidates = [client, *self._list_unassigned_clients()]
            client = max(candidates, key=lambda candidate: self._count_shared_fork_servers(candidate, launch))
        self._idle_clients.pop(client, None)
        self._clients_by_slot[slot] = client
        return client

    def release_client(self, process: HostProcess) -> None:
        """Make the supervisor of `process`, which has exited, available again."""
        if process.client not in self._dedicated_clients.values():
            self._idle_clients[process.client] = process.launch.fork_servers

    def load_spare(self, step: Step, usage: ProcessTreeUsage, may_hold_context: bool) -> None:
        """Start the process of `step` as a spare, whose process tree is `usage`."""
        client = self._select_unassigned_client(step.launch)
        self._idle_clients.pop(client, None)
        spare = self.create_process(client, step.launch, usage)
        spare.may_hold_context = may_hold_context
        client.preload_step(step)
        self.add_spare(spare)

    def add_spare(self, process: HostProcess) -> None:
        """Keep `process`, which has run no test, for a later command."""
        process.usage.is_idle = True
        self.spares.append(process)

    def take_spare(self, spare: HostProcess, slot: int) -> None:
        """Give `spare` to `slot`. A slot that used the spare's supervisor last gets this slot's in exchange."""
        self.spares.remove(spare)
        spare.usage.is_idle = False
        spare.may_hold_context = True
        previous_client = self._clients_by_slot.pop(slot, None)
        for other_slot, client in list(self._clients_by_slot.items()):
            if client is spare.client:
                del self._clients_by_slot[other_slot]
                if previous_client:
                    self._clients_by_slot[other_slot] = previous_client
        self._clients_by_slot[slot] = spare.client

    def evict_spare(self, spare: HostProcess) -> None:
        """End `spare`. If it has finished loading, its supervisor ends it later and keeps the fork servers."""
        if not spare.has_listed_tests:
            self.drop_spares(lambda candidate: candidate is spare)
            return
        self.spares.remove(spare)
        self._pid_tracker.end_usage(spare.supervisor_pid)
        spare.client.discard_process()
        self.release_client(spare)

    def drop_spares(self, is_selected: Callable[[HostProcess], bool]) -> bool:
        """End the spares for which `is_selected` holds, and wait for them to exit. Return False if there are none."""
        selected_spares = [spare for spare in self.spares if is_selected(spare)]
        for spare in selected_spares:
            self.spares.remove(spare)
            self._pid_tracker.end_usage(spare.supervisor_pid)
            self._idle_clients[spare.client] = ()
        close_all([spare.client for spare in selected_spares])
        return bool(selected_spares)

    def close(self) -> None:
        """End every supervisor, with all its processes."""
        self.spares.clear()
        close_all(self._all_clients)

    def _select_unassigned_client(self, launch: Launch) -> SupervisorClient:
        """Return an idle supervisor that no slot is using, with as many fork servers of `launch` as possible."""
        candidates = self._list_unassigned_clients()
        if not candidates:
            return self._create_client()
        return max(candidates, key=lambda client: self._count_shared_fork_servers(client, launch))

    def _list_unassigned_clients(self) -> list[SupervisorClient]:
        """Return the idle supervisors that no slot is using."""
        assigned_clients = set(self._clients_by_slot.values())
        return [client for client in self._idle_clients if client not in assigned_clients]

    def _count_shared_fork_servers(self, client: SupervisorClient, launch: Launch) -> int:
        """Return how many fork servers of `launch` the idle supervisor `client` has."""
        return len(set(launch.fork_servers).intersection(self._idle_clients[client]))

    def _create_client(self) -> SupervisorClient:
        client = SupervisorClient(self._device_locks)
        self._all_clients.append(client)
        return client
