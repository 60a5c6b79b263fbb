"""The endless stream of examples. Each is a function of its number, so a run needs no random state to resume."""

import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from PIL import Image, ImageOps
from tqdm.auto import tqdm

from ..engine.image_input import cover_and_crop, load_image
from ..engine.params import GenerationParams, Task
from ..engine.sizes import Size
from ..pipelines.objective import Objective
from .folders import Record
from .loss import Example, trainable_family
from .settings import TrainingSettings

_SAME_SHAPE = 0.02  # the most that the aspect ratios of an aligned pair differ by


@dataclass(frozen=True)
class Stream:
    records: Sequence[Record]  # each as often as it is repeated
    objective: Objective
    settings: TrainingSettings

    def __getitem__(self, number: int) -> tuple[Example, torch.Generator]:
        epoch, place = divmod(number, len(self.records))
        record = self.records[_order(self.settings.seed, epoch, len(self.records))[place]]
        rng = random.Random(f"{self.settings.seed} example {number}")
        flip, unconditional = rng.random() < 0.5 and self.settings.flip, rng.random() < self.settings.caption_dropout
        return self.example(record, flip, unconditional), torch.Generator().manual_seed(rng.getrandbits(63))

    def example(self, record: Record, flip: bool = False, unconditional: bool = False) -> Example:
        sources = [load_image(source) for source in record.sources]
        picture = None if record.picture is None else load_image(record.picture)
        if record.answer is not None or picture is None:
            return Example(record.prompt, [*filter(None, [picture]), *sources], target_text=record.answer)
        resolution = self.settings.resolution or self.objective.pipeline.config.image_size
        size = self.objective.bucket(Size(picture.height, picture.width), resolution)
        # A source of another shape is a reference, not the same scene, so it stays whole.
        sources = [cover_and_crop(source, size) if _same_shape(source, picture) else source for source in sources]
        *sources, picture = (ImageOps.mirror(own) if flip else own for own in (*sources, cover_and_crop(picture, size)))
        return Example(record.prompt, sources, picture, unconditional=unconditional)


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> list[int]:
    return random.Random(f"{seed} epoch {epoch}").sample(range(count), count)


def _same_shape(first: Image.Image, second: Image.Image) -> bool:
    return abs(first.width * second.height / (first.height * second.width) - 1) <= _SAME_SHAPE


def check_records(pipeline: Any, records: Sequence[Record], system_prompt: str | None) -> None:
    """Decode every picture and parse every prompt now, rather than hours into the run."""
    files = list({file: None for record in records for file in (record.picture, *record.sources) if file})
    with ThreadPoolExecutor(4) as threads:
        sizes = threads.map(lambda file: load_image(file).size, files)
        list(tqdm(sizes, total=len(files), desc="Checking pictures", delay=2))
    family = trainable_family(pipeline)
    stand_in = Image.new("RGB", (1, 1))
    for record in records:
        inputs = [stand_in] * (len(record.sources) + (record.answer is not None and record.picture is not None))
        try:
            task = Task.IMAGE if record.answer is None else Task.TEXT
            family.read_request(
                GenerationParams(
                    task=task, prompt=record.prompt, image=inputs, think=False, system_prompt=system_prompt
                )
            )
        except ValueError as error:
            raise ValueError(f"{record.origin}: {error}") from None
