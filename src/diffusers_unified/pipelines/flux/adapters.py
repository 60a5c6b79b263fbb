"""LoRA for FLUX where diffusers' loader cannot put it: on weights that are streamed, quantised or divided."""

from collections.abc import Mapping
from typing import Any

from diffusers.utils.torch_utils import unwrap_module
from torch import Tensor, nn

from ...lora import adapters
from ...lora.dialects import LowRankUpdate, parse_adapter
from ...lora.files import AdapterFile
from ...memory.streaming import streaming_of
from ...parallel.sharding import shard_of

_ADAPTABLE = ("transformer", "text_encoder")


def _models(pipeline: Any) -> dict[str, Any]:
    return {name: unwrap_module(model) for name in _ADAPTABLE if (model := getattr(pipeline, name)) is not None}


def has_packed_layers(model: nn.Module) -> bool:
    return any(not weight.is_floating_point() for weight in model.parameters())


def can_merge(pipeline: Any) -> bool:
    return not any(streaming_of(model) or has_packed_layers(model) for model in _models(pipeline).values())


def suits_diffusers(pipeline: Any) -> bool:
    return can_merge(pipeline) and not shard_of(pipeline.transformer)


def read_updates(pipeline: Any, source: Any, options: Mapping[str, Any]) -> dict[str, dict[str, LowRankUpdate]]:
    """For each component. diffusers translates the dialects, and every tensor must then find its layer."""
    source = dict(source) if isinstance(source, Mapping) else source
    tensors, alphas, metadata = pipeline.lora_state_dict(
        source, return_alphas=True, return_lora_metadata=True, **options
    )
    models = _models(pipeline)
    by_component: dict[str, dict[str, Tensor]] = {}
    for key, tensor in (tensors | (alphas or {})).items():
        component = "text_encoder" if key.startswith("text_encoder.") and "text_encoder" in models else "transformer"
        by_component.setdefault(component, {})[key.removeprefix(f"{component}.").removeprefix("text_model.")] = tensor
    updates = {}
    for component, own in (by_component or {"transformer": {}}).items():
        prefix = f"{component}."
        config = {key.removeprefix(prefix): value for key, value in (metadata or {}).items() if key.startswith(prefix)}
        layers = adapters.adaptable_layers(models[component])
        updates[component] = parse_adapter(AdapterFile(own, config, f"for the {component}"), layers)
    return updates


def add_updates(pipeline: Any, updates: Mapping[str, Mapping[str, LowRankUpdate]], name: str | None) -> None:
    """As with diffusers' loader, the new adapter becomes the active one of each model that it touches."""
    loaded = {own for names in pipeline.get_list_adapters().values() for own in names}
    name = name or next(own for number in range(len(loaded) + 1) if (own := f"default_{number}") not in loaded)
    if name in loaded or "." in name:
        raise ValueError(f"The adapter name {name!r} is taken or has a dot. Choose another.")
    for component, layers in updates.items():
        model = _models(pipeline)[component]
        adapters.add_adapter(model, name, layers, pipeline._execution_device)
        adapters.activate(model, {name: 1.0})
        model._hf_peft_config_loaded = True  # without it, diffusers' other LoRA methods see no adapter
