"""Has Inductor compile one variant of each elementwise kernel or reduction.

It would compile several and time them, which means nothing on a GPU that many tests share.
No variable turns that off, so the settings are made when their module is imported.
"""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType


class _Untuned(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        module.triton.autotune_pointwise = False
        module.test_configs.force_filter_reduction_configs = True


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch._inductor.config":
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = _Untuned(name, spec.origin)
        return spec


def _run_the_one_that_this_hides() -> None:
    later = sys.path[sys.path.index(os.path.dirname(__file__)) + 1 :]
    spec = PathFinder.find_spec("sitecustomize", later)
    if spec and spec.origin and spec.loader:
        module = ModuleType("sitecustomize")
        module.__file__ = spec.origin
        spec.loader.exec_module(module)


sys.meta_path.insert(0, _Finder())
_run_the_one_that_this_hides()
