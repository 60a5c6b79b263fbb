"""What transformers passes as the mask: a description of it, instead of queries x keys booleans."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, sdpa_mask


@dataclass(frozen=True)
class Row:
    """Where one sequence's tokens are, among the padding. Its queries are the last of its keys."""

    number: int
    queries: slice | Tensor
    keys: slice | Tensor


class CausalMask:
    ndim = 4  # with a static cache, `generate` makes the mask ahead, and the model takes this to mean finished

    def __init__(self, **arguments: Any) -> None:
        """Takes the arguments of transformers' `sdpa_mask`, and passes them on if the dense mask is needed."""
        # A static cache's offset is a tensor that the first layer will change.
        query_offset = int(arguments["q_offset"])
        self.arguments: dict[str, Any] = arguments | {"q_offset": query_offset}
        self.end = query_offset + arguments["q_length"]  # a static cache has empty slots from here on

    @property
    def window(self) -> int | None:
        """The layer's own limit on how far a query sees, if this pass reaches it."""
        size = self.arguments.get("local_size")
        return size if size is not None and size < self.end else None

    @cached_property
    def dense(self) -> Tensor | None:
        return sdpa_mask(**self.arguments)

    @cached_property
    def rows(self) -> list[Row]:
        """The sequences that have a query. The padding is read back from the device once for all layers."""
        first = self.arguments["kv_offset"]
        query_count = self.arguments["q_length"]
        padding = self.arguments["attention_mask"]
        if padding is None:
            keys = slice(self.end - first)
            return [Row(number, slice(None), keys) for number in range(self.arguments["batch_size"])]
        if padding.shape[1] < self.end:
            raise ValueError(
                f"`attention_mask` covers {padding.shape[1]} tokens; expected {self.end}, those in the cache included."
            )
        rows = []
        for number, real_keys in enumerate(padding[:, first : self.end].cpu()):
            real_queries = real_keys[-query_count:]
            if real_queries.any():
                rows.append(Row(number, _indices(real_queries, padding.device), _indices(real_keys, padding.device)))
        return rows


def make_mask(**arguments: Any) -> CausalMask | Tensor | None:
    """For `AttentionMaskInterface`. A decoding step, packed sequences and other overlays get the usual mask."""
    if isinstance(arguments.get("attention_mask"), CausalMask):
        return arguments["attention_mask"]
    causal = arguments["mask_function"] is causal_mask_function or arguments.get("local_size") is not None
    decoding = arguments["q_length"] == 1 and arguments["kv_length"] > 1
    if causal and arguments.get("allow_is_causal_skip", True) and not decoding:
        return CausalMask(**arguments)
    return sdpa_mask(**arguments)


def take(tokens: Tensor, row: int, indices: slice | Tensor) -> Tensor:
    """(batch, heads, tokens, size) -> (heads, the tokens at `indices`, size)."""
    if isinstance(indices, Tensor):
        indices = indices.to(tokens.device)
    return tokens[row][:, indices]


def _indices(real: Tensor, device: torch.device) -> slice | Tensor:
    """A slice, which costs no copy, unless there is padding in between."""
    indices = real.nonzero()[:, 0]
    first, last = int(indices[0]), int(indices[-1])
    return slice(first, last + 1) if last + 1 - first == len(indices) else indices.to(device)
