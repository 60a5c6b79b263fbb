"""Let `DiffusionPipeline.from_pretrained` find our classes, and transformers our quantiser.

diffusers has no plug-in interface. It looks a pipeline up as an attribute of `diffusers`, and accepts a component's
library only if that is an attribute of `diffusers.pipelines`. We add those names, and import nothing to do so. Its
`AutoPipelineFor…` classes look in tables, which get our pipelines once a program imports them.
"""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

LIBRARY = "diffusers_unified"
_AUTO_PIPELINES = "diffusers.pipelines.auto_pipeline"
AUTO_CONFIG = "transformers.models.auto.configuration_auto"
AUTO_MODEL = "transformers.models.auto.modeling_auto"
AUTO_PROCESSOR = "transformers.models.auto.processing_auto"


def register(public_names: Sequence[str]) -> None:
    # diffusers' AutoModel looks up the `_class_name` of a lone VAE in the same way as that of a pipeline.
    names = [name for name in public_names if name.endswith("Pipeline") or name.startswith("Autoencoder")]
    _once_imported("diffusers", lambda: _add_names(names))
    _once_imported(_AUTO_PIPELINES, lambda: _add_auto_pipelines(names))
    _once_imported("transformers.quantizers.auto", lambda: import_module(f"{LIBRARY}.quantization.quantizer"))
    _once_imported(AUTO_CONFIG, lambda: _auto_classes().register_configs())
    _once_imported(AUTO_MODEL, lambda: _auto_classes().register_models())
    _once_imported(AUTO_PROCESSOR, lambda: _auto_classes().register_processors())


def _auto_classes() -> ModuleType:
    return import_module(f"{LIBRARY}.pipelines.auto_classes")


def _once_imported(module: str, action: Callable[[], object]) -> None:
    if sys.modules.get(module) is not None:
        action()
    else:
        sys.meta_path.insert(0, _AfterImport(module, action))


def _add_names(names: Sequence[str]) -> None:
    diffusers = sys.modules["diffusers"]
    package = sys.modules[LIBRARY]
    setattr(import_module("diffusers.pipelines"), LIBRARY, package)
    # Properties, because the import of diffusers may have been started by the very modules that define the classes.
    properties = {name: _forwarding_property(package, name) for name in names}
    module_class = type(diffusers)
    diffusers.__class__ = type(module_class.__name__, (module_class,), properties)


def _add_auto_pipelines(names: Sequence[str]) -> None:
    """One class of a family serves all three tasks."""
    auto = sys.modules[_AUTO_PIPELINES]
    for name in names:
        if name.endswith("Pipeline"):
            pipeline_class = getattr(sys.modules[LIBRARY], name)
            auto.AUTO_TEXT2IMAGE_PIPELINES_MAPPING[name] = pipeline_class
            auto.AUTO_IMAGE2IMAGE_PIPELINES_MAPPING[name] = pipeline_class
            auto.AUTO_INPAINT_PIPELINES_MAPPING[name] = pipeline_class


def _forwarding_property(package: ModuleType, name: str) -> property:
    return property(lambda _: getattr(package, name))


class _AfterImport:
    """An import finder that leaves the finding to the others, and acts once the module has run."""

    def __init__(self, module: str, action: Callable[[], object]) -> None:
        self.module = module
        self.action = action

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self.module:
            return None
        spec = None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target)
            if spec is not None:
                break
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
