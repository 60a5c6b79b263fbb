"""Denoise a batch of images, from noise to pixels."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..parallel.ranks import Ranks
from .diffusion_head import DiffusionHead
from .events import DenoisingStarted, ImagesDecoded, StepEnded
from .guidance import Branch, Guidance
from .job import END_OF_STEP, Steps
from .output import not_finite
from .prediction import Predictor, branch_ranks
from .prefix import Prefix
from .runner import ModelRunner
from .schedule import Schedule
from .step_cache import Moment, StepCacheSettings

# (step, timestep, tensors) -> the tensors to replace. It is diffusers' callback, with the pipeline filled in.
BoundCallback = Callable[[int, Tensor, dict[str, Tensor]], dict[str, Tensor] | None]


@dataclass(frozen=True)
class Denoiser:
    """The settings of one call's denoising."""

    runner: ModelRunner
    schedule: Schedule
    guidance: Guidance
    step_cache: StepCacheSettings | None
    callback: BoundCallback | None
    interrupt: threading.Event

    @property
    def branches(self) -> list[Branch]:
        """Those that any step needs."""
        needed: set[Branch] = set()
        for time in self.schedule.times:
            needed.update(self.guidance.weights(time))
        return [branch for branch in Branch if branch in needed]

    @property
    def local_branches(self) -> list[Branch]:
        """Those that this rank computes."""
        group = self.runner.ranks.guidance
        return [branch for branch, rank in branch_ranks(self.branches, group).items() if rank == group.rank]

    def denoise(
        self,
        head: DiffusionHead,
        noise: Tensor,
        prefixes: Mapping[Branch, Sequence[Prefix]],
        generators: Sequence[torch.Generator | None],
    ) -> Steps[Tensor]:
        """The pixels. A step is one pass for all images and branches. Each branch has a prefix for each image."""
        schedule = self.schedule
        ranks = self.runner.ranks
        settings = (noise.shape, schedule.sigmas, self.guidance, self.step_cache)
        ranks.check_same(settings, "another size, schedule, guidance or step cache")
        latents = head.from_noise(ranks.world.broadcast(noise))
        stepper = schedule.start(generators)
        predictor = Predictor(self.runner, head, prefixes, self.branches, self.step_cache)
        steps = len(schedule.timesteps)
        yield DenoisingStarted(steps)
        yield END_OF_STEP

        for step, timestep in enumerate(schedule.timesteps):
            weights = self.guidance.weights(schedule.times[step])
            moment = Moment(schedule.sigmas[step], is_last=step == steps - 1)
            velocities = yield from predictor.velocities(latents, moment, schedule.sigmas[step + 1], list(weights))
            if not velocities.isfinite().all():
                raise not_finite(f"prediction at step {step}")
            velocity = self.guidance.combine(weights, velocities, step)
            latents = stepper.step(velocity, timestep, latents)
            latents = self._end_step(step, timestep, latents)
            stops_here = any_rank_interrupted(ranks, self.interrupt.is_set())
            latents = ranks.world.broadcast(latents)  # the ranks' generators and callbacks may differ
            yield StepEnded(step, latents)
            if stops_here:
                self.interrupt.set()
                break
            yield END_OF_STEP

        pixels = head.to_pixels(latents)
        yield ImagesDecoded(pixels)
        return pixels

    def _end_step(self, step: int, timestep: Tensor, latents: Tensor) -> Tensor:
        if self.callback is None:
            return latents
        changes = self.callback(step, timestep, {"latents": latents}) or {}
        return changes.get("latents", latents)


def any_rank_interrupted(ranks: Ranks, interrupted: bool) -> bool:
    """Any rank may stop all of them."""
    if ranks.world.size == 1:
        return interrupted
    return bool(ranks.control.sum(torch.tensor([int(interrupted)], device="cpu")))
