"""Shell entries with `junit=` or `tap`, whose cases each get a row."""

import json
import shutil

import pytest

from faultcage.adapters.shell_tap import parse_tap

CLEAN_XML = '<testsuite><testcase classname="S" name="a"/><testcase classname="S" name="b"/></testsuite>'
FAILING_XML = """<testsuite><testcase classname="S" name="a"/>
<testcase classname="S" name="b"><failure message="ValueError: bad stride given">the stack of b</failure></testcase>
</testsuite>"""
FAULT_XML = FAILING_XML.replace("the stack of b", "CUDA error: an illegal memory access was encountered")


@pytest.fixture
def harness_project(project):
    project.write_file("clean.xml", CLEAN_XML)
    project.write_file("failing.xml", FAILING_XML)
    project.write_file("fault.xml", FAULT_XML)
    return project


def test_entry_fails_unless_its_report_is_fresh_and_complete_and_its_exit_is_clean(harness_project):
    harness_project.write_file("stale.xml", CLEAN_XML)
    harness_project.write_file("mixed/old.xml", CLEAN_XML)
    harness_project.write_file("rewritten.xml", CLEAN_XML)
    finished = harness_project.run_list(
        r"""
        [junit=rewritten.xml] clean $ cp -p clean.xml rewritten.xml
        [junit=parts/*.xml] glob $ mkdir parts; cp clean.xml parts/1.xml; cp clean.xml parts/2.xml
        [junit=1.xml] missing $ true
        [junit=stale.xml] stale $ true
        [junit=mixed] partly_stale $ cp clean.xml mixed/new.xml
        [junit=2.xml] truncated $ head -c 60 clean.xml > 2.xml
        [junit=3.xml] empty $ echo '<testsuites/>' > 3.xml
        [junit=4.xml xfail] status $ cp clean.xml 4.xml; exit 3
        [junit=5.xml] crashed $ cp clean.xml 5.xml; kill -SEGV $$
        [junit=6.xml timeout=2] hung $ cp clean.xml 6.xml; sleep 600
        [junit=7.xml] hidden_failure $ cp failing.xml 7.xml
        [junit=8.xml] faulted $ cp fault.xml 8.xml; exit 1
        [junit=9.xml] skipped $ exit 77
        [tap] short $ printf '1..2\nok 1 - a\n'
        [tap] bailed $ printf '1..1\nok 1 - a\nBail out! no device\n'
        [tap] no_cases $ echo '1..0 # SKIP'
        [tap] noisy $ echo 'not ok 2' >&2; printf 'ok 1 - a\n1..1\n'
        [tap] counted $ yes 'not ok' | head -77; echo 1..77; exit 77
        """
    )
    entry_outcomes = {name: outcome for name, outcome in finished.outcomes.items() if "::" not in name}
    assert entry_outcomes == {
        **dict.fromkeys(["clean", "glob", "noisy"], "pass"),
        **dict.fromkeys(["missing", "stale", "partly_stale", "truncated", "empty"], "error"),
        **dict.fromkeys(["short", "bailed", "no_cases"], "error"),
        **dict.fromkeys(["status", "hidden_failure", "counted"], "fail"),
        "crashed": "crash",
        "hung": "timeout",
        "faulted": "gpu_fault",
        "skipped": "skip",
    }
    assert finished.status == 1
    for name in ("clean::S.b", "glob::S.a (2)", "crashed::S.a", "hung::S.a", "short::a"):
        assert finished.outcomes[name] == "pass"
    assert finished.outcomes["faulted::S.b"] == "gpu_fault"
    assert "stale::S.a" not in finished.rows
    assert "did not write stale.xml" in finished.rows["stale"]["reason"]
    assert finished.rows["bailed"]["reason"] == "Bail out! no device"
    assert "ok 1 - a" in harness_project.read_log("short")


def test_failed_case_is_grouped_shown_rerun_and_compared_by_its_name(harness_project):
    list_text = "[junit=out.xml] suite $ cp $REPORT out.xml\nother $ true"
    harness_project.env["REPORT"] = "clean.xml"
    assert harness_project.run_list(list_text).status == 0
    baseline = harness_project.latest.resolve()

    harness_project.env["REPORT"] = "failing.xml"
    finished = harness_project.run_list(list_text)
    assert finished.outcomes == {"suite": "fail", "other": "pass", "suite::S.a": "pass", "suite::S.b": "fail"}
    (group,) = json.loads(harness_project.run_command("triage", "--json").out)["groups"]
    assert group["tests"] == ["suite::S.b"]
    assert finished.rows["suite"]["group"] == group["id"]
    assert harness_project.run_command("log", "S.b").out.endswith("the stack of b\n")
    assert "the stack of b" in harness_project.run_command("report", "--junit=-", "--html=page.html").out
    comparison = harness_project.run_command("compare", baseline, "latest")
    assert comparison.status == 1
    assert "suite::S.b" in comparison.out
    assert f"[xfail={group['id']}]" in harness_project.run_command("suggest", "--xfail", group["id"]).err

    assert list(harness_project.run_command("--failed").rows) == ["suite", "suite::S.a", "suite::S.b"]
    assert "is a case of suite" in harness_project.run_command("stress", "--list=list.txt", "suite::S.b").err
    harness_project.env["REPORT"] = "clean.xml"
    assert harness_project.run_list(list_text, "suite::S.b").status == 0
    assert harness_project.run_list(list_text, "suite::S.c").rows["suite"]["reason"] == "it reported no case S.c"


def test_retries_and_marks_apply_to_each_case(harness_project):
    finished = harness_project.run_list(
        """
        [junit=1.xml] retried $ if [ -e 1.xml ]; then cp clean.xml 1.xml; else cp failing.xml 1.xml; exit 1; fi
        [junit=2.xml] marked $ cp failing.xml 2.xml; exit 1
        [xfail] marked::S.b  # stride
        [junit=3.xml] quarantined $ cp failing.xml 3.xml; exit 1
        [quarantine] quarantined::*b
        [junit=4.xml xfail] whole $ cp failing.xml 4.xml; exit 1
        [junit=5.xml] fixed $ cp clean.xml 5.xml
        [xfail] "fixed::S.b"
        [junit=6.xml] other_group $ cp failing.xml 6.xml; exit 1
        [xfail=g00000000] other_group::S.b
        """,
        "--retries=1",
    )
    outcomes = finished.outcomes
    entry_names = [name for name in outcomes if "::" not in name]
    assert {outcomes[f"{name}::S.a"] for name in entry_names} == {"pass"}
    assert {name: (outcomes[name], outcomes[f"{name}::S.b"]) for name in entry_names} == {
        "retried": ("flaky", "flaky"),
        "marked": ("pass", "xfail"),
        "quarantined": ("pass", "fail"),
        "whole": ("xfail", "xfail"),
        "fixed": ("fail", "xpass"),
        "other_group": ("fail", "fail"),
    }
    assert finished.rows["quarantined::S.b"]["cause"] == "quarantined"
    assert finished.rows["marked"]["attempts"] == "1"


def test_run_fails_if_its_only_case_is_an_expected_failure(project):
    finished = project.run_list("[tap] suite $ printf '1..1\\nnot ok 1 - a\\n'\n[xfail] suite::a")
    assert (finished.status, finished.outcomes) == (1, {"suite": "skip", "suite::a": "xfail"})


@pytest.mark.parametrize("line", ["#suite::S.b", '##"suite::two words"', "##suite::two words", "suite::S.b"])
def test_line_that_would_select_or_exclude_a_case_is_refused(project, line):
    finished = project.run_list(f"[tap] suite $ touch started\n{line}")
    assert finished.status == 2
    assert "is a case of suite" in finished.err
    assert not (project.path / "started").exists()


def test_cases_survive_resuming_and_merging(harness_project):
    list_text = "".join(f"[junit=out.xml] {name} $ cp failing.xml out.xml\n" for name in "abc")
    harness_project.run_list(list_text, "--shard=2/2")
    shards = [harness_project.latest.resolve()]
    assert "not_run" in harness_project.run_list(list_text, "--shard=1/2", "-x", "-j1").outcomes.values()
    harness_project.run_command("--resume")
    merged = harness_project.run_command("merge", *shards, harness_project.latest.resolve())
    assert [merged.outcomes[f"{name}::S.{case}"] for name in "abc" for case in "ab"] == ["pass", "fail"] * 3
    assert (harness_project.latest / merged.rows["b::S.b"]["log"]).exists()


def test_secret_in_a_report_is_masked(harness_project):
    harness_project.write_file(
        "failing.xml", FAILING_XML.replace("stride", "s3cr3t-v4lue").replace('"a"', '"s3cr3t-v4lue"')
    )
    finished = harness_project.run_list("[junit=out.xml] a $ cp failing.xml out.xml", env={"API_TOKEN": "s3cr3t-v4lue"})
    assert finished.outcomes["a::S.***"] == "pass"
    for name in ("results.csv", "journal.jsonl"):
        assert "s3cr3t" not in (harness_project.latest / name).read_text()


@pytest.mark.skipif(not (shutil.which("bats") and shutil.which("prove")), reason="needs bats and Perl's Test::More")
def test_tap_of_bats_and_perl_has_the_counts_of_its_producer(project):
    project.write_file("a.bats", '@test "adds" { true; }\n@test "fails" { false; }\n@test "skips" { skip "no gpu"; }\n')
    project.write_file(
        "a.t",
        """
        use Test::More;
        ok(1, "one # two"); is(1, 2, "equal");
        TODO: { local $TODO = "later"; ok(0, "todo"); }
        subtest group => sub { ok(1, "inner"); done_testing; };
        done_testing;
        """,
    )
    finished = project.run_list("[tap] bats $ bats a.bats\n[tap] perl $ perl a.t")
    assert finished.outcomes == {
        **dict.fromkeys(["bats::adds", "perl::one # two", "perl::group"], "pass"),
        **dict.fromkeys(["bats", "bats::fails", "perl", "perl::equal"], "fail"),
        "bats::skips": "skip",
        "perl::todo": "xfail",
    }
    assert finished.rows["perl::equal"]["reason"] == "got: '1'; expected: '2'"


@pytest.mark.parametrize(
    ("stream_text", "expected_error"),
    [
        ("\ufeffTAP version 14\r\n1..2\r\nok 2\r\nok 1\r\n", ""),
        ("ok 1\n", "no TAP plan"),
        ("1..1\nok 1\nok 2\n", "reported 2 cases"),
        ("1..2\nok 1\nok 1\n", "case 1 twice"),
        ("1..2\nok 1\nok 3\n", "reported case 3"),
        ("ok 1\n1..2\nok 2\n", "after the closing plan"),
        ("1..1\nok 1\n1..1\n", "second plan"),
        ("1..1\nok 1\n    Bail out!\n", "Bail out!"),
    ],
)
def test_tap_is_complete_only_if_its_plan_is_met(stream_text, expected_error):
    error_message = parse_tap(stream_text).error_message
    assert expected_error in error_message
    assert bool(error_message) == bool(expected_error)


def test_only_todo_excuses_a_failed_tap_case():
    cases = parse_tap("not ok - a # SKIP\nnot ok - b \\# TODO\nnot ok - c # todo\nnot ok - d # TODOS\n1..4\n").cases
    assert [case.outcome for case in cases] == ["fail", "fail", "xfail", "fail"]
