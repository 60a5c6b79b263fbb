"""A job holds all the state of one call. `run_step` advances any number of jobs together.

A job's work is a Python generator. It reads from top to bottom like a plain function, but where that would call the
model, it yields a batch and is sent the output. In between, `run_step` joins that batch with those of other jobs.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from typing import Generic, TypeVar, cast

import torch
from torch import Tensor, nn

from ..models.unified import UnifiedModel
from .adapter_scale import at_adapter_scale
from .batching import Batch, pass_key, run_batches
from .events import Event

Result = TypeVar("Result")

END_OF_STEP = None
# Part of a job's work. It yields a batch to get its output, an event to report it, or END_OF_STEP to let jobs join
# and leave. Ranks yield the same kinds of batch in the same order: one with nothing to compute yields an empty batch.
Steps = Generator[Batch | Event | None, Tensor, Result]


class Job(ABC, Generic[Result]):
    """One call in progress. Creating it checks the arguments and touches no weight; the first `step` starts the work.

    Attributes:
        model: Runs the job's batches.
        interrupt: Set it to end the denoising after the current step. The job still returns its images.
        text_count: How many texts it decodes.
        adapter_scale: Multiplies the strength of the active adapters, for this job alone.
        finished: Whether `result` is ready.
    """

    def __init__(
        self,
        model: nn.Module,
        interrupt: threading.Event | None = None,
        text_count: int = 0,
        adapter_scale: float = 1.0,
    ) -> None:
        self.adapter_scale = adapter_scale
        self.model = model
        self.text_count = text_count
        self.interrupt = interrupt or threading.Event()
        self.finished = False
        self._steps: Steps[Result] | None = None
        self._batch: Batch | None = None
        self._result: Result | None = None
        self._error: Exception | None = None

    @abstractmethod
    def run(self) -> Steps[Result]:
        """The work. Its local variables are the KV caches, the latents and the step cache."""

    def next_batch(self) -> Batch | None:
        """What the job is waiting to have computed. None if it is between two steps, or has finished."""
        return self._batch

    def step(self, output: Tensor | None) -> list[Event]:
        """Go on until the job needs a pass or ends a step. `output` is that of `next_batch`, if there was one."""
        if self._steps is None:
            self._steps = self.run()
        self._batch = None
        events: list[Event] = []
        try:
            with at_adapter_scale(self.model, self.adapter_scale):
                yielded = next(self._steps) if output is None else self._steps.send(output)
                while isinstance(yielded, Event):
                    events.append(yielded)
                    yielded = next(self._steps)
            self._batch = yielded
        except StopIteration as stop:
            self._result = stop.value
            self.close()
        except Exception as error:  # kept for `result`, so that the other jobs of the pass go on
            self._error = _as_raised(error)
            self.close()
        return events

    def result(self) -> Result:
        """The call's output. If the job failed, this raises its error, once."""
        if self._error is not None:
            try:
                raise self._error
            finally:
                self._error = None  # its traceback refers to this job, and holds the activations
        if self._result is None:
            raise RuntimeError("This job has no result: it is still running, has failed, or was closed early.")
        return self._result

    def close(self) -> None:
        """Stop for good, and free the caches."""
        self.finished = True
        self._batch = None
        if self._steps is not None:
            self._steps.close()


def _as_raised(error: Exception) -> Exception:
    """Python wraps a StopIteration that passes through a generator, but a callback may raise one to end its call."""
    if isinstance(error.__cause__, StopIteration) and error.args == ("generator raised StopIteration",):
        return error.__cause__
    return error


@torch.no_grad()
def run_step(jobs: Sequence[Job]) -> list[tuple[Job, Event]]:
    """Advance each job by a token or a denoising step. Jobs that need the same weights share one pass over them."""
    events: list[tuple[Job, Event]] = []
    for job in jobs:
        if not job.finished and job.next_batch() is None:
            events += [(job, event) for event in job.step(None)]
    while group := _next_pass(jobs):
        sharing = list(group)
        with at_adapter_scale(sharing[0].model, sharing[0].adapter_scale):
            outputs = run_batches(cast(UnifiedModel, sharing[0].model), list(group.values()))
        group.clear()  # frees the inputs
        for job, output in zip(sharing, outputs, strict=True):
            events += [(job, event) for event in job.step(output)]
    return events


def _next_pass(jobs: Sequence[Job]) -> dict[Job, Batch]:
    """The jobs that are furthest behind go first, so that they can catch up and share the later passes."""
    waiting = {}
    for job in jobs:
        batch = job.next_batch()
        if batch is not None:
            waiting[job] = batch
    if not waiting:
        return {}
    first = min(waiting, key=lambda job: pass_key(waiting[job]))
    key = pass_key(waiting[first])
    group = {}
    for job, batch in waiting.items():
        has_same_weights = job.model is first.model and job.adapter_scale == first.adapter_scale
        if has_same_weights and pass_key(batch) == key:
            group[job] = batch
    return group
