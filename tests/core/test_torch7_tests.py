import json
import os
import shutil
import sys
from collections import Counter
from pathlib import Path

import pytest
from project import DATA

from faultcage.adapters.torch7 import interpreter_selection
from faultcage.devices.detection import find_accelerator_evidence
from faultcage.devices.hardware import Hardware
from faultcage.lists.parser import parse_list
from faultcage.model.settings import RunSettings
from faultcage.util.errors import SetupError

needs_real_th = pytest.mark.skipif(not shutil.which("th"), reason="no th on PATH")
EMBEDDED_OPTIONS = ["--th=embedded", "--devices=cpu"]
RUNTIMES = [
    pytest.param(EMBEDDED_OPTIONS, id="embedded"),
    pytest.param(["--devices=cpu"], id="real", marks=needs_real_th),
]
#: The embedded th as a program, which the driver cannot fork.
EMBEDDED_TH_PROGRAM = str(Path(sys.executable).with_name("faultcage-th"))
TRANSCRIPTS = map(json.loads, (DATA / "transcripts.jsonl").read_text().splitlines())
EXPECTED_OUTCOMES = {case["test"]: case["outcome"] for case in TRANSCRIPTS if case["outcome"]}


def write_library(project, body, on_load=""):
    """Write a library with the tests in `body`, and return its list line. It seeds from the clock, as Torch7 does."""
    project.write_file(
        "lib.lua",
        f"""
        local ffi, tester, test = require 'ffi', nil, torch.TestSuite()
        ffi.cdef 'int getpid(void); int getppid(void); int kill(int, int); int usleep(int); void abort(void);'
        local function note(file, text) local f = io.open(file, 'a'); f:write(tostring(text), '\\n'); f:close() end
        {on_load}
        {body}
        lib = {{test = function(names)
           math.randomseed(os.time()); tester = torch.Tester(); tester:add(test); tester:run(names)
        end}}
        """,
    )
    return 'th -llib -e "lib.test()"'


@pytest.fixture
def without_th(project):
    directories = project.env["PATH"].split(os.pathsep)
    project.env["PATH"] = os.pathsep.join(
        directory for directory in directories if not shutil.which("th", path=directory)
    )


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize(
    "isolation_option", ["--isolation=process", "--isolation=cold", "--isolation=bundle", "--start-ahead=2"]
)
def test_every_kind_of_test_exit_gets_its_outcome_in_every_isolation(project, runtime, isolation_option):
    # A worker that a later test crashes never runs the finalizer that diesAfterPass leaves.
    entry_options = {"hangs": "[timeout=1] ", "diesAfterPass": "[nobundle] "}
    entries = [entry_options.get(name, "") + name for name in EXPECTED_OUTCOMES]
    finished = project.run_list("\n".join(["[lib=faulty]", *entries]), isolation_option, *runtime)
    assert finished.outcomes == EXPECTED_OUTCOMES
    assert (finished.rows["add"]["asserts"], finished.rows["vmFault"]["cause"]) == ("1", "memory_fault")
    assert "kernel result differs" in finished.rows["wrongValue"]["reason"]
    assert "addmm" not in project.read_log("add")
    assert "Failed only after other tests" not in finished.out
    assert not project.find_processes()


def test_crash_in_a_finalizer_of_a_worker_is_attributed_to_its_test(project):
    finished = project.run_list(
        "[lib=faulty]\nadd\ndiesAfterPass\nwarns", "--isolation=bundle", "-j1", *EMBEDDED_OPTIONS
    )
    assert finished.outcomes == {"add": "pass", "diesAfterPass": "crash", "warns": "pass"}


@needs_real_th
def test_torch7_suite_passes_with_a_real_th(project):
    finished = project.run_list('th -ltorch -e "torch.test()"', "--devices=cpu", "--seed=1")
    assert Counter(finished.outcomes.values()) == {"pass": 163, "no_asserts": 1}


@pytest.mark.skipif(bool(find_accelerator_evidence()), reason="the shipped lists fall back only without an accelerator")
def test_shipped_list_passes_on_the_embedded_th_without_an_accelerator(project, without_th):
    finished = project.run_command("--list", "all")
    assert finished.status == 0
    assert Counter(finished.outcomes.values()) == {"pass": 145, "skip": 11, "known_fault": 6}
    assert {(row["runtime"], row["device"]) for row in finished.rows.values()} == {("embedded", "cpu")}
    assert "runtime embedded, device cpu" in finished.out.splitlines()[0]


def test_embedded_th_is_never_an_implicit_fallback(project, without_th, monkeypatch):
    for text in ("add", "[fallback=embedded]\nadd"):
        finished = project.run_list(text)
        assert finished.status == 2 and "--th embedded" in finished.err
    monkeypatch.setenv("PATH", project.env["PATH"])
    monkeypatch.setattr(interpreter_selection, "find_accelerator_evidence", lambda: "/dev/kfd")
    entries = parse_list("[fallback=embedded]\nadd", "all", project.path)
    with pytest.raises(SetupError, match=r"/dev/kfd.*--th embedded"):
        interpreter_selection.choose_th(RunSettings(), entries, True, Hardware(""))
    with pytest.raises(SetupError, match="--devices cpu"):
        interpreter_selection.select_embedded_hardware(Hardware(""))


def test_unusable_gpu_stops_the_run(project):
    project.write_file("cupy.py", "raise ImportError('broken')")
    finished = project.run_command(
        "--list=smoke", "--th=embedded", "--devices=0", env={"PYTHONPATH": str(project.path)}
    )
    assert finished.status == 2 and "CuPy" in finished.err


def test_embedded_th_is_recognized_when_run_as_a_program(project):
    assert project.run_list("add", "--th", EMBEDDED_TH_PROGRAM, "--devices=cpu").rows["add"]["runtime"] == "embedded"


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_library_load_error_stops_the_run_after_one_attempt(project, runtime):
    write_library(project, "", "note('loads', ffi.C.getpid()); error('libTHC.so is missing')")
    finished = project.run_list("[lib=lib]\na\nb", *runtime)
    assert finished.status == 2 and "libTHC.so is missing" in finished.err
    assert len(set(project.read_lines("loads"))) == 1 and not list(project.path.glob("results/*"))


def test_th_that_gives_no_verdict_is_a_setup_error(project):
    finished = project.run_list("add", "--th", project.write_file("th", "#!/bin/sh\necho '1/1 add ... [PASS]'"))
    assert finished.status == 2 and "without a verdict" in finished.err


def test_list_names_are_validated_against_the_library(project):
    finished = project.run_list("[lib=faulty]\nadd\n# segfault\n# Reductions\nadmm\n#gone", *EMBEDDED_OPTIONS)
    assert finished.outcomes == {"add": "pass", "segfault": "known_fault", "admm": "error", "gone": "known_fault"}
    assert "did you mean addmm" in finished.rows["admm"]["reason"] and "Reductions" in finished.rows["admm"]["reason"]
    assert "omits 13 of faulty's tests" in finished.out and "known fault gone matches no test" in finished.out
    assert "hazard gone matches no test" in project.run_list("[lib=faulty]\nadd\n##gone", *EMBEDDED_OPTIONS).err
    assert "ambiguous" in project.run_list("[lib=faulty]\n# add\nadd", *EMBEDDED_OPTIONS).err


def test_known_fault_is_excluded_from_a_library_entry(project):
    line = write_library(project, "function test.a() tester:assert(true) end function test.b() note('ran', 'b') end")
    assert project.run_list(f"{line}\n#b", *EMBEDDED_OPTIONS).outcomes == {"a": "pass", "b": "known_fault"}
    finished = project.run_list(f"{line}\n#just some prose\n\n##b hangs the machine", *EMBEDDED_OPTIONS)
    assert (list(finished.rows), finished.rows["b"]["reason"]) == (["a", "b"], "b hangs the machine")
    assert not project.read_lines("ran")


@pytest.mark.parametrize("hazard", ["## b", "##b_renamed", "##[name=k] th -llib -e \"lib.test('b')\""])
def test_hazard_is_not_started_by_a_library_entry(project, hazard):
    line = write_library(project, "function test.a() tester:assert(true) end function test.b() note('ran', 'b') end")
    with (project.path / "lib.lua").open("a") as file:
        file.write("lib.test()")
    expected_status = 2 if "renamed" in hazard else 0
    assert project.run_list(f"{line}\n{hazard}", *EMBEDDED_OPTIONS).status == expected_status
    assert not project.read_lines("ran")


def test_duplicate_verdict_is_not_assigned_to_the_next_test(project):
    body = """ffi.cdef 'int fork(void); int wait(int *);'
    function test.a() tester:assert(true); twin = ffi.C.fork() == 0; ffi.C.usleep(twin and 0 or 1e5) end
    function test.b() tester:assert(false) end"""
    finished = project.run_list(
        write_library(project, body), *EMBEDDED_OPTIONS, "-j1", "--isolation=bundle", "--timeout=2"
    )
    assert finished.outcomes["b"] == "fail"


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_same_seed_gives_the_same_random_numbers(project, runtime):
    line = write_library(project, "function test.a() note('drawn', math.random() .. torch.uniform()) end")
    seed = project.run_list(line, *runtime).rows["a"]["seed"]
    project.run_list(line, *runtime, "--seed", seed, "--isolation=cold")
    project.run_list(line, *runtime, "--seed", int(seed) + 1)
    first, repeated, other = project.read_lines("drawn")
    assert first == repeated != other


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_fault_raised_by_synchronize_is_attributed_to_the_test(project, runtime):
    message = "cuda runtime error (77) : an illegal memory access was encountered"
    faulting_synchronize = f"cutorch = {{synchronize = function() error('{message}') end}}"
    line = write_library(project, f"function test.a() tester:assert(true); {faulting_synchronize} end")
    assert project.run_list(line, *runtime).rows["a"]["cause"] == "memory_fault"


def test_killed_fork_server_is_replaced(project):
    body = """for _, name in ipairs{'a', 'b', 'c', 'd'} do test[name] = function()
        note('parents', ffi.C.getppid()); tester:assert(true)
        if name == 'b' then ffi.C.kill(ffi.C.getppid(), 9) end
    end end"""
    assert set(project.run_list(write_library(project, body), *EMBEDDED_OPTIONS, "-j1").outcomes.values()) == {"pass"}
    parent_of_a, parent_of_b, parent_of_c, parent_of_d = project.read_lines("parents")
    assert parent_of_a == parent_of_b != parent_of_c == parent_of_d


def test_forked_test_leaves_no_process(project):
    body = """function test.a() os.execute('setsid sleep 100 & echo $! >pid'); tester:assert(true) end
    function test.b() tester:assert(os.execute('grep -q "^State:.[^Z]" /proc/$(cat pid)/status') ~= 0) end"""
    assert project.run_list(write_library(project, body), *EMBEDDED_OPTIONS, "-j1").outcomes == {
        "a": "pass",
        "b": "pass",
    }


def test_orphan_crash_is_attributed_to_its_test(project):
    body = """function test.a()
        os.execute([[(while kill -0 $$; do :; done; exec sh -c 'kill -SEGV $$') & echo $! >pid]])
        os.execute('while test -e /proc/$(cat pid); do :; done'); tester:assert(true)
    end
    function test.b() tester:assert(os.execute('kill -SEGV $$') ~= 0) end"""
    assert project.run_list(write_library(project, body), *EMBEDDED_OPTIONS, "-j1").outcomes == {
        "a": "crash",
        "b": "pass",
    }


def test_worker_isolates_leaked_state_and_a_crash_at_exit(project):
    body = """for _, name in ipairs{'a', 'b', 'c', 'd', 'e', 'f'} do test[name] = function()
        note('pids', ffi.C.getpid()); tester:assert(not (polluted and name == 'c')); polluted = name == 'b'
        if name == 'e' then kept = ffi.gc(ffi.new('int[1]'), function() ffi.C.abort() end) end
    end end"""
    finished = project.run_list(write_library(project, body), *EMBEDDED_OPTIONS, "-j1", "--isolation=bundle")
    assert " ".join(finished.outcomes.values()) == "pass pass flaky pass crash pass"
    assert len(set(project.read_lines("pids")[:3])) == 1
    assert [finished.rows[name]["isolation"] for name in "abc"] == ["bundle"] * 3
    assert "Failed only after other tests in the same process: c." in finished.out


def test_crash_that_needs_two_tests_is_unattributed_and_names_both(project):
    body = """function test.a() armed = true; tester:assert(true) end
    function test.b() tester:assert(true)
        kept = armed and ffi.gc(ffi.new('int[1]'), function() ffi.C.abort() end) end"""
    finished = project.run_list(write_library(project, body), *EMBEDDED_OPTIONS, "-j1", "--isolation=bundle")
    assert finished.outcomes == {"a": "pass", "b": "pass", "(fault 1)": "crash"} and "suspects: b, a" in finished.out


def test_start_ahead_loads_early_and_discards_processes_after_a_crash(project):
    body = """for _, name in ipairs{'a', 'b', 'c', 'd', 'e'} do test[name] = function()
        tester:assert(os.execute('mkdir busy') == 0); ffi.C.usleep(5e4); os.remove('busy')
        note('events', name .. ' ' .. ffi.C.getpid())
        if name == 'b' then ffi.C.abort() end
    end end"""
    line = write_library(project, body, "note('events', 'load ' .. ffi.C.getpid()); ffi.C.usleep(12e5)")
    finished = project.run_list(
        line, "--th", EMBEDDED_TH_PROGRAM, "--devices=cpu", "-j1", "--start-ahead=3", "--timeout=1"
    )
    assert " ".join(finished.outcomes.values()) == "pass crash pass pass pass"
    events = project.read_lines("events")
    event_indexes = {
        event.split()[0]: (index, events.index(f"load {event.split()[1]}")) for index, event in enumerate(events)
    }
    assert event_indexes["b"][1] < event_indexes["a"][0], "b loaded before a had run"
    assert event_indexes["c"][1] > event_indexes["b"][0], "processes that were loaded before the crash were discarded"
    assert not project.find_processes()
