"""Previews for a client that asks for `partial_images`."""

from collections import deque

import torch
from diffusers import DiffusionPipeline
from torch import Tensor

from ..engine.previews import LatentPreviewer, extrapolate_clean
from .updates import PartialImage, Report


class PartialImages:
    """A step callback that reports up to `count` previews, evenly spaced.

    A callback learns the noise level that a step has reached only at the next step, so a preview lags by one.
    """

    def __init__(self, count: int, width: int, report: Report) -> None:
        self.count = count
        self.width = width
        self.report = report
        self._sent = 0
        self._latents: deque[Tensor] = deque(maxlen=2)
        self._timesteps: deque[Tensor] = deque(maxlen=2)

    def __call__(
        self, pipeline: DiffusionPipeline, step: int, timestep: Tensor, tensors: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        self._timesteps.append(timestep)
        due_step = pipeline.num_timesteps * (self._sent + 1) // (self.count + 1)
        if self._sent < self.count and step >= max(due_step, 2):
            earlier, later = (latents.to("cpu", torch.float32) for latents in self._latents)
            clean = extrapolate_clean(earlier, later, [float(level) for level in self._timesteps])
            if clean.ndim == 2:  # FLUX.1 packs its latents into a row of tokens
                clean = clean.T.unflatten(1, (-1, self.width // (2 * pipeline.vae_scale_factor)))
            self.report(PartialImage(LatentPreviewer().render(clean)))
            self._sent += 1
        self._latents.append(tensors["latents"][0])
        return {}
