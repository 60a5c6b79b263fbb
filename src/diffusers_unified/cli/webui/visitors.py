"""What the page keeps for each visitor, and the limits on all of it together."""

import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum

from .forms import Inputs
from .jobs import QueuedJob
from .storage import StoredImage

MAX_HISTORY = 200
MAX_VISITORS = 100
MAX_KEPT_BYTES = 2_000_000_000
_BYTES_PER_POINT = 100


class Tab(Enum):
    IMAGE = "image"
    CHAT = "chat"


@dataclass
class Panel:
    """One tab's state. Its values are replaced and never changed, so it can be read without the lock."""

    inputs: Inputs = field(default_factory=Inputs)  # of the next request
    jobs: tuple[QueuedJob, ...] = ()
    recent: tuple[QueuedJob, ...] = ()  # those whose status is shown: the latest, and those that it waited behind
    notices: tuple[str, ...] = ()  # about the last thing that the visitor did

    @property
    def history(self) -> list[QueuedJob]:
        return [job for job in self.jobs if job.progress.succeeded]

    def add(self, job: QueuedJob) -> None:
        """Those that failed or were stopped make way, and so does the oldest of a full history."""
        self.recent = (*(earlier for earlier in self.recent if not earlier.ended), job)
        self.jobs = (*(earlier for earlier in self.jobs if not earlier.ended or earlier.progress.succeeded), job)
        if len(self.jobs) > MAX_HISTORY:
            self.remove(self.jobs[0])

    def remove(self, job: QueuedJob) -> None:
        job.stop()
        self.jobs = tuple(other for other in self.jobs if other is not job)
        self.recent = tuple(other for other in self.recent if other is not job)

    def find(self, job_id: str) -> QueuedJob:
        for job in self.jobs:
            if job.id == job_id:
                return job
        raise ValueError("That is no longer in your history.")


@dataclass
class Visitor:
    panels: dict[Tab, Panel] = field(default_factory=lambda: {tab: Panel() for tab in Tab})
    selected: str | None = None  # the id of the job whose image is shown. By default, the latest.
    brushing: bool = False

    @property
    def jobs(self) -> list[QueuedJob]:
        return [*self.panels[Tab.IMAGE].jobs, *self.panels[Tab.CHAT].jobs]

    @property
    def shown(self) -> QueuedJob | None:
        history = self.panels[Tab.IMAGE].history
        selected = [job for job in history if job.id == self.selected]
        return (selected or history)[-1] if history else None

    @property
    def is_busy(self) -> bool:
        return not all(job.ended for job in self.jobs)

    @property
    def images(self) -> set[StoredImage]:
        images: set[StoredImage] = set()
        for panel in self.panels.values():
            images.update(panel.inputs.images)
        for job in self.jobs:
            images.update(job.inputs.images, job.progress.images)
        return images

    @property
    def nbytes(self) -> int:
        """On disk and, roughly, in memory."""
        total = sum(image.nbytes for image in self.images)
        for job in self.jobs:
            total += job.form.characters + sum(map(len, job.progress.texts))
            total += job.inputs.point_count * _BYTES_PER_POINT
        return total

    def shrink(self) -> None:
        """Gives up the oldest job of the longer history, or without any, the input images."""
        panel = max(self.panels.values(), key=lambda panel: (len(panel.jobs), len(panel.inputs.images)))
        if panel.jobs:
            panel.remove(panel.jobs[0])
        else:
            panel.inputs = Inputs()
        panel.notices = ("The page's storage is full, so some of your oldest images or messages were deleted.",)


class Visitors:
    """By the secret in their cookie."""

    def __init__(self) -> None:
        self._visitors: OrderedDict[str, Visitor] = OrderedDict()  # the least recently active first
        self._lock = threading.Lock()

    def get(self, secret: str) -> Visitor:
        """To read. One who has only looked at the page takes up no place."""
        return self._visitors.get(secret) or Visitor()

    @contextmanager
    def editing(self, secret: str) -> Iterator[Visitor]:
        """Afterwards the limits hold again, and the images that nobody has any more are deleted."""
        with self._lock:
            images_before = self._images()
            visitor = self.get(secret)
            self._visitors[secret] = visitor
            self._visitors.move_to_end(secret)
            try:
                yield visitor
                images_before |= visitor.images
            finally:
                self._trim()
                for image in images_before - self._images():
                    image.delete()

    def _images(self) -> set[StoredImage]:
        images: set[StoredImage] = set()
        for visitor in self._visitors.values():
            images |= visitor.images
        return images

    def _trim(self) -> None:
        if len(self._visitors) > MAX_VISITORS:
            absent = next(secret for secret, visitor in self._visitors.items() if not visitor.is_busy)
            del self._visitors[absent]
        sizes = {secret: visitor.nbytes for secret, visitor in self._visitors.items()}
        while sum(sizes.values()) > MAX_KEPT_BYTES:
            largest = max(sizes, key=sizes.__getitem__)
            self._visitors[largest].shrink()
            sizes[largest] = self._visitors[largest].nbytes
