"""Products straight from packed weights. Each gives None where unpacking is the faster way, or the only one.

A kernel is used only after it has given the right answer on this device: torch does not promise its CPU layout.
"""

import warnings
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec

import torch
from torch import Tensor

from ..layers.products import product_dtype

Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]  # (inputs, codes, scales)

_ROWS_BESIDE_FLOAT32, _ROWS_BESIDE_BFLOAT16 = 64, 16  # with more, unpacking pays for itself on a CPU
_VECTOR_BYTES = 32
_LEAST_GROUP = 32  # that torch takes


def int8_product(inputs: Tensor, codes: Tensor, scales: Tensor) -> Tensor | None:
    if not _may_gain(inputs) or (inputs.is_cpu and inputs.shape[1] % 16):
        return None
    kernel = _kernel(8, inputs.device, inputs.dtype)
    return None if kernel is None else kernel(inputs, codes, scales)


def int4_product(inputs: Tensor, codes: Tensor, scales: Tensor) -> Tensor | None:
    kernel = _kernel(4, inputs.device, inputs.dtype) if _may_gain(inputs) else None
    return None if kernel is None else kernel(inputs, codes, scales)


def _may_gain(inputs: Tensor) -> bool:
    rows = inputs.shape[0]
    if not inputs.is_cpu or rows <= _ROWS_BESIDE_BFLOAT16:
        return rows > 0
    return rows <= _ROWS_BESIDE_FLOAT32 and product_dtype(inputs) == torch.float32


@cache
def _kernel(bits: int, device: torch.device, dtype: torch.dtype) -> Kernel | None:
    candidates: list[Kernel] = []
    if device.type == "cpu" and dtype == torch.bfloat16:  # for other dtypes torch has no vector code
        candidates = [_cpu_int8] if bits == 8 else [_cpu_int4, _cpu_int4_in_wide_tiles]
    elif device.type == "cuda" and dtype != torch.float32 and find_spec("triton"):
        from . import triton_kernels

        candidates = [partial(triton_kernels.product, bits=bits)]
    return next((kernel for kernel in candidates if is_right(kernel, bits, device, dtype)), None)


def is_right(kernel: Kernel, bits: int, device: torch.device, dtype: torch.dtype) -> bool:
    from .formats import Int4, Int8

    format = Int8(96, 128) if bits == 8 else Int4(96, 128, 64)
    weight, inputs = torch.randn(2, 96, 128, generator=torch.Generator().manual_seed(0), device="cpu")
    parts, inputs = format.pack(weight), inputs[:5].to(dtype)
    expected = (inputs.double() @ format.matrix(parts).double().T).float()
    try:
        outputs = kernel(*(tensor.to(device) for tensor in (inputs, *parts.values()))).to("cpu", torch.float32)
    except Exception as error:  # Triton needs a C compiler and a recent GPU, and has errors of its own
        warnings.warn(f"The {bits}-bit kernel failed on {device}, so weights are unpacked: {error}", stacklevel=1)
        return False
    return bool((outputs - expected).norm() < 0.02 * expected.norm())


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
    return torch._weight_int4pack_mm_for_cpu(
        _aligned(inputs), _aligned(codes).view(outputs, -1), inputs.shape[1] // groups, _aligned(_in_bfloat16(scales))
    )


def _cpu_int4_in_wide_tiles(inputs: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    """With AVX-512 a tile is twice as wide, so torch takes one of ours for half as many inputs and twice the outputs.

    Half of those belong to the even inputs and half to the odd. Computing both for each costs less than moving codes.
    """
    (rows, width), (groups, outputs, _) = inputs.shape, scales.shape
    if width // groups < 2 * _LEAST_GROUP:
        return _cpu_int4_in_pairs(inputs, codes, scales)
    # In few calls of torch: for a small expert they take longer than the product.
    even_then_odd = inputs.reshape(-1, 2).T.contiguous().view(2 * rows, -1)
    by_sixteen = scales.reshape(-1, 32)
    both = _cpu_int4(even_then_odd, codes, torch.cat([by_sixteen, by_sixteen], dim=1).view(groups, -1, 2))
    shape, strides = (rows * outputs // 16, 16), (32, 1)
    return (both.as_strided(shape, strides) + both.as_strided(shape, strides, 2 * rows * outputs + 16)).view(rows, -1)


def _cpu_int4_in_pairs(inputs: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    """Make each wide tile of two of ours side by side: the low halves of both, and then the high halves."""
    outputs = scales.shape[1]
    if len(codes) % 2:
        codes, scales = torch.cat([codes, codes[:1]]), torch.cat([scales, scales[:, :32]], dim=1)
    paired = _aligned(codes).view(torch.int64).unflatten(0, (-1, 2)).transpose(1, 2).contiguous().view(torch.uint8)
    return _swap_quarters(_cpu_int4(inputs, paired, _swap_quarters(scales)))[:, :outputs]


def _swap_quarters(by_output: Tensor) -> Tensor:
    return by_output.unflatten(1, (-1, 2, 2, 16)).transpose(2, 3).flatten(1, 4)
