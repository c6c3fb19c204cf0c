"""A user's regular expression has a timeout."""

import re
from concurrent.futures import ThreadPoolExecutor

from faultcage.model.patterns import Pattern, PatternTimeoutError

EXPONENTIAL_PATTERN, TEXT = "(a+)+$", "a" * 60 + "!"


def test_pattern_timeout_is_an_error_despite_xfail_and_will_fail(project):
    finished = project.run_list(
        f"""
        [xfail will_fail fail_regex='{EXPONENTIAL_PATTERN}'] slow $ echo {TEXT}
        [pass_regex='(a+)!'] quick $ echo {TEXT}
        [pass_regex='x{{d}}'] braces $ echo {TEXT}
        """,
        *("--devices", "cpu", "--jobs", "1"),
    )
    assert finished.outcomes == {"slow": "error", "quick": "pass", "braces": "fail"}
    assert "took more than 2 s" in finished.rows["slow"]["reason"]
    assert not project.find_processes()


def test_signature_timeout_stops_the_run_and_keeps_the_fault(project):
    project.write_file("slow.toml", f"[[signature]]\ncause='none'\nregex='{EXPONENTIAL_PATTERN}'")
    line = f"faults $ echo {TEXT} an illegal memory access was encountered; false\nlater $ sleep 600"
    finished = project.run_list(line, "--devices=cpu", "-j1", "--signatures=slow.toml")
    assert (finished.status, finished.outcomes) == (2, {"faults": "gpu_fault", "later": "not_run"})
    assert "slow.toml, signature 1" in finished.err


def test_pattern_search_and_timeout_work_in_any_thread():
    with ThreadPoolExecutor(4) as pool:
        error = pool.submit(Pattern(re.compile(EXPONENTIAL_PATTERN), "mine").search, TEXT).exception()
        matches = pool.map(Pattern(re.compile("b+"), "mine").search, ("a" * length + "b" for length in range(50)))
        assert list(matches) == [(length, length + 1) for length in range(50)]
    assert isinstance(error, PatternTimeoutError)
