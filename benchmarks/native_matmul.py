"""The matmul of one token with weights that are in no cache, beside the memory's rate, torch's kernels and ggml's.

python -m benchmarks.native_matmul [--llama-cpp FOLDER_OF_ITS_PROGRAMS] [--formats int4 int8 ...]

torchao's int4 and int8 weights run on torch's kernels. ggml cannot read our layouts, so it gets its own Q4_K and Q8_0.
"""

import argparse
import ctypes
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gguf
import torch
from torch import Tensor

from diffusers_unified.native.library import native_kernel
from diffusers_unified.quantization.formats import Format, Int4, Int8
from diffusers_unified.quantization.gguf_blocks import GgufBlocks
from diffusers_unified.quantization.row_formats import W4A8, RotatedInt8, ScaledFp8

from .small import parse_arguments
from .timing import describe_machine, in_turns, memory_timers, seconds

FORMATS: dict[str, Callable[[int, int], Format]] = {
    "int4": partial(Int4, group=64),
    "int8": Int8,
    "ConvRot": partial(RotatedInt8, rotation=256, scale_shape=()),
    "W4A8": partial(W4A8, rotation=256, group=16, has_codebook=True),
    "fp8": partial(ScaledFp8, rotation=1, scale_shape=(), fp8=torch.float8_e4m3fn),
    **{name: partial(GgufBlocks, type_name=name) for name in ("Q8_0", "Q4_0", "Q4_K", "Q5_K", "Q6_K")},
}
GGML_TYPES = {"int4": "Q4_K", "int8": "Q8_0"}


def random_parts(format: Format) -> dict[str, Tensor]:
    """These bytes make every scale of every format a finite, normal number."""
    parts = {}
    for name, like in format.layout().items():
        if like.is_floating_point():
            parts[name] = torch.rand(like.shape).to(like.dtype)
        else:
            parts[name] = torch.randint(8, 64, like.shape, dtype=like.dtype)
    return parts


def copies_of(parts: dict[str, Tensor], total_bytes: int) -> list[dict[str, Tensor]]:
    count = max(1, total_bytes // size_of(parts))
    return [{name: part.clone() for name, part in parts.items()} for _ in range(count)]


def size_of(parts: dict[str, Tensor]) -> int:
    return sum(part.nbytes for part in parts.values())


def time_each(multiply: Callable[[dict[str, Tensor]], object], copies: list[dict[str, Tensor]]) -> float:
    return seconds(lambda: [multiply(parts) for parts in copies]) / len(copies)


class Ggml:
    """Matmuls by the CPU library of a build of llama.cpp."""

    class Context(ctypes.Structure):
        _fields_ = (("size", ctypes.c_size_t), ("memory", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))

    def __init__(self, programs: Path, format: GgufBlocks, total_bytes: int) -> None:
        self.library = ctypes.CDLL(str(programs / "libggml-cpu.so"))
        blocks = random_parts(format)["weight"]
        self.bytes_each = blocks.nbytes
        self.count = max(1, total_bytes // blocks.nbytes)
        self.context = self.call("ggml_init", self.Context(total_bytes + 2**27, None, False))
        self.graph = self.call("ggml_new_graph", self.context)
        inputs = self.tensor("F32", format.inputs, 1, torch.randn(format.inputs))
        for _ in range(self.count):
            weight = self.tensor(format.type_name, format.inputs, format.outputs, blocks)
            self.call("ggml_build_forward_expand", self.graph, self.call("ggml_mul_mat", self.context, weight, inputs))

    def call(self, name: str, *arguments: object) -> ctypes.c_void_p:
        function = getattr(self.library, name)
        function.restype = ctypes.c_void_p
        return ctypes.c_void_p(function(*arguments))

    def tensor(self, type_name: str, width: int, rows: int, data: Tensor) -> ctypes.c_void_p:
        kind = int(gguf.GGMLQuantizationType[type_name])
        tensor = self.call("ggml_new_tensor_2d", self.context, kind, ctypes.c_int64(width), ctypes.c_int64(rows))
        ctypes.memmove(self.call("ggml_get_data", tensor), data.data_ptr(), data.nbytes)
        return tensor

    def time_each(self) -> float:
        compute = partial(self.call, "ggml_graph_compute_with_ctx", self.context, self.graph, torch.get_num_threads())
        return seconds(compute) / self.count


def report(name: str, args: argparse.Namespace, memory: Tensor) -> None:
    format = FORMATS[name](args.outputs, args.inputs)
    copies = copies_of(random_parts(format), memory.nbytes)
    size = size_of(copies[0])
    inputs = torch.randn(1, args.inputs).bfloat16()
    timers = [partial(time_each, partial(format.multiply, inputs), copies)]
    in_torch = copies if name in GGML_TYPES else copies[:1]  # unpacking is too slow to be bound by the memory
    timers.append(partial(time_each, partial(format.multiply_in_torch, inputs), in_torch))
    ggml = None
    if args.llama_cpp and name in GGML_TYPES:
        ggml = Ggml(args.llama_cpp, GgufBlocks(args.outputs, args.inputs, GGML_TYPES[name]), memory.nbytes)
    readers = memory_timers(memory)
    for threads in args.threads:
        torch.set_num_threads(threads)
        times = in_turns([*readers, *timers, *([ggml.time_each] if ggml else [])], args.repeats)
        rate = memory.nbytes / min(times[: len(readers)])
        ours, theirs, *peer = times[len(readers) :]
        cells = [f"{amount / 1e9:.1f}" for amount in (rate, size / ours, size / theirs)]
        cells.append(f"{ggml.bytes_each / peer[0] / 1e9:.1f}" if ggml else "")
        print(f"| {name} | {threads} | {' | '.join(cells)} | {size / ours / rate:.0%} |", flush=True)
    if ggml:
        ggml.call("ggml_free", ggml.context)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama-cpp", type=Path)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--outputs", type=int, default=6144)
    parser.add_argument("--inputs", type=int, default=4096)
    parser.add_argument("--megabytes", type=int, default=600, help="of weights, which must be far more than the caches")
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, torch.get_num_threads()}))
    parser.add_argument("--repeats", type=int, default=7)
    args = parse_arguments(parser, outputs=64, inputs=512, megabytes=1, repeats=1)
    print(f"{describe_machine()}, native kernel: {native_kernel().name}\nRates are in GB/s.")
    print("| Format | Threads | Memory | Ours | In torch | ggml | Ours over the memory |")
    memory = torch.rand(args.megabytes * 256, 1024)
    for name in args.formats:
        report(name, args, memory)


if __name__ == "__main__":
    main()
