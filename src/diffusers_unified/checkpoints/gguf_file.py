"""Where the tensors of a GGUF file lie. Errors say what is wrong, to follow the file's name."""

import math
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGUFReader, ReaderTensor
from numpy.typing import DTypeLike, NDArray

from .encoded import Encoding, FileTensor, FileTensors
from .header import MAX_AXES, MAX_HEADER_BYTES, CheckpointError, StoredTensor, check_spans
from .marks import UnsupportedFile
from .settings import shown

_MOST_VALUES = 60_000  # in a header: a tensor takes six, and our largest model has about 5,000
_PLAIN_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_TRUE_SHAPE = "comfy.gguf.orig_shape."
_ByteOrder = Literal["I", "S", "<"] | None


class _BoundedReader(GGUFReader):
    """The package trusts every count in a header, so one damaged byte could have it fill the memory."""

    values_read = 0

    def _get(self, offset: int, dtype: DTypeLike, count: int = 1, override_order: _ByteOrder = None) -> NDArray[Any]:
        end = int(offset) + np.dtype(dtype).itemsize * int(count)
        if not hasattr(self, "data_offset"):  # it is set where the header ends
            self.values_read += 1
            if end > MAX_HEADER_BYTES:
                raise _damaged(f"it is over the limit of {MAX_HEADER_BYTES:,} bytes")
            if self.values_read > _MOST_VALUES:
                raise UnsupportedFile(
                    f"has over {_MOST_VALUES:,} values in its header: it is a language model for llama.cpp, or damaged"
                )
        if end > len(self.data):
            raise CheckpointError(f"is truncated: it has {len(self.data):,} of at least {end:,} bytes")
        return super()._get(offset, dtype, count, override_order)


def read_gguf(file: Path) -> FileTensors:
    """A quantised tensor's bytes keep its shape, but for the last axis, along which the blocks run."""
    try:
        with np.errstate(all="raise"):
            reader = _BoundedReader(file)
    except UnsupportedFile:
        raise
    except (ValueError, LookupError, ArithmeticError, TypeError, RecursionError) as error:
        raise _damaged(shown(str(error))) from None
    if reader.endianess.name != "LITTLE":
        raise UnsupportedFile("is a big-endian GGUF file, which is not supported")
    tensors = {tensor.name: _locate(file, tensor, _shape(reader, tensor)) for tensor in reader.tensors}
    check_spans([tensor.stored for tensor in tensors.values()], len(reader.data))
    return tensors


def _shape(reader: GGUFReader, tensor: ReaderTensor) -> tuple[int, ...]:
    listed = tensor.shape.tolist()[::-1]
    field = reader.get_field(_TRUE_SHAPE + tensor.name)
    try:
        shape = listed if field is None else field.contents()
    except (ValueError, LookupError):
        shape = None
    is_shape = isinstance(shape, list) and len(shape) <= MAX_AXES and all(type(n) is int and n > 0 for n in shape)
    if not is_shape or math.prod(shape) != math.prod(listed) or math.prod(shape) != tensor.n_elements:
        raise _damaged(f"{shown(tensor.name)} has the shape {shown(shape)} for {tensor.n_elements:,} values")
    return tuple(shape)


def _locate(file: Path, tensor: ReaderTensor, shape: tuple[int, ...]) -> FileTensor:
    type_name = tensor.tensor_type.name
    if type_name in _PLAIN_DTYPES:
        return FileTensor.plain(StoredTensor(file, tensor.data_offset, _PLAIN_DTYPES[type_name], shape))
    block, block_bytes = GGML_QUANT_SIZES[tensor.tensor_type]
    byte_shape: tuple[int, ...] = (tensor.n_bytes,)
    if shape and shape[-1] % block == 0:
        byte_shape = (*shape[:-1], shape[-1] // block * block_bytes)
    stored = StoredTensor(file, tensor.data_offset, torch.uint8, byte_shape)
    return FileTensor(shape, {"weight": stored}, Encoding(type_name))


def _damaged(reason: str) -> CheckpointError:
    return CheckpointError(f"has a damaged or unsupported GGUF header ({reason})")
