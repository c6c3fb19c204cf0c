"""The names that the messages of a Python harness have on its channel."""

import json
import os
import subprocess
import sys
from pathlib import Path

from faultcage import agent
from faultcage.agent import protocol
from faultcage.agent.job import Job

TESTS = """
    import pytest
    @pytest.fixture(scope="module")
    def leaks():
        yield
        raise KeyError("leak")
    def test_first(leaks): pass
    def test_second(leaks): pass
"""


def exchange_messages(project, commands):
    """Send `commands` to a harness for `test_it.py` in `project`, and return its exit code and its messages."""
    file = str(project.write_file("test_it.py", TESTS))
    project.write_file("commands", "".join(json.dumps(command) + "\n" for command in commands))
    job = Job("test", [str(project.path)], [], pytest_anchor=file, file=file, module="test_it")
    variables = {"FAULTCAGE_CHANNEL": "commands replies", "FAULTCAGE_SEED": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    argv = [sys.executable, Path(agent.__file__).with_name("start.py"), job.to_json()]
    process = subprocess.run(argv, cwd=project.path, env=os.environ | variables, capture_output=True)
    return process.returncode, list(map(json.loads, project.read_lines("replies")))


def build_command(project, test_id, next_test_id):
    file = str(project.path / "test_it.py")
    location = protocol.TestLocation(file, test_id)
    next_location = next_test_id and protocol.TestLocation(file, next_test_id)
    return protocol.Command(location, next_location, "test_it").to_message()


def test_listing_has_the_declared_names(project):
    _, (greeting, listing) = exchange_messages(project, [{"list": True}])
    assert greeting == {"ready": True}
    assert listing.keys() >= {
        *("tests", "deselected", "marks", "places", "pytest", "homes"),
        *("identities", "unidentified", "random_state", "shared", "versions"),
    }


def test_commands_and_replies_have_the_declared_names(project):
    commands = [build_command(project, "test_first", "test_second"), build_command(project, "test_second", None)]
    location_names = {"file", "test", "identity", "suite_run"}
    assert commands[0]["next"].keys() == location_names
    assert commands[0].keys() >= {*location_names, "next", "module", "place", "suite_run_count", "accelerated"}
    _, (_, first_reply, interim_message, second_reply) = exchange_messages(project, commands)
    assert first_reply.items() >= {"outcome": "pass", "message": "", "unreached": False, "synchronised": False}.items()
    assert "python" in first_reply["versions"]
    assert interim_message["interim_failure"]["message"] == "teardown: KeyError: 'leak'"
    assert second_reply.items() >= {"outcome": "error", "unreached": True, "scope_teardown_failed": True}.items()


def test_worker_that_is_stopped_before_its_next_test_fails_if_the_teardown_does(project):
    exit_code, messages = exchange_messages(project, [build_command(project, "test_first", "test_second")])
    assert messages[1]["outcome"] == "pass"
    assert (exit_code, messages[2]["interim_failure"]["message"]) == (1, "teardown: KeyError: 'leak'")
