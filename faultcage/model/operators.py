"""What an attempt shows about an operator that its backend lacks."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated

from faultcage.model.schema import Key

#: The name of an operator whose message does not name it.
UNNAMED_OPERATOR = "(unnamed)"
_FALLBACK_PREFIX = "fell back to the CPU for "


class OperatorStatus(StrEnum):
    MISSING = "missing"
    UNSUPPORTED_DTYPE = "unsupported_dtype"
    CPU_FALLBACK = "cpu_fallback"


@dataclass(frozen=True, slots=True)
class OperatorFinding:
    name: Annotated[str, Key("name")]
    status: Annotated[OperatorStatus, Key("status")]
    #: Empty if the message names no dtype.
    dtype: Annotated[str, Key("dtype")] = ""


def get_fallback_names(findings: Iterable[OperatorFinding] | None) -> set[str]:
    """Return the names of the operators in `findings` that fell back to the CPU."""
    return {finding.name for finding in findings or () if finding.status is OperatorStatus.CPU_FALLBACK}


def format_fallback_reason(operator_names: Iterable[str]) -> str:
    """Return the reason of a passing test in which `operator_names` fell back to the CPU."""
    return _FALLBACK_PREFIX + ", ".join(sorted(operator_names))


def parse_fallback_reason(reason: str) -> set[str]:
    """Return the operator names that `format_fallback_reason` put at the start of `reason`."""
    first_clause = reason.partition(";")[0].strip()
    if not first_clause.startswith(_FALLBACK_PREFIX):
        return set()
    return set(first_clause.removeprefix(_FALLBACK_PREFIX).split(", "))
