"""Deciding whether a shell test expected one of its commands to crash.

The supervisor observes the crash. The source is read only to excuse it, so a form that is not understood is a crash.
"""

import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import dropwhile

from faultcage.adapters.shell_syntax import Command, parse_commands
from faultcage.model.launch import Argv

#: The words that can come before a command's program.
_PREFIX_WORD = re.compile(r"if|then|elif|else|while|until|do|time|exec|eval|command|[!{()]|\w+\+?=.*", re.S)
_ASSIGNMENT_OR_KEYWORD = re.compile(r"if|then|elif|else|while|until|do|[!{(]|\w+\+?=.*", re.S)
_BLOCK_ENDS = ("}", ")", "fi", "done", "esac")
_SIGNAL_SENDER = re.compile(r"(?:\S*/)?(?:p?kill|killall|timeout)")
_FUNCTION_DEFINITION = re.compile(r"(?<![\w.:-])(?:function +([\w.:-]++)|([\w.:-]++) *\(\))")


class ShellSource:
    """The source of one shell: a test's command, or a script that it runs."""

    def __init__(self, source: str) -> None:
        self._commands = parse_commands(source)
        self._has_pipefail = "pipefail" in source
        self._function_names = {"".join(groups) for groups in _FUNCTION_DEFINITION.findall(source)}

    def sends_signals(self) -> bool:
        """Return True if a command, or the action of a `trap`, runs a program that sends signals."""
        for command in self._commands:
            words = command.words
            if _get_program(command) == "trap":
                words = re.split(r"[\s;&|]+", " ".join(words))
            if any(map(_SIGNAL_SENDER.fullmatch, words)):
                return True
        return False

    def checks_status_of(self, argv: Argv) -> bool:
        """Return True if the source checks the status of each command that best matches `argv`."""
        scores = {command: _score_match(_get_arguments(command), argv) for command in self._commands}
        best_score = max(scores.values(), default=0)
        best_commands = [command for command, score in scores.items() if score == best_score]
        return best_score > 0 and all(map(self._is_status_checked, best_commands))

    def _is_status_checked(self, crashed_command: Command) -> bool:
        """Follow the status of `crashed_command` through the commands that pass it on, until one of them checks it."""
        pending_commands = [crashed_command]
        visited_commands = set()
        while pending_commands:
            command = pending_commands.pop()
            if command in visited_commands:
                continue
            visited_commands.add(command)
            if self._is_checked_directly(command):
                return True
            pending_commands += self._find_status_receivers(command)
        return False

    def _is_checked_directly(self, command: Command) -> bool:
        if command.operator == "&":
            return False
        if command.operator == "|":
            while command.operator == "|" and command.following:
                command = command.following
            following = command.following
            return bool(following and following.reads_pipeline_statuses and not _only_prints(following))
        if command.operator == "||" or _is_negated(command):
            return True
        following = command.following
        if following is None:
            return False
        if command.operator == "&&":
            return _get_program(following) in ("exit", "false", "return")
        if following.words[0] in ("then", "do"):
            return True
        return (following.reads_status or following.reads_pipeline_statuses) and not _only_prints(following)

    def _find_status_receivers(self, command: Command) -> list[Command]:
        """Return the commands whose status is that of `command`, when that fails."""
        following = command.following
        if command.operator == "&":
            return [other for other in self._commands if _get_program(other) == "wait" and _get_arguments(other)[1:]]
        if command.operator == "|" and not self._has_pipefail:
            return []
        if following and command.operator in ("|", "&&"):
            return [following]
        if command.operator == ";;":
            return _find_next_keyword(command, "esac")
        receivers = []
        if command.words[0] == "}":
            receivers += [other for other in self._commands if _get_program(other) in self._function_names]
        if following is None:
            if command.enclosing and all(map(_ASSIGNMENT_OR_KEYWORD.fullmatch, command.enclosing.words)):
                receivers.append(command.enclosing)
        elif following.words[0] in ("else", "elif"):
            receivers += _find_next_keyword(command, "fi")
        elif following.words[0] in _BLOCK_ENDS:
            receivers.append(following)
        return receivers


def _get_arguments(command: Command) -> list[str]:
    """Return the patterns of the program and arguments of `command`."""
    words = command.words
    if "(" in words[1:2]:  # The head of a function definition.
        return []
    return list(dropwhile(_PREFIX_WORD.fullmatch, words))


def _get_program(command: Command) -> str:
    return next(iter(_get_arguments(command)), "")


def _score_match(patterns: Sequence[str], argv: Argv) -> int:
    """Return 0 if a command with the words `patterns` cannot have run `argv`, and more the more of it is literal."""
    if not patterns:
        return 0
    # The interpreter of a script is given the script's whole path.
    arguments = {*argv, *map(os.path.basename, argv), ""}
    if not all(any(fnmatchcase(argument, pattern) for argument in arguments) for pattern in patterns):
        return 0
    return 1 + sum(len(pattern.replace("*", "")) for pattern in patterns)


def _is_negated(command: Command) -> bool:
    """Return True if `command` is in a pipeline that starts with `!`."""
    while command.previous and command.previous.operator == "|":
        command = command.previous
    prefix_length = len(command.words) - len(_get_arguments(command))
    return "!" in command.words[:prefix_length]


def _only_prints(command: Command) -> bool:
    return _get_program(command) in ("echo", "printf") and not (command.has_redirection or command.operator == "|")


def _find_next_keyword(command: Command, keyword: str) -> list[Command]:
    """Return the first command after `command` that starts with `keyword`, if there is one."""
    following = command.following
    while following and following.words[0] != keyword:
        following = following.following
    return [following] if following else []
