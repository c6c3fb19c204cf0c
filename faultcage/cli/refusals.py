"""Invalidating `latest` when the command line of a run or a merge cannot be parsed."""

from pathlib import Path

import click

from faultcage.cli.options import add_setting_options, results_option
from faultcage.util.errors import SetupError


class RunCreatingCommand(click.Command):
    """A command that creates a run. A usage error refuses that run, so it invalidates `latest` too."""

    def parse_args(self, context: click.Context, arguments: list[str]) -> list[str]:
        # The parser consumes `arguments`.
        original_arguments = list(arguments)
        try:
            return super().parse_args(context, arguments)
        except (click.UsageError, SetupError) as error:
            if "--dry-run" not in original_arguments:
                from faultcage.results.store import mark_refused

                error_message = str(error)
                if isinstance(error, click.UsageError):
                    error_message = error.format_message()
                mark_refused(_parse_results_directory(original_arguments), error_message)
            raise


@click.command(add_help_option=False, context_settings={"ignore_unknown_options": True, "allow_extra_args": True})
@add_setting_options(["project"], results_option)
def _parse_results_options(**_options: object) -> None:
    """Declare only the options that select the results directory, so that no other option can stop the parser."""


def _parse_results_directory(arguments: list[str]) -> Path:
    """Return the results directory that `arguments` select, even if they are invalid otherwise."""
    context = _parse_results_options.make_context(None, arguments, resilient_parsing=True)
    results = context.params.get("results")
    if isinstance(results, Path):
        return results
    return Path("results")
