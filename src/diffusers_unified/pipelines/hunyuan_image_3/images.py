"""HunyuanImage-3.0's input pictures. Each enters twice: as VAE latents, and through the vision tower."""

from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from ...engine.image_input import cover_and_crop, to_tensor
from ...engine.prefix import ImageTokens, Item
from ...engine.runner import ModelRunner
from ...engine.sizes import Size
from ...memory.streaming import make_room
from ..objective import Memoize
from .buckets import nearest_bucket
from .diffusion_head import diagonal
from .template import SizeTokens


def compress(runner: ModelRunner, vae: Any, image: Image.Image, memoize: Memoize) -> Tensor:
    """The posterior's mean, where the publisher samples: every item of a batch can then share the picture."""

    @torch.no_grad()
    def encode() -> list[Tensor]:
        make_room(runner.model, vae.decoding_bytes(image.height, image.width), runner.device)
        posterior = vae.encode(to_tensor(image)[None].to(runner.device) * 2 - 1).latent_dist
        return [(posterior.mode().float() - vae.config.shift_factor) * vae.config.scaling_factor]

    return memoize("latents", image, encode)[0].to(runner.device)


@dataclass(frozen=True)
class ImageEncoder:
    runner: ModelRunner
    vae: Any
    image_encoder: Any
    feature_extractor: Any
    sizes: SizeTokens
    memoize: Memoize

    def encode(self, images: list[Image.Image]) -> list[list[Item]]:
        """A model at a time, so that one that is offloaded is fetched once."""
        features = [self._see(image) for image in images]
        latents = [self._compress(image) for image in images]
        return [self._embed(own, *seen) for own, seen in zip(latents, features, strict=True)]

    def _see(self, image: Image.Image) -> tuple[Tensor, list[int]]:
        """All the tower's rows, padding too, and the shape of the grid that the first of them form."""

        @torch.no_grad()
        def look() -> list[Tensor]:
            with torch.device("cpu"):
                inputs = self.feature_extractor(images=image, return_tensors="pt")
            grid = inputs["spatial_shapes"][0]
            with torch.device(self.runner.device):
                return [self.image_encoder(**inputs.to(self.runner.device)).last_hidden_state[0], grid]

        features, grid = self.memoize("features", image, look)
        return features.to(self.runner.device), grid.tolist()

    def _compress(self, image: Image.Image) -> Tensor:
        buckets = self.sizes.buckets
        cropped = cover_and_crop(image, buckets[nearest_bucket(buckets, Size(image.height, image.width))])
        return compress(self.runner, self.vae, cropped, self.memoize)

    def _embed(self, latents: Tensor, features: Tensor, feature_grid: list[int]) -> list[Item]:
        model, device, codec = self.runner.model, self.runner.device, self.sizes.codec
        clean = torch.zeros(1, device=device)
        separator = torch.tensor([codec.control("<joint_img_sep>")], device=device)
        parts = [model.embed_latents(latents, clean)[0], model.embed_text(separator), model.embed_vision(features)]
        offsets = diagonal(sum(map(len, parts)))
        for start, grid in ((0, latents.shape[2:]), (len(parts[0]) + 1, feature_grid)):
            offsets[start : start + grid[0] * grid[1]] = start + model.grid_offsets(*grid)
        return [
            *self.sizes.announce(Size(*(side * self.vae.config.ffactor_spatial for side in latents.shape[2:]))),
            ImageTokens(model.embed_time(clean), diagonal(1)),
            ImageTokens(torch.cat([part.to(device) for part in parts]), offsets),
            codec.control("<eoi>"),
        ]
