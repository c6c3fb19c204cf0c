"""The real pytest suites: where each is, and how it is sampled and configured."""

import subprocess
from argparse import Namespace
from dataclasses import dataclass, field, replace
from pathlib import Path

from measurement import BenchmarkError
from targets import Target


@dataclass(frozen=True)
class Suite:
    name: str
    #: The working directory of every runner. `test_paths` and test ids are relative to it.
    root_directory: Path
    test_paths: list[str]
    #: The fraction of the tests that run. The named suites' fractions take about 20 s with `pytest -n2` on two cores.
    sample_fraction: float = 1.0
    pytest_options: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)


def locate_opinfo_suite(options: Namespace, target: Target) -> Suite:
    """Return the suite of PyTorch's operators in benchmarks/opinfo."""
    return Suite("opinfo", Path(__file__).resolve().with_name("opinfo"), ["test_opinfo.py"], sample_fraction=0.25)


def locate_triton_suite(options: Namespace, target: Target) -> Suite:
    """Return test_core.py of --triton-checkout. Its kernels are interpreted unless `target` is a real GPU."""
    if options.triton_checkout is None:
        raise BenchmarkError("The workload 'triton' requires --triton-checkout.")
    suite = Suite("triton", options.triton_checkout, ["python/test/unit/language/test_core.py"], sample_fraction=0.05)
    if target.name == "gpu":
        return suite
    return replace(suite, pytest_options=["-m", "interpreter", "--device=cpu"], environment={"TRITON_INTERPRET": "1"})


def locate_jax_suite(options: Namespace, target: Target) -> Suite:
    """Return lax_test.py of --jax-checkout."""
    if options.jax_checkout is None:
        raise BenchmarkError("The workload 'jax' requires --jax-checkout.")
    return Suite("jax", options.jax_checkout, ["tests/lax_test.py"], sample_fraction=0.04)


def locate_scikit_learn_suite(options: Namespace, target: Target) -> Suite:
    """Return three test files of the scikit-learn package that is installed for --python."""
    script = "import importlib.util; print(importlib.util.find_spec('sklearn').origin)"
    result = subprocess.run([options.python, "-c", script], capture_output=True, text=True)
    if result.returncode:
        raise BenchmarkError(f"The workload 'scikit-learn' requires that package in --python={options.python}.")
    package_directory = Path(result.stdout.strip()).resolve().parent
    test_paths = [f"sklearn/preprocessing/tests/test_{name}.py" for name in ("label", "encoders", "discretization")]
    return Suite("scikit-learn", package_directory.parent, test_paths)


def locate_custom_suite(path: Path) -> Suite:
    """Return the suite of the test file or directory `path`, which runs in the parent of its outermost package."""
    if not path.exists():
        raise BenchmarkError(f"--suite={path} does not exist.")
    root_directory = path.parent
    for directory in path.parents:
        if (directory / "__init__.py").exists():
            root_directory = directory.parent
    relative_path = str(path.relative_to(root_directory))
    return Suite(relative_path, root_directory, [relative_path])


SUITE_LOCATORS = {
    "opinfo": locate_opinfo_suite,
    "triton": locate_triton_suite,
    "jax": locate_jax_suite,
    "scikit-learn": locate_scikit_learn_suite,
}
