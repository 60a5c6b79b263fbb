"""SnapKV: after a prompt, keep the keys to which its end attends."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d

from ..layers.attention import attend_causally, causal_weights
from .cache import AttendingCache, Context, Memory, extended
from .patterns import check_count

_ROWS = 64  # queries whose attention to the whole prompt is held at a time


@dataclass(frozen=True)
class _Budget:
    capacity: int
    window: int
    kernel_size: int
    prompt_length: int | None


class SnapKVCache(AttendingCache):
    """Cuts a prompt down to `capacity` tokens for each KV head: the last `window`, and those that they attend most.

    The question must be within the window. Scores are smoothed over `kernel_size` neighbours.

    A cache cannot tell the last chunk of a prompt from the others, so it is cut at the first step of one token. Given
    the first prompt's `prompt_length`, with padding, each layer is cut as soon as it has read that many, and the whole
    cache never exists at once.
    """

    def __init__(
        self,
        model: Any,
        *,
        capacity: int = 4096,
        window: int = 64,
        kernel_size: int = 5,
        prompt_length: int | None = None,
    ) -> None:
        check_count("window", window)
        check_count("capacity", capacity, least=window)
        check_count("kernel_size", kernel_size)
        if kernel_size % 2 == 0:
            raise ValueError(f"`kernel_size` is {kernel_size}; expected an odd number, so that it has a middle.")
        if prompt_length is not None:
            check_count("prompt_length", prompt_length)
        super().__init__(model)
        self._budget = _Budget(capacity, window, kernel_size, prompt_length)

    def _new_memory(self) -> Memory:
        return _Snapshot(self._budget, awaited=self._budget.prompt_length)


@dataclass
class _Snapshot(Memory):
    budget: _Budget
    awaited: int | None  # the length at which the prompt that is being read will end
    keys: Tensor | None = None
    values: Tensor | None = None
    last_queries: Tensor | None = None
    in_prompt: bool = False
    whole: bool = True

    def attend(self, context: Context, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if self.awaited is None and self.in_prompt and queries.shape[1] == 1:
            self._cut(context.scale)
        self.in_prompt |= queries.shape[1] > 1
        window = self.budget.window
        self.keys, self.values = extended(self.keys, keys), extended(self.values, values)
        self.last_queries = extended(self.last_queries, queries[:, -window:])[:, -window:].clone()
        if self.whole:
            output = context.causal(queries, self.keys, self.values)
        else:  # a sparse pattern's distances mean nothing among the keys that are left
            output = attend_causally(queries, self.keys, self.values, context.scale)
        if self.awaited is not None and context.end >= self.awaited:
            self._cut(context.scale)
        return output

    def _cut(self, scale: float) -> None:
        self.awaited, self.in_prompt = None, False
        keys, values, budget = self.keys, self.values, self.budget
        assert keys is not None and values is not None and self.last_queries is not None
        if (length := keys.shape[1]) <= budget.capacity:
            return
        groups = zip(self.last_queries.unflatten(0, (len(keys), -1)), keys, strict=True)
        votes = torch.stack([_votes(*group, scale) for group in groups])
        votes = avg_pool1d(votes, budget.kernel_size, stride=1, padding=budget.kernel_size // 2)
        window = torch.arange(length - budget.window, length, device=keys.device).expand(len(keys), -1)
        kept = torch.cat([votes.topk(budget.capacity - budget.window).indices.sort().values, window], dim=1)
        self.keys, self.values = (part.take_along_dim(kept[:, :, None], dim=1) for part in (keys, values))
        self.whole = False


def _votes(queries: Tensor, keys: Tensor, scale: float) -> Tensor:
    """The attention that each key before the last `queries` gets from them."""
    end = before = len(keys) - queries.shape[1]
    votes = keys.new_zeros(before, dtype=torch.float32)
    for rows in queries.split(_ROWS, dim=1):
        end += rows.shape[1]
        votes += causal_weights(rows, keys[:end], scale).sum((0, 1))[:before]
    return votes
