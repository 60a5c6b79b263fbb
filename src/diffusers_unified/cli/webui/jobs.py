"""The queue: one thread runs the model, and each request watches its own job."""

import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image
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
    image: Image.Image | str | None = None  # a preview, or the file of the result
    finished: bool = False


class QueuedJob:
    """One visitor's request, from when it is queued until it ends."""

    future: Future[None]

    def __init__(self, visitor: str) -> None:
        self.visitor = visitor
        self.progress = Progress()
        self._stopping = False

    def report(self, **changes: Any) -> None:
        self.progress = replace(self.progress, **changes)

    def stop(self) -> None:
        self._stopping = True
        self.future.cancel()

    def raise_if_stopped(self, *_: object) -> None:
        if self._stopping:
            raise Stopped


class JobQueue:
    def __init__(self, model: nn.Module) -> None:
        self._layers = repeated_blocks(model)
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="model")
        self._jobs: list[QueuedJob] = []
        self._lock = threading.Lock()

    def run(self, visitor: str, work: Callable[[QueuedJob], None]) -> Iterator[Progress]:
        """Yields at each change, and once at the end. A caller that goes away stops its job."""
        job = QueuedJob(visitor)
        with self._lock:
            self._jobs = [queued for queued in self._jobs if not queued.future.done()]
            has_room = len(self._jobs) < MAX_JOBS
            if has_room:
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
                    shown = now
                    yield now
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

    def _ahead_of(self, job: QueuedJob) -> int:
        jobs = self._jobs
        if job not in jobs:
            return 0
        return sum(not earlier.future.done() for earlier in jobs[: jobs.index(job)])

    def _work(self, job: QueuedJob, work: Callable[[QueuedJob], None]) -> None:
        worker = threading.current_thread()

        def note(message: Warning | str, *_: object, **__: object) -> None:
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
            mistake = describe_mistake(error)
            if mistake is None:
                traceback.print_exc()
            job.report(status=f"Error: {mistake or 'an internal fault. The terminal of the app has the details.'}")
        finally:
            for hook in hooks:
                hook.remove()
