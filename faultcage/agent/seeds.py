"""Seeding the global random generators, each as its module loads, so that a file's own seeding takes precedence."""

from __future__ import annotations

import contextlib
from binascii import crc32
from functools import partial
from typing import Any, Callable, Dict, Iterator, NamedTuple

from .import_hooks import call_after_import

#: The states of generators, by module name.
GeneratorStates = Dict[str, Any]


class _GeneratorApi(NamedTuple):
    #: Returns the generator, given its module.
    get_generator: Callable[[Any], Any]
    seed_method: str
    get_state_method: str = "get_state"
    set_state_method: str = "set_state"


#: The frameworks' CPU generators are included, since forks would otherwise share a seed that is not recorded.
_GENERATOR_APIS = {
    "random": _GeneratorApi(lambda module: module, "seed", "getstate", "setstate"),
    "numpy.random": _GeneratorApi(lambda module: module, "seed"),
    "torch": _GeneratorApi(lambda module: module.default_generator, "manual_seed"),
    "paddle": _GeneratorApi(lambda module: module.base.core.default_cpu_generator(), "manual_seed"),
}


class _Generator:
    """A generator that has been seeded with `seed`. Its methods are bound now, since a test may mock them."""

    def __init__(self, generator: Any, api: _GeneratorApi, seed: int) -> None:
        getattr(generator, api.seed_method)(seed)
        self.get_state = getattr(generator, api.get_state_method)
        self.set_state = getattr(generator, api.set_state_method)
        self.seeded_state = self.get_state()


class RandomSeeder:
    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._generators: dict[str, _Generator] = {}
        for module_name in _GENERATOR_APIS:
            call_after_import(module_name, partial(self._seed_module, module_name))

    def save_states(self) -> GeneratorStates:
        return {name: generator.get_state() for name, generator in self._generators.items()}

    def restore_states(self, states: GeneratorStates) -> None:
        """Restore `states`, and seed again each generator that was loaded after they were saved."""
        for name, generator in self._generators.items():
            generator.set_state(states.get(name, generator.seeded_state))

    @contextlib.contextmanager
    def record_changes(self) -> Iterator[GeneratorStates]:
        """Yield a dictionary that finally has the state of each generator that the `with` block has changed."""
        changes: GeneratorStates = {}
        initial_states = self.save_states()
        try:
            yield changes
        finally:
            changes.update(self._find_changes(initial_states))

    def replay_changes(self, changes: GeneratorStates) -> None:
        """Apply `changes`, from `record_changes`, in place of the set-up that made them."""
        for name, state in changes.items():
            self._generators[name].set_state(state)

    def has_changed_since(self, states: GeneratorStates) -> bool:
        """Return True if some generator has been used or seeded since `states` were saved."""
        return bool(self._find_changes(states))

    def compute_fingerprint(self) -> int:
        """Return a checksum of the states of the generators that were used since they were seeded; 0 if none was."""
        return crc32("".join(map(_serialize_state, sorted(self._find_changes({}).items()))).encode())

    def _find_changes(self, initial_states: GeneratorStates) -> GeneratorStates:
        changes = {}
        for name, state in self.save_states().items():
            initial_state = initial_states.get(name, self._generators[name].seeded_state)
            if _serialize_state(state) != _serialize_state(initial_state):
                changes[name] = state
        return changes

    def _seed_module(self, module_name: str, module: Any) -> None:
        api = _GENERATOR_APIS[module_name]
        # The module may be another of that name, or a version that keeps its generator elsewhere.
        with contextlib.suppress(AttributeError):
            self._generators[module_name] = _Generator(api.get_generator(module), api, self._seed)


def _serialize_state(state: Any) -> str:
    """Return all of `state` as text. An array's own text is abbreviated."""
    if hasattr(state, "tolist"):
        return str(state.tolist())
    if isinstance(state, tuple) and not all(type(part) is int for part in state):
        return " ".join(map(_serialize_state, state))
    return str(state)
