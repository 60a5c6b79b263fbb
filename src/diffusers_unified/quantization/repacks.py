"""The NF4 and INT8 weights of bitsandbytes, read without that library."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ..checkpoints.header import CheckpointError, StoredTensor
from ..native.formats import Encoding, NativeFormat, Role, Scaling, parts_of
from .formats import Format, Int8, Parts, empty

_STATE = "weight.quant_state.bitsandbytes__nf4"
_NESTED_BLOCK = 256


@dataclass(frozen=True)
class BitsAndBytesInt8(Int8):
    """Unlike bitsandbytes, this does not round the activations."""

    has_marker: bool

    resident_parts = ("SCB", "weight_format")

    def layout(self) -> dict[str, Tensor]:
        parts = {"weight": super().layout()["weight"], "SCB": empty(self.outputs, dtype=torch.float32)}
        if self.has_marker:
            parts["weight_format"] = empty(dtype=torch.uint8)
        return parts

    def scales(self, parts: Parts) -> Tensor:
        return parts["SCB"].float() * (1 / 127)

    def describe_natively(self) -> NativeFormat | None:
        parts = parts_of(self.layout(), SCB=Role.ROW_SCALES, weight_format=Role.UNUSED)
        scaling = Scaling.FLOAT32_PER_ROW
        return NativeFormat(Encoding.INT8, self.outputs, self.inputs, parts, scaling=scaling, factor=1 / 127)


@dataclass(frozen=True)
class Nf4(Format):
    """The matrix as one row of codes, high half first. Each `block` has a scale, which may itself be a code."""

    block: int
    offset: float | None  # of the scales, if they are codes
    state_bytes: int

    resident_parts = ("quant_map", "nested_absmax", "nested_quant_map", "quant_state")
    stored_names = {
        "absmax": "weight.absmax",
        "quant_map": "weight.quant_map",
        "nested_absmax": "weight.nested_absmax",
        "nested_quant_map": "weight.nested_quant_map",
        "quant_state": _STATE,
    }

    def layout(self) -> dict[str, Tensor]:
        values = self.outputs * self.inputs
        blocks = math.ceil(values / self.block)
        parts = {
            "weight": empty(math.ceil(values / 2), 1, dtype=torch.uint8),
            "absmax": empty(blocks, dtype=torch.float32 if self.offset is None else torch.uint8),
            "quant_map": empty(16, dtype=torch.float32),
            "quant_state": empty(self.state_bytes, dtype=torch.uint8),
        }
        if self.offset is not None:
            parts["nested_absmax"] = empty(math.ceil(blocks / _NESTED_BLOCK), dtype=torch.float32)
            parts["nested_quant_map"] = empty(256, dtype=torch.float32)
        return parts

    def unpack(self, parts: Parts, rows: slice, dtype: torch.dtype) -> Tensor:
        start = rows.start * self.inputs
        stop = rows.stop * self.inputs
        first = start // self.block
        last = math.ceil(stop / self.block)
        codes = parts["weight"].view(-1)[first * self.block // 2 : last * self.block // 2].int()
        codes = torch.nn.functional.pad(codes, (0, (last - first) * self.block // 2 - len(codes)))
        levels = parts["quant_map"].float()
        pair_of_byte = torch.cartesian_prod(levels, levels)
        values = pair_of_byte.index_select(0, codes).view(-1, self.block)
        values *= self._scales(parts, first, last)[:, None]
        skipped = start - first * self.block
        wanted = values.view(-1)[skipped : skipped + stop - start]
        return wanted.view(-1, self.inputs).to(dtype)

    def _scales(self, parts: Parts, first: int, last: int) -> Tensor:
        scales = parts["absmax"][first:last]
        if self.offset is None:
            return scales
        blocks = torch.arange(first, last, device=scales.device)
        nested = parts["nested_absmax"][blocks // _NESTED_BLOCK]
        return parts["nested_quant_map"].float()[scales.int()] * nested + self.offset


def find_repack(stored: Mapping[str, StoredTensor], module: str, outputs: int, inputs: int) -> Format | None:
    """A file that is not downloaded yet is good only for planning, which needs no more than the shapes."""
    if f"{module}.SCB" in stored:
        marker = stored.get(f"{module}.weight_format")
        if marker and marker.file.exists() and marker.read().any():
            raise ValueError(f"{marker.file} holds bitsandbytes INT8 weights in a GPU's tile order. Save them again.")
        return BitsAndBytesInt8(outputs, inputs, marker is not None)
    state = stored.get(f"{module}.{_STATE}")
    scales = stored.get(f"{module}.weight.absmax")
    if state is None or scales is None:
        return None
    nested = f"{module}.weight.nested_absmax" in stored
    if not state.file.exists():
        values_per_scale = outputs * inputs / max(1, math.prod(scales.shape))
        block = 2 ** math.ceil(math.log2(values_per_scale))
        return Nf4(outputs, inputs, block, 0.0 if nested else None, state.nbytes)
    try:
        values = json.loads(state.read().numpy().tobytes())
        block = values["blocksize"]
        offset = float(values["nested_offset"]) if nested else None
        fits = type(block) is int and block > 0 and block % 2 == 0 and values["shape"] == [outputs, inputs]
        if not fits or (nested and values["nested_blocksize"] != _NESTED_BLOCK):
            raise ValueError(f"{values} does not fit a {outputs} x {inputs} matrix")
    except (ValueError, KeyError, TypeError) as error:
        raise CheckpointError(
            f"{state.file} has a damaged NF4 state for {module}: {error}. Download it again."
        ) from None
    return Nf4(outputs, inputs, block, offset, state.nbytes)
