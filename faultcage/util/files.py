"""Atomic file replacement, restriction of read permissions, and the search for XML reports."""

import os
import stat
from pathlib import Path


def replace_file(path: Path, data: bytes, mode: int | None = None) -> None:
    """Atomically replace the content of `path` with `data`. Without `mode`, an existing file keeps its permissions."""
    temporary_path = path.with_name(f".{path.name[:50]}.{os.urandom(4).hex()}")
    try:
        with open(temporary_path, "xb", opener=open_with_directory_permissions) as file:
            if mode:
                os.fchmod(file.fileno(), mode)
            elif path.exists():
                os.fchmod(file.fileno(), stat.S_IMODE(path.stat().st_mode))
            file.write(data)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def open_with_directory_permissions(path: str | Path, flags: int) -> int:
    """Open `path` with `flags`. A new file is no more readable than its directory, and so neither is a copy of it."""
    directory_mode = os.stat(os.path.dirname(path) or ".").st_mode
    return os.open(path, flags, directory_mode & 0o666)


def restrict_read_access(directory: Path, *source_paths: Path) -> None:
    """Make `directory` and its contents inaccessible to any user who cannot read all of `source_paths`."""
    directory_status = directory.stat()
    # A parent of `directory` needs no check, since it already denies the same users access to `directory`.
    own_parents = directory.resolve().parents
    denied_bits = 0
    for source_path in source_paths:
        if not source_path.exists():
            continue
        denied_bits |= _compute_denied_bits(source_path, stat.S_IROTH, directory_status.st_gid)
        for parent in set(source_path.resolve().parents).difference(own_parents):
            if parent.exists():
                denied_bits |= _compute_denied_bits(parent, stat.S_IXOTH, directory_status.st_gid)
    if not directory_status.st_mode & denied_bits:
        return
    for path in (directory, *directory.rglob("*")):
        if not path.is_symlink():
            path.chmod(stat.S_IMODE(path.stat().st_mode) & ~denied_bits)


def _compute_denied_bits(path: Path, permission: int, group_id: int) -> int:
    """Return the mode bits that a directory of `group_id` must lose to exclude users who lack `permission` on `path`.

    `permission` is the bit for other users, such as `stat.S_IROTH`.
    """
    status = path.stat()
    others_have_permission = status.st_mode & permission
    group_has_permission = status.st_mode & (permission << 3)
    if others_have_permission and group_has_permission:
        return 0
    if group_has_permission and status.st_gid == group_id and not _has_acl(path):
        return stat.S_IRWXO
    return stat.S_IRWXG | stat.S_IRWXO


def _has_acl(path: Path) -> bool:
    """Return True if `path` has an access control list. Its group bits are then a mask, not the group's permissions."""
    try:
        return "system.posix_acl_access" in os.listxattr(path)
    except OSError:
        return False


def find_xml_files(cwd: str | Path, pattern: str) -> list[str]:
    """Return the sorted paths for `pattern`, a file or a glob in `cwd`. A directory gives each `.xml` file below it."""
    import glob

    matches = [pattern]
    if not os.path.exists(os.path.join(cwd, pattern)):
        matches = glob.glob(pattern, root_dir=cwd, recursive=True)
    paths = set()
    for match in matches:
        path = os.path.join(cwd, match)
        paths.add(path)
        for directory, _, file_names in os.walk(path):
            paths.update(os.path.join(directory, name) for name in file_names if name.lower().endswith(".xml"))
    return sorted(filter(os.path.isfile, paths))


def get_search_directory(cwd: Path, pattern: str) -> Path | None:
    """Return the directory that `find_xml_files` searches for `pattern` in `cwd`, or None if `pattern` is a file."""
    path = cwd / pattern
    if path.is_file():
        return None
    return next(directory for directory in (path, *path.parents) if directory.is_dir())
