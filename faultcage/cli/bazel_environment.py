"""Bazel's test protocol, for when `runtests` is itself a Bazel test: sharding, `--test_filter` and the XML report."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from faultcage.util.errors import SetupError

if TYPE_CHECKING:
    from faultcage.state.run_state import RunState


def apply_to_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return the parsed `options` with Bazel's shard, unless they have one, and with its filter added to -k."""
    return options | {"shard": options["shard"] or _claim_shard(), "keyword": _add_test_filter(options["keyword"])}


def _claim_shard() -> tuple[int, int] | None:
    """Return Bazel's shard, numbered from 1, and the shard count.

    Touch the status file, without which Bazel assumes that every shard ran all tests.
    """
    shard_count = os.environ.get("TEST_TOTAL_SHARDS")
    shard_index = os.environ.get("TEST_SHARD_INDEX", "")
    if not shard_count:
        return None
    if not (shard_count.isdecimal() and shard_index.isdecimal()):
        raise SetupError(f"TEST_TOTAL_SHARDS={shard_count} and TEST_SHARD_INDEX={shard_index} must both be integers.")
    if status_file := os.environ.get("TEST_SHARD_STATUS_FILE"):
        Path(status_file).touch()
    return int(shard_index) + 1, int(shard_count)


def _add_test_filter(keyword_expression: str | None) -> str | None:
    """Combine `keyword_expression` with `--test_filter`, which has googletest's syntax `A:B-C:D`."""
    test_filter = os.environ.get("TESTBRIDGE_TEST_ONLY", "").strip()
    # A hyphen in any other position is part of a name.
    included, *excluded = map(_convert_patterns, re.split(r"(?:^|(?<=[*:]))-", test_filter, maxsplit=1))
    terms = [f"not {expression}" for expression in excluded if expression]
    if included:
        terms.insert(0, included)
    if not terms:
        return keyword_expression
    if keyword_expression:
        terms.insert(0, f"({keyword_expression})")
    return " and ".join(terms)


def _convert_patterns(patterns: str) -> str:
    """Return a -k expression that matches any of the colon-separated `patterns`, or an empty string."""
    keywords = []
    for pattern in filter(None, re.split("(?<!:):(?!:)", patterns)):
        # A keyword cannot contain a space or a parenthesis.
        keyword = "*" + re.sub(r"[\s()?]", "*", pattern)
        # Python's runners write `Class.test` where a test id has `Class::test`.
        keywords += [keyword, re.sub(r"\.(?=[^.:]*$)", "::", keyword)]
    if not keywords:
        return ""
    return f"({' or '.join(dict.fromkeys(keywords))})"


def write_xml_report(run: RunState) -> None:
    """Write the JUnit XML of `run` to the file that Bazel requests, if any."""
    if path := os.environ.get("XML_OUTPUT_FILE"):
        from faultcage.reports.formats.junit import render_junit
        from faultcage.results.table import build_result_table

        Path(path).write_text(render_junit(run, build_result_table(run)), encoding="utf-8")
