"""Put adapters on a model, switch them, and take them off again."""

import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from peft import LoraConfig
from peft.functional import inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import nn

from ..parallel.adapters import join_adapter, output_join
from .fitting import FittedAdapter
from .modules import base_modules, compute_dtype, holds_adapters, moves_weights, outer_modules, whole_modules
from .patches import PatchedLayer, unjoined
from .updates import LowRankUpdate

if TYPE_CHECKING:
    from diffusers import ModelMixin
    from transformers import PreTrainedModel


def adapted_layers(model: nn.Module) -> list[tuple[str, BaseTunerLayer]]:
    """Of every kind, under the names of their base layers. Where wrappers are nested, a name comes several times."""
    layers: dict[BaseTunerLayer, str] = {}
    for name, module in outer_modules(model):
        if isinstance(module, BaseTunerLayer):
            layers.setdefault(module, name.replace(".base_layer", ""))  # T5 has its table under two names
    return [(name, layer) for layer, name in layers.items()]


@contextmanager
def others_set_aside(model: nn.Module) -> Iterator[None]:
    """Hide the loaded adapters' modules, as peft and diffusers visit every module several times to add one adapter.

    Offloading has to see them all, to renew its hooks.
    """
    hidden: list[tuple[BaseTunerLayer, str, Any]] = []
    try:
        for _, layer in [] if moves_weights(model) else adapted_layers(model):
            for attribute, by_adapter in list(layer.named_children()):
                if holds_adapters(layer, by_adapter):
                    hidden.append((layer, attribute, by_adapter))
                    setattr(layer, attribute, type(by_adapter)())
        yield
    finally:
        for layer, attribute, by_adapter in hidden:
            by_adapter.update(getattr(layer, attribute))
            setattr(layer, attribute, by_adapter)


def saved_modules(model: nn.Module) -> dict[str, ModulesToSaveWrapper]:
    """The wrappers that peft makes for `modules_to_save`."""
    return {name: module for name, module in outer_modules(model) if isinstance(module, ModulesToSaveWrapper)}


def adaptable_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The layers that can take a LoRA, under the names that they have without one."""
    return {name: module for name, module in whole_modules(model).items() if isinstance(module, nn.Linear | nn.Conv2d)}


def peft_settings(updates: Mapping[str, LowRankUpdate], modules: Collection[str]) -> dict[str, Any]:
    """The arguments of peft's LoraConfig: the most common rank and alpha, and a pattern for each exception."""
    counts = Counter((update.rank, update.alpha) for update in updates.values())
    rank, alpha = max(counts, key=lambda pair: counts[pair])
    rank_pattern = {}
    alpha_pattern = {}
    for name, update in updates.items():
        pattern = f"^{re.escape(name)}"
        if update.rank != rank:
            rank_pattern[pattern] = update.rank
        if update.alpha != alpha:
            alpha_pattern[pattern] = update.alpha
    return {
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": _exact_targets(updates, modules),
        "rank_pattern": rank_pattern,
        "alpha_pattern": alpha_pattern,
    }


def _exact_targets(targets: Collection[str], modules: Collection[str]) -> list[str] | str:
    """peft matches a list by the ends of names, and a regular expression, which is slower, by whole names."""
    endings = tuple(f".{name}" for name in targets)
    if any(name.endswith(endings) for name in modules if name not in targets):
        return "|".join(map(re.escape, targets))
    return list(targets)


def add_adapter(
    model: "PreTrainedModel | ModelMixin", name: str, updates: Mapping[str, LowRankUpdate], device: torch.device
) -> None:
    """A plain LoRA, in peft's layers. `device` is where it goes for a layer whose own weights are offloaded."""
    config = LoraConfig(**peft_settings(updates, dict(model.named_modules())), inference_mode=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Already found a `peft_config`")
        inject_adapter_in_model(config, model, name, low_cpu_mem_usage=True)
    for module, update in updates.items():
        layer: LoraLayer = model.get_submodule(module)
        base = layer.get_base_layer()
        dtype = compute_dtype(model, base)
        layer_device = device if base.weight.is_meta else base.weight.device
        for matrices, weight in ((layer.lora_A, update.down), (layer.lora_B, update.up)):
            weight = weight.detach().to(layer_device, dtype, copy=True).contiguous()
            matrices[name].weight = nn.Parameter(weight, requires_grad=False)
    join_adapter(model, name)


def check_room(model: nn.Module, fitted: FittedAdapter) -> None:
    held = tuple(f"{name}." for name in saved_modules(model))
    for module in (*fitted.loras, *fitted.patches):
        if f"{module}.".startswith(held):
            raise ValueError(
                f"peft has replaced {module} for the `modules_to_save` of another adapter, so this one cannot change "
                "it. Save that adapter, delete it, and load it with load_lora_weights()."
            )


def add_fitted(model: "PreTrainedModel | ModelMixin", name: str, fitted: FittedAdapter, device: torch.device) -> None:
    add_patches(model, name, fitted)
    if fitted.loras:
        add_adapter(model, name, fitted.loras, device)
    register_name(model, name)


def add_patches(model: nn.Module, name: str, fitted: FittedAdapter) -> None:
    if not fitted.patches:
        return
    modules = base_modules(model)
    layers = {layer.base_layer: layer for _, layer in adapted_layers(model) if isinstance(layer, PatchedLayer)}
    new_layers = {}
    for module, patch in fitted.patches.items():
        base = modules[module]
        if base not in layers:
            layers[base] = new_layers[base] = PatchedLayer(base, output_join(model, module) or unjoined)
        layers[base].patches[name] = patch
        layers[base].scaling[name] = 1.0
    for path, module in list(model.named_modules(remove_duplicate=False)):  # T5 has its table under two names
        if module in new_layers:
            model.set_submodule(path, new_layers[module])


def register_name(model: "PreTrainedModel | ModelMixin", name: str) -> None:
    """peft and diffusers know an adapter by its config, so one that has no layer of theirs here gets an empty one."""
    if not hasattr(model, "peft_config"):
        model.peft_config = {}
    model.peft_config.setdefault(name, LoraConfig(inference_mode=True))


def set_active(model: nn.Module, names: Sequence[str]) -> None:
    choices = []
    for module, wrapper in saved_modules(model).items():
        chosen = [name for name in names if name in wrapper.modules_to_save]
        if len(chosen) > 1:
            raise ValueError(f"The adapters {chosen} each have a copy of {module}. Choose one of them.")
        choices.append((wrapper, chosen))
    for wrapper, chosen in choices:
        wrapper.set_adapter(chosen, inference_mode=True)
    for _, layer in adapted_layers(model):
        layer.set_adapter(list(names), inference_mode=True)


def activate(model: nn.Module, scales: Mapping[str, float]) -> None:
    layers = [layer for _, layer in adapted_layers(model)]
    unscalable = [layer for layer in layers if not hasattr(layer, "set_scale")]
    if unscalable and any(scale != 1 for scale in scales.values()):
        raise ValueError(f"The adapters of {type(unscalable[0]).__module__} have no strength. Leave it at 1.")
    set_active(model, list(scales))
    for layer in layers:
        for name, scale in scales.items() if hasattr(layer, "set_scale") else ():
            layer.set_scale(name, scale)


def set_enabled(model: nn.Module, enabled: bool) -> None:
    for module in model.modules():
        if isinstance(module, BaseTunerLayer | ModulesToSaveWrapper):
            module.enable_adapters(enabled)


def move_adapter(model: nn.Module, name: str, device: torch.device | str | int) -> None:
    for _, layer in adapted_layers(model):
        if isinstance(layer, PatchedLayer) and name in layer.patches:
            layer.patches[name] = layer.patches[name].to(torch.device(device))
        for attribute in layer.adapter_layer_names:
            by_adapter = getattr(layer, attribute)
            if name in by_adapter:
                by_adapter[name] = by_adapter[name].to(device)
    for wrapper in saved_modules(model).values():
        if name in wrapper.modules_to_save:
            wrapper.modules_to_save[name].to(device)


def remove_adapters(model: "PreTrainedModel | ModelMixin", names: Collection[str]) -> None:
    layers = [layer for _, layer in adapted_layers(model)]
    with others_set_aside(model):
        for layer in layers:
            layer.set_adapter([other for other in layer.active_adapters if other not in names], inference_mode=True)
    wrappers = saved_modules(model).values()
    for name in names:
        for layer in layers:
            layer.delete_adapter(name)
        for wrapper in wrappers:
            others = [other for other in wrapper.active_adapters if other not in names]
            wrapper.set_adapter(others, inference_mode=True)
            wrapper.delete_adapter(name, others)
        del model.peft_config[name]
    if not model.peft_config:
        del model.peft_config
    unwrap_unused(model)


def unwrap_unused(parent: nn.Module) -> None:
    """A layer that is left with no adapter gets its plain form back."""
    for name, child in parent.named_children():
        if not holds_adapters(parent, child):
            unwrap_unused(child)
        if isinstance(child, ModulesToSaveWrapper) and not child.modules_to_save:
            setattr(parent, name, child.original_module)
        elif isinstance(child, BaseTunerLayer):
            attributes = (*child.adapter_layer_names, *child.other_param_names)
            if not any(getattr(child, attribute) for attribute in attributes):
                setattr(parent, name, child.base_layer)
