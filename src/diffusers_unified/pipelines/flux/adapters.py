"""Load adapters into FLUX.1's transformer, CLIP and T5, so that diffusers' other LoRA methods work on them."""

import os
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from diffusers import FluxPipeline
from diffusers.utils.torch_utils import unwrap_module
from torch import Tensor, nn
from torch.nn import functional

from ...lora import adapters
from ...lora.dialects import parse_adapter
from ...lora.files import AdapterFile, read_adapter_argument
from ...lora.fitting import FittedAdapter, fit_adapter
from ...lora.keys import readings
from ...lora.modules import base_modules, is_packed, weight_shape, whole_modules
from ...lora.names import Location
from ...lora.patches import PatchedLayer
from ...lora.updates import LayerUpdate, LowRankUpdate
from ...memory.streaming import streaming_of
from ...models.flux.fusion import unfuse_projections
from ...parallel.sharding import shard_of
from .adapter_names import FluxNames, is_clip_projection

COMPONENTS = ("transformer", *FluxNames.components)
_INPUT_LAYER = "x_embedder"
_NOT_ADAPTERS = ("scheduler", "optimizer", "checkpoint")  # words in the names of files that diffusers passes over

AdapterSource = str | os.PathLike[str] | dict[str, Tensor]


def _models(pipeline: FluxPipeline) -> dict[str, Any]:
    models = {}
    for name in COMPONENTS:
        model = getattr(pipeline, name)
        if model is not None:
            models[name] = unwrap_module(model)
    return models


def _is_plain(model: nn.Module) -> bool:
    return not streaming_of(model) and not any(map(is_packed, base_modules(model).values()))


def can_merge(pipeline: FluxPipeline) -> bool:
    """T5 is often quantised or streamed alone, which is no obstacle unless it has an adapter."""
    models = _models(pipeline)
    if not getattr(pipeline.text_encoder_2, "peft_config", None):
        models.pop("text_encoder_2", None)
    return all(map(_is_plain, models.values()))


def _suits_diffusers(pipeline: FluxPipeline) -> bool:
    transformer = unwrap_module(pipeline.transformer)
    return _is_plain(transformer) and not shard_of(transformer)


def read_updates(
    pipeline: FluxPipeline, source: AdapterSource, options: dict[str, Any]
) -> dict[str, dict[str, LayerUpdate]]:
    """For each component that the adapter changes."""
    modules: dict[str, nn.Module] = {}
    for component, model in _models(pipeline).items():
        prefix = "" if component == "transformer" else f"{component}."
        modules |= {prefix + name: module for name, module in whole_modules(model).items()}

    def parse(adapter: AdapterFile) -> dict[str, LayerUpdate]:
        tensors = {key: tensor for key, tensor in adapter.tensors.items() if not is_clip_projection(key)}
        names = FluxNames(modules)
        width = _input_width(tensors, names)
        if width is not None:
            outputs, inputs = weight_shape(modules[_INPUT_LAYER])
            # Control LoRAs double the layer's inputs. Another width is a misfit.
            if 2 * width == inputs or (width == 2 * inputs and _suits_diffusers(pipeline)):
                names.modules[_INPUT_LAYER] = nn.Linear(width, outputs, device="meta")
        return parse_adapter(replace(adapter, tensors=tensors), names)

    adapter = read_adapter_argument(source, options, parse, _first_file)
    by_component: dict[str, dict[str, LayerUpdate]] = defaultdict(dict)
    for name, update in parse(adapter).items():
        component, _, inside = name.partition(".")
        if component in FluxNames.components:
            by_component[component][inside] = update
        else:
            by_component["transformer"][name] = update
    unused = [key for key in adapter.tensors if is_clip_projection(key)]
    if unused:
        warnings.warn(f"FLUX.1 does not use CLIP's text_projection, so {unused} have no effect.", stacklevel=1)
    return by_component


def _first_file(names: list[str]) -> list[str]:
    """As diffusers does, where a folder has several."""
    names = [name for name in names if not any(word in name for word in _NOT_ADAPTERS)] or names
    if len(names) > 1:
        warnings.warn(f"Of {len(names)} files, {names[0]} is loaded. Choose with `weight_name`.", stacklevel=1)
    return names[:1]


def _input_width(tensors: Mapping[str, Tensor], names: FluxNames) -> int | None:
    """How many inputs the LoRA of the first layer has, if it has one and nothing else changes that weight."""
    by_role = {}
    for key, tensor in tensors.items():
        for name, role in readings(key):
            if names.locate(name) == Location((_INPUT_LAYER,)):
                by_role[role] = tensor
    if "down" not in by_role or by_role["down"].ndim != 2 or by_role.keys() & {"weight", "lengths", "row_lengths"}:
        return None
    return by_role["down"].shape[1]


def load_adapter(pipeline: FluxPipeline, source: AdapterSource, name: str | None, options: dict[str, Any]) -> None:
    """All that can be refused is refused before a model is changed."""
    hotswap = options.pop("hotswap", False)
    with ExitStack() as hidden:
        if not hotswap:
            for model in _models(pipeline).values():
                hidden.enter_context(adapters.others_set_aside(model))
        _load_adapter(pipeline, source, name, hotswap, options)


def _load_adapter(
    pipeline: FluxPipeline, source: AdapterSource, name: str | None, hotswap: bool, options: dict[str, Any]
) -> None:
    name = _checked_name(pipeline, name, hotswap)
    updates = read_updates(pipeline, source, options)
    models = _models(pipeline)
    device = pipeline._execution_device
    wider = _match_input_width(pipeline, updates.get("transformer", {}))
    fitted = {component: fit_adapter(models[component], layers, device) for component, layers in updates.items()}
    for component, adapter in fitted.items():
        adapters.check_room(models[component], adapter)
    if hotswap:
        _check_hotswap(pipeline, name, fitted, wider)

    if "transformer" in models:
        unfuse_projections(models["transformer"])
    if wider is not None:
        _widen(pipeline, wider)
    for component in sorted(fitted):  # the transformer last, as diffusers then renews every model's offloading
        model = models[component]
        adapter = fitted[component]
        if component == "transformer" and adapter.loras and _suits_diffusers(pipeline):
            adapters.add_patches(model, name, adapter)
            _load_with_diffusers(pipeline, name, adapter.loras, hotswap)
        else:
            adapters.add_fitted(model, name, adapter, device)
        if not hotswap:
            adapters.set_active(model, [name])
        model._hf_peft_config_loaded = True  # without it, diffusers' other LoRA methods see no adapter


def _checked_name(pipeline: FluxPipeline, name: str | None, hotswap: bool) -> str:
    loaded: set[str] = set()
    for names in pipeline.get_list_adapters().values():
        loaded.update(names)
    if hotswap:
        if name is None or name not in loaded:
            raise ValueError(f"No adapter is named {name!r}, so it cannot be swapped. Those loaded are {loaded}.")
        return name
    number = 0
    while f"default_{number}" in loaded:
        number += 1
    name = name or f"default_{number}"
    if name in loaded or "." in name or hasattr(nn.ModuleDict(), name):
        raise ValueError(f"The adapter name {name!r} is taken, reserved by torch, or has a dot. Choose another.")
    return name


def _check_hotswap(pipeline: FluxPipeline, name: str, fitted: Mapping[str, FittedAdapter], wider: int | None) -> None:
    if not _suits_diffusers(pipeline):
        raise ValueError("A streamed, quantised or sharded model cannot hotswap. Delete the adapter, and load anew.")
    holders = {component for component, names in pipeline.get_list_adapters().items() if name in names}
    was_patched = any(name in layer.patches for layer in _patched_layers(pipeline))
    if holders | fitted.keys() != {"transformer"} or was_patched or fitted["transformer"].patches or wider:
        raise ValueError("Only plain LoRAs of the transformer can be hotswapped. Delete the adapter, and load anew.")


def _match_input_width(pipeline: FluxPipeline, updates: dict[str, LayerUpdate]) -> int | None:
    """Pads the first layer's LoRA if a control LoRA has widened that layer. Returns the width if this one will."""
    lora = updates[_INPUT_LAYER].delta if _INPUT_LAYER in updates else None
    if not isinstance(lora, LowRankUpdate):
        return None
    inputs = weight_shape(whole_modules(unwrap_module(pipeline.transformer))[_INPUT_LAYER])[1]
    width = lora.shape[1]
    if width < inputs:
        padded = replace(lora, down=functional.pad(lora.down, (0, inputs - width)))
        updates[_INPUT_LAYER] = replace(updates[_INPUT_LAYER], delta=padded)
    return width if width > inputs else None


def _widen(pipeline: FluxPipeline, width: int) -> None:
    """diffusers widens the layer for a LoRA that is wider, and keeps what `unload_lora_weights` needs to undo that."""
    transformer = unwrap_module(pipeline.transformer)
    outputs = transformer.inner_dim
    empty = LowRankUpdate(torch.zeros(1, width, device="cpu"), torch.zeros(outputs, 1, device="cpu"), 1)
    FluxPipeline.load_lora_weights(pipeline, _for_diffusers({_INPUT_LAYER: empty}), "widening")
    adapters.remove_adapters(transformer, ["widening"])


def _load_with_diffusers(pipeline: FluxPipeline, name: str, loras: Mapping[str, LowRankUpdate], hotswap: bool) -> None:
    """diffusers knows how to hotswap under torch.compile, and to renew its offloading."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Already found a `peft_config`")
        # The tensors' names choose the layers. peft warns that matching the ends of names would have chosen others.
        warnings.filterwarnings("ignore", "While injecting the PEFT adapters, an inconsistency")
        pipeline.load_lora_into_transformer(
            _for_diffusers(loras), None, pipeline.transformer, name, _pipeline=pipeline, hotswap=hotswap
        )


def _for_diffusers(loras: Mapping[str, LowRankUpdate]) -> dict[str, Tensor]:
    """Each scale goes into its matrix, as diffusers would match a module's alpha by the end of its name."""
    tensors = {}
    for name, lora in loras.items():
        tensors[f"transformer.{name}.lora_A.weight"] = lora.down
        tensors[f"transformer.{name}.lora_B.weight"] = lora.up if lora.scale == 1 else lora.scale * lora.up.float()
    return tensors


def _patched_layers(pipeline: FluxPipeline) -> list[PatchedLayer]:
    layers = []
    for model in _models(pipeline).values():
        layers += [module for module in model.modules() if isinstance(module, PatchedLayer)]
    return layers


def unwrap_unused(pipeline: FluxPipeline) -> None:
    for model in _models(pipeline).values():
        adapters.unwrap_unused(model)


def remove_patches(pipeline: FluxPipeline) -> None:
    """diffusers would leave a layer wrapped under its second name, as T5's table has one."""
    for layer in _patched_layers(pipeline):
        layer.patches.clear()
        layer.scaling.clear()
    unwrap_unused(pipeline)


def move_adapters(pipeline: FluxPipeline, names: Sequence[str], device: torch.device | str | int) -> None:
    for model in _models(pipeline).values():
        for name in names:
            adapters.move_adapter(model, name, device)
