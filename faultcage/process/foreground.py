"""Running one process on the user's own terminal, with no supervisor and no time limit."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from functools import partial

from faultcage.agent.channel import CHANNEL_VARIABLE, READY
from faultcage.agent.forks import adopt_orphans
from faultcage.model.launch import Launch, ProcessExit
from faultcage.process import tree


def run_in_foreground(launch: Launch, command: bytes) -> ProcessExit:
    """Run `launch`, send `command` to its harness if it has one, and terminate whatever it leaves running.

    The exit has no output, since that went to the terminal.
    """
    with contextlib.ExitStack() as stack:
        # A file and not a pipe, so that the command is there again when a debugger restarts the process.
        command_file = stack.enter_context(tempfile.TemporaryFile(buffering=0))
        command_file.write(command + b"\n\n")
        reply_read_fd, reply_write_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        stack.callback(os.close, reply_write_fd)
        replies = stack.enter_context(open(reply_read_fd, "rb"))
        env: dict[str, str | None] = {**os.environ, "TEST_TMPDIR": stack.enter_context(tempfile.TemporaryDirectory())}
        env |= launch.env
        if launch.uses_harness:
            env[CHANNEL_VARIABLE] = " ".join(
                f"/proc/{os.getpid()}/fd/{fd}" for fd in (command_file.fileno(), reply_write_fd)
            )

        # Ctrl-C and Ctrl-\ belong to the debugger. An ignored signal would be inherited, and a handler is not.
        for signal_number in (signal.SIGINT, signal.SIGQUIT):
            stack.callback(signal.signal, signal_number, signal.signal(signal_number, lambda *_: None))
        adopt_orphans()
        stack.callback(tree.terminate_processes, partial(tree.find_descendants, ()), tree.GRACE_SECONDS)
        start_time = time.monotonic()
        defined_variables = {name: value for name, value in env.items() if value is not None}
        exit_code = subprocess.Popen(launch.argv, cwd=launch.cwd, env=defined_variables).wait()
        duration = time.monotonic() - start_time
        messages = [json.loads(line) for line in (replies.read() or b"").decode(errors="replace").split("\n")[:-1]]

    is_ready = READY in messages
    reply = None
    if messages and "outcome" in messages[-1]:
        reply = messages[-1]
    return ProcessExit(reply, ready=is_ready, duration=duration).with_return_code(exit_code)
