"""Change the strength of adapters for the length of one call."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from numbers import Real

from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn


@contextmanager
def scaled_adapters(model: nn.Module, scale: float) -> Iterator[None]:
    """Multiply the strength of the active adapters. The old values are put back, since dividing would round."""
    if not isinstance(scale, Real) or not math.isfinite(scale):
        raise ValueError(f"The adapters' `scale` is {scale!r}. Give a number.")
    previous: list[tuple[dict[str, float], str, float]] = []
    try:
        if scale != 1:
            for layer in model.modules():
                if isinstance(layer, BaseTunerLayer):
                    strengths = _strengths(layer)
                    for name in strengths.keys() & layer.active_adapters:
                        previous.append((strengths, name, strengths[name]))
                        strengths[name] *= scale
        yield
    finally:
        for strengths, name, strength in previous:
            strengths[name] = strength


@contextmanager
def strengths_kept(models: Iterable[nn.Module]) -> Iterator[None]:
    """Undo diffusers' own scaling exactly. It divides by the scale afterwards, and after 0 sets every strength to 1."""
    layers = [layer for model in models for layer in model.modules() if isinstance(layer, BaseTunerLayer)]
    previous = [(layer.scaling, dict(layer.scaling)) for layer in layers if hasattr(layer, "scaling")]
    try:
        yield
    finally:
        for strengths, values in previous:
            strengths.update(values)


def _strengths(layer: BaseTunerLayer) -> dict[str, float]:
    if not hasattr(layer, "scaling"):
        raise ValueError(f"The adapters of {type(layer).__module__} have no strength to scale.")
    return layer.scaling
