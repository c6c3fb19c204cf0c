"""Running a test under NVIDIA's Compute Sanitizer, and parsing the sanitizer's output."""

import os
import re
import sys
from functools import cache
from typing import NamedTuple

from faultcage.diagnostics.kernel_names import shorten_function_name
from faultcage.diagnostics.python_startup import add_startup_module
from faultcage.diagnostics.wrapping import wrap_launch
from faultcage.model.launch import Launch, ProcessExit
from faultcage.util.errors import SetupError
from faultcage.util.programs import find_program
from faultcage.util.text import format_count, strip_ansi_escapes

#: In a framework's memory pool, a write past one tensor lands in memory that the sanitizer considers valid.
_NO_POOL_ENVIRONMENT = {
    "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",
    "XLA_PYTHON_CLIENT_ALLOCATOR": "platform",
    "TF_GPU_ALLOCATOR": "cuda_malloc",
    "FLAGS_use_system_allocator": "1",
    "THC_CACHING_ALLOCATOR": "0",
    "NO_CUPY_POOL": "1",  # startup/sitecustomize.py reads it. The embedded th allocates through CuPy.
}

_SLOWDOWN_FACTOR = 10
_RACECHECK_SLOWDOWN_FACTOR = 50
_STARTUP_SECONDS = 30
_BANNER = "COMPUTE-SANITIZER"
_STATUS_PREFIX = "The test ended with status "
#: The sanitizer exits with 255 for a test that never used CUDA, and may exit with 0 for one that crashed. This
#: program runs between the two, and prints the test's exit status.
_STATUS_PRINTER = (
    "import subprocess, sys; status = subprocess.call(sys.argv[1:], close_fds=False); "
    f"print('========= {_STATUS_PREFIX}%d' % status); sys.exit(status if status >= 0 else 128 - status)"
)
_STATUS_LINE = re.compile(rf"{_STATUS_PREFIX}(-?\d+)")
#: It may follow a line that the test did not end. A line that ends in = is a test runner's separator.
_SANITIZER_LINE = re.compile(r"(?:(?<!=)={9} (.*)(?<!==)|^={9})$\n?", re.M)
_LOCATION = re.compile(r"(?:^ +at |Device Frame: ?|access at |Thread \(.*?\) at )(.+?)(?: \[\d+ hazards?\])?$")
_FRAME = re.compile(
    r"(?P<function>.+?)[+:]0x\w+(?: in (?P<source>.+))?"
    r"|0x\w+ in (?:(?P<old_source>\S+?:\d+):)?(?P<old_function>.+)"  # before CUDA 12.2
)
#: A message that the sanitizer checked nothing, or not everything. Some are warnings that its summary does not count.
_TOOL_ERROR = re.compile(r"Internal Sanitizer|(?:Error|Fatal|Warning): |\S.* (?:will be|are) disabled", re.I)
#: These are about how the test exited, or about a check that is not requested.
_HARMLESS_TOOL_ERROR = re.compile(r"Target application|process didn't terminate|couldn't find exit code|Leakcheck")
_SUMMARY = re.compile(r"(?:ERROR|RACECHECK) SUMMARY: (\d[\d,]*)")


class SanitizerReport(NamedTuple):
    """One error that the sanitizer found in the test."""

    #: For example, `Invalid __global__ write of size 4 bytes`.
    error_type: str
    kernel_name: str = ""
    #: The file and line, for code that was built with `-lineinfo`.
    source_location: str = ""
    #: Where the address lies relative to the nearest allocation.
    detail: str = ""

    def __str__(self) -> str:
        message = self.error_type
        if self.kernel_name:
            message += f" in {self.kernel_name}"
        if self.source_location:
            message += f" at {self.source_location}"
        if self.detail:
            message += f": {self.detail}"
        return message


class SanitizedExit(NamedTuple):
    #: With the test's own exit status and output, as without the sanitizer.
    process_exit: ProcessExit
    reports: list[SanitizerReport]
    #: Why the test was not fully checked; empty if it was.
    tool_error: str


@cache
def find_sanitizer() -> str:
    """Return the path of `compute-sanitizer`. Raise SetupError if it is not installed."""
    cuda_roots = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda")
    for prefix in ("", *(f"{root}/bin/" for root in cuda_roots if root)):
        if path := find_program(f"{prefix}compute-sanitizer"):
            return path
    raise SetupError("--sanitize needs compute-sanitizer, from the CUDA toolkit. Put it on PATH, or set CUDA_HOME.")


def build_sanitizer_options(tool: str) -> list[str]:
    """Return the sanitizer's command-line options for the checker `tool`."""
    options = ["--tool", tool, "--target-processes", "all", "--error-exitcode", "86"]
    # Frameworks provoke API errors and handle them, and may load for a long time before their first CUDA call.
    options += ["--report-api-errors", "no", "--launch-timeout", "0"]
    # By default only ten sanitizers can run at once on a machine.
    options += ["--max-connections", "1000"]
    if tool == "memcheck":
        # Without padding, a write past one allocation can land in the next.
        options += ["--padding", "32"]
    return options


def disable_memory_pools(launch: Launch) -> Launch:
    """Return `launch` with the frameworks' device memory pools disabled."""
    return add_startup_module(launch._replace(env=(*launch.env, *_NO_POOL_ENVIRONMENT.items())))


def build_sanitized_launch(launch: Launch, tool: str) -> Launch:
    """Return `launch` under the sanitizer's checker `tool`."""
    launch = launch._replace(argv=(sys.executable, "-I", "-S", "-c", _STATUS_PRINTER, *launch.argv))
    return wrap_launch(disable_memory_pools(launch), [find_sanitizer(), *build_sanitizer_options(tool)])


def scale_timeout(timeout_seconds: float, tool: str) -> float:
    """Return `timeout_seconds` extended for the overhead of the checker `tool`."""
    if tool == "racecheck":
        return timeout_seconds * _RACECHECK_SLOWDOWN_FACTOR + _STARTUP_SECONDS
    return timeout_seconds * _SLOWDOWN_FACTOR + _STARTUP_SECONDS


def has_banner(output: str) -> bool:
    """Return True if `output` shows that the sanitizer started."""
    return f"========= {_BANNER}" in output


def parse_output(output: str) -> tuple[list[SanitizerReport], str]:
    """Return the sanitizer's reports in `output`, and why it did not fully check the test, if it did not."""
    if "=========" not in output:
        return [], ""
    sanitizer_lines, _ = _split_output(output)
    return _parse_lines(sanitizer_lines)


def parse_sanitized_exit(process_exit: ProcessExit) -> SanitizedExit:
    """Separate the sanitizer's part from `process_exit`, the exit of a `build_sanitized_launch` process."""
    lines, test_output = _split_output(process_exit.output)
    reports, tool_error = _parse_lines(lines)
    process_exit = process_exit._replace(output=test_output)
    if process_exit.is_running or process_exit.exit_code is None:
        return SanitizedExit(process_exit, reports, tool_error)

    statuses = [int(match[1]) for line in lines if (match := _STATUS_LINE.fullmatch(line))]
    has_finished = any(_SUMMARY.match(line) or "terminated before first instrumented" in line for line in lines)
    if statuses:
        process_exit = process_exit.with_return_code(statuses[-1])
    if not (statuses and has_finished):
        first_message = next((line for line in lines if line != _BANNER and not line.startswith(_STATUS_PREFIX)), "")
        tool_error = tool_error or first_message or "it stopped early"
    return SanitizedExit(process_exit, reports, tool_error)


def _split_output(output: str) -> tuple[list[str], str]:
    """Return the sanitizer's lines in `output` without their prefix, and the rest of `output`."""
    parts = _SANITIZER_LINE.split(output.replace("\r\n", "\n"))
    sanitizer_lines = [strip_ansi_escapes(line or "").rstrip() for line in parts[1::2]]
    return sanitizer_lines, "".join(parts[::2])


def _parse_lines(lines: list[str]) -> tuple[list[SanitizerReport], str]:
    """Return the reports in the sanitizer's `lines`, and its first error of its own."""
    reports = []
    tool_error = ""
    for block in _group_blocks(lines):
        heading = block[0]
        if report := _parse_report(block):
            reports.append(report)
        elif _TOOL_ERROR.match(heading) and not _HARMLESS_TOOL_ERROR.search(heading):
            tool_error = tool_error or heading
    summary_counts = [int(match[1].replace(",", "")) for line in lines if (match := _SUMMARY.match(line))]
    error_count = max(summary_counts, default=0)
    api_error_count = sum(line.startswith(("Program hit", "CUDA API")) for line in lines)
    # The count includes tool errors and handled API errors. Any others are in a format that is not recognized.
    if not (reports or tool_error) and error_count > api_error_count:
        reports = [SanitizerReport(f"Compute Sanitizer counted {format_count(error_count, 'error')}")]
    return reports, tool_error


def _group_blocks(lines: list[str]) -> list[list[str]]:
    """Group each heading in `lines` with the indented lines below it."""
    blocks: list[list[str]] = []
    for line in lines:
        if not line.startswith((" ", _STATUS_PREFIX)):
            blocks.append([line])
        elif blocks:
            blocks[-1].append(line)
    return blocks


def _parse_report(block: list[str]) -> SanitizerReport | None:
    """Return the error that `block` reports about the test, or None if it is another message."""
    heading = block[0]
    locations = [match[1] for line in block if (match := _LOCATION.search(line))]
    if not (locations or heading.startswith(("Host API", "Leaked"))):
        return None
    error_type = re.sub(r"^(?:Error|Warning): | at .*", "", heading, flags=re.I).removesuffix(".")
    # The frames go from the faulting line outwards to the kernel.
    frames = [frame for text in locations if (frame := _FRAME.fullmatch(text)) and "__assertfail" not in text]
    kernel_name = ""
    if frames:
        kernel_name = shorten_function_name(frames[-1]["function"] or frames[-1]["old_function"])
    source_location = next(filter(None, (frame["source"] or frame["old_source"] for frame in frames)), "")
    details = (line.strip() for line in block[1:] if re.match(r" +(?:Access to|Address|and) ", line))
    return SanitizerReport(error_type, kernel_name, source_location, " ".join(details))
