"""StreamingLLM: the first tokens and a window, at bounded positions."""

from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from .bounded import ROWS, BoundedCache, attend_far_and_near, hide_future, scores, split_steps
from .cache import Context, Memory, extended
from .patterns import check_count


class StreamingLLMCache(BoundedCache):
    """Keeps the first `sink` tokens and the last `window`, so that `model` reads on past its trained length.

    No query is further than `sink + window - 1` positions from a key. Memory is flat, and what has left the window is
    forgotten.

    Args:
        model: The causal language model that the cache will be used with.
        sink: How many of the first tokens are always kept.
        window: How many of the latest tokens a query sees, itself included.

    Example:
        >>> model.generate(input_ids, past_key_values=StreamingLLMCache(model, window=1024))
    """

    def __init__(self, model: PreTrainedModel, *, sink: int = 128, window: int = 3968) -> None:
        check_count("sink", sink, least=0)
        check_count("window", window)
        super().__init__(model, span=sink + window)
        self._sink = sink
        self._window = window

    def _new_memory(self) -> Memory:
        return _SinkAndWindow(self._sink, self._window)


@dataclass
class _SinkAndWindow(Memory):
    sink: int
    window: int
    seen: int = 0
    sink_kv: Tensor | None = None  # (keys and values, kv heads, tokens, head size)
    window_kv: Tensor | None = None

    def attend(self, context: Context, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        outputs = []
        for step_queries, new_kv in split_steps(queries, keys, values, ROWS):
            outputs.append(self._step(context, step_queries * context.scale, new_kv))
        return torch.cat(outputs, dim=1)

    def _step(self, context: Context, queries: Tensor, new_kv: Tensor) -> Tensor:
        rotate = context.rotation
        assert rotate is not None
        rows = queries.shape[1]
        sink_room = max(0, self.sink - self.seen)
        self.sink_kv = extended(self.sink_kv, new_kv[:, :, :sink_room])
        still_visible = None
        if self.window_kv is not None:
            start = max(0, self.window_kv.shape[2] - self.window + 1)
            still_visible = self.window_kv[:, :, start:]
        self.window_kv = extended(still_visible, new_kv[:, :, sink_room:])
        positions = torch.arange(self.seen, self.seen + rows, device=queries.device)
        self.seen += rows

        far_queries = rotate(queries, positions.clamp(max=self.sink + self.window - 1))
        far_keys = rotate(self.sink_kv[0], slice(self.sink_kv.shape[2]))
        far = scores(far_queries, far_keys)
        if sink_room:
            future = torch.arange(far.shape[2], device=far.device) > positions[:, None]
            far.masked_fill_(future, -torch.inf)

        # Only distances matter, so the window's positions start again from zero.
        count = self.window_kv.shape[2]
        end = max(count, rows)
        near_queries = rotate(queries, slice(end - rows, end))
        near_keys = rotate(self.window_kv[0], slice(end - count, end))
        near = hide_future(scores(near_queries, near_keys))
        surplus = count - self.window
        if surplus > 0:  # the first keys are outside the window of the later queries
            outside = torch.ones(rows, surplus, dtype=torch.bool, device=near.device).tril_(surplus - rows)
            near[:, :, :surplus].masked_fill_(outside, -torch.inf)
        output, _ = attend_far_and_near(far, self.sink_kv[1], near, self.window_kv[1])
        return output
