"""One step's velocities: from the step cache where it can, and with each branch on its own rank."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from ..layers.attention import Run
from ..parallel.group import Group
from .diffusion_head import DiffusionHead
from .prefix import ModelRunner, Prefix
from .step_cache import TAYLOR, Moment, Row, StepCache, StepCacheSettings, take
from .template import Branch


def branch_owners(branches: Sequence[Branch], group: Group) -> dict[Branch, int]:
    """In the order of the ranks, and the same at every step: a branch's caches lie on its rank."""
    return {branch: index * group.size // len(branches) for index, branch in enumerate(branches)}


class Predictor:
    """For one run. `prefixes` needs only this rank's branches."""

    def __init__(
        self,
        canvas: DiffusionHead,
        prefixes: Mapping[Branch, Sequence[Prefix]],
        branches: Sequence[Branch],
        settings: StepCacheSettings | None,
    ) -> None:
        ranks = canvas.runner.ranks
        self.canvas, self.prefixes, self.group = canvas, prefixes, ranks.guidance
        self.owners = branch_owners(branches, self.group)
        self.forecasts = self.first_block = None
        if settings and settings.method == TAYLOR:
            self.forecasts = StepCache(settings, ranks.control)
        elif settings:
            self.first_block = StepCache(settings, ranks.branch_control)

    def velocities(self, latents: Tensor, moment: Moment, next_sigma: float, branches: Sequence[Branch]) -> Tensor:
        """(branches, *latents.shape)"""
        compute = partial(self._compute, latents, moment, next_sigma, branches)
        if self.forecasts is None:
            return compute(list(range(len(latents))))
        return self.forecasts.predict(branches, len(latents), moment, compute)

    def _compute(
        self, latents: Tensor, moment: Moment, next_sigma: float, branches: Sequence[Branch], items: list[int]
    ) -> Tensor:
        latents, canvas = take(latents, items), self.canvas
        owners = [self.owners[branch] for branch in branches]
        rows = [(branch, item) for branch in branches if self.owners[branch] == self.group.rank for item in items]
        if self.first_block is not None:
            canvas = replace(canvas, runner=_FirstBlockRunner(canvas.runner, self.first_block, rows, moment))
        if rows:
            prefixes = [self.prefixes[branch][item] for branch, item in rows]
            own = canvas.velocities(latents, moment.sigma, next_sigma, prefixes)
        else:
            own = latents.new_empty(0, *latents.shape)
        return self.group.gather(own, 0, [owners.count(rank) for rank in range(self.group.size)])


class _FirstBlockRunner(ModelRunner):
    """Runs the layers after the first only for the rows that need them."""

    def __init__(self, runner: ModelRunner, cache: StepCache, rows: Sequence[Row], moment: Moment) -> None:
        super().__init__(runner.model, runner.device)
        self.cache, self.rows, self.moment = cache, rows, moment

    def denoise(self, prefixes: Sequence[Prefix], hidden: Tensor, offsets: Tensor, runs: tuple[Run, ...]) -> Tensor:
        first = self.run_layers(slice(1), prefixes, hidden, offsets, runs)

        def run_others(stale: list[int]) -> Tensor:
            return self.run_layers(slice(1, None), [prefixes[i] for i in stale], take(first, stale), offsets, runs)

        return self.cache.after_first_block(self.rows, self.moment, hidden, first, run_others)
