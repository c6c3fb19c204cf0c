"""Making each rank of a test report its own failure, since its launcher may relay another rank's or none.

A rank is a process of `multiprocessing`, or one that a launcher such as `torchrun` has given a rank in its environment.
"""

from __future__ import annotations

import atexit
import faulthandler
import functools
import os
import sys
import traceback
from contextlib import suppress
from typing import Any

from .child_crashes import watch_children
from .import_hooks import call_after_import
from .process_events import RAISED, STACK_SIGNAL, open_for_appending, record_event

_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_MAX_MESSAGE_LENGTH = 2000
_MAX_TRACEBACK_LENGTH = 2**16


def watch_ranks() -> None:
    """Make each `multiprocessing` process that runs in this interpreter, or in a fork of it, a rank."""
    call_after_import("multiprocessing.process", _wrap_bootstrap)


def watch_descendant_process() -> None:
    """Watch the children and the failure of this process, which is part of a test and is no harness."""
    watch_children(is_harness=False)
    watch_ranks()
    if rank := next(filter(None, map(os.environ.get, _RANK_VARIABLES)), None):
        _become_rank(f"rank {rank}")
        atexit.register(lambda: _record_exception(getattr(sys, "last_value", None)))


def _wrap_bootstrap(module: Any) -> None:
    bootstrap = module.BaseProcess._bootstrap

    @functools.wraps(bootstrap)
    def bootstrap_as_rank(process: Any, *arguments: Any, **keywords: Any) -> Any:
        run = process.run

        def run_and_record_failure() -> None:
            del process.run
            try:
                run()
            except BaseException as error:
                _record_exception(error)
                raise

        _become_rank(_describe_process(process))
        process.run = run_and_record_failure
        return bootstrap(process, *arguments, **keywords)

    module.BaseProcess._bootstrap = bootstrap_as_rank


def _describe_process(process: Any) -> str:
    """Return the name of `process` for a reason. PyTorch's launchers pass the rank as the first integer argument."""
    integers = [argument for argument in getattr(process, "_args", ()) if type(argument) is int]
    if integers and "torch.distributed" in sys.modules:
        return f"rank {integers[0]}"
    return f"child process {process.name}".replace(":", ".")


def _become_rank(name: str) -> None:
    """Create this process's file, which starts with `name` and receives its stack at a timeout."""
    with suppress(OSError):
        stack_file = open_for_appending(str(os.getpid()))
        stack_file.truncate(0)
        stack_file.write(ascii(name)[1:-1].encode() + b"\n")
        # The descriptor is duplicated, since a file object that is never closed gives a ResourceWarning.
        with stack_file:
            faulthandler.register(STACK_SIGNAL, os.dup(stack_file.fileno()))
        if not faulthandler.is_enabled():
            faulthandler.enable(2)


def _record_exception(error: BaseException | None) -> None:
    """Record `error`, which ends this rank. For a failing `sys.exit`, record the exception that it was called for."""
    if isinstance(error, SystemExit) and error.code:
        error = error.__context__
    if not isinstance(error, Exception) or type(error).__name__ == "SkipTest":
        return
    message = " ".join("".join(traceback.format_exception_only(type(error), error)).split())
    text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    record_event(RAISED, os.getpid(), message=message[:_MAX_MESSAGE_LENGTH], traceback=text[-_MAX_TRACEBACK_LENGTH:])
