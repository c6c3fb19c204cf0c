import signal
import subprocess
import sys

import pytest
from th_command import EMBEDDED_TH_COMMAND, run_lua, run_th

FFI_PRELUDE = "local ffi = require 'ffi'; ffi.cdef 'void abort(void); unsigned sleep(unsigned);'; "


def test_library_is_loaded_from_lua_path_with_attached_or_separate_option_value(tmp_path):
    (tmp_path / "first.lua").write_text("first = torch.type(torch.ones(1))")
    (tmp_path / "second.lua").write_text("second = 2")
    process = run_th("-lfirst", "-l", "second", "-e", "print(first, second, cutorch)", LUA_PATH=f"{tmp_path}/?.lua;;")
    assert (process.returncode, process.stdout) == (0, "torch.DoubleTensor\t2\tnil\n")


def test_script_receives_byte_arguments_and_exits_1_on_error(tmp_path):
    (tmp_path / "script.lua").write_text("print(arg[0], arg[1], arg[2], #arg); error('\\255\\0!')")
    process = run_th("script.lua", "-e", b"\xfe", cwd=tmp_path)
    assert process.returncode == 1
    assert process.stdout.startswith("script.lua\t-e\t\xfe\t2\nth: script.lua:1: \xff")


def test_statement_and_library_errors_exit_zero_as_in_torch7():
    process = run_th("-lmissing", "-e", "error('broken')")
    assert process.returncode == 0
    assert process.stdout.startswith("could not load missing, skipping\n")
    assert process.stdout.endswith("broken\n")


@pytest.mark.parametrize(
    ("args", "env", "expected_message"),
    [
        ([], {}, "no interactive mode"),
        (["-z"], {}, "unrecognized flag -z"),
        (["-e"], {}, "-e needs a value"),
        (["-e", "x = 1"], {"FAULTCAGE_TH_DEVICE": "tpu"}, "must be cpu or gpu, not 'tpu'"),
    ],
)
def test_invalid_usage_exits_2_with_an_error_message(args, env, expected_message):
    process = run_th(*args, **env)
    assert process.returncode == 2
    assert expected_message in process.stdout


@pytest.mark.parametrize(
    ("code", "expected_exit_code"),
    [
        ("ffi.cast('int*', 0)[0] = 1", -signal.SIGSEGV),
        ("ffi.C.abort()", -signal.SIGABRT),
        ("os.exit(3)", 3),
        ("keep = ffi.gc(ffi.new('int[1]'), function() ffi.C.abort() end)", -signal.SIGABRT),
    ],
)
def test_exit_code_reflects_a_crash_or_exit_in_lua(code, expected_exit_code):
    # An error that came from Python must not prevent the Lua state from closing and running its finalizers.
    process = run_th(
        "-e", FFI_PRELUDE + "print('started'); pcall(torch.mm, torch.ones(1, 2), torch.ones(1, 2)); " + code
    )
    assert (process.returncode, process.stdout) == (expected_exit_code, "started\n")


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_signal_terminates_a_busy_loop(signal_number):
    with subprocess.Popen(
        [*EMBEDDED_TH_COMMAND, "-e", "print('ready'); while true do end"], stdout=subprocess.PIPE
    ) as process:
        try:
            assert process.stdout.readline() == b"ready\n"
            process.send_signal(signal_number)
            assert process.wait(30) == -signal_number
        finally:
            process.kill()


def test_stdout_and_stderr_are_ordered_and_flushed_at_exit():
    assert run_th("-e", "print(1); io.stderr:write('2\\n'); io.write('3')").stdout == "1\n2\n3"


def test_shipped_suite_is_not_shadowed_by_a_module_in_the_working_directory(tmp_path):
    (tmp_path / "cutorch_tests.lua").write_text("return function() print('shadowing module') end")
    output = run_th("-lcutorch", "-e", "cutorch.test('^neg1$', 1)", cwd=tmp_path).stdout
    assert "in 1 test with 0 failures and 0 errors" in output


def test_suite_variable_replaces_the_shipped_suite(tmp_path):
    suite = tmp_path / "suite.lua"
    suite.write_text("require 'cutorch'; function cutorch.test(name) print('other', name) end")
    assert run_lua("cutorch.test('add')", FAULTCAGE_TH_SUITE=str(suite)) == "other add"


@pytest.mark.parametrize(
    ("text", "expected_message"), [("x = 1", "does not define cutorch.test"), ("x =", "cannot load")]
)
def test_broken_suite_never_falls_back_to_the_shipped_one(tmp_path, text, expected_message):
    (tmp_path / "suite.lua").write_text(text)
    output = run_lua("print(cutorch.test, (pcall(require, 'cutorch')))", FAULTCAGE_TH_SUITE=str(tmp_path / "suite.lua"))
    assert expected_message in output
    assert output.endswith("nil false")


FORK_SCRIPT = """
import os, sys
from faultcage.embedded.th import Interpreter

interpreter = Interpreter()
print(len(os.listdir("/proc/self/task")), flush=True)
os.environ["LUA_PATH"] = sys.argv[1]
for _ in range(2):
    if not os.fork():
        code = "print(late, torch.random(), cutorch.initialSeed()); late = 0"
        interpreter.run_command_line(["-llate", "-lcutorch", "-e", code])
    assert os.wait()[1] == 0
"""


def test_forks_have_their_own_state_seeds_and_environment(tmp_path):
    (tmp_path / "late.lua").write_text("late = (late or 0) + 1")
    thread_count, *fork_outputs = run_th(
        f"{tmp_path}/?.lua", command=[sys.executable, "-c", FORK_SCRIPT]
    ).stdout.splitlines()
    first, second = (line.split() for line in fork_outputs)
    assert thread_count == "1"
    assert first[0] == second[0] == "1"
    assert first[1] != second[1]
    assert first[2] != second[2]
