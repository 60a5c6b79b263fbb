"""One safetensors file: where its tensors lie, checked against its length."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


class CheckpointError(OSError):
    """The files of a checkpoint are missing or damaged."""


@dataclass(frozen=True, slots=True)
class StoredTensor:
    file: Path
    offset: int  # from the start of the file
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def rows(self, start: int, stop: int) -> "StoredTensor":
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        return replace(self, offset=self.offset + start * row_bytes, shape=(stop - start, *self.shape[1:]))

    def read(self) -> Tensor:
        """Read rather than mapped: mapped pages count as memory in use, and a mapped file that shrinks is a crash."""
        raw = torch.empty(self.nbytes, dtype=torch.uint8, device="cpu")
        with self.file.open("rb") as stream:
            stream.seek(self.offset)
            if stream.readinto(raw.numpy().data) != self.nbytes:
                raise CheckpointError(f"{self.file} was cut short while it was being read. Download it again.")
        return raw.view(self.dtype).view(self.shape)


def read_header(file: Path) -> dict[str, StoredTensor]:
    """Raises `CheckpointError` with what is wrong, to follow the file's name."""
    try:
        with file.open("rb") as stream:
            return parse_header(stream, file, file.stat().st_size)
    except FileNotFoundError:
        raise CheckpointError("is missing") from None
    except (PermissionError, IsADirectoryError) as error:
        raise CheckpointError(f"cannot be read ({error.strerror})") from None


def parse_header(stream: BinaryIO, file: Path, file_bytes: int) -> dict[str, StoredTensor]:
    opening = stream.read(8)
    if opening == b"version ":
        raise CheckpointError("is a Git LFS pointer, not the weights")
    header_bytes = int.from_bytes(opening, "little")
    if header_bytes > MAX_HEADER_BYTES:
        raise CheckpointError("is not a safetensors file")
    data_start = 8 + header_bytes
    if file_bytes < data_start:
        raise CheckpointError(f"is truncated: it has only {file_bytes:,} bytes")
    try:
        entries = json.loads(stream.read(header_bytes)).items()
        tensors = {name: _entry(entry, file, data_start) for name, entry in entries if name != "__metadata__"}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"has a damaged or unsupported header ({error})") from None
    expected = max((tensor.offset + tensor.nbytes for tensor in tensors.values()), default=data_start)
    if file_bytes < expected:
        raise CheckpointError(f"is truncated: it has {file_bytes:,} of {expected:,} bytes")
    return tensors


def _entry(entry: dict[str, Any], file: Path, data_start: int) -> StoredTensor:
    start, end = entry["data_offsets"]
    if not all(type(number) is int and number >= 0 for number in (start, end, *entry["shape"])):
        raise ValueError("a shape or offset is not a whole number")
    tensor = StoredTensor(file, data_start + start, DTYPES[entry["dtype"]], tuple(entry["shape"]))
    if tensor.nbytes != end - start:
        raise ValueError("a tensor's shape does not match its length")
    return tensor
