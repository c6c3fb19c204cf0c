import json
import shutil
import subprocess

import pytest
from project import Project
from stored_runs import run_command

import faultcage
from faultcage.results.journal import read_run
from faultcage.util.errors import SetupError

LIST = """
zeta $ echo from zeta
fails $ echo from fails; exit 1
crashes $ kill -SEGV $$
skips $ exit 77
#known $ false
[xfail] expected $ false
alpha $ true
retried $ test -e "once.$RUN" || { touch "once.$RUN"; exit 1; }
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A full run and three shards of a list with failures, and three shards of one with none."""
    project = Project(tmp_path_factory.mktemp("shards"))
    project.write_file("mixed.txt", LIST)
    project.write_file("green.txt", "a $ true\nb $ true\n")
    jobs = {"whole": {"list": "mixed.txt"}}
    for number in (1, 2, 3):
        jobs |= {f"{name}{number}": {"list": f"{name}.txt", "shard": (number, 3)} for name in ("mixed", "green")}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project.path)
        for name, arguments in jobs.items():
            patch.setenv("RUN", name)
            faultcage.run(**arguments, retries=1, devices="cpu", results=name)
    return project.path


def merge_shards(project, *shards):
    completed = run_command("merge", *shards, "--results", project.path / "results")
    return completed, {name: row["outcome"] for name, row in project.read_rows().items()}


def copy_run_with_edit(source, target, kind, change):
    shutil.copytree(source / "latest", target)
    records = [json.loads(line) for line in (target / "journal.jsonl").read_text().splitlines()]
    change(next(record for record in records if record["record"] == kind))
    (target / "journal.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return target


def test_three_merged_shards_equal_one_full_run(runs, project):
    for number in (1, 2, 3):
        shutil.copytree(runs / f"mixed{number}", project.path / f"s{number}", symlinks=True)
    assert project.run_command("merge", "s3", "s1", "s2").status == 1
    for number in (1, 2, 3):
        shutil.rmtree(project.path / f"s{number}")
    columns = ["test", "outcome", "cause", "reason", "attempts", "exit_code", "signal"]
    full_run, merged_run = faultcage.load(runs / "whole"), faultcage.load(project.latest)
    assert merged_run[columns].equals(full_run[columns]) and full_run.outcome.nunique() == 7
    assert "from fails" in project.read_log("fails") and "from zeta" in project.read_log("zeta")
    assert project.read_rows()["fails"]["group"] == full_run.set_index("test").group["fails"] != ""
    assert run_command("compare", runs / "whole", project.latest).status == 0
    assert "25.0% (2 of 8)" in run_command("history", "--results", project.path / "results").out


def test_valid_merge_passes_with_an_empty_shard_and_a_glob(runs, project):
    completed, outcomes = merge_shards(project, runs / "green1", runs / "green2", *(runs / "green3").iterdir())
    assert (completed.status, outcomes) == (0, {"a": "pass", "b": "pass"})


def create_invalid_shard_sets(runs, scratch):
    one, two, three = (runs / f"green{number}" for number in (1, 2, 3))

    def edit_second_shard(kind, change):
        return [one, copy_run_with_edit(two, scratch / str(len(list(scratch.iterdir()))), kind, change), three]

    return {
        "shard 2/3 is missing": [one, three],
        "shard 3/3 is missing": [one, two],
        "shards 2/3 to 3/3 are missing": [one],
        "shard 2/3 is repeated": [one, two, two, three],
        "its list differs": [one, runs / "mixed2", three],
        "its backend differs": edit_second_shard("session", lambda record: record.update(backend="rocm")),
        "its set of tests differs": edit_second_shard("plan", lambda record: record["whole"].append("c")),
        "its number of shards differs": edit_second_shard(
            "header", lambda record: record["settings"].update(shard=[2, 4])
        ),
        "its --sanitize differs": edit_second_shard("header", lambda record: record["settings"].update(sanitize=True)),
        "before its last probes": edit_second_shard("end", lambda record: record.update(complete=False)),
        "before its tests were discovered": edit_second_shard("plan", lambda record: record.update(record="damaged")),
        "of the journal is damaged": edit_second_shard("finish", lambda record: record.update(record="damaged")),
        "do not hold each test once": edit_second_shard("plan", lambda record: record["tests"][0].update(name="a")),
    }


def test_bad_merge_fails_in_every_report(runs, project):
    (project.path / "edited").mkdir()
    merge_shards(project, *(runs / f"green{number}" for number in (1, 2, 3)))
    valid_merge = project.latest.resolve()
    for error_message, shards in create_invalid_shard_sets(runs, project.path / "edited").items():
        completed, _ = merge_shards(project, *shards)
        assert completed.status == 1 and error_message in completed.out, completed.out
        assert faultcage.load(project.latest).attrs["status"] == 1
        reported = run_command("report", project.latest, "--junit", "-")
        assert reported.status == 1 and "<error" in reported.out and error_message in reported.out
        for invalid_merge in (project.latest, project.latest / "results.csv"):
            assert run_command("compare", valid_merge, invalid_merge).status == 1
            with pytest.raises(SetupError, match="cannot be the baseline"):
                run_command("compare", invalid_merge, invalid_merge)
    history_output = run_command("history", "--results", project.path / "results").out
    assert "out of the trend" in history_output and "in the last 1 run," in history_output


def test_a_merge_keeps_its_shards_versions_and_narrowing(runs, project):
    def copy_with_torch_version(number, version):
        copy = project.path / f"{number}-{version}"
        copy_run_with_edit(
            runs / f"green{number}", copy, "plan", lambda record: record.update(narrowed_by="GTEST_FILTER")
        )
        with (copy / "journal.jsonl").open("a") as file:
            print(json.dumps({"record": "versions", "versions": {"torch": version, "driver": str(number)}}), file=file)
        return copy

    one, three = copy_with_torch_version(1, "2.9"), runs / "green3"
    completed, _ = merge_shards(project, one, copy_with_torch_version(2, "2.9"), three)
    assert completed.status == 0 and "partial run (GTEST_FILTER)" in completed.out
    assert read_run(project.latest).versions["torch"] == "2.9"
    completed, _ = merge_shards(project, one, copy_with_torch_version(2, "2.8"), three)
    assert completed.status == 1 and "torch is 2.9 in shard 1/3 but 2.8 in shard 2/3" in completed.out


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_merge_fails_for_shards_of_different_builds(project, monkeypatch):
    def run_shell(command):
        subprocess.run(command, shell=True, check=True, cwd=project.path)

    def run_shard(number):
        return faultcage.run("list.txt", shard=(number, 2), devices="cpu", results=f"s{number}").attrs["folder"]

    monkeypatch.chdir(project.path)
    project.write_file("list.txt", "a $ ./a\nb $ ./b")
    project.write_file("k.c", "int k(void) { return 0; } int version = V;")
    project.write_file("t.c", "int k(void); int main(void) { return k(); } int own = V;")
    library, program = "cc -shared -fPIC k.c -o libk.so", "cc t.c -L. -lk -Wl,-rpath,'$ORIGIN' -o a"
    commit = "git -c user.name=t -c user.email=t@example.invalid commit -qam change"
    run_shell(f"{library} -DV=1 && {program} -DV=1 && cp a b && git init -q && git add k.c && {commit}")
    first = run_shard(1)
    assert merge_shards(project, first, run_shard(2))[0].status == 0
    for change, part in [
        (f"{library} -DV=2 -Wl,--build-id=none", "libk.so is "),
        (f"{program} -DV=2", "a is "),
        ("echo >> k.c", "the uncommitted change is none in shard 1/2 but "),
        (commit, "the commit is "),
    ]:
        run_shell(change)
        completed, outcomes = merge_shards(project, first, second := run_shard(2))
        assert completed.status == 1 and f"different builds: {part}" in completed.out and outcomes["b"] == "pass"
    completed, _ = merge_shards(project, first, second, "--mixed-builds")
    assert completed.status == 0 and "different builds" in completed.out


def test_resume_does_not_run_a_missing_shard(runs, project):
    completed, outcomes = merge_shards(project, runs / "green1", runs / "green3")
    assert outcomes == {"a": "pass", "b": "not_run"} and "--resume" not in completed.out
    resumed = project.run_command("--resume")
    assert (resumed.status, resumed.outcomes) == (2, outcomes)


def test_an_interrupted_shard_fails_the_merge_until_it_is_resumed(runs, project):
    incomplete_shard = shutil.copytree(runs / "green2" / "latest", project.path / "cut")
    journal = incomplete_shard / "journal.jsonl"
    journal.write_text(journal.read_text().partition('"finish"')[0])
    completed, outcomes = merge_shards(project, runs / "green1", incomplete_shard, runs / "green3")
    assert (completed.status, outcomes) == (1, {"a": "pass", "b": "not_run"})
    resumed = project.run_command("--resume")
    assert (resumed.status, resumed.outcomes) == (0, {"a": "pass", "b": "pass"})


def test_a_run_that_stopped_before_its_last_probes_passes_no_gate(runs, project):
    incomplete_shard = copy_run_with_edit(
        runs / "green1", project.path / "cut", "end", lambda record: record.update(complete=False)
    )
    with pytest.raises(SetupError, match="last probes"):
        run_command("compare", runs / "green1", incomplete_shard)
    assert run_command("compare", runs / "green1", incomplete_shard, "--partial").status == 0
    for format_option, failure in (("--junit", 'errors="1"'), ("--markdown", "` failed"), ("--html", ">failed<")):
        report = run_command("report", incomplete_shard, format_option, "-").out
        assert failure in report and "last probes" in report


def test_merge_refuses_a_run_that_is_not_a_shard(runs, project):
    with pytest.raises(SetupError, match="not a shard"):
        merge_shards(project, runs / "whole")
    assert not (project.path / "results").exists()


def test_a_refused_merge_does_not_leave_an_earlier_run_as_the_latest(project):
    project.run_list("a $ true")
    shutil.copy(project.latest / "results.csv", project.path / "baseline.csv")
    assert project.run_command("merge", "shards/*").status == 2
    gate = project.run_command("compare", "baseline.csv", "latest")
    assert gate.status == 2 and "a merge that was refused" in gate.err
