"""Forecast the transformer's work at steps where it changes little.

A cache belongs to one run from noise to image. At each step it is asked what is stale, the caller computes just that,
and `complete` fills in the rest. No image's result depends on the others in its batch.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..parallel.group import NO_OTHERS, Group
from .arguments import one_of, real_number, whole_number

TAYLOR = "taylor"
FIRST_BLOCK = "first-block"
_THRESHOLDS = {TAYLOR: 0.05, FIRST_BLOCK: 0.1}

Row = tuple[Hashable, int]  # a guidance branch, and an image of the batch
Ratio = tuple[Tensor, Tensor]  # numerator and denominator, kept apart so that ranks can add up theirs


@dataclass(frozen=True)
class Moment:
    sigma: float  # or any multiple of it
    is_last: bool  # never skipped: no later step could mend its error


@dataclass(frozen=True)
class StepCacheSettings:
    method: str
    threshold: float
    max_skipped_steps: int

    @classmethod
    def checked(cls, method: str, threshold: float | None, max_skipped_steps: int) -> "StepCacheSettings":
        one_of(method, "method", tuple(_THRESHOLDS))
        if threshold is None:
            threshold = _THRESHOLDS[method]
        return cls(method, real_number(threshold, "threshold", 0), whole_number(max_skipped_steps, "max_skipped_steps"))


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
                gap = sigma - self.sigmas[0]
                earlier_gap = self.sigmas[0] - self.sigmas[1]
                missed = change.sub(self.change, alpha=gap / earlier_gap)
                self.curvature = _l1_norm(missed) / abs(gap * (gap + earlier_gap)), _l1_norm(value)
            self.change = change
        self.sigmas = list(dict.fromkeys([sigma, *self.sigmas]))[:3]
        self.value = value.clone()  # a view would keep the whole batch alive
        self.skipped = 0

    def forecast(self, sigma: float) -> Tensor:
        self.skipped += 1
        return self.value.add(self.change, alpha=(sigma - self.sigmas[0]) / (self.sigmas[0] - self.sigmas[1]))

    def forecast_error(self, sigma: float) -> Ratio | None:
        """The next term of the series, which the forecast leaves out."""
        if self.curvature is None:
            return None
        curvature, norm = self.curvature
        return curvature * abs((sigma - self.sigmas[0]) * (sigma - self.sigmas[1])), norm

    def probe_change(self, probe: Tensor) -> Ratio | None:
        if self.probe is None or len(self.sigmas) < 2:
            return None
        return _l1_norm(probe - self.probe), _l1_norm(self.probe)


def _l1_norm(values: Tensor) -> Tensor:
    return values.abs().sum(dtype=torch.float32)


def take(batch: Tensor, indexes: list[int]) -> Tensor:
    """`indexes` ascend."""
    if len(indexes) == len(batch):
        return batch
    return torch.stack([batch[index] for index in indexes])


class _StepCache:
    def __init__(self, settings: StepCacheSettings, deciders: Group, holders: Group = NO_OTHERS) -> None:
        """The first of the `deciders` decides for all. The `holders` each see a stretch of a row's tokens."""
        self.settings = settings
        self.deciders = deciders
        self.holders = holders
        self.trends: dict[Row, Trend] = defaultdict(Trend)

    def _stale(self, rows: Sequence[Row], moment: Moment, errors: Sequence[Ratio | None]) -> list[int]:
        """The indexes of the rows that must be computed."""
        most_skipped = 0 if moment.is_last else self.settings.max_skipped_steps
        candidates = {}
        for index, (row, error) in enumerate(zip(rows, errors, strict=True)):
            if error is not None and self.trends[row].skipped < most_skipped:
                candidates[index] = torch.stack(error)
        skips = [False] * len(rows)
        if candidates:
            ratios = self.holders.sum(torch.stack(list(candidates.values()))).tolist()  # one read back for all
            for index, (difference, norm) in zip(candidates, ratios, strict=True):
                skips[index] = difference < self.settings.threshold * norm
        agreed = self.deciders.broadcast_ints(skips)
        return [index for index, skip in enumerate(agreed) if not skip]

    def _record_or_forecast(self, rows: Sequence[Row], sigma: float, computed: dict[Row, Tensor]) -> Tensor:
        values = []
        for row in rows:
            if row in computed:
                self.trends[row].record(sigma, computed[row])
                values.append(computed[row])
            else:
                values.append(self.trends[row].forecast(sigma))
        return torch.stack(values)


class TaylorCache(_StepCache):
    """Forecasts the whole prediction, so that a skipped step touches no weight."""

    def stale_images(self, branches: Sequence[Hashable], images: int, moment: Moment) -> list[int]:
        """An image's branches skip together: guidance amplifies their difference, in which like errors cancel."""
        rows = _rows(branches, range(images))
        errors = [self.trends[row].forecast_error(moment.sigma) for row in rows]
        return sorted({index % images for index in self._stale(rows, moment, errors)})

    def complete(
        self, branches: Sequence[Hashable], images: int, moment: Moment, stale: list[int], computed: Tensor | None
    ) -> Tensor:
        """(branches, images, ...), from `computed`, which is (branches, stale images, ...)."""
        by_row = {}
        if computed is not None:
            by_row = dict(zip(_rows(branches, stale), computed.flatten(0, 1), strict=True))
        values = self._record_or_forecast(_rows(branches, range(images)), moment.sigma, by_row)
        return values.unflatten(0, (len(branches), images))


class FirstBlockCache(_StepCache):
    """Forecasts what the later blocks add, for the rows to which the first block adds much the same as before."""

    def stale_rows(self, rows: Sequence[Row], moment: Moment, before: Tensor, after: Tensor) -> list[int]:
        """`before` and `after` are the first block's input and output."""
        probes = after - before.to(after.device)
        errors = [self.trends[row].probe_change(probe) for row, probe in zip(rows, probes, strict=True)]
        stale = self._stale(rows, moment, errors)
        for index in stale:
            self.trends[rows[index]].probe = probes[index].clone()
        return stale

    def complete(
        self, rows: Sequence[Row], moment: Moment, after: Tensor, stale: list[int], computed: Tensor | None
    ) -> Tensor:
        """The last block's output for all rows, from `computed`, which is that for the stale ones."""
        by_row = {}
        if computed is not None:
            added = computed.to(after.device) - take(after, stale)
            by_row = dict(zip([rows[index] for index in stale], added, strict=True))
        return after + self._record_or_forecast(rows, moment.sigma, by_row)


def _rows(branches: Sequence[Hashable], images: Sequence[int]) -> list[Row]:
    return [(branch, image) for branch in branches for image in images]
