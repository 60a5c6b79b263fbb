"""The denoise loop."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..parallel.ranks import Ranks
from .diffusion_head import DiffusionHead
from .guidance import Guidance
from .output import not_finite
from .prediction import Predictor, branch_owners
from .prefix import Prefix
from .schedule import Schedule
from .step_cache import Moment, StepCacheSettings
from .template import Branch

StepCallback = Callable[[Any, int, Tensor, dict[str, Tensor]], dict[str, Tensor] | None]


@dataclass(frozen=True)
class Denoiser:
    """The settings of one call's denoising."""

    pipeline: Any
    schedule: Schedule
    guidance: Guidance
    callback: StepCallback | None
    step_cache: StepCacheSettings | None = None

    @property
    def branches(self) -> list[Branch]:
        """Those that any step needs."""
        needed = {branch for time in self.schedule.times for branch in self.guidance.weights(time)}
        return [branch for branch in Branch if branch in needed]

    def local_branches(self, ranks: Ranks) -> list[Branch]:
        owners = branch_owners(self.branches, ranks.guidance)
        return [branch for branch, rank in owners.items() if rank == ranks.guidance.rank]

    def run(
        self,
        canvas: DiffusionHead,
        noise: Tensor,
        prefixes: Mapping[Branch, Sequence[Prefix]],
        generators: Sequence[torch.Generator | None],
    ) -> Tensor:
        """Denoise a batch to pixels, with one pass over the weights a step for all items and branches."""
        schedule, stepper, ranks = self.schedule, self.schedule.start(generators), canvas.runner.ranks
        settings = (noise.shape, schedule.sigmas, self.guidance, self.step_cache)
        ranks.check_same(settings, "another size, schedule, guidance or step cache")
        latents = canvas.from_noise(ranks.world.first_tensor(noise))
        predictor = Predictor(canvas, prefixes, self.branches, self.step_cache)
        with self.pipeline.progress_bar(total=len(schedule.timesteps)) as progress:
            for step, timestep in enumerate(schedule.timesteps):
                weights = self.guidance.weights(schedule.times[step])
                moment = Moment(schedule.sigmas[step], is_last=step + 1 == len(schedule.timesteps))
                velocities = predictor.velocities(latents, moment, schedule.sigmas[step + 1], [*weights])
                if not velocities.isfinite().all():
                    raise not_finite(f"prediction at step {step}")
                latents = stepper.step(self.guidance.combine(weights, velocities, step), timestep, latents)
                if self.callback is not None:
                    changed = self.callback(self.pipeline, step, timestep, {"latents": latents})
                    latents = (changed or {}).get("latents", latents)
                latents = end_step_together(self.pipeline, ranks, latents)
                progress.update()
                if self.pipeline.interrupt:
                    break
        return canvas.to_pixels(latents)


def end_step_together(pipeline: Any, ranks: Ranks, latents: Tensor) -> Tensor:
    """Every rank goes on from the first one's latents, whatever its generator and callback did. Any may stop all."""
    if ranks.world.size > 1:
        pipeline._interrupt = bool(ranks.control.sum(torch.tensor([int(pipeline.interrupt)], device="cpu")))
    return ranks.world.first_tensor(latents)
