"""InfLLM: a window on the device, and the rest in host memory, from which each step recalls a few blocks.

The paper finds a block by the mean of its most attended keys. A fact is seldom attended until it is asked for, so that
mean says nothing of it. Here a block is found by the keys that differ most from each other, each matched on its own.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers import PreTrainedModel

from .bounded import ROWS, BoundedCache, attend_far_and_near, hide_future, scores, split_steps
from .cache import Context, Memory, extended
from .patterns import check_count

_KEYS_PER_REPRESENTATIVE = 8  # so a sixteenth of the archived bytes stays on the device
_VOTERS = 32  # queries that choose a step's blocks


@dataclass(frozen=True)
class _Budget:
    sink: int
    window: int
    block_size: int
    blocks: int
    step: int


class InfLLMCache(BoundedCache):
    """Keeps every token, but on the model's device only the first `sink`, the last `window` and some blocks.

    Args:
        model: The causal language model that the cache will be used with.
        sink: How many of the first tokens always stay on the device.
        window: How many of the latest tokens stay on the device.
        block_size: Older tokens go to host memory in blocks of this many.
        blocks: Each step recalls this many blocks, those that match it best. Twice as many stay on the device for
            later steps.
        step: How many queries share one choice of blocks. The last 32 of a pass make their own, so put the question
            last.

    Examples:
        >>> model.generate(input_ids, past_key_values=InfLLMCache(model, window=1024))
    """

    def __init__(
        self,
        model: PreTrainedModel,
        *,
        sink: int = 128,
        window: int = 4096,
        block_size: int = 128,
        blocks: int = 16,
        step: int = 512,
    ) -> None:
        self._budget = _Budget(sink, window, block_size, blocks, step)
        for name, value in vars(self._budget).items():
            check_count(name, value, least=0 if name == "sink" else 1)
        super().__init__(model, span=window + step - 1)

    def _new_memory(self) -> Memory:
        return _Archive(self._budget)


@dataclass
class _Archive(Memory):
    """Tokens are stored as (keys and values, kv heads, tokens, head size)."""

    budget: _Budget
    sink_kv: Tensor | None = None
    recent: Tensor | None = None  # the unfinished block, and then the window
    representatives: Tensor | None = None  # (kv heads, a few keys of each block, head size)
    on_host: tuple[Tensor, ...] = ()
    on_device: dict[int, Tensor] = field(default_factory=dict)  # the least recently used first

    def tensors(self) -> list[Tensor]:
        return [*super().tensors(), *self.on_device.values()]

    def attend(self, context: Context, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        outputs = []
        sizes = _step_sizes(queries.shape[1], self.budget.step)
        for step_queries, new_kv in split_steps(queries, keys, values, sizes):
            outputs.append(self._step(context, step_queries * context.scale, new_kv))
        return torch.cat(outputs, dim=1)

    def _step(self, context: Context, queries: Tensor, new_kv: Tensor) -> Tensor:
        rotate = context.rotation
        assert rotate is not None
        rows = queries.shape[1]
        recent = extended(self.recent, new_kv)
        count = min(recent.shape[2], self.budget.window - 1 + rows)
        recent = self._evict(recent, recent.shape[2] - count)
        assert self.sink_kv is not None

        window = recent[:, :, -count:]
        unfinished = recent[:, :, :-count]
        # A far key stays at position zero. Until there is one, the table may end before the window does.
        far_queries = rotate(queries, min(self.budget.window, rotate.size) - 1)
        far = torch.cat([self.sink_kv, *self._recall(far_queries), unfinished], dim=2)
        near_queries = rotate(queries, slice(count - rows, count))
        near_keys = rotate(window[0], slice(count))
        outputs = []
        for start in range(0, rows, ROWS):
            chunk = slice(start, start + ROWS)
            visible = min(count, count - rows + start + ROWS)
            near = hide_future(scores(near_queries[:, chunk], near_keys[:, :visible]))
            far_scores = scores(far_queries[:, chunk], far[0])
            outputs.append(attend_far_and_near(far_scores, far[1], near, window[1, :, :visible]))
        self.recent = recent
        return torch.cat(outputs, dim=1)

    def _evict(self, recent: Tensor, outside: int) -> Tensor:
        """The first `outside` tokens have left the window. They fill the sink, and then whole blocks."""
        size = self.budget.block_size
        in_sink = 0 if self.sink_kv is None else self.sink_kv.shape[2]
        to_sink = min(outside, self.budget.sink - in_sink)
        self.sink_kv = extended(self.sink_kv, recent[:, :, :to_sink])
        end = to_sink + (outside - to_sink) // size * size
        if end > to_sink:
            blocks = recent[:, :, to_sink:end].unflatten(2, (-1, size))
            self.representatives = extended(self.representatives, _most_distinct(blocks[0]).flatten(1, 2))
            self.on_host += tuple(blocks.movedim(2, 0).to("cpu", copy=True, memory_format=torch.contiguous_format))
        return recent[:, :, end:]

    def _recall(self, queries: Tensor) -> list[Tensor]:
        chosen: Sequence[int] = range(len(self.on_host))
        if self.representatives is not None and len(chosen) > self.budget.blocks:
            votes = _votes(queries, self.representatives, len(chosen))
            chosen = sorted(votes.topk(self.budget.blocks).indices.tolist())  # the host must know what to send
        held = dict(self.on_device)
        for number in chosen:
            if number in held:
                held[number] = held.pop(number)  # it is now the most recently used
            else:
                held[number] = self.on_host[number].to(queries.device, copy=True)
        self.on_device = dict(list(held.items())[-2 * self.budget.blocks :])
        return [held[number] for number in chosen]


def _step_sizes(tokens: int, step: int) -> list[int]:
    """The end of a pass is a short step, so that the text before a question does not outvote it."""
    last = min(tokens, step, _VOTERS)
    whole_steps, rest = divmod(tokens - last, step)
    return [size for size in [*[step] * whole_steps, rest, last] if size]


def _most_distinct(keys: Tensor) -> Tensor:
    """(kv heads, blocks, block size, head size) -> the keys of each block that lie furthest apart.

    Each is the one furthest from the block's mean and from those chosen before it.
    """
    points = keys.float()
    distances = (points - points.mean(2, keepdim=True)).norm(dim=3, keepdim=True)
    chosen = []
    for _ in range(math.ceil(keys.shape[2] / _KEYS_PER_REPRESENTATIVE)):
        furthest = points.take_along_dim(distances.argmax(2, keepdim=True), dim=2)
        chosen.append(furthest)
        distances = distances.minimum((points - furthest).norm(dim=3, keepdim=True))
    return torch.cat(chosen, dim=2).to(keys.dtype)


def _votes(queries: Tensor, representatives: Tensor, blocks: int) -> Tensor:
    """(blocks,). Each head of each voter shares one vote among the blocks, whatever the size of its scores."""
    voters = queries[:, :: math.ceil(queries.shape[1] / _VOTERS)]
    weights = scores(voters, representatives).softmax(2, dtype=torch.float32)
    shares = weights.unflatten(2, (blocks, -1)).sum(3)
    return shares.square().sum((0, 1))  # few heads look facts up, and they are the ones that are sure
