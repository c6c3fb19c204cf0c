import json
import os
import shlex
import signal

from project import wait_until

PYTHON_SUITE = """
    import os, unittest
    STATE = set()

    class T(unittest.TestCase):
        def test_a(self): pass
        def test_b_first(self):
            STATE.add("first")
            self.fail("and never cleans up")
        def test_c_crashes(self): os.abort()
        def test_d_second(self): STATE.add("second")
        def test_e(self): pass
        def test_target(self): self.assertLess(len(STATE), 2)
"""
FILE_LEAK_LIST = """
    a $ true
    #fault $ touch started
    ##hazard $ touch started
    polluter $ touch stale
    b $ false
    target $ [ ! -e stale ]
    later $ touch started
"""


def run_bisect(project, *arguments):
    completed = project.run_command("bisect", "order", "--json", *arguments)
    assert completed.status in (0, 1), completed.err
    output = json.loads(completed.out)
    assert completed.status == (not output["culprits"])
    return output


def reproduces_failure(project, output):
    completed = project.run_command(*shlex.split(output["reproduce"])[2:])
    return completed.status == 1 and " x fail: " in completed.out


def test_polluter_of_the_shipped_lua_example_is_found(project):
    options = ("--list", "flaky", "--th", "embedded", "--devices", "cpu", "--confidence", "99.9")
    output = run_bisect(project, "roundTrip", *options)
    assert output["culprits"] == ["floatDefault"] and output["confidence"] >= 0.999
    assert reproduces_failure(project, output)


def test_two_python_polluters_are_found_despite_a_crash_between_them(project):
    project.write_file("test_suite.py", PYTHON_SUITE)
    project.write_file("list.txt", "test_suite.py")
    output = run_bisect(project, "./test_suite.py::T::test_target", "--list", "list.txt", "--seed", 1)
    assert output["culprits"] == ["test_suite.py::T::test_b_first", "test_suite.py::T::test_d_second"]
    assert reproduces_failure(project, output)


def test_order_dependent_test_of_the_latest_run_is_bisected_by_default(project):
    project.write_file(
        "test_suite.py",
        """
        import os, unittest
        class T(unittest.TestCase):
            def test_a(self): pass
            def test_b_polluter(self): T.dirty = os.environ["FAULTCAGE_SEED"] == "77"
            def test_c_target(self): self.assertFalse(getattr(T, "dirty", False))
        """,
    )
    run = project.run_list("test_suite.py", "-j1", "--seed", 77)
    assert run.rows["test_suite.py::T::test_c_target"]["cause"] == "order_dependent"
    latest = project.latest.resolve()
    output = run_bisect(project)
    assert output["culprits"] == ["test_suite.py::T::test_b_polluter"]
    assert reproduces_failure(project, output) and project.latest.resolve() == latest


def test_leaked_file_requires_reset_and_known_faults_never_start(project):
    project.write_file("list.txt", FILE_LEAK_LIST)
    output = run_bisect(project, "target", "--list", "list.txt")
    assert (output["culprits"], output["status"]) == ([], "state_lingers")
    output = run_bisect(project, "target", "--list", "list.txt", "--reset", "rm -f stale")
    assert output["culprits"] == ["polluter"] and reproduces_failure(project, output)
    (project.path / "stale").unlink()
    assert project.run_command("--list", output["list"], "-j1").outcomes == {"polluter": "pass", "target": "fail"}
    assert not (project.path / "started").exists()


def test_no_cause_is_reported_for_a_known_fault_that_fails_as_often_alone(project):
    project.write_file("list.txt", "a $ true\nb $ true\n#target $ echo >> n; [ $(($(wc -l < n) % 3)) != 0 ]")
    completed = project.run_command("bisect", "order", "target", "--list", "list.txt")
    assert completed.status == 1 and "No cause found: target fails as often alone" in completed.out


def test_search_resumes_after_its_budget_and_after_a_kill_without_repeating_a_run(project):
    project.write_file("list.txt", FILE_LEAK_LIST)
    reset = "rm -f stale; echo >> probes; [ $(wc -l < probes) != 8 ] || sleep 60"
    first = run_bisect(project, "target", "--list", "list.txt", "--reset", reset, "--max-runs", 4)
    assert (first["culprits"], first["runs"], first["status"]) == ([], 4, "out_of_budget")
    assert "polluter" in [candidate["name"] for candidate in first["candidates"]]
    process = project.start_command("bisect", "order", "--resume")
    wait_until(lambda: len(project.read_lines("probes")) == 8)
    os.kill(process.pid, signal.SIGKILL)
    project.wait_for_command(process)
    assert project.run_command("bisect", "order", "--resume", "--reset", "true").status == 2
    last = run_bisect(project, "target", "--resume")
    assert last["culprits"] == ["polluter"] and len(project.read_lines("probes")) == last["runs"] + 1


def test_resume_is_rejected_after_a_predecessor_has_changed(project):
    project.write_file("polluter.sh", "touch stale")
    project.run_list("polluter $ sh polluter.sh\ntarget $ true")
    assert "no test with the cause order_dependent" in project.run_command("bisect", "order").err
    assert run_bisect(project, "target", "--max-runs=1")["status"] == "out_of_budget"
    project.write_file("polluter.sh", "true")
    resumed = project.run_command("bisect", "order", "--resume")
    assert resumed.status == 2 and "polluter.sh changed" in resumed.err


def test_invalid_target_or_failing_reset_is_rejected(project):
    project.write_file("list.txt", FILE_LEAK_LIST)
    for arguments, message in [
        (["targt"], "did you mean target"),
        (["a"], "No test runs before"),
        (["target", "--reset", "echo denied; false"], "--reset failed: denied"),
    ]:
        completed = project.run_command("bisect", "order", "--list", "list.txt", *arguments)
        assert completed.status == 2 and message in completed.err


def test_rejected_search_leaves_no_run_directory(project):
    project.write_file("list.txt", FILE_LEAK_LIST)
    for arguments, message in (
        (["a"], "No test runs before"),
        (["target", "--health=no-such-probe"], "--health cannot"),
    ):
        completed = project.run_command("bisect", "order", "--list=list.txt", *arguments)
        assert completed.status == 2 and message in completed.err
        assert not list((project.path / "results").iterdir())


def test_search_inherits_the_wrapper_of_the_latest_run(project):
    project.run_list(
        'a $ true\npolluter $ touch stale\ntarget $ [ -z "$WRAPPED" ] || [ ! -e stale ]', "--wrap=env WRAPPED=1"
    )
    output = run_bisect(project, "target", "--reset=rm -f stale")
    assert output["culprits"] == ["polluter"] and "--wrap 'env WRAPPED=1'" in output["reproduce"]


def test_host_loss_under_the_target_counts_as_a_failure_after_resuming(project):
    project.write_file("list.txt", "polluter $ touch stale\ntarget $ [ ! -e stale ] || { echo >> losses; sleep 60; }")
    process = project.start_command("bisect", "order", "target", "--list=list.txt", "--reset=rm -f stale")
    wait_until(lambda: project.read_lines("losses"))
    project.simulate_reboot(process)
    for _ in range(2):
        run_bisect(project, "--resume", "--max-time=0.001")
    (notes_path,) = project.path.glob("results/*/investigation.jsonl")
    notes = map(json.loads, notes_path.read_text().strip().splitlines())
    failed_probes = [note for note in notes if note.get("note") == "probe" and note["sample"][0]]
    assert [(note["prefix"] + len(note["later"]), note["sample"][4]) for note in failed_probes] == [(1, "crash")]
