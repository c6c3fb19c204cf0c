"""A supervisor's event loop, which starts its processes, reads from them and terminates them."""

import contextlib
import json
import os
import select
import shutil
import signal
import time
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any

from faultcage.agent.channel import CHANNEL_VARIABLE
from faultcage.agent.crash_dumps import CRASH_PIPE_VARIABLE
from faultcage.agent.forks import adopt_orphans, reap_children
from faultcage.agent.peak_memory import reset_peak_memory
from faultcage.model.launch import Argv, Launch
from faultcage.process import tree
from faultcage.process.child import PIPE_CAPACITY, Child
from faultcage.process.crash_pipe import CrashPipe
from faultcage.process.process_group import create_process_group, release_process_group
from faultcage.process.python_path import add_startup_module
from faultcage.process.signals import STOP_SIGNALS
from faultcage.process.terminal import Capture, Terminal
from faultcage.util.programs import SHELL

if TYPE_CHECKING:
    from faultcage.process.shell_tracing import ShellTracer
    from faultcage.process.tracing import StackTracer

type _FileActions = Sequence[tuple[Any, ...]]

_RESETTABLE_SIGNALS = frozenset(range(1, 32)) - {signal.SIGKILL, signal.SIGSTOP}
_MAX_POLL_SECONDS = 60
#: Bounds `drain_events`, since a process may still be writing.
_MAX_DRAIN_ROUNDS = 64


class DriverDisconnected(BaseException):
    """The driver died or closed its socket."""


class Children:
    """One event loop over the terminal, the channels and SIGCHLD.

    It raises DriverDisconnected when the other end of the socket `driver_fd` closes.
    """

    def __init__(self, driver_fd: int) -> None:
        adopt_orphans()
        self._test_group_id = create_process_group()
        self.terminal = Terminal(self._test_group_id)
        #: Receives the output of the current step.
        self.capture = Capture()
        #: The tracer of the latest process, if that is a traced shell.
        self.shell_tracer: ShellTracer | None = None
        #: Only the driver decides to stop, but the test may have had the signal too.
        self.has_received_stop_signal = False
        self._children: list[Child] = []
        self._poll = select.poll()
        self._handlers: dict[int, Callable[[], None]] = {}
        self._signal_read_fd, signal_write_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(signal_write_fd, warn_on_full_buffer=False)
        for signal_number in (signal.SIGCHLD, *STOP_SIGNALS):
            signal.signal(signal_number, lambda *_: None)
        self.add_handler(self._signal_read_fd, self._handle_signals)
        self.add_handler(self.terminal.fd, lambda: self.capture.write(self.terminal.read()))
        self._driver_fd = driver_fd
        self.add_handler(driver_fd, _raise_driver_disconnected, select.POLLRDHUP)

    @cached_property
    def stack_tracer(self) -> StackTracer:
        from faultcage.process.tracing import StackTracer

        # What the test printed last belongs above its stack.
        return StackTracer(lambda stack: self.capture.write(self.terminal.read_pending() + stack))

    @cached_property
    def _crash_pipe(self) -> CrashPipe:
        crash_pipe = CrashPipe(lambda output: self.capture.write(self.terminal.read() + output))
        self.add_handler(crash_pipe.read_fd, crash_pipe.forward_output)
        return crash_pipe

    @cached_property
    def _output_pipe_fd(self) -> int:
        """The descriptor that a test with `Launch.piped` prints to."""
        read_fd, write_fd = os.pipe()
        self.add_handler(read_fd, lambda: self.capture.write(os.read(read_fd, PIPE_CAPACITY)))
        return write_fd

    def spawn_child(self, argv: Argv, launch: Launch, report_path: str) -> Child:
        """Start `argv` in the tests' process group, as `launch` describes. Raise OSError if it cannot be started.

        `report_path` is the file for `launch.reports_on_stdout`.
        """
        # Created first, since the program is already running when the tracer attaches.
        stack_tracer = self.stack_tracer if launch.traced else None
        child = self._register_child(argv, launch)
        environment = _build_environment(launch.env)
        if launch.observes_ranks:
            environment = add_startup_module(environment)
        if launch.uses_harness:
            environment = environment | {
                CHANNEL_VARIABLE: child.channel_address,
                CRASH_PIPE_VARIABLE: self._crash_pipe.path,
            }
        reset_peak_memory()  # A new process inherits the supervisor's peak.
        try:
            os.chdir(launch.cwd)
            file_actions = self._build_file_actions(launch)
            if launch.reports_on_stdout:
                flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
                file_actions = [*file_actions, (os.POSIX_SPAWN_OPEN, 1, report_path, flags, 0o600)]
            if launch.traces_shell and argv[0] == SHELL:
                child.pid = self._spawn_traced_shell(argv, environment, file_actions)
            else:
                child.pid = self._spawn_program(argv, environment, file_actions)
        except BaseException:
            self._unregister_child(child)
            raise
        if stack_tracer:
            stack_tracer.attach_process(child.pid)
        return child

    def fork_child(self, server: Child, argv: Argv, launch: Launch, is_test: bool, timeout: float) -> Child | None:
        """Have `server` fork a process that stands for `argv`. Return None if it exits, or `timeout` expires."""
        child = self._register_child(argv, launch)
        child.is_forked = True
        server.forked_child = child
        server.send_command(json.dumps({"argv": argv, "channel": child.channel_address, "test": is_test}).encode())
        self.wait_until(lambda: child.pid or server.has_exited, timeout)
        if not child.pid:
            self._unregister_child(child)
            return None
        return child

    def wait_until(self, condition: Callable[[], object], timeout: float) -> bool:
        """Handle events until `condition` holds. Return False if `timeout` seconds pass first."""
        deadline = time.monotonic() + timeout
        while not condition():
            remaining_seconds = deadline - time.monotonic()
            self._handle_events(min(max(remaining_seconds, 0), _MAX_POLL_SECONDS))
            if remaining_seconds <= 0:
                return bool(condition())
        return True

    def wait_for_exit(self, child: Child, timeout: float) -> bool:
        return self.wait_until(lambda: child.has_exited, timeout)

    def drain_events(self) -> None:
        """Handle the output, messages and signals that are already pending."""
        for _ in range(_MAX_DRAIN_ROUNDS):
            if not self._handle_events(0):
                return

    def terminate_child(self, child: Child, grace_seconds: float) -> bool:
        """Terminate `child` and all that it started. Return False if some process survives SIGKILL."""
        is_terminated = True
        if not child.has_exited or child.may_have_descendants or child.was_started_as_fork_server:
            other_pids = [other.pid for other in self._children if other is not child]
            find_pids = partial(tree.find_descendants, other_pids)
            is_terminated = tree.terminate_processes(find_pids, grace_seconds, partial(self.wait_until, lambda: False))
            self.wait_for_exit(child, 1)
        self.drain_events()
        for path in child.output_paths:
            with contextlib.suppress(OSError), open(path, "rb") as output_file:
                os.unlink(path)
                shutil.copyfileobj(output_file, self.capture)
        self._unregister_child(child)
        return is_terminated

    def terminate_all(self) -> None:
        """Terminate every descendant of the supervisor, which is about to exit."""
        # This frees descriptors too, which finding the processes may be short of.
        while self._children:
            self._unregister_child(self._children[0])

        def sleep_and_reap(seconds: float) -> None:
            time.sleep(seconds)
            self._reap_children()

        if self._reap_children():
            tree.terminate_processes(partial(tree.find_descendants, ()), 1.0, sleep_and_reap)
            self._reap_children()
        release_process_group(self._test_group_id)

    def ignore_driver(self) -> None:
        """Stop raising DriverDisconnected, so that the supervisor can wait for a process while it shuts down."""
        self.remove_handler(self._driver_fd)

    def add_handler(self, fd: int, handler: Callable[[], None], event_mask: int = select.POLLIN) -> None:
        self._handlers[fd] = handler
        self._poll.register(fd, event_mask)

    def remove_handler(self, fd: int) -> None:
        with contextlib.suppress(KeyError):
            self._poll.unregister(fd)

    def _build_file_actions(self, launch: Launch) -> _FileActions:
        """Return the `posix_spawn` actions that set up the standard streams of `launch`."""
        output_action: tuple[Any, ...] = (os.POSIX_SPAWN_OPEN, 1, self.terminal.name, os.O_RDWR | os.O_NOCTTY, 0)
        if launch.piped:
            output_action = (os.POSIX_SPAWN_DUP2, self._output_pipe_fd, 1)
        return [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0), output_action, (os.POSIX_SPAWN_DUP2, 1, 2)]

    def _spawn_program(self, argv: Argv, environment: dict[str, str], file_actions: _FileActions) -> int:
        program = argv[0]
        if "/" not in program:
            program = shutil.which(program, path=environment.get("PATH")) or program
        return os.posix_spawn(
            program,
            argv,
            environment,
            file_actions=file_actions,
            setpgroup=self._test_group_id,
            setsigdef=_RESETTABLE_SIGNALS,
        )

    def _spawn_traced_shell(self, argv: Argv, environment: dict[str, str], file_actions: _FileActions) -> int:
        """Start `bash -c`, which blocks on reading its start-up script until the tracer is attached."""
        from faultcage.process.shell_tracing import ShellTracer, build_startup_script

        read_fd, write_fd = os.pipe()
        with open(read_fd, "rb", buffering=0), open(write_fd, "wb", buffering=0) as startup_pipe:
            file_actions = [*file_actions, (os.POSIX_SPAWN_DUP2, read_fd, 0)]
            pid = self._spawn_program(argv, environment | {"BASH_ENV": "/proc/self/fd/0"}, file_actions)
            self.shell_tracer = ShellTracer(argv[-1], environment)
            self.shell_tracer.attach_process(pid)
            startup_pipe.write(build_startup_script(environment))
        return pid

    def _register_child(self, argv: Argv, launch: Launch) -> Child:
        self.shell_tracer = None
        child = Child(argv, launch)
        self._children.append(child)
        if child.has_channel:
            self.add_handler(child.reply_read_fd, child.read_messages)
        return child

    def _unregister_child(self, child: Child) -> None:
        self._children.remove(child)
        if child.has_channel:
            self.remove_handler(child.reply_read_fd)
            child.close_channel()

    def _handle_events(self, timeout: float) -> bool:
        """Handle the first events that occur within `timeout` seconds. Return False if there are none."""
        events = self._poll.poll(timeout * 1000)
        for fd, _ in events:
            self._handlers[fd]()
        return bool(events)

    def _handle_signals(self) -> None:
        signal_numbers = os.read(self._signal_read_fd, 4096)
        if any(signal_number in STOP_SIGNALS for signal_number in signal_numbers):
            self.has_received_stop_signal = True
        self._reap_children()

    def _reap_children(self) -> bool:
        """Pass every pending wait status to its child or tracer. Return False if no child process is left."""
        wait_statuses, has_children = reap_children()
        children_by_pid = {child.pid: child for child in self._children}
        for pid, (wait_status, peak_memory_kb) in wait_statuses.items():
            if os.WIFSTOPPED(wait_status):
                (self.shell_tracer or self.stack_tracer).handle_stop(pid, wait_status)
            elif child := children_by_pid.get(pid):
                child.wait_status = wait_status
                child.peak_memory_kb = peak_memory_kb
                child.may_have_descendants = has_children
            elif self.shell_tracer and self.shell_tracer.is_traced(pid):
                self.shell_tracer.handle_exit(pid, wait_status)
            elif self._children:
                self._children[-1].record_orphan_exit(pid, wait_status)
        return has_children


def _raise_driver_disconnected() -> None:
    raise DriverDisconnected


@lru_cache(maxsize=16)
def _build_environment(changes: tuple[tuple[str, str | None], ...]) -> dict[str, str]:
    """Return the supervisor's environment with `changes` applied, where None unsets a variable."""
    return {name: value for name, value in {**os.environ, **dict(changes)}.items() if value is not None}
