"""Detecting inherited environment variables that can make pytest leave tests out."""

import os
import shlex

from faultcage.model.filter_arguments import may_filter_tests


def find_inherited_filters() -> list[str]:
    """Return the names of the inherited variables through which pytest may collect or select fewer tests."""
    variables = []
    if _has_filtering_option(os.environ.get("PYTEST_ADDOPTS", "")):
        variables.append("PYTEST_ADDOPTS")
    if os.environ.get("PYTEST_PLUGINS"):  # A plugin's hooks can remove tests without a trace.
        variables.append("PYTEST_PLUGINS")
    return variables


def _has_filtering_option(addopts: str) -> bool:
    try:
        arguments = shlex.split(addopts.replace("-p no:cacheprovider", ""))
    except ValueError:
        return True
    return may_filter_tests(arguments)
