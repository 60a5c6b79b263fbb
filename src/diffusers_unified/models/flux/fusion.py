"""Queries, keys and values in one matmul, with no second copy of their weights."""

import torch
from diffusers import FluxTransformer2DModel
from diffusers.models.transformers.transformer_flux import FluxAttention
from torch import nn

_FUSED = {"to_qkv": ("to_q", "to_k", "to_v"), "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj")}


def fuse_projections(model: FluxTransformer2DModel) -> None:
    """diffusers fuses them. The separate layers then become views of the fused one."""
    attentions = _attention_modules(model)
    layers = []
    for attention in attentions:
        for names in _FUSED.values():
            layers += [getattr(attention, name) for name in names if hasattr(attention, name)]
    if not all(type(layer) is nn.Linear and not layer.weight.is_meta for layer in layers):
        raise ValueError(
            "Only plain projections that are in memory can be fused, and these are streamed, quantised or have LoRA "
            "adapters. For adapters, call fuse_lora() and unload_lora_weights() first."
        )
    for attention in attentions:
        attention.fuse_projections()
        for fused, names in _FUSED.items():
            if not hasattr(attention, fused):
                continue
            for leaf, whole in getattr(attention, fused).named_parameters():
                for name, part in zip(names, torch.chunk(whole.data, 3), strict=True):
                    getattr(attention, name).get_parameter(leaf).data = part


def unfuse_projections(model: FluxTransformer2DModel) -> None:
    for attention in _attention_modules(model):
        if attention.fused_projections:
            attention.unfuse_projections()
            for weight in attention.parameters():
                weight.data = weight.data.clone()  # safetensors refuses views of one storage


def _attention_modules(model: FluxTransformer2DModel) -> list[FluxAttention]:
    return [module for module in model.modules() if isinstance(module, FluxAttention)]
