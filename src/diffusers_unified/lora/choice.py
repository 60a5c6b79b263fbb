"""A call's own choice of adapters and of their strength.

peft keeps the choice on the model's layers, which all threads share. So a thread computes only while every other thread
that is computing has made the same choice, and they take turns between steps.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile
from typing import TypeAlias
from weakref import WeakKeyDictionary

from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import nn

from ..forking import notify_after_fork
from .modules import base_model

Layer: TypeAlias = BaseTunerLayer | ModulesToSaveWrapper


@dataclass(frozen=True)
class AdapterChoice:
    """
    Attributes:
        strengths: (name, strength) for each adapter to use. None means the model's active ones.
        scale: Multiplies every strength.
    """

    strengths: tuple[tuple[str, float], ...] | None = None
    scale: float = 1.0


ACTIVE_ADAPTERS = AdapterChoice()


@dataclass(frozen=True)
class _LayerState:
    """Put back as it was, since dividing by a scale would round."""

    layer: Layer
    active: str | list[str]
    is_disabled: bool
    scaling: dict[str, float]

    @classmethod
    def of(cls, layer: Layer) -> "_LayerState":
        return cls(layer, layer.active_adapter, layer.disable_adapters, dict(_scaling(layer)))

    def restore(self) -> None:
        _switch(self.layer, self.active, self.is_disabled)
        _scaling(self.layer).update(self.scaling)


def _switch(layer: Layer, active: str | list[str], is_disabled: bool) -> None:
    """peft's setters would also visit every loaded adapter, and change which parameters are trained."""
    layer._active_adapter = active
    layer._disable_adapters = is_disabled


def _scaling(layer: Layer) -> dict[str, float]:
    return vars(layer).get("scaling", {})


def _choose(choice: AdapterChoice, layer: Layer) -> None:
    if choice.strengths is not None:
        names = [name for name, _ in choice.strengths]
        if isinstance(layer, ModulesToSaveWrapper):
            names = [name for name in names if name in layer.modules_to_save]
        _switch(layer, names, is_disabled=False)
    if isinstance(layer, ModulesToSaveWrapper):
        return
    strengths = dict(choice.strengths or ())
    if not hasattr(layer, "scaling"):
        if choice.scale != 1 or any(strength != 1 for strength in strengths.values()):
            raise ValueError(f"The adapters of {type(layer).__module__} have no strength to scale.")
        return
    for name, strength in strengths.items():
        layer.set_scale(name, strength)
    for name in layer.active_adapters:
        if name in layer.scaling:
            layer.scaling[name] *= choice.scale


def check_loaded(models: Sequence[nn.Module], choice: AdapterChoice) -> None:
    loaded: dict[str, object] = {}
    for model in models:
        loaded |= getattr(model, "peft_config", {})
    for name, _ in choice.strengths or ():
        if name not in loaded:
            raise ValueError(f"No adapter is named {name!r:.80}. Those loaded are {list(loaded)}.")


class _Turns:
    """The threads that compute on one model, first come first served."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._computing: dict[int, AdapterChoice] = {}  # by thread; the choices are all equal
        self._waiting: dict[int, AdapterChoice] = {}
        self._before: list[_LayerState] = []
        notify_after_fork(self)

    def current(self) -> AdapterChoice | None:
        return self._computing.get(threading.get_ident())

    def switch(self, models: Sequence[nn.Module], choice: AdapterChoice | None) -> None:
        if choice == self.current():
            return
        thread = threading.get_ident()
        with self._changed:
            self._computing.pop(thread, None)
            self._restore_if_idle()
            self._changed.notify_all()
            if choice is None:
                return
            try:
                self._waiting[thread] = choice
                self._changed.wait_for(lambda: self._may_start(thread, choice))
                if not self._computing:
                    self._put_on(models, choice)
                self._computing[thread] = choice
            finally:
                self._waiting.pop(thread, None)
                self._restore_if_idle()
                self._changed.notify_all()

    def _may_start(self, thread: int, choice: AdapterChoice) -> bool:
        ahead = [self._waiting[other] for other in takewhile(lambda other: other != thread, self._waiting)]
        return all(other == choice for other in (*self._computing.values(), *ahead))

    def _put_on(self, models: Sequence[nn.Module], choice: AdapterChoice) -> None:
        if choice == ACTIVE_ADAPTERS:
            return
        check_loaded(models, choice)
        for model in models:
            if hasattr(model, "peft_config"):
                self._before += [_LayerState.of(layer) for layer in model.modules() if isinstance(layer, Layer)]
        for state in self._before:
            _choose(choice, state.layer)

    def _restore_if_idle(self) -> None:
        if not self._computing:
            for state in self._before:
                state.restore()
            self._before = []

    def after_fork(self) -> None:
        choice = self.current()
        self._changed = threading.Condition()
        self._computing = {} if choice is None else {threading.get_ident(): choice}
        self._waiting = {}
        self._restore_if_idle()


_turns: WeakKeyDictionary[nn.Module, _Turns] = WeakKeyDictionary()


@contextmanager
def adapters_in_use(models: Sequence[nn.Module], choice: AdapterChoice | None) -> Iterator[None]:
    """Compute with this choice. The first of the `models` stands for them all.

    None gives this thread's turn up, for a user's code that may change the adapters or wait for another call.
    """
    main = base_model(models[0])
    turns = _turns.get(main) or _turns.setdefault(main, _Turns())
    outer = turns.current()
    try:
        turns.switch(models, choice)
        yield
    finally:
        turns.switch(models, outer)
