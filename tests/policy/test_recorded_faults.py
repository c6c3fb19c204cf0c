"""The kernel log of a real H100, on which 25 processes faulted beside 51 healthy ones, through the dispatcher."""

import json
from pathlib import Path

import pytest
from project import DATA

from faultcage.devices.kernel_events import FaultParser
from faultcage.devices.signatures import Signatures
from faultcage.model.launch import ProcessExit
from faultcage.model.outcomes import Cause, Outcome
from faultcage.model.records import Plan, Result, RunHeader, Test
from faultcage.model.settings import RunSettings
from faultcage.policy import messages as m
from faultcage.policy.dispatcher import Dispatcher
from faultcage.results.rows import build_rows
from faultcage.state.run_state import RunState

TRACE = [json.loads(line) for line in (DATA / "xid-trace.jsonl").read_text().splitlines()]
PROCESSES = [row for row in TRACE if row["type"] == "process"]


@pytest.mark.parametrize("swallowed", [False, True], ids=["errors has_visible_error", "errors swallowed"])
def test_each_recorded_fault_is_attributed_to_its_process_without_a_rerun(swallowed):
    run = RunState(Path(), RunHeader(0, "", "", "", RunSettings()))
    run.apply_records(Plan([Test(str(process["pid"]), "shell", "") for process in PROCESSES]))
    dispatcher = Dispatcher(run, [m.HostSpec("h", 64, (m.DeviceSpec("0", 64),), has_kernel_log=True)])
    parser, commands = FaultParser(Signatures.load_files([])), {}
    timed_rows = [(row[key], key, row) for row in TRACE for key in ("start", "end", "seen") if key in row]
    for now, event_type, row in sorted(timed_rows, key=lambda timed_row: timed_row[0]):
        if event_type == "start":
            item = m.ScheduledTest(run.planned_tests[PROCESSES.index(row)], m.ResourceRequirements())
            commands[row["pid"]] = dispatcher.handle_event(m.Submit([item]), now)[-1]
        elif event_type == "end":
            has_visible_error = row["error"] and not swallowed
            result = Result(Outcome.GPU_FAULT, Cause.KERNEL_ERROR) if has_visible_error else Result(Outcome.PASS)
            process_exit = ProcessExit(exit_code=0, pid=row["pid"])
            dispatcher.handle_event(m.StepFinished("h", commands[row["pid"]].slot, [result], result, process_exit), now)
        for fault in parser.parse_lines([row["text"]]) if row["type"] == "kmsg" else ():
            result = Result(Outcome.GPU_FAULT, fault.cause, kernel_log_lines=fault.text)
            attempts = (commands[fault.pid].starts[0].id,) if fault.pid else ()
            line = m.KernelFaultLogged(
                "h", ("0",), result, 0, fault.pid, attempts, (), bool(fault.pid), fault.is_detail
            )
            dispatcher.handle_event(line, now)
    assert not any(isinstance(action, m.RunTests) for action in dispatcher.handle_event(m.Conclude(), now + 1))
    expected_outcomes = {str(process["pid"]): "gpu_fault" if process["error"] else "pass" for process in PROCESSES}
    assert {row.test: row.outcome for row in build_rows(run)} == expected_outcomes
