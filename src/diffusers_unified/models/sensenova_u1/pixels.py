"""From pixels to tokens, and back."""

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, pixel_shuffle

from ...layers.matmul import Conv2d, Linear
from ...layers.rotary import rotary_angles
from .config import SenseNovaU1Config


class PixelEmbedder(nn.Module):
    def __init__(self, config: SenseNovaU1Config) -> None:
        super().__init__()
        self.theta = config.rope_theta_vision
        width = config.vision_hidden_size
        patch = config.patch_size
        merge = config.merge_size
        self.patch_embedding = Conv2d(3, width, patch, stride=patch)
        self.dense_embedding = Conv2d(width, config.hidden_size, merge, stride=merge)

    def forward(self, pixels: Tensor) -> Tensor:
        """(n, 3, height, width) -> (n, rows, columns, hidden size)"""
        pixels = pixels.to(next(self.parameters()).dtype, memory_format=torch.channels_last)
        patches = gelu(self.patch_embedding(pixels)).permute(0, 2, 3, 1)
        return self.dense_embedding(self._rotate(patches).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)

    def _rotate(self, patches: Tensor) -> Tensor:
        """Rotate pairs of neighbouring channels: the first half by the patch's column, the second by its row."""
        _, rows, columns, width = patches.shape
        row_numbers = torch.arange(rows, device=patches.device)
        column_numbers = torch.arange(columns, device=patches.device)
        row, column = torch.meshgrid(row_numbers, column_numbers, indexing="ij")
        angles = rotary_angles(torch.stack([column, row], dim=-1), width // 2, self.theta).flatten(-2)
        cos, sin = angles.cos(), angles.sin()
        even, odd = patches.unflatten(-1, (-1, 2)).unbind(-1)
        return torch.stack([even * cos - odd * sin, even * sin + odd * cos], dim=-1).flatten(-2).to(patches.dtype)


class MLPHead(nn.Sequential):
    def __init__(self, config: SenseNovaU1Config) -> None:
        super().__init__(
            Linear(config.hidden_size, config.head_hidden_size),
            nn.GELU(),
            Linear(config.head_hidden_size, 3 * config.cell_size**2),
        )
        self.cell_size = config.cell_size

    def forward(self, grid: Tensor) -> Tensor:
        """(n, rows, columns, hidden size) -> (n, 3, height, width)"""
        cells = super().forward(grid).unflatten(-1, (self.cell_size, self.cell_size, 3))
        return cells.permute(0, 5, 1, 3, 2, 4).flatten(4).flatten(2, 3)


class ConvolutionalHead(nn.Module):
    def __init__(self, config: SenseNovaU1Config) -> None:
        super().__init__()
        self.last_shuffle = config.cell_size // 4
        self.conv1 = Conv2d(config.hidden_size // 4, config.head_hidden_size, 3, padding=1)
        self.conv2 = Conv2d(config.head_hidden_size // 4, 3 * self.last_shuffle**2, 3, padding=1)

    def forward(self, grid: Tensor) -> Tensor:
        """(n, rows, columns, hidden size) -> (n, 3, height, width)"""
        features = gelu(self.conv1(pixel_shuffle(grid.permute(0, 3, 1, 2), 2)))
        return pixel_shuffle(self.conv2(pixel_shuffle(features, 2)), self.last_shuffle).contiguous()
