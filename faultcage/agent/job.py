"""The command-line argument with which the driver tells a Python harness what to load."""

from __future__ import annotations

from json import dumps, loads
from typing import NamedTuple, Sequence

SEED_VARIABLE = "FAULTCAGE_SEED"
#: Names the directory in which test processes keep the data of pytest's plugins. The next three are names below it.
PYTEST_DIRECTORY_VARIABLE = "FAULTCAGE_PYTEST_DIRECTORY"
LOG_FILE_PREFIX = "log_file."
SESSION_FILES_DIRECTORY = "files"
ORIGINAL_PATH_FILE = ".original_path"
#: The checkpoints before the file is imported, when it has been compiled, and when its tests have been collected. Every
#: other checkpoint is the end of a module's import, and has that module's name.
BEFORE_FILE, COMPILED, LOADED = "<before the file>", "<compiled>", "<loaded>"


class Job(NamedTuple):
    #: `shared` is a fork server for several files, and `file` is one for a single file. `test` lists or runs a file's
    #: tests, and `search` asks pytest for the test files of a directory. `report` replays the results in `file`.
    role: str
    #: The directories for the front of `sys.path`.
    import_paths: Sequence[str]
    arguments: Sequence[str]
    #: The path from which pytest finds its configuration and initial conftests. Empty to use unittest.
    pytest_anchor: str = ""
    #: `arguments` are for the file's main block, and pytest receives only those that it declares as options.
    has_script_arguments: bool = False
    #: The import statements that a shared fork server executes, including those of its ancestors.
    preload_statements: Sequence[str] = ()
    file: str = ""
    module: str = ""
    #: Execute the file as `__main__`, instead of importing it.
    is_script: bool = False
    #: The file's name is not a test module's, so only pytest's other collectors, such as doctest, apply to it.
    plugins_only: bool = False
    #: The checkpoint at which a file's fork server forks.
    fork_checkpoint: str = LOADED
    #: Read the command before collecting, and collect only its test.
    narrows_collection: bool = False
    #: The directories that the list comments out. A search must not import their conftests.
    excluded_directories: Sequence[str] = ()
    #: Tests run in workers, so no import is wasted: a shared fork server that cannot fork becomes the test's process,
    #: and a process that has listed a file waits for further commands.
    reuses_process: bool = False

    def to_json(self) -> str:
        return dumps(self)

    @staticmethod
    def from_json(text: str) -> Job:
        return Job(*loads(text))
