"""A job holds all the state of one call. `run_step` advances any number of jobs together.

A job's work is a Python generator. It reads from top to bottom like a plain function, but where that would call the
model, it yields a batch and is sent the output. In between, `run_step` joins that batch with those of other jobs.
"""

import threading
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from typing import ClassVar, Generic, TypeVar, cast

import torch
from torch import Tensor, nn

from ..lora.access import Use, access_to, holding
from ..lora.choice import ACTIVE_ADAPTERS, AdapterChoice, adapters_in_use
from ..models.unified import UnifiedModel
from ..parallel.ranks import ranks_of
from .admission import Footprint
from .batching import Batch, pass_key, run_batches
from .events import Event

Result = TypeVar("Result")

END_OF_STEP = None
# Part of a job's work. It yields a batch to get its output, an event to report it, or END_OF_STEP to let jobs join
# and leave. Ranks yield the same kinds of batch in the same order: one with nothing to compute yields an empty batch.
Steps = Generator[Batch | Event | None, Tensor, Result]


class Job(ABC, Generic[Result]):
    """One call in progress. Creating it checks the arguments and touches no weight; the first `step` starts the work.

    From then until it finishes or is closed, it holds its model: other threads' changes of adapters wait.

    Attributes:
        model: Runs the job's batches.
        interrupt: Set it to end the denoising after the current step. The job still returns its images.
        text_count: How many texts it decodes.
        adapters: Which of the loaded adapters it uses, whatever other jobs use.
        adapted_models: Those that the adapters may change, with `model` first.
        footprint: The memory that it needs, which its family fills in.
        prompt_tokens: An estimate for its longest prompt, with the images. `TextStarted` has the exact number.
        finished: Whether `result` is ready.
    """

    use: ClassVar[Use] = Use.CALL

    def __init__(
        self,
        model: nn.Module,
        interrupt: threading.Event | None = None,
        text_count: int = 0,
        adapters: AdapterChoice = ACTIVE_ADAPTERS,
    ) -> None:
        self.model = model
        self.adapters = adapters
        self.adapted_models = [model]
        self.text_count = text_count
        self.footprint = Footprint()
        self.prompt_tokens = 0
        self.interrupt = interrupt or threading.Event()
        self.finished = False
        self._steps: Steps[Result] | None = None
        self._batch: Batch | None = None
        self._result: Result | None = None
        self._error: Exception | None = None
        self._release: Callable[[], None] | None = None

    @abstractmethod
    def run(self) -> Steps[Result]:
        """The work. Its local variables are the KV caches, the latents and the step cache."""

    def activation_bytes(self) -> int:
        """A generous estimate of its peak memory beside the weights, on each rank."""
        return self.footprint.expected

    def hold_model(self) -> None:
        """Waits, the first time, for any change that another thread is making."""
        if self._release is None:
            access = access_to(self.model)
            self._release = weakref.finalize(self, access.release, access.acquire(self.use, self.activation_bytes()))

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
            yielded = next(self._steps) if output is None else self._steps.send(output)
            while isinstance(yielded, Event):
                events.append(yielded)
                yielded = next(self._steps)
            self._batch = yielded
        except StopIteration as stop:
            self._result = stop.value
            self.close()
        except Exception as error:  # kept for `result`, so that the other jobs of the pass go on
            self.fail(_as_raised(error))
        return events

    def fail(self, error: Exception) -> None:
        self._error = error
        self.close()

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
        if self._release is not None:
            self._release()


def _as_raised(error: Exception) -> Exception:
    """Python wraps a StopIteration that passes through a generator, but a callback may raise one to end its call."""
    if isinstance(error.__cause__, StopIteration) and error.args == ("generator raised StopIteration",):
        return error.__cause__
    return error


@torch.no_grad()
def run_step(jobs: Sequence[Job]) -> list[tuple[Job, Event]]:
    """Advance each job by a token or a denoising step. Jobs that need the same weights share one pass over them."""
    groups: dict[tuple[nn.Module, AdapterChoice], list[Job]] = defaultdict(list)
    for job in jobs:
        if not job.finished:
            groups[job.model, job.adapters].append(job)
    events: list[tuple[Job, Event]] = []
    for group in groups.values():
        first = group[0]
        try:
            for job in group:
                job.hold_model()
            # A job that finishes lets go of the model, but a change must wait until its adapters are taken off too.
            with holding(first.model), adapters_in_use(first.adapted_models, first.adapters):
                events += _advance(group)
        except Exception as error:
            for job in group:
                if not job.finished:
                    job.fail(error)
    return events


def _advance(jobs: Sequence[Job]) -> list[tuple[Job, Event]]:
    """They have the same model and adapters."""
    events: list[tuple[Job, Event]] = []
    for job in jobs:
        if job.next_batch() is None:
            events += [(job, event) for event in job.step(None)]
    while sharing := _next_pass(jobs):
        for job, output in _run_pass(sharing):
            events += [(job, event) for event in job.step(output)]
    return events


def _next_pass(jobs: Sequence[Job]) -> list[Job]:
    """The jobs that are furthest behind go first, so that they can catch up and share the later passes."""
    by_key = defaultdict(list)
    for job in jobs:
        batch = job.next_batch()
        if batch is not None:
            by_key[pass_key(batch)].append(job)
    return by_key[min(by_key)] if by_key else []


def _run_pass(jobs: Sequence[Job]) -> list[tuple[Job, Tensor]]:
    """If the pass fails, as for lack of memory, each job tries alone. Ranks cannot, as they may not all have failed."""
    model = cast(UnifiedModel, jobs[0].model)
    try:
        outputs = run_batches(model, [cast(Batch, job.next_batch()) for job in jobs])
        return list(zip(jobs, outputs, strict=True))
    except Exception as error:
        if len(jobs) == 1 or ranks_of(model).world.size > 1:
            for job in jobs:
                job.fail(error)
            return []
    return [result for job in jobs for result in _run_pass([job])]
