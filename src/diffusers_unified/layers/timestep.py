"""The embedding of a scalar such as the time."""

import math

import torch
from torch import Tensor, nn

from .products import Linear

_FREQUENCIES = 128


class TimestepEmbedder(nn.Module):
    def __init__(self, width: int, activation: nn.Module) -> None:
        super().__init__()
        self.mlp = nn.Sequential(Linear(2 * _FREQUENCIES, width), activation, Linear(width, width))

    def forward(self, values: Tensor) -> Tensor:
        """(n,) -> (n, width)"""
        steps = torch.arange(_FREQUENCIES, dtype=torch.float32, device=values.device)
        angles = values.float()[:, None] * torch.exp(-math.log(10000) * steps / _FREQUENCIES)
        return self.mlp(torch.cat([angles.cos(), angles.sin()], dim=-1).to(next(self.parameters()).dtype))
