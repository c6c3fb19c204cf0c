import random

import pytest
from project import ROOT, wait_until

HEALTH_OPTION = "--health=test ! -e sick$CUDA_VISIBLE_DEVICES"
USE_DEVICE = "test ! -e sick$CUDA_VISIBLE_DEVICES"
BREAK_DEVICE = "touch sick$CUDA_VISIBLE_DEVICES; kill -ABRT $$"
PRINT_FAULT = "echo 'CUDA error: an illegal memory access was encountered'; exit 1"
MOCK_GPU_ENVIRONMENT = {"PYTHONPATH": str(ROOT / "tests/embedded/data/standin")}


def build_log_command(pid=None):
    """Return a command that appends a memory fault of `pid` to the simulated kernel log."""
    return f'echo "NVRM: Xid (PCI:0000:3b:00): 31, {f"pid={pid}, name=x, " if pid else ""}Ch 00000008" >>kernel.log'


def build_entries(command, count, prefix="t"):
    return "".join(f"{prefix}{index} $ {command}\n" for index in range(count))


def get_failures(finished):
    return {name: (row["outcome"], row["cause"]) for name, row in finished.rows.items() if row["outcome"] != "pass"}


def test_tests_are_pinned_within_the_inherited_visible_devices(project):
    exclusive_command = 'mkdir "on$CUDA_VISIBLE_DEVICES" && sleep 0.05 && rmdir "on$CUDA_VISIBLE_DEVICES"'
    text = (
        build_entries(exclusive_command, 8)
        + '[gpus=2] pair $ test "$CUDA_VISIBLE_DEVICES" = 5,7 && ! ls -d on*\n[gpus=3] three $ true\n'
    )
    text += '[gpus=0] none $ test -z "$CUDA_VISIBLE_DEVICES"\n'
    finished = project.run_list(text, "--backend=cuda", "--devices=5,7", "-j6", env={"CUDA_VISIBLE_DEVICES": "5,6,7"})
    assert get_failures(finished) == {"three": ("skip", "")} and "needs 3 GPUs" in finished.rows["three"]["reason"]
    assert {finished.rows[f"t{index}"]["device"] for index in range(8)} == {"5", "7"}


def test_external_th_gets_two_devices_unless_the_entry_sets_gpus(project):
    project.write_file("th", '#!/bin/sh\necho $NPU >>seen; shift; exec faultcage-th hide.lua "$@"')
    project.write_file("hide.lua", f"torch.embedded = nil; dofile('{ROOT}/faultcage/adapters/torch7/harness.lua')")
    text = "[lib=faulty env.FAULTCAGE_TH_DEVICE=cpu]\nadd\n[gpus=1] addmm"
    finished = project.run_list(text, "--th=./th", "--pin=NPU", "--devices=a,b", "-j1")
    assert [(row["runtime"], row["device"]) for row in finished.rows.values()] == [("th", "a,b"), ("th", "a")]
    assert "a,b" in project.read_lines("seen")


@pytest.mark.parametrize(
    "arguments", [[HEALTH_OPTION], [], [HEALTH_OPTION, "--per-device=2"]], ids=["probe", "stand-in", "shared"]
)
def test_device_failure_is_attributed_and_remaining_tests_use_other_devices(project, arguments):
    healthy_command = f"sleep 0.05; {USE_DEVICE}"
    finished = project.run_list(
        build_entries(healthy_command, 16, "a") + f"wedge $ {BREAK_DEVICE}\n" + build_entries(healthy_command, 24),
        "--devices=0,1,2,3",
        *arguments,
    )
    assert get_failures(finished) == {"wedge": ("gpu_fault", "device_lost")}
    unhealthy_devices = [path.name.removeprefix("sick") for path in project.path.glob("sick*")]
    retired = {
        event["device"]: event["time"] for event in project.read_records("deviceevent") if event["event"] == "retired"
    }
    # If a concurrent test is also a candidate, the isolated rerun costs a second device.
    assert sorted(unhealthy_devices) == sorted(retired) and len(unhealthy_devices) <= 1 + (
        "--per-device=2" in arguments
    )
    assert not [start for start in project.read_records("start") if start["time"] > retired.get(start["device"], 1e99)]
    assert f"Device {unhealthy_devices[0]} was retired" in finished.out


def test_next_file_is_loaded_while_a_test_holds_the_only_device(project):
    record_load = "import os, time, unittest\nwith open('loads', 'a') as file: print(__name__, file=file)\n"
    body = "class T(unittest.TestCase):\n    def test(self):\n        {}\n"
    # Discovery has loaded the second file once already.
    wait_statement = "while open('loads').read().count('test_b') < 2: time.sleep(0.01)"
    project.write_file("test_a.py", record_load + body.format(wait_statement))
    project.write_file("test_b.py", record_load + body.format("pass"))
    finished = project.run_list("test_a.py\ntest_b.py", "--devices=0", "--timeout=30", "--isolation=process")
    assert set(finished.outcomes.values()) == {"pass"}
    assert project.read_lines("loads").count("test_b") == 2


def test_every_failure_is_classified_among_hundreds_of_tests(project):
    random_generator = random.Random(3)
    failure_cases = [
        ("$ setsid sleep 100 & kill -SEGV $$", ("crash", "host_crash")),
        ("$ sleep 100", ("timeout", "")),
        (f"$ {PRINT_FAULT}", ("gpu_fault", "memory_fault")),
        (f"$ {build_log_command('$$')}; echo PASS", ("gpu_fault", "memory_fault")),
    ]
    plan = {
        f"t{index}": random_generator.choice(failure_cases)
        if random_generator.random() < 0.1
        else (f"$ {USE_DEVICE}", None)
        for index in range(300)
    }
    plan["t150"] = (f"$ {BREAK_DEVICE}", ("gpu_fault", "device_lost"))
    text = ""
    for name, (command, _) in plan.items():
        if command == "$ sleep 100":
            text += "[timeout=0.3] "
        text += f"{name} {command}\n"
    finished = project.run_list(text, "--devices=0,1,2,3", HEALTH_OPTION, "--kernel-log=kernel.log")
    assert len(finished.rows) == len(plan)
    assert get_failures(finished) == {name: row for name, (_, row) in plan.items() if row}
    assert not project.find_processes()


def test_remaining_tests_are_resumable_when_every_device_is_retired(project):
    finished = project.run_list(f"wedge $ {BREAK_DEVICE}\nlater $ true", "--devices=0", HEALTH_OPTION)
    assert (finished.status, finished.outcomes) == (1, {"wedge": "gpu_fault", "later": "not_run"})
    assert project.run_command("--resume").outcomes["later"] == "not_run"
    (project.path / "sick0").unlink()
    assert project.run_command("--resume").outcomes == {"wedge": "gpu_fault", "later": "pass"}


def test_device_failure_is_attributed_to_a_passing_test(project):
    silent_entry = "silent $ touch sick$CUDA_VISIBLE_DEVICES\n"
    expected_failures = {"silent": ("gpu_fault", "device_lost")}
    assert (
        get_failures(
            project.run_list(silent_entry + build_entries(USE_DEVICE, 3), "--devices=0,1", "-j1", HEALTH_OPTION)
        )
        == expected_failures
    )
    assert get_failures(project.run_list(silent_entry, "--devices=2", HEALTH_OPTION)) == expected_failures


def test_missing_health_command_is_a_usage_error(project):
    finished = project.run_list("a $ true", "--devices=0", "--health=./absent")
    assert finished.status == 2 and "--health cannot be run" in finished.err


def test_recover_command_returns_a_failed_device_to_service(project):
    finished = project.run_list(
        f"wedge $ {BREAK_DEVICE}\nlater $ {USE_DEVICE}",
        "--devices=0",
        HEALTH_OPTION,
        "--recover=rm sick$FAULTCAGE_DEVICE",
    )
    assert finished.outcomes == {"wedge": "gpu_fault", "later": "pass"} and "Device 0 was recovered" in finished.out


def test_probe_timeout_retires_the_device(project):
    health = "--health=test $CUDA_VISIBLE_DEVICES = 1 || sleep 100"
    finished = project.run_list(build_entries("true", 4), "--devices=0,1", health, "--health-timeout=2")
    assert finished.status == 0 and {row["device"] for row in finished.rows.values()} == {"1"}


def test_process_that_survives_sigkill_retires_its_device(project):
    # An unprivileged process cannot be made unkillable, so `os.kill` is patched to drop the signals.
    project.write_file(
        "site/sitecustomize.py",
        """
        import os, pathlib
        def kill(pid, number, real=os.kill):
            if not pathlib.Path(os.environ["PROJECT_MARK"], f"immune{pid}").exists():
                real(pid, number)
        os.kill = kill
        """,
    )
    text = "[timeout=1] stuck $ trap '' HUP; touch immune$$; exec sleep 100\n[alone] later $ true"
    finished = project.run_list(text, "--devices=0,1", env={"PYTHONPATH": str(project.path / "site")})
    assert finished.outcomes == {"stuck": "timeout", "later": "pass"}
    assert finished.rows["later"]["device"] != finished.rows["stuck"]["device"] and "survives SIGKILL" in finished.out


@pytest.mark.parametrize(
    "faulting_command",
    [
        build_log_command("$$"),
        f"sh -c '{build_log_command('$$')}; sleep 0.5'; true",
        f"sh -c '{build_log_command('$$')}'; true",
        build_log_command(),
    ],
    ids=["its pid", "a child's pid", "a dead child's pid", "no pid"],
)
def test_kernel_log_fault_fails_its_test_and_no_concurrent_test(project, faulting_command):
    text = f"""
        bystander $ touch up; until test -e down; do sleep 0.02; done
        culprit $ until test -e up; do sleep 0.02; done; {faulting_command}; sleep 0.2; touch down; echo PASS
    """
    finished = project.run_list(text, "--devices=0", "--per-device=2", "--kernel-log=kernel.log", "--retries=2")
    assert get_failures(finished) == {"culprit": ("gpu_fault", "memory_fault")}
    if "pid" in faulting_command and "'; true" not in faulting_command:
        assert finished.rows["bystander"]["attempts"] == "1"


def test_fault_logged_after_its_test_exits_is_attributed_by_pid(project):
    finished = project.run_list(
        f"a $ echo $$ >pid\nb $ {build_log_command('$(cat pid)')}", "--devices=0", "--kernel-log=kernel.log"
    )
    assert get_failures(finished) == {"a": ("gpu_fault", "memory_fault")}


def test_delayed_fault_of_a_child_process_is_attributed_and_its_device_probed(project):
    text = "a $ sh -c 'echo $$ >pid'; true\n"
    text += f"b $ touch sick0; {build_log_command('$(cat pid)')}; sleep 0.2\nc $ {USE_DEVICE}"
    finished = project.run_list(text, "--devices=0", "--kernel-log=kernel.log", HEALTH_OPTION, "--recover=rm sick0")
    assert finished.rows["a"]["cause"] == "memory_fault" and finished.outcomes["c"] == "pass"


def test_fault_of_another_process_fails_no_test(project):
    project.write_file("kernel.log", "NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.\n")
    finished = project.run_list(f"a $ {build_log_command(1)}", "--devices=0", "--kernel-log=kernel.log")
    assert finished.outcomes == {"a": "pass"} and "1 fault of another program" in finished.out


def test_unreadable_kernel_log_is_reported(project):
    assert "may have been missed" in project.run_list("a $ true", "--devices=0", "--kernel-log=.").out


def test_cpu_fallback_is_an_error_only_with_a_gpu(project):
    text = "a $ echo 'An NVIDIA GPU may be present, but a CUDA-enabled jaxlib is not installed. Falling back to cpu.'"
    assert get_failures(project.run_list(text, "--devices=0")) == {"a": ("error", "no_device")}
    assert get_failures(project.run_list(text, "--devices=cpu")) == {}


def test_second_driver_waits_for_a_locked_device(project):
    project.write_file("one.txt", "a $ touch busy; until test -e go; do sleep 0.02; done; rm busy")
    project.write_file("two.txt", "b $ test ! -e busy")
    first = project.start_command("--list=one.txt", "--devices=0,1")
    wait_until((project.path / "busy").exists)
    second = project.start_command("--list=two.txt", "--devices=1")
    assert "Waiting for device 1" in second.stderr.readline()
    project.write_file("go", "")
    assert (project.wait_for_command(first).status, project.wait_for_command(second).status) == (0, 0)


def test_faults_list_skips_device_faults_on_the_cpu(project):
    assert get_failures(project.run_command("--list=faults", "--devices=cpu")) == {
        "segfault": ("crash", "host_crash"),
        "abort": ("crash", "host_crash"),
        "hang": ("timeout", ""),
        "out_of_bounds": ("skip", ""),
        "device_assert": ("skip", ""),
    }


def test_faults_list_reports_device_faults_with_a_mock_cupy(project):
    names = ["out_of_bounds", "device_assert", "healthy_after_device_assert"]
    assert get_failures(project.run_command("--list=faults", "--devices=0", *names, env=MOCK_GPU_ENVIRONMENT)) == {
        "out_of_bounds": ("gpu_fault", "memory_fault"),
        "device_assert": ("gpu_fault", "device_assert"),
    }


def test_doctor_reports_an_unhealthy_device_and_stores_no_run(project):
    project.write_file("sick1", "")
    finished = project.run_command(
        "doctor", "--devices=0,1", HEALTH_OPTION, "--th=embedded", "--kernel-log=.", env=MOCK_GPU_ENVIRONMENT
    )
    statuses = [" ".join(line.split()[:2]) for line in finished.out.splitlines() if line[0] != " "]
    assert statuses[1:] == ["ok devices", "ok health", "problem health", "ok Torch7", "ok Python", "note kernel"]
    assert finished.status == 1 and not (project.path / "results").exists()
