"""Time things in turns, and find out what a piece of work spends on matrix products."""

import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from diffusers_unified.layers.matmul import linear

_PRODUCTS = ("mm", "addmm", "bmm", "convolution", "_grouped_mm")


def seconds(function: Callable[[], object]) -> float:
    synchronize = torch.accelerator.synchronize if torch.accelerator.is_available() else lambda: None
    synchronize()
    started = time.perf_counter()
    function()
    synchronize()
    return time.perf_counter() - started


def in_turns(timers: list[Callable[[], float]], repeats: int) -> list[float]:
    """The median of each timer, after a round to warm up. Taking turns spreads a busy machine's noise evenly."""
    rounds = [[timer() for timer in timers] for _ in range(repeats + 1)]
    return [statistics.median(column) for column in zip(*rounds[1:], strict=True)]


def memory_timers(matrix: torch.Tensor) -> list[Callable[[], float]]:
    """Several ways to read a large float32 matrix once. The fastest of them gives the memory's rate."""
    vector = torch.ones(1, matrix.shape[1])
    readers = [matrix.sum, matrix.view(torch.int64).max, partial(linear, vector, matrix)]
    return [partial(seconds, reader) for reader in readers]


class Products(TorchDispatchMode):
    """Records the matrix products, convolutions and attention calls made under it, to run them again alone."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple] = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        name = operation.overloadpacket.__name__
        if name in _PRODUCTS or "scaled_dot_product" in name:
            self.calls.append((operation, arguments, options or {}))
        return operation(*arguments, **options or {})

    @torch.no_grad()
    def replay(self) -> None:
        for operation, arguments, options in self.calls:
            operation(*arguments, **options)


def drop_from_page_cache(folders: list[Path]) -> None:
    for file in (file for folder in folders for file in folder.rglob("*") if file.is_file()):
        descriptor = os.open(file, os.O_RDONLY)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)


def describe_machine() -> str:
    cpu = torch.cpu.get_capabilities().get("cpu_name", "CPU")
    cpu += f" ({torch.backends.cpu.get_cpu_capability()})"
    return f"{cpu}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def describe_disk(file: Path) -> str:
    mounts = [mount for mount in psutil.disk_partitions(all=True) if file.resolve().is_relative_to(mount.mountpoint)]
    mount = max(mounts, key=lambda mount: len(mount.mountpoint))
    block = Path("/sys/class/block", Path(mount.device).name).resolve()
    device = (block.parent if (block / "partition").exists() else block) / "device"
    if (device / "model").exists():
        kind = (device / "model").read_text(encoding="utf-8").strip()
    else:
        kind = (device / "driver").resolve().name if device.exists() else "no block device"
    return f"{mount.fstype} on {mount.device} ({kind})"
