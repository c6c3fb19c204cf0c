import csv
import itertools

import pytest
from stored_runs import UNSAFE_NAMES, run_command, store_run

from faultcage.model.outcomes import FAILING_OUTCOMES, Outcome
from faultcage.model.records import Result
from faultcage.reports.analysis.compare import Change, ComparedRun, compare_runs, count_regressions
from faultcage.reports.analysis.saved_table import Line, read_table
from faultcage.util.errors import SetupError


def create_compared_run(outcome):
    if outcome is None:
        return ComparedRun("", {})
    return ComparedRun("", {"t": Line("t", outcome, "", "", 1.0, "", "")})


def test_regression_is_a_new_failing_row_a_worse_failure_or_a_lost_pass():
    fatal_outcomes = {"crash", "gpu_fault", "timeout"}
    regressions_from = {
        **dict.fromkeys(("pass", "flaky"), {None, *Outcome} - {"pass", "flaky"}),
        "xpass": {None, *Outcome} - {"pass", "flaky", "xpass"},
        "not_run": FAILING_OUTCOMES - {"not_run"},
        **dict.fromkeys(("xfail", "known_fault"), FAILING_OUTCOMES - {"xpass"}),
        **dict.fromkeys(("fail", "error"), fatal_outcomes),
        **dict.fromkeys(fatal_outcomes, ()),
    }
    for old, new in itertools.product([None, *Outcome], repeat=2):
        expected = new in regressions_from.get(old, FAILING_OUTCOMES)
        assert bool(count_regressions(compare_runs(create_compared_run(old), create_compared_run(new)))) == expected, (
            old,
            new,
        )
    assert compare_runs(create_compared_run("xfail"), create_compared_run("xpass"))[Change.FIXED]


def test_partial_run_passes_the_gate_only_with_the_partial_option(tmp_path):
    before = store_run(tmp_path, {"a": "pass", "b": "pass", "c": "pass", "d": "fail"})
    partial_run = store_run(tmp_path, {"a": "pass"}, partial="named tests")
    default_comparison = run_command("compare", before, partial_run)
    assert default_comparison.status == 1 and "absent" not in default_comparison.out
    assert "partial (named tests) and left out 2 tests that passed before" in default_comparison.out

    def compare_partial(outcomes, **options):
        return run_command("compare", before, store_run(tmp_path, outcomes, **options), "--partial").status

    assert run_command("compare", before, partial_run / "results.csv", "--partial").status == 0
    assert compare_partial({"a": "pass", "b": "not_run"}, partial="named tests") == 0
    assert compare_partial({"a": "fail"}, partial="named tests") == 1
    assert compare_partial({"a": "pass"}) == 1  # a full run left nothing out, so b and c have vanished
    with pytest.raises(SetupError, match="ran no test"):
        compare_partial({"a": "not_run", "k": "known_fault", "s": "skip"}, partial="named tests")


def test_unattributed_fault_is_a_regression_unless_the_baseline_has_the_same_candidates():
    def create_run_with_faults(*candidate_lists):
        rows = {}
        for number, candidates in enumerate(candidate_lists, 1):
            name = f"(fault {number})"
            rows[name] = Line(name, "gpu_fault", "", f"Xid; suspects: {candidates}", None, "", "")
        return ComparedRun("", rows)

    assert count_regressions(compare_runs(create_run_with_faults("a"), create_run_with_faults("b"))) == 1
    assert count_regressions(compare_runs(create_run_with_faults("a", "b, c"), create_run_with_faults("c, b"))) == 0


def test_added_and_removed_failure_groups_are_listed(tmp_path):
    def create_error(message):
        return Result(Outcome.ERROR, message=message)

    unchanged, marked = create_error("KeyError: 'stride'"), create_error("OSError: no compiler")
    before = store_run(
        tmp_path, {"a": create_error("TypeError: no bf16"), "b": "pass", "c": "pass", "d": unchanged, "e": marked}
    )
    broken = create_error("ValueError: negative size")
    after = store_run(tmp_path, {"a": "pass", "b": broken, "c": broken, "d": unchanged, "e": "xfail"})
    for pair in ((before, after), (before / "results.csv", after / "results.csv")):
        out = run_command("compare", *pair).out
        assert "New failure groups (1):\n  2 tests: ValueError: negative size  [g" in out
        assert "Vanished failure groups (1):\n  1 test: TypeError: no bf16  [g" in out
    (tmp_path / "old.csv").write_text("test,outcome\nd,error\n")
    assert "failure groups" not in run_command("compare", tmp_path / "old.csv", after).out


def test_changed_versions_are_listed(tmp_path):
    runs = [
        store_run(tmp_path, {"a": "pass"}, versions={"torch": torch, "driver": "580.1"}) for torch in ("2.12", "2.13")
    ]
    assert "Versions that changed: torch 2.12 -> 2.13\n" in run_command("compare", *runs).out


def test_changes_are_listed_under_their_type(tmp_path):
    def create_pass(seconds):
        return Result(Outcome.PASS, duration=seconds)

    same = {
        "same": "fail",
        "fixed": "crash",
        "cause": "gpu_fault/memory_fault",
        "slow": create_pass(1),
        "noise": create_pass(0.01),
    }
    later = same | {
        "fixed": "pass",
        "cause": "gpu_fault/device_hang",
        "slow": create_pass(3),
        "noise": create_pass(0.2),
    }
    before = store_run(tmp_path, same | {"broke": "pass", "hidden": "pass", "gone": "pass"})
    completed = run_command(
        "compare", before, store_run(tmp_path, later | {"broke": "timeout", "hidden": "known_fault"})
    )
    assert completed.status == 1
    assert dict(block.split("\n  ") for block in completed.out.split("\n\n")[:-1] if "failure groups" not in block) == {
        "New failures (1), a regression:": "broke: pass -> timeout",
        "No longer pass (1), a regression:": "hidden: pass -> known_fault",
        f"{Change.VANISHED_PASS.value} (1), a regression:": "gone: pass -> absent",
        "Fixed (1):": "fixed: crash -> pass",
        f"{Change.CHANGED_CAUSE.value} (1):": "cause: gpu_fault (memory_fault) -> gpu_fault (device_hang)",
        "Slower (1):": "slow: 1.00 s -> 3.00 s",
    }
    harmless_comparison = run_command("compare", store_run(tmp_path, same), store_run(tmp_path, later, backend="rocm"))
    assert harmless_comparison.status == 0 and "differ in runtime or backend" in harmless_comparison.out


def resave_csv(source, target, change=lambda row: row, title="", encoding="utf-8", **dialect):
    with source.open(newline="", encoding="utf-8") as file:
        rows = [change(row) for row in csv.reader(file)]
    with target.open("w", newline="", encoding=encoding) as file:
        file.write(title)
        csv.writer(file, **dialect).writerows(rows)
    return target


def convert_numeric_cells(row):
    return [{"007": "7", "true": "TRUE"}.get(row[0], row[0]), *row[1:5], row[5].replace(".", ","), *row[6:]]


SAVE_OPTIONS = {
    "as it is": {},
    "with a mark and every cell quoted": {"encoding": "utf-8-sig", "quoting": csv.QUOTE_ALL},
    "in a locale with decimal commas": {"delimiter": ";", "change": convert_numeric_cells, "title": "sep=;\r\n"},
    "with tabs below a title": {"delimiter": "\t", "title": "Nightly, Tuesday\n\n"},
    "without the apostrophes": {"change": lambda row: [cell.removeprefix("'") for cell in row]},
    "with its columns rearranged": {"change": lambda row: ["", *reversed(row), "mine"]},
}


@pytest.mark.parametrize("variant", SAVE_OPTIONS)
def test_csv_saved_by_a_spreadsheet_equals_its_run(tmp_path, variant):
    names = [*UNSAFE_NAMES, "007", "true", "NA", " padded ", "a,b;c", "lone\rreturn"]
    run_directory = store_run(tmp_path, {name: Result(Outcome.PASS, duration=1.25) for name in names} | {"bad": "fail"})
    saved = resave_csv(run_directory / "results.csv", tmp_path / "saved.csv", **SAVE_OPTIONS[variant])
    assert [line.duration_s for line in read_table(saved)] == [1.25] * len(names) + [0.01]
    for pair in ((run_directory, saved), (saved, run_directory)):
        completed = run_command("compare", *pair)
        assert completed.status == 0 and completed.out.startswith("Before"), completed.out


@pytest.mark.parametrize(
    ("content", "error_pattern"),
    [
        (b"", "no header"),
        (b"test,outcome\n", "no rows"),
        (b"test,outcome\na,pass\nb,pas", r":3: 'pas' is not an outcome"),
        (b"test,outcome\n,fail\n", "no test name"),
        (b'test,outcome,reason\na,pass,"open\nb,fail,\n', "quoting is invalid"),
        (b"test,outcome\na,fail\na,pass\n", "a twice"),
        (b"test,outcome,outcome\na,pass,fail\n", "two columns"),
        (b"test,outcome\ncaf\xe9,pass\n", "not UTF-8"),
        ("test,outcome\na,pass\n".encode("utf-16"), "UTF-16"),
    ],
)
def test_invalid_csv_is_refused_with_its_cause(tmp_path, content, error_pattern):
    (tmp_path / "bad.csv").write_bytes(content)
    with pytest.raises(SetupError, match=error_pattern):
        run_command("compare", tmp_path / "bad.csv", tmp_path / "bad.csv")
