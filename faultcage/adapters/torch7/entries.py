"""Parsing and formatting Torch7 entries: th lines, and every target that no other framework accepts."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from faultcage.adapters.entry_parser import EntryLine, EntryParser, ParseContext, format_target
from faultcage.adapters.interface import DiscoveryScope, FrameworkAdapter, RunContext
from faultcage.adapters.torch7 import TORCH7
from faultcage.adapters.torch7.interpreter_selection import choose_th, needs_th, select_embedded_hardware
from faultcage.adapters.torch7.th_lines import TH_LINE, convert_call_to_th_line, parse_th_line
from faultcage.devices.hardware import Hardware
from faultcage.model.entries import Entry, EntryState
from faultcage.model.options import DEFAULT_ENTRY_OPTIONS, EntryOptions
from faultcage.model.records import Test
from faultcage.model.settings import EMBEDDED, RunSettings

_PLAIN_NAME_PATTERN = r"\w[^\s#/*?=:]*"


class Torch7EntryParser(EntryParser):
    name = TORCH7
    runtime = "th"
    runtime_options = ("th",)

    def parse_entries(self, line: EntryLine, context: ParseContext) -> list[Entry] | None:
        if line.target is None:
            return parse_th_line(convert_call_to_th_line(line.text) or line.text, context.options)
        return [self.create_target_entry(line, context)]

    def format_entry(self, entry: Entry) -> str:
        if entry.target:
            return format_target(entry, _PLAIN_NAME_PATTERN)
        return f'th -l{entry.options.lib} -e "{self.get_entry_name(entry)}()"'

    def create_adapter(self, context: RunContext) -> FrameworkAdapter:
        from faultcage.adapters.torch7.adapter import Torch7Adapter

        return Torch7Adapter(context)

    def owns_line(self, text: str) -> bool:
        return bool(TH_LINE.match(text) or convert_call_to_th_line(text))

    def is_continued_line(self, line: str) -> bool:
        return self.owns_line(line)

    def complete_entries(self, entries: list[Entry]) -> list[Entry]:
        """Give each commented bare name the library of the nearest active entry, unless the list runs cutorch."""
        active_options = [entry.options for entry in entries if _is_active_torch7_entry(entry)]
        if not active_options or any(options.lib == DEFAULT_ENTRY_OPTIONS.lib for options in active_options):
            return entries
        nearest = active_options[0]
        completed_entries = []
        for entry in entries:
            if entry.is_bare_name:
                options = replace(entry.options, lib=nearest.lib, call=nearest.call, require=nearest.require)
                entry = replace(entry, options=options)
            elif _is_active_torch7_entry(entry):
                nearest = entry.options
            completed_entries.append(entry)
        return completed_entries

    def is_known_fault(self, text: str, touches_hash: bool, options: EntryOptions, cwd: Path) -> bool | None:
        # `# nn.test()` may be a heading, and would otherwise disable the whole library.
        return touches_hash or not (convert_call_to_th_line(text) and "()" in text)

    def mark_known_fault(self, entry: Entry, text: str, deliberate: bool) -> None:
        is_plain_name = not self.owns_line(text)
        entry.is_bare_name = is_plain_name and entry.options.lib == DEFAULT_ENTRY_OPTIONS.lib
        entry.is_tentative = entry.has_trailing_text or (is_plain_name and not deliberate)

    def build_entry(self, test: Test) -> Entry:
        # Only a shipped list may fall back to the embedded th.
        return super().build_entry(replace(test, options=replace(test.options, fallback="")))

    def get_entry_name(self, entry: Entry) -> str:
        return entry.target or f"{entry.options.lib}.{entry.options.call}"

    def get_language(self, target: str) -> str:
        return "lua"

    def choose_runtime(
        self,
        settings: RunSettings,
        hardware: Hardware,
        entries: Sequence[Entry],
        scope: DiscoveryScope,
        is_shipped_list: bool,
    ) -> tuple[RunSettings, Hardware]:
        runnable_entries = [entry for entry in entries if needs_th(entry, scope)]
        if not runnable_entries:
            return settings, hardware
        settings = replace(settings, th=choose_th(settings, runnable_entries, is_shipped_list, hardware))
        if settings.th == EMBEDDED:
            usable_hardware = select_embedded_hardware(hardware)
            if usable_hardware != hardware:
                return replace(settings, devices="cpu"), usable_hardware
        return settings, hardware


def _is_active_torch7_entry(entry: Entry) -> bool:
    return entry.kind == TORCH7 and entry.state is EntryState.ACTIVE


PARSER = Torch7EntryParser()
