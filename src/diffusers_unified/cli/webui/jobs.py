"""The queue: one thread runs the model, and each request watches its own job."""

import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from ...layers.model_plan import repeated_blocks
from ..mistakes import describe_mistake

MAX_JOBS = 16
_REFRESH_SECONDS = 0.15


class Stopped(Exception):
    """Unwinds the model's call."""


@dataclass(frozen=True)
class Progress:
    """What the page shows of a job."""

    status: str = "Starting"
    notes: tuple[str, ...] = ()
    text: str = ""
    picture: Any = None  # a preview, or the file of the result
    finished: bool = False


class Job:
    future: Future[None]

    def __init__(self, visitor: str) -> None:
        self.visitor, self.progress = visitor, Progress()
        self._stopping = False

    def report(self, **changes: Any) -> None:
        self.progress = replace(self.progress, **changes)

    def stop(self) -> None:
        self._stopping = True
        self.future.cancel()

    def raise_if_stopped(self, *_: Any) -> None:
        if self._stopping:
            raise Stopped


class JobQueue:
    def __init__(self, model: nn.Module) -> None:
        self._layers = repeated_blocks(model)
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="model")
        self._jobs: list[Job] = []
        self._lock = threading.Lock()

    def run(self, visitor: str, work: Callable[[Job], None]) -> Iterator[Progress]:
        """Yields at each change, and once at the end. A caller that goes away stops its job."""
        job = Job(visitor)
        with self._lock:
            self._jobs = [own for own in self._jobs if not own.future.done()]
            if has_room := len(self._jobs) < MAX_JOBS:
                job.future = self._worker.submit(self._work, job, work)
                self._jobs.append(job)
        if not has_room:
            yield Progress(f"Error: the queue is full, with {MAX_JOBS} requests. Try again later.")
            return
        shown = None
        try:
            while not job.future.done():
                ahead = self._ahead_of(job)
                now = Progress(f"Waiting for {ahead} earlier request(s)") if ahead else job.progress
                if now != shown:
                    yield (shown := now)
                wait([job.future], _REFRESH_SECONDS)
            yield Progress("Stopped") if job.future.cancelled() else job.progress
        finally:
            job.stop()

    def stop(self, visitor: str) -> None:
        for job in reversed(self._jobs):
            if job.visitor == visitor:
                job.stop()

    def close(self) -> None:
        for job in reversed(self._jobs):
            job.stop()
        self._worker.shutdown()

    def _ahead_of(self, job: Job) -> int:
        jobs = self._jobs
        return sum(not own.future.done() for own in jobs[: jobs.index(job)]) if job in jobs else 0

    def _work(self, job: Job, work: Callable[[Job], None]) -> None:
        worker = threading.current_thread()

        def note(message: Warning | str, *_: Any, **__: Any) -> None:
            if threading.current_thread() is worker and str(message) not in job.progress.notes:
                job.report(notes=(*job.progress.notes, str(message)))

        # A streamed model's step can take minutes, so a stop is looked for at each layer.
        hooks = [layer.register_forward_pre_hook(job.raise_if_stopped) for layer in self._layers]
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("always", UserWarning)
                warnings.showwarning = note
                work(job)
        except Stopped:
            job.report(status="Stopped")
        except Exception as error:
            if (mistake := describe_mistake(error)) is None:
                traceback.print_exc()
            job.report(status=f"Error: {mistake or 'an internal fault. The terminal of the app has the details.'}")
        finally:
            for hook in hooks:
                hook.remove()
