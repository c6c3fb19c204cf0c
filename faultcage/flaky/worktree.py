"""The git operations of `bisect commits`: reading a range of commits, and checking one out in a private worktree."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from faultcage.util.errors import SetupError

MAX_COMMITS = 50_000
#: Git sets these inside hooks and `rebase --exec`, where they refer to the user's own index and checkout.
GIT_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX")
#: The user's hooks apply only to their own checkout. Submodules are checked out individually.
_CONFIG_OVERRIDES = ("-c", "core.hooksPath=/dev/null", "-c", "submodule.recurse=false")
_SUBMODULE_MODE = "160000"


class GitError(SetupError):
    """A git command failed."""


@dataclass
class CommitRange:
    """The good end, then every commit that only the bad end has, parents first. A commit is an index in these lists."""

    hashes: list[str]
    subjects: list[str]
    parents: list[list[int]]

    def format_commit(self, commit: int) -> str:
        """Return the abbreviated hash and the subject of `commit`."""
        return f"{self.hashes[commit][:12]} {self.subjects[commit]}"


def run_git(directory: Path, *arguments: str) -> str:
    """Run git with `arguments` in `directory` and return its output. Raise GitError if it fails."""
    environment = {name: value for name, value in os.environ.items() if name not in GIT_VARIABLES}
    command = ["git", "-C", str(directory), *_CONFIG_OVERRIDES, *arguments]
    process = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
    if process.returncode:
        raise GitError(f"git {arguments[0]}: {os.fsdecode(process.stderr).strip()}")
    return os.fsdecode(process.stdout).removesuffix("\n")


def find_checkout_root(cwd: Path) -> Path:
    """Return the top directory of the checkout that contains `cwd`."""
    return Path(run_git(cwd, "rev-parse", "--show-toplevel"))


def resolve_revision(cwd: Path, option: str, revision: str) -> str:
    """Return the commit hash of `revision`, which is the value of `option`, in the checkout that contains `cwd`."""
    checkout_root = find_checkout_root(cwd)
    try:
        return run_git(checkout_root, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    except GitError:
        raise SetupError(f"{option} {revision}: {checkout_root} has no such commit.") from None


def read_commit_range(checkout_root: Path, good_hash: str, bad_hash: str) -> CommitRange:
    """Return the commits in `checkout_root` from the merge base of `good_hash` and `bad_hash` to `bad_hash`."""
    try:
        base_hash = run_git(checkout_root, "merge-base", good_hash, bad_hash)
    except GitError:
        raise SetupError("--good and --bad have no history in common. In a shallow clone, fetch more.") from None
    if base_hash == bad_hash:
        raise SetupError(f"--bad {bad_hash[:12]} is --good {good_hash[:12]} or its ancestor. Are the two swapped?")
    rev_list = ("rev-list", "--no-commit-header", "--format=%H %P%x00%s", "--topo-order")
    range_output = run_git(checkout_root, *rev_list, f"--max-count={MAX_COMMITS + 1}", f"{base_hash}..{bad_hash}", "--")
    lines = range_output.split("\n")
    if len(lines) > MAX_COMMITS:
        raise SetupError(f"There are more than {MAX_COMMITS:,} commits between the ends. Choose a later --good.")

    base_subject = run_git(checkout_root, *rev_list, "-1", base_hash, "--").partition("\0")[2]
    commit_range = CommitRange([base_hash], [base_subject], [[]])
    indexes_by_hash = {base_hash: 0}
    for line in reversed(lines):
        hashes, _, subject = line.partition("\0")
        commit_hash, *parent_hashes = hashes.split()
        indexes_by_hash[commit_hash] = len(commit_range.hashes)
        commit_range.hashes.append(commit_hash)
        commit_range.subjects.append(subject)
        # A parent outside the range is an ancestor of the good end, and is assumed to be good too.
        commit_range.parents.append([indexes_by_hash.get(parent_hash, 0) for parent_hash in parent_hashes])
    return commit_range


def check_out_commit(checkout_root: Path, worktree: Path, commit_hash: str) -> None:
    """Make `worktree` a worktree of `checkout_root` that has only the files of `commit_hash` and its submodules."""
    if not worktree.exists():
        run_git(checkout_root, "worktree", "add", "--detach", "--no-checkout", str(worktree), commit_hash)
    _check_out_recursively(checkout_root, worktree, commit_hash)


def remove_worktree(checkout_root: Path, worktree: Path) -> None:
    """Delete `worktree`, and unregister it from the repository at `checkout_root`."""
    shutil.rmtree(worktree, ignore_errors=True)
    if f"worktree {worktree}" in run_git(checkout_root, "worktree", "list", "--porcelain").split("\n"):
        run_git(checkout_root, "worktree", "remove", "--force", "--force", str(worktree))


def _check_out_recursively(user_checkout: Path, worktree: Path, commit_hash: str) -> None:
    """Check out `commit_hash` in `worktree`, with submodules from the corresponding `user_checkout`."""
    run_git(worktree, "checkout", "--quiet", "--force", "--detach", commit_hash)
    # Ignored files are deleted too: stale build output or bytecode would be mistaken for this commit's.
    run_git(worktree, "clean", "-ffdxq")
    for line in run_git(worktree, "ls-files", "--stage", "-z").split("\0"):
        if line.startswith(_SUBMODULE_MODE):
            metadata, _, path = line.partition("\t")
            _check_out_submodule(user_checkout, worktree, path, metadata.split()[1])


def _check_out_submodule(user_checkout: Path, worktree: Path, path: str, commit_hash: str) -> None:
    """Check out `commit_hash` of the submodule at `path` in `worktree`, from `user_checkout` if that has the commit.

    `git submodule init` must not be used, since it writes to the user's configuration.
    """
    shutil.rmtree(worktree / path, ignore_errors=True)
    if _has_commit(user_checkout / path, commit_hash):
        clone = ("clone", "--quiet", "--shared", "--no-checkout")
        run_git(worktree, *clone, str(user_checkout / path), str(worktree / path))
        _check_out_recursively(user_checkout / path, worktree / path, commit_hash)
    else:
        update = ("submodule", "update", "--force", "--checkout", "--recursive")
        run_git(worktree, "-c", "submodule.active=.", *update, "--", path)


def _has_commit(repository: Path, commit_hash: str) -> bool:
    try:
        return (repository / ".git").exists() and run_git(repository, "cat-file", "-t", commit_hash) == "commit"
    except GitError:
        return False
