"""Buffers that are reused, within a limit on their total size."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .copy_streams import Event


class Region(NamedTuple):
    """Where a tensor lies in a buffer."""

    start: int
    stop: int
    dtype: torch.dtype
    shape: tuple[int, ...]


@dataclass(eq=False)
class Buffer:
    data: Tensor  # bytes
    busy: Event | None = None  # the end of its last use, before which it may be neither refilled nor dropped
    size: int = field(init=False)
    _regions: Sequence[Region] = ()
    _views: list[Tensor] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.size = len(self.data)

    @cached_property
    def memory(self) -> memoryview:
        """Of a buffer on the host."""
        return self.data.numpy().data

    def views(self, regions: Sequence[Region]) -> list[Tensor]:
        """They are kept for the next unit, as one expert mostly lies like another and each call of torch takes time."""
        if regions != self._regions:
            with torch.inference_mode(False):
                self._views = [self.data[start:stop].view(dtype).view(shape) for start, stop, dtype, shape in regions]
            self._regions = regions
        return self._views

    def wait(self) -> None:
        if self.busy is not None:
            self.busy.synchronize()


class Pool:
    """The caller never has more than `limit` bytes out. The pool drops idle buffers to keep the total within it too."""

    def __init__(self, limit: int, allocate: Callable[[int], Buffer], rotation: int = 1) -> None:
        """While there is room, `rotation` idle buffers of a size take turns, so that the next is not the busiest."""
        self.limit = limit
        self._allocate = allocate
        self._rotation = rotation
        self._idle: dict[int, deque[Buffer]] = defaultdict(deque)
        self.allocated = self.peak = 0

    def take(self, size: int, largest: int) -> Buffer:
        """A buffer of `size`; or one of up to `largest`, if the other choice is to drop a buffer and make one."""
        if len(self._idle[size]) >= self._rotation:
            return self._idle[size].popleft()
        if self.allocated + size > self.limit:
            fitting = [idle_size for idle_size, idle in self._idle.items() if idle and size <= idle_size <= largest]
            if fitting:
                return self._idle[min(fitting)].popleft()
        self.shrink(self.limit - size)
        buffer = self._allocate(size)
        self.allocated += size
        self.peak = max(self.peak, self.allocated)
        return buffer

    def give_back(self, buffer: Buffer) -> None:
        self._idle[buffer.size].append(buffer)

    def shrink(self, total: int) -> None:
        for size, idle in self._idle.items():
            while idle and self.allocated > total:
                idle.popleft().wait()
                self.allocated -= size

    def resize(self, limit: int) -> None:
        self.limit = limit
        self.shrink(limit)

    def forget(self) -> None:
        """Drop the idle buffers, and stop counting those that are in use."""
        self._idle.clear()
        self.allocated = 0
