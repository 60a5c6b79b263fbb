"""How a matrix is stored in few bits. docs/quantization.md specifies each layout."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..layers.kernel_choice import Choice
from ..layers.matmul import linear, matmul_dtype
from ..native import library, operations
from ..native.formats import Encoding, NativeFormat, Role, Scaling, parts_of
from . import kernels
from .rounding import round_groups

Parts = Mapping[str, Tensor]  # a layer's stored tensors, by the name of their parameter
TILE = 32  # the outputs that are stored together
NATIVE_ROWS = 64  # for more, unpacking pays for itself
_LARGEST_NATIVE_GROUP = 256  # the sums of a larger one could overflow
_LOW_NIBBLES = 0x0F0F0F0F0F0F0F0F


def empty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


@dataclass(frozen=True)
class Format(ABC):
    """The storage of one (outputs, inputs) matrix, and the matmuls with it."""

    outputs: int
    inputs: int

    stored_names: ClassVar[Mapping[str, str]] = {}  # where a checkpoint's name is not the parameter's
    resident_parts: ClassVar[tuple[str, ...]] = ()  # too small to be worth a read of their own
    block_values: ClassVar[int] = 2**20  # unpacked at a time on a CPU, where a large fresh tensor is slow

    @abstractmethod
    def layout(self) -> dict[str, Tensor]:
        """The parts, on the meta device. One is named "weight"."""

    @abstractmethod
    def unpack(self, parts: Parts, rows: slice, dtype: torch.dtype) -> Tensor:
        """These rows of the matrix. They start at a multiple of `TILE`."""

    def pack(self, weight: Tensor, activation_scales: Tensor | None = None) -> dict[str, Tensor]:
        """`activation_scales` is the root mean square of each input, for a format that calibrates."""
        raise NotImplementedError(f"{type(self).__name__} weights are only read.")

    def matrix(self, parts: Parts, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.unpack(parts, slice(0, self.outputs), dtype)

    def multiply(self, inputs: Tensor, parts: Parts) -> Tensor:
        """(rows, inputs) -> (rows, outputs)"""
        if library.takes(inputs) and inputs.shape[0] <= NATIVE_ROWS and self.native is not None:
            return operations.linear(inputs, self.native, [parts[part.name] for part in self.native.parts])
        return self.multiply_in_torch(inputs, parts)

    @cached_property
    def native(self) -> NativeFormat | None:
        """The same object for equal formats."""
        return _describe_once(self)

    def describe_natively(self) -> NativeFormat | None:
        """None if the native CPU kernel does not know the format."""
        return None

    def multiply_in_torch(self, inputs: Tensor, parts: Parts) -> Tensor:
        return self.multiply_unpacked(inputs, parts)

    def multiply_unpacked(self, inputs: Tensor, parts: Parts) -> Tensor:
        upcast = inputs.to(matmul_dtype(inputs))
        blocks = [linear(upcast, self.unpack(parts, rows, upcast.dtype)) for rows in self.row_blocks(inputs)]
        outputs = blocks[0] if len(blocks) == 1 else torch.cat(blocks, dim=1)
        return outputs.to(inputs.dtype)

    def multiply_back(self, gradient: Tensor, parts: Parts) -> Tensor:
        """The gradient of the inputs of `multiply`."""
        upcast = gradient.to(matmul_dtype(gradient))
        total = upcast.new_zeros(len(upcast), self.inputs)
        for rows in self.row_blocks(gradient):
            total.addmm_(upcast[:, rows], self.unpack(parts, rows, upcast.dtype))
        return total.to(gradient.dtype)

    def row_blocks(self, operand: Tensor) -> Iterator[slice]:
        """The rows to unpack at a time, for a matmul on the operand's device."""
        step = self.outputs
        if operand.is_cpu:
            step = TILE * max(1, self.block_values // (TILE * self.inputs))
        return (slice(start, min(start + step, self.outputs)) for start in range(0, self.outputs, step))


@cache
def _describe_once(format: Format) -> NativeFormat | None:
    return format.describe_natively()


@dataclass(frozen=True)
class Int8(Format):
    """weight * row_scales"""

    resident_parts: ClassVar[tuple[str, ...]] = ("row_scales",)

    def layout(self) -> dict[str, Tensor]:
        return {"weight": empty(self.outputs, self.inputs, dtype=torch.int8), "row_scales": empty(self.outputs)}

    def pack(self, weight: Tensor, activation_scales: Tensor | None = None) -> dict[str, Tensor]:
        scales = (weight.abs().amax(dim=1).float() / 127).clamp_min(1e-30).bfloat16()
        codes = (weight / scales.float()[:, None]).round_().clamp_(-127, 127)
        return {"weight": codes.to(torch.int8).contiguous(), "row_scales": scales}

    def scales(self, parts: Parts) -> Tensor:
        return parts["row_scales"]

    def unpack(self, parts: Parts, rows: slice, dtype: torch.dtype) -> Tensor:
        values = parts["weight"][rows].to(_scaling_dtype(dtype))
        return values.mul_(self.scales(parts)[rows, None]).to(dtype)

    def describe_natively(self) -> NativeFormat | None:
        parts = parts_of(self.layout(), row_scales=Role.ROW_SCALES)
        return NativeFormat(Encoding.INT8, self.outputs, self.inputs, parts, scaling=Scaling.BFLOAT16_PER_ROW)

    def multiply_in_torch(self, inputs: Tensor, parts: Parts) -> Tensor:
        kernel = kernels.fused_kernel(8, inputs, _int8_sample)
        if kernel is None or (inputs.is_cpu and self.inputs % 16):
            return self.multiply_unpacked(inputs, parts)
        return kernel(inputs, parts["weight"], self.scales(parts))

    @staticmethod
    def choose_kernel(rows: int, device: torch.device, dtype: torch.dtype) -> Choice[kernels.Kernel | None]:
        return kernels.choose_matmul(8, rows, device, dtype, _int8_sample)

    @staticmethod
    def multiplies_in_integers(inputs: Tensor) -> bool:
        """Whether `integer_matmul` is the chosen kernel for int8 codes and these (rows, inputs)."""
        return inputs.is_cuda and kernels.uses_integers(8, inputs, _int8_sample)


@dataclass(frozen=True)
class Int4(Format):
    """(code - 8) * scale + centre, with a scale and a centre for each `group` inputs of an output.

    Both sides are padded to a multiple of `TILE`. weight[t, i, j] holds input i of output 32 t + j in its low half, and
    of output 32 t + j + 16 in its high half.
    """

    group: int

    @classmethod
    def fitting_group(cls, inputs: int, wanted: int) -> int:
        return math.gcd(_padded(inputs), wanted)

    def layout(self) -> dict[str, Tensor]:
        outputs, inputs = _padded(self.outputs), _padded(self.inputs)
        return {
            "weight": empty(outputs // TILE, inputs, TILE // 2, dtype=torch.uint8),
            "group_scales": empty(inputs // self.group, outputs, 2),
        }

    def pack(self, weight: Tensor, activation_scales: Tensor | None = None) -> dict[str, Tensor]:
        padded = pad(weight, (0, -self.inputs % TILE, 0, -self.outputs % TILE))
        codes, scales = round_groups(padded.reshape(-1, self.group))
        return self.arrange(codes.view(padded.shape), scales.view(len(padded), -1, 2))

    @staticmethod
    def arrange(codes: Tensor, scales: Tensor) -> dict[str, Tensor]:
        """From (outputs, inputs) codes of 0 to 15, and (outputs, groups, 2) scales and centres."""
        low, high = codes.unflatten(0, (-1, 2, TILE // 2)).unbind(1)
        return {"weight": (low | high << 4).mT.contiguous(), "group_scales": scales.transpose(0, 1).contiguous()}

    def unpack(self, parts: Parts, rows: slice, dtype: torch.dtype) -> Tensor:
        tiles = parts["weight"][rows.start // TILE : _padded(rows.stop) // TILE]
        width = len(tiles) * TILE
        words = tiles.view(torch.int64)  # eight bytes at a time
        copy_dtype = torch.complex128 if tiles.is_cpu else torch.int64  # the widest element is copied fastest
        halves = [(half & _LOW_NIBBLES).view(copy_dtype).transpose(0, 1) for half in (words, words >> 4)]
        codes = torch.cat(halves, dim=2).contiguous().view(torch.uint8)
        del halves  # frees them before the larger floats are made
        values = codes.view(-1, self.group, width).to(_scaling_dtype(dtype)).sub_(8)
        scales = parts["group_scales"][:, None, rows.start : rows.start + width].movedim(-1, 0)
        scale, centre = scales.to(values.dtype, memory_format=torch.contiguous_format, copy=True)
        torch.addcmul(centre, values, scale, out=values)
        unpadded = values.view(-1, width)[: self.inputs, : rows.stop - rows.start]
        return unpadded.to(dtype).T

    def describe_natively(self) -> NativeFormat | None:
        if self.group % TILE or self.group > _LARGEST_NATIVE_GROUP:
            return None
        parts = parts_of(self.layout(), group_scales=Role.GROUP_SCALES)
        return NativeFormat(Encoding.INT4, self.outputs, self.inputs, parts, group=self.group)

    def multiply_in_torch(self, inputs: Tensor, parts: Parts) -> Tensor:
        kernel = kernels.fused_kernel(4, inputs, _int4_sample)
        if kernel is None:
            return self.multiply_unpacked(inputs, parts)
        padded = pad(inputs, (0, -self.inputs % TILE)) if self.inputs % TILE else inputs
        outputs = kernel(padded, parts["weight"], parts["group_scales"])
        return outputs[:, : self.outputs] if self.outputs % TILE else outputs

    @staticmethod
    def choose_kernel(rows: int, device: torch.device, dtype: torch.dtype) -> Choice[kernels.Kernel | None]:
        return kernels.choose_matmul(4, rows, device, dtype, _int4_sample)


def _int8_sample(outputs: int, inputs: int, generator: torch.Generator) -> kernels.Sample:
    device = generator.device
    codes = torch.randint(-127, 128, (outputs, inputs), generator=generator, dtype=torch.int8, device=device)
    scales = torch.rand(outputs, generator=generator, dtype=torch.bfloat16, device=device) / 127
    parts = {"weight": codes, "row_scales": scales}
    return kernels.Sample(codes, scales, partial(Int8(outputs, inputs).multiply_unpacked, parts=parts))


def _int4_sample(outputs: int, inputs: int, generator: torch.Generator) -> kernels.Sample:
    device = generator.device
    format = Int4(outputs, inputs, 64)
    layout = format.layout()
    codes = torch.randint(256, layout["weight"].shape, generator=generator, dtype=torch.uint8, device=device)
    scales = torch.rand(layout["group_scales"].shape, generator=generator, dtype=torch.bfloat16, device=device) / 8
    parts = {"weight": codes, "group_scales": scales}
    return kernels.Sample(codes, scales, partial(format.multiply_unpacked, parts=parts))


def _padded(size: int) -> int:
    return size + -size % TILE


def _scaling_dtype(dtype: torch.dtype) -> torch.dtype:
    """A scale may be too small for float16."""
    return torch.float32 if dtype == torch.float16 else dtype
