"""Read weights from a checkpoint into memory that the caller provides."""

import errno
import logging
import os
import sys
import threading
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

import torch
from torch import Tensor

from ..checkpoints.derived import DerivedTensor
from ..checkpoints.excerpt import IndirectTensor
from ..checkpoints.header import CheckpointError, StoredTensor
from .host_memory import host_bytes
from .pool import Buffer, Region
from .units import Unit, Weight

logger = logging.getLogger(__name__)

PAGE = 4096  # direct reads must start, end and land on multiples of it
_TENSOR_ALIGNMENT = 256
_SAMPLES = 32


def _open_for_reading(file: Path, direct: bool) -> FileIO:
    """A direct read goes around the page cache, where the system has a way."""
    if direct and sys.platform == "darwin":
        import fcntl

        stream = FileIO(file)
        with suppress(OSError):  # from a file system that always caches
            fcntl.fcntl(stream.fileno(), fcntl.F_NOCACHE, 1)
        return stream
    direct_flag = getattr(os, "O_DIRECT", 0) if direct else 0
    return FileIO(file, opener=lambda path, flags: os.open(path, flags | direct_flag))


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@dataclass(frozen=True)
class BufferLayout:
    """Where a unit's weights lie in a buffer. A direct read brings the whole pages around each."""

    direct: bool

    def span(self, size: int) -> int:
        return _round_up(size, PAGE) + PAGE if self.direct else _round_up(size, _TENSOR_ALIGNMENT)

    def size(self, unit: Unit) -> int:
        return sum(self.span(weight.nbytes) for weight in unit.weights)

    def regions(self, unit: Unit) -> list[Region]:
        """In a device's buffer, where each weight is aligned."""
        regions = []
        start = 0
        for weight in unit.weights:
            regions.append(_region(weight, start))
            start += self.span(weight.nbytes)
        return regions

    def lead(self, stored: StoredTensor, start: int) -> int:
        """How many bytes a read brings before the byte `start` of the tensor."""
        return (stored.offset + start) % PAGE if self.direct and not isinstance(stored, IndirectTensor) else 0


def _region(weight: Weight, start: int) -> Region:
    return Region(start, start + weight.nbytes, weight.dtype, weight.stored.shape)


def lands_in_place(weight: Weight) -> bool:
    """Whether the file's bytes can be used where they land. If not, they pass through a staging buffer."""
    if isinstance(weight.stored, DerivedTensor):
        return False
    return weight.stored.dtype == weight.dtype and weight.stored.offset % weight.dtype.itemsize == 0


def _adjoining(weights: Sequence[Weight]) -> list[tuple[list[int], int]]:
    """The indexes of the weights that one read can bring, and its size. A read costs more than its bytes."""
    runs: list[tuple[list[int], int]] = []
    end = None  # the file and offset at which a weight would continue the last run

    def position(index: int) -> tuple[Path, int]:
        return weights[index].stored.file, weights[index].stored.offset

    for index in sorted(range(len(weights)), key=position):
        weight = weights[index]
        can_join = lands_in_place(weight) and not isinstance(weight.stored, IndirectTensor)
        if can_join and end == position(index):
            run, size = runs[-1]
            runs[-1] = ([*run, index], size + weight.nbytes)
        else:
            runs.append(([index], weight.nbytes))
        if can_join and weight.nbytes % _TENSOR_ALIGNMENT == 0:
            end = (weight.stored.file, weight.stored.offset + weight.nbytes)
        else:
            end = None
    return runs


@dataclass(frozen=True, slots=True)
class UnitLayout:
    """How a unit gets into a buffer. It is worked out once, as Python is slow after a matmul empties the caches."""

    size: int  # of the buffer
    stored_bytes: int
    reads: Sequence[tuple[StoredTensor, int, int]]  # the first tensor, the bytes from there on, and where they go
    conversions: Sequence[tuple[StoredTensor, int]]  # a tensor that passes through staging, and its weight's index
    on_host: Sequence[Region]
    on_device: Sequence[Region]

    @classmethod
    def of(cls, unit: Unit, layout: BufferLayout) -> "UnitLayout":
        reads = []
        conversions = []
        regions = {}
        start = 0
        for run, size in _adjoining(unit.weights):
            first = unit.weights[run[0]]
            origin = start - first.stored.offset  # turns an offset in the file into one in the buffer
            if lands_in_place(first):
                reads.append((first.stored, size, start))
                origin += layout.lead(first.stored, 0)
            else:
                conversions.append((first.stored, run[0]))
            for index in run:
                regions[index] = _region(unit.weights[index], origin + unit.weights[index].stored.offset)
            start += layout.span(size)
        stored_bytes = sum(weight.stored.nbytes for weight in unit.weights)
        on_host = [regions[index] for index in range(len(regions))]
        return cls(layout.size(unit), stored_bytes, reads, conversions, on_host, layout.regions(unit))


@dataclass(frozen=True)
class _Fingerprint:
    """Tells a file from a fine-tuned one of the same length that is saved over it."""

    stamp: tuple[int, ...]
    content: tuple[int, ...]  # the length, and checksums of samples

    @staticmethod
    def stamp_of(status: os.stat_result) -> tuple[int, ...]:
        return status.st_size, status.st_mtime_ns, status.st_ino

    @classmethod
    def of(cls, file: Path) -> "_Fingerprint":
        with FileIO(file) as stream:
            status = os.fstat(stream.fileno())
            content = [status.st_size]
            for sample in range(_SAMPLES):
                stream.seek(status.st_size * sample // _SAMPLES)
                content.append(zlib.crc32(stream.read(PAGE)))
        return cls(cls.stamp_of(status), tuple(content))


class Reader:
    """Any thread may read. A file is open only during a read, so one that is deleted or changed is noticed."""

    def __init__(self, files: Iterable[Path], layout: BufferLayout, staging_bytes: int) -> None:
        self.layout = layout
        self.staging_bytes = staging_bytes
        self._fingerprints = {file: _Fingerprint.of(file) for file in set(files)}
        self._direct = layout.direct
        self._thread_local = threading.local()
        self._unit_layouts: dict[Unit, UnitLayout] = {}

    def layout_of(self, unit: Unit) -> UnitLayout:
        if unit not in self._unit_layouts:
            self._unit_layouts[unit] = UnitLayout.of(unit, self.layout)
        return self._unit_layouts[unit]

    def fill(self, unit: Unit, buffer: Buffer) -> list[Tensor]:
        """The unit's weights, as views of `buffer`."""
        layout = self.layout_of(unit)
        for stored, size, start in layout.reads:
            self._read(stored, 0, size, buffer.memory[start:])
        weights = buffer.views(layout.on_host)
        for stored, index in layout.conversions:
            self.copy(stored, weights[index])
        return weights

    def copy(self, stored: StoredTensor, target: Tensor) -> Tensor:
        """Into a contiguous tensor of any dtype on any device, a chunk at a time."""
        if isinstance(stored, DerivedTensor):
            return target.copy_(stored.assemble(self._read_source).reshape(target.shape))
        if not hasattr(self._thread_local, "staging"):
            self._thread_local.staging = host_bytes(self.layout.span(self.staging_bytes))
        staging = self._thread_local.staging
        flat = target.view(-1)
        itemsize = stored.dtype.itemsize
        for start in range(0, stored.nbytes, self.staging_bytes):
            size = min(self.staging_bytes, stored.nbytes - start)
            lead = self._read(stored, start, size, staging.numpy().data)
            raw = staging[lead : lead + size]
            if raw.storage_offset() % itemsize:  # a view in a wider dtype must be aligned
                raw = raw.clone()
            values = raw.view(stored.dtype)
            first = start // itemsize
            flat[first : first + len(values)].copy_(values)
        return target

    def _read_source(self, stored: StoredTensor) -> Tensor:
        if stored.file not in self._fingerprints:  # a derived tensor names only the file of its first source
            try:
                self._fingerprints[stored.file] = _Fingerprint.of(stored.file)
            except OSError as error:
                raise _unreadable(stored.file, error) from None
        return self.copy(stored, torch.empty(stored.shape, dtype=stored.dtype, device="cpu"))

    def _read(self, stored: StoredTensor, start: int, size: int, region: memoryview) -> int:
        """Read those bytes of `stored` into `region`, and return where in it they begin."""
        lead = self.layout.lead(stored, start)
        try:
            if isinstance(stored, IndirectTensor):  # in short ranges, which direct reads would widen to whole pages
                with _open_for_reading(stored.file, direct=False) as stream:
                    self._check_unchanged(stored.file, stream)
                    stored.read_into(stream, start, region[:size])
            else:
                self._read_range(stored.file, stored.offset + start - lead, lead + size, region)
        except (OSError, EOFError) as error:
            raise _unreadable(stored.file, error) from None
        return lead

    def _read_range(self, file: Path, offset: int, size: int, region: memoryview) -> None:
        target = region[: _round_up(size, PAGE) if self.layout.direct else size]
        direct = self._direct
        try:
            with _open_for_reading(file, direct) as stream:
                self._check_unchanged(file, stream)
                stream.seek(offset)
                done = 0
                while done < size:
                    count = stream.readinto(target[done:])
                    if not count:
                        raise EOFError("it has been truncated")
                    done += count
        except OSError as error:
            if error.errno != errno.EINVAL or not direct:
                raise
            logger.info("%s cannot be read directly, so reads go through the page cache.", file)
            self._direct = False  # tmpfs and some network mounts refuse direct reads
            self._read_range(file, offset, size, region)

    def _check_unchanged(self, file: Path, stream: FileIO) -> None:
        known = self._fingerprints[file]
        if _Fingerprint.stamp_of(os.fstat(stream.fileno())) != known.stamp:
            now = _Fingerprint.of(file)
            if now.content != known.content:
                raise EOFError("it has been truncated or changed since the model was loaded")
            self._fingerprints[file] = now  # the same file, put back


def _unreadable(file: Path, error: Exception) -> CheckpointError:
    return CheckpointError(
        f"{file} cannot be read: {getattr(error, 'strerror', None) or error}. Weights are read from it while "
        "the model runs. Put the file back, and call again."
    )
