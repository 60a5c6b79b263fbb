"""Read every byte of a file of weights, for damage that its header cannot show."""

import hashlib
import math
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from .header import CheckpointError
from .single_file import read_any_header

_CHUNK_BYTES = 4 * 2**20


@dataclass
class Findings:
    not_finite: list[str] = field(default_factory=list)
    blank: list[str] = field(default_factory=list)  # matrices with a chunk of zeros, as a broken download leaves
    checksum_matches: bool | None = None  # None if none is known


def scan(file: Path, advance: Callable[[int], object], keep_cached: bool = True) -> Findings:
    """`advance` gets the size of each read. Without `keep_cached`, other files stay in the page cache instead."""
    findings = Findings()
    checksum = _published_checksum(file)
    digest = hashlib.sha256()
    buffer = torch.empty(_CHUNK_BYTES, dtype=torch.uint8, device="cpu")
    tensors = sorted(read_any_header(file).items(), key=lambda entry: (entry[1].offset, entry[1].nbytes))
    with file.open("rb") as stream:

        def read_up_to(end: int) -> Iterator[Tensor]:
            while stream.tell() < end:
                size = min(_CHUNK_BYTES, end - stream.tell())
                memory = buffer[:size].numpy().data
                if stream.readinto(memory) != size:
                    raise CheckpointError("was cut short while it was being read")
                if checksum:
                    digest.update(memory)
                advance(size)
                yield buffer[:size]

        def hash_up_to(end: int) -> None:
            for _ in read_up_to(end):
                pass

        for name, stored in tensors:
            hash_up_to(stored.offset)
            ranges = [_extremes(raw.view(stored.dtype)) for raw in read_up_to(stored.offset + stored.nbytes)]
            if not keep_cached and hasattr(os, "posix_fadvise"):
                os.posix_fadvise(stream.fileno(), 0, stream.tell(), os.POSIX_FADV_DONTNEED)
            full_chunks = ranges[:-1] or ranges  # the last is left out, as a table may end in unused rows
            if not all(math.isfinite(low) and math.isfinite(high) for low, high in ranges):
                findings.not_finite.append(name)
            elif len(stored.shape) > 1 and (0, 0) in full_chunks:
                findings.blank.append(name)
        hash_up_to(file.stat().st_size)
    if checksum:
        findings.checksum_matches = digest.hexdigest() == checksum
    return findings


def _extremes(values: Tensor) -> tuple[float, float]:
    """The least and the greatest value, or NaN if there is one."""
    if values.is_floating_point() and values.itemsize == 1:
        values = values.float()  # torch has no aminmax for FP8
    low, high = values.aminmax()
    return float(low), float(high)


def _published_checksum(file: Path) -> str | None:
    """In the Hub's cache, a large file is a symlink to a blob that is named by its SHA-256."""
    target = Path(os.readlink(file)) if file.is_symlink() else file
    return target.name if target.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", target.name) else None
