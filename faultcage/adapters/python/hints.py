"""What discovery stores in `Test.hints` for starting a Python test. A hint that has its default value is left out."""

from typing import Any

from faultcage.adapters.python.launches import LoadSpec, StartPlan
from faultcage.adapters.python.listings import Listing
from faultcage.adapters.python.source import SourceInfo
from faultcage.agent.job import LOADED


def build_hints(test_id: str, spec: LoadSpec, source: SourceInfo, listing: Listing) -> dict[str, Any]:
    """Return the hints of the test `test_id` in `listing`."""
    reply = listing.reply
    plan = listing.start_plan
    narrows_collection = plan.narrows_collection
    optional_hints = {
        "shared": plan.shared_import_counts,
        "plugins_only": spec.plugins_only,
        "narrow": narrows_collection,
        "place": narrows_collection and reply["places"].get(test_id),
        "identity": reply["identities"].get(test_id),
        "suite_run": reply.get("suite_runs", {}).get(test_id),
        "timeout": reply.get("timeouts", {}).get(test_id),
        "report_session": reply.get("report_session"),
        "random_state": reply.get("random_state"),
    }
    hints: dict[str, Any] = {"module": source.module, "path": source.import_paths, "pytest": reply["pytest"]}
    hints |= {name: value for name, value in optional_hints.items() if value}
    if source.is_script:
        # A script that calls `pytest.main` is run by pytest, though the harness starts no session.
        hints |= {"suite_run_count": reply["suite_run_count"], "pytest_session": plan.requires_pytest}
    if plan.fork_checkpoint != LOADED:
        hints["checkpoint"] = plan.fork_checkpoint
    return hints


def parse_start_plan(hints: dict[str, Any]) -> StartPlan:
    """Return the plan that `hints` store."""
    return StartPlan(
        requires_pytest=hints.get("pytest_session", hints.get("pytest", False)),
        shared_import_counts=tuple(hints.get("shared", ())),
        fork_checkpoint=hints.get("checkpoint", LOADED),
        narrows_collection=hints.get("narrow", False),
        random_state=hints.get("random_state", 0),
    )
