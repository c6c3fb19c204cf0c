"""`runtests reproducer TEST -o FILE`."""

import sys
from pathlib import Path

import click

from faultcage.cli.log_command import run_option
from faultcage.cli.options import results_option


@click.command()
@click.argument("name", metavar="TEST")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Where to write the script.  [default: standard output]",
)
@run_option
@results_option
def command(name: str, output: Path | None, run_name: str | None, results: Path) -> int:
    """Write a shell script that runs a test as it was run, with its suite's own command and without this tool.

    It sets the seed and the variables that GPU stacks read, and holds no secret. Its comments give the outcome, the
    device, the versions and the kernel log. TEST is a test's name, or a part of it that no other test has.
    """
    from faultcage.reports.formats.reproducer import render_reproducer
    from faultcage.reports.invocation import find_test

    script = render_reproducer(*find_test(name, run_name, results)).encode(errors="surrogateescape")
    if output is None:
        sys.stdout.buffer.write(script)
        return 0
    output.write_bytes(script)
    if output.is_file():
        mode = output.stat().st_mode
        execute_bits = (mode & 0o444) >> 2  # For each class of users that can read the file.
        output.chmod(mode | execute_bits)
    return 0
