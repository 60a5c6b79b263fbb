"""What the model's thread tells the HTTP thread of a request."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass

from PIL import Image

from ..engine.events import TextStarted, TokenDecoded
from .errors import ApiError

HEARTBEAT_SECONDS = 10


@dataclass(frozen=True)
class PartialImage:
    image: Image.Image


@dataclass(frozen=True)
class InlineImage:
    """An image at its place in an interleaved answer."""

    image: Image.Image


@dataclass(frozen=True)
class Finished:
    images: list[Image.Image]
    texts: list[str]


@dataclass(frozen=True)
class Heartbeat:
    """Nothing has happened for a while. A stream says so, or clients and proxies would give up on it."""


Update = TextStarted | TokenDecoded | PartialImage | InlineImage | Finished | Heartbeat
Report = Callable[[Update | ApiError], None]


class Updates:
    """Those of one request. Unless `is_live`, they are read only at the end, so that no token wakes the HTTP thread."""

    def __init__(self, loop: asyncio.AbstractEventLoop, is_live: bool) -> None:
        self._loop = loop
        self._is_live = is_live
        self._unread: deque[Update | ApiError] = deque()
        self._arrived = asyncio.Event()

    def report(self, update: Update | ApiError) -> None:
        """From any thread."""
        self._unread.append(update)
        if self._is_live or isinstance(update, Finished | ApiError):
            with suppress(RuntimeError):  # the loop has closed, after a drain that ran out of time
                self._loop.call_soon_threadsafe(self._arrived.set)

    async def __aiter__(self) -> AsyncIterator[Update]:
        """Ends after `Finished`, or raises the request's error."""
        while True:
            try:
                async with asyncio.timeout(HEARTBEAT_SECONDS):
                    await self._arrived.wait()
            except TimeoutError:
                yield Heartbeat()
            self._arrived.clear()
            while self._unread:
                update = self._unread.popleft()
                if isinstance(update, ApiError):
                    raise update
                yield update
                if isinstance(update, Finished):
                    return
