"""Keep what changes from call to call out of a compiled layer's graph: the KV caches, and the experts' dispatch."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from .attention import Attention

_numbers = count()
_registry: dict[int, "LayerAttention"] = {}


def compile_blocks(blocks: list[nn.Module], **options: Any) -> None:
    if any(_has_absent_dense_weights(block) for block in blocks):
        raise ValueError(
            "Layers whose weights are streamed or offloaded cannot be compiled, unless only their experts are. "
            "Raise `max_memory`, or run them as they are."
        )
    for block in blocks:
        block.compile(**options)


def _has_absent_dense_weights(block: nn.Module) -> bool:
    return any(weight.is_meta and ".experts." not in name for name, weight in block.named_parameters())


class LayerAttention:
    """An `Attention` bound to one layer. A graph sees only its handle, and so serves all layers and prompts."""

    def __init__(self, attention: Attention, layer: int) -> None:
        self.attention = attention
        self.layer = layer
        self.number = next(_numbers)
        self.handle = torch.tensor(self.number, device="cpu")

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if torch.compiler.is_compiling() and not torch.is_grad_enabled():
            return _attend(self.handle, queries, keys, values)
        return self.attention(self.layer, queries, keys, values)


@contextmanager
def for_layers(attention: Attention, layers: range) -> Iterator[list[LayerAttention]]:
    """The handles are good until the block ends."""
    layer_attentions = _register(attention, layers)
    try:
        yield layer_attentions
    finally:
        _unregister(layer_attentions)


@torch.compiler.disable
def _register(attention: Attention, layers: range) -> list[LayerAttention]:
    layer_attentions = [LayerAttention(attention, layer) for layer in layers]
    for layer_attention in layer_attentions:
        _registry[layer_attention.number] = layer_attention
    return layer_attentions


@torch.compiler.disable
def _unregister(layer_attentions: list[LayerAttention]) -> None:
    for layer_attention in layer_attentions:
        del _registry[layer_attention.number]


@torch.library.custom_op("diffusers_unified::attend", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _attend(handle: Tensor, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    layer_attention = _registry[int(handle)]
    return layer_attention.attention(layer_attention.layer, queries, keys, values).contiguous()


@_attend.register_fake
def _attend_fake(handle: Tensor, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    return queries.new_empty(queries.shape)


@torch.compiler.disable
def dispatch(experts: nn.Module, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Call an experts layer outside any graph: its shapes depend on the routing."""
    return experts(hidden, chosen, weights)
