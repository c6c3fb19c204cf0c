"""The list lines that refer to a case of an entry with `junit=` or `tap`."""

from collections import defaultdict

from faultcage.model.entries import Entry, EntryState
from faultcage.model.names import find_entry_name
from faultcage.model.options import EntryOptions, allows_backend
from faultcage.model.records import CaseMark
from faultcage.util.errors import SetupError


def extract_case_marks(
    entries: list[Entry], backend_names: tuple[str, ...]
) -> tuple[list[Entry], dict[str, list[CaseMark]]]:
    """Return `entries` without the lines that name cases, and those lines' marks for `backend_names` by entry name.

    Raise SetupError for such a line if it is not an `xfail` or `quarantine` mark.
    """
    entry_names = {
        entry.options.name or entry.target for entry in entries if entry.command and entry.options.reports_cases
    }
    if not entry_names:
        return entries, {}
    remaining_entries = []
    marks_by_entry_name = defaultdict(list)
    for entry in entries:
        entry_name = find_entry_name(entry.target, entry_names)
        if entry.command or entry_name is None:
            remaining_entries.append(entry)
        elif entry.state is not EntryState.ACTIVE or not entry.options.has_mark:
            raise SetupError(
                f"{entry.source_location}: {entry.target} is a case of {entry_name}, whose command decides which cases "
                "run. Select or exclude it in that command, or mark this line with [xfail] or [quarantine]."
            )
        elif allows_backend(entry.options.backend, backend_names):
            options = EntryOptions(xfail=entry.options.xfail, quarantine=entry.options.quarantine)
            case_name = entry.target.removeprefix(f"{entry_name}::")
            marks_by_entry_name[entry_name].append(CaseMark(case_name, options, entry.reason, entry.is_literal))
    return remaining_entries, marks_by_entry_name
