"""Keep what changes from call to call out of a compiled layer's graph: the KV caches, and the experts' dispatch."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from .attention import Attention

_numbers = count()
_open: dict[int, "LayerAttention"] = {}


def compile_blocks(blocks: list[nn.Module], **options: Any) -> None:
    weights = (pair for block in blocks for pair in block.named_parameters())
    if any(weight.is_meta and ".experts." not in name for name, weight in weights):
        raise ValueError(
            "Layers whose weights are streamed or offloaded cannot be compiled, unless only their experts are. "
            "Raise `max_memory`, or run them as they are."
        )
    for block in blocks:
        block.compile(**options)


class LayerAttention:
    """One layer's share of an `Attention`. A graph sees only its ticket, and so serves all layers and prompts."""

    def __init__(self, attention: Attention, layer: int) -> None:
        self.attention, self.layer, self.number = attention, layer, next(_numbers)
        self.ticket = torch.tensor(self.number, device="cpu")

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if torch.compiler.is_compiling() and not torch.is_grad_enabled():
            return _attend(self.ticket, queries, keys, values)
        return self.attention(self.layer, queries, keys, values)


@contextmanager
def for_layers(attention: Attention, layers: range) -> Iterator[list[LayerAttention]]:
    """The tickets are good until the block ends."""
    shares = _issue(attention, layers)
    try:
        yield shares
    finally:
        _withdraw(shares)


@torch.compiler.disable
def _issue(attention: Attention, layers: range) -> list[LayerAttention]:
    shares = [LayerAttention(attention, layer) for layer in layers]
    _open.update((share.number, share) for share in shares)
    return shares


@torch.compiler.disable
def _withdraw(shares: list[LayerAttention]) -> None:
    for share in shares:
        del _open[share.number]


@torch.library.custom_op("diffusers_unified::attend", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _attend(ticket: Tensor, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    share = _open[int(ticket)]
    return share.attention(share.layer, queries, keys, values).contiguous()


@_attend.register_fake
def _attended(ticket: Tensor, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    return queries.new_empty(queries.shape)


@torch.compiler.disable
def dispatch(experts: nn.Module, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Call an experts layer outside any graph: its shapes depend on the routing."""
    return experts(hidden, chosen, weights)
