"""A descendant's crash is the test's, unless the test obtained its exit status or sent the signal."""

import shutil
import subprocess

import pytest

CRASH_SCRIPT = "#!/bin/sh\necho result\nkill -SEGV $$\n"

CRASHING_COMMANDS = [
    "./crash | grep -v debug",
    'echo "value: $(./crash)"',
    "echo `./crash`",
    "./crash & wait",
    "cat <(./crash; echo end)",
    "{ ./crash; } 2>/dev/null; true",
    "if true; then ./crash | cat -n | sort; fi",
    "false || true; ./crash; true",
    "./crash | grep -q result || true",
    "! ./crash expected; ./crash other; true",
    "sleep 100 & kill $!; ./crash | sort",
    "./ignores_crash",
    "./ignores_crash || true",
    "./passes_status_on | sort",
    "program=./crash; $program | sort",
]
PASSING_COMMANDS = [
    "yes | head -1",
    "./crash; test $? = 139",
    "./crash || true",
    "! ./crash",
    "if ./crash; then exit 1; fi",
    "while ./crash; do :; done",
    "./crash && exit 1; true",
    'output=$(./crash); [ "$?" -gt 128 ]',
    "./crash & wait $!; test $? = 139",
    './crash | sort; test "${PIPESTATUS[0]}" = 139',
    "set -o pipefail; ! ./crash | sort",
    "(cd . && ./crash) 2>/dev/null || true",
    'expect_crash() { "$@"; test $? = 139; }; expect_crash ./crash',
    "run() { ./crash; }; ! run",
    "! ./passes_status_on",
    "./expects_crash",
    "mkfifo up; sh -c 'echo >up; exec sleep 100' & read <up; kill -ABRT $!; wait",
    "sleep 100 & kill -KILL $!; wait",
    "sh -c 'exit 139' | sort",
    'test -z "$BASH_ENV" && test /dev/stdin -ef /dev/null',
]

PYTHON_SOURCE = """
import asyncio, concurrent.futures, multiprocessing, os, signal, subprocess
import pytest

def wait_without_reaping(pid):
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)

def run_process(start_method):
    process = multiprocessing.get_context(start_method).Process(target=os.abort)
    process.start()
    process.join()
    return process

async def run_with_asyncio():
    return await (await asyncio.create_subprocess_exec("./crash")).wait()

def test_pass_first():
    pass

def test_crash_join():
    run_process("fork")

def test_pass_exitcode():
    assert run_process("fork").exitcode == -signal.SIGABRT

def test_crash_forkserver():
    run_process("forkserver")

def test_crash_run():
    assert subprocess.run("./crash", stdout=subprocess.PIPE).stdout == b"result\\n"

def test_pass_returncode():
    assert subprocess.run("./crash").returncode < 0

def test_pass_check():
    with pytest.raises(subprocess.CalledProcessError):
        subprocess.check_output("./crash")

def test_crash_zombie():
    wait_without_reaping(os.posix_spawn("./crash", ["crash"], {}))

def test_pass_waitpid():
    os.waitpid(os.posix_spawn("./crash", ["crash"], {}), 0)

def test_crash_killed_from_outside():
    subprocess.run(["sh", "-c", "kill -KILL $$"])

def test_pass_signal_sent():
    with subprocess.Popen(["sleep", "100"]) as process:
        process.kill()
    pid = os.posix_spawnp("sleep", ["sleep", "100"], os.environ)
    os.kill(pid, signal.SIGABRT)
    wait_without_reaping(pid)

def test_crash_orphan():
    pid = int(subprocess.check_output("(while kill -0 $$; do :; done; exec ./crash) >&2 & echo $!", shell=True))
    while os.path.exists(f"/proc/{pid}"):
        pass

def test_pass_sigpipe():
    with subprocess.Popen("yes", stdout=subprocess.PIPE) as process:
        process.stdout.close()

def test_crash_asyncio():
    asyncio.run(run_with_asyncio())

def test_pass_asyncio():
    assert asyncio.run(run_with_asyncio()) == -signal.SIGSEGV

def test_pass_broken_pool():
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        with pytest.raises(concurrent.futures.BrokenExecutor):
            pool.submit(os.abort).result()
"""

NATIVE_SOURCE = """
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>
int main(int argument_count, char **arguments) {
    siginfo_t child;
    if (!fork()) abort();
    return waitid(P_ALL, 0, &child, argument_count > 1 ? WEXITED : WEXITED | WNOWAIT);
}
"""


def test_shell_child_crash_counts_unless_its_status_is_checked(project):
    project.write_file("crash", CRASH_SCRIPT)
    project.write_file("ignores_crash", "#!/usr/bin/env bash\n# It's not checked || true\n./crash\necho done\n")
    project.write_file("passes_status_on", "#!/bin/sh\n./crash\nstatus=$?\necho done\nexit $status\n")
    project.write_file("expects_crash", "#!/bin/sh\ncat <<END\nit's text\nEND\nif ./crash\nthen\n  exit 1\nfi\n")
    commands = CRASHING_COMMANDS + PASSING_COMMANDS
    finished = project.run_list("".join(f"t{index} $ {command}\n" for index, command in enumerate(commands)))
    expected = dict.fromkeys(CRASHING_COMMANDS, "crash") | dict.fromkeys(PASSING_COMMANDS, "pass")
    assert dict(zip(commands, finished.outcomes.values(), strict=True)) == expected
    assert (finished.rows["t0"]["signal"], finished.rows["t0"]["cause"]) == ("SIGSEGV", "host_crash")
    assert "./crash was killed by SIGSEGV" in finished.rows["t0"]["reason"]


def test_traced_shell_reads_the_inherited_bash_env(project):
    project.write_file("startup file", "greeting=hello\n")
    command = "a $ test $greeting = hello && bash -c 'test $greeting = hello'"
    assert project.run_list(command, env={"BASH_ENV": "./startup file"}).outcomes == {"a": "pass"}


def test_shell_with_a_setuid_program_is_not_traced_and_reports_its_own_crashes(project):
    project.write_file("crash", CRASH_SCRIPT)
    project.write_file("bin/privileged", "#!/bin/sh\ngrep -q 'TracerPid:.0' /proc/$$/status\n").chmod(0o4755)
    project.write_file("site/sitecustomize.py", "import os\nos.geteuid = lambda: os.getuid() or 1000\n")
    environment = {"PYTHONPATH": str(project.path / "site"), "PATH": f"{project.path}/bin:{project.env['PATH']}"}
    text = "a $ privileged && true\nb $ privileged; ./crash; true\nc $ privileged; ./crash 2>&1; test $? = 139"
    assert project.run_list(text, env=environment).outcomes == {"a": "pass", "b": "crash", "c": "pass"}


@pytest.mark.parametrize("isolation", ["process", "bundle"])
def test_python_child_crash_counts_unless_its_status_is_used(project, isolation):
    project.write_file("crash", CRASH_SCRIPT)
    project.write_file("test_children.py", PYTHON_SOURCE)
    finished = project.run_list("test_children.py", f"--isolation={isolation}", "--devices=cpu")
    assert len(finished.rows) == PYTHON_SOURCE.count("def test_")
    assert finished.outcomes == {name: name.split("_")[2] for name in finished.rows}
    assert finished.rows["test_children.py::test_crash_join"]["signal"] == "SIGABRT"


def test_child_crash_of_an_earlier_test_fails_the_run_but_not_the_running_test(project):
    source = """
        import subprocess
        servers = []
        def test_starts_child():
            servers.append(subprocess.Popen("read line; kill -SEGV $$", shell=True, stdin=subprocess.PIPE))
        def test_runs_meanwhile():
            for server in servers:
                server.communicate()
        """
    project.write_file("test_server.py", source)
    finished = project.run_list("test_server.py", "--isolation=bundle", "-j1", "--devices=cpu")
    assert finished.status == 1
    assert finished.outcomes["test_server.py::test_runs_meanwhile"] == "pass"


def test_child_crash_at_exit_fails_the_test(project):
    project.write_file("crash", CRASH_SCRIPT)
    source = "import atexit, subprocess\ndef test_a():\n    atexit.register(lambda: [subprocess.run('./crash')])\n"
    project.write_file("test_late.py", source)
    assert project.run_list("test_late.py", "--isolation=process").outcomes == {"test_late.py::test_a": "crash"}


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_native_child_crash_counts_unless_the_program_reaps_it(project):
    subprocess.run(["cc", "-o", project.path / "program", project.write_file("program.c", NATIVE_SOURCE)], check=True)
    finished = project.run_list("ignored $ ./program\nreaped $ ./program reap")
    assert finished.outcomes == {"ignored": "crash", "reaped": "pass"}
