import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from project import wait_until

LUA_LIBRARY = """
    local tester = torch.Tester()
    tester:add({kernel = function() tester:assert(%s, 'wrong result') end})
    return {test = function(names) tester:run(names) end}
"""
PYTHON_TEST = """
    import unittest, kernels
    class T(unittest.TestCase):
        def test_kernel(self): self.assertEqual(kernels.VALUE, 1)
"""


class Repository:
    def __init__(self, project, directory="."):
        self.project = project
        self.directory = directory
        (project.path / directory).mkdir(exist_ok=True)
        self.run_git("init", "-q", "-b", "main")

    def run_git(self, *arguments):
        settings = ["-c", "user.name=t", "-c", "user.email=t@example.invalid", "-c", "protocol.file.allow=always"]
        cwd = self.project.path / self.directory
        return subprocess.check_output(["git", *settings, *arguments], cwd=cwd, text=True).strip()

    def create_commit(self, files=None):
        for name, text in (files or {}).items():
            self.project.write_file(f"{self.directory}/{name}", text)
            self.run_git("add", name)
        self.run_git("commit", "-q", "--allow-empty", "-m", f"Change {os.urandom(4).hex()}")
        return self.run_git("rev-parse", "HEAD")

    def snapshot_state(self):
        """Return the state of the checkout that a bisection must not change."""
        files = [(self.project.path / ".git" / name).read_bytes() for name in ("index", "HEAD", "config")]
        return (
            files,
            self.run_git("--no-optional-locks", "diff"),
            self.run_git("worktree", "list"),
            self.run_git("for-each-ref"),
        )


@pytest.fixture
def repository(project, tmp_path_factory):
    project.env["TMPDIR"] = str(scratch := tmp_path_factory.mktemp("workspaces"))
    yield Repository(project)
    assert not list(scratch.iterdir())


def run_bisect(project, list_text, *arguments, **options):
    project.write_file("list.txt", list_text)
    completed = project.run_command("bisect", "commits", "--json", "--list", "list.txt", *arguments, **options)
    assert completed.status in (0, 1), completed.err
    return json.loads(completed.out)


def test_commit_on_a_merged_branch_is_found_despite_untestable_commits(project, repository):
    count = project.path / "count"
    oldest = repository.create_commit()
    repository.create_commit({"check.sh": "exit 0", "make.sh": "true"})
    repository.run_git("switch", "-qc", "side")
    repository.create_commit()
    causing_commit = repository.create_commit({"check.sh": f"echo >> {count}; [ $(($(wc -l < {count}) % 3)) != 0 ]"})
    repository.create_commit()
    repository.run_git("switch", "-q", "main")
    repository.create_commit({"make.sh": "false"})
    repository.create_commit({"make.sh": "true"})
    repository.run_git("merge", "-q", "--no-edit", "side")
    project.write_file("check.sh", "an edit that is not committed")
    before = repository.snapshot_state()
    build = "[ ! -e make.sh ] || sh make.sh"
    output = run_bisect(project, f"t $ sh {project.path}/check.sh", "t", "--good", oldest, "--build", build, "-j1")
    assert output["culprits"] == [causing_commit] and output["confidence"] >= 0.95
    assert oldest in output["untestable"]
    assert repository.snapshot_state() == before and not project.latest.exists()


def test_lua_library_is_loaded_from_the_prefix_and_never_from_an_installed_copy(project, repository):
    good = repository.create_commit()  # it lacks the library, and must not fall back on the installed one
    repository.create_commit({"source/mylib.lua": LUA_LIBRARY % "true"})
    causing_commit = repository.create_commit({"source/mylib.lua": LUA_LIBRARY % "false"})
    project.write_file("installed/mylib.lua", LUA_LIBRARY % "false")
    project.env["LUA_PATH"] = f"{project.path}/installed/?.lua;;"
    options = ("kernel", "--good", good, "--th", "embedded", "--devices", "cpu", "-j1")
    build = 'install -D source/mylib.lua "$PREFIX/share/lua/5.1/mylib.lua" || true'
    assert run_bisect(project, "[lib=mylib] kernel", *options, "--build", build)["culprits"] == [causing_commit]
    completed = project.run_command("bisect", "commits", "--list", "list.txt", *options)
    assert completed.status == 2 and "would load mylib from" in completed.err


def test_python_package_is_loaded_from_the_commit_and_never_from_the_checkout(project, repository):
    good = repository.create_commit({"python/kernels/__init__.py": "VALUE = 1", "test_kernels.py": PYTHON_TEST})
    causing_commit = repository.create_commit({"python/kernels/__init__.py": "VALUE = 2"})
    options = ("test_kernels.py::T::test_kernel", "--good", good, "--seed", 1)
    output = run_bisect(project, "test_kernels.py", *options, env={"PYTHONPATH": str(project.path / "python")})
    assert output["culprits"] == [causing_commit]
    project.write_file("installed/kernels/__init__.py", "VALUE = 2")
    installed = {"PYTHONPATH": str(project.path / "installed")}
    completed = project.run_command("bisect", "commits", "--list", "list.txt", *options, env=installed)
    assert completed.status == 2 and "would load kernels from" in completed.err


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_commit_is_untestable_if_a_library_or_program_comes_from_elsewhere(project, repository):
    # The first two must not fall back on the installed library and program.
    oldest = repository.create_commit({"launcher": "env"})
    without_launcher = repository.create_commit({"launcher": "none", "k.c": "int k(void) { return 0; }"})
    repository.create_commit({"launcher": "env"})
    causing_commit = repository.create_commit({"k.c": "int k(void) { return 1; }"})
    project.write_file("installed/t.c", "int k(void); int main(void) { return k(); }")
    link = "cc t.c -L. -lk -Wl,-rpath,$PWD"
    compile_command = (
        f"cc -shared -fPIC ../k.c -o libk.so && {link},--disable-new-dtags -o rpath && {link},--enable-new-dtags"
    )
    subprocess.run(compile_command, shell=True, check=True, cwd=project.path / "installed")
    build = 'mkdir "$PREFIX/lib"; cc -shared -fPIC k.c -o "$PREFIX/lib/libk.so"; '
    build += 'install -D "/usr/bin/$(cat launcher)" "$PREFIX/bin/env"; true'
    tests = f"rpath $ {project.path}/installed/rpath\nrunpath $ env {project.path}/installed/a.out"
    output = run_bisect(project, tests, "runpath", "--good", oldest, "--build", build)
    assert output["culprits"] == [causing_commit] and "installed/libk.so" in output["untestable"][oldest]
    assert output["untestable"][without_launcher] == "it does not install env"
    completed = project.run_command("bisect", "commits", "rpath", "--list=list.txt", "--good", oldest, "--build", build)
    assert completed.status == 2 and "installed/libk.so, not the commit's copy" in completed.err


def test_unattributed_fault_counts_against_its_commit(project, repository):
    good, _ = repository.create_commit(), repository.create_commit()
    log, count = project.write_file("kern.log", ""), project.path / "count"
    fault = f'mkdir once && echo "NVRM: Xid (PCI:0000:3b:00): 31, Ch 00000008, MMU Fault: ENGINE GRAPHICS" >>{log}'
    barrier = f"echo >>{count}; until [ $(wc -l <{count}) -ge 2 ]; do sleep 0.01; done"
    device = ("--devices=0", "--per-device=2", f"--kernel-log={log}", "--health=true")
    script = f"t $ {barrier}; {fault}; until [ -s {log} ]; do sleep 0.01; done"
    output = run_bisect(project, script, "t", "--good", good, "--max-runs=2", *device)
    notes = map(json.loads, Path(output["folder"], "investigation.jsonl").read_text().strip().splitlines())
    assert sum(note.get("failures", 0) for note in notes) == 1


def test_commit_that_updates_a_submodule_is_found(project, repository):
    upstream = Repository(project, "upstream")
    upstream.create_commit({"check.sh": "exit 0"})
    repository.run_git("submodule", "add", "-q", str(project.path / "upstream"), "vendor")
    good = repository.create_commit()
    repository.create_commit()
    vendor = Repository(project, "vendor")
    vendor.create_commit({"check.sh": "exit 1"})
    repository.run_git("add", "vendor")
    causing_commit = repository.create_commit()
    repository.create_commit()
    before = repository.snapshot_state(), vendor.run_git("rev-parse", "HEAD", "--show-toplevel")
    assert run_bisect(project, "t $ sh vendor/check.sh", "t", "--good", good)["culprits"] == [causing_commit]
    assert (repository.snapshot_state(), vendor.run_git("rev-parse", "HEAD", "--show-toplevel")) == before


def test_no_cause_is_reported_behind_a_broken_build_or_between_equal_ends(project, repository):
    good = repository.create_commit({"status": "0", "builds": "yes"})
    ambiguous_commits = [
        repository.create_commit({"builds": "no"}),
        repository.create_commit({"builds": "yes", "status": "1"}),
    ]
    # The commits from before this hazard was written must still be tested.
    repository.create_commit({"late.py": PYTHON_TEST.replace(", kernels", "")})
    with_hazard = "t $ exit $(cat status)\nlate.py\n##late.py::T::test_kernel"
    output = run_bisect(project, with_hazard, "t", "--good", good, "--build", "grep -q yes builds")
    assert (output["culprits"], output["status"]) == ([], "untestable")
    assert [candidate["name"] for candidate in output["candidates"]] == ambiguous_commits
    output = run_bisect(project, "t $ exit $(cat status)", "t", "--good", ambiguous_commits[1])
    assert (output["culprits"], output["status"]) == ([], "no_difference")


def test_search_resumes_after_its_budget_and_after_a_kill_in_a_build(project, repository):
    good = repository.create_commit({"status": "0"})
    commits = [repository.create_commit({"status": str(int(number > 3))}) for number in range(8)]
    before, builds = repository.snapshot_state(), project.path / "builds"
    build = f"echo $FAULTCAGE_COMMIT >> {builds}; [ $(wc -l < {builds}) != 3 ] || sleep 60"
    first = run_bisect(project, "t $ exit $(cat status)", "t", "--good", good, "--build", build, "--max-runs", 9, "-j1")
    assert (first["culprits"], first["runs"], first["status"]) == ([], 9, "out_of_budget")
    assert commits[4] in [candidate["name"] for candidate in first["candidates"]]
    process = project.start_command("bisect", "commits", "--resume")
    wait_until(lambda: len(project.read_lines("builds")) == 3)
    process.send_signal(signal.SIGKILL)
    project.wait_for_command(process)
    completed = project.run_command("bisect", "commits", "--resume")
    assert completed.status == 0 and commits[4] in completed.out and "Candidates: " in completed.err
    assert project.read_lines("builds").count(commits[-1]) == 1 and repository.snapshot_state() == before


def test_invalid_ends_are_rejected(project, repository):
    old, new = repository.create_commit(), repository.create_commit()
    project.write_file("list.txt", "t $ true")
    for arguments, message in [
        (["--good", new, "--bad", old], "Are the two swapped?"),
        (["--good", "nowhere"], "no such commit"),
        (["--good", old, "--build", "echo no compiler; false"], "does not build: no compiler"),
    ]:
        completed = project.run_command("bisect", "commits", "t", "--list", "list.txt", *arguments)
        assert completed.status == 2 and message in completed.err


def test_host_loss_counts_once_against_its_commit_after_resuming(project, repository):
    good = repository.create_commit({"status": "0"})
    bad = repository.create_commit({"status": "1"})
    losses = project.path / "losses"
    project.write_file("list.txt", f"t $ grep -q 0 status || {{ echo >> {losses}; sleep 60; }}")
    process = project.start_command("bisect", "commits", "t", "--list=list.txt", "--good", good, "-j1")
    wait_until(losses.exists)
    project.simulate_reboot(process)
    arguments = ("bisect", "commits", "--resume", "--json", "--max-time=0.001")
    first, second = project.run_command(*arguments), project.run_command(*arguments)
    assert bad[:8] in first.err and "the machine went down" in first.err
    assert json.loads(first.out)["runs"] == json.loads(second.out)["runs"] == 1


def test_secret_in_the_build_command_is_not_stored(project, repository):
    good = repository.create_commit({"status": "0"})
    repository.create_commit({"status": "1"})
    build = "--build=INDEX_TOKEN=s3cret-of-the-index printenv INDEX_TOKEN"
    assert run_bisect(project, "t $ exit $(cat status)", "t", "--good", good, build, "--max-runs=1")["builds"] == 1
    stored_text = "".join(path.read_text() for path in project.path.glob("results/**/*.*") if path.is_file())
    assert "printenv INDEX_TOKEN" in stored_text and "s3cret" not in stored_text
