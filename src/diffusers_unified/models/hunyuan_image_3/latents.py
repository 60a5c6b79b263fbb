"""From latents to tokens, and from tokens to velocities. Grids are (n, channels, rows, columns)."""

import torch
from torch import Tensor, nn

from ...layers.matmul import Conv2d, Linear
from .config import HunyuanImage3Config


def _norm(channels: int) -> nn.GroupNorm:
    return nn.GroupNorm(32, channels, eps=1e-5)


def _convolution(inputs: int, outputs: int) -> Conv2d:
    return Conv2d(inputs, outputs, 3, padding=1)


class TimedResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, time_width: int) -> None:
        super().__init__()
        self.in_layers = nn.Sequential(_norm(inputs), nn.SiLU(), _convolution(inputs, outputs))
        self.emb_layers = nn.Sequential(nn.SiLU(), Linear(time_width, 2 * outputs))
        self.out_layers = nn.ModuleDict({"0": _norm(outputs), "3": _convolution(outputs, outputs)})
        self.skip_connection = nn.Identity() if inputs == outputs else Conv2d(inputs, outputs, 1)

    def forward(self, grid: Tensor, time: Tensor) -> Tensor:
        normed = self.out_layers["0"](self.in_layers(grid))
        scale, shift = self.emb_layers(time)[:, :, None, None].chunk(2, dim=1)
        modulated = nn.functional.silu(torch.addcmul(shift, normed, 1 + scale))
        return self.out_layers["3"](modulated) + self.skip_connection(grid)


class LatentEmbedder(nn.Module):
    def __init__(self, config: HunyuanImage3Config) -> None:
        super().__init__()
        width = config.hidden_size
        inner = config.patch_embed_hidden_dim
        self.model = nn.ModuleList(
            [_convolution(config.latent_channels, inner), TimedResidualBlock(inner, width, width)]
        )

    def forward(self, latents: Tensor, time: Tensor) -> Tensor:
        return self.model[1](self.model[0](latents.to(time.dtype)), time)


class VelocityHead(nn.Module):
    def __init__(self, config: HunyuanImage3Config) -> None:
        super().__init__()
        width = config.hidden_size
        inner = config.patch_embed_hidden_dim
        output = nn.Sequential(_norm(inner), nn.SiLU(), _convolution(inner, config.latent_channels))
        self.model = nn.ModuleList([TimedResidualBlock(width, inner, width), output])

    def forward(self, grid: Tensor, time: Tensor) -> Tensor:
        if torch.is_grad_enabled():  # torch's CPU backward pass of a norm crashes on a frozen channels-last input
            grid = grid.contiguous()
        return self.model[1](self.model[0](grid, time))
