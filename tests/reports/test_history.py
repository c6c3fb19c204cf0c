import os
import re
import shutil
import tracemalloc

import pytest
from stored_runs import run_command, store_run

from faultcage.reports.analysis.digests import DIGEST_FILE_NAME
from faultcage.util.errors import SetupError


def run_history(results_directory, *arguments):
    return run_command("history", "--results", results_directory, *arguments)


def extract_pass_rates(out):
    return re.findall(r"[#.]{20}  (\S+)%", out)


def test_trend_has_only_full_runs_of_one_list_runtime_and_backend(tmp_path):
    store_run(tmp_path, {"a": "pass", "b": "crash"})
    store_run(tmp_path, {"a": "fail", "b": "fail"}, backend="rocm")
    store_run(tmp_path, {"a": "fail", "b": "fail"}, runtime="embedded")
    store_run(tmp_path, {"z": "pass"}, name="smoke")
    store_run(tmp_path, {"a": "pass", "b": "known_fault"})
    shutil.copytree(store_run(tmp_path, {"a": "pass", "b": "pass"}), tmp_path / "copy")
    for partial in ("named tests", "shard 1/2", "stress", "bisect order"):
        store_run(tmp_path, {"a": "fail"}, partial=partial)
    out = run_history(tmp_path).out
    assert extract_pass_rates(out) == ["50.0", "50.0", "100.0"]
    assert "  Ck.  b\n  ...  a\n" in out and "out of the trend: 4" in out and "backend rocm" in out
    assert extract_pass_rates(run_history(tmp_path, "--backend", "rocm").out) == ["0.0"]
    assert extract_pass_rates(run_history(tmp_path, "--runtime", "embedded").out) == ["0.0"]
    assert extract_pass_rates(run_history(tmp_path, "--list", "testlists/smoke.txt").out) == ["100.0"]
    with pytest.raises(SetupError, match="It has: list all"):
        run_history(tmp_path, "--backend", "tpu")


def test_single_fix_or_regression_is_not_flakiness(tmp_path):
    marks_by_name = {"fixed": "FF....", "broke": "....FF", "paused": ".Nk.N.", "often": ".F.F.F", "once": "..F..."}
    marks_by_name["retried"] = ".....~"
    outcomes_by_mark = {".": "pass", "F": "fail", "N": "not_run", "k": "known_fault", "~": "flaky"}
    for day in range(6):
        store_run(tmp_path, {name: outcomes_by_mark[marks[day]] for name, marks in marks_by_name.items()})
    out = run_history(tmp_path).out
    assert all(f"  {marks}  {name}\n" in out for name, marks in marks_by_name.items())
    flakiest = [line.split() for line in out.partition("Flakiest")[2].splitlines()[2:]]
    assert flakiest == [["5", "0", "6", "often"], ["2", "0", "6", "once"], ["0", "1", "6", "retried"]]
    named = run_history(tmp_path, "broke", "--last", "3").out
    assert "  .FF  broke\n" in named and "often" not in named
    with pytest.raises(SetupError, match="has a test bro"):
        run_history(tmp_path, "bro")


def test_digest_is_rebuilt_when_stale_or_damaged(tmp_path):
    run_directory = store_run(tmp_path, {"a": "pass"})
    journal_text = (run_directory / "journal.jsonl").read_text()
    (run_directory / "journal.jsonl").write_text("".join(journal_text.splitlines(keepends=True)[:3]))
    assert "(1 not run)" in run_history(tmp_path).out
    (run_directory / "journal.jsonl").write_text(journal_text)
    assert extract_pass_rates(run_history(tmp_path).out) == ["100.0"]
    (run_directory / DIGEST_FILE_NAME).write_text("[1")
    (store_run(tmp_path, {"a": "fail"}) / "journal.jsonl").write_text("rubbish\n")
    completed = run_history(tmp_path)
    assert extract_pass_rates(completed.out) == ["100.0"] and "A run is left out" in completed.err


def test_history_without_runs_exits_2(project):
    completed = project.run_command("history")
    assert completed.status == 2 and "no run yet" in completed.err


def test_oversized_digest_is_rebuilt_without_being_read_into_memory(tmp_path):
    digest_path = store_run(tmp_path, {"a": "pass"}) / DIGEST_FILE_NAME
    run_history(tmp_path)
    content = digest_path.read_bytes()
    for valid_prefix in (b"", content.splitlines(keepends=True)[0]):
        digest_path.write_bytes(valid_prefix)
        os.truncate(digest_path, 2**28)
        tracemalloc.start()
        output = run_history(tmp_path).out
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert "  .  a\n" in output and peak_bytes < 2**24
        assert digest_path.read_bytes() == content
