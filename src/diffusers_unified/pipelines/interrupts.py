"""diffusers' `pipe._interrupt = True`, for pipelines whose calls keep their state in jobs."""

import threading
from contextvars import ContextVar
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor

from ..engine.denoising import BoundCallback
from ..engine.params import StepCallback


@dataclass
class _Flags:
    """The `Job.interrupt` of each of a pipeline's calls."""

    alive: WeakSet[threading.Event] = field(default_factory=WeakSet)
    latest: threading.Event = field(default_factory=threading.Event)


_flags: WeakKeyDictionary[object, _Flags] = WeakKeyDictionary()
_lock = threading.Lock()
# The pipeline and the flag of the call whose step callback is running.
_in_callback: ContextVar[tuple[object, threading.Event] | None] = ContextVar("in_callback", default=None)


class Interruptible:
    """Inside a step callback, `_interrupt` is that call's alone. Set from anywhere else, it ends all running calls."""

    @property
    def interrupt(self) -> bool:
        """As in diffusers, a step callback that sets `pipe._interrupt = True` ends the denoising early."""
        return self._interrupt

    @property
    def _interrupt(self) -> bool:
        flag = _flag_of_callback(self) or _flags.get(self, _Flags()).latest
        return flag.is_set()

    @_interrupt.setter
    def _interrupt(self, value: bool) -> None:
        calling = _flag_of_callback(self)
        with _lock:
            addressed = [calling] if calling else list(_flags.get(self, _Flags()).alive)
        for flag in addressed:
            if value:
                flag.set()
            else:
                flag.clear()


def new_interrupt_flag(pipeline: Interruptible) -> threading.Event:
    flag = threading.Event()
    with _lock:
        flags = _flags.setdefault(pipeline, _Flags())
        flags.alive.add(flag)
        flags.latest = flag
    return flag


def bind_callback(pipeline: Interruptible, callback: StepCallback, flag: threading.Event) -> BoundCallback:
    def bound(step: int, timestep: Tensor, tensors: dict[str, Tensor]) -> dict[str, Tensor] | None:
        token = _in_callback.set((pipeline, flag))
        try:
            return callback(pipeline, step, timestep, tensors)
        finally:
            _in_callback.reset(token)

    return bound


def _flag_of_callback(pipeline: object) -> threading.Event | None:
    current = _in_callback.get()
    if current is None or current[0] is not pipeline:
        return None
    return current[1]
