"""The results directory, which contains the run directories and the `latest` link."""

import contextlib
import os
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from faultcage.results.journal import JOURNAL, read_header
from faultcage.util.errors import NoWorkError, SetupError
from faultcage.util.files import replace_file
from faultcage.util.secrets import mask_secrets

LATEST = "latest"
LOGS = "logs"
#: While the newest run has no plan, `latest` points to this directory, whose only file gives the reason.
_UNPLANNED_DIRECTORY = ".unplanned"
_REASON_FILE = "no-run.txt"
_TIMESTAMPED_NAME = re.compile(r"\d{8}-\d{6}-")


def format_batch_log_path(bundle_id: int | None) -> str:
    """Return the log of all output of the batch `bundle_id`, relative to the run directory."""
    return f"{LOGS}/{bundle_id}-batch.log"


def create_run_directory(results_directory: Path, creation_time: float | None = None) -> Path:
    """Create a run directory in `results_directory`. Names sort by `creation_time`, and are unique across hosts."""
    timestamp = datetime.now(UTC)
    if creation_time is not None:
        timestamp = datetime.fromtimestamp(creation_time, UTC)
    run_directory = results_directory / f"{timestamp:%Y%m%d-%H%M%S-%f}-{os.urandom(2).hex()}"
    run_directory.mkdir(parents=True)
    (run_directory / LOGS).mkdir()
    return run_directory


def mark_latest(run_directory: Path) -> None:
    """Atomically point the `latest` link beside `run_directory` to it."""
    temporary_link = run_directory.parent / f".{LATEST}-{os.urandom(4).hex()}"
    temporary_link.symlink_to(run_directory.name)
    latest_link = run_directory.parent / LATEST
    # CI caches and artifact stores follow the link, and restore it as a copy of the run.
    if latest_link.is_dir() and not latest_link.is_symlink():
        latest_link.rename(f"{temporary_link}-copy")
    temporary_link.replace(latest_link)


def mark_unplanned(results_directory: Path, reason: str) -> None:
    """Invalidate `latest` with `reason`, so that an earlier run is not mistaken for the one that is starting."""
    if not os.path.lexists(results_directory / LATEST):
        return
    marker_directory = results_directory / _UNPLANNED_DIRECTORY
    # If the directory is not writable, the run reports that itself.
    with contextlib.suppress(OSError):
        marker_directory.mkdir(exist_ok=True)
        # The reason may quote a private list.
        replace_file(marker_directory / _REASON_FILE, reason.encode(errors="backslashreplace"), 0o600)
        mark_latest(marker_directory)


def mark_refused(results_directory: Path, error_message: str, subject: str = "") -> None:
    """Invalidate `latest`, with `error_message` as the reason. `subject` describes a special run, such as a merge."""
    if subject:
        mark_unplanned(results_directory, f"was {subject} that was refused: {mask_secrets(error_message)}")
    else:
        mark_unplanned(results_directory, f"was refused: {mask_secrets(error_message)}")


@contextlib.contextmanager
def invalidate_latest_on_refusal(results_directory: Path, subject: str = "") -> Iterator[None]:
    """Call `mark_refused` if the block refuses a run, so that no CI gate evaluates an earlier run instead."""
    try:
        yield
    except NoWorkError:
        raise
    except (SetupError, OSError) as error:
        mark_refused(results_directory, str(error), subject)
        raise


def list_run_directories(results_directory: Path) -> list[Path]:
    """Return the run directories in `results_directory`, newest first."""
    if not results_directory.is_dir():
        return []
    paths = [path for path in results_directory.iterdir() if _is_run_directory(path)]
    # A copy that the user has renamed, such as `baseline`, ranks below every timestamped name.
    return sorted(paths, key=lambda path: (bool(_TIMESTAMPED_NAME.match(path.name)), path.name), reverse=True)


def _is_run_directory(path: Path) -> bool:
    """Return True if `path` holds a journal, and is neither a link nor a copy of `latest`."""
    if path.name.startswith((LATEST, f".{LATEST}")) or path.is_symlink():
        return False
    return os.path.exists(path / JOURNAL)


def find_run(name: str | os.PathLike[str] | None, results_directory: Path) -> Path:
    """Return the directory of the run `name`, a path or a name in `results_directory`, or else of the newest run."""
    candidates = [results_directory / LATEST]
    if name:
        candidates = [Path(name), Path(name) / LATEST, results_directory / name]
    for directory in candidates:
        if os.path.exists(directory / JOURNAL):
            return directory.resolve()
        if os.path.exists(directory / _REASON_FILE):
            raise _create_unplanned_error(directory)
    if (not name or name == LATEST) and (run_directories := list_run_directories(results_directory)):
        return _find_newest_list_run(run_directories, results_directory)
    if not name:
        raise SetupError(f"{results_directory} holds no run yet.")
    if os.path.exists(name):
        raise SetupError(
            f"{name} is not a run. Specify a run directory, which contains {JOURNAL}, or a results directory."
        )
    raise SetupError(f"There is no run {str(name)!r} here or in {results_directory}.")


def _create_unplanned_error(marker_directory: Path) -> SetupError:
    reason_path = marker_directory / _REASON_FILE
    reason = "has no results."
    if os.access(reason_path, os.R_OK):
        reason = reason_path.read_text("utf-8")
    advice = "To use an earlier run, specify its name: that of its directory there."
    return SetupError(f"The newest run in {marker_directory.parent} {reason}\n{advice}")


def _find_newest_list_run(run_directories: list[Path], results_directory: Path) -> Path:
    """Return the first of `run_directories` that was not created by `stress` or `bisect`."""
    for directory in run_directories:
        if not read_header(directory).is_investigation:
            return directory.resolve()
    newest_directory = run_directories[0]
    description = read_header(newest_directory).partial_reason
    raise SetupError(
        f"{results_directory} holds no run of a list. To see the {description}, name {newest_directory.name}."
    )
