"""Which kernels a model gets on a device, and why, for `plan` and `check`."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import torch

from ..layers.experts import choose_experts_kernel
from ..layers.kernel_choice import Choice, with_timing
from ..long_context.sparse import choose_sparse_kernel
from ..memory.budget import check_usable
from ..memory.units import Kind, Unit
from ..native.library import native_kernel
from ..quantization.formats import NATIVE_ROWS, Int4, Int8
from ..quantization.kernels import ROW_RANGES

# A format is known by the name of its scales, which a model that has not been loaded has too.
_INT8_SCALES = {"row_scales", "SCB"}
_INT4_SCALES = {"group_scales"}
_NF4_SCALES = {"absmax"}

Kernel = TypeVar("Kernel")


@dataclass(frozen=True)
class KernelReport:
    operation: str
    kernel: str | None  # None for a device that is not here
    reason: str
    seconds: dict[str, float] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.operation}: {self.kernel or 'not chosen'} ({self.reason})"


def report_kernels(
    units: Sequence[Unit], streamed: Collection[Unit], device: torch.device, dtype: torch.dtype, is_pipeline: bool
) -> list[KernelReport]:
    """A language model's experts are left out, as transformers chooses how the resident ones run."""
    report = partial(_report, device, dtype)
    parts: set[str] = set()
    for unit in units:
        parts.update(weight.name.rpartition(".")[2] for weight in unit.weights)
    is_native = device.type == "cpu" and native_kernel().name is not None
    reports = []
    for name, scales, format in (("int8", _INT8_SCALES, Int8), ("int4", _INT4_SCALES, Int4)):
        if parts & scales:
            for rows, described in ROW_RANGES.items():
                if rows > NATIVE_ROWS or not is_native:
                    reports.append(report(f"{name} matmul of {described}", partial(format.choose_kernel, rows)))
    if parts & _NF4_SCALES:
        reports.append(KernelReport("NF4 matmul", "unpacking", "NF4 has no fused kernel"))

    experts = [unit for unit in units if unit.kind is Kind.EXPERT]
    if experts and is_pipeline:
        is_quantized = any(weight.packed for unit in experts for weight in unit.weights)
        if is_quantized or any(unit.kind is Kind.EXPERT for unit in streamed):
            state = "quantised" if is_quantized else "streamed"
            operation = "experts of many tokens" if is_native else "experts"
            reports.append(KernelReport(operation, "one expert at a time", f"{state} experts cannot be grouped"))
        else:
            reports.append(report("experts", choose_experts_kernel))
    if device.type == "cuda":  # nothing else has a second kernel for it
        reports.append(report("sparse attention, if enabled", choose_sparse_kernel))
    return [*reports, _report_native()]


def _report_native() -> KernelReport:
    """Beside a GPU it matters too, for the experts that the CPU computes."""
    operation = "CPU matmuls and experts of a few tokens"
    kernel = native_kernel()
    if kernel.name is not None:
        return KernelReport(operation, f"native, {kernel.name}", kernel.reason)
    loss = "text is decoded several times more slowly on the CPU without the native kernel"
    return KernelReport(operation, "torch", f"{loss}: {kernel.reason}")


def _report(
    device: torch.device,
    dtype: torch.dtype,
    operation: str,
    choose: Callable[[torch.device, torch.dtype], Choice[Kernel]],
) -> KernelReport:
    try:
        check_usable(device)
    except ValueError:
        return KernelReport(operation, None, f"{device} is not here to be timed")
    choice = with_timing(choose(device, dtype))
    return KernelReport(operation, choice.name, choice.reason, dict(choice.seconds))
