"""Show what an adapter has learnt so far."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from ..checkpoints.writing import staged_file
from .batches import ExampleStream
from .records import Record

_CELL_SIDE = 512


@dataclass(frozen=True)
class Sample:
    record: Record
    text: str | None = None
    image: Image.Image | None = None
    options: Mapping[str, int | None] = field(default_factory=dict)


def make_samples(stream: ExampleStream, records: Sequence[Record], steps: int | None) -> list[Sample]:
    """Each has the seed of its position, so that it changes only as the adapter does."""
    pipeline = stream.objective.pipeline
    samples = []
    for index, record in enumerate(records):
        example = stream.example(record)
        options: dict[str, Any] = {"think": False, "system_prompt": stream.settings.system_prompt}
        options["generator"] = torch.Generator().manual_seed(index)
        if example.target_image is None:
            text = pipeline.generate_text(example.prompt, example.image, max_new_tokens=128, **options).texts[0]
            samples.append(Sample(record, text=text))
        else:
            width, height = example.target_image.size
            image_options = {"width": width, "height": height, "num_inference_steps": steps}
            image = pipeline(example.prompt, example.image, **image_options, **options).images[0]
            samples.append(Sample(record, image=image, options=image_options))
    return samples


def save_grid(images: Sequence[Image.Image], file: Path) -> None:
    side = min(_CELL_SIDE, max(max(image.size) for image in images))
    columns = math.ceil(math.sqrt(len(images)))
    rows = math.ceil(len(images) / columns)
    grid = Image.new("RGB", (columns * side, rows * side), "white")
    for index, image in enumerate(images):
        thumbnail = image.copy()
        thumbnail.thumbnail((side, side))
        row, column = divmod(index, columns)
        grid.paste(thumbnail, (column * side, row * side))
    save_png(grid, file)


def save_png(image: Image.Image, file: Path) -> None:
    with staged_file(file) as staging:
        image.save(staging)
