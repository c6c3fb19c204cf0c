"""`runtests completion SHELL`, and the completions that its script requests."""

import contextlib
import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

import click
from click.shell_completion import CompletionItem, ShellComplete, get_completion_class, split_arg_string

from faultcage.cli import COMPLETION_VARIABLE, SUBCOMMANDS, load_subcommand, split_subcommand
from faultcage.util.errors import SetupError

_SHELLS = ("bash", "zsh", "fish")


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("shell", type=click.Choice(_SHELLS))
def command(shell: str) -> int:
    """Print the script that completes commands, options, lists, paths and the tests of the latest run.

    \b
    bash: add to ~/.bashrc   eval "$(runtests completion bash)"
    zsh:  add to ~/.zshrc    eval "$(runtests completion zsh)"
    fish: run once           runtests completion fish > ~/.config/fish/completions/runtests.fish
    """
    if shell == "bash":
        # click's script for bash splits a name at each colon, and drops backslashes.
        click.echo(f"complete -o nospace -C '{COMPLETION_VARIABLE}=bash_complete runtests' runtests")
    else:
        click.echo(_create_completer(shell, command).source())
    return 0


def _create_completer(shell: str, target_command: click.Command) -> ShellComplete:
    """Return click's completer of `target_command` for `shell`."""
    completer_class = get_completion_class(shell)
    if shell not in _SHELLS or not completer_class:
        raise SetupError(f"{COMPLETION_VARIABLE} is set, but not by the script of runtests completion. Unset it.")
    return completer_class(target_command, {}, "runtests", COMPLETION_VARIABLE)


def print_completions(request: str) -> None:
    """Print the completions in the format of the shell that `request`, such as `zsh_complete`, names."""
    shell = request.removesuffix("_complete")
    if shell == "bash":
        arguments, prefix = _parse_bash_line()
    else:
        arguments, prefix = _create_completer(shell, command).get_completion_args()
    subcommand_name, subcommand_arguments = split_subcommand(arguments)
    completer = _create_completer(shell, load_subcommand(subcommand_name))

    items = []
    if not arguments:
        items = [CompletionItem(name, help=text) for name, text in SUBCOMMANDS.items() if name.startswith(prefix)]
    click_items = completer.get_completions(subcommand_arguments, prefix)
    items += click_items
    expects_name = not click_items and not prefix.startswith("-")
    expects_path = click_items and click_items[0].type != "plain"
    if expects_name or expects_path:
        items = [item for item in items if item.type == "plain"]
        with contextlib.suppress(SetupError, OSError):
            names = _iterate_names(prefix, _find_pending_option(completer.cli, arguments))
            items += map(CompletionItem, dict.fromkeys(names))
    for item in items:
        if shell == "bash":
            click.echo(_format_bash_completion(item.value, prefix))
        else:
            click.echo(completer.format_completion(item))


def _parse_bash_line() -> tuple[list[str], str]:
    """Return the complete arguments before the cursor, and the prefix of the argument at the cursor."""
    line = os.environ.get("COMP_LINE", "")[: int(os.environ.get("COMP_POINT", 0))]
    # The appended character keeps an empty last argument.
    *tokens, last_token = split_arg_string(f"{line}.")
    return tokens[1:], last_token.removesuffix(".")


def _format_bash_completion(completion: str, prefix: str) -> str:
    """Quote `completion` for bash, which replaces only the part of `prefix` after its last colon or equals sign."""
    replacement = completion.removeprefix(re.sub("[^:=]*$", "", prefix))
    quoted_replacement = re.sub(r"[^\w/.:=,+@-]", r"\\\g<0>", replacement)
    if completion.endswith(("/", "::", ".py")):
        return quoted_replacement  # The name of a directory, file or class can be continued.
    return quoted_replacement + " "


def _find_pending_option(target_command: click.Command, arguments: list[str]) -> str:
    """Return the last of `arguments` if it is an option of `target_command` that takes a value, or an empty string."""
    for option in target_command.params:
        if arguments and isinstance(option, click.Option) and not option.is_flag and arguments[-1] in option.opts:
            return arguments[-1]
    return ""


def _iterate_names(prefix: str, pending_option: str) -> Iterator[str]:
    """Yield the paths that start with `prefix`, then the lists or tests, depending on `pending_option`."""
    from faultcage.lists.files import list_names
    from faultcage.plan.project import find_project

    for path in sorted(glob.glob(f"{glob.escape(prefix)}*")):
        if os.path.isdir(path):
            yield f"{path}/"
        else:
            yield path
    project = find_project()
    if pending_option == "--list":
        yield from (name for name in list_names(project.root) if name.startswith(prefix))
    elif not pending_option:
        yield from _iterate_test_names(prefix, project.root, project.results)


def _iterate_test_names(prefix: str, project_root: Path, results_directory: Path) -> Iterator[str]:
    """Yield each test name of the latest run that starts with `prefix`, up to its next `/` or `::`."""
    from faultcage.results.journal import read_run
    from faultcage.results.store import find_run

    subdirectory = ""
    if Path.cwd() != project_root:
        subdirectory = f"{Path.cwd().relative_to(project_root)}/"
    for test in read_run(find_run(None, results_directory)).tests:
        name = test.name.removeprefix(subdirectory)
        if name.startswith(prefix) and name.isprintable():
            component_and_separator = re.split("(/|::)", name.removeprefix(prefix), maxsplit=1)[:2]
            yield prefix + "".join(component_and_separator)
