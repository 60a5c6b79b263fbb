"""Put adapters on a model and take them off again, with peft."""

import re
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from diffusers.utils.torch_utils import unwrap_module
from peft import LoraConfig, PeftModel
from peft.functional import delete_adapter, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import nn

from ..parallel.adapters import join_adapter, local_updates, whole_modules
from .dialects import LowRankUpdate

if TYPE_CHECKING:
    from diffusers import ModelMixin
    from transformers import PreTrainedModel


def adapted_layers(model: nn.Module) -> dict[str, LoraLayer]:
    return {name: module for name, module in model.named_modules() if isinstance(module, LoraLayer)}


def base_model(model: nn.Module) -> nn.Module:
    """Without the wrappers of torch.compile and peft, which add a prefix to every name."""
    model = unwrap_module(model)
    return model.get_base_model() if isinstance(model, PeftModel) else model


def adaptable_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The layers that can take an adapter, under the names that they have without one."""
    layers: dict[str, nn.Module] = {}
    for name, module in whole_modules(model).items():
        if isinstance(module, nn.Linear | nn.Conv2d) and ".lora_" not in name:
            layers[name.removesuffix(".base_layer")] = module
    return layers


def peft_settings(updates: Mapping[str, LowRankUpdate]) -> dict[str, Any]:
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
        "target_modules": list(updates),
        "rank_pattern": rank_pattern,
        "alpha_pattern": alpha_pattern,
    }


def add_adapter(
    model: "PreTrainedModel | ModelMixin", name: str, updates: Mapping[str, LowRankUpdate], device: torch.device
) -> None:
    """`device` is where the adapter goes for a layer whose own weights are offloaded."""
    updates = local_updates(model, updates)
    config = LoraConfig(**peft_settings(updates), inference_mode=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Already found a `peft_config`")
        inject_adapter_in_model(config, model, name, low_cpu_mem_usage=True)
    for module, update in updates.items():
        layer: LoraLayer = model.get_submodule(module)
        base = layer.get_base_layer().weight
        dtype = base.dtype if base.is_floating_point() else model.dtype  # the base may be packed
        layer_device = device if base.is_meta else base.device
        for matrices, weight in ((layer.lora_A, update.down), (layer.lora_B, update.up)):
            weight = weight.to(layer_device, dtype, copy=True)
            matrices[name].weight = nn.Parameter(weight, requires_grad=False)
    join_adapter(model, name)


def activate(model: nn.Module, scales: Mapping[str, float]) -> None:
    for layer in adapted_layers(model).values():
        layer.set_adapter(list(scales), inference_mode=True)
        for name, scale in scales.items():
            layer.set_scale(name, scale)


def remove_adapter(model: "PreTrainedModel | ModelMixin", name: str) -> None:
    """A layer that is left with no adapter gets its plain form back."""
    delete_adapter(model, name, prefix="lora_")
    del model.peft_config[name]
    for module, layer in adapted_layers(model).items():
        if not layer.lora_A:
            model.set_submodule(module, layer.get_base_layer())
    if not model.peft_config:
        del model.peft_config
