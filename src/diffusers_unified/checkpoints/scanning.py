"""Read every byte of a safetensors file, for damage that its header cannot show."""

import hashlib
import math
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from .header import CheckpointError, read_header

_CHUNK_BYTES = 4 * 2**20


@dataclass
class Findings:
    not_finite: list[str] = field(default_factory=list)
    blank: list[str] = field(default_factory=list)  # matrices with a stretch of zeros, as a broken download leaves
    checksum_matches: bool | None = None  # None if none is known


def scan(file: Path, advance: Callable[[int], object], keep_cached: bool = True) -> Findings:
    """`advance` gets the size of each read. Without `keep_cached`, other files stay in the page cache instead."""
    findings, checksum, digest = Findings(), _published_checksum(file), hashlib.sha256()
    buffer = torch.empty(_CHUNK_BYTES, dtype=torch.uint8, device="cpu")
    tensors = sorted(read_header(file).items(), key=lambda entry: (entry[1].offset, entry[1].nbytes))
    with file.open("rb") as stream:

        def read_up_to(end: int) -> Iterator[Tensor]:
            while (size := min(_CHUNK_BYTES, end - stream.tell())) > 0:
                if stream.readinto(memory := buffer[:size].numpy().data) != size:
                    raise CheckpointError("was cut short while it was being read")
                if checksum:
                    digest.update(memory)
                advance(size)
                yield buffer[:size]

        for name, stored in tensors:
            list(read_up_to(stored.offset))
            ranges = [_extremes(raw.view(stored.dtype)) for raw in read_up_to(stored.offset + stored.nbytes)]
            if not keep_cached and hasattr(os, "posix_fadvise"):
                os.posix_fadvise(stream.fileno(), 0, stream.tell(), os.POSIX_FADV_DONTNEED)
            if not all(math.isfinite(value) for pair in ranges for value in pair):
                findings.not_finite.append(name)
            elif len(stored.shape) > 1 and (0, 0) in (ranges[:-1] or ranges):  # a table may end in unused rows
                findings.blank.append(name)
        list(read_up_to(file.stat().st_size))
    findings.checksum_matches = digest.hexdigest() == checksum if checksum else None
    return findings


def _extremes(values: Tensor) -> tuple[float, float]:
    """NaN if there is one."""
    is_fp8 = values.is_floating_point() and values.itemsize == 1
    low, high = (values.float() if is_fp8 else values).aminmax()
    return float(low), float(high)


def _published_checksum(file: Path) -> str | None:
    """In the Hub's cache, a large file is a link to a blob that is named by its SHA-256."""
    target = Path(os.readlink(file)) if file.is_symlink() else file
    return target.name if target.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", target.name) else None
