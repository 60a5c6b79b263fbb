"""HunyuanImage-3.0 denoises VAE latents, one token for each of their positions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...engine.arguments import warn
from ...engine.diffusion_head import DiffusionHead
from ...engine.prefix import Prefix
from ...layers.attention import Run
from ...memory.available import free_bytes, shares_host_memory
from ...memory.streaming import make_room


def diagonal(tokens: int) -> Tensor:
    """The offsets of tokens that are not in a grid."""
    return torch.arange(tokens, device="cpu")[:, None].repeat(1, 2)


@dataclass(frozen=True)
class HunyuanImage3Head(DiffusionHead):
    vae: Any
    guidance_scale: float  # a distilled model takes it as a token

    def velocities(self, latents: Tensor, sigma: float, next_sigma: float, prefixes: Sequence[Prefix]) -> Tensor:
        model, (items, _, rows, columns) = self.runner.model, latents.shape
        now, following = latents.new_tensor([[sigma], [next_sigma]])
        step_tokens = model.embed_step(now, following, self.guidance_scale).expand(items, -1, -1)
        lead = step_tokens.shape[1]
        hidden = torch.cat([step_tokens, model.embed_latents(latents, now).to(latents.device)], dim=1)
        hidden = self.runner.denoise(
            prefixes,
            hidden.repeat(len(prefixes) // items, 1, 1),
            torch.cat([diagonal(lead), lead + model.grid_offsets(rows, columns)]),
            (Run(lead, causal=True), Run(rows * columns, causal=False)),
        )
        velocities = model.predict_velocity(hidden[:, lead:].unflatten(1, (rows, columns)), now)
        return velocities.to(latents).unflatten(0, (-1, items))

    def to_pixels(self, latents: Tensor) -> Tensor:
        latents = latents / self.vae.config.scaling_factor + self.vae.config.shift_factor
        if not self.vae.use_tiling:
            make_room(self.runner.model, self.vae.decoding_bytes(*self.size), latents.device)
            # The host cannot recover from running out of memory, so ask first. A discrete GPU can, so just try.
            can_recover = not shares_host_memory(latents.device)
            if can_recover or self.vae.decoding_bytes(*self.size) <= free_bytes(latents.device):
                try:
                    return self.vae.decode(latents).sample
                except torch.OutOfMemoryError:
                    pass  # the retry is outside the handler, whose traceback holds the activations
            warn("Too little memory is free to decode the picture whole. It is decoded in tiles, which alters it.")
        return self.vae.decode(latents, tiled=True).sample
