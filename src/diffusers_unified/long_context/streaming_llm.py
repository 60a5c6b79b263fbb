"""StreamingLLM: the first tokens and a window, at bounded positions."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .bounded import ROWS, BoundedCache, attend_far_and_near, hide_future, scores
from .cache import Context, Memory, extended
from .patterns import check_count


class StreamingLLMCache(BoundedCache):
    """Keeps the first `sink` tokens and the last `window`, so that `model` reads on past its trained length.

    No query is further than `sink + window - 1` positions from a key. Memory is flat, and what has left the window is
    forgotten.
    """

    def __init__(self, model: Any, *, sink: int = 128, window: int = 3968) -> None:
        check_count("sink", sink, least=0)
        check_count("window", window)
        super().__init__(model, span=sink + window)
        self._sink, self._window = sink, window

    def _new_memory(self) -> Memory:
        return _Stream(self._sink, self._window)


@dataclass
class _Stream(Memory):
    sink: int
    window: int
    seen: int = 0
    first: Tensor | None = None  # (keys and values, kv heads, tokens, head size)
    last: Tensor | None = None

    def attend(self, context: Context, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        steps = zip(*(part.split(ROWS, dim=1) for part in (queries, keys, values)), strict=True)
        return torch.cat([self._step(context, own * context.scale, torch.stack(new)) for own, *new in steps], dim=1)

    def _step(self, context: Context, queries: Tensor, new: Tensor) -> Tensor:
        rotate, rows = context.rotation, queries.shape[1]
        assert rotate is not None
        room = max(0, self.sink - self.seen)
        first = self.first = extended(self.first, new[:, :, :room])
        earlier = None if self.last is None else self.last[:, :, max(0, self.last.shape[2] - self.window + 1) :]
        last = self.last = extended(earlier, new[:, :, room:])
        positions = torch.arange(self.seen, self.seen + rows, device=queries.device)
        self.seen += rows

        far_queries = rotate(queries, positions.clamp(max=self.sink + self.window - 1))
        far = scores(far_queries, rotate(first[0], slice(first.shape[2])))
        if room:
            far.masked_fill_(torch.arange(far.shape[2], device=far.device) > positions[:, None], -torch.inf)

        # Only distances matter, so the window's positions start again from zero.
        count = last.shape[2]
        end = max(count, rows)
        near = hide_future(scores(rotate(queries, slice(end - rows, end)), rotate(last[0], slice(end - count, end))))
        if (surplus := count - self.window) > 0:  # the later queries have lost the first keys
            lost = torch.ones(rows, surplus, dtype=torch.bool, device=near.device).tril_(surplus - rows)
            near[:, :, :surplus].masked_fill_(lost, -torch.inf)
        return attend_far_and_near(far, first[1], near, last[1])[0]
