"""The output of `history`: the pass rate over time, each test's recent outcomes, and the flakiest tests."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

from faultcage.model.names import find_full_names, iterate_enclosing_names, normalize_name
from faultcage.model.outcomes import FAILING_OUTCOMES, Outcome
from faultcage.reports.analysis.digests import Digest
from faultcage.reports.analysis.flakiness import ABSENT_MARK, OUTCOME_MARKS, build_outcome_marks, measure_flakiness
from faultcage.reports.pass_rate import format_rate
from faultcage.util.errors import SetupError
from faultcage.util.text import format_count, make_printable

_MAX_RUNS = 40
_MAX_TESTS = 40
_MAX_FLAKY_TESTS = 15
_BAR_WIDTH = 20


def choose_trend(digests: list[Digest], results_directory: Path, **filters: str | None) -> list[Digest]:
    """Return the full runs among `digests` that share a trend with the newest one that matches `filters`.

    The keys of `filters` are `list`, `runtime` and `backend`, and None matches anything. Raise SetupError, which
    names `results_directory`, if no run matches.
    """
    if not digests:
        raise SetupError(f"{results_directory} holds no run yet.")
    full_runs = [digest for digest in digests if not digest.partial_reason]
    if not full_runs:
        raise SetupError(f"{results_directory} holds only partial runs, which have no trend.")
    for digest in reversed(full_runs):
        list_path = Path(digest.list_name)
        accepted_values = {
            "list": (digest.list_name, list_path.name, list_path.stem),
            "runtime": (digest.runtime, *digest.runtime.split("+")),
            "backend": (digest.backend or "unknown",),
        }
        if all(value is None or value in accepted_values[key] for key, value in filters.items()):
            return [other for other in full_runs if other.trend_key == digest.trend_key]
    options = " ".join(f"--{key} {value}" for key, value in filters.items() if value is not None)
    trend_names = sorted({_format_trend_name(digest) for digest in full_runs})
    raise SetupError(f"{results_directory} holds no full run for {options}. It has: {'; '.join(trend_names)}.")


def format_history(
    digests: list[Digest], trend: list[Digest], test_names: Sequence[str], run_count: int, show_all: bool
) -> str:
    """Describe `trend`, which is part of `digests`, and the outcomes in its last `run_count` runs.

    Only the tests in `test_names` are shown, unless it is empty. Long lists are truncated unless `show_all` is set.
    """
    recent_runs = trend[-run_count:]
    marks_by_name = build_outcome_marks(recent_runs)
    if test_names:
        marks_by_name = _select_tests(marks_by_name, test_names)
    lines = [
        *_format_trend(trend, show_all),
        *_format_excluded_runs(digests, trend),
        *_format_recent_outcomes(marks_by_name, len(recent_runs), show_all or bool(test_names)),
        *_format_flakiest_tests(marks_by_name, len(recent_runs), show_all),
    ]
    return "\n".join(map(make_printable, lines))


def _select_tests(marks_by_name: dict[str, str], test_names: Sequence[str]) -> dict[str, str]:
    """Return the entries of `marks_by_name` for `test_names`, which can be short names, files and classes too."""
    selected: dict[str, str] = {}
    for test_name in test_names:
        full_names = set(find_full_names(normalize_name(test_name), marks_by_name))
        if not full_names:
            raise SetupError(f"None of these runs has a test {test_name}.")
        for name, marks in marks_by_name.items():
            if not full_names.isdisjoint(iterate_enclosing_names(name)):
                selected[name] = marks
    return selected


def _format_trend_name(digest: Digest) -> str:
    return f"list {digest.list_name}, runtime {digest.runtime}, backend {digest.backend or 'unknown'}"


def _format_start_time(digest: Digest) -> str:
    return f"{datetime.fromtimestamp(digest.created, UTC):%Y-%m-%d %H:%M}"


def _count_passes_and_tests(digest: Digest) -> tuple[int, int]:
    return digest.outcome_counts.get(Outcome.PASS, 0), sum(digest.outcome_counts.values())


def _format_table(rows: Iterable[Sequence[object]], *headers: str) -> list[str]:
    from tabulate import tabulate

    return tabulate(list(rows), headers, disable_numparse=True).splitlines()


def _sample_runs(trend: list[Digest]) -> list[Digest]:
    """Return `_MAX_RUNS` runs of `trend`: half are its newest, and half are evenly spaced among the rest."""
    half_count = _MAX_RUNS // 2
    older_count = len(trend) - half_count
    return [trend[step * older_count // half_count] for step in range(half_count)] + trend[-half_count:]


def _format_trend(trend: list[Digest], show_all: bool) -> Iterator[str]:
    shown_runs = trend
    if len(trend) > _MAX_RUNS and not show_all:
        shown_runs = _sample_runs(trend)
    rows = []
    previous_pass_count = None
    for digest in shown_runs:
        pass_count, test_count = _count_passes_and_tests(digest)
        not_run_count = digest.outcome_counts.get(Outcome.NOT_RUN, 0)
        failing_count = sum(digest.outcome_counts.get(outcome, 0) for outcome in FAILING_OUTCOMES) - not_run_count
        pass_change = ""
        if previous_pass_count is not None and previous_pass_count != pass_count:
            pass_change = f"{pass_count - previous_pass_count:+}"
        bar = "".ljust(pass_count * _BAR_WIDTH // test_count, "#").ljust(_BAR_WIDTH, ".")
        run_name = make_printable(digest.run_directory.name)
        if not_run_count:
            run_name += f" ({not_run_count} not run)"
        pass_rate = format_rate(pass_count, test_count)
        rows.append((_format_start_time(digest), bar, pass_rate, pass_change, failing_count, run_name))
        previous_pass_count = pass_count
    yield f"Pass rate of {_format_trend_name(trend[-1])}"
    yield from _format_table(rows, "started (UTC)", "", "pass rate", "passes", "failing", "run")
    if len(shown_runs) < len(trend):
        yield f"These are {len(shown_runs)} of {len(trend)} runs, the older ones evenly spaced; --all shows each."


def _format_excluded_runs(digests: list[Digest], trend: list[Digest]) -> Iterator[str]:
    """Yield a summary of the runs in `digests` that are not in `trend`."""
    if partial_count := sum(bool(digest.partial_reason) for digest in digests):
        yield f"Partial runs, which stay out of the trend: {partial_count}."
    newest_by_trend = {digest.trend_key: digest for digest in digests if not digest.partial_reason}
    rows = []
    for trend_key, digest in newest_by_trend.items():
        if trend_key != trend[-1].trend_key:
            pass_rate = format_rate(*_count_passes_and_tests(digest))
            rows.append((make_printable(_format_trend_name(digest)), _format_start_time(digest), pass_rate))
    if rows:
        yield ""
        yield "Other trends, to be chosen with --list, --runtime and --backend"
        yield from _format_table(rows, "trend", "newest run", "pass rate")


def _build_recency_key(marks: str) -> tuple[int, bool, bool]:
    """Return a sort key for `marks`: the latest change is first and, among equals, failures precede passes."""
    last_mark = marks[-1]
    last_change_index = len(marks.rstrip(last_mark))
    return -last_change_index, not last_mark.isupper(), last_mark == OUTCOME_MARKS[Outcome.PASS]


def _format_recent_outcomes(marks_by_name: dict[str, str], run_count: int, show_all: bool) -> Iterator[str]:
    keys_by_marks = {marks: _build_recency_key(marks) for marks in set(marks_by_name.values())}
    names = sorted(marks_by_name, key=lambda name: (keys_by_marks[marks_by_name[name]], name))
    shown_names = names
    if not show_all:
        shown_names = names[:_MAX_TESTS]
    yield ""
    yield f"Outcomes in the last {format_count(run_count, 'run')}, oldest first, the tests that changed last at the top"
    for name in shown_names:
        yield f"  {marks_by_name[name]}  {name}"
    if len(shown_names) < len(names):
        yield f"  ... and {len(names) - len(shown_names)} more: name them, or give --all"
    shown_marks = set("".join({marks_by_name[name] for name in shown_names}))
    marks_by_label = OUTCOME_MARKS | {"absent": ABSENT_MARK}
    legend = [f"{mark} {label}" for label, mark in marks_by_label.items() if mark in shown_marks]
    yield f"  ({', '.join(legend)})"


def _format_flakiest_tests(marks_by_name: dict[str, str], run_count: int, show_all: bool) -> Iterator[str]:
    flakiness_by_marks = {marks: measure_flakiness(marks) for marks in set(marks_by_name.values())}
    ranking = []
    for name, marks in marks_by_name.items():
        flakiness = flakiness_by_marks[marks]
        if flakiness.is_flaky:
            score = (flakiness.transition_count + flakiness.retry_count) / (flakiness.run_count + 1)
            ranking.append((-score, name, flakiness))
    ranking.sort()
    yield ""
    if not ranking:
        yield f"No test was flaky in the last {format_count(run_count, 'run')}."
        return
    yield f"Flakiest tests ({len(ranking)})"
    yield "  transitions  retried  runs  test"
    if not show_all:
        ranking = ranking[:_MAX_FLAKY_TESTS]
    for _, name, flakiness in ranking:
        yield f"  {flakiness.transition_count:>11}  {flakiness.retry_count:>7}  {flakiness.run_count:>4}  {name}"
