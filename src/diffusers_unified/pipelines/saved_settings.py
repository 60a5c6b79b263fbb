"""Read the model_index.json of a saved unified pipeline."""

import inspect
from collections.abc import Container

from ..checkpoints.settings import Settings
from ..engine.limits import MAX_COUNTS, MAX_PIXELS
from ..engine.sampling import read_sampling_defaults
from ..loading.source import DiffusersSource
from .components import saved_component
from .family import Arguments, Family

FORMAT_VERSION = 1
_MOST = {"num_inference_steps": MAX_COUNTS["num_inference_steps"], "image_size": int(MAX_PIXELS**0.5)}


def check_format_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This pipeline was saved in format {version}, but this diffusers-unified reads up to {FORMAT_VERSION}. "
            "Upgrade diffusers-unified."
        )


def read_saved_arguments(family: type[Family], source: DiffusersSource, replaced: Container[str]) -> Arguments:
    """The arguments of the pipeline's `__init__`, checked against its annotations, with the components built."""
    index = source.index()
    check_format_version(index.size("format_version"))
    parameters = inspect.signature(family.pipeline_class).parameters
    arguments: Arguments = {}
    for name, value in index.values.items():
        if name in parameters and name not in replaced:
            is_component = isinstance(value, list)
            arguments[name] = saved_component(family, source.folder / name, value) if is_component else value

    settings = Settings(dict(arguments), index.origin)
    for name, parameter in parameters.items():
        if parameter.default is not parameter.empty:
            _check_default(settings, parameter)
        elif name not in replaced and not isinstance(arguments.get(name), parameter.annotation):
            raise ValueError(f"{index.origin} names no {parameter.annotation.__name__} for {name!r}. Save it again.")
    if "text_sampling" in settings:
        read_sampling_defaults(settings.section("text_sampling"))
    return arguments


def _check_default(settings: Settings, parameter: inspect.Parameter) -> None:
    settings.check_type(parameter.name, parameter.annotation)
    if parameter.annotation is int and parameter.name in settings:
        settings.size(parameter.name, most=_MOST.get(parameter.name, 2**30))
