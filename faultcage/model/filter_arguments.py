"""Detecting command-line arguments that can make a test framework leave tests out."""

import re
from collections.abc import Iterable

#: Options that affect only reports, order, limits or strictness. Any other may select tests, as a plugin's can.
_NON_FILTERING_OPTION = re.compile(
    r"-[qvslx]+|-r\w*|-n\w*|-W.*|--(?:"
    r"assert|basetemp|capture|code-highlight|color|cov[\w-]*|disable-warnings|dist|durations[\w-]*|exitfirst|"
    r"full-trace|import-mode|junit[\w-]*|log-[\w-]+|maxfail|no-cov|no-header|no-summary|numprocesses|quiet|"
    r"show-capture|showlocals|strict[\w-]*|tb|timeout[\w-]*|verbose|verbosity|"
    r"gtest_(?:also_run_disabled_tests|brief|catch_exceptions|color|death_test_style|print_time|random_seed|shuffle)"
    r")(?:=.*)?"
)
#: Those of them whose value may be the next argument.
_OPTION_WITH_VALUE = re.compile(
    r"-[rnW]|--(?:assert|basetemp|capture|code-highlight|color|cov|cov-(?:config|context|fail-under|report)|dist|"
    r"durations[\w-]*|import-mode|junit[\w-]*|log-[\w-]+|maxfail|numprocesses|show-capture|tb|timeout|verbosity)"
)


def may_filter_tests(arguments: Iterable[str]) -> bool:
    """Return True unless every one of `arguments` is known to leave the set of tests complete."""
    expects_value = False
    for argument in arguments:
        is_value = expects_value and not argument.startswith("-")
        if not (is_value or _NON_FILTERING_OPTION.fullmatch(argument)):
            return True
        expects_value = bool(_OPTION_WITH_VALUE.fullmatch(argument))
    return False
