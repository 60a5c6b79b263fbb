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
_GATHERING_SECONDS = 0.1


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
    """Those of one request. Waking the HTTP thread takes a core from the model, so it is done seldom.

    Unless `is_live`, they are read only at the end. Live ones that come in quick succession are read together.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, is_live: bool) -> None:
        self._loop = loop
        self._is_live = is_live
        self._is_listening = False
        self._unread: deque[Update | ApiError] = deque()
        self._arrived = asyncio.Event()

    def report(self, update: Update | ApiError) -> None:
        """From any thread."""
        self._unread.append(update)
        if self._is_listening or isinstance(update, Finished | ApiError):
            with suppress(RuntimeError):  # the loop has closed, after a drain that ran out of time
                self._loop.call_soon_threadsafe(self._arrived.set)

    async def __aiter__(self) -> AsyncIterator[Update]:
        """Ends after `Finished`, or raises the request's error."""
        while True:
            self._is_listening = self._is_live
            has_news = bool(self._is_live and self._unread) or await self._wait(HEARTBEAT_SECONDS)
            self._is_listening = False
            if not has_news:
                yield Heartbeat()
            while self._unread:
                update = self._unread.popleft()
                if isinstance(update, ApiError):
                    raise update
                yield update
                if isinstance(update, Finished):
                    return
            if self._is_live:
                await self._wait(_GATHERING_SECONDS)

    async def _wait(self, seconds: float) -> bool:
        """Whether `report` ended the wait."""
        try:
            async with asyncio.timeout(seconds):
                await self._arrived.wait()
        except TimeoutError:
            return False
        self._arrived.clear()
        return True
