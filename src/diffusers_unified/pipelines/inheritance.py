"""`Class(**pipe.components)` passes no defaults, so the transformer carries those of its checkpoint."""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any, TypeVar, cast

from diffusers import DiffusionPipeline
from torch import nn

from ..checkpoints.settings import Settings
from ..loading.component import folder_of
from ..loading.link import weights_location
from ..loading.source import INDEX_FILE
from .state import PipelineState, set_state, state_of

_Init = TypeVar("_Init", bound=Callable[..., None])
_ATTRIBUTE = "_checkpoint_record"  # on the model, so that it survives a deep copy, peft and torch.compile


@dataclass(frozen=True)
class _CheckpointRecord:
    defaults: Mapping[str, object]
    state: PipelineState


def inherits_defaults(init: _Init) -> _Init:
    """For a pipeline's `__init__`: an argument that is left out takes the value of the transformer's checkpoint."""
    signature = inspect.signature(init)

    @wraps(init)
    def initialize(pipeline: DiffusionPipeline, *arguments: Any, **options: Any) -> None:
        given = signature.bind(pipeline, *arguments, **options).arguments
        transformer = given["transformer"]
        recorded = getattr(transformer, _ATTRIBUTE, None)
        record = recorded or _read_record(transformer)
        for name, value in record.defaults.items():
            parameter = signature.parameters.get(name)
            if parameter is not None and name not in given:
                options[name] = copy.deepcopy(value)
        init(pipeline, *arguments, **options)

        set_state(pipeline, record.state)
        if recorded is None and isinstance(transformer, nn.Module):
            location = record.state.location
            if location is not None and pipeline.config.base_model == record.defaults.get("base_model"):
                pipeline.register_to_config(base_model=location.hub_id)  # the saved one names what it was made from
            record_checkpoint(pipeline)

    return cast(_Init, initialize)


def _read_record(transformer: nn.Module) -> _CheckpointRecord:
    """For a transformer that was loaded on its own, as diffusers' loader does."""
    folder = folder_of(transformer)
    if folder is not None:
        index = Settings.read(folder.parent / INDEX_FILE, optional=True).values
        if folder.name in index:
            state = PipelineState(folder.parent, location=weights_location(folder))
            return _CheckpointRecord(settings_in(index), state)
    return _CheckpointRecord({}, PipelineState())


def record_checkpoint(pipeline: DiffusionPipeline) -> None:
    """Later pipelines on this transformer start from this one's defaults, as they are now."""
    state = replace(state_of(pipeline), step_cache=None)
    setattr(pipeline.transformer, _ATTRIBUTE, _CheckpointRecord(copy.deepcopy(settings_in(pipeline.config)), state))


def settings_in(config: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of a pipeline's config that are neither components nor diffusers' private ones."""
    return {name: value for name, value in config.items() if not name.startswith("_") and not is_component(value)}


def is_component(entry: object) -> bool:
    """diffusers records one as its library and its class, or as two Nones."""
    if not isinstance(entry, list | tuple) or len(entry) != 2:
        return False
    return all(part is None or isinstance(part, str) for part in entry)
