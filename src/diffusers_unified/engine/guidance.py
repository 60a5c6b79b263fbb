"""Which branches a step needs, and how their predictions combine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np
import torch
from torch import Tensor

from .arguments import one_of, real_number, warn
from .params import GenerationParams

_EPSILON = 1e-8


class Branch(Enum):
    """The prompts whose predictions guidance compares."""

    CONDITIONAL = "conditional"
    IMAGE_ONLY = "image only"
    UNCONDITIONAL = "unconditional"


@dataclass(frozen=True)
class Guidance:
    """v = n + scale (c - i) + image_scale (i - n), from the conditional, image-only and unconditional branches.

    Without an `image_scale` there is no image-only branch, and i is n. `scale` is the call's `guidance_scale`. At each
    step, `weights` turns the scales into a coefficient for each branch, and `combine` applies those to the velocities.
    """

    scale: float
    image_scale: float | None = None
    norm: str = "none"
    interval: Sequence[float] = (0.0, 1.0)  # in time, which runs from 0 at pure noise to 1 at the image
    cell: int = 1  # the side of one token's square of the latents
    is_distilled: bool = False  # one branch runs, and the head tells the model the scale

    @classmethod
    def from_params(
        cls, params: GenerationParams, scale: float, image_scale: float | None = None, cell: int = 1
    ) -> "Guidance":
        """With the call's norm and interval, and the scales that the family has settled on."""
        norm = "none" if params.guidance_norm is None else params.guidance_norm
        interval = (0.0, 1.0) if params.guidance_interval is None else params.guidance_interval
        guidance = cls(scale, image_scale, norm, interval, cell)
        if image_scale is not None and interval[0] == 0 and interval[1] < 1:
            warn("In an edit, a guidance_interval that starts at 0 guides every step. Start it just above 0 to end it.")
        if norm != "none" and not guidance._amplifies:
            warn(f"guidance_norm={norm!r} has no effect unless a guidance scale is above 1.")
        return guidance

    def __post_init__(self) -> None:
        real_number(self.scale, "guidance_scale")
        if self.image_scale is not None:
            real_number(self.image_scale, "image_guidance_scale")
        one_of(self.norm, "guidance_norm", ("none", "global", "channel", "cfg_zero_star"))
        if self.norm == "cfg_zero_star" and self.image_scale is not None:
            raise ValueError("guidance_norm='cfg_zero_star' is for text to image only. Use 'global' or 'channel'.")
        if not isinstance(self.interval, Sequence) or len(self.interval) != 2:
            raise ValueError(f"`guidance_interval` is {self.interval!r}. Give two times, (low, high).")
        low = real_number(self.interval[0], "guidance_interval[0]", 0, 1)
        real_number(self.interval[1], "guidance_interval[1]", low, 1)

    @property
    def _amplifies(self) -> bool:
        return self.scale > 1 or (self.image_scale or 0) > 1

    def weights(self, time: float) -> dict[Branch, float]:
        """The branches to run at this time, with their coefficients."""
        if self.is_distilled:
            return {Branch.CONDITIONAL: 1.0}
        # In float32, so that a step on the edge of the interval falls on the same side as in the publisher's code.
        low, high, now = np.array([*self.interval, time], dtype=np.float32)
        weights = {Branch.CONDITIONAL: 1.0}
        if self.image_scale is None:
            if self.scale > 1 and low <= now <= high:
                weights = {Branch.CONDITIONAL: self.scale, Branch.UNCONDITIONAL: 1 - self.scale}
        elif low == 0 or low < now < high:
            weights = {
                Branch.CONDITIONAL: self.scale,
                Branch.IMAGE_ONLY: self.image_scale - self.scale,
                Branch.UNCONDITIONAL: 1 - self.image_scale,
            }
        needed_by_norm = Branch.CONDITIONAL if self.norm != "none" and self._amplifies else None
        return {branch: weight for branch, weight in weights.items() if weight != 0 or branch is needed_by_norm}

    def combine(self, weights: Mapping[Branch, float], velocities: Tensor, step: int) -> Tensor:
        """`velocities` is (branches, n, channels, height, width), in the order of `weights`."""
        conditional = velocities[0]
        if len(weights) == 1:
            return conditional
        if self.norm == "cfg_zero_star":
            return self._zero_star(conditional, velocities[1]) if step > 0 else torch.zeros_like(conditional)
        guided = torch.zeros_like(conditional)
        for weight, velocity in zip(weights.values(), velocities, strict=True):
            guided.add_(velocity, alpha=weight)
        if self.norm == "none" or not self._amplifies:
            return guided
        return self._clip_norm(guided, conditional)

    def _zero_star(self, conditional: Tensor, unconditional: Tensor) -> Tensor:
        dot_product = (conditional * unconditional).sum(dim=(1, 2, 3), keepdim=True)
        squared_norm = unconditional.square().sum(dim=(1, 2, 3), keepdim=True)
        projected = unconditional * dot_product / (squared_norm + _EPSILON)
        return projected + self.scale * (conditional - projected)

    def _clip_norm(self, guided: Tensor, conditional: Tensor) -> Tensor:
        """Shorten `guided` to the length of `conditional`, over the whole image or over each token's cell."""
        height, width = guided.shape[2:] if self.norm == "global" else (self.cell, self.cell)
        cells = torch.stack([guided, conditional]).unflatten(4, (-1, width)).unflatten(3, (-1, height))
        guided_norm, conditional_norm = torch.linalg.vector_norm(cells, dim=(2, 4, 6), keepdim=True)
        factor = (conditional_norm / (guided_norm + _EPSILON)).clamp(max=1)
        return (cells[0] * factor).reshape(guided.shape)
