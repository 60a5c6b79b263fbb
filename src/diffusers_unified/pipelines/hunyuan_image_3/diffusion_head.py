"""HunyuanImage-3.0 denoises VAE latents, one token for each of their positions."""

import logging
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...engine.arguments import warn
from ...engine.diffusion_head import DiffusionHead, NoisyTokens
from ...layers.attention import Run
from ...memory.available import free_bytes, shares_host_memory
from ...memory.streaming import make_room
from ...models.hunyuan_image_3.model import HunyuanImage3Model, diagonal
from ...models.hunyuan_image_3.vae import AutoencoderKLHunyuanImage3

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class HunyuanImage3Head(DiffusionHead):
    model: HunyuanImage3Model
    vae: AutoencoderKLHunyuanImage3
    guidance_scale: float  # a distilled model takes it as a token

    def with_guidance_scale(self, scale: float) -> "HunyuanImage3Head":
        return replace(self, guidance_scale=scale)

    def embed(self, latents: Tensor, sigma: float, next_sigma: float) -> NoisyTokens:
        """One to three tokens that describe the step come before the grid."""
        images, _, rows, columns = latents.shape
        now, following = latents.new_tensor([[sigma], [next_sigma]])
        step_tokens = self.model.embed_step(now, following, self.guidance_scale).expand(images, -1, -1)
        grid_tokens = self.model.embed_latents(latents, now).to(latents.device)
        lead = step_tokens.shape[1]
        return NoisyTokens(
            hidden=torch.cat([step_tokens, grid_tokens], dim=1),
            offsets=torch.cat([diagonal(lead), lead + self.model.grid_offsets(rows, columns)]),
            runs=(Run(lead, causal=True), Run(rows * columns, causal=False)),
        )

    def predict(self, hidden: Tensor, latents: Tensor, sigma: float) -> Tensor:
        images, _, rows, columns = latents.shape
        grid = hidden[:, -rows * columns :].unflatten(1, (rows, columns))
        velocities = self.model.predict_velocity(grid, latents.new_tensor([sigma]))
        return velocities.to(latents).unflatten(0, (-1, images))

    def to_pixels(self, latents: Tensor) -> Tensor:
        latents = latents / self.vae.config.scaling_factor + self.vae.config.shift_factor
        if not self.vae.use_tiling:
            pixels = self._decode_whole(latents)
            if pixels is not None:
                return pixels
            warn("Too little memory is free to decode the image whole. It is decoded in tiles, which alters it.")
        return self.vae.decode(latents, tiled=True).sample

    def _decode_whole(self, latents: Tensor) -> Tensor | None:
        """None if there is too little memory."""
        factor = self.vae.config.ffactor_spatial
        needed = self.vae.decoding_bytes(latents.shape[2] * factor, latents.shape[3] * factor)
        make_room(self.model, needed, latents.device)
        # The host cannot recover from running out of memory, so ask first. A discrete GPU can, so just try.
        if shares_host_memory(latents.device) and needed > free_bytes(latents.device):
            return None
        try:
            return self.vae.decode(latents).sample
        except torch.OutOfMemoryError:
            logger.info("The VAE ran out of memory on %s.", latents.device)
            return None
