"""Time the grouping of many failures, each with a traceback in its log."""

import argparse
import random
import string
import tempfile
import time
from pathlib import Path

from faultcage.model.outcomes import Outcome
from faultcage.model.records import AttemptFinished, AttemptStarted, Plan, Result, RunHeader, Test
from faultcage.model.settings import RunSettings
from faultcage.results.table import build_result_table
from faultcage.state.run_state import RunState

STACK_FRAME = (
    '  File "/venv/lib/site-packages/framework/_src/dispatch.py", line 412, in bind\n    return self.call(*args)\n'
)
MESSAGE_TEMPLATES = {
    "five causes": (
        "RuntimeError: \"{operator}_xpu\" not implemented for 'BFloat16'",
        "RuntimeError: \"{operator}_xpu\" not implemented for 'Float8_e4m3fn'",
        "NotImplementedError: xpu has no kernel for {operator} with shape ({number}, 3)",
        "AssertionError: Tensor-likes are not close!\n\nMismatched elements: {number} / 100000",
        "RuntimeError: buffer {number:#x} of /tmp/run-{number}/weights.bin is not aligned to 256 bytes",
    ),
    "all different": ("RuntimeError: {random_text}",),
}


def create_failed_run(run_directory: Path, templates: tuple[str, ...], failure_count: int) -> RunState:
    """Return a run of `failure_count` failures with messages from `templates`, and write logs to `run_directory`."""
    generator = random.Random(1)
    tokens = ["".join(generator.choices(string.ascii_lowercase, k=7)) for _ in range(500)]
    operators = generator.choices(tokens, k=failure_count)
    tests = [Test(f"test_ops.py::test_{name}[{index}]", "python", name) for index, name in enumerate(operators)]
    run = RunState(run_directory, RunHeader(0, "/", "/list.txt", "", RunSettings()))
    run.apply_records(Plan(tests))
    for index, operator in enumerate(operators):
        number = generator.randrange(10**6)
        random_text = " ".join(generator.choices(tokens, k=12))
        message = generator.choice(templates).format(operator=operator, number=number, random_text=random_text)
        log_name = f"{index}.log"
        (run_directory / log_name).write_text(f"Traceback (most recent call last):\n{STACK_FRAME * 20}{message}\n")
        result = Result(Outcome.ERROR, message=" ".join(message.split()), log_path=log_name)
        run.apply_records(AttemptStarted(index, index, 0, "host", "0", "fork", log_name))
        run.apply_records(AttemptFinished(index, 1, result))
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--failures", type=int, default=50_000)
    failure_count = parser.parse_args().failures
    for name, templates in MESSAGE_TEMPLATES.items():
        with tempfile.TemporaryDirectory() as run_directory:
            run = create_failed_run(Path(run_directory), templates, failure_count)
            start_time = time.perf_counter()
            start_cpu_time = time.process_time()
            groups = build_result_table(run).groups
            times = f"{time.perf_counter() - start_time:.1f} s, CPU {time.process_time() - start_cpu_time:.1f} s"
            print(f"{name}: {failure_count} failures in {len(groups)} groups, {times}")


if __name__ == "__main__":
    main()
