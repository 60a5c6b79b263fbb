"""SenseNova-U1 learns to predict the clean pixels."""

import torch
from PIL import Image
from torch import Tensor

from ...engine.guidance import Branch
from ...engine.image_input import to_tensor
from ...engine.prefix import ImageTokens
from ...engine.request import Request
from ..objective import Objective


class SenseNovaU1Objective(Objective):
    def dropped_branch(self, request: Request) -> Branch:
        return Branch.IMAGE_ONLY if request.images else Branch.UNCONDITIONAL

    def encode(self, image: Image.Image) -> Tensor:
        return to_tensor(image)[None].to(self.runner.device) * 2 - 1

    def embed(self, clean: Tensor, noise: Tensor, sigma: Tensor) -> list[list[ImageTokens]]:
        model = self.runner.model
        rows, columns = self._grid(clean)
        noisy = torch.lerp(clean, noise * model.noise_scale(rows * columns), sigma[:, None, None, None])
        offsets = model.grid_offsets(rows, columns)
        embeddings = model.embed_noisy_image(noisy, 1 - sigma).flatten(1, 2)
        return [[ImageTokens(tokens, offsets)] for tokens in embeddings]

    def errors(self, hidden: Tensor, clean: Tensor, noise: Tensor, sigma: Tensor) -> Tensor:
        predicted = self.runner.model.predict_image(hidden.unflatten(1, self._grid(clean)))
        return predicted.to(clean) - clean

    def _grid(self, pixels: Tensor) -> tuple[int, int]:
        return pixels.shape[2] // self.cell_size, pixels.shape[3] // self.cell_size
