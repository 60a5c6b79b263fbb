"""InfLLM: a window on the device, and the rest in host memory, from which each step recalls a few blocks."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel

from .bounded import ROWS, BoundedCache, attend_far_and_near, hide_future, scores, split_steps
from .cache import Context, Memory, extended
from .patterns import check_count

_REPRESENTATIVES = 4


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
        step: How many queries attend at a time.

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
    received: Tensor | None = None  # (heads, recent tokens, 1): the attention that each had while in the window
    summaries: Tensor | None = None  # (blocks, heads * head size)
    on_host: tuple[Tensor, ...] = ()
    on_device: dict[int, Tensor] = field(default_factory=dict)  # the least recently used first

    def tensors(self) -> list[Tensor]:
        return [*super().tensors(), *self.on_device.values()]

    def attend(self, context: Context, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        outputs = []
        for step_queries, new_kv in split_steps(queries, keys, values, self.budget.step):
            outputs.append(self._step(context, step_queries * context.scale, new_kv))
        return torch.cat(outputs, dim=1)

    def _step(self, context: Context, queries: Tensor, new_kv: Tensor) -> Tensor:
        rotate = context.rotation
        assert rotate is not None
        heads, rows, _ = queries.shape
        recent = extended(self.recent, new_kv)
        received = extended(self.received, queries.new_zeros(heads, rows, 1, dtype=torch.float32))
        count = min(recent.shape[2], self.budget.window - 1 + rows)
        recent, received = self._evict(recent, received, recent.shape[2] - count)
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
            output, weights = attend_far_and_near(far_scores, far[1], near, window[1, :, :visible])
            received = received + pad(weights.sum(1), (unfinished.shape[2], count - visible))[:, :, None]
            outputs.append(output)
        self.recent = recent
        self.received = received
        return torch.cat(outputs, dim=1)

    def _evict(self, recent: Tensor, received: Tensor, outside: int) -> tuple[Tensor, Tensor]:
        """The first `outside` tokens have left the window. They fill the sink, and then whole blocks."""
        size = self.budget.block_size
        in_sink = 0 if self.sink_kv is None else self.sink_kv.shape[2]
        to_sink = min(outside, self.budget.sink - in_sink)
        self.sink_kv = extended(self.sink_kv, recent[:, :, :to_sink])
        end = to_sink + (outside - to_sink) // size * size
        if end > to_sink:
            blocks = recent[:, :, to_sink:end].unflatten(2, (-1, size))
            summaries = _summarize(blocks[0], received[:, to_sink:end, 0].unflatten(1, (-1, size)))
            self.summaries = extended(self.summaries, summaries)
            self.on_host += tuple(blocks.movedim(2, 0).to("cpu", copy=True, memory_format=torch.contiguous_format))
        return recent[:, :, end:], received[:, end:]

    def _recall(self, queries: Tensor) -> list[Tensor]:
        chosen: Sequence[int] = range(len(self.on_host))
        if self.summaries is not None and len(chosen) > self.budget.blocks:
            matches = self.summaries @ queries.mean(1, dtype=torch.float32).flatten()
            chosen = sorted(matches.topk(self.budget.blocks).indices.tolist())  # the host must know what to send
        held = dict(self.on_device)
        for number in chosen:
            if number in held:
                held[number] = held.pop(number)  # it is now the most recently used
            else:
                held[number] = self.on_host[number].to(queries.device, copy=True)
        self.on_device = dict(list(held.items())[-2 * self.budget.blocks :])
        return [held[number] for number in chosen]


def _summarize(keys: Tensor, received: Tensor) -> Tensor:
    """For each block and query head, the mean of the keys that it attended most.

    (kv heads, blocks, block size, head size) and (heads, blocks, block size) -> (blocks, heads * head size).
    """
    best = received.topk(min(_REPRESENTATIVES, received.shape[2])).indices.unflatten(0, (len(keys), -1))
    means = keys[:, None].take_along_dim(best[..., None], dim=3).mean(3, dtype=torch.float32)
    return means.flatten(0, 1).transpose(0, 1).flatten(1)
