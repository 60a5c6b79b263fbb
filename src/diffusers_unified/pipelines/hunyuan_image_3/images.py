"""HunyuanImage-3.0's input images. Each enters twice: as VAE latents, and through the vision tower."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor
from transformers import ImageProcessingMixin

from ...engine.image_input import cover_and_crop, to_tensor
from ...engine.prefix import Item
from ...engine.runner import ModelRunner
from ...engine.sizes import Size
from ...models.hunyuan_image_3.encoders import mean_latents
from ...models.hunyuan_image_3.vae import AutoencoderKLHunyuanImage3
from ...models.hunyuan_image_3.vision import HunyuanImage3VisionModel
from ..objective import Memoize
from .buckets import nearest_bucket
from .template import SizeTokens


def crop_to_bucket(image: Image.Image, sizes: SizeTokens) -> Image.Image:
    buckets = sizes.buckets
    return cover_and_crop(image, buckets[nearest_bucket(buckets, Size(image.height, image.width))])


def encode_latents(
    runner: ModelRunner, vae: AutoencoderKLHunyuanImage3, image: Image.Image, memoize: Memoize
) -> Tensor:
    def encode() -> list[Tensor]:
        return [mean_latents(vae, to_tensor(image).to(runner.device), runner.model)]

    return memoize("latents", image, encode)[0].to(runner.device)


@dataclass(frozen=True)
class ImageEncoder:
    runner: ModelRunner
    vae: AutoencoderKLHunyuanImage3
    image_encoder: HunyuanImage3VisionModel
    feature_extractor: ImageProcessingMixin
    sizes: SizeTokens
    memoize: Memoize

    def encode(self, images: list[Image.Image]) -> Sequence[Sequence[Item]]:
        setting = (self.sizes.base, self.vae.use_tiling, self.feature_extractor)

        def embed(indexes: Sequence[int]) -> list[list[Item]]:
            return self._encode([images[index] for index in indexes])

        return self.runner.embed_images(images, [setting] * len(images), embed)

    def _encode(self, images: list[Image.Image]) -> list[list[Item]]:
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
        return encode_latents(self.runner, self.vae, crop_to_bucket(image, self.sizes), self.memoize)

    def _embed(self, latents: Tensor, features: Tensor, feature_grid: list[int]) -> list[Item]:
        codec = self.sizes.codec
        rows, columns = latents.shape[2:]
        separator = torch.tensor([codec.control("<joint_img_sep>")], device=self.runner.device)
        factor = self.vae.config.ffactor_spatial
        return [
            *self.sizes.announce(Size(rows * factor, columns * factor)),
            *self.runner.model.image_tokens(latents, separator, features, feature_grid),
            codec.control("<eoi>"),
        ]
