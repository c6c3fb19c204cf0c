"""A cluster of real node processes that are connected by a fake Ray, which starts much faster than the real one."""

import contextlib
import json
from pathlib import Path

import psutil

#: `kill_node.sh` kills the process of the node that it runs on, which is the parent of the test's supervisor.
KILL_NODE_SCRIPT = """
    #!/bin/bash
    echo $NODE >>killed_nodes
    pid=$$
    until grep -qa 'faultcage[.]cluster[.]node' /proc/$pid/cmdline; do
        pid=$(awk '/^PPid/ {print $2}' /proc/$pid/status)
        [ "$pid" -gt 1 ] || exit 99
    done
    grep -qaF "PROJECT_MARK=$PROJECT_MARK" /proc/$pid/environ && kill -KILL $pid
    sleep 600
"""
#: A node's devices are those in its SLOTS variable.
CLUSTER_OPTIONS = ["--cluster", "auto", "--pin", "SLOTS"]


def define_node(slots="0", resources=None, free_resources=None, **env):
    """Return a node with the devices `slots` and the variables `env`. By default it has one free GPU for each slot."""
    return {
        "resources": resources or {"GPU": len(slots.split(","))},
        "free_resources": free_resources or {},
        "env": {"SLOTS": slots} | env,
    }


def configure_cluster(project, **nodes):
    """Make `--cluster auto` find `nodes` in the later commands of `project`."""
    for name, node in nodes.items():
        node["env"] |= {"NODE": name, "FAULTCAGE_LOCK_DIR": str(project.path / ".locks" / name)}
    (project.path / ".tmp").mkdir(exist_ok=True)
    project.write_file("kill_node.sh", KILL_NODE_SCRIPT)
    project.env |= {
        "PYTHONPATH": str(Path(__file__).parent / "data" / "fake_ray"),
        "FAKE_RAY_NODES": json.dumps(nodes),
        "TMPDIR": str(project.path / ".tmp"),
    }


def find_processes(project, command_text, **env):
    """Return the live processes of `project` that have `command_text` in their command and the variables `env`."""
    matches = []
    for process in project.find_processes():
        with contextlib.suppress(psutil.Error):
            if command_text in " ".join(process.cmdline()) and env.items() <= process.environ().items():
                matches.append(process)
    return matches
