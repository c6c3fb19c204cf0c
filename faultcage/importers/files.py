"""Reading the files to import, and formatting their paths for a list."""

import io
import os
from pathlib import Path

from faultcage.util.errors import SetupError
from faultcage.util.limits import BUILD_INPUT_LIMITS, FileLimits, check_nesting, read_input_file


def read_text_file(path: Path, limits: FileLimits = BUILD_INPUT_LIMITS, newline: str | None = None) -> str:
    """Read `path` as UTF-8, within the size and line `limits`. `newline` has the same meaning as for `open`.

    Invalid bytes are replaced, because they are likely only in comments and in a test's own output.
    """
    content = read_input_file(path, limits)
    text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig", "replace", newline).read()
    is_utf16 = text.startswith("\ufffd\ufffd") or text[1:8:2] == "\0" * 4
    if is_utf16:
        raise SetupError(f"{path}: the file is not UTF-8 text; save it as UTF-8.")
    return text


def read_nested_text_file(path: Path, limits: FileLimits) -> str:
    """Read `path` as `read_text_file` does, and also check its nesting against `limits`."""
    text = read_text_file(path, limits)
    check_nesting(path, text.encode(), limits)
    return text


def format_list_path(path: str | Path) -> str:
    """Return `path` relative to the current directory if it is below it, so that the list can move with the project."""
    absolute_path = Path(os.path.abspath(path))
    resolved_path = absolute_path.parent.resolve() / absolute_path.name
    for candidate in (absolute_path, resolved_path):
        if candidate.is_relative_to(Path.cwd()):
            return str(candidate.relative_to(Path.cwd()))
    return str(absolute_path)


def format_dir_option(directory: str | Path) -> str:
    """Return the value of the `dir=` option for `directory`, which is empty for the current directory."""
    list_path = format_list_path(directory)
    if list_path == ".":
        return ""
    return list_path
