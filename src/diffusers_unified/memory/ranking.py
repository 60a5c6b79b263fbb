"""Which units are worth keeping.

Never by recency: a scan would evict each unit just before it is needed again.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from ..layers.forward_batch import Stage
from .units import Kind, Unit

_GOLDEN_RATIO = 0.6180339887498949
_DENSE = 1e9
_HALF_LIFE = 2048  # uses of one expert, after which all counts are halved so that a new topic can take over


class Ranking:
    """Dense weights come first, as every token needs them. While text is decoded, experts follow by their uses.

    Among equals there is a fixed order, any beginning of which is spread evenly over the model. A scan thus keeps a
    fixed share, and reads overlap computing from the first layer to the last.
    """

    def __init__(self, units: Sequence[Unit]) -> None:
        self._spread = {unit: index * _GOLDEN_RATIO % 1 for index, unit in enumerate(units)}
        self._uses: Counter[Unit] = Counter()
        self.stage = Stage.TEXT
        self.epoch = 0  # within one, no value falls

    def value(self, unit: Unit) -> float:
        spread = self._spread[unit]
        if unit.stage not in (None, self.stage):
            return spread - 1
        if unit.kind is not Kind.EXPERT:
            return spread + _DENSE
        return spread + self._uses[unit] if self.stage == Stage.TEXT else spread

    def enter(self, stage: Stage | None) -> None:
        if stage is not None and stage != self.stage:
            self.stage = stage
            self.epoch += 1

    def count(self, routed: Iterable[Unit]) -> None:
        """Note the experts of a decoded token."""
        if self.stage != Stage.TEXT:
            return
        for unit in routed:
            self._uses[unit] += 1
            if self._uses[unit] > _HALF_LIFE:
                self._uses = Counter({other: uses // 2 for other, uses in self._uses.items()})
                self.epoch += 1
