"""How a matrix is described to the extension, and the checks that make its addresses safe to pass."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, cached_property
from typing import NamedTuple

import torch
from torch import Tensor

_LEAST_DENSE_INPUTS = 512  # torch is as quick for less. The outputs do not decide, since streaming may cut them.


class Encoding(IntEnum):
    """Numbered as in csrc/kernels.h, like the two below."""

    FLOAT32 = 0
    BFLOAT16 = 1
    INT8 = 2
    INT4 = 3
    FP8 = 4
    W4A8 = 5
    Q8_0 = 6
    Q4_0 = 7
    Q4_K = 8
    Q5_K = 9
    Q6_K = 10


class Scaling(IntEnum):
    UNSCALED = 0
    BFLOAT16_PER_ROW = 1
    FLOAT32_PER_ROW = 2
    FLOAT32_FOR_ALL = 3


class Role(IntEnum):
    WEIGHT = 0
    GROUP_SCALES = 1
    ROW_SCALES = 2
    LEVELS = 3
    UNUSED = 4


FLOAT_ENCODINGS = {torch.float32: Encoding.FLOAT32, torch.bfloat16: Encoding.BFLOAT16}


class Part(NamedTuple):
    """One of the tensors in which a matrix is stored."""

    name: str
    role: Role
    dtype: torch.dtype
    size: int


@dataclass(frozen=True, eq=False)
class NativeFormat:
    encoding: Encoding
    outputs: int
    inputs: int
    parts: tuple[Part, ...]  # in the order of the layer's parameters
    group: int = 0
    rotation: int = 1
    scaling: Scaling = Scaling.UNSCALED
    factor: float = 1.0  # on every row's scale

    @cached_property
    def fields(self) -> tuple[int, int, int, int, int, int, float]:
        return self.encoding, self.outputs, self.inputs, self.group, self.rotation, self.scaling, self.factor

    def addresses(self, tensors: Iterator[Tensor], copies: list[Tensor]) -> list[int]:
        """By role. It takes one tensor for each part, and adds to `copies` those that it had to convert."""
        addresses = [0] * 5
        for _, role, dtype, size in self.parts:
            tensor = next(tensors)
            if tensor.dtype is not dtype or not tensor.is_contiguous():  # a cast of the model changes the scales
                tensor = tensor.to(dtype).contiguous()
                copies.append(tensor)
            addresses[role] = address_of(tensor, size)
        return addresses


def parts_of(layout: Mapping[str, Tensor], **roles: Role) -> tuple[Part, ...]:
    """The tensors of the layout that have a role. The one named "weight" always has."""
    roles["weight"] = Role.WEIGHT
    return tuple(Part(name, roles[name], part.dtype, part.numel()) for name, part in layout.items() if name in roles)


def address_of(tensor: Tensor, size: int) -> int:
    """Of a contiguous tensor that must have this many values."""
    if tensor.is_cpu and tensor.numel() == size:
        return tensor.data_ptr()
    raise RuntimeError(
        f"A layer that runs on the CPU expected {size} values there, but got {tuple(tensor.shape)} on {tensor.device}."
    )


@cache
def dense_format(shape: torch.Size, dtype: torch.dtype) -> NativeFormat | None:
    """For a weight that is not quantised."""
    if dtype not in FLOAT_ENCODINGS or len(shape) != 2 or shape[0] == 0 or shape[1] < _LEAST_DENSE_INPUTS:
        return None
    outputs, inputs = shape
    weight = Part("weight", Role.WEIGHT, dtype, outputs * inputs)
    return NativeFormat(FLOAT_ENCODINGS[dtype], outputs, inputs, (weight,))
