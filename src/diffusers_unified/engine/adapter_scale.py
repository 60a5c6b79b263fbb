"""`attention_kwargs={"scale": ...}`: the adapters' strength for one call.

The strength is kept on the model's layers, which all threads share. So a thread computes only while every other thread
that is computing wants the same scale, and they take turns between passes.
"""

import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from weakref import WeakKeyDictionary

from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from ..lora.scaling import scaled_adapters
from .arguments import real_number, warn


def read_adapter_scale(attention_kwargs: object, model: nn.Module) -> float:
    if attention_kwargs is None:
        return 1.0
    if not isinstance(attention_kwargs, Mapping) or set(attention_kwargs) - {"scale"}:
        raise ValueError(
            f"`attention_kwargs` is {attention_kwargs!r:.80}, but it takes only the adapters' strength, as in "
            "{'scale': 0.5}."
        )
    scale = real_number(attention_kwargs.get("scale", 1.0), "attention_kwargs['scale']")
    if scale == 1:
        return scale
    layers = [layer for layer in model.modules() if isinstance(layer, BaseTunerLayer)]
    if any(layer.merged for layer in layers):
        raise ValueError("An adapter that peft has merged cannot be scaled by `attention_kwargs`. Unmerge it first.")
    if not any(layer.active_adapters and not layer.disable_adapters for layer in layers):
        warn("attention_kwargs['scale'] has no effect, as no adapter is active. Fused adapters keep their strength.")
    return scale


class _Turns:
    """The threads that compute on one model."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._threads: list[int] = []
        self._scale = 1.0
        self._scaling = ExitStack()

    def enter(self, model: nn.Module, scale: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._threads or self._scale == scale)
            if not self._threads:
                self._scaling.enter_context(scaled_adapters(model, scale))
                self._scale = scale
            self._threads.append(threading.get_ident())

    def leave(self) -> None:
        with self._changed:
            with suppress(ValueError):  # Ctrl-C may have ended its wait after a pause
                self._threads.remove(threading.get_ident())
            if not self._threads:
                self._scaling.close()
                self._changed.notify_all()


_turns: WeakKeyDictionary[nn.Module, _Turns] = WeakKeyDictionary()


@contextmanager
def at_adapter_scale(model: nn.Module, scale: float) -> Iterator[None]:
    turns = _turns.setdefault(model, _Turns())
    turns.enter(model, scale)
    try:
        yield
    finally:
        turns.leave()


@contextmanager
def pause_adapter_scale(model: nn.Module, scale: float) -> Iterator[None]:
    """Inside `at_adapter_scale`, for a user's code, which may change the adapters or wait for another call."""
    turns = _turns[model]
    turns.leave()
    try:
        yield
    finally:
        turns.enter(model, scale)
