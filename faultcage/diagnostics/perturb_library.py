"""Generating, without a compiler, a shared library whose initializer calls `mallopt(M_PERTURB, 256)`.

glibc fills each new block with the complement of the low byte of that value, unless the value is 0. Only 256 therefore
gives 0xff, the one byte that is NaN in every floating-point width, and `MALLOC_PERTURB_` refuses values above 255.
"""

import struct
from collections.abc import Callable
from typing import NamedTuple

_M_PERTURB = -6
_PERTURB_VALUE = 256

# The file offset of each part. The file is mapped twice: executable at address 0, and writable at `_DATA_ADDRESS`.
_PROGRAM_HEADERS_OFFSET = 0x40
_HASH_TABLE_OFFSET = 0x120
_SYMBOLS_OFFSET = 0x138
_STRINGS_OFFSET = 0x168
_RELOCATION_OFFSET = 0x178
_CODE_OFFSET = 0x190
_DYNAMIC_OFFSET = 0x1B0
_POINTER_OFFSET = 0x250
_FILE_SIZE = 0x258
#: The largest page size of the supported architectures.
_DATA_ADDRESS = 0x10000
#: The loader stores the address of `mallopt` here, or 0 if the C library has none.
_POINTER_ADDRESS = _DATA_ADDRESS + _POINTER_OFFSET

_STRINGS = b"\0mallopt\0"
_ELF_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_PROGRAM_HEADER = struct.Struct("<IIQQQQQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_RELOCATION = struct.Struct("<QIIq")

# These have their names in <elf.h>.
_ET_DYN = 3
_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 1, 2, 0x6474E551
_PF_X, _PF_W, _PF_R = 1, 2, 4
_DT_NULL, _DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_RELA, _DT_RELASZ, _DT_RELAENT = 0, 4, 5, 6, 7, 8, 9
_DT_STRSZ, _DT_SYMENT, _DT_INIT = 10, 11, 12
_STB_WEAK, _STT_FUNC = 2, 2


def _assemble_x86_64() -> bytes:
    load_instruction_end = _CODE_OFFSET + 7
    instructions = [
        b"\x48\x8b\x05" + struct.pack("<i", _POINTER_ADDRESS - load_instruction_end),  # mov rax, [pointer]
        b"\xbf" + struct.pack("<i", _M_PERTURB),  # mov edi, M_PERTURB
        b"\xbe" + struct.pack("<i", _PERTURB_VALUE),  # mov esi, 256
        b"\x48\x85\xc0",  # test rax, rax
        b"\x74\x02",  # jz to the ret
        b"\xff\xe0",  # jmp rax
        b"\xc3",  # ret
    ]
    return b"".join(instructions)


def _assemble_aarch64() -> bytes:
    pointer_distance_in_words = (_POINTER_ADDRESS - _CODE_OFFSET) // 4
    instructions = [
        0x58000010 | pointer_distance_in_words << 5,  # ldr x16, pointer
        0x12800000 | ~_M_PERTURB << 5,  # movn w0, ~M_PERTURB
        0x52800001 | _PERTURB_VALUE << 5,  # movz w1, 256
        0xB4000050,  # cbz x16, to the ret
        0xD61F0200,  # br x16
        0xD65F03C0,  # ret
    ]
    return struct.pack("<6I", *instructions)


class _Architecture(NamedTuple):
    #: Its `EM_` and `R_*_GLOB_DAT` constants.
    machine_number: int
    relocation_type: int
    assemble_initializer: Callable[[], bytes]


#: By the name that `platform.machine` gives.
ARCHITECTURES = {
    "x86_64": _Architecture(62, 6, _assemble_x86_64),
    "aarch64": _Architecture(183, 1025, _assemble_aarch64),
}


def build_perturb_library(machine: str) -> bytes:
    """Return the ELF file of the library for `machine`, a key of `ARCHITECTURES`."""
    architecture = ARCHITECTURES[machine]
    program_headers = _build_program_headers()
    parts = {
        0: _build_elf_header(architecture.machine_number, len(program_headers)),
        _PROGRAM_HEADERS_OFFSET: b"".join(program_headers),
        # One empty bucket and two symbols: the library exports nothing.
        _HASH_TABLE_OFFSET: struct.pack("<II", 1, 2),
        # Symbol 0 is reserved. Symbol 1 is the undefined `mallopt`.
        _SYMBOLS_OFFSET + _SYMBOL.size: _SYMBOL.pack(
            _STRINGS.index(b"mallopt"), _STB_WEAK << 4 | _STT_FUNC, 0, 0, 0, 0
        ),
        _STRINGS_OFFSET: _STRINGS,
        _RELOCATION_OFFSET: _RELOCATION.pack(_POINTER_ADDRESS, architecture.relocation_type, 1, 0),
        _CODE_OFFSET: architecture.assemble_initializer(),
        _DYNAMIC_OFFSET: _build_dynamic_section(),
    }
    content = bytearray(_FILE_SIZE)
    for offset, part in parts.items():
        content[offset : offset + len(part)] = part
    return bytes(content)


def _build_elf_header(machine_number: int, program_header_count: int) -> bytes:
    identification = b"\x7fELF\x02\x01\x01"  # 64-bit, little-endian, version 1
    version, entry_address, section_headers_offset, flags = 1, 0, 0, 0
    return _ELF_HEADER.pack(
        *(identification, _ET_DYN, machine_number, version, entry_address),
        *(_PROGRAM_HEADERS_OFFSET, section_headers_offset, flags),
        *(_ELF_HEADER.size, _PROGRAM_HEADER.size, program_header_count),
        *(0, 0, 0),  # There are no sections.
    )


def _build_program_headers() -> list[bytes]:
    def pack_header(segment_type: int, flags: int, offset: int, address: int, size: int, alignment: int) -> bytes:
        return _PROGRAM_HEADER.pack(segment_type, flags, offset, address, address, size, size, alignment)

    dynamic_size = _POINTER_OFFSET - _DYNAMIC_OFFSET
    return [
        pack_header(_PT_LOAD, _PF_R | _PF_X, 0, 0, _FILE_SIZE, _DATA_ADDRESS),
        pack_header(_PT_LOAD, _PF_R | _PF_W, 0, _DATA_ADDRESS, _FILE_SIZE, _DATA_ADDRESS),
        pack_header(_PT_DYNAMIC, _PF_R | _PF_W, _DYNAMIC_OFFSET, _DATA_ADDRESS + _DYNAMIC_OFFSET, dynamic_size, 8),
        # Without this header, the loader would make the stack executable.
        pack_header(_PT_GNU_STACK, _PF_R | _PF_W, 0, 0, 0, 16),
    ]


def _build_dynamic_section() -> bytes:
    values_by_tag = {
        _DT_INIT: _CODE_OFFSET,
        _DT_HASH: _HASH_TABLE_OFFSET,
        _DT_SYMTAB: _SYMBOLS_OFFSET,
        _DT_SYMENT: _SYMBOL.size,
        _DT_STRTAB: _STRINGS_OFFSET,
        _DT_STRSZ: len(_STRINGS),
        _DT_RELA: _RELOCATION_OFFSET,
        _DT_RELASZ: _RELOCATION.size,
        _DT_RELAENT: _RELOCATION.size,
        _DT_NULL: 0,
    }
    return b"".join(struct.pack("<qQ", tag, value) for tag, value in values_by_tag.items())
