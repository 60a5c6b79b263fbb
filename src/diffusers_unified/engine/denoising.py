"""Denoise a batch of images, from noise to pixels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..lora.choice import adapters_in_use
from ..parallel.ranks import Ranks
from .call_state import CallState
from .diffusion_head import DiffusionHead
from .events import DenoisingStarted, ImagesDecoded, StepEnded
from .guidance import Branch, Guidance
from .job import END_OF_STEP, Steps
from .output import not_finite
from .prediction import Predictor, branch_ranks
from .prefix import Prefix
from .repainting import StartLatents
from .runner import ModelRunner
from .schedule import Schedule
from .step_cache import Moment, StepCacheSettings

# (step, timestep, latents) -> the latents to go on with. It is diffusers' callback, with the pipeline filled in.
BoundCallback = Callable[[int, Tensor, Tensor], Tensor]
Prefixes = Mapping[Branch, Sequence[Prefix]]  # one for each image, in at least this rank's branches
Prefill = Callable[[Sequence[Branch]], Steps[Prefixes]]


@dataclass(frozen=True)
class Denoiser:
    """The settings of one call's denoising."""

    runner: ModelRunner
    schedule: Schedule
    guidance: Guidance
    step_cache: StepCacheSettings | None
    callback: BoundCallback | None
    call: CallState
    returns_latents: bool

    @property
    def branches(self) -> list[Branch]:
        """Those that any step needs."""
        needed: set[Branch] = set()
        for time in self.schedule.times:
            needed.update(self.guidance.weights(time))
        return [branch for branch in Branch if branch in needed]

    def local_branches(self, branches: Sequence[Branch]) -> list[Branch]:
        """Those that this rank computes."""
        group = self.runner.ranks.guidance
        return [branch for branch, rank in branch_ranks(branches, group).items() if rank == group.rank]

    def denoise(
        self,
        head: DiffusionHead,
        noise: Tensor,
        prefixes: Prefixes,
        prefill: Prefill,
        generators: Sequence[torch.Generator | None],
        start: StartLatents | None = None,
    ) -> Steps[Tensor]:
        """The pixels, or the latents if `returns_latents`. A step is one pass for all images and branches.

        `prefill` is for a callback that turns on a branch which `prefixes` lacks.
        """
        schedule = self.schedule
        guidance = self.guidance
        ranks = self.runner.ranks
        settings = (noise.shape, schedule.sigmas, guidance, self.step_cache, self.call.adapters, start is None)
        ranks.check_same(settings, "another size, schedule, guidance, adapter scale or step cache")
        noise_scale = head.noise_scale(noise)
        noise = ranks.world.broadcast(noise) * noise_scale
        latents = noise if start is None else ranks.world.broadcast(start.with_noise(noise, schedule.sigmas[0]))
        stepper = schedule.start(generators, noise_scale)
        branches = self.branches
        predictor = Predictor(self.runner, head, prefixes, branches, self.step_cache)
        steps = len(schedule.timesteps)
        self.call.guidance_scale = guidance.scale  # what a callback has set holds for one batch of images
        yield DenoisingStarted(steps)
        yield END_OF_STEP

        for step, timestep in enumerate(schedule.timesteps):
            self.call.current_timestep = timestep
            weights = guidance.weights(schedule.times[step])
            if not set(weights) <= set(branches):
                branches = [branch for branch in Branch if branch in branches or branch in weights]
                predictor = Predictor(self.runner, head, (yield from prefill(branches)), branches, self.step_cache)
            predictor.head = head.with_guidance_scale(guidance.scale)

            sigma, next_sigma = schedule.sigmas[step : step + 2]
            moment = Moment(sigma, is_last=step == steps - 1)
            velocities = yield from predictor.velocities(latents, moment, next_sigma, list(weights))
            if not velocities.isfinite().all():
                raise not_finite(f"prediction at step {step}")
            velocity = guidance.combine(weights, velocities, schedule.first_index + step)
            latents = stepper.step(velocity, timestep, latents)
            if start is not None:
                latents = start.restore_unmasked(latents, noise, next_sigma)

            # The ranks' generators and callbacks may differ, so all follow the first rank.
            latents = ranks.world.broadcast(self._end_step(step, timestep, latents))
            guidance = self._current_guidance()
            stops_here = any_rank_interrupted(ranks, self.call.interrupt.is_set())
            yield StepEnded(step, latents)
            if stops_here:
                self.call.interrupt.set()
                break
            yield END_OF_STEP

        self.call.current_timestep = None
        images = latents if self.returns_latents else head.to_pixels(latents)
        yield ImagesDecoded(images)
        return images

    def _end_step(self, step: int, timestep: Tensor, latents: Tensor) -> Tensor:
        if self.callback is None:
            return latents
        with adapters_in_use([self.runner.model], None):
            return self.callback(step, timestep, latents)

    def _current_guidance(self) -> Guidance:
        control = self.runner.ranks.control
        if control.size > 1:
            local_scale = torch.tensor([self.call.guidance_scale], dtype=torch.float64, device="cpu")
            self.call.guidance_scale = control.broadcast(local_scale).item()
        scale = self.call.guidance_scale
        if scale == self.guidance.scale:
            return self.guidance
        # Callbacks set 0 to turn guidance off. In an edit's formula, that would drop the prompt.
        return replace(self.guidance, scale=max(scale, 1.0))


def any_rank_interrupted(ranks: Ranks, interrupted: bool) -> bool:
    """Any rank may stop all of them."""
    if ranks.world.size == 1:
        return interrupted
    return bool(ranks.control.sum(torch.tensor([int(interrupted)], device="cpu")))
