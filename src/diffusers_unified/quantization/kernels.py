"""Matmuls straight from packed weights, and the choice between them and unpacking.

To add a kernel, list it in `_fused_candidates`. It runs only where it has given the right answer.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from ..layers.kernel_choice import Candidate, Choice, Operation, Trial, choose, triton_obstacle
from ..layers.matmul import matmul_dtype
from .integer_matmul import integer_candidate, integer_matmul, integer_setting

Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]  # (inputs, codes, scales)

# Each of these stands for a range of row counts, and is timed for it.
_FEW_ROWS = 4
_SOME_ROWS = 48
_MANY_ROWS = 1024
ROW_RANGES = {_FEW_ROWS: "up to 16 rows", _SOME_ROWS: "17 to 64 rows", _MANY_ROWS: "over 64 rows"}
_MOST_ROWS_TIMED_ON_CPU = 128
_VECTOR_BYTES = 32
_LEAST_GROUP = 32  # the smallest group that torch's kernel takes
_UNPACKING: Candidate[Kernel | None] = Candidate("unpacking", None)


@dataclass(frozen=True)
class Sample:
    """A packed matrix to check and time kernels on."""

    codes: Tensor
    scales: Tensor
    multiply_unpacked: Callable[[Tensor], Tensor]


MakeSample = Callable[[int, int, torch.Generator], Sample]  # (outputs, inputs), on the generator's device


def fused_kernel(bits: int, inputs: Tensor, make_sample: MakeSample) -> Kernel | None:
    """None where unpacking is the faster way, or the only one."""
    rows = inputs.shape[0]
    if rows == 0:
        return None
    if rows <= 16:
        timed_rows = _FEW_ROWS
    elif rows <= 64:
        timed_rows = _SOME_ROWS
    else:
        timed_rows = _MANY_ROWS
    case = bits, timed_rows, inputs.device, inputs.dtype, make_sample
    if not torch.compiler.is_compiling():
        return choose_matmul(*case).kernel
    # The choosing must not be traced. Unpacking stays within the graph, and a fused kernel ends it.
    return None if _unpacks(*case) else _kernel_outside_graph(*case)


@torch.compiler.assume_constant_result
def _unpacks(bits: int, rows: int, device: torch.device, dtype: torch.dtype, make_sample: MakeSample) -> bool:
    return choose_matmul(bits, rows, device, dtype, make_sample).kernel is None


def uses_integers(bits: int, inputs: Tensor, make_sample: MakeSample) -> bool:
    """Whether `fused_kernel` would give `integer_matmul`. Asking this does not end a graph."""
    return inputs.shape[0] > 64 and _chooses_integers(bits, inputs.device, inputs.dtype, make_sample)


@torch.compiler.assume_constant_result
def _chooses_integers(bits: int, device: torch.device, dtype: torch.dtype, make_sample: MakeSample) -> bool:
    return choose_matmul(bits, _MANY_ROWS, device, dtype, make_sample).kernel is integer_matmul


@torch.compiler.disable
def _kernel_outside_graph(
    bits: int, rows: int, device: torch.device, dtype: torch.dtype, make_sample: MakeSample
) -> Kernel | None:
    return choose_matmul(bits, rows, device, dtype, make_sample).kernel


@cache
def choose_matmul(
    bits: int, rows: int, device: torch.device, dtype: torch.dtype, make_sample: MakeSample
) -> Choice[Kernel | None]:
    """`rows` is a key of `ROW_RANGES`."""
    fused = _fused_candidates(bits, device, dtype)
    can_fuse = any(candidate.obstacle is None for candidate in fused)
    unpacks = can_fuse and _prefers_unpacking(rows, device, dtype)
    candidates = [_UNPACKING, *fused] if unpacks else [*fused, _UNPACKING]
    if rows == _MANY_ROWS and device.type == "cuda":  # it rounds more, so by default only a timing can choose it
        candidates.insert(0 if integer_setting() else len(candidates), integer_candidate(device, dtype))
    make_trial = partial(_make_trial, make_sample, rows, device, dtype)
    operation = Operation(f"int{bits} matmul of {ROW_RANGES[rows]}", device, dtype, candidates, _UNPACKING, make_trial)
    return choose(operation)


def _fused_candidates(bits: int, device: torch.device, dtype: torch.dtype) -> list[Candidate[Kernel | None]]:
    if device.type != "cpu":
        return [Candidate("Triton", partial(_triton, bits=bits), triton_obstacle(device, dtype))]
    obstacle = None if dtype == torch.bfloat16 else "torch's vector code needs bfloat16"
    if bits == 8:
        return [Candidate("torch's kernel", _cpu_int8, obstacle)]
    return [  # torch does not promise its layout, so the self-test finds the one that it has here
        Candidate("torch's kernel", _cpu_int4, obstacle),
        Candidate("torch's kernel on wide tiles", _cpu_int4_in_wide_tiles, obstacle),
    ]


def _prefers_unpacking(rows: int, device: torch.device, dtype: torch.dtype) -> bool:
    """The rule for when nothing is timed. With enough rows, unpacking pays for itself."""
    if rows == _FEW_ROWS:
        return False
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) < (8, 0)  # there, Triton uses no tensor cores
    has_fast_matmul = matmul_dtype(torch.empty(0, dtype=dtype, device=device)) == dtype
    return rows == _MANY_ROWS or has_fast_matmul


def _make_trial(
    make_sample: MakeSample, rows: int, device: torch.device, dtype: torch.dtype, large: bool
) -> Trial[Kernel | None]:
    outputs = 96
    width = 128
    if device.type == "cpu":
        rows = min(rows, _MOST_ROWS_TIMED_ON_CPU)
    if large:
        outputs = width = 1024 if device.type == "cpu" else 4096
    generator = torch.Generator(device).manual_seed(0)
    sample = make_sample(outputs, width, generator)
    inputs = torch.randn(rows, width, generator=generator, dtype=dtype, device=device)

    def trial(kernel: Kernel | None) -> Tensor:
        return sample.multiply_unpacked(inputs) if kernel is None else kernel(inputs, sample.codes, sample.scales)

    return trial


def _triton(inputs: Tensor, codes: Tensor, scales: Tensor, bits: int) -> Tensor:
    from . import triton_kernels

    return triton_kernels.matmul(inputs, codes, scales, bits)


def _aligned(tensor: Tensor) -> Tensor:
    """torch's vector loads crash on other addresses."""
    if tensor.is_contiguous() and tensor.data_ptr() % _VECTOR_BYTES == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _in_bfloat16(scales: Tensor) -> Tensor:
    return scales if scales.dtype is torch.bfloat16 else scales.bfloat16()


def _cpu_int8(inputs: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    return torch._weight_int8pack_mm(_aligned(inputs), _aligned(codes), _in_bfloat16(scales))


def _cpu_int4(inputs: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    """With AVX2, torch's tiles are the same as ours."""
    groups, outputs, _ = scales.shape
    group_size = inputs.shape[1] // groups
    return torch._weight_int4pack_mm_for_cpu(
        _aligned(inputs), _aligned(codes).view(outputs, -1), group_size, _aligned(_in_bfloat16(scales))
    )


def _cpu_int4_in_wide_tiles(inputs: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    """With AVX-512 a tile is twice as wide, so torch takes one of ours for half as many inputs and twice the outputs.

    Half of those belong to the even inputs and half to the odd. Computing both for each costs less than moving codes.
    """
    rows, width = inputs.shape
    groups, outputs, _ = scales.shape
    if width // groups < 2 * _LEAST_GROUP:
        return _cpu_int4_in_pairs(inputs, codes, scales)
    # This makes few calls of torch, because for a small expert they take longer than the matmul.
    even_then_odd = inputs.reshape(-1, 2).T.contiguous().view(2 * rows, -1)
    by_sixteen = scales.reshape(-1, 32)
    doubled_scales = torch.cat([by_sixteen, by_sixteen], dim=1).view(groups, -1, 2)
    both = _cpu_int4(even_then_odd, codes, doubled_scales)
    shape = (rows * outputs // 16, 16)
    strides = (32, 1)
    from_even = both.as_strided(shape, strides)
    from_odd = both.as_strided(shape, strides, 2 * rows * outputs + 16)
    return (from_even + from_odd).view(rows, -1)


def _cpu_int4_in_pairs(inputs: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    """Make each wide tile of two of ours side by side: the low halves of both, and then the high halves."""
    outputs = scales.shape[1]
    if len(codes) % 2:
        codes = torch.cat([codes, codes[:1]])
        scales = torch.cat([scales, scales[:, :32]], dim=1)
    tile_pairs = _aligned(codes).view(torch.int64).unflatten(0, (-1, 2))
    wide_tiles = tile_pairs.transpose(1, 2).contiguous().view(torch.uint8)
    swapped = _cpu_int4(inputs, wide_tiles, _swap_quarters(scales))
    return _swap_quarters(swapped)[:, :outputs]


def _swap_quarters(by_output: Tensor) -> Tensor:
    return by_output.unflatten(1, (-1, 2, 2, 16)).transpose(2, 3).flatten(1, 4)
