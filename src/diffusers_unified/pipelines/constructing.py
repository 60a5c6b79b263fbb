"""Call the constructor of a family's pipeline, or of a user's subclass of it, with what a checkpoint gave."""

import inspect
from pathlib import Path

from diffusers import DiffusionPipeline

from ..checkpoints.settings import Settings
from ..loading.source import INDEX_FILE
from .family import Arguments, Family
from .inheritance import settings_in


def named_arguments(pipeline_class: type) -> dict[str, inspect.Parameter]:
    """Those of its `__init__`, without `*args` and `**kwargs`."""
    named = {}
    for name, parameter in inspect.signature(pipeline_class).parameters.items():
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            named[name] = parameter
    return named


def construct(
    pipeline_class: type[DiffusionPipeline], family: type[Family], folder: Path, arguments: Arguments
) -> DiffusionPipeline:
    """A subclass may take more arguments than its family's class, or fewer."""
    of_family = named_arguments(family.pipeline_class)
    accepted = named_arguments(pipeline_class)
    saved = settings_in(Settings.read(folder / INDEX_FILE, optional=True).values)
    # Every default is spelled out, or a transformer that is passed in would bring those of its own checkpoint.
    values = {name: parameter.default for name, parameter in {**of_family, **accepted}.items()}
    values.update({name: value for name, value in saved.items() if name in accepted and name not in of_family})
    values.update(arguments)
    values = {name: value for name, value in values.items() if value is not inspect.Parameter.empty}

    parameters = inspect.signature(pipeline_class).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return pipeline_class(**values)
    pipeline = pipeline_class(**{name: value for name, value in values.items() if name in accepted})
    left_out = [name for name in arguments if name not in accepted and name in settings_in(pipeline.config)]
    pipeline.register_to_config(**{name: arguments[name] for name in left_out})
    return pipeline
