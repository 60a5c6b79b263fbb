"""SVDQuant: smoothing, a 16-bit low-rank branch, and a 4-bit residual."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..layers.matmul import linear
from .formats import Int4, Parts, empty

_SMOOTHING = 0.5  # the share of an input's size that moves into the weights
_REFITS = 2
_POWER_ITERATIONS = 3


@dataclass(frozen=True)
class SvdQuant(Int4):
    """With x = inputs / smoothing: x (up @ down)^T + x residual^T. The second x may be rounded to 4 bits."""

    rank: int
    rounds_activations: bool

    resident_parts = ("smoothing",)

    def layout(self) -> dict[str, Tensor]:
        low_rank = {"down": empty(self.rank, self.inputs), "up": empty(self.outputs, self.rank)}
        return {**super().layout(), "smoothing": empty(self.inputs), **low_rank}

    def pack(self, weight: Tensor, activation_scales: Tensor | None = None) -> dict[str, Tensor]:
        weight = weight.float()
        if activation_scales is None:
            activation_scales = torch.ones_like(weight[0])
        else:
            activation_scales = _relative(activation_scales.to(weight.device))
        weight_scales = _relative(weight.square().mean(dim=0).sqrt())
        smoothing = (activation_scales**_SMOOTHING / weight_scales ** (1 - _SMOOTHING)).bfloat16()
        smoothed = weight * smoothing
        importance = activation_scales / smoothing
        target = smoothed
        for refit in range(_REFITS):
            up, down = _best_low_rank(target * importance, self.rank)
            up = up.bfloat16()
            down = (down / importance).bfloat16()
            parts = super().pack(torch.addmm(smoothed, up.float(), down.float(), alpha=-1))
            if refit + 1 < _REFITS:
                target = smoothed - super().matrix(parts)
        return {**parts, "smoothing": smoothing, "down": down.contiguous(), "up": up.contiguous()}

    def matrix(self, parts: Parts, dtype: torch.dtype = torch.float32) -> Tensor:
        smoothed = torch.addmm(super().matrix(parts), parts["up"].float(), parts["down"].float())
        return (smoothed / parts["smoothing"]).to(dtype)

    def multiply(self, inputs: Tensor, parts: Parts) -> Tensor:
        smoothed = inputs / parts["smoothing"].to(inputs.dtype)
        projected = linear(smoothed, parts["down"].to(inputs.dtype))
        branch = linear(projected, parts["up"].to(inputs.dtype))
        rounded = round_activations(smoothed, self.group) if self.rounds_activations else smoothed
        return branch.add_(super().multiply(rounded, parts))

    def multiply_back(self, gradient: Tensor, parts: Parts) -> Tensor:
        """The gradient passes straight through the rounding of activations."""
        up, down, smoothing = (parts[name].to(gradient.dtype) for name in ("up", "down", "smoothing"))
        total = super().multiply_back(gradient, parts) + linear(linear(gradient, up.T), down.T)
        return total / smoothing


def round_activations(inputs: Tensor, group: int) -> Tensor:
    """To the levels -7 to 7, with a scale for each group of a row."""
    groups = pad(inputs, (0, -inputs.shape[1] % group)).float().unflatten(1, (-1, group))
    step = groups.abs().amax(dim=-1, keepdim=True).clamp_min(1e-30) / 7
    rounded = (groups / step).round_().mul_(step)
    return rounded.flatten(1)[:, : inputs.shape[1]].to(inputs.dtype)


def _relative(sizes: Tensor) -> Tensor:
    """Around 1, and bounded below: an input that was silent in calibration may not stay so."""
    return (sizes / sizes.mean().clamp_min(1e-30)).clamp_min(0.03)


def _best_low_rank(matrix: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """By subspace iteration from a fixed start. `torch.svd_lowrank` would advance the global generator."""
    columns = min(rank + 8, *matrix.shape)
    start = torch.randn(len(matrix), columns, generator=torch.Generator().manual_seed(0), device="cpu")
    basis = start.to(matrix.device)
    for _ in range(_POWER_ITERATIONS):
        row_basis = torch.linalg.qr(matrix.T @ basis).Q
        basis = torch.linalg.qr(matrix @ row_basis).Q
    left, singular_values, right = torch.linalg.svd(basis.T @ matrix, full_matrices=False)
    root = singular_values[:rank].sqrt()
    up = basis @ left[:, :rank] * root
    down = root[:, None] * right[:rank]
    return up, down
