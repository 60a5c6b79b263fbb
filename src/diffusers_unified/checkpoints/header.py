"""One safetensors file: where its tensors lie, checked against its length."""

import json
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from .settings import shown

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
MAX_AXES = 8
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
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
        if not self.nbytes:
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        raw = torch.empty(self.nbytes, dtype=torch.uint8, device="cpu")
        with self.file.open("rb") as stream:
            stream.seek(self.offset)
            if stream.readinto(raw.numpy().data) != self.nbytes:
                raise CheckpointError(f"{self.file} was cut short while it was being read. Download it again.")
        return raw.view(self.dtype).view(self.shape)


def read_header(file: Path) -> dict[str, StoredTensor]:
    """Raises `CheckpointError` with what is wrong, to follow the file's name."""
    with opened(file) as stream:
        return parse_header(stream, file, file.stat().st_size)


def read_metadata(file: Path) -> dict[str, str]:
    with opened(file) as stream:
        entries, _ = _read_entries(stream, file.stat().st_size)
    metadata = entries.get("__metadata__") or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise _damaged("its metadata are not texts")
    return metadata


def parse_header(stream: BinaryIO, file: Path, file_bytes: int) -> dict[str, StoredTensor]:
    entries, data_start = _read_entries(stream, file_bytes)
    entries.pop("__metadata__", None)
    tensors = {name: _parse_entry(name, entry, file, data_start) for name, entry in entries.items()}
    check_spans(tensors.values(), file_bytes)
    return tensors


def check_spans(tensors: Iterable[StoredTensor], file_bytes: int) -> None:
    spans = [(tensor.offset, tensor.offset + tensor.nbytes) for tensor in tensors]
    occupied = sorted((start, end) for start, end in spans if start < end)
    # Without this check, a small file could name the same bytes again and again, until they fill the memory.
    if any(start < end for (_, end), (start, _) in pairwise(occupied)):
        raise _damaged("two tensors overlap")
    expected = max((end for _, end in spans), default=0)
    if file_bytes < expected:
        raise CheckpointError(f"is truncated: it has {file_bytes:,} of {expected:,} bytes")


def parse_dtype(dtype: str, tensor_name: str) -> torch.dtype:
    if dtype not in DTYPES:
        raise _damaged(f"{shown(tensor_name)} has the dtype {shown(dtype)}")
    return DTYPES[dtype]


@contextmanager
def opened(file: Path) -> Iterator[BinaryIO]:
    """Raises `CheckpointError` with what is wrong, to follow the file's name."""
    try:
        if file.exists() and not file.is_file():  # a pipe would never open
            raise CheckpointError("is not a plain file")
        with file.open("rb") as stream:
            yield stream
    except CheckpointError:
        raise
    except FileNotFoundError:
        raise CheckpointError("is missing") from None
    except OSError as error:
        raise CheckpointError(f"cannot be read ({error.strerror})") from None


def _read_entries(stream: BinaryIO, file_bytes: int) -> tuple[dict[str, object], int]:
    """The header, and where the data start."""
    opening = stream.read(8)
    if opening == b"version ":
        raise CheckpointError("is a Git LFS pointer, not the weights")
    header_bytes = int.from_bytes(opening, "little")
    if header_bytes > MAX_HEADER_BYTES:
        raise CheckpointError(f"is not a safetensors file: its header is over the limit of {MAX_HEADER_BYTES:,} bytes")
    if file_bytes < 8 + header_bytes:
        raise CheckpointError(f"is truncated: it has only {file_bytes:,} bytes")
    try:
        entries = json.loads(stream.read(header_bytes).decode())
    except (ValueError, RecursionError) as error:
        raise _damaged(str(error)) from None
    if not isinstance(entries, dict):
        raise _damaged("it is not a JSON object")
    return entries, 8 + header_bytes


def _parse_entry(name: str, entry: object, file: Path, data_start: int) -> StoredTensor:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [start, end]} if len(shape) <= MAX_AXES:
            known_dtype = parse_dtype(dtype, name)
            if all(type(number) is int and 0 <= number < 2**62 for number in (start, end, *shape)):
                tensor = StoredTensor(file, data_start + start, known_dtype, tuple(shape))
                # torch multiplies the other sides of an empty tensor too.
                if tensor.nbytes == end - start and math.prod(filter(None, shape)) < 2**59:
                    return tensor
    raise _damaged(f"{shown(name)} has no shape and offsets that agree")


def _damaged(reason: str) -> CheckpointError:
    return CheckpointError(f"has a damaged or unsupported header ({reason})")
