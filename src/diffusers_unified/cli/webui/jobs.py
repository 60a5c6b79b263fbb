"""The queue. One thread runs the model, and a job goes on whether or not its visitor's page is open."""

import secrets
import threading
import traceback
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from ...layers.model_plan import repeated_blocks
from ..mistakes import describe_mistake
from .forms import Form, Inputs
from .storage import StoredImage, with_short_names

MAX_JOBS = 16


class Stopped(Exception):
    """Unwinds the model's call."""


@dataclass(frozen=True)
class Progress:
    """What the page shows of a job. It is replaced whole, so that another thread can read it at any time."""

    status: str = "Starting"
    fraction: float | None = None  # of the denoising steps
    warnings: tuple[str, ...] = ()
    texts: tuple[str, ...] = ("",)  # what the model has decoded. An answer's images stand between them.
    previews: tuple[str, ...] = ()  # data URLs, of the images so far
    images: tuple[StoredImage, ...] = ()
    succeeded: bool = False


class QueuedJob:
    """One request, from when it is queued until it leaves the history.

    Attributes:
        pressed: When its button was pressed, by the browser's clock.
    """

    future: Future[None]

    def __init__(self, form: Form, inputs: Inputs, pressed: float) -> None:
        self.id = secrets.token_hex(8)
        self.form = form
        self.settings = form.read()
        self.inputs = inputs
        self.pressed = pressed
        self.progress = Progress()
        self.stopping = False

    @property
    def ended(self) -> bool:
        return self.future.done()

    def report(self, **changes: Any) -> None:
        self.progress = replace(self.progress, **changes)

    def stop(self) -> None:
        self.stopping = True
        self.future.cancel()

    def raise_if_stopped(self, *_: object) -> None:
        if self.stopping:
            raise Stopped


class JobQueue:
    def __init__(self, model: nn.Module) -> None:
        self._layers = repeated_blocks(model)
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="model")
        self._jobs: list[QueuedJob] = []
        self._lock = threading.Lock()

    def submit(self, job: QueuedJob, work: Callable[[QueuedJob], None]) -> None:
        with self._lock:
            active = [queued for queued in self._jobs if not queued.ended]
            if len(active) >= MAX_JOBS:
                raise ValueError(f"The queue is full, with {MAX_JOBS} requests. Try again later.")
            job.future = self._worker.submit(self._work, job, work)
            self._jobs = [*active, job]

    def status(self, job: QueuedJob) -> str:
        if job.future.cancelled():
            return "Stopped"
        jobs = self._jobs
        if job.ended or job not in jobs:
            return job.progress.status
        if job.stopping:
            return "Stopping"
        ahead = sum(not earlier.ended for earlier in jobs[: jobs.index(job)])
        return f"Waiting, {ahead} ahead" if ahead else job.progress.status

    def stop_all(self) -> None:
        for job in reversed(self._jobs):
            job.stop()

    def close(self) -> None:
        """Waits until the model has reached its next layer."""
        self.stop_all()
        self._worker.shutdown()

    def _work(self, job: QueuedJob, work: Callable[[QueuedJob], None]) -> None:
        worker = threading.current_thread()

        def show_warning(message: Warning | str, *_: object, **__: object) -> None:
            text = with_short_names(str(message), job.inputs.files)
            if threading.current_thread() is worker and text not in job.progress.warnings:
                job.report(warnings=(*job.progress.warnings, text))

        # A streamed model's step can take minutes, so a stop is looked for at each layer.
        hooks = [layer.register_forward_pre_hook(job.raise_if_stopped) for layer in self._layers]
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("always", UserWarning)
                warnings.showwarning = show_warning
                work(job)
        except Exception as error:
            job.report(status="Stopped" if job.stopping else _describe_failure(error, job.inputs))
        finally:
            job.report(fraction=None, previews=())
            for hook in hooks:
                hook.remove()


def _describe_failure(error: Exception, inputs: Inputs) -> str:
    mistake = describe_mistake(error)
    if mistake is None:
        traceback.print_exception(error)
        return "Error: an internal fault. The terminal of the app has the details."
    return f"Error: {with_short_names(mistake, inputs.files)}"
