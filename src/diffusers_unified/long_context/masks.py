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

    def __init__(self, arguments: dict[str, Any]) -> None:
        # A static cache's offset is a tensor that the first layer will change.
        self.arguments: dict[str, Any] = arguments | {"q_offset": int(arguments["q_offset"])}
        self.end = self.arguments["q_offset"] + arguments["q_length"]  # a static cache has empty slots from here on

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
        """Those that have a query. Read back once for all layers."""
        first, queries, padding = (self.arguments[key] for key in ("kv_offset", "q_length", "attention_mask"))
        if padding is None:
            return [Row(number, slice(None), slice(self.end - first)) for number in range(self.arguments["batch_size"])]
        if padding.shape[1] < self.end:
            raise ValueError(
                f"`attention_mask` covers {padding.shape[1]} tokens; expected {self.end}, those in the cache included."
            )
        real = padding[:, first : self.end].cpu()
        return [
            Row(number, _places(own[-queries:], padding.device), _places(own, padding.device))
            for number, own in enumerate(real)
            if own[-queries:].any()
        ]


def make_mask(**arguments: Any) -> CausalMask | Tensor | None:
    """For `AttentionMaskInterface`. A decoding step, packed sequences and other overlays get the usual mask."""
    if isinstance(arguments.get("attention_mask"), CausalMask):
        return arguments["attention_mask"]
    causal = arguments["mask_function"] is causal_mask_function or arguments.get("local_size") is not None
    decoding = arguments["q_length"] == 1 < arguments["kv_length"]
    if causal and arguments.get("allow_is_causal_skip", True) and not decoding:
        return CausalMask(arguments)
    return sdpa_mask(**arguments)


def take(tokens: Tensor, row: int, places: slice | Tensor) -> Tensor:
    """(batch, heads, tokens, size) -> (heads, the tokens at `places`, size)."""
    return tokens[row][:, places if isinstance(places, slice) else places.to(tokens.device)]


def _places(real: Tensor, device: torch.device) -> slice | Tensor:
    """A slice, which costs no copy, unless there is padding in between."""
    places = real.nonzero()[:, 0]
    first, last = int(places[0]), int(places[-1])
    return slice(first, last + 1) if last + 1 - first == len(places) else places.to(device)
