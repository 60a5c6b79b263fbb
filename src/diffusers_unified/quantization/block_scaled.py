"""The formats in which publishers release language models: small floats, with a scale for each block of a matrix."""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from .formats import Format, Parts, empty

MXFP4_BLOCK = 32
_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E8M0_BIAS = 127


@dataclass(frozen=True)
class BlockFp8(Format):
    """weight * scales, with a scale for each `block` of outputs by inputs. The last blocks may be smaller."""

    block: tuple[int, int]
    weight_dtype: torch.dtype
    scales_dtype: torch.dtype

    resident_parts = ("scales",)

    def layout(self) -> dict[str, Tensor]:
        grid = math.ceil(self.outputs / self.block[0]), math.ceil(self.inputs / self.block[1])
        return {
            "weight": empty(self.outputs, self.inputs, dtype=torch.uint8),  # peft gives adapters a float weight's dtype
            "scales": empty(*grid, dtype=self.scales_dtype),
        }

    def unpack(self, parts: Parts, rows: slice, dtype: torch.dtype) -> Tensor:
        height, width = self.block
        values = parts["weight"][rows].view(self.weight_dtype).float()
        block_of_row = torch.arange(rows.start, rows.stop, device=values.device) // height
        scales = _as_floats(parts["scales"][block_of_row])
        whole = self.inputs // width
        values[:, : whole * width].unflatten(1, (whole, width)).mul_(scales[:, :whole, None])
        if self.inputs % width:
            values[:, whole * width :].mul_(scales[:, whole:])
        return values.to(dtype)


@dataclass(frozen=True)
class Mxfp4(Format):
    """Two E2M1 floats a byte, the low half first, and a power of two for each 32 inputs."""

    def layout(self) -> dict[str, Tensor]:
        return {
            "weight": empty(self.outputs, self.inputs // 2, dtype=torch.uint8),
            "scales": empty(self.outputs, self.inputs // MXFP4_BLOCK, dtype=torch.uint8),
        }

    def unpack(self, parts: Parts, rows: slice, dtype: torch.dtype) -> Tensor:
        codes = parts["weight"][rows]
        pairs = _pair_of_byte(codes.device).index_select(0, codes.flatten().int())
        values = pairs.view(len(codes), -1, MXFP4_BLOCK).mul_(_as_floats(parts["scales"][rows])[..., None])
        return values.flatten(1).to(dtype)


@dataclass(frozen=True)
class Transposed(Format):
    """A matrix that is stored as (inputs, outputs)."""

    stored: Format

    def layout(self) -> dict[str, Tensor]:
        return self.stored.layout()

    def unpack(self, parts: Parts, rows: slice, dtype: torch.dtype) -> Tensor:
        return self.stored.matrix(parts, dtype).T[rows]

    def multiply(self, inputs: Tensor, parts: Parts) -> Tensor:
        return self.stored.multiply_back(inputs, parts)

    def multiply_back(self, gradient: Tensor, parts: Parts) -> Tensor:
        return self.stored.multiply(gradient, parts)


def _as_floats(scales: Tensor) -> Tensor:
    """A byte is a biased exponent."""
    if scales.dtype == torch.uint8:
        return (scales.float() - _E8M0_BIAS).exp2()
    return scales.float()


@cache
def _pair_of_byte(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        magnitudes = torch.tensor(_E2M1_MAGNITUDES, dtype=torch.float32, device=device)
        levels = torch.cat([magnitudes, -magnitudes])
        return torch.cartesian_prod(levels, levels).flip(1)
