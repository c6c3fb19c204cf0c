"""Short values that change when a file does, at a cost that does not grow with the size of a binary."""

import hashlib
import os
import re
from collections.abc import Iterable

#: A fingerprint with this prefix holds a size and a modification time, so another checkout has a different one.
TIMESTAMP_PREFIX = "mtime:"
_ALWAYS_HASHED_BYTES = 4 * 2**20
#: The header of the ELF note in which a linker stores its own hash of the file.
_BUILD_ID_HEADER = re.compile(rb"\x04\0\0\0[\x08-\x20]\0\0\0\x03\0\0\0GNU\0")
_ELF_NOTES_BYTES = 4096
_DIGEST_LENGTH = 12


def compute_fingerprint(path: str, use_timestamps: bool) -> str:
    """Return the fingerprint of the regular file `path`, or an empty string if it cannot be read.

    A small file is hashed, and a large one is identified by its linker's build id. Without a build id it is hashed too,
    unless `use_timestamps` is set.
    """
    if not os.path.isfile(path):
        return ""
    try:
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            if status.st_size <= _ALWAYS_HASHED_BYTES:
                return hashlib.sha256(file.read()).hexdigest()[:_DIGEST_LENGTH]
            if build_id := _find_build_id(file.read(_ELF_NOTES_BYTES)):
                return build_id
            if use_timestamps:
                return f"{TIMESTAMP_PREFIX}{status.st_mtime_ns}:{status.st_size}"
            file.seek(0)
            return hashlib.file_digest(file, "sha256").hexdigest()[:_DIGEST_LENGTH]
    except OSError:
        return ""


def combine_fingerprints(fingerprints: Iterable[tuple[str, str]]) -> str:
    """Return one fingerprint for the (name, fingerprint) pairs in `fingerprints`, whatever their order."""
    pairs = sorted(fingerprints)
    digest = hashlib.sha256(ascii(pairs).encode()).hexdigest()[:_DIGEST_LENGTH]
    if any(fingerprint.startswith(TIMESTAMP_PREFIX) for _, fingerprint in pairs):
        return TIMESTAMP_PREFIX + digest
    return digest


def _find_build_id(file_start: bytes) -> str:
    header = _BUILD_ID_HEADER.search(file_start)
    if not (header and file_start.startswith(b"\x7fELF")):
        return ""
    return file_start[header.end() : header.end() + _DIGEST_LENGTH // 2].hex()
