"""Matrix products and convolutions that go around two slow paths of torch on CPUs.

In half precision without instructions for it, its kernels are 5 to 100 times slower than going through float32. On AMD
processors, MKL leaves threads idle when a product has few rows.
"""

import math
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

_NATIVE_FLAGS = {torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"), torch.float16: ("avx512_fp16", "amx_fp16")}
_FEW_ROWS = 3  # up to here a product is bound by reading the weights, and torch's vector code is the faster
_BLOCK_VALUES = 2**21
_SHARED_OUT_ROWS = 128
_SHARED_OUT_VALUES = 2**18  # in a smaller weight, the extra calls cost more than they save


@torch.compiler.assume_constant_result  # the question would break a graph
def _lacks_instructions(dtype: torch.dtype) -> bool:
    return dtype in _NATIVE_FLAGS and not any(map(torch.cpu.get_capabilities().get, _NATIVE_FLAGS[dtype]))


@cache
def _idles_threads() -> bool:
    return torch.backends.mkl.is_available() and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows, large = math.prod(inputs.shape[:-1]), weight.numel() >= _SHARED_OUT_VALUES
    suffers = (
        large and 0 < rows <= _SHARED_OUT_ROWS and inputs.is_cpu and inputs.dtype == torch.float32 and _idles_threads()
    )
    if not suffers or (parts := math.gcd(len(weight), torch.get_num_threads())) == 1:
        return nn.functional.linear(inputs, weight, bias)
    # As a batch, each thread takes its own share of the weight's rows.
    shares = torch.bmm(inputs.reshape(1, rows, -1).expand(parts, -1, -1), weight.unflatten(0, (parts, -1)).mT)
    outputs = shares.transpose(0, 1).reshape(*inputs.shape[:-1], -1)
    return outputs if bias is None else outputs + bias


def matmul_dtype(inputs: Tensor) -> torch.dtype:
    """In which many rows are multiplied fastest."""
    return torch.float32 if inputs.is_cpu and _lacks_instructions(inputs.dtype) else inputs.dtype


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if torch.compiler.is_compiling():  # the questions below would break the graph
        return nn.functional.linear(inputs, weight, bias)
    widens = inputs.is_cpu and _lacks_instructions(inputs.dtype)
    if torch.is_grad_enabled() and (hasattr(weight, "again") or (widens and not weight.requires_grad)):
        outputs = frozen_matmul(inputs, {"weight": weight}, _multiply, _multiply_back)
        return outputs if bias is None else outputs + bias
    if not widens or inputs.numel() <= _FEW_ROWS * weight.shape[1]:
        return _product(inputs, weight, bias)
    wide, rows = inputs.float(), max(1, _BLOCK_VALUES // weight.shape[1])
    outputs = inputs.new_empty(*inputs.shape[:-1], len(weight))
    for start in range(0, len(weight), rows):  # a block at a time: a large fresh tensor costs more than its product
        block = slice(start, start + rows)
        outputs[..., block] = _product(wide, weight[block].float(), None if bias is None else bias[block].float())
    return outputs


Matmul = Callable[[Tensor, Mapping[str, Tensor]], Tensor]


def frozen_matmul(inputs: Tensor, weights: Mapping[str, Any], forward: Matmul, backward: Matmul) -> Tensor:
    """`forward(inputs, weights)`, of which autograd keeps nothing: no unpacked or widened copy, and no read buffer.

    A weight that is only borrowed has its value in `plain`, and `again()` fetches it for the backward pass.
    """
    sources = {name: getattr(weight, "again", None) or weight.detach for name, weight in weights.items()}
    plain = {name: getattr(weight, "plain", weight) for name, weight in weights.items()}
    return _Frozen.apply(
        inputs,
        lambda own: forward(own, plain),
        lambda gradient: backward(gradient, {name: source() for name, source in sources.items()}),
    )


class _Frozen(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, forward: Any, backward: Any) -> Tensor:
        context.multiply_back = backward
        return forward(inputs).detach()  # a view could not be changed in place

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.multiply_back(gradient), None, None


def _multiply(inputs: Tensor, weights: Mapping[str, Tensor]) -> Tensor:
    return linear(inputs, weights["weight"])


def _multiply_back(gradient: Tensor, weights: Mapping[str, Tensor]) -> Tensor:
    weight = weights["weight"]
    gradient = gradient.to(weight.dtype)  # autocast may have changed it
    if matmul_dtype(gradient) == weight.dtype:
        return gradient @ weight
    wide, rows = gradient.float().reshape(-1, len(weight)), max(1, _BLOCK_VALUES // weight.shape[1])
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

    def forward(self, inputs: Tensor) -> Tensor:
        return linear(inputs, self.weight, self.bias)


class Conv2d(nn.Conv2d):
    """With the same stride and padding on both axes."""

    output_axis = 1

    def forward(self, inputs: Tensor) -> Tensor:
        return conv2d(inputs, self.weight, self.bias, self.stride[0], int(self.padding[0]))
