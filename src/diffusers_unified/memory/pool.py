"""Buffers that are reused, within a limit on their total size."""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from .copy_streams import Event


@dataclass(eq=False)
class Buffer:
    data: Tensor  # bytes
    busy: Event | None = None  # the end of its last use, before which it may be neither refilled nor dropped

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
        self._idle[len(buffer.data)].append(buffer)

    def shrink(self, total: int) -> None:
        for size, idle in self._idle.items():
            while idle and self.allocated > total:
                idle.popleft().wait()
                self.allocated -= size

    def forget(self) -> None:
        """Drop the idle buffers, and stop counting those that are in use."""
        self._idle.clear()
        self.allocated = 0
