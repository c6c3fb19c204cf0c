"""A differential test of the Python harness against each file's own command.

Each seed generates one test file from a main block or a pytest layout, a loader, and at most one defect. A file that
fails under its own command must not be green under any isolation, and a file that passes there must be green.

Every fourth file has scoped fixtures and tests that depend on their order. It is checked only under `--isolation auto`,
since a process for each test changes its result by design. If it passes, it must also log the same fixture events.

    python tests/python/differential.py [SEED_COUNT [FIRST_SEED]]
"""

import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from textwrap import dedent, indent
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from project import Project

from faultcage.model.settings import ISOLATIONS

GREEN_OUTCOMES = {"pass", "skip", "xfail"}
FILES_PER_RUN = 50

#: Statements that fail the process or the test that executes them.
FAILING_STATEMENTS = (
    "assert 1 == 2",
    "raise KeyError('missing operator')",
    "sys.exit(3)",
    "os._exit(4)",
    "os.kill(os.getpid(), signal.SIGKILL)",
    "atexit.register(os._exit, 5)",
    "subprocess.run(['sh', '-c', 'kill -SEGV $$'], check=True)",
    "assert run_child(os._exit, 6) == 0",
)
PASSING_STATEMENTS = (
    "pass",
    "pass",
    "print('FAILED (failures=1)')",
    "subprocess.run(['true'], check=True)",
    "assert run_child(os._exit, 7) == 7",
)
PRELUDE = """
    import atexit, os, signal, subprocess, sys, unittest

    DEVICE = "cpu"

    def run_child(function, *arguments):
        pid = os.fork()
        if pid == 0:
            function(*arguments)
        return os.WEXITSTATUS(os.waitpid(pid, 0)[1])
"""
UNITTEST_BODY = """
    def setUpModule(): {module_setup}
    def tearDownModule(): {module_teardown}

    class Ops(unittest.TestCase):
        def __init__(self, name="runTest", dtype="float32"):
            super().__init__(name)
            self.dtype = dtype
        @classmethod
        def setUpClass(cls): {class_setup}
        @classmethod
        def tearDownClass(cls): {class_teardown}
        def tearDown(self): {teardown}
        def test_add(self):
            self.assertNotIn("broken", (DEVICE, self.dtype))
        def test_subtests(self):
            with self.subTest(size=2): {test_body}
        def check_extra(self): {extra_test}

    class Suite(unittest.TestSuite):
        def run(self, result):
            global DEVICE
            DEVICE = {suite_device!r}
            return super().run(result)

    class Result(unittest.TextTestResult):
        def stopTest(self, test):
            super().stopTest(test)
            {result_hook}

    def build_suite(loader=unittest.defaultTestLoader, *_):
        suite = loader.loadTestsFromTestCase(Ops)
        {loader}
        return suite
"""
#: Each loader and each main block, with the defect locations that it makes reachable.
LOADERS = (
    ("pass", ()),
    ("suite.addTest(Ops('test_add', {dtype!r}))", ("dtype",)),
    ("suite.addTest(Ops('check_extra'))", ("extra_test",)),
    ("suite.addTest(unittest.FunctionTestCase(Ops().check_extra))", ("extra_test",)),
    ("suite = unittest.TestSuite([Suite([suite])])", ("suite_device",)),
)
MAIN_BLOCKS = (
    ("load_tests = build_suite\nunittest.main()", ()),
    ("unittest.main(defaultTest='build_suite', failfast=True, buffer=True)", ()),
    ("DEVICE = {device!r}\n{before_run}\nunittest.main(defaultTest='build_suite')", ("device", "before_run")),
    (
        "program = unittest.main(defaultTest='build_suite', exit=False)\n"
        "{after_run}\n"
        "sys.exit(not program.result.wasSuccessful())",
        ("after_run",),
    ),
    ("try: unittest.main(defaultTest='build_suite')\nfinally: {after_run}", ("after_run",)),
    (
        "for DEVICE in ('cpu', {device!r}):\n    assert unittest.TextTestRunner().run(build_suite()).wasSuccessful()",
        ("device",),
    ),
    (
        "result = unittest.TextTestRunner(resultclass=Result).run(build_suite())\nos._exit(not result.wasSuccessful())",
        ("result_hook",),
    ),
    (
        "result = build_suite().run(unittest.TestResult())\n{after_run}\n"
        "sys.exit(not (result.wasSuccessful() and result.testsRun > 1))",
        ("after_run",),
    ),
    (
        "def start(runner=lambda: unittest.main(defaultTest='build_suite')):\n"
        "    globals().update(DEVICE={device!r})\n"
        "    runner()\n"
        "(lambda: start())()",
        ("device",),
    ),
    (
        "from absl.testing import absltest\nDEVICE = {device!r}\nabsltest.main(defaultTest='build_suite')",
        ("device",),
    ),
)
UNITTEST_LOCATIONS = ("module_setup", "module_teardown", "class_setup", "class_teardown", "teardown", "test_body")
PYTEST_BODY = """
    import pytest

    @pytest.fixture(scope={scope!r})
    def device():
        {module_setup}
        yield os.environ.get("TEST_DEVICE", DEVICE)
        {teardown}

    @pytest.mark.parametrize("dtype", ["float32", {dtype!r}])
    def test_add(device, dtype):
        assert "broken" not in (device, dtype)

    def test_plain(): {test_body}
    def check_extra(): {extra_test}
"""
PYTEST_LOCATIONS = ("module_setup", "teardown", "test_body", "dtype")
PYTEST_MAIN_BLOCKS = (
    ("", ()),
    ("os.environ['TEST_DEVICE'] = {device!r}\nsys.exit(pytest.main([__file__]))", ("device",)),
    ("status = pytest.main([__file__, '-x'])\n{after_run}\nsys.exit(status)", ("after_run",)),
    ("sys.exit(pytest.main([__file__, '-o', 'python_functions=test check']))", ("extra_test",)),
)
STATEMENT_LOCATIONS = (*UNITTEST_LOCATIONS, "extra_test", "result_hook", "before_run", "after_run")

ORDERED_PRELUDE = """
    import unittest

    STATE = {}

    def record(event):
        with open(__file__ + ".events", "a") as file:
            print(event, file=file)

    def set_up(scope):
        record("+" + scope)

    def tear_down(scope):
        record("-" + scope)
        assert not STATE.pop(scope, None)
"""
ORDERED_UNITTEST_CLASS = """
    def setUpModule(): set_up("module")
    def tearDownModule(): tear_down("module")

    class Test{index}(unittest.TestCase):
        @classmethod
        def setUpClass(cls): set_up("class")
        @classmethod
        def tearDownClass(cls): tear_down("class")
        def test_a(self): record("a"); {first_body}
        def test_b(self): record("b"); {second_body}
"""
ORDERED_PYTEST_CLASS = """
    import pytest

    @pytest.fixture(scope={scope!r}, params={parameters})
    def resource{index}():
        set_up({scope!r})
        yield
        tear_down({scope!r})

    class Test{index}:
        def test_a(self, resource{index}): record("a"); {first_body}
        def test_b(self, resource{index}): record("b"); {second_body}
"""
#: The bodies of two consecutive tests, of which the first affects the second or a tear-down.
ORDERED_BODIES = (
    ("pass", "pass"),
    ("pass", "raise unittest.SkipTest('no device')"),
    ("STATE['ready'] = True", "assert STATE['ready']"),
    ("STATE['class'] = True", "STATE.clear()"),
    ("STATE['polluted'] = True", "assert not STATE.get('polluted')"),
    ("STATE['class'] = STATE['module'] = True", "pass"),
)


class GeneratedFile(NamedTuple):
    name: str
    source: str
    #: The arguments of `python` in the file's own command.
    own_arguments: list[str]
    #: Its result depends on running all its tests in one process.
    needs_worker: bool = False


def generate_ordered_file(name, generator):
    """Return a file called `name` whose tests share scoped fixtures and state, as the random `generator` chooses."""
    template, own_arguments = generator.choice(
        [
            (ORDERED_UNITTEST_CLASS, [name]),
            (ORDERED_UNITTEST_CLASS, ["-m", "unittest", name]),
            (ORDERED_PYTEST_CLASS, ["-m", "pytest", name]),
        ]
    )
    source = dedent(ORDERED_PRELUDE)
    for index in range(generator.randint(1, 2)):
        first_body, second_body = generator.choice(ORDERED_BODIES)
        scope = generator.choice(["class", "module"])
        parameters = generator.choice([None, [1, 2]])
        source += dedent(template).format(
            index=index, first_body=first_body, second_body=second_body, scope=scope, parameters=parameters
        )
    if own_arguments == [name]:
        source += "if __name__ == '__main__':\n    unittest.main()\n"
    return GeneratedFile(name, source, own_arguments, needs_worker=True)


def generate_file(seed):
    """Return the test file for `seed`."""
    generator = random.Random(seed)
    name = f"test_seed_{seed}.py"
    if seed % 4 == 3:
        return generate_ordered_file(name, generator)
    if generator.random() < 0.2:
        template, common_locations = dedent(PYTEST_BODY), PYTEST_LOCATIONS
        main_block, specific_locations = generator.choice(PYTEST_MAIN_BLOCKS)
    else:
        loader, loader_locations = generator.choice(LOADERS)
        template, common_locations = dedent(UNITTEST_BODY).replace("{loader}", loader), UNITTEST_LOCATIONS
        main_block, block_locations = generator.choice(MAIN_BLOCKS)
        specific_locations = (*loader_locations, *block_locations)
        if generator.random() < 0.15:
            template += "\nimport pytest\n"  # The harness then runs the suite in a pytest session.

    values = {location: generator.choice(PASSING_STATEMENTS) for location in STATEMENT_LOCATIONS}
    values |= {"device": "npu", "suite_device": "npu", "dtype": "float16"}
    values["scope"] = generator.choice(["function", "module", "session"])
    if generator.random() < 0.8:
        location = generator.choice([generator.choice(common_locations), *specific_locations])
        values[location] = "broken"
        if location in STATEMENT_LOCATIONS:
            values[location] = generator.choice(FAILING_STATEMENTS)

    own_arguments = ["-m", "pytest", name]
    if main_block:
        template += f"\nif __name__ == '__main__':\n{indent(main_block, '    ')}\n"
        own_arguments = [name]
    return GeneratedFile(name, dedent(PRELUDE) + template.format_map(values), own_arguments)


def take_events(project, file):
    """Return the events that `file` has logged in `project`, and clear them."""
    events = project.read_lines(f"{file.name}.events")
    project.write_file(f"{file.name}.events", "")
    return events


def get_file_outcomes(run, file):
    """Return the outcomes of the rows of `file` in `run`."""
    return {name: outcome for name, outcome in run.outcomes.items() if name.partition("::")[0] == file.name}


def find_mismatches(project, seeds):
    """Run the files of `seeds` in `project`. Return a message for each mismatch, and the count of failing files."""
    files = [generate_file(seed) for seed in seeds]
    environment = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    exit_codes = {}
    for file in files:
        project.write_file(file.name, file.source)
        command = [sys.executable, *file.own_arguments]
        process = subprocess.run(command, cwd=project.path, env=project.env | environment, capture_output=True)
        exit_codes[file.name] = process.returncode

    own_events = {file.name: take_events(project, file) for file in files}

    mismatches = []
    for isolation in ISOLATIONS:
        checked_files = [file for file in files if isolation == "auto" or not file.needs_worker]
        options = ["--devices=cpu", f"--isolation={isolation}"]
        if isolation == "auto":
            options.append("-j1")  # A second worker could take over some tests of a file.
        run = project.run_list("\n".join(file.name for file in checked_files), *options, env=environment)
        for file in checked_files:
            exit_code = exit_codes[file.name]
            outcomes = get_file_outcomes(run, file)
            events = take_events(project, file)
            if GREEN_OUTCOMES.issuperset(outcomes.values()) != (exit_code == 0) or not outcomes:
                mismatches.append(f"{file.name} exits with {exit_code}, and --isolation={isolation} gives {outcomes}")
            # Reruns for another file's failure may add events.
            elif exit_code == 0 and events[: len(own_events[file.name])] != own_events[file.name]:
                mismatches.append(f"{file.name} logs {own_events[file.name]}, and in a worker {events}")
    return mismatches, sum(exit_code != 0 for exit_code in exit_codes.values())


def main(seed_count=100, first_seed=0):
    seeds = range(first_seed, first_seed + seed_count)
    mismatch_count = failing_count = 0
    for start in range(0, seed_count, FILES_PER_RUN):
        directory = tempfile.mkdtemp()
        mismatches, failing = find_mismatches(Project(Path(directory)), seeds[start : start + FILES_PER_RUN])
        for mismatch in mismatches:
            print(f"{directory}/{mismatch}", flush=True)
        if not mismatches:
            shutil.rmtree(directory)
        mismatch_count += len(mismatches)
        failing_count += failing
    print(f"{seed_count} files, {failing_count} failing under their own command, {mismatch_count} mismatches")
    return bool(mismatch_count)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
