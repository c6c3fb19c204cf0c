"""Adapting the parts of pytest that assume one process for the whole run, which never crashes."""

from __future__ import annotations

import faulthandler
import io
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest
from _pytest import capture

from .pytest_reports import ItemRunner
from .pytest_tracebacks import speed_up_short_tracebacks
from .verdicts import Verdict

if TYPE_CHECKING:
    from .harness import Harness


class ContainmentPlugin:
    def __init__(self, harness: Harness, item_runner: ItemRunner) -> None:
        self._harness = harness
        self._item_runner = item_runner
        #: Refers to the log even while `capfd` has replaced the standard descriptors.
        self._log_descriptor = os.dup(2)
        #: The value of `--basetemp`, if it is given.
        self._basetemp: Path | None = None

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self) -> None:
        capture_module: Any = capture
        capture_module.TemporaryFile = lambda **_: _CapturedOutput(self._harness, self._log_descriptor)
        # Captured output reaches the log when it is read, so pytest need not print what the test left unread.
        capture_module.FDCapture.writeorg = capture_module.FDCaptureBinary.writeorg = lambda *_: None
        speed_up_short_tracebacks()
        if timeout_plugin := sys.modules.get("pytest_timeout"):
            self._intercept_timeouts(timeout_plugin)

    def _intercept_timeouts(self, timeout_plugin: Any) -> None:
        """Report `timeout` where pytest-timeout would fail the test, which a mark may expect, or exit with status 1."""
        original_signal_handler = timeout_plugin.timeout_sigalrm

        def handle_signal(item: Any, settings: Any) -> None:
            try:
                original_signal_handler(item, settings)
            except pytest.fail.Exception:
                self._item_runner.verdicts.append(_create_timeout_verdict(settings))
                raise

        def handle_timer(_item: Any, settings: Any) -> None:
            faulthandler.dump_traceback(self._log_descriptor)
            self._harness.send_message(_create_timeout_verdict(settings).to_reply())
            os._exit(0)

        timeout_plugin.timeout_sigalrm = handle_signal
        timeout_plugin.timeout_timer = handle_timer

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: Any) -> None:
        """Give this process its own directory under `--basetemp`, since pytest empties that when it first needs it."""
        if config.option.basetemp:
            self._basetemp = Path(config.option.basetemp).absolute()
            self._basetemp.mkdir(parents=True, exist_ok=True)
            config.option.basetemp = str(_get_process_directory(self._basetemp))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: Any) -> None:
        if self._basetemp:  # This may be a fork of the process that was configured.
            item.config._tmp_path_factory._given_basetemp = _get_process_directory(self._basetemp)

    def pytest_unconfigure(self) -> None:
        if self._basetemp and not self._item_runner.has_any_item_failed:
            shutil.rmtree(_get_process_directory(self._basetemp), ignore_errors=True)


def _get_process_directory(basetemp: Path) -> Path:
    return basetemp / f"{os.uname().nodename}-{os.getpid()}"


def _create_timeout_verdict(settings: Any) -> Verdict:
    """Return the verdict for pytest-timeout's `settings`, which in its older versions are only the seconds."""
    return Verdict("timeout", f"stopped by pytest-timeout at {getattr(settings, 'timeout', settings):g} s")


class _CapturedOutput(io.FileIO):
    """The file behind `capfd`. Its text goes to the log when the test reads it, or by the supervisor after a crash."""

    def __init__(self, harness: Harness, log_descriptor: int) -> None:
        descriptor, self._path = tempfile.mkstemp(prefix="faultcage-capfd-")
        super().__init__(descriptor, "r+")
        self._log_descriptor = log_descriptor
        self._owner_pid = os.getpid()
        harness.send_message({"output_in": self._path})

    def truncate(self, size: int | None = None) -> int:
        with open(self._log_descriptor, "wb", closefd=False) as log:
            log.write(os.pread(self.fileno(), os.fstat(self.fileno()).st_size, 0))
        return super().truncate(size)

    def close(self) -> None:
        if not self.closed and os.getpid() == self._owner_pid:
            self.truncate(0)
            os.unlink(self._path)
        super().close()
