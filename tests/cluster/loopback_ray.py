"""A real Ray cluster that uses only the loopback interface and a private directory."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class LoopbackRay:
    def __init__(self, project):
        # Ray's sockets need a shorter path than pytest's directories have.
        self._directory = Path(tempfile.mkdtemp(prefix="ray"))
        self._raylet_pids = {}
        # Without this file Ray asks the clouds' metadata servers where it is, even with usage statistics off.
        (self._directory / "ray_bootstrap_config.yaml").write_text("{}")
        project.env = {name: value for name, value in project.env.items() if not name.startswith("RAY_")}
        project.env |= {
            "HOME": str(self._directory),
            "RAY_TMPDIR": str(self._directory),
            "RAY_USAGE_STATS_ENABLED": "0",
            # Ray otherwise reports that the statistics are off.
            "RAY_USAGE_STATS_REPORT_URL": "",
            # Despite its name this works on Linux. Ray otherwise swaps 127.0.0.1 for its address towards 8.8.8.8.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": os.urandom(16).hex(),
        }
        with (self._directory / "log").open("w") as log:
            self._launcher = subprocess.Popen(
                [sys.executable, __file__],
                env=project.env | {"TMPDIR": str(self._directory)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            )

    def add_node(self, name, env=None, **options):
        """Start a node whose processes, tests included, have NODE=`name` and `env`. The first node is the head."""
        env = {"NODE": name, "FAULTCAGE_LOCK_DIR": str(self._directory / name)} | (env or {})
        print(json.dumps({"node_name": name, "env_vars": env} | options), file=self._launcher.stdin, flush=True)
        reply = self._launcher.stdout.readline()
        assert reply, (self._directory / "log").read_text()
        self.address, self._raylet_pids[name] = json.loads(reply)

    def list_processes(self, name=None):
        """Return the processes of the node `name`, or of the whole cluster."""
        root = psutil.Process(self._raylet_pids.get(name, self._launcher.pid))
        return [root, *root.children(recursive=True)]

    def list_addresses(self):
        """Return the IP addresses at both ends of every internet socket of the cluster."""
        addresses = set()
        for process in self.list_processes():
            with contextlib.suppress(psutil.Error):
                for connection in process.net_connections():
                    addresses |= {endpoint.ip for endpoint in (connection.laddr, connection.raddr) if endpoint}
        return addresses

    def kill_processes(self, name=None):
        """Kill all processes of the node `name`, or of the cluster, at once, so that none can clean up."""
        for signal_number in (signal.SIGSTOP, signal.SIGKILL):
            for process in self.list_processes(name):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(signal_number)

    def close(self):
        self.kill_processes()
        self._launcher.communicate()
        shutil.rmtree(self._directory, ignore_errors=True)


def start_nodes():
    """Start a node for each line of input. `ray start` cannot add a second node and listen only on loopback."""
    from ray.cluster_utils import Cluster

    reply_file = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    cluster = Cluster()
    common = {"node_ip_address": "127.0.0.1", "num_cpus": 0, "object_store_memory": 80_000_000}
    common |= {"include_dashboard": False, "include_log_monitor": False, "no_monitor": True}
    # Ray looks up a TPU's details in Google's metadata server, so it is told that there is none.
    common |= {"resources": {"TPU": 0}}
    for line in sys.stdin:
        node = cluster.add_node(**common | json.loads(line))
        print(json.dumps([cluster.address, node.all_processes["raylet"][0].process.pid]), file=reply_file, flush=True)


if __name__ == "__main__":
    start_nodes()
