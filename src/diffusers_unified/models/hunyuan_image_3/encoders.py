"""The two models besides the transformer that an input image goes through. Neither is trained."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ...memory.streaming import make_room
from .vae import AutoencoderKLHunyuanImage3
from .vision import HunyuanImage3VisionModel


@torch.no_grad()
def mean_latents(vae: AutoencoderKLHunyuanImage3, pixels: Tensor, transformer: nn.Module) -> Tensor:
    """The posterior's mean, where the publisher samples: every item of a batch can then share the image.

    `pixels` is (3, height, width) in [0, 1]. The transformer's cached weights may have to make room.
    """
    make_room(transformer, vae.decoding_bytes(*pixels.shape[1:]), pixels.device)
    posterior = vae.encode(pixels[None] * 2 - 1).latent_dist
    return (posterior.mode().float() - vae.config.shift_factor) * vae.config.scaling_factor


@dataclass(frozen=True)
class ImageEncoders:
    vae: AutoencoderKLHunyuanImage3
    tower: HunyuanImage3VisionModel

    def latents(self, pixels: Tensor, transformer: nn.Module) -> Tensor:
        return mean_latents(self.vae, pixels, transformer).to(pixels.device)

    @torch.no_grad()
    def features(self, patches: Tensor, grid: Tensor) -> Tensor:
        """A row for each of one image's patches, padding too. The first of them form a grid of that shape."""
        with torch.device(patches.device):
            is_patch = torch.arange(len(patches)) < grid.prod()
            output = self.tower(
                pixel_values=patches[None], pixel_attention_mask=is_patch[None].int(), spatial_shapes=grid[None]
            )
        return output.last_hidden_state[0].to(patches.device)
