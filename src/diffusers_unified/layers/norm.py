"""RMSNorm. On a CPU torch makes it of seven calls, which for a few tokens take longer than their arithmetic."""

import torch
from torch import Tensor, nn

from ..native import library, operations

_MOST_NATIVE_VALUES = 2**16  # the native norm has one thread


class RMSNorm(nn.RMSNorm):
    """Over the last axis, with a weight and an epsilon."""

    eps: float

    def forward(self, hidden: Tensor) -> Tensor:
        weight = self.weight
        has_native_dtype = weight.dtype is hidden.dtype and hidden.dtype is not torch.float16
        if library.takes(hidden) and has_native_dtype and hidden.numel() <= _MOST_NATIVE_VALUES:
            return operations.rms_norm(hidden, weight, self.eps)
        return super().forward(hidden)
