"""Matmuls and convolutions that go around slow paths of torch on CPUs.

With few rows it reads the weights at a fraction of the memory's rate, so our native kernel runs those. In half
precision without instructions for it, its kernels are 5 to 100 times slower than going through float32. On AMD
processors, MKL leaves threads idle when a matmul has few rows.
"""

import math
from collections.abc import Callable, Mapping
from functools import cache
from typing import Protocol

import torch
from torch import Tensor, nn

from ..native import library, operations
from ..native.formats import NativeFormat, dense_format

_NATIVE_ROWS = 8  # with more, the arithmetic bounds a matmul, and torch's is the faster
_PLAIN_TYPES = (Tensor, nn.Parameter)  # a subclass may have no memory of its own
_INSTRUCTION_FLAGS = {torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"), torch.float16: ("avx512_fp16", "amx_fp16")}
_FEW_ROWS = 3  # up to here a matmul is bound by reading the weights, and torch's vector code is the faster
_BLOCK_VALUES = 2**21
_SPLIT_MAX_ROWS = 128
_SPLIT_MIN_VALUES = 2**18  # in a smaller weight, the extra calls cost more than they save


@torch.compiler.assume_constant_result  # asking for the CPU's capabilities would break a graph
def _lacks_instructions(dtype: torch.dtype) -> bool:
    if dtype not in _INSTRUCTION_FLAGS:
        return False
    capabilities = torch.cpu.get_capabilities()
    return not any(capabilities.get(flag) for flag in _INSTRUCTION_FLAGS[dtype])


@cache
def _idles_threads() -> bool:
    return torch.backends.mkl.is_available() and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


def _threaded_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows = math.prod(inputs.shape[:-1])
    has_slow_shape = weight.numel() >= _SPLIT_MIN_VALUES and 0 < rows <= _SPLIT_MAX_ROWS
    leaves_threads_idle = has_slow_shape and inputs.is_cpu and inputs.dtype == torch.float32 and _idles_threads()
    parts = math.gcd(len(weight), torch.get_num_threads()) if leaves_threads_idle else 1
    if parts == 1:
        return nn.functional.linear(inputs, weight, bias)
    # In a batched matmul, each thread takes one part of the weight's rows.
    batched_inputs = inputs.reshape(1, rows, -1).expand(parts, -1, -1)
    batched_weight = weight.unflatten(0, (parts, -1))
    outputs = torch.bmm(batched_inputs, batched_weight.mT).transpose(0, 1).reshape(*inputs.shape[:-1], -1)
    return outputs if bias is None else outputs + bias


def matmul_dtype(inputs: Tensor) -> torch.dtype:
    """The dtype in which many rows are multiplied fastest."""
    return torch.float32 if inputs.is_cpu and _lacks_instructions(inputs.dtype) else inputs.dtype


def _native_format(inputs: Tensor, weight: Tensor) -> NativeFormat | None:
    """None where torch should multiply them."""
    is_plain = type(weight) in _PLAIN_TYPES and weight.dtype is inputs.dtype and weight.is_contiguous()
    if not is_plain or not library.takes(inputs) or torch.is_autocast_enabled("cpu"):
        return None
    format = dense_format(weight.shape, weight.dtype)
    return format if format is not None and inputs.numel() <= _NATIVE_ROWS * format.inputs else None


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if torch.compiler.is_compiling():  # the checks below would break the graph
        return nn.functional.linear(inputs, weight, bias)
    if inputs.is_cpu and (format := _native_format(inputs, weight)):
        outputs = operations.linear(inputs, format, [weight])
        return outputs if bias is None else outputs + bias
    widens = inputs.is_cpu and _lacks_instructions(inputs.dtype)
    if torch.is_grad_enabled() and (hasattr(weight, "refetch") or (widens and not weight.requires_grad)):
        outputs = frozen_matmul(inputs, {"weight": weight}, _multiply, _multiply_back)
        return outputs if bias is None else outputs + bias
    if not widens or inputs.numel() <= _FEW_ROWS * weight.shape[1]:
        return _threaded_linear(inputs, weight, bias)
    wide = inputs.float()
    rows = max(1, _BLOCK_VALUES // weight.shape[1])
    outputs = inputs.new_empty(*inputs.shape[:-1], len(weight))
    for start in range(0, len(weight), rows):  # a block at a time: a large fresh tensor costs more than its matmul
        block = slice(start, start + rows)
        block_bias = None if bias is None else bias[block].float()
        outputs[..., block] = _threaded_linear(wide, weight[block].float(), block_bias)
    return outputs


Matmul = Callable[[Tensor, Mapping[str, Tensor]], Tensor]


def frozen_matmul(inputs: Tensor, weights: Mapping[str, Tensor], forward: Matmul, backward: Matmul) -> Tensor:
    """`forward(inputs, weights)`, of which autograd keeps nothing: no unpacked or widened copy, and no read buffer.

    A streamed weight has its value in `plain`, and `refetch()` reads it again for the backward pass.
    """
    fetchers = {name: getattr(weight, "refetch", None) or weight.detach for name, weight in weights.items()}
    plain = {name: getattr(weight, "plain", weight) for name, weight in weights.items()}

    def multiply(rows: Tensor) -> Tensor:
        return forward(rows, plain)

    def multiply_back(gradient: Tensor) -> Tensor:
        fetched = {name: fetch() for name, fetch in fetchers.items()}
        return backward(gradient, fetched)

    return _FrozenMatmul.apply(inputs, multiply, multiply_back)


class _BackwardContext(Protocol):
    multiply_back: Callable[[Tensor], Tensor]


class _FrozenMatmul(torch.autograd.Function):
    @staticmethod
    def forward(
        context: _BackwardContext,
        inputs: Tensor,
        forward: Callable[[Tensor], Tensor],
        backward: Callable[[Tensor], Tensor],
    ) -> Tensor:
        context.multiply_back = backward
        return forward(inputs).detach()  # a view could not be changed in place

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: _BackwardContext, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.multiply_back(gradient), None, None


def _multiply(inputs: Tensor, weights: Mapping[str, Tensor]) -> Tensor:
    return linear(inputs, weights["weight"])


def _multiply_back(gradient: Tensor, weights: Mapping[str, Tensor]) -> Tensor:
    weight = weights["weight"]
    gradient = gradient.to(weight.dtype)  # autocast may have changed it
    if matmul_dtype(gradient) == weight.dtype:
        return gradient @ weight
    wide = gradient.float().reshape(-1, len(weight))
    rows = max(1, _BLOCK_VALUES // weight.shape[1])
    total = wide.new_zeros(len(wide), weight.shape[1])
    for start in range(0, len(weight), rows):
        total.addmm_(wide[:, start : start + rows], weight[start : start + rows].float())
    return total.view(*gradient.shape[:-1], -1).to(weight.dtype)


def conv2d(inputs: Tensor, weight: Tensor, bias: Tensor | None, stride: int = 1, padding: int = 0) -> Tensor:
    if inputs.is_cpu and _lacks_instructions(inputs.dtype):
        wide_bias = None if bias is None else bias.float()
        return nn.functional.conv2d(inputs.float(), weight.float(), wide_bias, stride, padding).to(inputs.dtype)
    return nn.functional.conv2d(inputs, weight, bias, stride, padding)


class Linear(nn.Linear):
    output_axis = -1  # lets the weight be streamed in pieces

    @property
    def native_format(self) -> NativeFormat | None:
        """If one native matmul with its weight is all that the layer does."""
        weight = self.weight
        is_plain = type(weight) in _PLAIN_TYPES and self.bias is None
        return dense_format(weight.shape, weight.dtype) if is_plain else None

    def forward(self, inputs: Tensor) -> Tensor:
        return linear(inputs, self.weight, self.bias)


class Conv2d(nn.Conv2d):
    """With the same stride and padding on both axes."""

    output_axis = 1

    def forward(self, inputs: Tensor) -> Tensor:
        return conv2d(inputs, self.weight, self.bias, self.stride[0], int(self.padding[0]))
