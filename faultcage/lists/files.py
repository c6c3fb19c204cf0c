"""Finding and reading the file of a list."""

import os
from pathlib import Path

from faultcage.util.errors import SetupError
from faultcage.util.limits import LIST_LIMITS, read_input_file
from faultcage.util.secrets import register_list_secrets

_PACKAGE_DIRECTORY = Path(__file__).resolve().parent.parent
#: Inside the package in a wheel, and beside it in a checkout.
SHIPPED = _PACKAGE_DIRECTORY / "testlists"
if not SHIPPED.is_dir():
    SHIPPED = _PACKAGE_DIRECTORY.parent / "testlists"


def find_list(name: str, cwd: Path, must_exist: bool = True) -> Path:
    """Return the path of the list `name`: `testlists/NAME.txt` in `cwd`, else the path `name`, else a shipped list.

    Raise SetupError if there is none and `must_exist`.
    """
    named_paths = []
    if "/" not in name:
        named_paths = [cwd / "testlists" / f"{name}.txt", SHIPPED / f"{name}.txt"]
    if name.endswith(".py") or (os.path.isdir(cwd / name) and not any(map(os.path.exists, named_paths))):
        raise SetupError(f"--list takes a text file of tests. To run {name}, leave out --list.")
    for path in (*named_paths[:1], cwd / name, *named_paths[1:]):
        if os.path.exists(path) and not path.is_dir():
            return Path(os.path.abspath(path))
    if not must_exist:
        return Path(os.path.abspath(cwd / name))
    raise SetupError(f"There is no list {name!r}. Give the path of a file, or one of: {', '.join(list_names(cwd))}.")


def list_names(cwd: Path) -> list[str]:
    """Return the names of the lists in `testlists/` under `cwd`, and of the shipped lists."""
    return sorted({path.stem for directory in (cwd / "testlists", SHIPPED) for path in directory.glob("*.txt")})


def is_shipped(path: Path, text: str) -> bool:
    """Return True if `text` equals the shipped list named like `path`, which may be a copy in a checkout."""
    shipped_path = SHIPPED / path.name
    return shipped_path.is_file() and read_list(shipped_path) == text


def read_list(path: Path) -> str:
    """Return the text of the list at `path`, and register its secrets so that later output masks them."""
    data = read_input_file(path, LIST_LIMITS)
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = data.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path}:{line_number}: this is not UTF-8 text; save the list as UTF-8.") from None
    register_list_secrets(text)
    return text
