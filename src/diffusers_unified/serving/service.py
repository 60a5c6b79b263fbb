"""From a request's fields to a ticket in the scheduler's queue, and the updates back."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from fastapi import Request

from ..engine.arguments import collected_warnings
from ..engine.events import TextStarted, TokenDecoded
from .answer_text import Vocabulary
from .chat_request import ChatRequest
from .errors import disconnected, refusing
from .image_reader import ImageReader
from .image_request import GenerationRequest
from .metrics import Metrics
from .options import ServerOptions
from .scheduler import Scheduler
from .ticket import Ticket
from .updates import Finished, Update, Updates

logger = logging.getLogger(__name__)

Value = TypeVar("Value")
_WORKERS = 4


@dataclass(frozen=True)
class Accepted:
    """A request that has passed every check."""

    ticket: Ticket
    updates: Updates
    prompt_tokens: int  # of its text
    warnings: list[str]
    arrival: float


class Service:
    """What the routes share."""

    def __init__(self, scheduler: Scheduler, options: ServerOptions) -> None:
        self.scheduler = scheduler
        self.backend = scheduler.backend
        self.options = options
        self.metrics = Metrics(scheduler)
        self.vocabulary = Vocabulary(self.backend.tokenizer)
        self.workers = ThreadPoolExecutor(_WORKERS, thread_name_prefix="serve-worker")
        self._watchers: set[asyncio.Task[None]] = set()  # the loop holds its tasks only weakly

    async def in_worker(self, function: Callable[..., Value], *arguments: object) -> Value:
        """For parsing, and for decoding and encoding images, which would hold up every stream."""
        return await asyncio.get_running_loop().run_in_executor(self.workers, function, *arguments)

    async def parse(self, parser: Callable[..., Value], body: object) -> Value:
        with refusing():
            return await self.in_worker(parser, body)

    async def start(self, request: Request, fields: ChatRequest | GenerationRequest) -> Accepted:
        is_live = fields.stream or (isinstance(fields, ChatRequest) and bool(fields.stop))
        accepted = await self.in_worker(self._check, fields, Updates(asyncio.get_running_loop(), is_live))
        self.scheduler.submit(accepted.ticket)
        watcher = asyncio.create_task(self._cancel_at_end(request, accepted.ticket))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        return accepted

    def _check(self, fields: ChatRequest | GenerationRequest, updates: Updates) -> Accepted:
        arrival = time.monotonic()
        images = ImageReader(self.options)
        partial_images = fields.partial_images if isinstance(fields, GenerationRequest) else 0
        with refusing(), collected_warnings() as warnings:
            params = self.backend.complete(fields.read(self.backend, images))
            prompt_tokens = self.backend.count_prompt_tokens(params)
            job = self.backend.create_job(params, updates.report, partial_images)
        for message in warnings:
            logger.warning(message)
        ticket = Ticket(params, job, updates.report, job.activation_bytes(), images.pixels)
        return Accepted(ticket, updates, prompt_tokens, warnings, arrival)

    async def _cancel_at_end(self, request: Request, ticket: Ticket) -> None:
        """The message comes when the client leaves, and also once the response is complete, as after a stop string."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self.scheduler.cancel(ticket)
        ticket.report(disconnected())

    async def follow(self, accepted: Accepted) -> AsyncIterator[Update]:
        """The request's updates, which are counted on their way."""
        metrics = self.metrics
        async for update in accepted.updates:
            if isinstance(update, TokenDecoded):
                metrics.generated_tokens.inc()
            elif isinstance(update, TextStarted):
                metrics.prompt_tokens.inc(update.prompt_tokens)
                metrics.cached_tokens.inc(update.reused_tokens)
            elif isinstance(update, Finished):
                metrics.images.inc(len(update.images))
            yield update

    def record_success(self, accepted: Accepted) -> None:
        self.metrics.successes.inc()
        self.metrics.latency.observe(time.monotonic() - accepted.arrival)
