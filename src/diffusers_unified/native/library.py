"""Whether the extension was built, and which of its instruction sets runs."""

import os
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

KERNEL_VARIABLE = "DIFFUSERS_UNIFIED_CPU_KERNEL"
_OFF = "none"
_NAMES = ("avx512_vnni", "avx2", "neon")
_DTYPES = (torch.bfloat16, torch.float32, torch.float16)

try:
    from . import extension  # after torch, whose threads it shares
except ImportError:
    IS_BUILT = False
else:
    IS_BUILT = True


@dataclass(frozen=True)
class NativeKernel:
    name: str | None  # of the instruction set, or None if there is none to run
    reason: str
    number: int = 0  # by which the extension knows it


def instruction_sets() -> tuple[str, ...]:
    """Those that were built and that this processor has, the fastest first."""
    return extension.instruction_sets() if IS_BUILT else ()


@cache
def native_kernel() -> NativeKernel:
    wanted = os.environ.get(KERNEL_VARIABLE, "")
    available = instruction_sets()
    if wanted == _OFF:
        return NativeKernel(None, f"{KERNEL_VARIABLE} is {_OFF}")
    if wanted and wanted not in available:
        problem = "which does not run here" if wanted in _NAMES else "which is not a kernel"
        choices = " or ".join([*available, _OFF])
        raise ValueError(f"{KERNEL_VARIABLE} is {wanted!r}, {problem}. Set it to {choices}, or unset it.")
    if not IS_BUILT:
        return NativeKernel(None, "it was not built; install GCC or Clang, and then this package again")
    if not available:
        return NativeKernel(None, "it needs AVX2 or NEON")
    reason = f"{KERNEL_VARIABLE} names it" if wanted else "the fastest that this processor has"
    if not extension.has_threads():
        reason += "; on one thread, as this build of torch shares no OpenMP threads"
    name = wanted or available[0]
    return NativeKernel(name, reason, available.index(name))


def runs_beside(tensor: Tensor) -> bool:
    """Whether there is a kernel for the tensor's device. It cannot be traced."""
    return tensor.is_cpu and not torch.compiler.is_compiling() and native_kernel().name is not None


def takes(activations: Tensor) -> bool:
    """The kernel gives no gradients, and a subclass of Tensor may have no memory of its own."""
    return (
        runs_beside(activations)
        and type(activations) is Tensor
        and activations.dtype in _DTYPES
        and not torch.is_grad_enabled()
    )
