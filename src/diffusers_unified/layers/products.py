"""Matrix products and convolutions that stay fast in half precision on a CPU with no instructions for it.

There, torch's own kernels are 5 to 100 times slower than converting to float32 and back.
"""

from functools import cache

import torch
from torch import Tensor, nn

_NATIVE_FLAGS = {torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"), torch.float16: ("avx512_fp16", "amx_fp16")}
_FEW_ROWS = 3  # up to here a product is bound by reading the weights, and torch's vector code is the faster
_BLOCK_VALUES = 2**21


@cache
def _lacks_instructions(dtype: torch.dtype) -> bool:
    return dtype in _NATIVE_FLAGS and not any(map(torch.cpu.get_capabilities().get, _NATIVE_FLAGS[dtype]))


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if inputs.numel() <= _FEW_ROWS * weight.shape[1] or not (inputs.is_cpu and _lacks_instructions(inputs.dtype)):
        return nn.functional.linear(inputs, weight, bias)
    wide, rows = inputs.float(), max(1, _BLOCK_VALUES // weight.shape[1])
    outputs = inputs.new_empty(*inputs.shape[:-1], len(weight))
    for start in range(0, len(weight), rows):  # a block at a time: a large fresh tensor costs more than its product
        block = slice(start, start + rows)
        outputs[..., block] = nn.functional.linear(
            wide, weight[block].float(), None if bias is None else bias[block].float()
        )
    return outputs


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
