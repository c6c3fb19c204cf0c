"""Identifying a program from the contents of its file, without running it."""

import mmap
import os
import re
import stat
import struct
from functools import lru_cache

_ELF_MAGIC = b"\x7fELF"
_ELF64_LITTLE_ENDIAN = b"\x02\x01"
#: The sections with a program's string constants, and with the libraries and symbols that it needs.
_STRING_SECTION_NAMES = (b".rodata\0", b".dynstr\0")
_LIBRARY_SUFFIX = re.compile(r"\.(so(\.\d+)*|o)$")


def is_compiled(path: str) -> bool:
    """Return True if `path` is an ELF file that is not named like a library or an object file."""
    return not _LIBRARY_SUFFIX.search(path) and contains_any_string(path, ())


def contains_any_string(path: str, strings: tuple[bytes, ...]) -> bool:
    """Return True if `path` is an ELF file with any of `strings` in its string sections, or `strings` is empty."""
    try:
        status = os.stat(path)
        return stat.S_ISREG(status.st_mode) and _search_file(path, strings, (status.st_mtime_ns, status.st_size))
    except OSError, ValueError:
        return False


def read_string_constants(path: str, max_bytes: int) -> bytes:
    """Return at most `max_bytes` of the sections in which the ELF file `path` keeps its strings."""
    strings = b""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for start, end in _find_string_sections(data):
            strings += data[start : min(end, start + max_bytes - len(strings))]
    return strings


@lru_cache(maxsize=4096)
def _search_file(path: str, strings: tuple[bytes, ...], file_version: object) -> bool:
    """Implement `contains_any_string`. `file_version` is only a cache key, so that a rebuilt file is read again."""
    with open(path, "rb") as file:
        if file.read(4) != _ELF_MAGIC:
            return False
        if not strings:
            return True
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            sections = _find_string_sections(data) or [(0, len(data))]
            return any(data.find(string, start, end) >= 0 for start, end in sections for string in strings)


def _find_string_sections(data: mmap.mmap) -> list[tuple[int, int]]:
    """Return the start and end offsets of the string sections in `data`, if it is a 64-bit little-endian ELF file.

    Only these are searched, because device code and debug data can take gigabytes.
    """
    if data[4:6] != _ELF64_LITTLE_ENDIAN:
        return []
    try:
        table_offset, header_size, section_count, names_index = struct.unpack_from("<Q10xHHH", data, 0x28)
        headers = [
            struct.unpack_from("<I20xQQ", data, table_offset + header_size * index) for index in range(section_count)
        ]
        names_offset = headers[names_index][1]
    except struct.error, IndexError, OverflowError:
        return []
    sections = []
    for name_offset, offset, size in headers:
        name_start = names_offset + name_offset
        if data[name_start : name_start + 8] in _STRING_SECTION_NAMES:
            sections.append((offset, offset + size))
    return sections
