"""An exception in a supervisor or a fork server is no test's crash."""

import pytest

BREAKS_SUPERVISOR = """
import os
if "FAULTCAGE_SUPERVISOR" in os.environ:
    def fail(*arguments, **options):
        raise KeyError("injected")
    os.{function_name} = fail
"""


@pytest.mark.parametrize("function_name", ["posix_spawn", "set_inheritable = os.fdopen"], ids=["step", "start-up"])
def test_supervisor_exception_stops_the_run_and_is_shown(project, function_name):
    project.write_file("site/sitecustomize.py", BREAKS_SUPERVISOR.format(function_name=function_name))
    project.write_file("list.txt", "a $ true")
    driver = project.start_command(
        "--list", "list.txt", "--devices=cpu", env={"PYTHONPATH": str(project.path / "site")}
    )
    error_output = driver.communicate(timeout=60)[1]
    assert driver.returncode == 2
    assert "A supervisor process" in error_output and "KeyError: 'injected'" in error_output
    assert [row["outcome"] for row in project.read_rows().values()] == ["not_run"]
    assert project.run_command("--resume").outcomes == {"a": "pass"}


def test_tests_start_cold_when_the_fork_server_cannot_fork(project):
    source = """
        import sys
        def refuse_fork(event, arguments):
            if event == "os.fork":
                raise RuntimeError("no fork")
        sys.addaudithook(refuse_fork)
        def test_one(): pass
        def test_two(): pass
        """
    project.write_file("test_no_fork.py", source)
    finished = project.run_list("test_no_fork.py", "--devices=cpu", "--isolation=process")
    assert list(finished.outcomes.values()) == ["pass", "pass"]
