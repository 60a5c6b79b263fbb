"""What the page's buttons do, without Gradio. A visitor is named by the secret in their cookie."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from diffusers import DiffusionPipeline

from ...engine.arguments import collected_warnings
from ...engine.prefix_cache import DEFAULT_BYTES, PrefixCache
from ...memory.budget import format_bytes
from ...memory.streaming import streaming_stats
from ...tools.placement import describe_placement
from ..mistakes import describe_mistake
from .calls import Caller
from .forms import Form, Inputs
from .jobs import JobQueue, QueuedJob
from .picker import Choice
from .storage import ImageStore, StoredImage, with_short_names
from .visitors import MAX_HISTORY, Panel, Tab, Visitor, Visitors


class Backend:
    def __init__(
        self,
        pipeline: DiffusionPipeline,
        choices: Mapping[str, Choice],
        model: str | None,
        quantize: str | None,
        folder: Path,
        prefix_cache_bytes: int | str = DEFAULT_BYTES,
    ) -> None:
        self.pipeline = pipeline
        self.choices = choices
        self.store = ImageStore(folder / "images")
        self.caller = Caller(pipeline, choices, model, quantize, self.store, PrefixCache(prefix_cache_bytes))
        self.queue = JobQueue(pipeline.transformer)
        self.visitors = Visitors()
        self._placement = describe_placement(pipeline)

    def memory_plan(self) -> str:
        lines = dict(self._placement)
        stats = streaming_stats(self.pipeline)
        if stats.peak_bytes:
            lines["Read so far"] = f"{format_bytes(stats.bytes_read)}, with {stats.seconds_waiting:.1f} s of waiting"
        return "\n".join(f"{label:<13}{text}" for label, text in lines.items())

    def find_image(self, secret: str, image_id: str) -> StoredImage | None:
        """Only among the visitor's own."""
        return next((image for image in self.visitors.get(secret).images if image.id == image_id), None)

    # Requests

    def generate(self, secret: str, form: Form, pressed: float) -> None:
        with self._acting(secret, Tab.IMAGE) as (visitor, panel):
            self._queue_image(visitor, QueuedJob(form, panel.inputs, pressed))

    def generate_again(self, secret: str, job_id: str, pressed: float) -> None:
        """With a new seed."""
        with self._acting(secret, Tab.IMAGE) as (visitor, panel):
            job = panel.find(job_id)
            self._queue_image(visitor, QueuedJob(replace(job.form, seed=""), job.inputs, pressed))

    def ask(self, secret: str, form: Form, pressed: float) -> bool:
        """Whether the question was queued. The input images go with it."""
        with self._acting(secret, Tab.CHAT) as (_, panel):
            if len(panel.jobs) == MAX_HISTORY:
                raise ValueError(f"A conversation has at most {MAX_HISTORY} questions. Start a new one.")
            job = QueuedJob(form, panel.inputs, pressed)
            self.queue.submit(job, partial(self.caller.answer, earlier=panel.jobs))
            panel.add(job)
            panel.inputs = Inputs()
            return True
        return False

    def stop(self, secret: str, tab: Tab, pressed: float) -> None:
        with self._acting(secret, tab) as (_, panel):
            for job in _pressed_before(panel, pressed):
                job.stop()

    def new_conversation(self, secret: str, pressed: float) -> None:
        with self._acting(secret, Tab.CHAT) as (_, panel):
            for job in _pressed_before(panel, pressed):
                panel.remove(job)

    # The history

    def select(self, secret: str, job_id: str) -> None:
        with self._acting(secret, Tab.IMAGE) as (visitor, panel):
            visitor.selected = panel.find(job_id).id

    def remove(self, secret: str, job_id: str) -> None:
        with self._acting(secret, Tab.IMAGE) as (visitor, panel):
            panel.remove(panel.find(job_id))
            if visitor.selected == job_id:
                visitor.selected = None

    def restore(self, secret: str, tab: Tab, job_id: str) -> Form | None:
        """Puts a job's input images back, and returns its fields."""
        with self._acting(secret, tab) as (visitor, panel):
            job = panel.find(job_id)
            panel.inputs = job.inputs
            if tab is Tab.CHAT:
                return job.form
            visitor.brushing = bool(job.inputs.strokes)
            return replace(job.form, seed=str(job.settings.seed))
        return None

    # Input images

    def upload(self, secret: str, tab: Tab, files: Sequence[Path]) -> None:
        """A file that is refused does not hold up the others."""
        notices = []
        for file in files:
            image = None
            try:
                with collected_warnings() as warnings:
                    image = self.store.add_upload(file)  # slow, so it is outside the lock
                notices += [f"Warning: {warning}" for warning in warnings]
                with self.visitors.editing(secret) as visitor:
                    visitor.panels[tab].inputs = visitor.panels[tab].inputs.with_image(image)
            except (ValueError, OSError) as error:
                notices.append(f"Error: {describe_mistake(error)}")
                if image:
                    image.delete()
        with self._acting(secret, tab) as (_, panel):
            panel.notices = tuple(with_short_names(notice, files) for notice in notices)

    def use_as_input(self, secret: str, tab: Tab, image_id: str) -> None:
        """In place of the tab's input images."""
        with self._acting(secret, tab) as (_, panel):
            image = self.find_image(secret, image_id)
            if image is None:
                raise ValueError("That image is no longer in your history.")
            panel.inputs = Inputs((image,))

    def remove_input(self, secret: str, tab: Tab, image_id: str) -> None:
        with self._acting(secret, tab) as (visitor, panel):
            panel.inputs = panel.inputs.without_image(image_id)
            visitor.brushing &= bool(visitor.panels[Tab.IMAGE].inputs.images)

    def toggle_brush(self, secret: str) -> None:
        """Putting it away drops the mask, as one that cannot be seen would surprise."""
        with self._acting(secret, Tab.IMAGE) as (visitor, panel):
            visitor.brushing = not visitor.brushing
            panel.inputs = Inputs(panel.inputs.images)

    def paint(self, secret: str, width: float, points: Sequence[Sequence[float]]) -> None:
        with self._acting(secret, Tab.IMAGE) as (visitor, panel):
            if not visitor.brushing or not panel.inputs.images:
                raise ValueError("The brush was put away in another window. Press Brush again.")
            panel.inputs = panel.inputs.with_stroke(width, points)

    def undo_stroke(self, secret: str) -> None:
        with self._acting(secret, Tab.IMAGE) as (_, panel):
            panel.inputs = replace(panel.inputs, strokes=panel.inputs.strokes[:-1])

    def _queue_image(self, visitor: Visitor, job: QueuedJob) -> None:
        self.queue.submit(job, self.caller.generate)
        visitor.panels[Tab.IMAGE].add(job)
        visitor.selected = None

    @contextmanager
    def _acting(self, secret: str, tab: Tab) -> Iterator[tuple[Visitor, Panel]]:
        """A mistake ends the block, and is shown in the tab."""
        with self.visitors.editing(secret) as visitor:
            panel = visitor.panels[tab]
            panel.notices = ()
            try:
                yield visitor, panel
            except ValueError as error:
                panel.notices = (f"Error: {describe_mistake(error)}",)


def _pressed_before(panel: Panel, pressed: float) -> list[QueuedJob]:
    """Requests can overtake each other on the way, and a Stop must spare the one that was made after it.

    The last come first, so that none starts as the one before it stops.
    """
    return [job for job in reversed(panel.jobs) if job.pressed <= pressed]
