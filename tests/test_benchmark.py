"""The speed benchmark injects faults, and judges each runner's outcomes against them."""

import json
import subprocess
import sys
from pathlib import Path

SPEED_SCRIPT = Path(__file__).resolve().parent.parent / "benchmarks" / "speed.py"
SUITE_SOURCE = """\
import pytest

@pytest.mark.parametrize("index", range(6))
def test_passes(index): pass

def test_skips(): pytest.skip()
"""


def test_only_plain_pytest_has_wrong_outcomes_in_the_young_port_scenario(tmp_path):
    suite_path = tmp_path / "test_suite.py"
    suite_path.write_text(SUITE_SOURCE)
    selection = ["--scenarios", "young-port", "--imports", "opens-device", "--runners", "faultcage", "pytest"]
    command = [sys.executable, SPEED_SCRIPT, f"--suite={suite_path}", f"--output-directory={tmp_path}", *selection]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

    faultcage_row, pytest_row = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert (faultcage_row["finished_count"], faultcage_row["exit_status"]) == (7, 1)
    assert faultcage_row["wrong_outcomes"] == {}
    # The injected sticky error fails every later test of the pytest process.
    assert pytest_row["wrong_outcomes"]["test_suite.py::test_skips"] == ["skip", "fail"]
    assert "0 of 7" in (tmp_path / "results.md").read_text()
