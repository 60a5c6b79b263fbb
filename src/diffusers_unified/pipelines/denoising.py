"""The denoise loop."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .canvas import Canvas
from .guidance import Guidance
from .layout import Branch
from .output import not_finite
from .prefix import Prefix
from .schedule import Schedule

StepCallback = Callable[[Any, int, Tensor, dict[str, Tensor]], dict[str, Tensor] | None]


@dataclass(frozen=True)
class Denoiser:
    """The settings of one call's denoising."""

    pipeline: Any
    schedule: Schedule
    guidance: Guidance
    callback: StepCallback | None

    @property
    def branches(self) -> list[Branch]:
        """Those that any step needs."""
        needed = {branch for time in self.schedule.times for branch in self.guidance.weights(time)}
        return [branch for branch in Branch if branch in needed]

    def run(
        self,
        canvas: Canvas,
        noise: Tensor,
        prefixes: Mapping[Branch, Sequence[Prefix]],
        generators: Sequence[torch.Generator | None],
    ) -> Tensor:
        """Denoise a batch to pixels, with one pass over the weights a step for all items and branches."""
        schedule, stepper, latents = self.schedule, self.schedule.start(generators), canvas.from_noise(noise)
        with self.pipeline.progress_bar(total=len(schedule.timesteps)) as progress:
            for step, timestep in enumerate(schedule.timesteps):
                weights = self.guidance.weights(schedule.times[step])
                rows = [prefix for branch in weights for prefix in prefixes[branch]]
                velocities = canvas.velocities(latents, schedule.sigmas[step], schedule.sigmas[step + 1], rows)
                if not velocities.isfinite().all():
                    raise not_finite(f"prediction at step {step}")
                latents = stepper.step(self.guidance.combine(weights, velocities, step), timestep, latents)
                if self.callback is not None:
                    changed = self.callback(self.pipeline, step, timestep, {"latents": latents})
                    latents = (changed or {}).get("latents", latents)
                progress.update()
                if self.pipeline.interrupt:
                    break
        return canvas.to_pixels(latents)
