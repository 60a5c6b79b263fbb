"""Read a checkpoint with plain readers of every kind, and compare the best with a streamed mixture of experts.

python -m benchmarks.disk

Linux only. The page cache helps no reader: the file is dropped from it before each run.
"""

import argparse
import mmap
import os
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from unittest import mock

import torch
from transformers import AutoTokenizer

from diffusers_unified import load_streamed
from diffusers_unified.memory.buffers import DIRECT_VARIABLE
from diffusers_unified.memory.reading import Reader

from .language_models import GRANITE, download
from .small import parse_arguments
from .streamed_decoding import PROMPT
from .timing import describe_disk, describe_machine, drop_from_page_cache

_MIB = 2**20
_SIZES = (_MIB // 4, _MIB, 4 * _MIB, 16 * _MIB)
_DEPTHS = (1, 4, 16)
_FINALISTS = 3  # the best of many noisy rates is too high, so these are measured again


@dataclass(frozen=True)
class PlainReader:
    """`depth` threads, each of which reads `size` bytes at a time from random places."""

    direct: bool
    size: int
    depth: int

    def __str__(self) -> str:
        return f"{'direct' if self.direct else 'buffered'}, {self.size // 1024} KiB, depth {self.depth}"

    def rate(self, file: Path, total: int) -> float:
        places = file.stat().st_size // self.size
        offsets = [self.size * place for place in random.sample(range(places), min(places, total // self.size))]
        buffers = [_touched_buffer(self.size) for _ in range(self.depth)]
        drop_from_page_cache([file.parent])
        descriptor = os.open(file, os.O_RDONLY | (os.O_DIRECT if self.direct else 0))
        unread = iter(offsets)

        def read(buffer: mmap.mmap) -> int:
            return sum(os.preadv(descriptor, [buffer], offset) for offset in unread)

        with ThreadPoolExecutor(self.depth) as threads:
            started = time.perf_counter()
            rate = sum(threads.map(read, buffers)) / (time.perf_counter() - started)
        os.close(descriptor)
        return rate


def _touched_buffer(size: int) -> mmap.mmap:
    buffer = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    buffer.madvise(mmap.MADV_HUGEPAGE)
    buffer.write(bytes(size))
    return buffer


def decoding_rates(model: torch.nn.Module, ids: torch.Tensor, tokens: int) -> tuple[float, float, float]:
    """The bytes a second while a read is under way, those over the whole time, and the seconds of a token."""
    reads, token_ends, read = [], [], Reader._read

    def timed_read(reader: Reader, stored: object, start: int, size: int, region: memoryview) -> int:
        started = time.perf_counter()
        lead = read(reader, stored, start, size, region)
        reads.append((started, time.perf_counter(), size))
        return lead

    def after_token(*_: object, **__: object) -> bool:
        token_ends.append(time.perf_counter())
        return False

    options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "stopping_criteria": [after_token]}
    with mock.patch.object(Reader, "_read", timed_read):
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **options)
    busy = total = 0.0
    covered_until = token_ends[0]  # the prompt's pass does not count
    for started, ended, size in sorted(reads):
        if started >= token_ends[0]:
            busy += max(0.0, ended - max(started, covered_until))
            covered_until = max(covered_until, ended)
            total += size
    elapsed = token_ends[-1] - token_ends[0]
    return total / busy, total / elapsed, elapsed / (tokens - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--budget", default="900MB")
    parser.add_argument("--tokens", type=int, default=12)
    parser.add_argument("--sample", type=int, default=256, help="the MiB that a plain reader reads in a run")
    parser.add_argument("--repeats", type=int, default=5)
    args = parse_arguments(parser, budget="220MB", tokens=3, sample=16, repeats=1)
    folder = download(args.model, args.small)
    file = max(folder.glob("*.safetensors"), key=lambda file: file.stat().st_size)
    print(f"{describe_machine()}; {describe_disk(file)}")

    readers = [PlainReader(*settings) for settings in product((True, False), _SIZES, _DEPTHS)]
    rates = {reader: reader.rate(file, args.sample * _MIB) for reader in readers}
    print(f"| GB/s | {' | '.join(f'Depth {depth}' for depth in _DEPTHS)} |")
    for direct, size in product((True, False), _SIZES):
        cells = " | ".join(f"{rates[PlainReader(direct, size, depth)] / 1e9:.2f}" for depth in _DEPTHS)
        print(f"| {'Direct' if direct else 'Buffered'}, {size // 1024} KiB | {cells} |")

    os.environ[DIRECT_VARIABLE] = "1"
    model = load_streamed(folder, max_memory={"cpu": args.budget})
    messages = [{"role": "user", "content": PROMPT}]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").input_ids
    finalists = sorted(readers, key=rates.get)[-_FINALISTS:]
    runs = [partial(reader.rate, file, 4 * args.sample * _MIB) for reader in finalists]
    rounds = [[*decoding_rates(model, ids, args.tokens), *(run() for run in runs)] for _ in range(args.repeats)]
    while_reading, overall, token_seconds, *plain = map(statistics.median, zip(*rounds, strict=True))
    print(f"In turns, with {token_seconds:.3f} s a token:\n| Reader | GB/s | Of the best plain reader |")
    labels = [*map(str, finalists), "ours, while a read is under way", "ours, over whole tokens"]
    for label, rate in zip(labels, [*plain, while_reading, overall], strict=True):
        print(f"| {label} | {rate / 1e9:.2f} | {rate / max(plain):.0%} |")


if __name__ == "__main__":
    main()
