"""Fault attribution through the real command. Files simulate the kernel log and the health of each device."""

import json
import os
import signal
import subprocess
import threading

import pytest
from project import DATA, wait_until

FAST_PROBE, SLOW_PROBE = "test ! -e sick.$FAULTCAGE_DEVICE", "sleep 0.3; test ! -e sick.$FAULTCAGE_DEVICE"
BREAK_DEVICE, USE_DEVICE = "touch sick.$CUDA_VISIBLE_DEVICES", "test ! -e sick.$CUDA_VISIBLE_DEVICES"
RECOVER_OPTION = "--recover=rm sick.$FAULTCAGE_DEVICE"
PRINT_FAULT = "echo 'CUDA error: an illegal memory access was encountered'"
XID_LINE = "NVRM: Xid (PCI:0000:3b:00): 31, {}Ch 00000008"


def build_options(*extra_options, health=FAST_PROBE, devices="0,1"):
    return [f"--devices={devices}", f"--health={health}", "--kernel-log=klog", *extra_options]


def build_log_command(pid=None, delay_seconds=None):
    line = XID_LINE.format(f"pid={pid}, name=x, " if pid else "")
    return f'echo "{line}" >>klog' if delay_seconds is None else f'echo "{delay_seconds} {line}" >late'


def build_run_once_command(command, name="once"):
    return f"if mkdir {name} 2>/dev/null; then {command}; fi"


def build_entries(command, count, prefix="t"):
    return "".join(f"{prefix}{index} $ {command}\n" for index in range(count))


def get_failures(finished):
    assert finished.status == 1, finished.out + finished.err
    return {name: outcome for name, outcome in finished.outcomes.items() if outcome != "pass"}


@pytest.fixture(autouse=True)
def delayed_kernel_log(project):
    """Log each line that a test writes to the pipe `late` after its delay, when the test's processes have exited."""
    kernel_log_path = project.write_file("klog", "")
    os.mkfifo(project.path / "late")
    pipe = open(os.open(project.path / "late", os.O_RDWR))  # noqa: SIM115

    def append_to_log(text):
        with kernel_log_path.open("a") as file:
            file.write(text)

    def serve_requests():
        with pipe:
            while (request := pipe.readline()) != "\n":
                delay, text = request.split(" ", 1)
                threading.Timer(float(delay), append_to_log, [text]).start()

    threading.Thread(target=serve_requests, daemon=True).start()
    yield
    (project.path / "late").write_text("\n")


def stop_and_resume(project, text, arguments, signal_number):
    project.write_file("list.txt", text)
    driver = project.start_command("--list=list.txt", *arguments)
    wait_until((project.path / "up").exists)
    driver.send_signal(signal_number)
    project.wait_for_command(driver)
    return project.run_command("--resume")


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_kernel_log_fault_is_reported_after_interruption_and_resume(project, signal_number):
    finished = stop_and_resume(
        project,
        f"a $ {build_run_once_command(build_log_command('$$') + '; touch up; sleep 100')}",
        build_options(),
        signal_number,
    )
    # A killed driver may not have read the line, and the next one cannot map its pid to a test.
    accepted_failures = [{"a": "gpu_fault"}]
    if signal_number == signal.SIGKILL:
        accepted_failures.append({"(fault 1)": "gpu_fault"})
    assert get_failures(finished) in accepted_failures


def test_fault_message_is_reported_after_resume_without_a_kernel_log(project):
    wait_command = "until grep -q illegal results/latest/logs/*-a.log; do sleep 0.01; done; touch up; sleep 100"
    finished = stop_and_resume(
        project,
        f"a $ {build_run_once_command(f'{PRINT_FAULT}; {wait_command}')}",
        ["--devices=0", "--kernel-log=."],
        signal.SIGINT,
    )
    assert get_failures(finished) == {"a": "gpu_fault"}


def test_sanitizer_report_is_reported_after_interruption_and_resume(project):
    project.env["PATH"] = f"{DATA.parent / 'inspect' / 'data'}:{project.env['PATH']}"
    report = "printf '========= Invalid __global__ write of size 4 bytes\\n=========     at k()+0x70\\n'"
    wait_command = "until grep -q 0x70 results/latest/logs/*-a.log; do sleep 0.01; done; touch up; sleep 100"
    finished = stop_and_resume(
        project,
        f"a $ {build_run_once_command(f'{report}; {wait_command}')}",
        build_options("--sanitize"),
        signal.SIGTERM,
    )
    assert (get_failures(finished), finished.rows["a"]["kernel"]) == ({"a": "gpu_fault"}, "k")


def test_fault_message_in_a_worker_is_reported_after_interruption_and_resume(project):
    wait_command = "until grep -q illegal results/latest/logs/*_b.log; do sleep 0.01; done; touch up; sleep 100"
    body = f"import os; os.system({build_run_once_command(f'{PRINT_FAULT}; {wait_command}')!r})"
    project.write_file(
        "t.py", f"import unittest\nclass T(unittest.TestCase):\n def test_a(_): pass\n def test_b(_): {body}"
    )
    finished = stop_and_resume(project, "t.py", ["--devices=0", "--kernel-log=.", "--isolation=bundle"], signal.SIGINT)
    assert get_failures(finished) == {"(fault 1)": "gpu_fault"}


def test_kernel_log_fault_after_the_driver_is_killed_is_reported_on_resume(project):
    project.write_file("list.txt", f"a $ {build_run_once_command('touch up; sleep 100')}")
    driver = project.start_command("--list=list.txt", *build_options())
    wait_until((project.path / "up").exists)
    driver.kill()
    project.wait_for_command(driver)
    project.write_file("klog", XID_LINE.format("") + "\n")
    assert get_failures(project.run_command("--resume")) == {"(fault 1)": "gpu_fault"}


@pytest.mark.parametrize("health", [FAST_PROBE, SLOW_PROBE])
def test_silent_device_failure_is_attributed_after_interruption_and_resume(project, health):
    text = f"first $ {BREAK_DEVICE}\nnext $ {USE_DEVICE}\nlater $ {build_run_once_command('touch up; sleep 100')}"
    finished = stop_and_resume(project, text, build_options("-j1", health=health), signal.SIGTERM)
    assert get_failures(finished) == {"first": "gpu_fault"}


@pytest.mark.parametrize(
    ("faulting_statement", "expected_failures"),
    [
        ("os.kill(os.getpid(), 11)", {"(fault 1)": "crash", "test_b.py::T::test_b": "flaky"}),
        ("print(XID, file=open('klog', 'a'))", {"(fault 1)": "gpu_fault"}),
    ],
)
def test_nonrepeating_crash_or_fault_in_a_worker_fails_the_run(project, faulting_statement, expected_failures):
    project.write_file(
        "test_b.py",
        f"""
        import os, unittest
        class T(unittest.TestCase):
            def test_a(self): pass
            def test_b(self):
                XID = {XID_LINE!r}.format(f"pid={{os.getpid()}}, name=x, ")
                if not os.path.exists("once"):
                    os.mkdir("once"); {faulting_statement}
            def test_c(self): pass
        """,
    )
    finished = project.run_list("test_b.py", *build_options("-j1", "--isolation=bundle"))
    assert get_failures(finished) == expected_failures
    assert "test_b.py::T::test_b" in finished.rows["(fault 1)"]["reason"]


def test_nonrepeating_fault_without_a_pid_is_unattributed_and_names_its_candidates(project):
    text = "alpha $ touch up; until test -s klog; do sleep 0.01; done\nbeta $ until test -e up; do sleep 0.01; done; "
    finished = project.run_list(text + build_run_once_command(build_log_command()), *build_options())
    assert get_failures(finished) == {"(fault 1)": "gpu_fault"}
    assert all(name in finished.rows["(fault 1)"]["reason"] for name in ("alpha", "beta"))
    assert project.run_command("--failed").outcomes == {"alpha": "pass", "beta": "pass"}


def test_segfault_of_another_process_is_not_the_cause_of_a_failure(project):
    project.write_file("list.txt", "a $ touch up; until test -s klog; do sleep 0.02; done; sleep 0.1; false")
    driver = project.start_command("--list=list.txt", *build_options())
    wait_until((project.path / "up").exists)
    subprocess.run('echo "c[$$]: segfault at 0 ip 0" >>klog', shell=True, cwd=project.path)
    assert project.wait_for_command(driver).rows["a"]["cause"] == ""


def test_kernel_log_fault_during_discovery_names_the_file(project):
    line = f"{XID_LINE!r}.format(f'pid={{os.getpid()}}, name=x, ')"
    source = f"import os\nif not os.path.getsize('klog'): open('klog', 'w').write({line} + '\\n')\ndef test_a(): pass"
    project.write_file("test_loud.py", source)
    finished = project.run_list("test_loud.py", *build_options())
    assert (
        get_failures(finished) == {"(fault 1)": "gpu_fault"} and "test_loud.py" in finished.rows["(fault 1)"]["reason"]
    )


@pytest.mark.parametrize(
    ("text", "expected_names"),
    [
        (
            f"a $ sh -c '{build_log_command('$$', 0.7)}; sleep 0.1'; true\nb $ until test -s klog; do sleep 0.02; done",
            "a",
        ),
        (f"a $ true\nb $ {build_log_command('$$', 0.5)}", "b"),
        (f"a $ {build_log_command('$$', 0.25)}\nb $ {build_run_once_command(build_log_command('$$', 0.25))}", "ab"),
        (
            f"{build_entries('true', 2)}a $ {build_log_command(delay_seconds=0.15)}\n{build_entries('true', 2, 'u')}",
            "a",
        ),
    ],
    ids=["a child's pid", "the last test's pid", "two pids", "no pid"],
)
def test_delayed_kernel_log_fault_is_attributed_to_its_test(project, text, expected_names):
    assert get_failures(project.run_list(text, *build_options())) == dict.fromkeys(expected_names, "gpu_fault")


@pytest.mark.parametrize(
    "faulting_command",
    [
        BREAK_DEVICE,
        build_run_once_command("echo 'CUDA error: uncorrectable ECC error encountered'; exit 1"),
        build_run_once_command(f"{BREAK_DEVICE}; touch up; exit 1"),
    ],
    ids=["passes and wedges", "ECC once", "fails and wedges once"],
)
def test_fault_of_the_last_test_on_a_shared_device_is_attributed_to_it(project, faulting_command):
    wait_command = "for i in $(seq 25); do sleep 0.02; done"
    finished = project.run_list(
        build_entries(wait_command, 5) + f"last $ {faulting_command}", *build_options("--per-device=4")
    )
    assert get_failures(finished) == {"last": "gpu_fault"}


@pytest.mark.parametrize("health", [FAST_PROBE, SLOW_PROBE])
@pytest.mark.parametrize(
    "affected_entry",
    [
        f"[timeout=1] next $ {USE_DEVICE} || sleep 100",
        f"next $ {USE_DEVICE} || {{ {PRINT_FAULT}; exit 1; }}",
        f"next $ {USE_DEVICE} || exit 77",
        f"[alone] next $ {USE_DEVICE}",
    ],
    ids=["hangs", "prints an error", "skips", "alone"],
)
def test_silent_device_failure_is_not_attributed_to_the_next_test(project, affected_entry, health):
    assert get_failures(
        project.run_list(f"first $ {BREAK_DEVICE}\n{affected_entry}", *build_options("-j1", health=health))
    ) == {"first": "gpu_fault"}


def test_nonrepeating_device_failure_is_not_attributed_to_the_next_test_that_crashes(project):
    text = f"first $ {build_run_once_command(BREAK_DEVICE)}\nnext $ {USE_DEVICE} || kill -SEGV $$"
    finished = project.run_list(text, *build_options(RECOVER_OPTION, health=SLOW_PROBE, devices="0"))
    assert get_failures(finished) == {"(fault 1)": "gpu_fault"}


def test_nonrepeating_device_failure_is_not_attributed_to_a_concurrent_test_that_crashes(project):
    wait_command = "until grep -q 'source.:.[p]robe' results/latest/journal.jsonl; do sleep 0.02; done"
    text = f"first $ {build_run_once_command(BREAK_DEVICE)}\non_the_other $ {wait_command}\n"
    text += f"beside $ {wait_command}; {USE_DEVICE} || kill -SEGV $$"
    finished = project.run_list(text, *build_options("--per-device=2"))
    assert get_failures(finished) == {"(fault 1)": "gpu_fault"} and finished.rows["beside"]["attempts"] == "2"


def test_silent_failure_of_the_only_device_is_attributed_only_with_a_fast_probe(project):
    text = f"first $ {BREAK_DEVICE}\nnext $ {USE_DEVICE}"
    finished = project.run_list(text, *build_options(health=SLOW_PROBE, devices="0"))
    assert get_failures(finished) == {"next": "not_run", "(fault 1)": "gpu_fault"}
    assert "suspects: next, first" in finished.rows["(fault 1)"]["reason"]
    # A fast probe runs after every test, so the attribution is unambiguous.
    assert get_failures(project.run_list(text, *build_options(devices="1"))) == {
        "first": "gpu_fault",
        "next": "not_run",
    }


def test_nonrepeating_device_failure_is_attributed_to_the_test_that_failed(project):
    finished = project.run_list(
        f"before $ {USE_DEVICE}\nwedge $ {build_run_once_command(BREAK_DEVICE + '; exit 1')}", *build_options("-j1")
    )
    assert get_failures(finished) == {"wedge": "gpu_fault"}


def test_silent_device_failures_are_attributed_among_many_concurrent_tests(project):
    text = "".join(f"t{index} $ {BREAK_DEVICE if index % 20 == 7 else USE_DEVICE}\n" for index in range(120))
    finished = project.run_list(text, *build_options("--per-device=4", RECOVER_OPTION))
    assert get_failures(finished) == {f"t{index}": "gpu_fault" for index in range(7, 120, 20)}


def test_probe_failure_on_a_busy_device_does_not_trigger_recovery(project):
    text = "fills $ touch full; until test -e probed; do sleep 0.02; done; rm full\n"
    text += "fails $ until test -e full -o -e probed; do sleep 0.02; done; false\nlater $ true"
    health = "if test -e full; then touch probed; false; fi"
    finished = project.run_list(
        text, *build_options("--per-device=2", "--recover=touch recovered", health=health, devices="0")
    )
    assert get_failures(finished) == {"fails": "fail"} and not (project.path / "recovered").exists()


def test_slow_health_probe_is_rate_limited_after_nonfatal_failures(project):
    text = "".join(f"t{index} $ test {index % 3} != 0\n" for index in range(60))
    assert (
        len(get_failures(project.run_list(text, *build_options(health="echo >>probes; sleep 0.5", devices="0")))) == 20
    )
    assert len(project.read_lines("probes")) < 6


def test_fault_message_fails_a_success_without_a_kernel_log(project):
    text = f"passes $ {PRINT_FAULT}\nskips $ {PRINT_FAULT}; exit 77\n[provokes=memory_fault] meant $ {PRINT_FAULT}"
    assert get_failures(project.run_list(text, "--devices=0", "--kernel-log=.")) == dict.fromkeys(
        ["passes", "skips"], "gpu_fault"
    )


def test_provokes_option_covers_only_its_cause_on_a_healthy_device(project):
    text = f"""
        [provokes=memory_fault] meant $ sh -c '{build_log_command("$$")}'; {PRINT_FAULT}
        [provokes=memory_fault will_fail] dies $ {build_log_command()}; {PRINT_FAULT}; false
        [provokes=device_assert] another $ {build_log_command("$$")}
        [provokes=memory_fault] wedges $ {build_log_command("$$")}; {BREAK_DEVICE}
    """
    assert get_failures(project.run_list(text, *build_options())) == {"another": "gpu_fault", "wedges": "gpu_fault"}


def test_unfinished_run_of_format_1_resumes_and_keeps_its_fault(project):
    stored_lines = (
        (DATA / "runs/format-1/journal.jsonl").read_text().replace("/srv/port", str(project.path)).splitlines()
    )
    line_count = next(index for index, line in enumerate(stored_lines) if '"deviceevent"' in line) + 1
    header = json.loads(stored_lines[0])
    header["settings"] |= {"health": "true", "kernel_log": "klog"}
    interrupted = '{"record":"finish","id":10,"time":1798878805.8,"result":{"outcome":"not_run"},"aside":"interrupted"}'
    lines = [json.dumps(header), *stored_lines[1:line_count], interrupted]
    project.write_file(
        "results/20260101-000000-000000-0000/journal.jsonl", "\n".join(lines).replace("Xid (", "(") + "\n"
    )
    (project.path / "results/20260101-000000-000000-0000/logs").mkdir()
    finished = project.run_command("--resume", env={"PYTHONPATH": str(DATA.parent / "embedded/data/standin")})
    assert (finished.outcomes["add"], finished.outcomes["logged"], finished.outcomes["wedge"]) == (
        "pass",
        "pass",
        "crash",
    )
    assert "logged" in finished.rows["(fault 1)"]["reason"]
