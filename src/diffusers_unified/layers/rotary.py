"""Rotary position embedding over several axes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


def rotary_angles(positions: Tensor, width: int, theta: float) -> Tensor:
    """(..., width / 2) angles, in float32 whatever the model's dtype: bfloat16 rounds position 257 to 256."""
    exponents = torch.arange(0, width, 2, dtype=torch.float32, device=positions.device) / width
    return positions.float()[..., None] * (1.0 / theta**exponents)


@dataclass(frozen=True)
class Rotary:
    """The rotation of one pass. A head is cut into parts; in each, channel j pairs with j + width / 2."""

    cos: Tensor  # (tokens, 1, head size)
    signed_sin: Tensor
    half_widths: tuple[int, ...]

    @classmethod
    def from_angles(cls, parts: Sequence[Tensor]) -> "Rotary":
        """Each part is (tokens, width / 2)."""
        signed_halves = []
        for part in parts:
            signed_halves += [-part, part]
        angles = torch.cat(signed_halves, dim=-1)[:, None]
        half_widths = tuple(half.shape[-1] for half in signed_halves)
        return cls(angles.cos(), angles.sin(), half_widths)

    def __call__(self, heads: Tensor) -> Tensor:
        halves = heads.split(list(self.half_widths), dim=-1)
        partners = torch.cat([halves[index ^ 1] for index in range(len(halves))], dim=-1)
        rotated = (heads * self.cos.to(heads.device)).addcmul_(partners, self.signed_sin.to(heads.device))
        return rotated.to(heads.dtype)
