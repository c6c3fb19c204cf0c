"""Two real Ray nodes on loopback, whose GPUs exist only as Ray resources."""

import sys
from contextlib import closing
from importlib.util import find_spec

import pytest
from fake_cluster import find_processes
from loopback_ray import LoopbackRay, find_free_port
from project import wait_until

#: On beta the third test to start stays until the node is killed. On alpha none ends before that one has begun.
TEST_SCRIPT = """
    #!/bin/bash
    echo "$1 $NODE $CUDA_VISIBLE_DEVICES ${SECRET-unseen}" | tee -a started
    if [ $NODE = beta ]; then
        [ $(grep -c beta started) -lt 3 ] || { echo $1 >stuck; sleep 600; }
    else
        until [ -e stuck ]; do sleep 0.05; done
    fi
    [ $1 != t7 ]
"""


@pytest.mark.skipif(not find_spec("ray"), reason="Ray is not installed")
@pytest.mark.skipif(" " in sys.executable, reason="Ray cannot start workers from a path with a space")
def test_run_continues_when_a_node_is_killed(project):
    names = [f"t{number}" for number in range(10)]
    project.write_file("test.sh", TEST_SCRIPT)
    project.write_file("list.txt", "".join(f"{name} $ ./test.sh {name}\n" for name in names))
    with closing(LoopbackRay(project)) as ray:
        # Ray may grant only the first of alpha's devices, and is configured not to hide the other.
        visible_devices = {"CUDA_VISIBLE_DEVICES": "0,5", "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
        ray.add_node("alpha", visible_devices, num_gpus=1)
        ray.add_node("beta", num_gpus=1)
        options = ["--cluster", ray.address, "--devices", "0"]
        driver = project.start_command(
            "--list", "list.txt", *options, env={"SECRET": "hunter2", "CUDA_VISIBLE_DEVICES": ""}
        )
        wait_until(lambda: project.read_lines("stuck") or driver.poll() is not None, 120)
        assert driver.poll() is None, driver.communicate()
        (interrupted_test,) = project.read_lines("stuck")
        wait_until(lambda: any(log.read_text() for log in project.latest.glob(f"logs/*-{interrupted_test}.log")))
        assert ray.list_addresses() <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
        (on_alpha,) = find_processes(project, "faultcage.cluster.node", NODE="alpha")
        assert on_alpha.environ()["CUDA_VISIBLE_DEVICES"] == "0"
        ray.kill_processes("beta")
        run = project.wait_for_command(driver)

        started = [line.split() for line in project.read_lines("started")]
        assert sorted(name for name, *_ in started) == names
        assert (run.status, list(run.rows)) == (1, names)
        assert run.outcomes == dict.fromkeys(names, "pass") | {"t7": "fail", interrupted_test: "crash"}
        assert run.rows[interrupted_test]["cause"] == "host_lost"
        assert [node for _, node, *_ in started].count("beta") == 3
        for name, node, *variables in started:
            assert (run.rows[name]["host"], run.rows[name]["device"], variables) == (node, "0", ["0", "unseen"])
            assert project.read_log(name) == f"{name} {node} 0 unseen\n"
        assert "Node beta was lost" in run.out
        assert "hunter2" not in (project.latest / "journal.jsonl").read_text()

        # The GPU has been released, and a driver that is killed leaves no test behind.
        project.write_file("list.txt", "long $ setsid sleep 601 & echo >ready; sleep 601")
        driver = project.start_command("--list", "list.txt", *options)
        wait_until(lambda: project.read_lines("ready") or driver.poll() is not None, 120)
        assert find_processes(project, "sleep 601")
        driver.kill()
        driver.communicate()
        wait_until(lambda: not find_processes(project, "sleep 601") and not find_processes(project, "faultcage."))


@pytest.mark.skipif(not find_spec("ray"), reason="Ray is not installed")
@pytest.mark.parametrize(
    ("address", "message"),
    [("127.0.0.1:{port}", "Cannot reach a Ray cluster"), ("127.0.0.1", "HOST:PORT"), ("", "HOST:PORT")],
)
def test_invalid_or_unreachable_address_is_rejected(project, address, message):
    run = project.run_list("a $ touch ran", "--cluster", address.format(port=find_free_port()))
    assert (run.status, message in run.err) == (2, True)
    assert not (project.path / "ran").exists() and not (project.path / "results").exists()
