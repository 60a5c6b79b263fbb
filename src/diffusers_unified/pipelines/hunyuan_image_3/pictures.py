"""HunyuanImage-3.0's input pictures. Each enters twice: as VAE latents, and through the vision tower."""

from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from ...memory.streaming import make_room
from ..image_input import to_tensor
from ..layout import Size
from ..prefix import Block, Item, Runner
from .buckets import nearest_bucket
from .canvas import diagonal
from .layout import SizeTokens


def cover_and_crop(image: Image.Image, size: Size) -> Image.Image:
    if image.height / image.width < size.height / size.width:
        height, width = size.height, round(size.height / image.height * image.width)
    else:
        height, width = round(size.width / image.width * image.height), size.width
    top, left = round((height - size.height) / 2), round((width - size.width) / 2)
    return image.resize((width, height), Image.Resampling.LANCZOS).crop(
        (left, top, left + size.width, top + size.height)
    )


@dataclass(frozen=True)
class PictureEncoder:
    runner: Runner
    vae: Any
    image_encoder: Any
    feature_extractor: Any
    sizes: SizeTokens

    def encode(self, images: list[Image.Image]) -> list[list[Item]]:
        """A model at a time, so that one that is offloaded is fetched once."""
        features = [self._see(image) for image in images]
        latents = [self._compress(image) for image in images]
        return [self._embed(own, *seen) for own, seen in zip(latents, features, strict=True)]

    def _see(self, image: Image.Image) -> tuple[Tensor, list[int]]:
        """All the tower's rows, padding too, and the shape of the grid that the first of them form."""
        with torch.device("cpu"):
            inputs = self.feature_extractor(images=image, return_tensors="pt")
        grid = inputs["spatial_shapes"][0].tolist()
        with torch.device(self.runner.device):
            return self.image_encoder(**inputs.to(self.runner.device)).last_hidden_state[0], grid

    def _compress(self, image: Image.Image) -> Tensor:
        """The posterior's mean, where the publisher samples: every item of a batch can then share the picture."""
        buckets, config = self.sizes.buckets, self.vae.config
        cropped = cover_and_crop(image, buckets[nearest_bucket(buckets, Size(image.height, image.width))])
        make_room(self.runner.model, self.vae.decoding_bytes(cropped.height, cropped.width), self.runner.device)
        posterior = self.vae.encode(to_tensor(cropped)[None].to(self.runner.device) * 2 - 1).latent_dist
        return (posterior.mode().float() - config.shift_factor) * config.scaling_factor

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
            Block(model.embed_time(clean), diagonal(1)),
            Block(torch.cat([part.to(device) for part in parts]), offsets),
            codec.control("<eoi>"),
        ]
