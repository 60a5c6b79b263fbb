"""Stop a run on Ctrl-C or SIGTERM, but never in the middle of an update or a save."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Stopped(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__()
        self.exit_status = 128 + number


class StopSignals:
    """A signal raises `Stopped` at once, as a step on a streamed model may outlast a scheduler's patience."""

    def __init__(self) -> None:
        self._received: int | None = None
        self._is_deferring = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():  # no other may set a handler
                for number in _SIGNALS:
                    previous = signal.getsignal(number)
                    if previous not in (signal.SIG_IGN, None):  # nohup has its way
                        signal.signal(number, self._handle)
                        stack.callback(signal.signal, number, previous)
            yield

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """A signal that comes during the block takes effect at its end."""
        self._is_deferring = True
        try:
            yield
        finally:
            self._is_deferring = False
        if self._received is not None:
            raise Stopped(self._received)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._received is not None:  # a launcher passes on the Ctrl-C that the terminal has sent already
            return
        self._received = number
        if not self._is_deferring:
            raise Stopped(number)
