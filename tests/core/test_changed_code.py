"""A resumed run and a merge notice code that has changed, and a reproducer has the variables that the code reads."""

import os
import shutil
import subprocess
import sys
import venv

import pytest

from faultcage.driver.build import verify_build_unchanged
from faultcage.driver.fingerprints import compute_fingerprint
from faultcage.driver.referenced_variables import select_referenced_variables
from faultcage.results.journal import read_run
from faultcage.util.errors import SetupError

USED_FILES = {
    "tests/test_ops.py": "import importlib, ops, installed\ndef test_add(): importlib.import_module('plugin')\n",
    "tests/conftest.py": "",
    "tests/ops/__init__.py": "",
    "tests/ops/loaded_by_computed_name.py": "",
    "tests/plugin.py": "from deep import (\n    value,\n)\n",
    "tests/deep.py": "value = 1\n",
    "run.sh": '#!/bin/sh\n. "$(dirname "$0")/lib/common.sh"\n',
    "lib/common.sh": "true\n",
    "with space/check": "#!/bin/sh\n",
    "no_suffix": "true\n",
}
LIST = """
tests/test_ops.py
script $ ./run.sh && sh no_suffix && "with space/check"
generates $ echo "true $$" > generated.sh && sh generated.sh && echo $$ >> output
last $ true
"""


def truncate_journal(project):
    """Leave the latest run as if its driver had been killed before the last test started."""
    journal = project.latest / "journal.jsonl"
    journal.write_text(journal.read_text().rpartition('"start"')[0])


def assert_change_is_named(run, path, expected_name):
    original = path.read_bytes()
    path.write_bytes(original + b"\n#")
    with pytest.raises(SetupError, match=f"--resume: {expected_name} changed"):
        verify_build_unchanged(run)
    path.write_bytes(original)


def test_resume_is_refused_only_if_used_code_has_changed(project):
    venv.create(project.path / "environment", symlinks=True)
    (site_packages,) = project.path.glob("environment/lib/*/site-packages")
    (site_packages / "outer.pth").write_text(os.path.dirname(pytest.__path__[0]))
    installed_file = project.write_file(site_packages / "installed" / "__init__.py", "")
    for name, text in {**USED_FILES, "generated.sh": "", "job.sh": "", "plot.py": ""}.items():
        project.write_file(name, text)
    assert project.run_list(LIST, "--python", "environment/bin/python", "-j1").status == 0
    truncate_journal(project)

    run = read_run(project.latest.resolve())
    for name in USED_FILES:
        assert_change_is_named(run, project.path / name, name)
    assert_change_is_named(run, installed_file, "the package installed")
    new_conftest = project.write_file("conftest.py", "")
    refused = project.run_command("--resume")
    assert refused.status == 2 and "conftest.py changed" in refused.err

    new_conftest.unlink()
    for name in ("job.sh", "plot.py", "output"):
        project.write_file(name, "# edited")
    assert project.run_command("--resume").status == 0


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_resume_notices_binaries_and_the_libraries_that_they_load(project, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside")
    project.write_file("k.c", "int k(void) { return 0; }")
    project.write_file("t.c", 'int k(void); const char *plugin = "libplugin.so"; int main(void) { return k(); }')
    build_command = f"""cc -shared -fPIC k.c -o {outside}/libk.so && cp {outside}/libk.so libplugin.so &&
        cc t.c -L{outside} -lk -Wl,-rpath,{outside} -o t"""
    subprocess.run(build_command, shell=True, check=True, cwd=project.path)
    assert project.run_list("a $ ./t").status == 0
    run = read_run(project.latest.resolve())
    assert_change_is_named(run, project.path / "t", "t")
    assert_change_is_named(run, project.path / "libplugin.so", "libplugin.so")
    assert_change_is_named(run, outside / "libk.so", "the library libk.so")


def test_merge_fails_if_a_script_changes_between_shards_outside_git(project):
    project.write_file("a.sh", "#!/bin/sh\n")
    project.run_list("a $ ./a.sh\nb $ true", "--shard=1/2", "--results=first")
    project.write_file("a.sh", "#!/bin/sh\nfalse\n")
    project.run_command("--list=list.txt", "--shard=2/2", "--results=second")
    merged = project.run_command("merge", "first", "second")
    assert merged.status == 1 and "different builds: a.sh is " in merged.out


def test_large_file_is_not_read_when_timestamps_are_allowed(tmp_path):
    path = tmp_path / "sparse"
    with path.open("wb") as file:
        file.truncate(2**40)
    fingerprint = compute_fingerprint(str(path), use_timestamps=True)
    os.utime(path, (0, 0))
    assert compute_fingerprint(str(path), use_timestamps=True) not in ("", fingerprint)
    path.unlink()


def test_reproducer_has_the_variables_of_an_unknown_vendor_and_no_secret(project):
    project.write_file(
        "test_ops.py",
        """
        import os, unittest
        class Ops(unittest.TestCase):
            def test_fused_add(self):
                os.environ.get("NPU_LICENSE")
                assert not (os.environ.get("NPU_MODE") == "fast" and os.environ.get("npu_enable_fusion".upper()) == "1")
        """,
    )
    private_values = {"NPU_LICENSE": "9f8a7b6c5d4e3f2a1b0c", "NPU_TOKEN": "hunter2", "CUSTOMER": "acme-private"}
    environment = {"NPU_MODE": "fast", "NPU_ENABLE_FUSION": "1", **private_values}
    assert project.run_list("test_ops.py\nlast $ true", "--python", sys.executable, "-j1", env=environment).status == 1
    truncate_journal(project)
    assert project.run_command("--resume").status == 1
    script = project.run_command("reproducer", "test_fused_add").out
    process = subprocess.run(["sh", "-c", script], env={"PATH": os.defpath}, capture_output=True, text=True)
    assert process.returncode == 1 and "AssertionError" in process.stdout + process.stderr
    assert "It also had NPU_LICENSE" in script
    journal = (project.latest / "journal.jsonl").read_text()
    assert not [value for value in private_values.values() if value in script + journal]


def test_only_switches_and_referenced_variables_without_credentials_are_recorded():
    expected = {"A_FLAGS": "--fuse=true --level=2", "A_CORES": "0,1", "B_MODE": "fp16", "C_HOME": "/opt/c"}
    withheld = {"B_OPTIONS": "--password=abc", "B_SERVER": "https://example.invalid/a", "B_USER_KEY": "abc"}
    ignored = {"HOME": "/home/a", "SHLVL": "1", "CARD_PIN": "1234", "D_NAME": "private", "E_ID": "123456789012"}
    variables, withheld_names = select_referenced_variables(expected | withheld | ignored, {"B_", "C_HOME", "HOME"})
    assert (variables, withheld_names) == (expected, sorted(withheld))
