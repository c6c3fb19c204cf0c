"""The comparison of the code under test between the hosts of a cluster."""

import pytest
from fake_cluster import CLUSTER_OPTIONS, configure_cluster, define_node

from faultcage.cluster.build_comparison import combine_node_builds
from faultcage.model.records import Build, RunHeader
from faultcage.model.settings import RunSettings
from faultcage.state.run_state import RunState
from faultcage.util.errors import SetupError


def install_kernel(project, node_name, version):
    """Install `version` of the module `kernel` in an environment that only the node `node_name` uses."""
    project.write_file(f"env_{node_name}/pyvenv.cfg", "")
    return str(project.write_file(f"env_{node_name}/kernel.py", f"VERSION = {version}").parent)


def create_run(directory):
    return RunState(directory / "run", RunHeader(0, str(directory), "", "", RunSettings()))


def test_run_and_resume_are_refused_if_a_node_has_another_version_of_a_package(project):
    nodes = {
        name: define_node(PYTHONPATH=install_kernel(project, name, version)) for name, version in [("a", 2), ("b", 1)]
    }
    configure_cluster(project, **nodes)
    project.write_file("test_kernel.py", "import kernel\ndef test_kernel(): open('ran', 'w').close()")
    refused = project.run_list("test_kernel.py", *CLUSTER_OPTIONS)
    assert refused.status == 2 and "the hosts differ in the package kernel.py" in refused.err
    assert " on a; " in refused.err and not (project.path / "ran").exists()

    install_kernel(project, "b", 2)
    stopped = project.run_list(
        "[lock=x] test_kernel.py\n[lock=x] fail $ false\n[lock=x] last $ true", *CLUSTER_OPTIONS, "-x"
    )
    assert stopped.outcomes["test_kernel.py::test_kernel"] == "pass"

    for name in nodes:
        install_kernel(project, name, 3)
    resumed = project.run_command("--resume")
    assert resumed.status == 2 and "the package kernel.py changed after the run" in resumed.err


def test_nodes_are_refused_if_they_all_differ_from_the_drivers_checkout(tmp_path):
    builds = {name: Build({"test_a.py": "stale"}) for name in "ab"}
    assert combine_node_builds(create_run(tmp_path), builds).parts == {"test_a.py": "stale"}
    (tmp_path / "test_a.py").write_text("edited")
    with pytest.raises(SetupError, match=r"test_a.py is stale on a.* b; \w+ on the driver's host"):
        combine_node_builds(create_run(tmp_path), builds)


def test_file_that_one_node_lacks_is_a_difference_unless_the_run_is_resumed(tmp_path):
    builds = {"a": Build({"test_a.py": "1", "generated.py": "2"}), "b": Build({"test_a.py": "1"})}
    run = create_run(tmp_path)
    with pytest.raises(SetupError, match=r"generated\.py is 2 on a; missing on b"):
        combine_node_builds(run, builds)
    run.builds.append(builds["b"])
    assert combine_node_builds(run, builds).parts == {"test_a.py": "1"}
