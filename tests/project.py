"""A temporary project in which the real command is run as a user would run it."""

import contextlib
import csv
import json
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent
DATA = ROOT / "tests" / "data"
COMMAND = [sys.executable, str(ROOT / "runtests.py")]


@dataclass
class CommandResult:
    status: int
    out: str
    err: str
    #: The rows of the latest run's CSV by test name, in order; empty if there is none.
    rows: dict

    @property
    def outcomes(self):
        return {name: row["outcome"] for name, row in self.rows.items()}


class Project:
    def __init__(self, path):
        self.path = path
        self.latest = path / "results" / "latest"
        self.env = {name: value for name, value in os.environ.items() if not name.endswith("_VISIBLE_DEVICES")}
        self.env |= {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "LUA_PATH": f"./?.lua;{DATA}/?.lua;;",
            "FAULTCAGE_LOCK_DIR": str(path / ".locks"),
            "PROJECT_MARK": str(path),
        }

    def write_file(self, name, text):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        if text.lstrip().startswith("#!"):
            path.chmod(0o755)
        return path

    def start_command(self, *arguments, env=None, **popen_options):
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        options |= {"cwd": self.path, "env": self.env | (env or {})}
        return subprocess.Popen([*COMMAND, *map(str, arguments)], **options | popen_options)

    def wait_for_command(self, process, timeout=180):
        try:
            out, err = process.communicate(timeout=timeout)
        finally:
            process.kill()
        assert "Traceback (most recent call last)" not in (err or ""), err
        return CommandResult(process.returncode, out, err, self.read_rows())

    def run_command(self, *arguments, **popen_options):
        return self.wait_for_command(self.start_command(*arguments, **popen_options))

    def run_list(self, list_text, *arguments, **popen_options):
        """Save `list_text` as `list.txt`, and run it with `arguments`."""
        self.write_file("list.txt", list_text)
        return self.run_command("--list", "list.txt", *arguments, **popen_options)

    def read_rows(self):
        if not (self.latest / "results.csv").exists():
            return {}
        with (self.latest / "results.csv").open(newline="", encoding="utf-8") as file:
            return {row["test"]: row for row in csv.DictReader(file)}

    def read_log(self, name):
        return (self.latest / self.read_rows()[name]["log"]).read_text(errors="replace")

    def read_records(self, record_type):
        records = map(json.loads, (self.latest / "journal.jsonl").read_text().splitlines())
        return [record for record in records if record["record"] == record_type]

    def simulate_reboot(self, process):
        """Kill the driver `process`, and make the newest journal look as if the host had since rebooted."""
        process.kill()
        self.wait_for_command(process)
        journal = max(self.path.glob("results/2*/journal.jsonl"))
        journal.write_text(re.sub(r'"boot":"[^"]*"', '"boot":"before"', journal.read_text()))

    def read_lines(self, name):
        path = self.path / name
        return path.read_text().splitlines() if path.exists() else []

    def find_processes(self):
        """Return the live processes that the command or its tests started."""
        all_processes = psutil.process_iter(["environ"])
        return [
            process
            for process in all_processes
            if (process.info["environ"] or {}).get("PROJECT_MARK") == str(self.path)
        ]

    def kill_processes(self):
        for process in self.find_processes():
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)


def wait_until(condition, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"the condition was still false after {timeout_seconds} s"
        time.sleep(0.01)
