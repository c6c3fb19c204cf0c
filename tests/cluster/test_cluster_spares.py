"""A node keeps its loaded processes as a local run does."""

from fake_cluster import CLUSTER_OPTIONS, configure_cluster, define_node


def test_process_that_discovers_on_a_node_runs_its_tests(project):
    configure_cluster(project, only=define_node("0"))
    project.write_file(
        "framework.py", "import socket\nconnection = socket.socket()\nprint(1, file=open('imports', 'a'))"
    )
    source = "import framework, unittest\nclass T(unittest.TestCase):\n  def test_1(self): 0\n  def test_2(self): 0"
    for name in "abc":
        project.write_file(f"test_{name}.py", source)
    result = project.run_list("test_*.py", *CLUSTER_OPTIONS)
    assert list(result.outcomes.values()) == ["pass"] * 6, result.out
    assert len(project.read_lines("imports")) == 1
