"""Python imports this module at start-up if it is on PYTHONPATH. It applies settings that have no variable.

`python -X seed=N` seeds the global generators, each as its module loads. NO_CUPY_POOL=1 turns CuPy's memory pool off.
POISON_MEMORY=1 installs the hooks of `poisoned_pools.py`.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any

#: Each module's name, with a function to call with that module.
post_import_hooks: list[tuple[str, Callable[[Any], object]]] = []
if os.environ.get("POISON_MEMORY"):
    post_import_hooks += importlib.import_module("poisoned_pools").POST_IMPORT_HOOKS.items()
if os.environ.get("NO_CUPY_POOL"):
    post_import_hooks.append(("cupy", lambda cupy: cupy.cuda.set_allocator(None)))
if "seed" in sys._xoptions:
    seed = int(sys._xoptions["seed"])
    importlib.import_module("random").seed(seed)
    post_import_hooks += [
        ("numpy.random", lambda random: random.seed(seed)),
        ("torch", lambda torch: torch.default_generator.manual_seed(seed)),
        ("paddle", lambda paddle: paddle.base.core.default_cpu_generator().manual_seed(seed)),
    ]


class PostImportFinder:
    """Calls each function in `post_import_hooks` with its module, once the module has been executed."""

    def __init__(self) -> None:
        self._delegated_names: set[str] = set()

    def find_spec(self, name: str, *_: object) -> Any:
        hooks = [hook for module_name, hook in post_import_hooks if module_name == name]
        if not hooks or name in self._delegated_names:
            return None
        self._delegated_names.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._delegated_names.remove(name)
        if spec and spec.loader:
            execute_module = spec.loader.exec_module

            def execute_and_call_hooks(module: Any) -> None:
                execute_module(module)
                if module.__name__ != name:  # The loader of an archive serves all of its modules.
                    return
                for hook in hooks:
                    with contextlib.suppress(AttributeError):  # A different module has that name, or an old version.
                        hook(module)

            spec.loader.exec_module = execute_and_call_hooks
        return spec


sys.meta_path.insert(0, PostImportFinder())

# Run the user's own sitecustomize, which this module shadows.
sys.path.remove(os.path.dirname(__file__))
this_module = sys.modules.pop(__name__)
with contextlib.suppress(ModuleNotFoundError):
    importlib.import_module(__name__)
sys.modules.setdefault(__name__, this_module)
