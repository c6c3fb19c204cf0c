"""Replacement of secret values with `***`, in a string or in a stream of output."""

import json
import os
import re
import shlex
from base64 import b64encode, urlsafe_b64encode
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import product
from urllib.parse import quote, quote_plus, unquote

MASK = "***"
#: Any substring of a secret with this length is masked, since messages are truncated and pytest abbreviates values.
_MIN_SUBSTRING_LENGTH = 12
_MIN_BASE64_SUBSTRING_LENGTH = _MIN_SUBSTRING_LENGTH * 4 // 3
#: Text is searched for blocks of this length. Every masked substring contains a complete block.
_BLOCK_LENGTH = 6
#: With more blocks than this, looking up each offset of a text is faster than searching the text for each block.
_MAX_DIRECT_SEARCH_BLOCK_COUNT = 500
#: At most this much output is buffered because it may start a secret. A longer secret is masked by its substrings.
_MAX_BUFFERED_BYTES = 256
_SETTING_VALUE = re.compile(
    r"true|false|none|null|auto|default|(en|dis)abled|required|optional|unset|undefined|0+", re.IGNORECASE
)
_PLAIN_WORD = re.compile(rf"[A-Z]?[a-z]{{1,{_MIN_SUBSTRING_LENGTH - 2}}}|[A-Z]{{1,{_MIN_SUBSTRING_LENGTH - 1}}}")
_URL_LOGIN = re.compile(r"://([^/@]+)@")
_BASE64_ENCODERS = {"base64": b64encode, "base64url": urlsafe_b64encode}
_NAME_CHARACTER = re.compile(r"[\w/]")

type _Span = tuple[int, int]


def is_trivial(value: str) -> bool:
    """Return True if `value` is not confidential, as in USE_TOKEN=1. Masking it would corrupt the output."""
    return len(value.strip()) < 4 or _SETTING_VALUE.fullmatch(value) is not None


def is_distinctive(value: str) -> bool:
    """Return True if every occurrence of `value` is the secret, rather than a coincidental word or number."""
    return not (_is_short(value) or _PLAIN_WORD.fullmatch(value))


def _is_short(value: str) -> bool:
    """Return True if `value` is short enough to occur by chance. Letters mixed with other characters are rarer."""
    if len(value) < _BLOCK_LENGTH:
        return True
    is_mixed = any(character.isalpha() for character in value) and not value.isalpha()
    return len(value) < 8 and not is_mixed


class SecretFinder:
    """A search for many strings of at least six characters, whose time does not grow with the number of strings."""

    def __init__(self, strings: Iterable[str] = ()) -> None:
        self._strings: set[str] = set()
        #: For each block, its offset in each string that contains it, and that string's length.
        self._locations_by_block: defaultdict[str, set[tuple[int, int]]] = defaultdict(set)
        for string in strings:
            self.add_string(string)

    def add_string(self, string: str, block_offset: int = 0) -> None:
        """Add `string`, indexed by the block that starts at `block_offset` in it."""
        self._strings.add(string)
        block = string[block_offset : block_offset + _BLOCK_LENGTH]
        self._locations_by_block[block].add((block_offset, len(string)))

    def find_spans(self, text: str) -> Iterator[_Span]:
        """Yield the start and end of each occurrence in `text`. The spans are unordered and may overlap."""
        for block in self._select_blocks(text):
            position = text.find(block)
            while position >= 0:
                for block_offset, length in self._locations_by_block[block]:
                    start = position - block_offset
                    end = start + length
                    if start >= 0 and end <= len(text) and text[start:end] in self._strings:
                        yield start, end
                position = text.find(block, position + 1)

    def _select_blocks(self, text: str) -> Iterable[str]:
        """Return the blocks that `text` must be searched for."""
        blocks = self._locations_by_block
        if len(blocks) <= min(len(text), _MAX_DIRECT_SEARCH_BLOCK_COUNT):
            return blocks
        return {block for offset in range(len(text)) if (block := text[offset : offset + _BLOCK_LENGTH]) in blocks}


class Masker:
    """Masks the values of `variables`, which are pairs of a name and a secret.

    A short value is masked only after its name, as in a dump of the environment. A plain word is masked only outside
    identifiers and paths: the password `postgres` does not alter test_postgres.py.
    """

    def __init__(self, variables: Iterable[tuple[str, str]]) -> None:
        self._plain_words: set[str] = set()
        #: Each assignment of a short value, such as `PIN=1234`, with the length of the text before the value.
        self._prefix_lengths: dict[str, int] = {}
        # Each encoding of a secret, with the length from which a substring of it is masked.
        substring_lengths: dict[str, int] = {}
        for name, value in variables:
            substring_lengths |= dict.fromkeys(_encode_as_base64(value).values(), _MIN_BASE64_SUBSTRING_LENGTH)
            if _is_short(value):
                prefixes = (f"{name}=", f"{name}='", f'{name}="', f"{name}': '", f'{name}": "', f"{name}: ")
                self._prefix_lengths |= {prefix + value: len(prefix) for prefix in prefixes}
            elif is_distinctive(value):
                encodings = (value, *_encode_as_text(value).values(), *_split_secret(value))
                substring_lengths |= dict.fromkeys(encodings, _MIN_SUBSTRING_LENGTH)
            else:
                self._plain_words.add(value)
        strings = (*self._prefix_lengths, *self._plain_words, *substring_lengths)
        self._finder = SecretFinder(strings)
        #: The strings to mask, each followed by NUL. Empty if there are no secrets.
        self._joined_strings = "".join(f"{string}\0" for string in strings)
        for encoding, length in substring_lengths.items():
            self._add_substrings(encoding, length)

    def _add_substrings(self, encoding: str, length: int) -> None:
        """Add each substring of `encoding` that has `length` characters to the finder."""
        for start in range(len(encoding) - length + 1):
            substring = encoding[start : start + length]
            # A run of spaces, dashes or zeros, as in a key file, also occurs in ordinary output.
            if len(set(substring)) > 2:
                # Adjacent substrings share a block, which minimizes the number of blocks to search for.
                block_offset = -start % (length - _BLOCK_LENGTH + 1)
                self._finder.add_string(substring, block_offset)

    def mask_text(self, text: str) -> str:
        """Return `text` with each secret replaced by `MASK`."""
        if not self._joined_strings:
            return text
        return self._replace_spans(text, self._find_secret_spans(text))

    def mask_chunk(self, data: bytes, has_more_data: bool) -> tuple[bytes, bytes]:
        """Return the masked part of `data`, and an unmasked remainder to prepend to the next chunk.

        The remainder is empty unless `has_more_data` is true and the end of `data` may start a secret.
        """
        if not self._joined_strings:
            return data, b""
        text = data.decode("latin-1")
        spans = self._find_secret_spans(text)
        split_offset = len(text)
        if has_more_data:
            split_offset = self._find_remainder_offset(text, spans)
        completed_spans = [(start, end) for start, end in spans if start < split_offset]
        masked_text = self._replace_spans(text[:split_offset], completed_spans)
        return masked_text.encode("latin-1"), data[split_offset:]

    def _find_remainder_offset(self, text: str, spans: list[_Span]) -> int:
        """Return the offset of the suffix of `text` that may continue as a secret, without splitting any of `spans`."""
        min_offset = max(0, len(text) - _MAX_BUFFERED_BYTES)
        offset = len(text)
        while offset > min_offset and text[offset - 1 :] in self._joined_strings:
            offset -= 1
        return min([offset, *(start for start, end in spans if end > offset)])

    def count_partial_secret_bytes(self, data: bytes) -> int:
        """Return the number of bytes at the start of `data` that may be the end of a truncated secret."""
        text = data[:_MAX_BUFFERED_BYTES].decode("latin-1")
        for length in range(len(text), 0, -1):
            if f"{text[:length]}\0" in self._joined_strings:
                return length
        return 0

    def _find_secret_spans(self, text: str) -> list[_Span]:
        """Return the sorted spans to mask in `text`."""
        spans = []
        for start, end in self._finder.find_spans(text):
            adjacent_characters = text[start - 1 : start] + text[end : end + 1]
            if text[start:end] not in self._plain_words or not _NAME_CHARACTER.search(adjacent_characters):
                spans.append((start, end))
        return sorted(spans)

    def _replace_spans(self, text: str, spans: list[_Span]) -> str:
        """Return `text` with one `MASK` for each run of overlapping or adjacent `spans`, which must be sorted."""
        parts: list[str] = []
        masked_end = 0
        for start, end in spans:
            value_start = start + self._prefix_lengths.get(text[start:end], 0)
            if not parts or value_start > masked_end:
                parts += text[masked_end:value_start], MASK
            masked_end = max(masked_end, end)
        return "".join(parts) + text[masked_end:]


def encode_secret(value: str) -> dict[str, str]:
    """Return each encoding of `value` that identifies it wherever it occurs, by a name that journals store."""
    encodings = _encode_as_base64(value)
    if is_distinctive(value):
        encodings |= _encode_as_text(value)
    return encodings


def _encode_as_text(value: str) -> dict[str, str]:
    """Return `value` as programs print it: quoted, in JSON or a URL, and as bytes that are read one to a character."""
    raw = os.fsencode(value)
    encodings = {
        "latin-1": raw.decode("latin-1"),
        "repr": repr(value)[1:-1],
        "json": json.dumps(value)[1:-1],
        "url-path": quote(raw),
        "url": quote(raw, safe=""),
        "url-query": quote_plus(raw),
    }
    if "'" in value:
        encodings["shell"] = shlex.quote(value)[1:-1]
    return encodings


def _encode_as_base64(value: str) -> dict[str, str]:
    """Return `value` as in an HTTP Basic header, where a user name of any length comes first.

    Base64 encodes three bytes at a time, so the value has three encodings, one for each offset. Each lacks the
    characters at its ends that also depend on the adjacent bytes.
    """
    texts = {"": value}
    for number, login in enumerate(_URL_LOGIN.findall(value), 1):
        texts[f"login{number}-"] = unquote(login)
    encodings = {}
    for (prefix, text), (alphabet, encode), offset in product(texts.items(), _BASE64_ENCODERS.items(), range(3)):
        raw = os.fsencode(text)
        encoded = encode(bytes(offset) + raw)[(offset * 4 + 2) // 3 : (offset + len(raw)) * 4 // 3]
        if len(encoded) >= _BLOCK_LENGTH:
            encodings[f"{prefix}{alphabet}-{offset}"] = encoded.decode()
    return encodings


def _split_secret(value: str) -> list[str]:
    """Return the distinctive parts of `value` that are printed by themselves: its lines, and a URL's password."""
    passwords = [login.partition(":")[2] for login in _URL_LOGIN.findall(value)]
    parts = (*map(str.strip, value.splitlines()), *passwords, *map(unquote, passwords))
    return list(filter(is_distinctive, parts))
