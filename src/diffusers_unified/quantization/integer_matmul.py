"""Matmuls of many rows in int8 on a GPU, whose tensor cores multiply integers at twice the rate of floats or more.

The inputs are rounded to int8 first. Each `BLOCK` inputs of a row have their own scale, so an outlier spoils no others.
"""

import os
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..layers.kernel_choice import Candidate, triton_obstacle

INTEGER_VARIABLE = "DIFFUSERS_UNIFIED_INTEGER_MATMUL"
BLOCK = 64  # or the weights' group, if that is smaller


def integer_matmul(inputs: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    """The weights are `Int4`'s parts, or (outputs, inputs) int8 codes with (outputs,) or (outputs, groups) scales."""
    from . import integer_kernels

    return integer_kernels.matmul(inputs, codes, scales, BLOCK)


def round_inputs(inputs: Tensor, block: int = BLOCK) -> Tensor:
    """The values that `integer_matmul` multiplies in the place of (rows, inputs), in float32."""
    blocks = pad(inputs, (0, -inputs.shape[1] % block)).float().unflatten(1, (-1, block))
    step = (blocks.abs().amax(dim=-1, keepdim=True) / 127).clamp_min(1e-30)
    rounded = (blocks / step + 0.5).floor() * step
    return rounded.flatten(1)[:, : inputs.shape[1]]


def integer_setting() -> bool | None:
    """Whether the user wants it. None leaves that to a timing."""
    setting = os.environ.get(INTEGER_VARIABLE, "")
    if setting not in ("", "0", "1"):
        raise ValueError(f"{INTEGER_VARIABLE} is {setting!r}. Set it to 0 or 1, or unset it.")
    return setting == "1" if setting else None


def integer_candidate(
    device: torch.device, dtype: torch.dtype
) -> Candidate[Callable[[Tensor, Tensor, Tensor], Tensor] | None]:
    obstacle = f"{INTEGER_VARIABLE} is 0" if integer_setting() is False else triton_obstacle(device, dtype)
    if obstacle is None and torch.cuda.get_device_capability(device) < (8, 0):
        obstacle = "the integer kernel needs compute capability 8"
    return Candidate("Triton in integers", integer_matmul, obstacle)
