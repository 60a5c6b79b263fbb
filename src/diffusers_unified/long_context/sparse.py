"""Causal attention for one sequence, with a pattern for each head."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from itertools import groupby

import torch
from torch import Tensor

from ..layers.attention import attend_causally
from . import tiled
from .patterns import Pattern, check_count
from .selection import TILE, Selection

MIN_LENGTH = 1024
_LARGEST_HEAD_BYTES = 512  # for Triton's kernel, whose tiles must fit in shared memory


@dataclass(frozen=True)
class SparsePrefill:
    layers: Sequence[Sequence[Pattern]]  # by layer and query head
    min_length: int = MIN_LENGTH

    def __post_init__(self) -> None:
        check_count("min_length", self.min_length, least=0)

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scale: float | None = None) -> Tensor:
        """A `CausalAttention`."""
        heads, query_count, size = queries.shape
        # For one tile of queries, estimating a pattern costs as much as attending.
        if query_count <= TILE or keys.shape[1] < self.min_length or needs_gradients(queries, keys, values):
            return attend_causally(queries, keys, values, scale)
        patterns, scale = self._patterns(layer, heads), size**-0.5 if scale is None else scale
        group = heads // len(keys)
        output = values.new_empty(query_count, heads, values.shape[2]).transpose(0, 1)  # as the next layer wants it
        for (kv_head, pattern), run in groupby(range(heads), key=lambda head: (head // group, patterns[head])):
            numbers = list(run)
            own = slice(numbers[0], numbers[-1] + 1)
            if (selection := pattern.select(queries[own], keys[kv_head], scale)) is None:
                output[own] = attend_causally(queries[own], keys[kv_head, None], values[kv_head, None], scale)
            else:
                output[own] = attend_selected(queries[own], keys[kv_head], values[kv_head], selection, scale)
        return output

    def _patterns(self, layer: int, heads: int) -> Sequence[Pattern]:
        patterns = self.layers[layer]
        if len(patterns) != heads and len(set(patterns)) > 1:
            raise ValueError(
                f"Layer {layer} has patterns for {len(patterns)} heads, but this process computes {heads} of them. "
                "Where heads are shared out between devices, give one pattern by name instead of a file."
            )
        return patterns


def attend_selected(queries: Tensor, keys: Tensor, values: Tensor, selection: Selection, scale: float) -> Tensor:
    fits = keys.shape == values.shape and keys.shape[1] * keys.itemsize <= _LARGEST_HEAD_BYTES
    if queries.is_cuda and fits and queries.dtype != torch.float64 and _runs_triton(queries.device):
        from . import triton_kernel

        return triton_kernel.attend(queries, keys, values, selection, scale)
    return tiled.attend(queries, keys, values, selection, scale)


def needs_gradients(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


@cache
def _runs_triton(device: torch.device) -> bool:
    return find_spec("triton") is not None and torch.cuda.get_device_capability(device) >= (8, 0)
