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
from .reading import BufferLayout, Reader, host_bytes
from .units import Kind, Unit, Weight

_SAMPLE_BYTES = 128 * 2**20


@dataclass(frozen=True)
class Speeds:
    """Each is for one second: bytes, except for `operations`."""

    disk: float
    link: float
    memory: float
    operations: float


def measure_speeds(
    device: torch.device, dtype: torch.dtype, files: Sequence[Path], folder: Path, direct: bool
) -> Speeds:
    """Reads the largest of `files`. If none is here yet, a temporary file in `folder` stands in."""
    weight = torch.ones(_SAMPLE_BYTES // dtype.itemsize // 4096, 4096, dtype=dtype, device=device)
    token, tokens, block = weight[:1].clone(), weight[:512].clone(), weight[:4096]
    link = math.inf
    if to_device := copy_stream_to(device):
        source = host_bytes(weight.nbytes).fill_(1)
        to_device.pin(source)
        link = weight.nbytes / best_seconds(lambda: weight.copy_(source.view(dtype).view_as(weight)), device)
    return Speeds(
        disk=_disk_speed(files, folder, direct),
        link=link,
        memory=weight.nbytes / best_seconds(lambda: linear(token, weight), device),
        operations=2 * len(tokens) * block.numel() / best_seconds(lambda: linear(tokens, block), device),
    )


def _disk_speed(files: Sequence[Path], folder: Path, direct: bool) -> float:
    if present := [file for file in files if file.exists()]:
        return _read_speed(max(present, key=lambda file: file.stat().st_size), direct)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        with (file := Path(scratch, "sample")).open("wb") as stream:
            stream.write(os.urandom(_SAMPLE_BYTES))
            os.fsync(stream.fileno())
        return _read_speed(file, direct)


def _read_speed(file: Path, direct: bool) -> float:
    size, layout = min(file.stat().st_size, _SAMPLE_BYTES), BufferLayout(direct)
    sample = Unit("", (Weight("", StoredTensor(file, 0, torch.uint8, (size,)), torch.uint8),), Kind.DENSE)
    reader, buffer = Reader([file], layout, 0), host_bytes(layout.size(sample))
    return size / best_seconds(lambda: reader.fill(sample, buffer), CPU)
