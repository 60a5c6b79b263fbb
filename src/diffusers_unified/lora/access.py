"""Which threads may use a model at once. Calls share it, and a change of its adapters waits until they have ended."""

import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import wraps
from itertools import count, takewhile
from typing import Any, Protocol, TypeVar, cast
from weakref import WeakKeyDictionary, ref

import torch
from torch import nn

from ..forking import notify_after_fork
from ..memory.streaming import Pipeline, exclusive, streaming_of
from ..parallel.ranks import ranks_of
from .choice import ACTIVE_ADAPTERS, adapters_in_use
from .modules import base_model, moves_weights

RESERVED_SECONDS = 1.0  # after a change, other threads' changes wait this long for the call that it was made for
_revisions = count()
_Method = TypeVar("_Method", bound=Callable[..., Any])


class HasTransformer(Pipeline, Protocol):
    transformer: Any


Subject = nn.Module | HasTransformer


class Use(Enum):
    CALL = auto()
    SOLE_CALL = auto()  # keeps its state on the pipeline, as diffusers' own loops do
    CHANGE = auto()


@dataclass(eq=False)
class Hold:
    use: Use
    activation_bytes: int
    thread: int = field(default_factory=threading.get_ident)


class ModelAccess:
    """A fair lock for readers and writers. A thread never waits for itself, so a step callback may change adapters.

    Attributes:
        revision: Differs between models, and after each change other than a choice among the loaded adapters.
    """

    def __init__(self, model: nn.Module) -> None:
        self.revision = next(_revisions)
        self._model = ref(model)
        self._changed = threading.Condition()
        # Tuples, as the garbage collector may release an abandoned job's hold in the middle of a loop over them.
        self._held: tuple[Hold, ...] = ()
        self._waiting: tuple[Hold, ...] = ()
        self._reserved_for: int | None = None
        self._reserved_until = 0.0
        self._has_computed = False
        self._has_lost_workers = False
        self._is_broken = False
        notify_after_fork(self)

    @property
    def activation_bytes(self) -> int:
        """What the running jobs expect to need."""
        return sum(hold.activation_bytes for hold in self._held)

    def acquire(self, use: Use, activation_bytes: int = 0) -> Hold:
        self._recover_from_fork()
        hold = Hold(use, activation_bytes)
        with self._changed:
            is_nested = self._is_holding(hold.thread)
            if not is_nested:
                self._wait_in_line(hold)
            elif use is Use.CHANGE:
                self._wait_inside_call(hold)
            self._held += (hold,)
            self._has_computed |= use is not Use.CHANGE
        return hold

    def release(self, hold: Hold) -> None:
        with self._changed:
            self._held = tuple(other for other in self._held if other is not hold)
            if hold.use is Use.CHANGE and not self._is_holding(hold.thread):
                self._reserved_for = hold.thread
                self._reserved_until = time.monotonic() + RESERVED_SECONDS
            self._changed.notify_all()

    def _wait_in_line(self, hold: Hold) -> None:
        is_first = self._reserved_for == hold.thread
        if is_first:
            self._reserved_for = None
        with self._in_line(hold, is_first):
            while True:
                ahead = takewhile(lambda other: other is not hold, self._waiting)
                if any(self._conflicts(hold, other) for other in (*self._held, *ahead)):
                    self._changed.wait()
                elif hold.use is Use.CHANGE and (seconds := self._seconds_reserved()) > 0:
                    self._changed.wait(seconds)
                else:
                    return

    def _wait_inside_call(self, change: Hold) -> None:
        if any(self._is_holding(other.thread) for other in self._waiting):
            raise RuntimeError(
                "Two running calls both change the model's adapters from a callback, and each would alter the other's "
                "result. Make such calls one at a time."
            )
        with self._in_line(change, is_first=True):
            self._changed.wait_for(lambda: all(other.thread == change.thread for other in self._held))

    @contextmanager
    def _in_line(self, hold: Hold, is_first: bool) -> Iterator[None]:
        try:
            self._waiting = (hold, *self._waiting) if is_first else (*self._waiting, hold)
            yield
        finally:
            self._waiting = tuple(other for other in self._waiting if other is not hold)
            self._changed.notify_all()

    def _is_holding(self, thread: int) -> bool:
        return any(hold.thread == thread for hold in self._held)

    def _seconds_reserved(self) -> float:
        return 0.0 if self._reserved_for is None else self._reserved_until - time.monotonic()

    def _conflicts(self, hold: Hold, other: Hold) -> bool:
        if hold.use is not Use.CALL or other.use is not Use.CALL:
            return True
        model = cast(nn.Module, self._model())
        return bool(streaming_of(model)) or ranks_of(model).world.size > 1 or moves_weights(model)

    def after_fork(self) -> None:
        survivor = threading.get_ident()
        self._is_broken |= any(hold.thread != survivor and hold.use is not Use.CALL for hold in self._held)
        self._has_lost_workers = self._has_computed
        self._changed = threading.Condition()
        self._held = tuple(hold for hold in self._held if hold.thread == survivor)
        self._waiting = ()
        self._reserved_for = None

    def _recover_from_fork(self) -> None:
        if self._is_broken:
            raise RuntimeError(
                "This process was forked while another thread was changing adapters or running FLUX.1, so its copy of "
                "the model is half changed. Fork between calls, or start the process with the 'spawn' method."
            )
        if self._has_lost_workers and torch.get_num_threads() > 1:
            torch.set_num_threads(1)  # OpenMP would wait for ever for its workers
            warnings.warn(
                "This process was forked after a call, so torch computes on one CPU thread. To use more, fork before "
                "the first call, or start the process with the 'spawn' method.",
                stacklevel=1,
            )
        self._has_lost_workers = False


_accesses: WeakKeyDictionary[nn.Module, ModelAccess] = WeakKeyDictionary()


def access_to(model: nn.Module) -> ModelAccess:
    model = base_model(model)
    return _accesses.get(model) or _accesses.setdefault(model, ModelAccess(model))


@contextmanager
def holding(subject: Subject, use: Use = Use.CALL) -> Iterator[None]:
    access = access_to(_main_model(subject))
    hold = access.acquire(use)
    try:
        with exclusive(subject):
            yield
    finally:
        access.release(hold)


@contextmanager
def computing(subject: Subject) -> Iterator[None]:
    """For work with the active adapters that is not a job."""
    with holding(subject), adapters_in_use([_main_model(subject)], ACTIVE_ADAPTERS):
        yield


@contextmanager
def selecting(subject: Subject) -> Iterator[None]:
    """For a choice among the loaded adapters. Any other change is made inside `changing`."""
    with adapters_in_use([_main_model(subject)], None), holding(subject, Use.CHANGE):
        yield


@contextmanager
def changing(subject: Subject) -> Iterator[None]:
    with selecting(subject):
        try:
            yield
        finally:
            access_to(_main_model(subject)).revision = next(_revisions)


def between_calls(method: _Method) -> _Method:
    """Runs a method of a pipeline or a model inside `changing`."""

    @wraps(method)
    def locked(self: Subject, *arguments: Any, **options: Any) -> Any:
        with changing(self):
            return method(self, *arguments, **options)

    return cast(_Method, locked)


def _main_model(subject: Subject) -> nn.Module:
    if isinstance(subject, nn.Module):
        return subject
    if subject.transformer is not None:
        return subject.transformer
    return next(model for model in subject.components.values() if isinstance(model, nn.Module))  # FLUX's encoders alone
