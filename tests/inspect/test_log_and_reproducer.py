import os
import shutil
import subprocess
import sys

import pytest
from project import Project

SECRET = "hf_0123456789abcdefXYZ"
LIST_TEXT = f"""
[env.HF_TOKEN={SECRET} env.NOTE="it's $HOME"] test_script.py
[dir=sub] sub/test_plain.py
test_style.py
[streams=1]
command $ printf '\\033[31mred\\a\\n'; API_TOKEN={SECRET} sh -c 'echo "$CUDA_VISIBLE_DEVICES $FAULTCAGE_SEED"; exit 3'
[timeout=0.4] hang $ sleep 100
"""


@pytest.fixture(scope="module")
def finished_project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("a project"))
    project.write_file("jax/__init__.py", "__version__ = '0.9.dev1'")
    project.write_file(
        "test_script.py",
        """
        import os, random, unittest, jax
        class T(unittest.TestCase):
            def test_random(self):
                self.fail(f"drew {random.random()} {hash('a')} {os.environ['NOTE']} {os.getenv('XLA_FLAGS')} {READY}")
            def test_random_too(self):
                print("the other test")
        if __name__ == "__main__":
            READY = "set up"
            unittest.main()
        """,
    )
    project.write_file(
        "sub/test_plain.py",
        """
        import os, unittest
        class T(unittest.TestCase):
            def test_other(self):
                print("the other test")
        setattr(T, "test_0.5", lambda self: self.fail(f"in {os.path.basename(os.getcwd())}"))
        """,
    )
    project.write_file(
        "test_style.py",
        """
        import numpy, pytest
        @pytest.mark.parametrize("word", ["a'b $c", "fine"])
        def test_words(word):
            print("the other test" * (word == "fine"))
            assert word == "fine", f"drew {numpy.random.rand()}"
        """,
    )
    inherited_environment = {"XLA_FLAGS": "--xla_a=1", "JAX_API_KEY": "k3y-0123456789", "UNRELATED": "private"}
    project.run_list(LIST_TEXT, "--devices=3", "--health=true", "--seed=7", env=inherited_environment)
    yield project
    project.kill_processes()


def test_log_shows_how_the_test_was_run(finished_project):
    header, _, output = finished_project.run_command("log", "command").out.partition("\n\n")
    header_fields = {label: text.strip() for label, _, text in (line.partition(":") for line in header.splitlines())}
    assert (header_fields["outcome"], header_fields["seed"], header_fields["directory"]) == (
        "fail",
        "7",
        str(finished_project.path),
    )
    assert "CUDA_VISIBLE_DEVICES=3" in header_fields["pinning"] and "exit 3" in header_fields["command"]
    assert output == "red\\x07\n3 7\n" and SECRET not in header
    assert "AssertionError: drew" in finished_project.run_command("log", "test_random").out
    for name, expected_message in (("test_words", "several tests"), ("comand", "did you mean command")):
        finished = finished_project.run_command("log", name)
        assert finished.status == 2 and expected_message in finished.err


def run_reproducer(project, name, **env):
    """Run the reproducer of test `name` with only `env`, from another directory. Return its text, status and output."""
    assert project.run_command("reproducer", name, "-o", "repro.sh").status == 0
    script = project.path / "repro.sh"
    finished = subprocess.run([script], cwd="/", env={"PATH": os.defpath, **env}, capture_output=True, text=True)
    return script.read_text(), finished.returncode, finished.stdout + finished.stderr


@pytest.mark.parametrize(
    "name", ["test_script.py::T::test_random", "sub/test_plain.py::T::test_0.5", "test_style.py::test_words[a'b $c]"]
)
def test_reproducer_fails_like_its_test_and_runs_no_other(finished_project, name):
    script, status, output = run_reproducer(finished_project, name)
    failure = finished_project.read_rows()[name]["reason"].removeprefix("AssertionError: ").partition(" assert ")[0]
    assert status == 1 and failure in output and "the other test\n" not in output
    assert not any(text in script for text in (SECRET, "k3y-", "private", "import faultcage", "faultcage/adapters"))
    assert "#   jax 0.9.dev1" in script and "export XLA_FLAGS=--xla_a=1" in script


def test_reproducer_runs_on_another_checkout_interpreter_and_device(finished_project, tmp_path):
    copied_root = shutil.copytree(finished_project.path / "sub", tmp_path / "sub").parent
    python = shutil.which("python3", path=os.defpath) or sys.executable
    _, status, output = run_reproducer(finished_project, "test_0.5", TEST_ROOT=str(copied_root), TEST_PYTHON=python)
    assert status == 1 and f"{copied_root}/sub/test_plain.py" in output
    script, status, output = run_reproducer(finished_project, "command", CUDA_VISIBLE_DEVICES="5")
    assert status == 3 and output.endswith("5 7\n") and SECRET not in script
    assert "export CUDA_DEVICE_MAX_CONNECTIONS=1" in script


def test_reproducer_of_a_hanging_test_times_out(finished_project):
    assert run_reproducer(finished_project, "hang")[1] == 124


def test_reproducer_of_a_device_fault_has_the_device_driver_and_kernel_log(project, simulate):
    gpu = simulate()
    code = 'import simulated_cuda as cuda; cuda.launch("writeOutOfBounds")'
    code += '; import os; "CUDA_LAUNCH_BLOCKING" in os.environ and cuda.synchronize()'
    finished = project.run_list(f"overrun $ {sys.executable} -S -c '{code}'", *gpu.options, env=gpu.env)
    assert finished.outcomes == {"overrun": "gpu_fault"}
    script, status, output = run_reproducer(project, "overrun", SIMULATED_GPU=gpu.env["SIMULATED_GPU"])
    assert status == 1 and "with blocking launches" in output and "an illegal memory access" in output
    assert all(text in script for text in ("#   card Simulated H100", "#   driver 580.0.simulated", "NVRM: Xid"))


def test_known_fault_log_comes_from_the_last_run_that_started_it(project):
    project.run_list("dies $ echo last words; kill -SEGV $$")
    project.run_list("ok $ true\n#dies $ echo last words; kill -SEGV $$")
    assert project.run_command("log", "dies").out.endswith("\nlast words\n")
