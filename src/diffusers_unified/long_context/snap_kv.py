"""SnapKV: after a prompt, keep the keys to which its end attends."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d
from transformers import PreTrainedModel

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

    Args:
        model: The causal language model that the cache will be used with.
        capacity: How many of the prompt's tokens each KV head keeps.
        window: How many of the last tokens choose the others. The question must be among them.
        kernel_size: Scores are smoothed over this odd number of neighbours.
        prompt_length: The first prompt's length, with padding. Each layer is then cut as soon as it has read that
            many tokens, and the whole cache never exists at once. Without it, the cache is cut at the first step of
            one token, as it cannot tell the last chunk of a prompt from the others.

    Examples:
        >>> model.generate(input_ids, past_key_values=SnapKVCache(model, capacity=1024))
    """

    def __init__(
        self,
        model: PreTrainedModel,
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
        return _PrunedMemory(self._budget, prompt_end=self._budget.prompt_length)


@dataclass
class _PrunedMemory(Memory):
    budget: _Budget
    prompt_end: int | None  # the length at which the prompt that is being read will end
    keys: Tensor | None = None
    values: Tensor | None = None
    last_queries: Tensor | None = None
    in_prompt: bool = False
    is_pruned: bool = False

    def attend(self, context: Context, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if self.prompt_end is None and self.in_prompt and queries.shape[1] == 1:
            self._prune(context.scale)
        self.in_prompt |= queries.shape[1] > 1
        window = self.budget.window
        self.keys = extended(self.keys, keys)
        self.values = extended(self.values, values)
        self.last_queries = extended(self.last_queries, queries[:, -window:])[:, -window:].clone()
        if not self.is_pruned:
            output = context.causal(queries, self.keys, self.values)
        else:  # a sparse pattern's distances mean nothing among the keys that are left
            output = attend_causally(queries, self.keys, self.values, context.scale)
        if self.prompt_end is not None and context.end >= self.prompt_end:
            self._prune(context.scale)
        return output

    def _prune(self, scale: float) -> None:
        self.prompt_end = None
        self.in_prompt = False
        assert self.keys is not None and self.values is not None and self.last_queries is not None
        budget = self.budget
        kv_heads, length, _ = self.keys.shape
        if length <= budget.capacity:
            return
        groups = zip(self.last_queries.unflatten(0, (kv_heads, -1)), self.keys, strict=True)
        votes = torch.stack([_votes(queries, keys, scale) for queries, keys in groups])
        votes = avg_pool1d(votes, budget.kernel_size, stride=1, padding=budget.kernel_size // 2)
        most_attended = votes.topk(budget.capacity - budget.window).indices.sort().values
        window = torch.arange(length - budget.window, length, device=self.keys.device).expand(kv_heads, -1)
        kept = torch.cat([most_attended, window], dim=1)[:, :, None]
        self.keys = self.keys.take_along_dim(kept, dim=1)
        self.values = self.values.take_along_dim(kept, dim=1)
        self.is_pruned = True


def _votes(queries: Tensor, keys: Tensor, scale: float) -> Tensor:
    """The attention that each key before the last `queries` gets from them."""
    before = len(keys) - queries.shape[1]
    end = before
    votes = keys.new_zeros(before, dtype=torch.float32)
    for rows in queries.split(_ROWS, dim=1):
        end += rows.shape[1]
        votes += causal_weights(rows, keys[:end], scale).sum((0, 1))[:before]
    return votes
