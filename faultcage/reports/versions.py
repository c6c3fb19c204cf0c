"""The hardware and software versions that a run used."""

from faultcage.state.run_state import RunState


def get_versions(run: RunState) -> dict[str, str]:
    """Return the card model and the driver and framework versions of `run`, by name."""
    models = sorted({model for session in run.sessions for model in session.models if model})
    if not models:
        return dict(run.versions)
    return {"card": " and ".join(models)} | run.versions
