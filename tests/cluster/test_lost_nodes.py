"""The loss of nodes, and its attribution to the tests that ran on them."""

import signal

import pytest
from fake_cluster import CLUSTER_OPTIONS, configure_cluster, define_node, find_processes
from project import wait_until

from faultcage.model.records import AttemptStarted, Plan, RunHeader, Session, Test
from faultcage.model.settings import RunSettings
from faultcage.policy.lost_attempts import finish_abandoned_attempts
from faultcage.results.journal import Journal

#: Delays the first health probe of every node but `a` until a node has been killed.
NODE_A_FIRST_OPTIONS = [*CLUSTER_OPTIONS, "--health=until [ $NODE = a -o -e killed_nodes ]; do sleep 0.02; done"]
#: In the first attempts, `concurrent` is still running when `fatal` kills the node.
CONCURRENT_TESTS = """
    fatal $ until [ -e concurrent_started ]; do sleep 0.02; done; ./kill_node.sh
    concurrent $ test -e concurrent_started || { touch concurrent_started; sleep 600; }
    other $ echo >>other
"""


def test_node_loss_is_attributed_without_retry_to_the_only_running_test(project):
    configure_cluster(project, a=define_node(), b=define_node())
    run = project.run_list(
        "[xfail] fatal $ ./kill_node.sh\ns $ true\nt $ true\nu $ true", *CLUSTER_OPTIONS, "--retries=3"
    )
    assert list(run.outcomes.values()) == ["crash", "pass", "pass", "pass"]
    assert (run.status, run.rows["fatal"]["cause"]) == (1, "host_lost")
    assert project.read_lines("killed_nodes") == [run.rows["fatal"]["host"]]
    wait_until(lambda: not project.find_processes())


@pytest.mark.parametrize(
    ("env", "signal_number", "loss_count"),
    [({}, signal.SIGTERM, 1), ({"FAKE_RAY_PREEMPTED": "1"}, signal.SIGKILL, 2)],
    ids=["shutdown", "preemption"],
)
def test_node_shutdown_or_preemption_is_not_attributed_to_its_test(project, env, signal_number, loss_count):
    configure_cluster(project, a=define_node(), b=define_node(), c=define_node())
    # Only a preemption is certainly not caused by a test, so only that is tolerated twice.
    project.write_file("list.txt", f"long $ echo $NODE >>began; [ $(wc -l <began) -gt {loss_count} ] || sleep 600")
    driver = project.start_command("--list=list.txt", *CLUSTER_OPTIONS, env=env)
    for count in range(1, loss_count + 1):
        wait_until(lambda count=count: len(project.read_lines("began")) == count)
        (process,) = find_processes(project, "faultcage.cluster.node", NODE=project.read_lines("began")[-1])
        process.send_signal(signal_number)
    run = project.wait_for_command(driver)
    assert (run.status, run.outcomes) == (0, {"long": "pass"}), run.out


def test_candidates_are_rerun_in_isolation_so_a_test_kills_at_most_two_nodes(project):
    configure_cluster(project, a=define_node("0,1"), b=define_node(), c=define_node(), d=define_node())
    run = project.run_list(CONCURRENT_TESTS, *NODE_A_FIRST_OPTIONS)
    assert run.outcomes == {"fatal": "crash", "concurrent": "pass", "other": "pass"}
    assert len(project.read_lines("killed_nodes")) == 2
    assert "Node a was lost" in run.out and "concurrent" in run.out.partition("It was running")[2]


def test_candidates_are_not_rerun_on_the_last_node_until_resumed(project):
    configure_cluster(project, a=define_node("0,1"), b=define_node())
    run = project.run_list(CONCURRENT_TESTS, *NODE_A_FIRST_OPTIONS)
    assert (run.status, run.outcomes) == (1, {"fatal": "not_run", "concurrent": "not_run", "other": "pass"})
    assert project.read_lines("killed_nodes") == ["a"] and "not tried on the only node left" in run.out

    configure_cluster(project, a=define_node(), b=define_node())
    run = project.run_command("--resume")
    assert run.outcomes == {"fatal": "crash", "concurrent": "pass", "other": "pass"}
    assert len(project.read_lines("other")) == 1


def test_remaining_tests_are_resumable_after_all_nodes_are_lost(project):
    configure_cluster(project, a=define_node())
    run = project.run_list("first $ echo >>first\nculprit $ ./kill_node.sh\nrest $ true", *CLUSTER_OPTIONS)
    assert (run.status, list(run.outcomes.values())) == (1, ["pass", "crash", "not_run"])
    assert list(project.run_command("--resume").outcomes.values()) == ["pass", "crash", "pass"]
    assert len(project.read_lines("first")) == len(project.read_lines("killed_nodes")) == 1


def test_loss_of_the_cluster_connection_is_attributed_to_no_test(project):
    configure_cluster(project, a=define_node(), b=define_node())
    project.write_file("list.txt", "first $ true\nlong $ echo >ready; sleep 600")
    driver = project.start_command("--list=list.txt", *CLUSTER_OPTIONS)
    wait_until(lambda: project.read_lines("ready") and project.read_records("finish"))
    find_processes(project, "faultcage.cluster.relay")[0].kill()
    run = project.wait_for_command(driver)
    assert (run.status, run.outcomes) == (1, {"first": "pass", "long": "not_run"})
    wait_until(lambda: not project.find_processes())


@pytest.mark.parametrize(
    ("current_boot_ids", "expected"),
    [
        ({"a": "a1", "b": "b1"}, ["interrupted", "interrupted", "interrupted"]),
        ({"a": "a2", "b": "b1"}, ["host_lost", "interrupted", "interrupted"]),
        ({"a": "a1", "b": "b2"}, ["interrupted", "reboot", "reboot"]),
        ({"b": "b1"}, ["reboot", "interrupted", "interrupted"]),
    ],
)
def test_resumed_run_detects_reboots_for_each_node_separately(tmp_path, current_boot_ids, expected):
    journal = Journal.create(tmp_path, RunHeader(0, "", "", "", RunSettings()))
    journal.write_records(Session(0, "coordinator", "h1", node_boot_ids={"a": "a1", "b": "b1"}))
    journal.write_records(Plan([Test(name, "shell", "true") for name in "xyz"]))
    for index, host in enumerate("abb"):
        journal.write_records(AttemptStarted(index + 1, index, 0, host, "0", "process", ""))
    journal.write_records(*finish_abandoned_attempts(journal.run, current_boot_ids))
    journal.close()
    assert [attempt.rerun_reason or attempt.result.cause for attempt in journal.run.attempts.values()] == expected
