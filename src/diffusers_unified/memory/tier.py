"""The units that one kind of memory keeps."""

import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from torch import Tensor

from .pool import Buffer
from .units import Unit


@dataclass(eq=False)
class Loaded:
    """A unit in a buffer."""

    buffer: Buffer
    weights: list[Tensor]


class Tier:
    """Keeps the most valuable of the units offered to it. A unit is offered after its use, so keeping costs no copy."""

    def __init__(self, capacity: int, value: Callable[[Unit], float], discard: Callable[[Buffer], None]) -> None:
        self.capacity = capacity
        self._value = value
        self._discard = discard
        self.kept: dict[Unit, Loaded] = {}
        self._used = 0
        self._order = count()
        self._cheapest: list[tuple[float, int, Unit]] = []  # a heap, whose values may have risen since

    def offer(self, unit: Unit, loaded: Loaded) -> None:
        victims = None if unit.auxiliary else self._find_room(loaded.buffer.size, self._value(unit))
        if victims is None:
            self._discard(loaded.buffer)
            return
        for victim in victims:
            self._evict(victim)
        self.kept[unit] = loaded
        self._used += loaded.buffer.size
        self._push(unit)

    def may_keep(self, unit: Unit, size: int) -> bool:
        if unit.auxiliary:
            return False
        fits = size <= self.capacity - self._used
        return fits or self._has_cheaper_than(self._value(unit))

    def rank_again(self) -> None:
        """To be called when a value may have fallen."""
        self._cheapest = sorted((self._value(unit), next(self._order), unit) for unit in self.kept)

    def lowered(self, unit: Unit) -> None:
        """The same, for one unit."""
        if unit in self.kept:
            self._push(unit)
            if len(self._cheapest) > 2 * len(self.kept):
                self.rank_again()

    def resize(self, capacity: int) -> None:
        self.capacity = capacity
        for victim in self._find_room(0, math.inf) or ():
            self._evict(victim)

    def clear(self) -> None:
        for unit in list(self.kept):
            self._evict(unit)
        self._cheapest.clear()

    def _find_room(self, size: int, value: float) -> list[Unit] | None:
        """The units to evict, if there are enough of less value."""
        victims: list[Unit] = []
        room = self.capacity - self._used
        while room < size and self._has_cheaper_than(value):
            noted, _, unit = heapq.heappop(self._cheapest)
            if unit not in self.kept or unit in victims:
                continue
            if self._value(unit) > noted:
                self._push(unit)
            else:
                victims.append(unit)
                room += self.kept[unit].buffer.size
        if room >= size:
            return victims
        for unit in victims:
            self._push(unit)
        return None

    def _has_cheaper_than(self, value: float) -> bool:
        if not self._cheapest:
            return False
        lowest, _, _ = self._cheapest[0]
        return lowest < value

    def _push(self, unit: Unit) -> None:
        heapq.heappush(self._cheapest, (self._value(unit), next(self._order), unit))

    def _evict(self, unit: Unit) -> None:
        loaded = self.kept.pop(unit)
        self._used -= loaded.buffer.size
        self._discard(loaded.buffer)
