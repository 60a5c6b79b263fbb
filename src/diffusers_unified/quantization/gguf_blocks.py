"""GGUF's quantised types. A row is a run of blocks, each with its own scales.

Each function takes (blocks, bytes) and returns the float32 values, in order, in any shape.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..native.formats import Encoding, NativeFormat, parts_of
from .formats import Parts, empty
from .row_formats import RowFormat


def _half(pair: Tensor) -> Tensor:
    """(blocks, 2) bytes -> (blocks, 1, 1). The copy aligns them."""
    return pair.clone(memory_format=torch.contiguous_format).view(torch.float16).float()[:, :, None]


def _fields(data: Tensor, bits: int, run: int, group: int) -> Tensor:
    """(blocks, groups, `group`). Each `run` of bytes gives the lowest field of all its bytes, then the next one."""
    runs = data.contiguous().unflatten(1, (-1, run))
    fields = torch.stack([runs >> shift for shift in range(0, 8, bits)], dim=2)
    return fields.bitwise_and_(2**bits - 1).flatten(1).unflatten(1, (-1, group))


def _q8_0(blocks: Tensor) -> Tensor:
    scale, codes = blocks.split([2, 32], dim=1)
    return codes.view(torch.int8)[:, None].float().mul_(_half(scale))


def _q4_0(blocks: Tensor) -> Tensor:
    scale, codes = blocks.split([2, 16], dim=1)
    return _fields(codes, 4, 16, 32).float().sub_(8).mul_(_half(scale))


def _q4_1(blocks: Tensor) -> Tensor:
    scale, least, codes = blocks.split([2, 2, 16], dim=1)
    return _fields(codes, 4, 16, 32).float().mul_(_half(scale)).add_(_half(least))


def _five_bits(high: Tensor, low: Tensor) -> Tensor:
    return (_fields(low, 4, 16, 32) | _fields(high, 1, 1, 32) << 4).float()


def _q5_0(blocks: Tensor) -> Tensor:
    scale, high, low = blocks.split([2, 4, 16], dim=1)
    return _five_bits(high, low).sub_(16).mul_(_half(scale))


def _q5_1(blocks: Tensor) -> Tensor:
    scale, least, high, low = blocks.split([2, 2, 4, 16], dim=1)
    return _five_bits(high, low).mul_(_half(scale)).add_(_half(least))


def _q2_k(blocks: Tensor) -> Tensor:
    factors, codes, scale, offset = blocks.split([16, 64, 2, 2], dim=1)
    scales = _half(scale) * (factors & 15)[:, :, None]
    offsets = _half(offset) * (factors >> 4)[:, :, None]
    return _fields(codes, 2, 32, 16).float().mul_(scales).sub_(offsets)


def _q3_k(blocks: Tensor) -> Tensor:
    high, low, low_factors, high_factors, scale = blocks.split([32, 64, 8, 4, 2], dim=1)
    factors = _fields(low_factors, 4, 8, 1) | _fields(high_factors, 2, 4, 1) << 4
    codes = _fields(low, 2, 32, 16) | _fields(high, 1, 32, 16) << 2
    return codes.float().sub_(4).mul_(_half(scale) * (factors.float() - 32))


def _with_six_bit_factors(codes: Tensor, head: Tensor) -> Tensor:
    """The last four groups' factors have their top two bits in the spare bits of the first four's."""
    scale, offset, first_scales, first_offsets, last = head.split([2, 2, 4, 4, 4], dim=1)
    scales = torch.cat([first_scales & 63, (last & 15) | (first_scales >> 6) << 4], dim=1)
    offsets = torch.cat([first_offsets & 63, (last >> 4) | (first_offsets >> 6) << 4], dim=1)
    return codes.float().mul_(_half(scale) * scales[:, :, None]).sub_(_half(offset) * offsets[:, :, None])


def _q4_k(blocks: Tensor) -> Tensor:
    head, codes = blocks.split([16, 128], dim=1)
    return _with_six_bit_factors(_fields(codes, 4, 32, 32), head)


def _q5_k(blocks: Tensor) -> Tensor:
    head, high, low = blocks.split([16, 32, 128], dim=1)
    return _with_six_bit_factors(_fields(low, 4, 32, 32) | _fields(high, 1, 32, 32) << 4, head)


def _q6_k(blocks: Tensor) -> Tensor:
    low, high, factors, scale = blocks.split([128, 64, 16, 2], dim=1)
    codes = _fields(low, 4, 64, 16) | _fields(high, 2, 32, 16) << 4
    return codes.float().sub_(32).mul_(_half(scale) * factors.view(torch.int8)[:, :, None])


class BlockType(NamedTuple):
    values: int
    nbytes: int
    unpack: Callable[[Tensor], Tensor]


BLOCK_TYPES = {
    "Q8_0": BlockType(32, 34, _q8_0),
    "Q4_0": BlockType(32, 18, _q4_0),
    "Q4_1": BlockType(32, 20, _q4_1),
    "Q5_0": BlockType(32, 22, _q5_0),
    "Q5_1": BlockType(32, 24, _q5_1),
    "Q2_K": BlockType(256, 84, _q2_k),
    "Q3_K": BlockType(256, 110, _q3_k),
    "Q4_K": BlockType(256, 144, _q4_k),
    "Q5_K": BlockType(256, 176, _q5_k),
    "Q6_K": BlockType(256, 210, _q6_k),
}


@dataclass(frozen=True)
class GgufBlocks(RowFormat):
    type_name: str

    def layout(self) -> dict[str, Tensor]:
        block = BLOCK_TYPES[self.type_name]
        return {"weight": empty(self.outputs, self.inputs // block.values * block.nbytes, dtype=torch.uint8)}

    def describe_natively(self) -> NativeFormat | None:
        if self.type_name not in Encoding.__members__:
            return None
        return NativeFormat(Encoding[self.type_name], self.outputs, self.inputs, parts_of(self.layout()))

    def unpack(self, parts: Parts, rows: slice, dtype: torch.dtype) -> Tensor:
        if self.unpacks_natively(parts):
            return self.unpack_natively(parts, rows, dtype)
        block = BLOCK_TYPES[self.type_name]
        values = block.unpack(parts["weight"][rows].reshape(-1, block.nbytes))
        return values.reshape(-1, self.inputs).to(dtype)
