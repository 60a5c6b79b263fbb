"""The child of a fork has its parent's locks, but not the threads that would release them."""

import os
import threading
from typing import Protocol
from weakref import WeakSet


class ForkAware(Protocol):
    def after_fork(self) -> None:
        """Called in the child, where only the thread that forked is left."""


_watchers: WeakSet[ForkAware] = WeakSet()


def notify_after_fork(watcher: ForkAware) -> None:
    _watchers.add(watcher)


def _notify() -> None:
    for watcher in list(_watchers):
        watcher.after_fork()


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_notify)


class ForkSafeLock:
    """A reentrant lock that a child finds free, unless the thread that forked holds it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        notify_after_fork(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def after_fork(self) -> None:
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock = threading.RLock()
