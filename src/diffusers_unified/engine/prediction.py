"""One step's velocities: from the step cache where it can, and with each guidance branch on its own rank."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from ..layers.forward_batch import ALL_LAYERS
from ..parallel.group import Group
from .diffusion_head import DiffusionHead, NoisyTokens
from .guidance import Branch
from .job import Steps
from .prefix import Prefix
from .runner import ModelRunner
from .step_cache import TAYLOR, FirstBlockCache, Moment, StepCacheSettings, TaylorCache, take

_FIRST_LAYER = slice(1)
_LATER_LAYERS = slice(1, None)

Row = tuple[Branch, int]  # and the index of an image


def branch_ranks(branches: Sequence[Branch], group: Group) -> dict[Branch, int]:
    """In the order of the ranks, and the same at every step: a branch's caches lie on its rank."""
    return {branch: index * group.size // len(branches) for index, branch in enumerate(branches)}


class Predictor:
    """For one run from noise to image. `prefixes` needs only this rank's branches."""

    def __init__(
        self,
        runner: ModelRunner,
        head: DiffusionHead,
        prefixes: Mapping[Branch, Sequence[Prefix]],
        branches: Sequence[Branch],
        step_cache: StepCacheSettings | None,
    ) -> None:
        self.runner = runner
        self.head = head
        self.prefixes = prefixes
        self.group = runner.ranks.guidance
        self.branch_ranks = branch_ranks(branches, self.group)
        self.taylor_cache: TaylorCache | None = None
        self.first_block_cache: FirstBlockCache | None = None
        if step_cache and step_cache.method == TAYLOR:
            self.taylor_cache = TaylorCache(step_cache, runner.ranks.control)
        elif step_cache:
            self.first_block_cache = FirstBlockCache(step_cache, runner.ranks.branch_control)

    def velocities(
        self, latents: Tensor, moment: Moment, next_sigma: float, branches: Sequence[Branch]
    ) -> Steps[Tensor]:
        """(branches, *latents.shape)"""
        cache = self.taylor_cache
        if cache is None:
            return (yield from self._compute(latents, moment, next_sigma, branches, list(range(len(latents)))))
        stale = cache.stale_images(branches, len(latents), moment)
        computed = None
        if stale:
            computed = yield from self._compute(take(latents, stale), moment, next_sigma, branches, stale)
        return cache.complete(branches, len(latents), moment, stale, computed)

    def _compute(
        self, latents: Tensor, moment: Moment, next_sigma: float, branches: Sequence[Branch], images: list[int]
    ) -> Steps[Tensor]:
        """`images` says which of the run's images the `latents` are."""
        local = [branch for branch in branches if self.branch_ranks[branch] == self.group.rank]
        if local:
            tokens = self.head.embed(latents, moment.sigma, next_sigma)
            tokens = replace(tokens, hidden=tokens.hidden.repeat(len(local), 1, 1))
            rows = [(branch, image) for branch in local for image in images]
            hidden = yield from self._run_layers(rows, tokens, moment)
            velocities = self.head.predict(hidden, latents, moment.sigma)
        else:
            for layers in [ALL_LAYERS] if self.first_block_cache is None else [_FIRST_LAYER, _LATER_LAYERS]:
                yield from self.runner.idle(layers)
            velocities = latents.new_empty(0, *latents.shape)
        ranks = [self.branch_ranks[branch] for branch in branches]
        branches_by_rank = [ranks.count(rank) for rank in range(self.group.size)]
        return self.group.gather(velocities, 0, branches_by_rank)

    def _run_layers(self, rows: Sequence[Row], tokens: NoisyTokens, moment: Moment) -> Steps[Tensor]:
        prefixes = [self.prefixes[branch][image] for branch, image in rows]
        cache = self.first_block_cache
        if cache is None:
            return (yield from self.runner.denoise(prefixes, tokens, ALL_LAYERS))

        after_first = yield from self.runner.denoise(prefixes, tokens, _FIRST_LAYER)
        stale = cache.stale_rows(rows, moment, tokens.hidden, after_first)
        computed = None
        if stale:
            stale_tokens = replace(tokens, hidden=take(after_first, stale))
            computed = yield from self.runner.denoise([prefixes[row] for row in stale], stale_tokens, _LATER_LAYERS)
        else:
            yield from self.runner.idle(_LATER_LAYERS)
        return cache.complete(rows, moment, after_first, stale, computed)
