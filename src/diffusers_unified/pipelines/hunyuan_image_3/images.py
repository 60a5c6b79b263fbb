"""HunyuanImage-3.0's input images. Each enters twice: as VAE latents, and through the vision tower."""

from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor
from transformers import ImageProcessingMixin

from ...engine.image_input import cover_and_crop, to_tensor
from ...engine.prefix import ImageTokens, Item
from ...engine.runner import ModelRunner
from ...engine.sizes import Size
from ...memory.streaming import make_room
from ...models.hunyuan_image_3.vae import AutoencoderKLHunyuanImage3
from ...models.hunyuan_image_3.vision import HunyuanImage3VisionModel
from ..objective import Memoize
from .buckets import nearest_bucket
from .diffusion_head import diagonal
from .template import SizeTokens


def encode_latents(
    runner: ModelRunner, vae: AutoencoderKLHunyuanImage3, image: Image.Image, memoize: Memoize
) -> Tensor:
    """The posterior's mean, where the publisher samples: every item of a batch can then share the image."""

    @torch.no_grad()
    def encode() -> list[Tensor]:
        make_room(runner.model, vae.decoding_bytes(image.height, image.width), runner.device)
        pixels = to_tensor(image)[None].to(runner.device) * 2 - 1
        posterior = vae.encode(pixels).latent_dist
        return [(posterior.mode().float() - vae.config.shift_factor) * vae.config.scaling_factor]

    return memoize("latents", image, encode)[0].to(runner.device)


@dataclass(frozen=True)
class ImageEncoder:
    runner: ModelRunner
    vae: AutoencoderKLHunyuanImage3
    image_encoder: HunyuanImage3VisionModel
    feature_extractor: ImageProcessingMixin
    sizes: SizeTokens
    memoize: Memoize

    def encode(self, images: list[Image.Image]) -> list[list[Item]]:
        """A model at a time, so that one that is offloaded is fetched once."""
        tower_outputs = [self._run_tower(image) for image in images]
        all_latents = [self._run_vae(image) for image in images]
        embedded = []
        for latents, (features, feature_grid) in zip(all_latents, tower_outputs, strict=True):
            embedded.append(self._embed(latents, features, feature_grid))
        return embedded

    def _run_tower(self, image: Image.Image) -> tuple[Tensor, list[int]]:
        """All the tower's rows, padding too, and the shape of the grid that the first of them form."""

        @torch.no_grad()
        def compute() -> list[Tensor]:
            with torch.device("cpu"):
                inputs = self.feature_extractor(images=image, return_tensors="pt")
            grid = inputs["spatial_shapes"][0]
            with torch.device(self.runner.device):
                return [self.image_encoder(**inputs.to(self.runner.device)).last_hidden_state[0], grid]

        features, grid = self.memoize("features", image, compute)
        return features.to(self.runner.device), grid.tolist()

    def _run_vae(self, image: Image.Image) -> Tensor:
        buckets = self.sizes.buckets
        bucket = buckets[nearest_bucket(buckets, Size(image.height, image.width))]
        cropped = cover_and_crop(image, bucket)
        return encode_latents(self.runner, self.vae, cropped, self.memoize)

    def _embed(self, latents: Tensor, features: Tensor, feature_grid: list[int]) -> list[Item]:
        model = self.runner.model
        device = self.runner.device
        codec = self.sizes.codec
        rows, columns = latents.shape[2:]
        clean = torch.zeros(1, device=device)  # the noise level of an input image
        separator = torch.tensor([codec.control("<joint_img_sep>")], device=device)
        parts = [model.embed_latents(latents, clean)[0], model.embed_text(separator), model.embed_vision(features)]
        offsets = diagonal(sum(map(len, parts)))
        features_start = len(parts[0]) + 1
        for start, grid in ((0, [rows, columns]), (features_start, feature_grid)):
            offsets[start : start + grid[0] * grid[1]] = start + model.grid_offsets(*grid)
        factor = self.vae.config.ffactor_spatial
        return [
            *self.sizes.announce(Size(rows * factor, columns * factor)),
            ImageTokens(model.embed_time(clean), diagonal(1)),
            ImageTokens(torch.cat([part.to(device) for part in parts]), offsets),
            codec.control("<eoi>"),
        ]
