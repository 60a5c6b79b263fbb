"""The endless stream of examples. Each is a function of its number, so a run needs no random state to resume."""

import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import torch
from diffusers import DiffusionPipeline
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
class ExampleStream:
    records: Sequence[Record]  # each as often as it is repeated
    objective: Objective
    settings: TrainingSettings

    def __getitem__(self, number: int) -> tuple[Example, torch.Generator]:
        epoch, place = divmod(number, len(self.records))
        record = self.records[_order(self.settings.seed, epoch, len(self.records))[place]]
        rng = random.Random(f"{self.settings.seed} example {number}")
        flip = rng.random() < 0.5 and self.settings.flip  # sampled either way, so that --flip changes nothing else
        unconditional = rng.random() < self.settings.caption_dropout
        return self.example(record, flip, unconditional), torch.Generator().manual_seed(rng.getrandbits(63))

    def example(self, record: Record, flip: bool = False, unconditional: bool = False) -> Example:
        sources = [load_image(source) for source in record.sources]
        image = None if record.image is None else load_image(record.image)
        if record.answer is not None or image is None:
            inputs = sources if image is None else [image, *sources]
            return Example(record.prompt, inputs, target_text=record.answer)
        resolution = self.settings.resolution or self.objective.pipeline.config.image_size
        size = self.objective.bucket(Size(image.height, image.width), resolution)
        # A source of another shape is a reference, not the same scene, so it stays whole.
        sources = [cover_and_crop(source, size) if _same_shape(source, image) else source for source in sources]
        image = cover_and_crop(image, size)
        if flip:
            sources = [ImageOps.mirror(source) for source in sources]
            image = ImageOps.mirror(image)
        return Example(record.prompt, sources, image, unconditional=unconditional)


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> list[int]:
    return random.Random(f"{seed} epoch {epoch}").sample(range(count), count)


def _same_shape(first: Image.Image, second: Image.Image) -> bool:
    return abs(first.width * second.height / (first.height * second.width) - 1) <= _SAME_SHAPE


def check_records(pipeline: DiffusionPipeline, records: Sequence[Record], system_prompt: str | None) -> None:
    """Decode every image and parse every prompt now, rather than hours into the run."""
    files: dict[Path, None] = {}  # an ordered set
    for record in records:
        files |= {file: None for file in (record.image, *record.sources) if file}
    with ThreadPoolExecutor(4) as threads:
        sizes = threads.map(lambda file: load_image(file).size, files)
        list(tqdm(sizes, total=len(files), desc="Checking pictures", delay=2))
    family = trainable_family(pipeline)
    stand_in = Image.new("RGB", (1, 1))
    for record in records:
        inputs = [stand_in] * record.input_count
        task = Task.IMAGE if record.answer is None else Task.TEXT
        try:
            params = GenerationParams(
                task=task, prompt=record.prompt, image=inputs, think=False, system_prompt=system_prompt
            )
            family.read_request(params)
        except ValueError as error:
            raise ValueError(f"{record.origin}: {error}") from None
