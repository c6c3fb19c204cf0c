"""Verifying that all nodes have the same code under test, since a node with a stale copy can give a false pass."""

import os
from collections import defaultdict

from faultcage.driver.fingerprints import TIMESTAMP_PREFIX, compute_fingerprint
from faultcage.model.records import Build
from faultcage.state.run_state import RunState
from faultcage.util.errors import SetupError
from faultcage.util.text import format_name_list


def combine_node_builds(run: RunState, builds_by_node: dict[str, Build]) -> Build:
    """Return the build that all of `builds_by_node` share. Raise SetupError if the hosts of `run` differ in a part."""
    part_names = {name for build in builds_by_node.values() for name in build.parts}
    if run.builds:
        # The tests of an earlier session may have generated a file on one node only.
        part_names = part_names.intersection(*(build.parts for build in builds_by_node.values()))
    shared_parts = {}
    differences = {}
    for name in sorted(part_names):
        hosts_by_fingerprint = _group_hosts_by_fingerprint(name, builds_by_node, run.header.cwd)
        if len(hosts_by_fingerprint) == 1:
            shared_parts[name] = next(iter(hosts_by_fingerprint))
        else:
            descriptions = [f"{value} on {format_name_list(hosts)}" for value, hosts in hosts_by_fingerprint.items()]
            differences[name] = f"{name} is {'; '.join(descriptions)}"
    if differences:
        raise SetupError(
            f"--cluster: the hosts differ in {format_name_list(list(differences))}: {next(iter(differences.values()))}."
            " Give every host the same checkout, builds and packages."
        )
    return Build(shared_parts)


def _group_hosts_by_fingerprint(part_name: str, builds_by_node: dict[str, Build], cwd: str) -> dict[str, list[str]]:
    """Map each fingerprint of `part_name` in `builds_by_node` to the hosts that have it.

    The driver's host counts if it has that file in the working directory `cwd`, since all nodes may be equally stale.
    """
    hosts_by_fingerprint = defaultdict(list)
    for node_name, build in builds_by_node.items():
        hosts_by_fingerprint[build.parts.get(part_name, "missing")].append(node_name)
    if not os.path.isabs(part_name):
        use_timestamps = any(value.startswith(TIMESTAMP_PREFIX) for value in hosts_by_fingerprint)
        if fingerprint := compute_fingerprint(os.path.join(cwd, part_name), use_timestamps):
            hosts_by_fingerprint[fingerprint].append("the driver's host")
    return hosts_by_fingerprint
