"""Muon, on stacks of matrices. torch's own always works in bfloat16, which is many times slower on CPUs without it."""

from collections import defaultdict

import torch
from torch import Tensor

from diffusers_unified.layers.matmul import matmul_dtype

_MOMENTUM = 0.95
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: list[Tensor], lr: float, weight_decay: float) -> None:
        by_shape = defaultdict(list)
        for matrix in matrices:
            by_shape[matrix.shape].append(matrix)
        super().__init__([{"params": group} for group in by_shape.values()], {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            matrices = group["params"]
            gradients = torch.stack([torch.zeros_like(m) if m.grad is None else m.grad for m in matrices])
            momentum = group.setdefault("momentum", torch.zeros_like(gradients)).lerp_(gradients, 1 - _MOMENTUM)
            for matrix, update in zip(matrices, _orthogonalize(gradients.lerp_(momentum, _MOMENTUM)), strict=True):
                matrix.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=group["lr"])


def _orthogonalize(matrices: Tensor) -> Tensor:
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize(matrices.mT).mT
    linear, cubic, quintic = _NEWTON_SCHULZ
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    matrices = matrices.to(matmul_dtype(matrices.bfloat16()))
    for _ in range(5):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=linear)
    return matrices
