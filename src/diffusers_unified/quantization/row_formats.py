"""The formats of ComfyUI's and SenseNova's single files: scaled fp8, rotated int8 and W4A8."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from ..layers.matmul import linear, matmul_dtype
from ..native import library, operations
from ..native.formats import Encoding, NativeFormat, Role, Scaling, parts_of
from .formats import Format, Int8, Parts, empty


@dataclass(frozen=True)
class RowFormat(Format):
    """Any rows can be unpacked without the others, so it can also hold an embedding."""

    block_values = 2**19  # unpacking takes several temporary tensors

    @property
    def row_parts(self) -> tuple[str, ...]:
        """The parts that have an entry for each row. All rows share the others."""
        return ("weight",)

    def unpack_all(self, parts: Parts, dtype: torch.dtype) -> Tensor:
        """For parts that hold only some of the rows."""
        return self.unpack(parts, slice(0, len(parts["weight"])), dtype)

    def unpacks_natively(self, parts: Parts) -> bool:
        return library.runs_beside(parts["weight"]) and self.native is not None

    def unpack_natively(self, parts: Parts, rows: slice, dtype: torch.dtype) -> Tensor:
        """The rows before their scales and rotation."""
        native = replace(self, outputs=len(parts["weight"])).describe_natively()  # an embedding gives only some rows
        assert native is not None
        return operations.unpack(native, [parts[part.name] for part in native.parts], rows, dtype)


@dataclass(frozen=True)
class ScaledCodes(RowFormat):
    """rotate(codes * scale). The rotation is its own inverse, so a matmul rotates its inputs instead."""

    rotation: int

    @abstractmethod
    def codes(self, parts: Parts, rows: slice, dtype: torch.dtype) -> Tensor:
        """Every float dtype holds them exactly."""

    @abstractmethod
    def scales(self, parts: Parts) -> Tensor:
        """One for each row."""

    def unpack(self, parts: Parts, rows: slice, dtype: torch.dtype) -> Tensor:
        return rotate(self._scaled(parts, rows), self.rotation).to(dtype)

    def multiply_in_torch(self, inputs: Tensor, parts: Parts) -> Tensor:
        dtype = matmul_dtype(inputs)
        rotated = rotate(inputs, self.rotation).to(dtype)
        blocks = []
        for rows in self.row_blocks(inputs):
            if dtype == torch.float16:  # a sum of unscaled codes would overflow
                blocks.append(linear(rotated, self._scaled(parts, rows).to(dtype)))
            else:
                blocks.append(linear(rotated, self.codes(parts, rows, dtype)) * self.scales(parts)[rows])
        return torch.cat(blocks, dim=1).to(inputs.dtype)

    def _scaled(self, parts: Parts, rows: slice) -> Tensor:
        return self.codes(parts, rows, torch.float32).mul_(self.scales(parts)[rows, None])


@dataclass(frozen=True)
class ByteCodes(ScaledCodes):
    """A byte for each value."""

    scale_shape: tuple[int, ...] | None  # (outputs,), () for one scale, or None for a mere cast

    @property
    def row_parts(self) -> tuple[str, ...]:
        return ("weight", "weight_scale") if self.scale_shape else ("weight",)

    def scales(self, parts: Parts) -> Tensor:
        weight = parts["weight"]
        if self.scale_shape is None:
            return torch.ones(len(weight), device=weight.device)
        return parts["weight_scale"].float().expand(len(weight))

    def _describe(self, encoding: Encoding) -> NativeFormat:
        scalings: dict[tuple[int, ...] | None, Scaling] = {None: Scaling.UNSCALED, (): Scaling.FLOAT32_FOR_ALL}
        scaling = scalings.get(self.scale_shape, Scaling.FLOAT32_PER_ROW)
        parts = parts_of(self.layout(), weight_scale=Role.ROW_SCALES)
        return NativeFormat(encoding, self.outputs, self.inputs, parts, rotation=self.rotation, scaling=scaling)

    def _layout(self, dtype: torch.dtype) -> dict[str, Tensor]:
        parts = {"weight": empty(self.outputs, self.inputs, dtype=dtype)}
        if self.scale_shape is not None:
            parts["weight_scale"] = empty(*self.scale_shape, dtype=torch.float32)
        return parts


@dataclass(frozen=True)
class RotatedInt8(ByteCodes):
    """Once its inputs are rotated, it has the kernels of `Int8`."""

    def layout(self) -> dict[str, Tensor]:
        return self._layout(torch.int8)

    def codes(self, parts: Parts, rows: slice, dtype: torch.dtype) -> Tensor:
        return parts["weight"][rows].to(dtype)

    def describe_natively(self) -> NativeFormat | None:
        return self._describe(Encoding.INT8)

    def multiply_in_torch(self, inputs: Tensor, parts: Parts) -> Tensor:
        rotated = rotate(inputs, self.rotation).to(inputs.dtype)
        int8_parts = {"weight": parts["weight"], "row_scales": self.scales(parts).contiguous()}
        return Int8(self.outputs, self.inputs).multiply_in_torch(rotated, int8_parts)


@dataclass(frozen=True)
class ScaledFp8(ByteCodes):
    """The weight holds the bits as bytes, which a cast of the model leaves alone."""

    fp8: torch.dtype

    def layout(self) -> dict[str, Tensor]:
        return self._layout(torch.uint8)

    def describe_natively(self) -> NativeFormat | None:
        return self._describe(Encoding.FP8) if self.fp8 == torch.float8_e4m3fn else None

    def codes(self, parts: Parts, rows: slice, dtype: torch.dtype) -> Tensor:
        if self.unpacks_natively(parts):
            return self.unpack_natively(parts, rows, dtype)
        bits = parts["weight"][rows]
        if not bits.is_cpu:
            return bits.view(self.fp8).to(dtype)
        # On a CPU, a look-up is several times quicker than torch's conversion.
        values = _all_values(self.fp8, bits.device)
        return values.index_select(0, bits.int().view(-1)).view(bits.shape).to(dtype)


@dataclass(frozen=True)
class W4A8(ScaledCodes):
    """An int8 code is round(level * the group's fp8 scale). A byte has the levels of two inputs, the first one low."""

    group: int
    has_codebook: bool

    resident_parts = ("weight_codebook",)

    @property
    def row_parts(self) -> tuple[str, ...]:
        return "weight", "weight_s_rel", "weight_s_channel"

    def layout(self) -> dict[str, Tensor]:
        parts = {
            "weight": empty(self.outputs, self.inputs // 2, dtype=torch.uint8),
            "weight_s_rel": empty(self.outputs, self.inputs // self.group, dtype=torch.uint8),
            "weight_s_channel": empty(self.outputs, dtype=torch.float32),
        }
        if self.has_codebook:
            parts["weight_codebook"] = empty(16, dtype=torch.float32)
        return parts

    def scales(self, parts: Parts) -> Tensor:
        return parts["weight_s_channel"]

    def describe_natively(self) -> NativeFormat | None:
        if self.group != 16:
            return None
        roles = {"weight_s_rel": Role.GROUP_SCALES, "weight_s_channel": Role.ROW_SCALES, "weight_codebook": Role.LEVELS}
        parts = parts_of(self.layout(), **roles)
        scaling = Scaling.FLOAT32_PER_ROW
        return NativeFormat(Encoding.W4A8, self.outputs, self.inputs, parts, rotation=self.rotation, scaling=scaling)

    def multiply_in_torch(self, inputs: Tensor, parts: Parts) -> Tensor:
        if not self.unpacks_natively(parts):
            parts = {**parts, "pairs": self._pairs(parts, matmul_dtype(inputs))}  # once for all blocks of rows
        return super().multiply_in_torch(inputs, parts)

    def codes(self, parts: Parts, rows: slice, dtype: torch.dtype) -> Tensor:
        if self.unpacks_natively(parts):
            return self.unpack_natively(parts, rows, dtype)
        pairs = parts.get("pairs")
        if pairs is None or pairs.dtype != dtype:
            pairs = self._pairs(parts, dtype)
        packed = parts["weight"][rows]
        indexes = packed.int()
        indexes.add_(self._scale_bits_by_byte(parts["weight_s_rel"][rows]), alpha=256)
        # One word holds a pair, and torch has a quick look-up for float32.
        words = pairs.view(torch.int64 if dtype == torch.float32 else torch.float32).view(-1)
        return words.index_select(0, indexes.view(-1)).view(dtype).view(len(packed), self.inputs)

    def _scale_bits_by_byte(self, bits: Tensor) -> Tensor:
        if self.group == 16:  # the usual size, for which one multiplication repeats a byte eight times
            return (bits.long() * 0x0101010101010101).view(torch.uint8).int()
        return bits.int().repeat_interleave(self.group // 2, dim=1)

    def _pairs(self, parts: Parts, dtype: torch.dtype) -> Tensor:
        """(scale's bits, byte, 2): the codes for every case, as one look-up is far quicker than the arithmetic."""
        device = parts["weight"].device
        levels = parts["weight_codebook"].float() if self.has_codebook else torch.arange(-8.0, 8.0, device=device)
        scales = _all_values(torch.float8_e4m3fn, device)
        codes = (scales[:, None] * levels).round_().clamp_(-127, 127).to(dtype)
        low, high = torch.broadcast_tensors(codes[:, None, :], codes[:, :, None])
        return torch.stack([low, high], dim=-1).view(256, 256, 2)


def _all_values(fp8: torch.dtype, device: torch.device) -> Tensor:
    return torch.arange(256, dtype=torch.uint8, device=device).view(fp8).float()


def rotate(values: Tensor, size: int) -> Tensor:
    """Multiply each run of `size` values of the last axis by the rotation, in float32. A size of 1 changes nothing."""
    if size == 1:
        return values
    runs = values.float().unflatten(-1, (-1, size))
    return (runs @ _rotation_matrix(size, values.device)).flatten(-2)


@torch.compiler.assume_constant_result
def _rotation_matrix(size: int, device: torch.device) -> Tensor:
    return _regular_hadamard(size, device)


@cache
def _regular_hadamard(size: int, device: torch.device) -> Tensor:
    """A Kronecker power of the 4 x 4 matrix with -1 on its anti-diagonal. It is not Sylvester's."""
    with torch.inference_mode(False):
        base = 0.5 - torch.eye(4, dtype=torch.float32, device=device).flip(0)
        matrix = base
        while len(matrix) < size:
            matrix = torch.kron(matrix, base)
    return matrix
