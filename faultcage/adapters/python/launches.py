"""Building the launch of a Python harness, with its chain of fork servers."""

import hashlib
import os
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from faultcage import agent
from faultcage.adapters.interface import RunContext
from faultcage.adapters.python.import_effects import find_import_effects
from faultcage.adapters.python.leading_imports import find_leading_imports
from faultcage.adapters.python.source import SourceInfo, find_pytest_anchor, inspect_source
from faultcage.agent.job import LOADED, Job
from faultcage.model.launch import Launch, WorkerIdentity
from faultcage.model.options import EntryOptions
from faultcage.model.records import Test
from faultcage.util.errors import SetupError

_START_SCRIPT = str(Path(agent.__file__).with_name("start.py").absolute())
_MAX_SHARED_FORK_SERVERS = 8


class LoadSpec(NamedTuple):
    """One way of importing one file, or of searching one directory."""

    path: str
    #: Only the options that can change what an import does.
    options: EntryOptions
    seed: int
    #: As `Job.plugins_only`.
    plugins_only: bool = False


class StartPlan(NamedTuple):
    """How the tests of a `LoadSpec` are started. Discovery tries the default, and reports what works."""

    #: Use a pytest session, even if the source does not show the need.
    requires_pytest: bool = False
    #: For each shared fork server, how many of the file's leading imports it has executed.
    shared_import_counts: tuple[int, ...] = ()
    #: The checkpoint at which the file's own fork server forks; None if there is no such server.
    fork_checkpoint: str | None = LOADED
    #: As `Job.narrows_collection`.
    narrows_collection: bool = False
    #: As `WorkerIdentity.random_state`.
    random_state: int | None = None
    #: The process may be one that has listed other files, and may be kept as a spare. It matters only for workers.
    reuses_process: bool = True


class LaunchBuilder:
    def __init__(self, context: RunContext) -> None:
        self._context = context
        self.can_fork = context.settings.isolation != "cold"
        self._uses_workers = context.settings.isolation in ("auto", "bundle")
        # These are called for each test, and their results depend only on the file.
        self.get_source_info = cache(self._inspect_source)
        self.get_file_launch = cache(self._build_file_launch)
        self.get_worker_key = cache(self._build_worker_key)
        self._get_leading_imports = cache(self._find_leading_imports)
        self._get_directory_anchor = cache(find_pytest_anchor)
        self._get_absolute_path = cache(self._make_absolute_path)

    def create_load_spec(self, name: str, options: EntryOptions, seed: int, plugins_only: bool = False) -> LoadSpec:
        """Return the spec for loading `name`, a path as the list spells it, with `options` and `seed`."""
        return LoadSpec(self._get_absolute_path(name), _select_import_options(options), seed, plugins_only)

    def get_pytest_anchor(self, spec: LoadSpec) -> str:
        """Return the `Job.pytest_anchor` that `spec` has if pytest loads it."""
        directory = Path(spec.path)
        if not os.path.isdir(directory):
            directory = directory.parent
        return str(self._get_directory_anchor(directory))

    def plan_starts(self, specs: Iterable[LoadSpec], requires_pytest: bool = False) -> dict[LoadSpec, StartPlan]:
        """Return plans that give `specs` a shared fork server for each prefix of leading imports in common."""
        prefixes_by_spec = {}
        for spec in specs:
            root_launch = self._build_root_launch(spec, requires_pytest)
            imports = self._get_leading_imports(spec)
            prefixes_by_spec[spec] = [(root_launch, imports[:length]) for length in range(len(imports) + 1)]
        file_counts = Counter(prefix for prefixes in prefixes_by_spec.values() for prefix in prefixes)
        plans = {}
        for spec, prefixes in prefixes_by_spec.items():
            sharing_counts = [file_counts[prefix] for prefix in prefixes]
            import_counts = _select_shared_import_counts(self._get_leading_imports(spec), sharing_counts)
            plans[spec] = StartPlan(requires_pytest, import_counts)
        return plans

    def build_search_launch(
        self, spec: LoadSpec, excluded_directories: Sequence[str], has_script_arguments: bool
    ) -> Launch:
        """Return the launch that asks pytest for the test files of the directory `spec`. See `Job` for the rest."""
        root_job = self._build_root_job(spec, requires_pytest=True)._replace(has_script_arguments=has_script_arguments)
        job = root_job._replace(role="search", file=spec.path, excluded_directories=excluded_directories)
        # Given a directory, pytest first loads these conftests, which may declare options.
        if any(Path(spec.path).glob("test*/conftest.py")) or root_job.pytest_anchor == spec.path:
            return self._build_launch(spec, job._replace(pytest_anchor=spec.path), [])
        return self._build_launch(spec, job, [root_job])

    def build_report_launch(self, test: Test, results_path: str) -> Launch:
        """Return the launch of the report session that `test` needs, which replays the file `results_path`."""
        session = (test.hints or {})["report_session"]
        spec = self.create_load_spec(test.target.partition("::")[0], test.options, test.seed)
        root_job = self._build_root_job(spec, requires_pytest=True)
        job = root_job._replace(role="report", file=results_path, arguments=session["options"])
        return self._build_launch(spec, job, [])._replace(cwd=session["directory"])

    def _build_file_launch(self, spec: LoadSpec, plan: StartPlan) -> Launch:
        """Return the launch that lists or runs the tests of the file `spec`, according to `plan`."""
        source = self.get_source_info(spec)
        root_job = self._build_root_job(spec, plan.requires_pytest)
        job = root_job._replace(
            role="test",
            file=spec.path,
            module=source.module,
            is_script=source.is_script,
            plugins_only=spec.plugins_only,
        )
        imports = self._get_leading_imports(spec)
        server_jobs = [root_job._replace(preload_statements=imports[:count]) for count in plan.shared_import_counts]
        forks_before_loaded = plan.fork_checkpoint != LOADED
        if plan.fork_checkpoint is not None:
            # A fork server that has loaded the file must have the same arguments as the one that discovery started.
            narrows = plan.narrows_collection and forks_before_loaded
            server_jobs.append(
                job._replace(role="file", fork_checkpoint=plan.fork_checkpoint, narrows_collection=narrows)
            )
        if self._context.settings.start_ahead and forks_before_loaded:
            server_jobs = []  # Only a process without fork servers is started ahead, which hides all of its loading.
        job = job._replace(narrows_collection=plan.narrows_collection)
        if not (self._uses_workers and plan.reuses_process):
            return self._build_launch(spec, job, server_jobs)
        # A new process of a script can serve any of its suite runs.
        worker_key = self.get_worker_key(spec, plan.requires_pytest, 0)
        group = hashlib.sha256(ascii(worker_key).encode()).hexdigest()
        launch = self._build_launch(spec, job, server_jobs)
        return launch._replace(worker_identity=WorkerIdentity(group, spec.path, plan.random_state))

    def _build_worker_key(self, spec: LoadSpec, requires_pytest: bool, suite_run_index: int) -> Hashable:
        """Return a key that is equal for the files, and the suite runs of scripts, that one worker can load."""
        source = self.get_source_info(spec)
        if source.is_script:
            # A process executes a script once, and passes each of its suite runs once.
            return spec, requires_pytest, suite_run_index
        directories = [*map(Path, source.import_paths), *self._get_python_path(spec)]
        import_effects = find_import_effects(Path(spec.path), directories)
        return self._build_root_launch(spec, requires_pytest), spec.plugins_only, import_effects

    def _build_root_launch(self, spec: LoadSpec, requires_pytest: bool) -> Launch:
        """Return the launch of the first fork server of `spec`. It is equal for the specs that can share that."""
        return self._build_launch(spec, self._build_root_job(spec, requires_pytest), [])

    def _build_root_job(self, spec: LoadSpec, requires_pytest: bool) -> Job:
        source = self.get_source_info(spec)
        arguments = spec.options.args
        anchor = ""
        if requires_pytest or (source.uses_pytest and not source.calls_pytest):
            anchor = self.get_pytest_anchor(spec)
        has_script_arguments = bool(anchor and arguments and source.is_script)
        return Job(
            "shared", source.import_paths, arguments, anchor, has_script_arguments, reuses_process=self._uses_workers
        )

    def _build_launch(self, spec: LoadSpec, job: Job, server_jobs: list[Job]) -> Launch:
        python = self._context.settings.python
        if not python:
            raise SetupError("The list has Python tests, and there is no python on PATH. Name one with --python.")
        argv = (python, _START_SCRIPT, job.to_json())
        fork_servers = tuple((python, _START_SCRIPT, server_job.to_json()) for server_job in server_jobs)
        environment = build_hash_seed_environment(spec.seed)
        launch = self._context.create_launch(
            argv, spec.options, environment, spec.seed, harness=True, parents=fork_servers
        )
        return launch._replace(observes_ranks=True)

    def _inspect_source(self, spec: LoadSpec) -> SourceInfo:
        file = Path(spec.path)
        if os.path.isdir(file):
            file /= "*"  # A directory is searched as one of its files would be loaded.
        return inspect_source(file, self._context.cwd / spec.options.dir, is_test_module=not spec.plugins_only)

    def _find_leading_imports(self, spec: LoadSpec) -> tuple[str, ...]:
        cwd = self._context.cwd / spec.options.dir
        return find_leading_imports(Path(spec.path), self.get_source_info(spec), cwd, self._get_python_path(spec))

    def _get_python_path(self, spec: LoadSpec) -> list[Path]:
        """Return the directories of the PYTHONPATH that `spec` is loaded with."""
        python_path = dict(spec.options.env).get("PYTHONPATH", os.environ.get("PYTHONPATH"))
        if not python_path:
            return []
        return [self._context.cwd / spec.options.dir / directory for directory in python_path.split(":")]

    def _make_absolute_path(self, name: str) -> str:
        return os.path.normpath(os.path.join(self._context.cwd, os.path.expanduser(name)))


def build_hash_seed_environment(seed: int) -> dict[str, str]:
    """Return the variable that makes `seed` Python's hash seed, unless the user has set one."""
    return {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED") or str(seed)}


def _select_shared_import_counts(imports: Sequence[str], sharing_counts: Sequence[int]) -> tuple[int, ...]:
    """Return the lengths of the prefixes of `imports` that get a fork server.

    `sharing_counts[length]` is the number of files that have the prefix of that length.
    """
    lengths = []
    for length, statement in enumerate(imports, start=1):
        files_diverge = length == len(imports) or sharing_counts[length + 1] < sharing_counts[length]
        # A fork server also follows each top-level package, in case the next import cannot be forked.
        imports_top_level_package = statement.removeprefix("import ").isidentifier()
        if sharing_counts[length] > 1 and (files_diverge or imports_top_level_package):
            lengths.append(length)
    return 0, *lengths[1 - _MAX_SHARED_FORK_SERVERS :]


@cache
def _select_import_options(options: EntryOptions) -> EntryOptions:
    return EntryOptions(env=options.env, dir=options.dir, args=options.args, gpus=options.gpus)
