"""The journal: an append-only file from which the state of a run is reconstructed."""

import contextlib
import fcntl
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO

from faultcage.model.records import Record, RunHeader
from faultcage.results.encoding import FORMAT, NewerFormatError, decode_record, encode_record
from faultcage.results.stored_secrets import SecretRedactor, restore_secrets
from faultcage.state.run_state import RunState
from faultcage.util.errors import NoWorkError, SetupError
from faultcage.util.files import open_with_directory_permissions, restrict_read_access
from faultcage.util.limits import read_journal_lines

JOURNAL = "journal.jsonl"


class Journal:
    """A journal that is open for writing, and the `run` that its records are applied to."""

    def __init__(self, descriptor: int, run: RunState) -> None:
        self.run = run
        #: Called with each record after it is written.
        self.listeners: list[Callable[[Record], None]] = []
        self._descriptor = descriptor
        self._redactor = SecretRedactor(run.header.list_text, run.header.settings)
        self._write_error: OSError | None = None
        self._has_unsynced_data = False

    @classmethod
    def create(cls, directory: Path, header: RunHeader) -> Journal:
        """Create the journal of a new run in `directory`, with `header` as its first record."""
        restrict_read_access(directory, *_list_source_files(header))
        # The file is renamed after the header is written, so that a journal always has one.
        temporary_path = directory / f".{JOURNAL}"
        journal = cls(_open_locked(temporary_path, os.O_CREAT | os.O_EXCL), RunState(directory, header))
        journal.write_records(header)
        journal.sync_to_disk()
        temporary_path.rename(directory / JOURNAL)
        _sync_directory(directory)
        _sync_directory(directory.parent)
        return journal

    @classmethod
    def reopen(cls, directory: Path) -> Journal:
        """Open the journal in `directory` to resume its run. Restore its secrets and remove a torn last line."""
        descriptor = _open_locked(directory / JOURNAL, 0)
        try:
            run, valid_length = _replay_journal(directory)
            list_paths = run.header.lists
            run.header = restore_secrets(run.header, list_paths)
            run.planned_tests = restore_secrets(run.planned_tests, list_paths)
            with contextlib.suppress(PermissionError):  # another user may own the run
                restrict_read_access(directory, *_list_source_files(run.header))
            os.ftruncate(descriptor, valid_length)
        except BaseException:
            os.close(descriptor)
            raise
        return cls(descriptor, run)

    def write_records(self, *records: Record) -> None:
        """Write `records` and apply them to `run`."""
        self._persist_records(records)
        self.run.apply_records(*records)
        self._notify_listeners(records)

    def append_applied_records(self, records: Sequence[Record]) -> None:
        """Write `records`, which have already been applied to `run`."""
        self._persist_records(records)
        self._notify_listeners(records)

    def sync_to_disk(self) -> None:
        """Block until every written record is durable."""
        if self._has_unsynced_data:
            os.fdatasync(self._descriptor)
            self._has_unsynced_data = False

    def close(self) -> None:
        """Close the file, which releases its lock."""
        os.close(self._descriptor)

    def _persist_records(self, records: Sequence[Record]) -> None:
        # After a failed write, the file may end in a partial record, and nothing may be appended to that.
        if self._write_error:
            raise self._write_error
        data = b"".join(encode_record(self._redactor.redact_record(record)) for record in records)
        try:
            while data:
                written_bytes = os.write(self._descriptor, data)
                self._has_unsynced_data = True
                data = data[written_bytes:]
        except OSError as error:
            self._write_error = OSError(error.errno, error.strerror, str(self.run.directory / JOURNAL))
            raise self._write_error from None

    def _notify_listeners(self, records: Sequence[Record]) -> None:
        for listener in self.listeners:
            for record in records:
                listener(record)


def read_header(directory: Path) -> RunHeader:
    """Return the first record of the journal in `directory`."""
    with (directory / JOURNAL).open("rb") as file:
        return _read_header_record(file)


def read_run(directory: Path) -> RunState:
    """Return the current state of the run in `directory`, which need not be finished. Secrets stay redacted."""
    run, _ = _replay_journal(directory)
    return run


def _list_source_files(header: RunHeader) -> list[Path]:
    """Return the paths of the files whose content is copied into `header`."""
    return [Path(name) for name in (*header.lists, header.settings.project_file) if name]


def _sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def _open_locked(path: Path, flags: int) -> int:
    """Open `path` for appending, with the extra `flags` and an exclusive lock, and return the file descriptor."""
    descriptor = open_with_directory_permissions(path, os.O_WRONLY | os.O_APPEND | flags)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise NoWorkError(f"Another driver is still running in {path.parent}.") from None
    return descriptor


def _create_format_error(file: BinaryIO, error: NewerFormatError) -> SetupError:
    return SetupError(f"{file.name} has format {error}, and this release reads up to {FORMAT}: upgrade.")


def _read_header_record(file: BinaryIO) -> RunHeader:
    try:
        record = decode_record(next(read_journal_lines(file), b""))
    except NewerFormatError as error:
        raise _create_format_error(file, error) from None
    except ValueError:
        record = None
    if not isinstance(record, RunHeader):
        raise SetupError(f"{file.name}:1: this is not the start of a journal.")
    return record


def _replay_journal(directory: Path) -> tuple[RunState, int]:
    """Return the run in `directory`, and the length in bytes of its journal without a torn last line."""
    with (directory / JOURNAL).open("rb") as file:
        run = RunState(directory, _read_header_record(file))
        length = file.tell()
        for line_number, line in enumerate(read_journal_lines(file), 2):
            # A record and its newline are written together, so only a line without one can be an unfinished write.
            if not line.endswith(b"\n"):
                break
            length += len(line)
            try:
                run.apply_records(decode_record(line))
            except NewerFormatError as error:
                raise _create_format_error(file, error) from None
            except ValueError, LookupError, TypeError, RecursionError:
                run.add_damaged_line(line_number)
    return run, length
