"""Sparse attention, its estimate included, beside torch's dense attention on a real model's queries and keys.

python -m benchmarks.long_speed BOOK.txt FOLDER                  every layer, as `long_quality` recorded it
python -m benchmarks.long_speed BOOK.txt FOLDER --length 65536 --layers 3 --memory
python -m benchmarks.long_speed BOOK.txt FOLDER --layers 4 --prefill    whole layers, experts included

An empty folder is filled first, by a pass through the first `--layers` layers with the same sparse attention.
"""

import argparse
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.nn.functional import scaled_dot_product_attention

from diffusers_unified import enable_sparse_attention
from diffusers_unified.long_context.patterns import VerticalSlash
from diffusers_unified.long_context.selection import tile_starts
from diffusers_unified.long_context.sparse import SparsePrefill
from tests.peak_memory import peak_bytes

from .long_prompt import FACTS, SMALL_LENGTH, add_arguments, build_prompt, layer_file, load, record_attention
from .small import parse_arguments
from .timing import describe_machine, seconds

PATTERN = VerticalSlash()


def sparse(queries, keys, values, scale):
    return SparsePrefill([[PATTERN] * len(queries)])(0, queries, keys, values, scale)


def dense(queries, keys, values, scale):
    return scaled_dot_product_attention(
        queries[None], keys[None], values[None], is_causal=True, scale=scale, enable_gqa=True
    )


def record(arguments: argparse.Namespace) -> None:
    model, tokenizer = load(arguments)
    model.model.layers = model.model.layers[: arguments.layers]
    record_attention(model, arguments.folder, sparse)
    model.model(build_prompt(tokenizer, arguments.text, arguments.length, FACTS[arguments.facts])[0], use_cache=False)


def time_prefill(arguments: argparse.Namespace) -> None:
    model, tokenizer = load(arguments)
    ids = build_prompt(tokenizer, arguments.text, arguments.length, FACTS[arguments.facts])[0]
    model.model.layers = model.model.layers[: arguments.layers]
    dense_time = seconds(partial(model, ids, logits_to_keep=1))
    enable_sparse_attention(model)
    sparse_time = seconds(partial(model, ids, logits_to_keep=1))
    print(f"prefill: {compare(dense_time, sparse_time)}")


def groups(file: Path, dtype: torch.dtype) -> list[tuple]:
    """The arguments of attention for each KV head."""
    stored = load_file(file)
    parts = (stored[name].to(dtype, copy=True).chunk(len(stored["keys"])) for name in ("queries", "keys", "values"))
    return [(*own, stored["scale"].item()) for own in zip(*parts, strict=True)]


def time_layer(own: list[tuple]) -> list[list[float]]:
    """Dense and sparse, by KV head. Dense attention takes as long whatever the numbers, so one head stands for all."""
    return [[seconds(partial(dense, *own[0]))] * len(own), [seconds(partial(sparse, *group)) for group in own]]


def compare(dense_time: float, sparse_time: float) -> str:
    return f"dense {dense_time:.2f} s, sparse {sparse_time:.2f} s, {dense_time / sparse_time:.2f}x"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_arguments(parser)
    parser.add_argument("--layers", type=int, help="the first so many (default: all)")
    parser.add_argument("--repeats", type=int, default=2, help="rounds over all layers; each head's best time counts")
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), default="bfloat16", help="of attention alone")
    parser.add_argument("--memory", action="store_true", help="also the peak of one KV head, by length")
    parser.add_argument("--prefill", action="store_true", help="time the model instead of its attention")
    arguments = parse_arguments(parser, length=SMALL_LENGTH, repeats=1)
    print(f"{describe_machine()}; {PATTERN}")
    if arguments.prefill:
        return time_prefill(arguments)
    if not layer_file(arguments.folder, 0).exists():
        record(arguments)
    files, dtype = sorted(arguments.folder.glob("layer-*"))[: arguments.layers], getattr(torch, arguments.dtype)
    rounds = torch.tensor([[time_layer(groups(file, dtype)) for file in files] for _ in range(arguments.repeats)])
    times = rounds.amin(0).sum(2)  # (layers, dense and sparse)
    for layer, file in enumerate(files):
        own = groups(file, dtype)
        length = own[0][1].shape[1]
        work = torch.cat([PATTERN.select(q, k[0], scale).work(tile_starts(length, length)) for q, k, _, scale in own])
        print(f"layer {layer}: {compare(*times[layer])}, {work.mean():.1%} of the keys")
    print(f"{length} tokens: {compare(*times.sum(0))}")
    if arguments.memory:
        *tensors, scale = own[0]
        for count in (length // 4, length // 2, length):
            peak = peak_bytes(partial(sparse, *(part[:, :count].contiguous() for part in tensors), scale))
            print(f"{count} tokens: peak {peak / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
