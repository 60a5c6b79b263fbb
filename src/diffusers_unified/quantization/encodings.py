"""From the encoding that a single file gives a tensor to a format, and to the places of its parts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from io import FileIO

import torch

from ..checkpoints import encoded
from ..checkpoints.encoded import Encoding, FileTensor
from ..checkpoints.excerpt import IndirectTensor
from ..checkpoints.folder import Tensors
from ..checkpoints.header import CheckpointError, StoredTensor
from ..checkpoints.settings import shown
from ..checkpoints.single_file import SUPPORTED_FORMATS
from .gguf_blocks import BLOCK_TYPES, GgufBlocks
from .row_formats import W4A8, RotatedInt8, RowFormat, ScaledFp8

_FP8_DTYPES = {encoded.FP8_E4M3: torch.float8_e4m3fn, encoded.FP8_E5M2: torch.float8_e5m2}
_ROTATIONS = (1, 4, 16, 64, 256, 1024, 4096)
_SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def make_format(encoding: Encoding, outputs: int, inputs: int, parts: Mapping[str, StoredTensor]) -> RowFormat:
    """Raises a ValueError with what does not fit, to follow the tensor's name."""
    rotation = encoding.rotation
    if rotation not in _ROTATIONS or inputs % rotation:
        raise ValueError(f"has a rotation of {rotation}, which is not a power of 4 that divides its {inputs} inputs")
    if encoding.format == encoded.W4A8:
        if encoding.group % 2 or inputs % encoding.group:
            raise ValueError(f"has groups of {encoding.group}, which do not divide its {inputs} inputs into bytes")
        return W4A8(outputs, inputs, rotation, encoding.group, "weight_codebook" in parts)

    scale_shape: tuple[int, ...] | None = None
    if "weight_scale" in parts:
        scale_shape = () if math.prod(parts["weight_scale"].shape) == 1 else (outputs,)
    if encoding.format == encoded.INT8:
        return RotatedInt8(outputs, inputs, rotation, scale_shape)
    if encoding.format in _FP8_DTYPES:
        return ScaledFp8(outputs, inputs, rotation, scale_shape, _FP8_DTYPES[encoding.format])
    if encoding.format not in BLOCK_TYPES:
        raise ValueError(f"has the type {shown(encoding.format)}, which is not supported")
    if inputs % BLOCK_TYPES[encoding.format].values:
        raise ValueError(f"has {inputs} inputs, which are no whole number of {encoding.format} blocks")
    return GgufBlocks(outputs, inputs, encoding.format)


def has_whole_rows(tensor: FileTensor) -> bool:
    """False for a GGUF tensor whose blocks run on from one row into the next."""
    block = BLOCK_TYPES.get(tensor.encoding.format) if tensor.encoding else None
    return block is None or tensor.shape[-1] % block.values == 0


def packed_parts(name: str, tensor: FileTensor) -> Tensors:
    """The parts of a matrix that stays packed, with the shapes and dtypes of its format."""
    return _fit(name, tensor, *tensor.shape)[1]


def unpacked_on_reading(name: str, tensor: FileTensor) -> StoredTensor:
    """For a tensor that no packed layer can hold, such as a convolution's."""
    if tensor.encoding is None:
        return tensor.stored
    values = math.prod(tensor.shape)
    block = BLOCK_TYPES.get(tensor.encoding.format)
    inputs = block.values if block else math.prod(tensor.shape[1:])
    format, parts = _fit(name, tensor, values // max(inputs, 1), inputs)
    stored = tensor.stored
    return UnpackedTensor(stored.file, stored.offset, torch.float32, tensor.shape, format, tuple(parts.items()))


def _fit(name: str, tensor: FileTensor, outputs: int, inputs: int) -> tuple[RowFormat, Tensors]:
    assert tensor.encoding is not None
    file = tensor.stored.file
    if not outputs * inputs:
        raise CheckpointError(f"{file} is damaged: {shown(name)} is empty. Download it again.")
    try:
        format = make_format(tensor.encoding, outputs, inputs, tensor.parts)
    except ValueError as error:
        raise ValueError(f"In {file}, {shown(name)} {error}. {SUPPORTED_FORMATS}") from None
    parts = {}
    for leaf, wanted in format.layout().items():
        part = tensor.parts[leaf]
        # Only the bytes of a GGUF tensor, or of a convolution, may come in another shape.
        has_shape = leaf == "weight" or _squeezed(part.shape) == _squeezed(wanted.shape)
        has_dtype = part.dtype in _stored_dtypes(format, leaf, wanted.dtype)
        if not has_shape or not has_dtype or math.prod(part.shape) != wanted.numel():
            raise CheckpointError(
                f"{file} is damaged: {shown(name)} is marked as {tensor.encoding.format} of {outputs} x {inputs}, but "
                f"its {leaf} is {str(part.dtype).removeprefix('torch.')} of {part.shape}. Download it again."
            )
        dtype = part.dtype if wanted.is_floating_point() else wanted.dtype
        parts[leaf] = replace(part, dtype=dtype, shape=tuple(wanted.shape))
    return format, parts


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _stored_dtypes(format: RowFormat, leaf: str, held: torch.dtype) -> tuple[torch.dtype, ...]:
    """Those that a file may give a part. Bytes are taken for their bits."""
    if held.is_floating_point:
        return _SCALE_DTYPES
    if isinstance(format, ScaledFp8):
        return held, format.fp8
    if isinstance(format, W4A8):
        return held, (torch.int8 if leaf == "weight" else torch.float8_e4m3fn)
    return (held,)


@dataclass(frozen=True, slots=True)
class UnpackedTensor(IndirectTensor):
    """Its bytes are the float32 values of a packed matrix."""

    format: RowFormat
    parts: tuple[tuple[str, StoredTensor], ...]

    def read_into(self, stream: FileIO, start: int, target: memoryview) -> None:
        row_bytes = self.format.inputs * self.dtype.itemsize
        first, lead = divmod(self.skipped + start, row_bytes)
        stop = first + math.ceil((lead + len(target)) / row_bytes)
        parts = {}
        for name, part in self.parts:
            needed = part.rows(first, stop) if name in self.format.row_parts else part
            parts[name] = needed.read()
        raw = self.format.unpack_all(parts, self.dtype).reshape(-1).view(torch.uint8)
        target[:] = raw[lead : lead + len(target)].numpy().data
