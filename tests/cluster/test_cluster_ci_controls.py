"""`-- ARGS`, `-x` and `--max-time` on a cluster."""

from fake_cluster import CLUSTER_OPTIONS, configure_cluster, define_node


def test_arguments_and_limits_apply_on_a_cluster_and_the_run_resumes(project):
    configure_cluster(project, only=define_node("0"))
    project.write_file("test_a.py", "def test_selected(): assert False\ndef test_deselected(): pass")
    list_text = "[alone] test_a.py\nblocks $ test -e go || sleep 600"
    stopped = project.run_list(list_text, *CLUSTER_OPTIONS, "-x", "--", "-k", "not deselected")
    assert (stopped.status, stopped.outcomes) == (1, {"test_a.py::test_selected": "fail", "blocks": "not_run"})
    timed_out = project.run_command("--resume", "--max-time=5")
    assert timed_out.outcomes == stopped.outcomes and "stopped early by --max-time 5" in timed_out.out
    project.write_file("go", "")
    assert project.run_command("--resume").outcomes["blocks"] == "pass"
