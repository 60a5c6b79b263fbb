"""Tensors that no file holds as they are: each is put together from stored ones whenever it is read."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from .header import StoredTensor

Combine = Callable[[Sequence[Tensor]], Tensor]


@dataclass(frozen=True, slots=True)
class DerivedTensor(StoredTensor):
    """Its `file` and `offset` are those of its first source."""

    sources: tuple[StoredTensor, ...]
    combine: Combine
    by_row: bool  # each of its rows follows from the same row of the sources

    def rows(self, start: int, stop: int) -> StoredTensor:
        shape = (stop - start, *self.shape[1:])
        if self.by_row:
            return replace(self, shape=shape, sources=tuple(source.rows(start, stop) for source in self.sources))
        return derive((self,), partial(_take_rows, start, stop), shape)

    def read(self) -> Tensor:
        return self.assemble(lambda source: source.read())

    def assemble(self, read: Callable[[StoredTensor], Tensor]) -> Tensor:
        return self.combine([read(source) for source in self.sources]).reshape(self.shape)


@dataclass(frozen=True, slots=True)
class JoinedTensor(DerivedTensor):
    """The rows of its sources, one source after another."""

    def rows(self, start: int, stop: int) -> StoredTensor:
        parts = []
        first = 0
        for source in self.sources:
            last = first + source.shape[0]
            if start < last and first < stop:
                parts.append(source.rows(max(start, first) - first, min(stop, last) - first))
            first = last
        return join_rows(parts)


def derive(
    sources: Sequence[StoredTensor], combine: Combine, shape: Sequence[int], by_row: bool = False
) -> DerivedTensor:
    first = sources[0]
    return DerivedTensor(first.file, first.offset, first.dtype, tuple(shape), tuple(sources), combine, by_row)


def join_rows(parts: Sequence[StoredTensor]) -> StoredTensor:
    first = parts[0]
    if len(parts) == 1:
        return first
    shape = (sum(part.shape[0] for part in parts), *first.shape[1:])
    return JoinedTensor(first.file, first.offset, first.dtype, shape, tuple(parts), _concatenate, False)


def stored_sources(tensor: StoredTensor) -> Iterator[StoredTensor]:
    """The ranges of files that it is read from."""
    if not isinstance(tensor, DerivedTensor):
        yield tensor
        return
    for source in tensor.sources:
        yield from stored_sources(source)


def _concatenate(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(tensors))


def _take_rows(start: int, stop: int, tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0][start:stop]
