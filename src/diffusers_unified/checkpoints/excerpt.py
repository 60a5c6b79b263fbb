"""Some rows or columns of a stored tensor, which are read without the others."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from io import FileIO
from typing import Self

import torch
from torch import Tensor

from .header import CheckpointError, StoredTensor

ByteRange = tuple[int, int]  # an offset and a size


@dataclass(frozen=True, slots=True)
class IndirectTensor(StoredTensor):
    """Its bytes are not one range of the file. They are those that `read_into` makes, less the first `skipped`."""

    skipped: int = field(default=0, kw_only=True)

    def rows(self, start: int, stop: int) -> Self:
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        return replace(self, skipped=self.skipped + start * row_bytes, shape=(stop - start, *self.shape[1:]))

    def read(self) -> Tensor:
        raw = torch.empty(self.nbytes, dtype=torch.uint8, device="cpu")
        try:
            with FileIO(self.file) as stream:
                self.read_into(stream, 0, raw.numpy().data)
        except EOFError:
            raise CheckpointError(f"{self.file} was cut short while it was being read. Download it again.") from None
        return raw.view(self.dtype).view(self.shape)

    def read_into(self, stream: FileIO, start: int, target: memoryview) -> None:
        """Fill `target` with the bytes from `start` on."""
        raise NotImplementedError


@dataclass(frozen=True, slots=True)
class Excerpt(IndirectTensor):
    """Its bytes are the `byte_ranges` of each `period` of the file from `offset` on."""

    period: int
    byte_ranges: tuple[ByteRange, ...]

    def read_into(self, stream: FileIO, start: int, target: memoryview) -> None:
        done = 0
        for offset, size in self._file_ranges(start):
            stream.seek(offset)
            end = min(done + size, len(target))
            while done < end:
                count = stream.readinto(target[done:end])
                if not count:
                    raise EOFError("it has been truncated")
                done += count
            if done == len(target):
                return

    def _file_ranges(self, start: int) -> Iterator[ByteRange]:
        bytes_per_period = sum(size for _, size in self.byte_ranges)
        periods, skip = divmod(self.skipped + start, bytes_per_period)
        while True:
            for offset, size in self.byte_ranges:
                if skip < size:
                    yield self.offset + periods * self.period + offset + skip, size - skip
                skip = max(0, skip - size)
            periods += 1


def excerpt(stored: StoredTensor, axis: int, spans: Sequence[range]) -> StoredTensor:
    """Those indexes of one axis, one span after another."""
    joined: list[range] = []
    for span in spans:
        if joined and joined[-1].stop == span.start:
            joined[-1] = range(joined[-1].start, span.stop)
        else:
            joined.append(span)
    if axis == 0 and len(joined) == 1:
        return stored.rows(joined[0].start, joined[0].stop)
    if isinstance(stored, IndirectTensor):
        raise ValueError(f"{stored.file} has packed weights that tensor ranks cannot share. Use sequence parallel.")
    step = math.prod(stored.shape[axis + 1 :]) * stored.dtype.itemsize
    length = sum(len(span) for span in joined)
    shape = (*stored.shape[:axis], length, *stored.shape[axis + 1 :])
    period = stored.shape[axis] * step
    byte_ranges = tuple((span.start * step, len(span) * step) for span in joined)
    return Excerpt(stored.file, stored.offset, stored.dtype, shape, period, byte_ranges)
