"""Let `DiffusionPipeline.from_pretrained` find our classes, and transformers our quantiser.

diffusers has no plug-in interface. It looks a pipeline up as an attribute of `diffusers`, and accepts a component's
library only if that is an attribute of `diffusers.pipelines`. We add those names, and import nothing to do so.
"""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

LIBRARY = "diffusers_unified"


def register(pipeline_names: Sequence[str]) -> None:
    _once_imported("diffusers", lambda: _add_names(pipeline_names))
    _once_imported("transformers.quantizers.auto", lambda: import_module(f"{LIBRARY}.quantization.quantizer"))


def _once_imported(module: str, action: Callable[[], object]) -> None:
    if sys.modules.get(module) is not None:
        action()
    else:
        sys.meta_path.insert(0, _AfterImport(module, action))


def _add_names(pipeline_names: Sequence[str]) -> None:
    diffusers, package = sys.modules["diffusers"], sys.modules[LIBRARY]
    setattr(import_module("diffusers.pipelines"), LIBRARY, package)
    # Properties, because the import of diffusers may have been started by the very modules that define the classes.
    lookups = {name: property(lambda _, name=name: getattr(package, name)) for name in pipeline_names}  # type: ignore[misc]
    diffusers.__class__ = type(type(diffusers).__name__, (type(diffusers),), lookups)


class _AfterImport:
    """An import finder that leaves the finding to the others, and acts once the module has run."""

    def __init__(self, module: str, action: Callable[[], object]) -> None:
        self.module, self.action = module, action

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.module:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name and self in sys.meta_path:
                sys.meta_path.remove(self)
                self.action()

        spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec
