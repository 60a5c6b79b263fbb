"""Causal attention for one sequence, with a pattern for each head."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from ..layers.attention import attend_causally
from ..layers.kernel_choice import Candidate, Choice, Operation, Trial, choose, triton_obstacle
from . import tiled
from .pattern_file import read_patterns
from .patterns import PATTERNS, AShape, Dense, Pattern, check_count, make_pattern
from .selection import TILE, Group, Selection

Kernel = Callable[[Tensor, Tensor, Tensor, Selection, float], Tensor]  # (queries, keys, values, selection, scale)

MIN_LENGTH = 1024
_without_triton: set[torch.device] = set()
_LARGEST_HEAD = 128  # for Triton's kernel, whose tiles must fit in shared memory


@dataclass(frozen=True)
class SparsePrefill:
    layers: Sequence[Sequence[Pattern]]  # by layer and query head
    min_length: int = MIN_LENGTH

    def __post_init__(self) -> None:
        check_count("min_length", self.min_length, least=0)

    def applies(self, query_count: int, key_count: int) -> bool:
        # For one tile of queries, estimating a pattern costs as much as attending.
        return query_count > TILE and key_count >= self.min_length

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scale: float | None = None) -> Tensor:
        """Attend as a `CausalAttention` does, with each head's pattern."""
        heads, query_count, size = queries.shape
        if not self.applies(query_count, keys.shape[1]) or needs_gradients(queries, keys, values):
            return attend_causally(queries, keys, values, scale)
        patterns = self._patterns(layer, heads)
        if scale is None:
            scale = size**-0.5
        group_size = heads // len(keys)
        output = values.new_empty(query_count, heads, values.shape[2]).transpose(0, 1)  # as the next layer wants it
        groups = []
        outputs = []
        # Neighbouring heads with the same KV head and pattern run together.
        for (kv_head, pattern), run in groupby(range(heads), key=lambda head: (head // group_size, patterns[head])):
            numbers = list(run)
            run_heads = slice(numbers[0], numbers[-1] + 1)
            run_queries = queries[run_heads]
            selection = pattern.select(run_queries, keys[kv_head], scale)
            if selection is None:
                output[run_heads] = attend_causally(run_queries, keys[kv_head, None], values[kv_head, None], scale)
            else:
                groups.append(Group(run_queries, keys[kv_head], values[kv_head], selection))
                outputs.append(output[run_heads])
        for group_output, result in zip(outputs, attend_selected(groups, scale), strict=True):
            group_output.copy_(result)
        return output

    def _patterns(self, layer: int, heads: int) -> Sequence[Pattern]:
        patterns = self.layers[layer]
        if len(patterns) != heads and len(set(patterns)) > 1:
            raise ValueError(
                f"Layer {layer} has patterns for {len(patterns)} heads, but this process computes {heads} of them. "
                "Where heads are shared out between devices, give one pattern by name instead of a file."
            )
        return patterns


def choose_prefill(
    config: PreTrainedConfig,
    /,
    pattern: object = "vertical-slash",
    min_length: int = MIN_LENGTH,
    dense_layers: int = 0,
    **budget: int,
) -> SparsePrefill:
    """Build the prefill from the arguments of `enable_sparse_attention`."""
    check_count("dense_layers", dense_layers, least=0)
    if not isinstance(pattern, str | os.PathLike):
        raise ValueError(f"`pattern` is a {type(pattern).__name__}; expected a pattern's name or the path of a file.")
    if pattern in PATTERNS:
        head_patterns = [make_pattern(pattern, budget)] * config.num_attention_heads
        layers = [head_patterns] * config.num_hidden_layers
    else:
        layers = read_patterns(Path(pattern).expanduser(), config)
        if budget:
            raise ValueError(f"`{next(iter(budget))}` does not apply to a pattern file, which has each head's budget.")
    layers[:dense_layers] = [[Dense()] * len(heads) for heads in layers[:dense_layers]]
    return SparsePrefill(layers, min_length)


def attend_selected(groups: Sequence[Group], scale: float) -> Iterator[Tensor]:
    """Yield the output of each group of one layer."""
    for number, group in enumerate(groups):
        output = _try_triton(group, scale)
        if output is None:
            yield from tiled.attend_groups(groups[number:], scale)
            return
        yield output


def _try_triton(group: Group, scale: float) -> Tensor | None:
    queries, keys, values, _ = group
    fits = keys.shape == values.shape and keys.shape[1] <= _LARGEST_HEAD
    if not queries.is_cuda or not fits or queries.device in _without_triton:
        return None
    if choose_sparse_kernel(queries.device, queries.dtype).kernel is not _triton:
        return None
    try:
        return _triton(*group, scale)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # each head size is compiled anew, and may fail where the self-test's did not
        _without_triton.add(queries.device)
        warnings.warn(f"The sparse kernel failed on {queries.device}, so a slower path runs: {error}", stacklevel=1)
        return None


def needs_gradients(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


@cache
def choose_sparse_kernel(device: torch.device, dtype: torch.dtype) -> Choice[Kernel]:
    obstacle = triton_obstacle(device, dtype)
    if obstacle is None and torch.cuda.get_device_capability(device) < (8, 0):
        obstacle = "the Triton kernel needs compute capability 8.0"
    gathering: Candidate[Kernel] = Candidate("gathering tiles", tiled.attend)
    candidates: list[Candidate[Kernel]] = [Candidate("Triton", _triton, obstacle), gathering]
    make_trial = partial(_make_trial, device, dtype)
    return choose(Operation("sparse attention", device, dtype, candidates, gathering, make_trial))


def _triton(queries: Tensor, keys: Tensor, values: Tensor, selection: Selection, scale: float) -> Tensor:
    from . import triton_kernel

    return triton_kernel.attend(queries, keys, values, selection, scale)


def _make_trial(device: torch.device, dtype: torch.dtype, large: bool) -> Trial[Kernel]:
    heads = 4
    tokens = 4096 if large else 256
    generator = torch.Generator(device).manual_seed(0)
    states = torch.randn(heads + 2, tokens, _LARGEST_HEAD, generator=generator, dtype=dtype, device=device)
    queries = states[:heads]
    keys, values = states[heads:]
    selection = AShape(sink=TILE, window=tokens // 4).selection(heads, keys)
    return lambda kernel: kernel(queries, keys, values, selection, _LARGEST_HEAD**-0.5)
