"""A cheap look at an image that is still being denoised."""

from collections.abc import Sequence

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from .image_input import to_tensor

_MAX_SIDE = 512


class LatentPreviewer:
    """Colours for latents. A VAE would cost as much as a step, so a linear map is fitted to the last image."""

    def __init__(self) -> None:
        self._projection: Tensor | None = None

    def fit(self, latents: Tensor, image: Image.Image) -> None:
        if len(latents) != 3 and latents[0].numel() > 4 * len(latents):
            colours = adaptive_avg_pool2d(to_tensor(image), (latents.shape[1], latents.shape[2]))
            self._projection = torch.linalg.pinv(_with_ones(latents)) @ colours.flatten(1).T

    def render(self, latents: Tensor) -> Image.Image:
        """`latents` is (channels, rows, columns). Three channels are pixels already."""
        if len(latents) == 3:
            colours = latents.flatten(1).T / 2 + 0.5
        elif self._projection is not None:
            colours = _with_ones(latents) @ self._projection
        else:  # no image yet: grey, along the direction in which the latents vary most
            centred = latents.flatten(1) - latents.mean((1, 2))[:, None]
            axis = torch.linalg.eigh(centred @ centred.T).eigenvectors[:, -1]
            grey = axis * axis.sum().sign() @ centred
            colours = (0.5 + grey / (4 * grey.std(correction=0) + 1e-6))[:, None].expand(-1, 3)
        pixels = (colours.clamp(0, 1) * 255).round().to(torch.uint8).reshape(*latents.shape[1:], 3)
        preview = Image.fromarray(pixels.numpy())
        preview.thumbnail((_MAX_SIDE, _MAX_SIDE))
        return preview


def extrapolate_clean(earlier: Tensor, later: Tensor, sigmas: Sequence[float]) -> Tensor:
    """Where the line through two steps ends. The latents themselves are mostly noise until the last few steps."""
    before, now = sigmas
    return later + (later - earlier) * (now / (before - now)) if before > now else later


def _with_ones(latents: Tensor) -> Tensor:
    return torch.cat([latents, torch.ones_like(latents[:1])]).flatten(1).T
