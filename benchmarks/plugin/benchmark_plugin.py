"""The pytest plugin that every runner loads. It samples tests, injects faults and can record outcomes.

It runs in the interpreter under test. BENCHMARK_PLUGIN_SETTINGS names a JSON file with these keys:

root_directory        the directory to which test ids are relative
seed                  the seed of the sample
sample_fraction       the fraction of the collected tests that are selected
target                the device that tests use: cpu, simulated-gpu or gpu
import_opens_device   whether importing a test file opens the device
faults                for each test id with a fault: wrong_values, missing_operator, crash or sticky_error
"""

import contextlib
import ctypes
import json
import os
import random
import unittest
from collections.abc import Callable, Generator
from pathlib import Path

import pytest
from benchmark_devices import CudaDevice, EmulatedDevice, SimulatedDevice

_MISSING_OPERATORS = [
    "_fft_c2c",
    "_fft_r2c",
    "_linalg_svd",
    "_unique2",
    "angle",
    "bincount",
    "bucketize.Tensor",
    "cummax.out",
    "cumprod.out",
    "digamma.out",
    "erfinv.out",
    "grid_sampler_2d",
    "histc",
    "index_reduce.out",
    "kthvalue.values",
    "lgamma.out",
    "linalg_qr.out",
    "logcumsumexp.out",
    "median.dim_values",
    "mode",
    "nanmedian",
    "nextafter.out",
    "polygamma.out",
    "put_",
    "renorm.out",
    "searchsorted.Tensor",
    "take",
    "triangular_solve.X",
    "upsample_bicubic2d.out",
    "xlogy.OutTensor",
]

_settings = json.loads(Path(os.environ["BENCHMARK_PLUGIN_SETTINGS"]).read_text())
_DEVICE_CLASSES = {"cpu": EmulatedDevice, "simulated-gpu": SimulatedDevice, "gpu": CudaDevice}
_device = _DEVICE_CLASSES[_settings["target"]]()
_call_test_method = unittest.TestCase._callTestMethod
#: The test id of each collected unittest test, by its class and method name.
_unittest_ids: dict[tuple[type, str], str] = {}


def get_test_id(config: pytest.Config, node_id: str) -> str:
    """Return `node_id` with its path relative to the suite's root directory, whatever the rootdir of `config` is."""
    path, separator, name = node_id.partition("::")
    return os.path.relpath(config.rootpath / path, _settings["root_directory"]) + separator + name


class OutcomeRecorder:
    """Appends a JSON line to `path` for each outcome, so that a run that crashes or times out keeps its results."""

    def __init__(self, config: pytest.Config, path: str) -> None:
        self._config = config
        self._path = path

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.passed and report.when != "call":
            return
        outcome = report.outcome
        if report.passed and hasattr(report, "wasxfail"):
            outcome = "xpassed"
        with open(self._path, "a") as outcomes_file:
            print(json.dumps([get_test_id(self._config, report.nodeid), outcome]), file=outcomes_file)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--outcomes-file", help="append each test's id and outcome to this file")


def pytest_configure(config: pytest.Config) -> None:
    unittest.TestCase._callTestMethod = call_test_method_with_fault
    outcomes_path = config.getoption("--outcomes-file")
    is_xdist_worker = hasattr(config, "workerinput")
    if outcomes_path and not is_xdist_worker:
        config.pluginmanager.register(OutcomeRecorder(config, outcomes_path))


def pytest_collectstart(collector: pytest.Collector) -> None:
    if _settings["import_opens_device"] and isinstance(collector, pytest.Module):
        _device.open_device()


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Keep the sampled `items`. The choice depends only on the seed and the test id, so every process agrees."""
    selected_items = []
    deselected_items = []
    for item in items:
        test_id = get_test_id(config, item.nodeid)
        if unittest_key := get_unittest_key(item):
            _unittest_ids[unittest_key] = test_id
        generator = random.Random(f"{_settings['seed']} {test_id}")
        if generator.random() < _settings["sample_fraction"]:
            selected_items.append(item)
        else:
            deselected_items.append(item)
    config.hook.pytest_deselected(items=deselected_items)
    items[:] = selected_items


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    if get_unittest_key(item) in _unittest_ids:
        return (yield)
    with inject_fault(get_test_id(item.config, item.nodeid)):
        return (yield)


def call_test_method_with_fault(test_case: unittest.TestCase, method: Callable[[], object]) -> None:
    """Call the test `method` of `test_case` under `inject_fault`.

    This replaces a method of TestCase, because a main block's own suite class runs tests without pytest's hooks.
    """
    test_id = _unittest_ids.get((type(test_case), test_case._testMethodName), "")
    with inject_fault(test_id):
        _call_test_method(test_case, method)


def get_unittest_key(item: pytest.Item) -> tuple[type, str] | None:
    """Return the class and method name of `item`, or None unless it runs through `call_test_method_with_fault`."""
    test_class = getattr(item, "cls", None)
    if getattr(test_class, "_callTestMethod", None) is call_test_method_with_fault:
        return test_class, item.name
    return None


@contextlib.contextmanager
def inject_fault(test_id: str) -> Generator[None]:
    """Use the device, run the body of test `test_id`, and inject its fault. A missing operator prevents the body."""
    fault = _settings["faults"].get(test_id)
    _device.synchronize()
    if fault == "missing_operator":
        raise NotImplementedError(format_missing_operator_message(test_id))
    yield
    if fault == "wrong_values":
        raise AssertionError(format_wrong_values_message(test_id))
    if fault == "crash":
        ctypes.string_at(0)
    if fault == "sticky_error":
        _device.write_illegal_address()
        _device.synchronize()


def format_missing_operator_message(test_id: str) -> str:
    """Return the start of PyTorch's message for an operator without a kernel. `test_id` selects the operator."""
    operator = random.Random(test_id).choice(_MISSING_OPERATORS)
    return (
        f"Could not run 'aten::{operator}' with arguments from the 'PrivateUse1' backend. "
        "This could be because the operator doesn't exist for this backend, "
        "or was omitted during the selective/custom build process (if using custom build)."
    )


def format_wrong_values_message(test_id: str) -> str:
    """Return the message of torch.testing.assert_close for a mismatch. `test_id` seeds the numbers."""
    generator = random.Random(test_id)
    mismatch_count = generator.randint(1, 400)
    return (
        f"Tensor-likes are not close!\n\nMismatched elements: {mismatch_count} / 400 ({mismatch_count / 400:.1%})\n"
        f"Greatest absolute difference: {generator.random()} at index ({generator.randrange(400)},) "
        "(up to 1e-05 allowed)"
    )
