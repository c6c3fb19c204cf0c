import shutil
import subprocess

import pytest

from faultcage.diagnostics.wrapping import wrap_launch
from faultcage.model.launch import Launch
from faultcage.model.settings import RunSettings
from faultcage.plan.earlier_runs import build_resume_settings
from faultcage.util.programs import SHELL


def test_each_test_gets_its_own_wrapper_whose_status_and_output_count(project):
    project.write_file(
        "checker",
        """
        #!/bin/sh
        echo "$1" >> "$PROJECT_MARK/wrapped"; shift
        FOUND=$(mktemp -p "$PROJECT_MARK"); export FOUND
        "$@" || exit
        . "$FOUND"
        """,
    )
    project.write_file(
        "sub/test_ops.py",
        """
        import os, pathlib, unittest
        def find(words):
            pathlib.Path(os.environ["FOUND"]).write_text(words)
        class T(unittest.TestCase):
            def test_a_status(self):
                find("echo checker: write past the end; exit 9")
            def test_b_clean(self):
                find("")
            def test_c_output(self):
                find("echo an illegal memory access was encountered")
        """,
    )
    text = "[dir=sub] sub/test_ops.py\ncommand $ sh -c 'echo exit 9 > $FOUND'"
    finished = project.run_list(text, "--devices=cpu", "--wrap", "./checker 'two words'", "--isolation=bundle")
    assert list(finished.outcomes.values()) == ["crash", "pass", "gpu_fault", "fail"]
    assert "checker: write past the end" in finished.rows["sub/test_ops.py::T::test_a_status"]["reason"]
    assert project.read_lines("wrapped") == ["two words"] * 5  # The first call checks that it propagates a status.


def test_wrapped_run_resumes_with_its_original_options():
    explicit_options = {"wrap": "valgrind", "isolation": "bundle", "start_ahead": 2}
    resumed = build_resume_settings(RunSettings(**explicit_options), explicit_options)
    assert (resumed.isolation, resumed.start_ahead) == ("cold", 0)


@pytest.mark.parametrize(
    ("command", "expected_message"), [("nonesuch -x", "no program nonesuch"), ("env 'a", "quote"), ("true", "exits 0")]
)
def test_invalid_wrapper_is_rejected_before_the_run(project, command, expected_message):
    finished = project.run_list("a $ :", "--devices=cpu", "--wrap", command)
    assert finished.status == 2 and expected_message in finished.err and not project.latest.exists()


@pytest.mark.parametrize(
    ("command", "wrapped_command"),
    [
        ("./t --filter='a b;c' \"$X\" > out 2>&1  # why", "W ./t --filter='a b;c' \"$X\" > out 2>&1  # why"),
        ("set -e; cd build && A=1 B='x y' exec ./t", "set -e; cd build && A=1 B='x y' exec W ./t"),
        ("$FAULTCAGE_PYTHON t.py", "W $FAULTCAGE_PYTHON t.py"),
        *((command, None) for command in ("./a && ./b", "./a | ./b", "./a $(./b)", "exit 1", "time ./t", "A=/x")),
    ],
)
def test_wrapper_is_applied_to_the_program_instead_of_its_shell(command, wrapped_command):
    expected = (SHELL, "-c", wrapped_command) if wrapped_command else ("W", SHELL, "-c", command)
    assert wrap_launch(Launch((SHELL, "-c", command), "."), ["W"]).argv == expected


@pytest.mark.skipif(not (shutil.which("valgrind") and shutil.which("cc")), reason="needs valgrind and a compiler")
def test_valgrind_error_fails_a_test_that_exits_0(project):
    project.write_file(
        "t.c", "#include <stdlib.h>\nint main(int n, char **v) { ((char *)malloc(2))[n] = 1; return 0; }"
    )
    subprocess.run(["cc", "-g", "t.c", "-o", "t"], cwd=project.path, check=True)
    finished = project.run_list("good $ ./t\nbad $ ./t 'one more'", "--devices=cpu", "--wrap=valgrind")
    assert finished.outcomes == {"good": "pass", "bad": "crash"}
    assert "Invalid write of size 1 in main (t.c:2)" in finished.rows["bad"]["reason"]
