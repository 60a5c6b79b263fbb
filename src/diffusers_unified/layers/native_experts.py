"""Whether routed experts are plain enough for the native kernel to run them all in one call."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from ..native.formats import NativeFormat

BASE_LAYER = "base_layer"  # the child of an adapter's layer


class NativeExperts(NamedTuple):
    formats: list[NativeFormat]  # of each projection
    gate_is_first: bool


def describe_experts(experts: Sequence[nn.Module]) -> NativeExperts | None:
    """None unless they are SwiGLU networks of the same formats, whose modules need not be called.

    An expert says so with `gate_is_first`, and a projection with `native_format`. An adapter's layer has neither,
    so it counts only while it is switched off.
    """
    gate_is_first = getattr(experts[0], "gate_is_first", None) if experts else None
    if gate_is_first is None:
        return None
    formats = _formats(experts[0])
    if formats is None or any(_formats(expert) != formats for expert in experts[1:]):
        return None
    return NativeExperts(formats, gate_is_first)


def _formats(expert: nn.Module) -> list[NativeFormat] | None:
    if is_intercepted(expert):
        return None
    formats = []
    for projection in expert._modules.values():
        format = plain_format(projection)
        if format is None:
            return None
        formats.append(format)
    return formats


def plain_format(projection: nn.Module | None) -> NativeFormat | None:
    """If one native matmul with `tensors_of(projection)` can stand for a call of the module."""
    if projection is None or is_intercepted(projection):
        return None
    if BASE_LAYER not in projection._modules:
        has_own_weight = "weight" in projection._parameters  # a wrapper or a parametrisation only passes one on
        return getattr(projection, "native_format", None) if has_own_weight else None
    is_off = projection.disable_adapters or not projection.active_adapters
    return plain_format(projection._modules[BASE_LAYER]) if is_off and not projection.merged else None


def tensors_of(projection: nn.Module) -> list[Tensor]:
    """Without an adapter's. `parameters()` would take longer than a small matmul."""
    if (base_layer := projection._modules.get(BASE_LAYER)) is not None:
        return tensors_of(base_layer)
    return [tensor for tensor in projection._parameters.values() if tensor is not None]


def is_intercepted(module: nn.Module) -> bool:
    """Offloading replaces a module's `forward`, and calibration hooks it."""
    return "forward" in module.__dict__ or bool(module._forward_pre_hooks or module._forward_hooks)
