"""Collecting pytest-cov's data from every test process, for the report session to combine."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path
from typing import Any, Iterator

_DATA_FILE_VARIABLE = "COVERAGE_FILE"
#: coverage.py adds a suffix for each process, which differs in a fork.
_DATA_FILE_NAME = "coverage"


def get_coverage_plugin(config: Any) -> Any:
    """Return pytest-cov's plugin in `config`, or None if it measures nothing."""
    plugin = config.pluginmanager.get_plugin("_cov")
    if plugin and plugin.cov_controller:
        return plugin
    return None


def disable_distribution(options: Any) -> None:
    """Remove xdist's options from the early `options`, since pytest-cov would wait for the data of xdist's workers."""
    vars(options).update(numprocesses=0, distload=False, dist="no")


@contextlib.contextmanager
def redirect_coverage(early_config: Any, directory: Path) -> Iterator[None]:
    """If pytest-cov starts for `early_config` within the block, make it only save its data, in `directory`."""
    options = early_config.known_args_namespace
    if not getattr(options, "cov_source", None):
        yield
        return
    disable_distribution(options)
    options.cov_append = True  # It would otherwise erase the data of the other processes.
    directory.mkdir(parents=True, exist_ok=True)
    original_path = os.environ.get(_DATA_FILE_VARIABLE)
    os.environ[_DATA_FILE_VARIABLE] = str(directory / _DATA_FILE_NAME)
    try:
        yield
    finally:
        os.environ.pop(_DATA_FILE_VARIABLE, None)
        if original_path is not None:
            os.environ[_DATA_FILE_VARIABLE] = original_path
    if plugin := get_coverage_plugin(early_config):
        _disable_reporting(plugin)


def _disable_reporting(plugin: Any) -> None:
    """Keep pytest-cov's `plugin` from combining data, writing reports and applying `--cov-fail-under`."""
    coverage = plugin.cov_controller.cov

    def save_data() -> None:
        coverage.stop()
        coverage.save()

    plugin.cov_controller.finish = save_data
    plugin._should_report = lambda: False


def flush_coverage(config: Any) -> None:
    """Write what pytest-cov has measured for `config` so far, so that a later crash does not lose it."""
    if plugin := get_coverage_plugin(config):
        # `Coverage.save` would also search the source directories for files that were never executed.
        plugin.cov_controller.cov._collector.flush_data()


def copy_coverage_data(config: Any, directory: Path) -> None:
    """Copy the data files in `directory` to where the pytest-cov of `config` looks for files to combine."""
    plugin = get_coverage_plugin(config)
    if not plugin:
        return
    data_path = config.invocation_params.dir / plugin.cov_controller.cov.config.data_file
    data_path.parent.mkdir(parents=True, exist_ok=True)
    for path in directory.glob(f"{_DATA_FILE_NAME}.*"):
        shutil.copyfile(path, f"{data_path}.{path.name}")
