"""Forks must give the table that cold starts give, on files built to trip each shortcut."""

import re
import sys
from pathlib import Path

from faultcage.adapters.python.leading_imports import find_leading_imports
from faultcage.adapters.python.source import inspect_source

#: Stands in for JAX: it reads its settings at import, and its backend is a thread, which a fork would lose.
FRAMEWORK = """
    import os, queue, threading
    X64, LOADED_BY = os.environ.get("X64"), os.getpid()
    requests = queue.Queue()
    def start():
        threading.Thread(target=lambda: requests.get().set(), daemon=True).start()
    def compute():
        requests.put(done := threading.Event())
        return done.wait(5)
    def session(abort=os.abort):
        try: yield
        finally: abort()
    SESSION = session()
"""
#: What a file does at import, and what each of its tests then checks.
IMPORT_STATES = {
    "environment": ("import os; os.environ['X64'] = '1'\nimport jax", "assert jax.X64 == '1'"),
    "helper_environment": ("import sets_x64\nimport jax", "assert jax.X64 == '1'"),
    "later_environment": ("import jax, os; os.environ['X64'] = '1'", "assert jax.X64 is None"),
    "backend": ("import jax\njax.start()\nimport json", "assert jax.compute()"),
    "descriptor": ("SOURCE = open(__file__)", "assert SOURCE.read()"),
    "scratch_file": (
        "import tempfile; F = tempfile.TemporaryFile(buffering=0)",
        "assert not F.seek(0, 2); F.write(b'x')",
    ),
    "directory": ("import os, tempfile; D = tempfile.mkdtemp(dir='.')", "os.rmdir(D)"),
    "ignores_sigchld": (
        "import os, signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN)",
        "assert os.system('exit 3') == -1",
    ),
    "mocks": (
        "import os; from unittest import mock\nfor n in ('fork', 'getpid', 'waitpid'): mock.patch(f'os.{n}').start()",
        "assert isinstance(os.fork, mock.Mock)",
    ),
    "child": ("import subprocess; P = subprocess.Popen('false')", "assert P.wait() == 1"),
    "shared_memory": ("import mmap; M = mmap.mmap(-1, 1)", "assert M[0] == 0; M[0] = 1"),
    "timer": ("import signal; signal.alarm(500)", "assert signal.alarm(0)"),
    "state": ("SEEN = []", "assert not SEEN; SEEN.append(1)"),
    "garbage": (
        "import gc, weakref\nclass C: pass\nc = C(); c.c = c; ref = weakref.ref(c); held = [c]; del c",
        "held.clear(); gc.collect(); assert ref() is None",
    ),
}
SHUTDOWN_CRASHES = {
    "dies_at_exit": ("import atexit, os; atexit.register(os.abort)", "pass"),
    "dies_in_teardown": ("import os\nclass B:\n    def __del__(self, f=os.abort): f()\nB.kept = B()", "pass"),
    "dies_in_a_generator": ("import jax\nnext(jax.SESSION)", "pass"),
    "dies_in_a_native_destructor": (
        "import ctypes as c, jax\nnew = c.PYFUNCTYPE(c.py_object, *[c.c_void_p] * 3)(('PyCapsule_New', c.pythonapi))",
        "jax.handle = new(1, None, c.CDLL(None).abort)",
    ),
}
TESTS = """
import unittest
class T(unittest.TestCase):
    def test_first(self): {0}
    def test_second(self): {0}
"""


def write_test_file(project, name, import_code, check):
    project.write_file(name, import_code + TESTS.format(check))


def test_process_and_cold_isolation_give_equal_outcomes(project):
    project.write_file("lib/jax.py", FRAMEWORK)
    project.write_file("t/sets_x64.py", "import os\nos.environ.update(X64='1')")
    for name, parts in (IMPORT_STATES | SHUTDOWN_CRASHES).items():
        write_test_file(project, f"t/test_{name}.py", *parts)
    project.write_file("p/conftest.py", "import os\ndef pytest_configure(): os.environ.update(X64='1')")
    write_test_file(project, "p/test_hook.py", "import os, jax", "assert jax.X64")
    write_test_file(project, "own.py", "import jax", "assert jax.X64 == 'entry'")
    text = "t\np\n[env.X64=entry] own.py"
    runs = {
        mode: project.run_list(text, f"--isolation={mode}", env={"PYTHONPATH": "lib"}) for mode in ("process", "cold")
    }
    tables = {mode: run.outcomes for mode, run in runs.items()}
    not_forked = set(re.findall(r"Each test of t/test_(\w+).py imports", runs["process"].out))
    assert not_forked == {"backend", "scratch_file", "directory", "child", "shared_memory", "timer"}
    assert tables["process"] == tables["cold"]
    assert len(tables["cold"]) == 2 * (len(IMPORT_STATES) + len(SHUTDOWN_CRASHES) + 2)
    assert tables["cold"] == {name: "crash" if "dies" in name else "pass" for name in tables["cold"]}


def test_fork_servers_share_safe_imports_and_repeat_none(project):
    project.write_file("lib/newlib.py", FRAMEWORK)
    project.write_file("t/helper.py", "import newlib, os\nLOADED_BY = os.getpid()")
    project.write_file("t/starter.py", "import newlib, other\nnewlib.start()")
    project.write_file("t/other.py", "import os\nLOADED_BY = os.getpid()")
    report = "print(__name__, newlib.LOADED_BY, helper.LOADED_BY, HERE, file=open('pids', 'a'), flush=True)"
    import_code = "import os, time, helper, newlib\nHERE, NOW = os.getpid(), time.time()\n"
    script = "from absl.testing import absltest\nif __name__ == '__main__':\n    absltest.main()"
    project.write_file(
        "t/test_a.py", import_code + "import starter\n" + TESTS.format(report.replace("helper", "starter.other"))
    )
    count = "print(HERE, file=open('imports', 'a'), flush=True)\n"
    project.write_file("t/test_b.py", import_code + count + TESTS.format(report) + script)
    run = project.run_list("t", "-j1", "--isolation=process", env={"PYTHONPATH": "lib"})
    assert run.status == 0
    files, library, helper, file = zip(*map(str.split, project.read_lines("pids")), strict=True)
    assert files == ("test_a", "test_a", "__main__", "__main__")
    assert len(set(library)) == 1
    assert helper[0] == helper[1] != helper[2] == helper[3]
    assert file[2] == file[3]
    assert "Each test of t/test_a.py imports its file anew, since a thread is running." in run.out + run.err
    project.run_list("t/test_b.py", "-j1", "--isolation=process", env={"PYTHONPATH": "lib"})
    assert project.read_lines("imports")[2:] == project.read_lines("pids")[-1].split()[-1:]


def test_conftest_in_importlib_mode_does_not_prevent_forking(project):
    project.write_file("pytest.ini", "[pytest]\naddopts = --import-mode=importlib")
    project.write_file("conftest.py", "import json")
    write_test_file(
        project, "test_it.py", "import os\nHERE = os.readlink('/proc/self')", "assert int(HERE) == os.getppid()"
    )
    assert list(project.run_list("test_it.py").outcomes.values()) == ["pass", "pass"]


def test_file_that_cannot_be_forked_is_started_ahead(project):
    import_code = "import time\nLOADS = open('loads', 'a+', 1)\nLOADS.write('\\n')"
    write_test_file(
        project, "test_it.py", import_code, "\n        while len(open('loads').read()) < 3: time.sleep(0.01)"
    )
    run = project.run_list("[timeout=30] test_it.py", "--start-ahead=1", "-j1", "--isolation=process")
    assert list(run.outcomes.values()) == ["pass", "pass"]


def test_killed_fork_server_is_replaced(project):
    project.write_file(
        "test_kills.py",
        """
        import os, unittest
        class T(unittest.TestCase):
            def test_a(self): os.kill(os.getppid(), 9)
            def test_b(self): pass
            def test_c(self): self.fail()
        """,
    )
    assert list(project.run_list("test_kills.py", "-j1", "--isolation=process").outcomes.values()) == [
        "pass",
        "pass",
        "fail",
    ]


def test_seed_gives_equal_random_numbers_under_every_isolation(project):
    draw = "print(random.random(), np.random.rand(), hash('a'), file=open('drawn', 'a'), flush=True)"
    write_test_file(project, "test_plain.py", "import random\nimport numpy as np\nrandom.random()", draw)
    write_test_file(project, "test_seeds_itself.py", "import random\nimport numpy as np\nnp.random.seed(0)", draw)
    for mode, seed in (("cold", 5), ("process", 5), ("auto", 5), ("process", 6)):
        assert project.run_list("test_*.py", "-j1", f"--isolation={mode}", f"--seed={seed}").status == 0
    lines = project.read_lines("drawn")
    cold, process, auto, other = (lines[start : start + 4] for start in range(0, 16, 4))
    assert cold == process == auto
    assert cold[0] == cold[1]
    assert not set(cold[0].split()) & set(other[0].split())
    assert cold[2].split()[1] == other[2].split()[1] == "0.5488135039273248"


def test_crash_at_worker_shutdown_is_attributed_to_the_test_that_causes_it(project):
    project.write_file(
        "test_worker.py",
        """
        import atexit, os
        def test_a(): pass
        def test_b(): atexit.register(os.abort)
        def test_c(): assert False
        def test_d(): pass
        """,
    )
    run = project.run_list("test_worker.py", "-j1")
    assert list(run.outcomes.values()) == ["pass", "crash", "fail", "pass"]


def test_only_leading_imports_are_shared(tmp_path):
    def format_shared_imports(text):
        file = tmp_path / "test_it.py"
        file.write_text(text)
        return "; ".join(find_leading_imports(file, inspect_source(file, tmp_path), tmp_path, []))

    (tmp_path / "op_test.py").write_text("import paddle\npaddle.enable_static()\nimport torch")
    assert format_shared_imports(
        '"doc"\nimport sys\nsys.path.append("..")\nimport op_test\nfrom new.sub import a, B'
    ) == (
        "import sys; sys.path.append('..'); import paddle; import op_test; import new; import new.sub; "
        "from new.sub import a"
    )
    assert format_shared_imports("import os\nos.environ['A'] = '1'\nimport torch") == ""
    assert format_shared_imports("import sys\nsys.path.insert(0, 'build')\nimport torch") == ""


CHECKER = """
    #!/bin/sh
    export MARK=$(mktemp -u -p .)
    {} "$@" || exit
    [ ! -e $MARK ] || {{ echo "checker: 1 error"; exit 9; }}
"""


def test_interpreter_wrapper_surrounds_the_process_of_each_test(project):
    project.write_file("python_checker", CHECKER.format(sys.executable))
    project.write_file("th_checker", CHECKER.format(Path(sys.executable).with_name("faultcage-th")))
    write_test_file(
        project, "test_it.py", "import os", "'first' in self.id() and open(os.environ['MARK'], 'w').close()"
    )
    project.write_file(
        "lib.lua",
        """
        local tester, test = torch.Tester(), torch.TestSuite()
        function test.bad() io.open(os.getenv('MARK'), 'w'):close(); tester:assert(true) end
        function test.good() tester:assert(true) end
        lib = {test = function(names) tester:add(test); tester:run(names) end}
        """,
    )
    wrappers = "--python=./python_checker", "--th=./th_checker"
    run = project.run_list(
        "test_it.py\n[lib=lib] bad\n[lib=lib] good", *wrappers, "--devices=cpu", "--isolation=process"
    )
    assert list(run.outcomes.values()) == ["crash", "pass", "crash", "pass"]
    assert sum("checker: 1 error" in " ".join(row.values()) for row in run.rows.values()) == 2


def test_file_that_fails_only_in_a_fork_is_loaded_without_shared_imports(project):
    project.write_file("runtime.py", "import os\nOWNER = os.getpid()")
    for name in "ab":
        write_test_file(project, f"test_{name}.py", "import os, runtime\nassert runtime.OWNER == os.getpid()", "pass")
    assert list(project.run_list("test_*.py").outcomes.values()) == ["pass"] * 4


def test_forking_is_disabled_if_a_test_corrupts_the_imported_state(project):
    write_test_file(project, "test_it.py", "import os\nD = str(os.getpid())\nos.mkdir(D)", "os.rmdir(D)")
    assert list(project.run_list("test_it.py", "-j1", "--isolation=process").outcomes.values()) == ["pass", "pass"]
