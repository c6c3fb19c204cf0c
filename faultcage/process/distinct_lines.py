"""The lines to search for faults, in output that is too long to keep."""

import re
import string

#: No more than this is kept.
_MAX_KEPT_BYTES = 8 * 2**20
_MAX_LINE_BYTES = 2**16
_NOT_LETTERS = bytes(set(range(256)) - set(string.ascii_letters.encode()))
#: A number that says which error it was.
_ERROR_CODE = re.compile(rb"(?:rror|code|tatus|ignal|esult|ailure|ret|err)\W{1,4}(\d{1,6})\b(?!\.\d)")


class DistinctLines:
    """Keeps the first line of each template. Long output repeats a few templates, and a fault's line is a new one."""

    def __init__(self) -> None:
        self.text = bytearray()
        self._templates = {b""}
        self._partial_line = b""

    @property
    def is_full(self) -> bool:
        return len(self.text) >= _MAX_KEPT_BYTES

    def write(self, data: bytes) -> None:
        if self.is_full:
            return
        normalized_data = (self._partial_line + data).replace(b"\r", b"\n").replace(b"\0", b"")
        *lines, self._partial_line = normalized_data.split(b"\n")
        if len(self._partial_line) > _MAX_LINE_BYTES:
            lines.append(self._partial_line)
            self._partial_line = self._partial_line[-200:]  # a phrase may lie across the break
        for line in dict.fromkeys(lines):
            template = line.translate(None, _NOT_LETTERS) + b" ".join(_ERROR_CODE.findall(line.lower()))
            if template not in self._templates:
                self._templates.add(template)
                self.text += line + b"\n"
