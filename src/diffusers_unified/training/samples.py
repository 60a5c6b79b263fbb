"""Show what an adapter has learnt so far."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from ..checkpoints.writing import staged_file
from .batches import Stream
from .folders import Record

_CELL_SIDE = 512


@dataclass(frozen=True)
class Sample:
    record: Record
    text: str | None = None
    picture: Image.Image | None = None
    options: Mapping[str, int | None] = field(default_factory=dict)


def make_samples(stream: Stream, records: Sequence[Record], steps: int | None) -> list[Sample]:
    """Each has the seed of its position, so that it changes only as the adapter does."""
    pipeline, settings, samples = stream.objective.pipeline, stream.settings, []
    for index, record in enumerate(records):
        example = stream.example(record)
        options: dict[str, Any] = {"think": False, "system_prompt": settings.system_prompt}
        options["generator"] = torch.Generator().manual_seed(index)
        if example.target_image is None:
            text = pipeline.generate_text(example.prompt, example.image, max_new_tokens=128, **options).texts[0]
            samples.append(Sample(record, text=text))
        else:
            width, height = example.target_image.size
            own = {"width": width, "height": height, "num_inference_steps": steps}
            samples.append(
                Sample(record, None, pipeline(example.prompt, example.image, **own, **options).images[0], own)
            )
    return samples


def save_grid(pictures: Sequence[Image.Image], file: Path) -> None:
    side = min(_CELL_SIDE, max(max(picture.size) for picture in pictures))
    columns = math.ceil(math.sqrt(len(pictures)))
    grid = Image.new("RGB", (columns * side, math.ceil(len(pictures) / columns) * side), "white")
    for index, picture in enumerate(pictures):
        (small := picture.copy()).thumbnail((side, side))
        grid.paste(small, (index % columns * side, index // columns * side))
    save_png(grid, file)


def save_png(picture: Image.Image, file: Path) -> None:
    with staged_file(file) as staging:
        picture.save(staging)
