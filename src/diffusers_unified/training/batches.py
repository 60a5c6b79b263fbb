"""The endless stream of examples. Each is a function of its number, so a run needs no random state to resume."""

import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache

import torch
from diffusers import DiffusionPipeline
from PIL import Image, ImageOps
from tqdm.auto import tqdm

from ..checkpoints.matching import describe
from ..engine.arguments import warn
from ..engine.image_input import cover_and_crop
from ..engine.params import GenerationParams, Task
from ..engine.sizes import Size
from ..pipelines.objective import Objective
from .images import check_mask_shape, crop_mask, read_alpha, read_image, read_mask, same_shape
from .loss import Example, trainable_family
from .records import Record
from .settings import TrainingSettings

_NEARLY_BLACK = 8  # of 255; some tools save a mask as 0 and 1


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
        sources = [read_image(source) for source in record.sources]
        image = None if record.image is None else read_image(record.image)
        if record.answer is not None or image is None:
            inputs = sources if image is None else [image, *sources]
            return Example(record.prompt, inputs, target_text=record.answer)
        resolution = self.settings.resolution or self.objective.pipeline.config.image_size
        size = self.objective.bucket(Size(image.height, image.width), resolution)
        # A source of another shape is a reference, not the same scene, so it stays whole.
        sources = [
            cover_and_crop(source, size) if same_shape(source.size, image.size) else source for source in sources
        ]
        mask = _mask_of(record)
        if mask is not None:
            floor = self.settings.unmasked_weight
            mask = crop_mask(mask, image, size).point(lambda level: max(level, round(255 * floor)))
        image = cover_and_crop(image, size)
        if flip:
            sources = [ImageOps.mirror(source) for source in sources]
            image = ImageOps.mirror(image)
            mask = None if mask is None else ImageOps.mirror(mask)
        return Example(record.prompt, sources, image, unconditional=unconditional, mask=mask)


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> list[int]:
    return random.Random(f"{seed} epoch {epoch}").sample(range(count), count)


def _mask_of(record: Record) -> Image.Image | None:
    if record.mask is None:
        return None
    return read_alpha(record.mask) if record.mask is record.image else read_mask(record.mask)


def _check_images(record: Record) -> int | None:
    """Returns the brightest level of the record's mask, if it has one."""
    sizes = [read_image(file).size for file in (record.image, *record.sources) if file]
    mask = _mask_of(record)
    if mask is None:
        return None
    check_mask_shape(mask.size, sizes[0], f"The mask {record.mask}")
    return max(level for level, count in enumerate(mask.histogram()) if count)


def _check_masks(records: Sequence[Record], levels: Sequence[int | None]) -> None:
    dark = []
    for record, level in zip(records, levels, strict=True):
        if record.mask and level is not None and level < _NEARLY_BLACK:
            dark.append(record.mask.name)
    if dark:
        warn(f"{describe('mask(s)', dark)} are black or nearly so. Make white what is to be learnt.")
    if any(record.mask for record in records) and all(level is None for level in levels):
        warn("--alpha-mask has no effect, as no image has transparency.")


def _check_length(pipeline: DiffusionPipeline, record: Record) -> None:
    limit = pipeline.transformer.config.max_position_embeddings
    text = record.prompt + (record.answer or "")
    if len(text.encode(errors="replace")) > limit and len(pipeline.tokenizer.encode(text)) > limit:
        raise ValueError(f"The text is longer than the model's limit of {limit:,} tokens. Shorten it.")


def check_records(pipeline: DiffusionPipeline, records: Sequence[Record], system_prompt: str | None) -> None:
    """Decode every image and parse every prompt now, rather than hours into the run."""
    distinct = list({tuple(record.files): record for record in records}.values())
    threads = ThreadPoolExecutor(4)
    try:
        checked = threads.map(_check_images, distinct)
        levels = list(tqdm(checked, total=len(distinct), desc="Checking images", delay=2))
    finally:
        threads.shutdown(cancel_futures=True)
    _check_masks(distinct, levels)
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
            _check_length(pipeline, record)
        except ValueError as error:
            raise ValueError(f"{record.origin}: {error}") from None
