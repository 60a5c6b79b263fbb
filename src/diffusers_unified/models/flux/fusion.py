"""Queries, keys and values in one product, with no second copy of their weights."""

from typing import Any

import torch
from diffusers.models.transformers.transformer_flux import FluxAttention
from torch import nn

_FUSED = {"to_qkv": ("to_q", "to_k", "to_v"), "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj")}


def fuse_projections(model: Any) -> None:
    """diffusers fuses them. The separate layers then become views of the fused one."""
    attentions = [module for module in model.modules() if isinstance(module, FluxAttention)]
    layers = [
        getattr(own, name) for own in attentions for names in _FUSED.values() for name in names if hasattr(own, name)
    ]
    if not all(type(layer) is nn.Linear and not layer.weight.is_meta for layer in layers):
        raise ValueError(
            "Only plain projections that are in memory can be fused, and these are streamed, quantised or have LoRA "
            "adapters. For adapters, call fuse_lora() and unload_lora_weights() first."
        )
    for attention in attentions:
        attention.fuse_projections()
        for fused, names in _FUSED.items():
            for leaf, whole in getattr(attention, fused).named_parameters() if hasattr(attention, fused) else ():
                for name, part in zip(names, torch.chunk(whole.data, 3), strict=True):
                    getattr(attention, name).get_parameter(leaf).data = part


def unfuse_projections(model: Any) -> None:
    for attention in [module for module in model.modules() if isinstance(module, FluxAttention)]:
        if attention.fused_projections:
            attention.unfuse_projections()
            for weight in attention.parameters():
                weight.data = weight.data.clone()  # safetensors refuses views of one storage
