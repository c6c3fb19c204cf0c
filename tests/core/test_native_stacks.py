"""The native stacks that a supervisor writes to a log."""

import shutil
import subprocess

import pytest

from faultcage.model.launch import Launch, Step
from faultcage.process.supervisor_client import SupervisorClient
from faultcage.process.unwinding import load_libdw

SOURCE = """
#include <stdlib.h>
#include <unistd.h>
int main(int argument_count, char **arguments) {
    if (argument_count > 1) pause();
    system("while grep -q 'TracerPid:.0' /proc/$PPID/status; do :; done");
    return *(volatile int *)0;
}
"""


@pytest.mark.skipif(not (shutil.which("cc") and load_libdw()), reason="needs a C compiler and libdw")
def test_traced_program_stack_is_logged_at_a_crash_and_at_a_timeout(project):
    program_path = str(project.path / "program")
    subprocess.run(["cc", "-g", "-o", program_path, project.write_file("program.c", SOURCE)], check=True)
    client = SupervisorClient(())

    def run_program(*arguments, timeout):
        launch = Launch((program_path, *arguments), str(project.path), dump_stacks_on_timeout=True, traced=True)
        client.send_step(Step(launch, b"", str(project.path / "log"), timeout))
        return client.receive_exit().output

    try:
        crash_output = run_program(timeout=30)
        timeout_output = run_program("hang", timeout=1)
    finally:
        client.close()
    assert "at SIGSEGV:\n  #0 main at " in crash_output and "program.c:6" in crash_output
    assert "at the time limit:" in timeout_output and "program.c:4" in timeout_output
