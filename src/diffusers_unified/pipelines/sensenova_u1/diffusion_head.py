"""SenseNova-U1 denoises the pixels themselves."""

from collections.abc import Sequence

from torch import Tensor

from ...engine.diffusion_head import DiffusionHead
from ...engine.prefix import Prefix
from ...layers.attention import Run

_LEAST_SIGMA = 0.02  # the publisher's code uses this, not the config's `t_eps`


class SenseNovaU1Head(DiffusionHead):
    def from_noise(self, noise: Tensor) -> Tensor:
        model = self.runner.model
        return noise * model.noise_scale(self.size.height * self.size.width // model.config.cell_size**2)

    def velocities(self, latents: Tensor, sigma: float, next_sigma: float, prefixes: Sequence[Prefix]) -> Tensor:
        model = self.runner.model
        grids = model.embed_noisy_image(latents, latents.new_full((1,), 1 - sigma))
        _, rows, columns, _ = grids.shape
        hidden = grids.flatten(1, 2).repeat(len(prefixes) // len(latents), 1, 1)
        hidden = self.runner.denoise(prefixes, hidden, model.grid_offsets(rows, columns), (Run(rows * columns, False),))
        clean = model.predict_image(hidden.unflatten(1, (rows, columns))).to(latents.device)
        return (latents - clean.unflatten(0, (-1, len(latents)))).div_(max(sigma, _LEAST_SIGMA))
