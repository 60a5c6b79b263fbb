"""A request, as the scheduler sees it."""

from dataclasses import dataclass, field
from itertools import count

from ..engine.job import Job
from ..engine.params import GenerationParams, Task
from .updates import Report


@dataclass(eq=False)
class Ticket:
    params: GenerationParams  # from which the other ranks make the same job
    job: Job
    report: Report
    activation_bytes: int = 0
    input_pixels: int = 0
    number: int = field(default_factory=count().__next__)
    is_denoising: bool = False
    is_cancelled: bool = False

    @property
    def makes_images(self) -> bool:
        return self.params.task is not Task.TEXT
