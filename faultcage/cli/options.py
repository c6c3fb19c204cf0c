"""Options that several commands share. Those of a run are generated from the fields of `RunSettings`."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

from faultcage.model import values
from faultcage.model.settings import (
    OPTIONS,
    Trait,
    format_long_option,
    format_option_value,
    get_default,
)

type Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def _resolve_results_directory(context: click.Context, _option: click.Parameter, directory: Path | None) -> Path:
    """Return `directory`, the value of `--results`, or else the project's results directory."""
    from faultcage.plan.project import find_project

    return directory or find_project(context.params.get("project") is not False).results


results_option = click.option(
    "--results",
    type=click.Path(file_okay=False, path_type=Path),
    callback=_resolve_results_directory,
    metavar="DIR",
    help="The directory that holds the runs.  [default: results, in the project's root]",
)


def parse_duration_option(_context: click.Context, _option: click.Parameter, text: str | None) -> float | None:
    """Convert the duration `text` to seconds. This is a click callback."""
    if text is None:
        return None
    try:
        return values.parse_seconds(text)
    except ValueError as error:
        raise click.BadParameter(f"it {error}.") from None


def _build_click_option(name: str) -> Decorator:
    """Create the click option for the setting `name`. It has no default, so that an explicit value is detectable."""
    option = OPTIONS[name]
    long_option = format_long_option(name)
    if not option.metavar:
        # Flags are parsed first, because --no-project affects the default of --results.
        return click.option(f"{long_option}/--no-{long_option[2:]}", default=None, is_eager=True, help=option.help)
    default = get_default(name)
    help_text = option.help
    if default_text := option.default_text or (default and format_option_value(default)):
        help_text += f"  [default: {default_text}]"
    choices = [choice for choice in option.metavar.split("|") if choice.islower()]
    return click.option(
        *filter(None, (option.short, long_option)),
        metavar=option.metavar,
        multiple=default == (),
        shell_complete=lambda _context, _option, prefix: [choice for choice in choices if choice.startswith(prefix)],
        help=help_text,
    )


def add_setting_options(names: Iterable[str], *extra_options: Decorator) -> Decorator:
    """Return a decorator that adds the settings `names` and `extra_options` to a command."""
    options = [*map(_build_click_option, names), *extra_options]

    def add_options(function: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            function = option(function)
        return function

    return add_options


add_execution_options = add_setting_options(
    [name for name, option in OPTIONS.items() if Trait.RUN_ONLY not in option.traits], results_option
)
add_all_options = add_setting_options(OPTIONS, results_option)


def get_explicit_options(options: dict[str, Any]) -> dict[str, Any]:
    """Validate and return those of a command's parsed `options` that the user specified."""
    from faultcage.plan.project import normalize_explicit_options

    return normalize_explicit_options({name: value for name, value in options.items() if value not in (None, ())})
