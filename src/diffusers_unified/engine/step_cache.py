"""Forecast the transformer's work at steps where it changes little."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..parallel.group import NO_OTHERS, Group
from .arguments import one_of, real_number, whole_number

TAYLOR, FIRST_BLOCK = "taylor", "first-block"
_THRESHOLDS = {TAYLOR: 0.05, FIRST_BLOCK: 0.1}

Row = tuple[Hashable, int]  # a guidance branch, and an item of the batch
Ratio = tuple[Tensor, Tensor]  # apart, so that ranks can add up theirs
Compute = Callable[[list[int]], Tensor]


@dataclass(frozen=True)
class Moment:
    sigma: float  # or any multiple of it
    is_last: bool  # never skipped: no later step could mend its error


@dataclass(frozen=True)
class StepCacheSettings:
    method: str
    threshold: float
    max_skipped_steps: int


class StepCaching:
    """The switch, for a pipeline. What the cache learns belongs to one run, and is never kept here."""

    _step_cache: StepCacheSettings | None = None

    def enable_step_cache(
        self, method: str = TAYLOR, *, threshold: float | None = None, max_skipped_steps: int = 6
    ) -> None:
        """Trade a little fidelity for speed. See docs/step-cache.md.

        Args:
            method: "taylor" forecasts the whole prediction, and touches no weight at a skipped step. "first-block"
                runs one block, and forecasts the others if its output has changed little.
            threshold: The relative error, or change, from which a step is computed. At 0 all are.
            max_skipped_steps: The most in a row.
        """
        one_of(method, "method", tuple(_THRESHOLDS))
        threshold = real_number(_THRESHOLDS[method] if threshold is None else threshold, "threshold", 0)
        settings = StepCacheSettings(method, threshold, whole_number(max_skipped_steps, "max_skipped_steps"))
        self._step_cache = settings if threshold else None

    def disable_step_cache(self) -> None:
        self._step_cache = None


class Trend:
    """The line through the last two values that were computed for one row, as a function of the noise level."""

    def __init__(self) -> None:
        self.sigmas: list[float] = []  # of the last three values, the newest first
        self.value: Tensor
        self.change: Tensor  # since the value before. A slope could overflow in float16.
        self.curvature: Ratio | None = None
        self.probe: Tensor | None = None  # what the first block added, when the others last ran
        self.skipped = 0

    def record(self, sigma: float, value: Tensor) -> None:
        if self.sigmas and sigma != self.sigmas[0]:
            change = value - self.value
            if len(self.sigmas) > 1:
                gap, earlier_gap = sigma - self.sigmas[0], self.sigmas[0] - self.sigmas[1]
                missed = change.sub(self.change, alpha=gap / earlier_gap)
                self.curvature = _size(missed) / abs(gap * (gap + earlier_gap)), _size(value)
            self.change = change
        self.sigmas = list(dict.fromkeys([sigma, *self.sigmas]))[:3]
        self.value, self.skipped = value.clone(), 0  # a view would keep the whole batch alive

    def forecast(self, sigma: float) -> Tensor:
        self.skipped += 1
        return self.value.add(self.change, alpha=(sigma - self.sigmas[0]) / (self.sigmas[0] - self.sigmas[1]))

    def forecast_error(self, sigma: float) -> Ratio | None:
        """The next term of the series, which the forecast leaves out."""
        if self.curvature is None:
            return None
        return self.curvature[0] * abs((sigma - self.sigmas[0]) * (sigma - self.sigmas[1])), self.curvature[1]

    def probe_change(self, probe: Tensor) -> Ratio | None:
        return None if self.probe is None or len(self.sigmas) < 2 else (_size(probe - self.probe), _size(self.probe))


def _size(values: Tensor) -> Tensor:
    return values.abs().sum(dtype=torch.float32)


def take(batch: Tensor, indexes: list[int]) -> Tensor:
    """`indexes` ascend."""
    return batch if len(indexes) == len(batch) else torch.stack([batch[index] for index in indexes])


class StepCache:
    """The state of one run from noise to picture. No item's result depends on the others in its batch."""

    def __init__(self, settings: StepCacheSettings, deciders: Group, holders: Group = NO_OTHERS) -> None:
        """The first of the `deciders` decides for all. The `holders` each see a stretch of a row's tokens."""
        self.settings, self.deciders, self.holders = settings, deciders, holders
        self.trends: dict[Row, Trend] = defaultdict(Trend)

    def predict(self, branches: Sequence[Hashable], items: int, moment: Moment, compute: Compute) -> Tensor:
        """(branches, items, ...), with `compute` giving the same for the items that cannot be forecast.

        An item's branches skip together: guidance amplifies their difference, in which like errors cancel.
        """
        trends = [self.trends[branch, item] for branch in branches for item in range(items)]
        stale = self._stale(trends, moment, [trend.forecast_error(moment.sigma) for trend in trends])
        chosen = sorted({index % items for index in stale})
        stale = [index for index in range(len(trends)) if index % items in chosen]
        computed = dict(zip(stale, compute(chosen).flatten(0, 1), strict=True)) if stale else {}
        return _complete(trends, moment.sigma, computed).unflatten(0, (len(branches), items))

    def after_first_block(
        self, rows: Sequence[Row], moment: Moment, before: Tensor, after: Tensor, run_others: Compute
    ) -> Tensor:
        """The last block's output, from the first one's input and output. `run_others` gives it for some rows."""
        trends, probes = [self.trends[row] for row in rows], after - before.to(after.device)
        stale = self._stale(trends, moment, [trend.probe_change(p) for trend, p in zip(trends, probes, strict=True)])
        for index in stale:
            trends[index].probe = probes[index].clone()
        added = run_others(stale).to(after.device) - take(after, stale) if stale else ()
        return after + _complete(trends, moment.sigma, dict(zip(stale, added, strict=True)))

    def _stale(self, trends: Sequence[Trend], moment: Moment, errors: Sequence[Ratio | None]) -> list[int]:
        limit, skips = 0 if moment.is_last else self.settings.max_skipped_steps, [False] * len(trends)
        if open_rows := {i: error for i, error in enumerate(errors) if error and trends[i].skipped < limit}:
            sums = self.holders.sum(torch.stack([torch.stack(error) for error in open_rows.values()]))
            for index, (difference, size) in zip(open_rows, sums.tolist(), strict=True):  # one read back for all
                skips[index] = difference < self.settings.threshold * size
        return [index for index, skip in enumerate(self.deciders.first_numbers(skips)) if not skip]


def _complete(trends: Sequence[Trend], sigma: float, computed: dict[int, Tensor]) -> Tensor:
    for index, value in computed.items():
        trends[index].record(sigma, value)
    return torch.stack([computed[i] if i in computed else trend.forecast(sigma) for i, trend in enumerate(trends)])
