"""HunyuanImage-3.0 learns to predict the flow from the latents to the noise."""

import torch
from PIL import Image
from torch import Tensor

from ...engine.prefix import ImageTokens
from ...engine.sizes import Size, on_grid
from ...models.hunyuan_image_3.model import diagonal
from ..objective import Objective
from .buckets import list_buckets, nearest_bucket
from .images import encode_latents


class HunyuanImage3Objective(Objective):
    @property
    def is_distilled(self) -> bool:
        return self.pipeline.transformer.config.cfg_distilled

    def bucket(self, size: Size, resolution: int) -> Size:
        """One of the shapes that the model has a token for."""
        base = self.pipeline.config.image_size
        buckets = list_buckets(base, with_later=False)
        nearest = buckets[nearest_bucket(buckets, size)]
        height = on_grid(nearest.height * resolution / base, self.cell_size)
        width = on_grid(nearest.width * resolution / base, self.cell_size)
        return Size(height, width)

    def encode(self, image: Image.Image) -> Tensor:
        return encode_latents(self.runner, self.pipeline.vae, image, self.memoize)

    def embed(self, clean: Tensor, noise: Tensor, sigma: Tensor) -> list[list[ImageTokens]]:
        model = self.runner.model
        steps = model.embed_step(sigma, sigma, self.pipeline.config.guidance_scale)
        noisy = torch.lerp(clean, noise, sigma[:, None, None, None])
        grids = model.embed_latents(noisy, sigma)
        offsets = model.grid_offsets(*clean.shape[2:])
        sequences = []
        for step, grid in zip(steps, grids, strict=True):
            step_tokens = [ImageTokens(token, diagonal(1)) for token in step.split(1)]
            sequences.append([*step_tokens, ImageTokens(grid, offsets)])
        return sequences

    def errors(self, hidden: Tensor, clean: Tensor, noise: Tensor, sigma: Tensor) -> Tensor:
        velocity = self.runner.model.predict_velocity(hidden.unflatten(1, clean.shape[2:]), sigma)
        return velocity.to(clean) - (noise - clean)
