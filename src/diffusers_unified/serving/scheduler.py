"""Continuous batching: requests join and leave between steps."""

import logging
import threading
from time import perf_counter
from typing import cast

from PIL import Image

from ..engine import events
from ..engine.arguments import collected_warnings
from ..engine.job import run_step
from ..engine.output import convert_images
from ..engine.params import Task
from ..memory.budget import format_bytes
from ..parallel.ranks import ranks_of
from .backend import Backend
from .errors import ApiError, failure, queue_full, unavailable
from .fairness import TimeShare, admit
from .ranks import Turn, announce, is_fatal
from .ticket import Ticket
from .updates import Finished, InlineImage

logger = logging.getLogger(__name__)

_IDLE_SECONDS = 1  # an idle scheduler still takes turns, which is how it notices a lost rank
_LARGEST_REQUESTS_QUEUED = 8  # their decoded images take far more memory than their bodies


class Scheduler:
    """`run` computes, in the thread that loaded the model. Any thread may call the other methods."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.limits = backend.limits
        self.ranks = ranks_of(backend.model)
        self.room = self.limits.activation_bytes or backend.activation_room()
        self.waiting: list[Ticket] = []
        self.running: list[Ticket] = []
        self.is_closed = False
        self._changed = threading.Condition()
        self._time_share = TimeShare()
        self._has_advised = self.limits.activation_bytes is not None  # that limit is the operator's own

    def check_queue(self, input_pixels: int = 0) -> None:
        with self._changed:
            if self.is_closed:
                raise unavailable()
            pixels = input_pixels + sum(ticket.input_pixels for ticket in self.waiting)
            if len(self.waiting) >= self.limits.queue or pixels > _LARGEST_REQUESTS_QUEUED * self.limits.input_pixels:
                raise queue_full()

    def submit(self, ticket: Ticket) -> None:
        with self._changed:
            self.check_queue(ticket.input_pixels)
            self.waiting.append(ticket)
            self._changed.notify()

    def cancel(self, ticket: Ticket) -> None:
        """A running job is dropped at the end of its step."""
        with self._changed:
            ticket.is_cancelled = True
            if ticket in self.waiting:
                self.waiting.remove(ticket)
        if not self.backend.shares_passes:  # its one step is the whole loop
            ticket.job.interrupt.set()

    def close(self) -> None:
        """Makes `run` return. Requests that are left get an error at once, however long the step takes."""
        with self._changed:
            self.is_closed = True
            for ticket in [*self.running, *self.waiting]:
                ticket.report(unavailable())
                self.cancel(ticket)
            self._changed.notify()

    def run(self) -> None:
        try:
            while not self.is_closed:
                with collected_warnings() as messages:
                    self._take_turn()
                for message in messages:
                    logger.warning(message)
            announce(self.ranks, Turn(is_last=True))
        finally:
            self.close()
            for ticket in self.running:
                ticket.job.close()

    def _take_turn(self) -> None:
        for ticket in [ticket for ticket in self.running if ticket.is_cancelled]:
            self._retire(ticket)
        joining = self._admit()
        stepping = self._time_share.choose(self.running)

        turn = Turn(
            joining={ticket.number: ticket.params for ticket in joining},
            running=[ticket.number for ticket in self.running],
            stepping=[ticket.number for ticket in stepping],
        )
        refusals = announce(self.ranks, turn)
        for ticket in joining:
            if ticket.number in refusals:
                self._retire(ticket)
                ticket.report(ApiError(refusals[ticket.number]))

        started = perf_counter()
        self._step([ticket for ticket in stepping if ticket.number not in refusals])
        self._time_share.charge(perf_counter() - started)

    def _admit(self) -> list[Ticket]:
        batch = self.limits.batch if self.backend.shares_passes else 1
        with self._changed:
            self._changed.wait_for(lambda: self.waiting or self.running or self.is_closed, _IDLE_SECONDS)
            joining = admit(self.waiting, self.running, batch, self.room)
            self.running += joining
            self.waiting = [ticket for ticket in self.waiting if ticket not in joining]
            lacks_memory = bool(self.waiting) and len(self.running) < batch
        if lacks_memory and not self._has_advised:
            self._has_advised = True
            logger.warning(
                "Requests are waiting for memory, as the weights leave %s. To run more at once, lower --max-memory.",
                format_bytes(self.room),
            )
        return joining

    def _step(self, tickets: list[Ticket]) -> None:
        by_job = {ticket.job: ticket for ticket in tickets}
        for job, event in run_step(list(by_job)):
            _pass_on(by_job[job], event)
        for ticket in tickets:
            if ticket.job.finished:
                self._finish(ticket)

    def _finish(self, ticket: Ticket) -> None:
        outcome: Finished | ApiError
        try:
            output = ticket.job.result()
            outcome = Finished(output.images, output.get("texts", []))
        except Exception as error:
            if is_fatal(error, self.ranks):
                raise
            outcome = failure(error)
        self._retire(ticket)
        ticket.report(outcome)

    def _retire(self, ticket: Ticket) -> None:
        ticket.job.close()
        self.running.remove(ticket)


def _pass_on(ticket: Ticket, event: events.Event) -> None:
    if isinstance(event, events.TextStarted | events.TokenDecoded):
        ticket.report(event)
    elif isinstance(event, events.DenoisingStarted):
        ticket.is_denoising = True
    elif isinstance(event, events.ImagesDecoded):
        ticket.is_denoising = False
        if ticket.params.task is Task.INTERLEAVED and event.pixels.isfinite().all():  # else the job fails at its end
            for image in cast(list[Image.Image], convert_images(list(event.pixels), "pil")):
                ticket.report(InlineImage(image))
