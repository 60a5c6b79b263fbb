"""SenseNova-U1 denoises the pixels themselves."""

from dataclasses import dataclass

from torch import Tensor

from ...engine.diffusion_head import DiffusionHead, NoisyTokens
from ...layers.attention import Run
from ...models.sensenova_u1.model import SenseNovaU1Model


@dataclass(frozen=True)
class SenseNovaU1Head(DiffusionHead):
    model: SenseNovaU1Model
    t_eps: float = 0.02  # the publisher's code uses this, not the config's `t_eps`

    def noise_scale(self, latents: Tensor) -> float:
        rows, columns = self._grid(latents)
        return self.model.noise_scale(rows * columns)

    def embed(self, latents: Tensor, sigma: float, next_sigma: float) -> NoisyTokens:
        rows, columns = self._grid(latents)
        grids = self.model.embed_noisy_image(latents, latents.new_full((1,), 1 - sigma))
        offsets = self.model.grid_offsets(rows, columns)
        return NoisyTokens(grids.flatten(1, 2), offsets, (Run(rows * columns, causal=False),))

    def predict(self, hidden: Tensor, latents: Tensor, sigma: float) -> Tensor:
        """The model predicts the clean image, from which the velocity follows."""
        clean = self.model.predict_image(hidden.unflatten(1, self._grid(latents))).to(latents.device)
        by_branch = clean.unflatten(0, (-1, len(latents)))
        return (latents - by_branch).div_(max(sigma, self.t_eps))

    def _grid(self, pixels: Tensor) -> tuple[int, int]:
        cell = self.model.config.cell_size
        return pixels.shape[2] // cell, pixels.shape[3] // cell
