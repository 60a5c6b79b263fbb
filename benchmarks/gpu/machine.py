"""The machine: its parts, the rates of its links, and its peak memory."""

import gc
import mmap
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import psutil
import torch

from ..timing import describe_machine, in_turns, seconds
from .runner import Row
from .sizes import Setup

_READERS = 4
_BLOCK_BYTES = 16 * 2**20


def describe(setup: Setup) -> Iterator[Row]:
    parts = {"Device": "cpu, so the host's tier crosses no link and the peak memory is the process's"}
    if setup.device != "cpu":
        if not torch.cuda.is_available():
            raise RuntimeError("torch finds no GPU. To try the benchmark without one, give --device cpu --small.")
        gpu = torch.cuda.get_device_properties(setup.device)
        parts["Device"] = f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, compute capability {gpu.major}.{gpu.minor}"
    parts["Host"] = f"{describe_machine()}, {psutil.virtual_memory().total / 2**30:.0f} GiB"
    libraries = filter(find_spec, ("triton", "transformers", "diffusers", "accelerate"))
    parts["Libraries"] = ", ".join(f"{name} {version(name)}" for name in libraries)
    for part, description in parts.items():
        yield {"Part": part, "Description": description}


def host_rate(setup: Setup) -> float:
    """Bytes a second from pinned memory to the device."""
    source = torch.ones(setup.sizes.sample_bytes, dtype=torch.uint8, pin_memory=setup.device != "cpu")
    target = torch.empty_like(source, device=setup.device)
    (taken,) = in_turns([lambda: seconds(lambda: target.copy_(source, non_blocking=True))], setup.sizes.repeats)
    return source.nbytes / taken


def disk_rate(setup: Setup, checkpoint: Path) -> float:
    """Bytes a second, by direct reads on several threads."""
    blocks = []
    for file in sorted(checkpoint.glob("*.safetensors")):
        blocks += [(file, offset) for offset in range(0, file.stat().st_size, _BLOCK_BYTES)]
    blocks = blocks[: max(1, setup.sizes.sample_bytes // _BLOCK_BYTES)]
    sizes = []

    def read_share(reader: int) -> None:
        with mmap.mmap(-1, _BLOCK_BYTES) as buffer:  # aligned, as direct reads demand
            for file, offset in blocks[reader::_READERS]:
                descriptor = os.open(file, os.O_RDONLY | os.O_DIRECT)
                sizes.append(os.preadv(descriptor, [buffer], offset))
                os.close(descriptor)

    with ThreadPoolExecutor(_READERS) as threads:
        taken = seconds(lambda: list(threads.map(read_share, range(_READERS))))
    return sum(sizes) / taken


def flush_to_disk(checkpoint: Path) -> None:
    """Until then, a direct read also waits for the write."""
    for file in checkpoint.glob("*.safetensors"):
        with file.open("r+b") as stream:
            os.fsync(stream.fileno())


def release_memory() -> None:
    """The loader counts what torch's allocator has cached as taken."""
    gc.collect()
    torch.cuda.empty_cache()


def peak_bytes(device: str, work: Callable[[], object]) -> int:
    """As the planner counts it: what the work allocates on a GPU, or the whole process on the CPU."""
    release_memory()
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    process, finished = psutil.Process(), threading.Event()

    def watch() -> int:
        peak = process.memory_info().rss
        while not finished.wait(0.01):
            peak = max(peak, process.memory_info().rss)
        return peak

    with ThreadPoolExecutor(1) as thread:
        watching = thread.submit(watch)
        try:
            work()
        finally:
            finished.set()
    return watching.result()
