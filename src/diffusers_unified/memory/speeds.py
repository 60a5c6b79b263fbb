"""Measure this machine, in a few seconds."""

import math
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from ..checkpoints.header import StoredTensor
from ..layers.kernel_choice import best_seconds
from ..layers.matmul import linear
from .budget import CPU
from .copy_streams import copy_stream_to
from .host_memory import host_bytes
from .pool import Buffer
from .reading import BufferLayout, Reader
from .units import Kind, Unit, Weight

SAMPLE_BYTES = 128 * 2**20


@dataclass(frozen=True)
class Speeds:
    """Each is for one second: bytes, except for `operations`."""

    disk: float
    link: float  # of copies from the host to the device
    memory: float
    operations: float
    cpu_experts: float = math.inf  # of experts that the CPU multiplies beside a GPU; measured only where it may


def measure_speeds(
    device: torch.device, dtype: torch.dtype, files: Sequence[Path], folder: Path, direct: bool
) -> Speeds:
    """Reads the largest of `files`. If none is here yet, a temporary file in `folder` stands in."""
    weight = torch.ones(SAMPLE_BYTES // dtype.itemsize // 4096, 4096, dtype=dtype, device=device)
    token = weight[:1].clone()
    tokens = weight[:512].clone()
    block = weight[:4096]
    return Speeds(
        disk=_disk_speed(files, folder, direct),
        link=measure_link(device),
        memory=weight.nbytes / best_seconds(lambda: linear(token, weight), device),
        operations=2 * len(tokens) * block.numel() / best_seconds(lambda: linear(tokens, block), device),
    )


def measure_link(device: torch.device) -> float:
    """The bytes a second that are copied from the host. The CPU needs no such copy."""
    copy_stream = copy_stream_to(device)
    if copy_stream is None:
        return math.inf
    source = host_bytes(SAMPLE_BYTES // 2).fill_(1)
    copy_stream.pin(source)
    target = torch.empty_like(source, device=device)
    return source.nbytes / best_seconds(lambda: target.copy_(source), device)


def _disk_speed(files: Sequence[Path], folder: Path, direct: bool) -> float:
    present = [file for file in files if file.exists()]
    if present:
        return _read_speed(max(present, key=lambda file: file.stat().st_size), direct)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        file = Path(scratch, "sample")
        with file.open("wb") as stream:
            stream.write(os.urandom(SAMPLE_BYTES))
            os.fsync(stream.fileno())
        return _read_speed(file, direct)


def _read_speed(file: Path, direct: bool) -> float:
    size = min(file.stat().st_size, SAMPLE_BYTES)
    layout = BufferLayout(direct)
    stored = StoredTensor(file, 0, torch.uint8, (size,))
    sample = Unit("", (Weight("", stored, torch.uint8),), Kind.DENSE)
    reader = Reader([file], layout, 0)
    buffer = Buffer(host_bytes(layout.size(sample)))
    return size / best_seconds(lambda: reader.fill(sample, buffer), CPU)
