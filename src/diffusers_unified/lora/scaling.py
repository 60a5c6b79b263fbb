"""Change the strength of adapters for the length of one call."""

import math
from collections.abc import Iterator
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


def _strengths(layer: BaseTunerLayer) -> dict[str, float]:
    if not hasattr(layer, "scaling"):
        raise ValueError(f"The adapters of {type(layer).__module__} have no strength to scale.")
    return layer.scaling
