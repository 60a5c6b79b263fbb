"""LoRA for FLUX where diffusers' loader cannot put it: on weights that are streamed, quantised or sharded."""

import os
from collections.abc import Container, Mapping

from diffusers import FluxPipeline
from diffusers.utils.torch_utils import unwrap_module
from torch import Tensor, nn

from ...lora import adapters
from ...lora.dialects import LowRankUpdate, parse_adapter
from ...lora.files import AdapterFile
from ...memory.streaming import streaming_of
from ...parallel.sharding import shard_of

_ADAPTABLE = ("transformer", "text_encoder")

AdapterSource = str | os.PathLike[str] | dict[str, Tensor]


def _models(pipeline: FluxPipeline) -> dict[str, nn.Module]:
    models = {}
    for name in _ADAPTABLE:
        model = getattr(pipeline, name)
        if model is not None:
            models[name] = unwrap_module(model)
    return models


def has_packed_layers(model: nn.Module) -> bool:
    return any(not weight.is_floating_point() for weight in model.parameters())


def can_merge(pipeline: FluxPipeline) -> bool:
    return not any(streaming_of(model) or has_packed_layers(model) for model in _models(pipeline).values())


def suits_diffusers(pipeline: FluxPipeline) -> bool:
    return can_merge(pipeline) and not shard_of(pipeline.transformer)


def read_updates(
    pipeline: FluxPipeline, source: AdapterSource, options: Mapping[str, object]
) -> dict[str, dict[str, LowRankUpdate]]:
    """For each component. diffusers translates the dialects, and every tensor must then find its layer."""
    if isinstance(source, Mapping):
        source = dict(source)  # diffusers removes entries from it
    tensors, alphas, metadata = pipeline.lora_state_dict(
        source, return_alphas=True, return_lora_metadata=True, **options
    )
    models = _models(pipeline)
    by_component: dict[str, dict[str, Tensor]] = {}
    for key, tensor in (tensors | (alphas or {})).items():
        is_for_text_encoder = key.startswith("text_encoder.") and "text_encoder" in models
        component = "text_encoder" if is_for_text_encoder else "transformer"
        name = key.removeprefix(f"{component}.").removeprefix("text_model.")
        by_component.setdefault(component, {})[name] = tensor
    if not by_component:
        by_component["transformer"] = {}  # so that `parse_adapter` refuses the empty file

    updates = {}
    for component, component_tensors in by_component.items():
        prefix = f"{component}."
        config = {key.removeprefix(prefix): value for key, value in (metadata or {}).items() if key.startswith(prefix)}
        file = AdapterFile(component_tensors, config, f"for the {component}")
        updates[component] = parse_adapter(file, adapters.adaptable_layers(models[component]))
    return updates


def add_updates(pipeline: FluxPipeline, updates: Mapping[str, Mapping[str, LowRankUpdate]], name: str | None) -> None:
    """As with diffusers' loader, the new adapter becomes the active one of each model that it touches."""
    loaded: set[str] = set()
    for names in pipeline.get_list_adapters().values():
        loaded.update(names)
    name = name or _unused_name(loaded)
    if name in loaded or "." in name:
        raise ValueError(f"The adapter name {name!r} is taken or has a dot. Choose another.")
    for component, layers in updates.items():
        model = _models(pipeline)[component]
        adapters.add_adapter(model, name, layers, pipeline._execution_device)
        adapters.activate(model, {name: 1.0})
        # Without it, diffusers' other LoRA methods see no adapter.
        model._hf_peft_config_loaded = True  # type: ignore[assignment]


def _unused_name(taken: Container[str]) -> str:
    number = 0
    while f"default_{number}" in taken:
        number += 1
    return f"default_{number}"
