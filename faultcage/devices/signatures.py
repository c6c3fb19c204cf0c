"""Determines the cause of a failure by matching signatures against output and kernel log lines."""

import heapq
import string
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import batched
from pathlib import Path
from typing import NamedTuple

from faultcage.devices.false_matches import FalseMatchDetector
from faultcage.devices.signature_files import Signature, read_signatures
from faultcage.devices.vendors.registry import find_vendor
from faultcage.model.operators import OperatorFinding, OperatorStatus
from faultcage.model.outcomes import Cause
from faultcage.model.patterns import Pattern, PatternTimeoutError
from faultcage.util.text import strip_ansi_escapes

_CRASH_SIGNALS = frozenset({"SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGFPE"})
#: The minimum number of characters read on each side of a match in a long line, and the range of the key `near`.
_CONTEXT_LENGTH = 500
#: Matches are checked in batches of this size, so that the search stops early in output with many real errors.
_MATCH_BATCH_SIZE = 500
#: A translation table that replaces every byte except a lower-case ASCII letter with a space.
_NON_LETTERS_TO_SPACES = bytes(byte if chr(byte) in string.ascii_lowercase else ord(" ") for byte in range(256))

#: A signature, and those of its phrases that can occur in the output.
type _Candidate = tuple[Signature, Sequence[str]]


@dataclass(frozen=True)
class Finding:
    """A cause and the evidence for it."""

    cause: Cause
    #: The line that indicates the cause.
    line: str
    #: The name of the signature that matched; empty if a signal is the only evidence.
    signature_name: str = ""


class Signatures:
    """`custom_signatures` followed by the built-in ones. The first signature that matches determines the cause.

    If a custom pattern times out, only the built-in signatures apply from then on, so that the current evidence is
    not lost. The caller records that evidence, and then stops the run with `raise_if_timed_out`.
    """

    def __init__(self, custom_signatures: Sequence[Signature] = ()) -> None:
        self._custom_signatures = custom_signatures
        #: The error of a custom pattern that timed out, until `raise_if_timed_out` raises it.
        self.timeout_error: PatternTimeoutError | None = None

    @classmethod
    def load_files(cls, user_paths: Sequence[Path] = (), backend_name: str = "") -> Signatures:
        """Read the files in `user_paths`, then the signature file of the vendor of `backend_name`, if it has one."""
        paths = list(user_paths)
        vendor = find_vendor(backend_name)
        if vendor and vendor.signature_file:
            paths.append(Path(vendor.signature_file))
        return cls([signature for path in paths for signature in read_signatures(path)])

    def diagnose_failure(self, output: str, signal_name: str | None) -> Finding | None:
        """Return the cause of a test's failure, if its `output` or the signal that ended it indicates one."""
        searchable_output = _SearchableOutput(output)
        # Autotuners print the resource limits that they recover from, so `find_cause` looks for those in the reason.
        finding = self._search_for_errors(searchable_output, lambda signature: signature.cause != Cause.RESOURCE_LIMIT)
        if finding:
            return finding
        if signal_name in _CRASH_SIGNALS:
            return Finding(Cause.HOST_CRASH, f"killed by {signal_name}")
        return self._search_for_no_device_warning(searchable_output)

    def find_cause(self, output: str, causes: Collection[Cause], include_inconclusive: bool) -> Finding | None:
        """Return the first evidence in `output` for one of `causes`, ignoring all other causes.

        Inconclusive signatures apply only if `include_inconclusive` is True.
        """

        def is_selected(signature: Signature) -> bool:
            return signature.cause in causes and (include_inconclusive or not signature.is_inconclusive)

        return self._search_for_errors(_SearchableOutput(output), is_selected)

    def find_no_device_warning(self, output: str) -> Finding | None:
        """Return a framework's warning in `output` that it does not use the GPU, if there is one."""
        if not output:
            return None
        return self._search_for_no_device_warning(_SearchableOutput(output))

    def find_operators(self, output: str, statuses: Collection[OperatorStatus]) -> list[OperatorFinding]:
        """Return what `output` says about operators with one of `statuses`, with names and dtypes as it spells them."""
        if output.isspace():
            return []
        searchable_output = _SearchableOutput(output)

        def find_all(custom_signatures: list[Signature]) -> list[OperatorFinding]:
            signatures = [*custom_signatures, *_load_built_in_signatures("operator")]
            selected_signatures = [signature for signature in signatures if signature.operator_status in statuses]
            return [
                finding
                for signature, line in searchable_output.iterate_matching_lines(selected_signatures)
                for finding in signature.extract_operators(line)
            ]

        return self._search_with_timeout("operator", find_all)

    def match_kernel_line(self, line: str) -> Signature | None:
        """Return the first signature that matches the kernel log `line`."""
        lowercase_lines = [line.lower()]

        def find_signature(custom_signatures: list[Signature]) -> Signature | None:
            for signature in (*custom_signatures, *_load_built_in_signatures("kernel_log")):
                if signature.filter_matching_lines(lowercase_lines):
                    return signature
            return None

        return self._search_with_timeout("kernel_log", find_signature)

    def raise_if_timed_out(self) -> None:
        """Raise the error of a pattern that timed out. Raise it only once, so that the run can shut down cleanly."""
        timeout_error = self.timeout_error
        self.timeout_error = None
        if timeout_error:
            raise timeout_error

    def _search_for_errors(self, output: _SearchableOutput, is_selected: Callable[[Signature], bool]) -> Finding | None:
        """Search `output` with the harmless signatures and with those for which `is_selected` returns True."""
        # One pass to collect the tokens avoids searching all of the output for each of several hundred phrases.
        output_tokens = _extract_tokens(output.lowercase_text)
        built_in_candidates = [
            (signature, [phrase for phrase, tokens in tokens_by_phrase.items() if tokens <= output_tokens])
            for signature, tokens_by_phrase in _tokenize_built_in_phrases()
        ]

        def find_error(custom_signatures: list[Signature]) -> Finding | None:
            candidates = [
                (signature, phrases)
                for signature, phrases in (*_create_candidates(custom_signatures), *built_in_candidates)
                if signature.cause is None or is_selected(signature)
            ]
            return output.find_first_match(candidates)

        return self._search_with_timeout("output", find_error)

    def _search_for_no_device_warning(self, output: _SearchableOutput) -> Finding | None:
        def find_warning(custom_signatures: list[Signature]) -> Finding | None:
            signatures = [*custom_signatures, *_load_built_in_signatures("no_device")]
            return output.find_first_match(_create_candidates(signatures))

        return self._search_with_timeout("no_device", find_warning)

    def _search_with_timeout[T](self, source: str, search: Callable[[list[Signature]], T]) -> T:
        """Call `search` with the custom signatures for `source`. If a pattern times out, call it again with none."""
        try:
            return search([signature for signature in self._custom_signatures if signature.source == source])
        except PatternTimeoutError as timeout_error:
            self.timeout_error = timeout_error
            self._custom_signatures = ()
            return search([])


@cache
def _load_built_in_signatures(source: str) -> list[Signature]:
    """Return the signatures in `data/SOURCE/*.toml`, in file name order, or else those in `data/SOURCE.toml`."""
    data_directory = Path(__file__).with_name("data")
    paths = sorted((data_directory / source).glob("*.toml")) or [data_directory / f"{source}.toml"]
    return [signature for path in paths for signature in read_signatures(path, source, is_built_in=True)]


def _create_candidates(signatures: Sequence[Signature]) -> list[_Candidate]:
    """Pair each of `signatures` with all of its phrases."""
    return [(signature, signature.phrases) for signature in signatures]


def _extract_tokens(lowercase_text: str) -> frozenset[bytes]:
    """Return the maximal runs of ASCII letters in `lowercase_text`."""
    return frozenset(lowercase_text.encode("ascii", "replace").translate(_NON_LETTERS_TO_SPACES).split())


@cache
def _tokenize_built_in_phrases() -> list[tuple[Signature, dict[str, frozenset[bytes]]]]:
    """Return each built-in output signature with the tokens of each of its phrases."""
    return [
        (signature, {phrase: _extract_tokens(phrase) for phrase in signature.phrases})
        for signature in _load_built_in_signatures("output")
    ]


class _Match(NamedTuple):
    """The offsets in the output of a match and of the line that contains it."""

    offset: int
    line_start: int
    line_end: int


class _SearchableOutput:
    """A test's `output` without escape sequences, and with normalized line endings."""

    def __init__(self, output: str) -> None:
        text = strip_ansi_escapes(output)
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        self._text = text
        # "İ" is the only letter whose lower case is longer, which would misalign the offsets of the two texts.
        self.lowercase_text = text.replace("İ", "I").lower()
        self._false_match_detector = FalseMatchDetector(self.lowercase_text)
        self._spans_by_pattern: dict[Pattern, list[tuple[int, int]]] = {}

    def find_first_match(self, candidates: Sequence[_Candidate]) -> Finding | None:
        """Return the first matching line of the first of `candidates` that matches."""
        harmless_signatures = []
        for signature, phrases in candidates:
            if signature.cause is None:
                harmless_signatures.append(signature)
                continue
            if signature.phrases and not phrases:
                # None of its phrases can occur in the output.
                continue
            for offset, line_start, line_end in self._iterate_matches(signature, phrases, harmless_signatures):
                if not self._false_match_detector.is_false_match(offset, line_start, line_end):
                    excerpt_start = max(line_start, offset - _CONTEXT_LENGTH)
                    excerpt_end = min(line_end, offset + _CONTEXT_LENGTH)
                    return Finding(signature.cause, self._text[excerpt_start:excerpt_end].strip(), signature.name)
        return None

    def iterate_matching_lines(self, signatures: Sequence[Signature]) -> Iterator[tuple[Signature, str]]:
        """Yield each distinct line that matches one of `signatures`, with the first signature that it matches."""
        matched_lines = set()
        for signature in signatures:
            phrases = [phrase for phrase in signature.phrases if phrase in self.lowercase_text]
            if signature.phrases and not phrases:
                continue
            for offset, line_start, line_end in self._iterate_matches(signature, phrases, []):
                line = self._text[line_start:line_end]
                if line in matched_lines or self._false_match_detector.is_false_match(offset, line_start, line_end):
                    continue
                matched_lines.add(line)
                yield signature, line

    def _iterate_matches(
        self, signature: Signature, phrases: Sequence[str], harmless_signatures: list[Signature]
    ) -> Iterator[_Match]:
        """Yield the matches of `signature` at `phrases`, on lines that none of `harmless_signatures` matches."""
        for offsets in batched(self._iterate_offsets(signature, phrases), _MATCH_BATCH_SIZE, strict=False):
            matches = [self._locate_line(offset) for offset in offsets]
            lines = [self.lowercase_text[match.line_start : match.line_end] for match in matches]
            accepted_lines = set(signature.filter_lines_by_patterns(list(set(lines))))
            for harmless_signature in harmless_signatures:
                accepted_lines.difference_update(harmless_signature.filter_matching_lines(list(accepted_lines)))
            for match, line in zip(matches, lines, strict=True):
                if line in accepted_lines and self._has_required_context(signature, match):
                    yield match

    def _iterate_offsets(self, signature: Signature, phrases: Sequence[str]) -> Iterator[int]:
        """Return the ascending offsets of `phrases`, or of the regex of `signature` if `phrases` is empty."""
        if phrases:
            return heapq.merge(*map(self._iterate_phrase_offsets, phrases))
        assert signature.required_pattern
        return (start for start, _ in self._find_spans(signature.required_pattern))

    def _iterate_phrase_offsets(self, phrase: str) -> Iterator[int]:
        offset = self.lowercase_text.find(phrase)
        while offset >= 0:
            yield offset
            offset = self.lowercase_text.find(phrase, offset + 1)

    def _find_spans(self, pattern: Pattern) -> list[tuple[int, int]]:
        """Return the start and end of each match of `pattern`. The result is cached."""
        if pattern not in self._spans_by_pattern:
            self._spans_by_pattern[pattern] = pattern.find_spans(self.lowercase_text)
        return self._spans_by_pattern[pattern]

    def _has_required_context(self, signature: Signature, match: _Match) -> bool:
        """Return True if `signature` has no context pattern, or if that matches near the line of `match`."""
        if signature.context_pattern is None:
            return True
        spans = self._find_spans(signature.context_pattern)
        first_index = bisect_left(spans, match.line_start - _CONTEXT_LENGTH, key=lambda span: span[1])
        return first_index < len(spans) and spans[first_index][0] < match.line_end + _CONTEXT_LENGTH

    def _locate_line(self, offset: int) -> _Match:
        """Return `offset` with the bounds of its line.

        A long line is cut at aligned offsets, so that all matches in one window share the work of checking it.
        """
        aligned_offset = offset - offset % _CONTEXT_LENGTH
        window_start = max(0, aligned_offset - _CONTEXT_LENGTH)
        window_end = aligned_offset + 2 * _CONTEXT_LENGTH
        line_start = max(window_start, self.lowercase_text.rfind("\n", window_start, offset) + 1)
        line_end = self.lowercase_text.find("\n", offset, window_end)
        if line_end < 0:
            line_end = window_end
        return _Match(offset, line_start, line_end)
