"""Keep the adapters' strengths through a call that diffusers scales."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn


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
