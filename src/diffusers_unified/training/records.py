"""What a reader makes of a folder or a dataset: a record for each example, and a summary for the user."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..checkpoints.matching import describe
from .columns import ColumnChoice, ColumnReader, list_names
from .images import IMAGE_SUFFIXES, StoredImage

_TRIGGER_PLACEHOLDER = "[trigger]"  # ai-toolkit's


@dataclass(frozen=True)
class Record:
    """With an `answer`, every image is an input. Without one, `image` is the target to generate."""

    origin: str
    prompt: str
    image: StoredImage | None
    sources: tuple[StoredImage, ...] = ()
    answer: str | None = None
    repeats: int = 1
    mask: StoredImage | None = None  # if it is `image` itself, the mask is that image's transparency

    @property
    def input_count(self) -> int:
        """The number of images that the prompt is about."""
        image_is_input = self.answer is not None and self.image is not None
        return len(self.sources) + image_is_input

    @property
    def files(self) -> list[StoredImage]:
        return [file for file in (self.image, *self.sources, self.mask) if file]


@dataclass
class Survey:
    records: list[Record] = field(default_factory=list)
    captioned: int = 0  # by their own caption, not a default
    uncaptioned: list[str] = field(default_factory=list)  # the origins of those with no default either
    skipped: list[Path] = field(default_factory=list)
    details: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # about what looks like an input and is not used

    @property
    def headline(self) -> str:
        images = sum(record.image is not None for record in self.records)
        texts = f" and {len(self.records) - images} texts" if images < len(self.records) else ""
        counts = [f"{self.captioned} captioned"]
        if edits := sum(bool(record.sources) for record in self.records):
            counts.append(f"{edits} with input images")
        if masked := sum(record.mask is not None for record in self.records):
            counts.append(f"{masked} with a mask")
        counts.append(describe("skipped", [path.name for path in self.skipped]) if self.skipped else "0 skipped")
        return f"Found {images} images{texts}: {', '.join(counts)}."

    def __str__(self) -> str:
        details = [f"  {detail}" for detail in self.details]
        warnings = [f"warning: {warning}" for warning in self.warnings]
        return "\n".join([self.headline, *details, *warnings])


@dataclass(frozen=True, kw_only=True)
class Reader(ABC):
    default_caption: str | None = None
    trigger: str | None = None
    question: str | None = None  # with it, captions are answers
    columns: ColumnChoice = field(default_factory=ColumnChoice)
    alpha_mask: bool = False

    @abstractmethod
    def read(self) -> Survey: ...

    def add(self, survey: Survey, found: Record, last_caption: str | None = None) -> None:
        """`found` has its own caption as its prompt, or an empty one. `last_caption` serves if nothing else does."""
        survey.captioned += bool(found.prompt) or found.answer is not None
        if self.alpha_mask and found.mask is None:
            found = replace(found, mask=found.image)
        if found.answer is not None:
            prompt = found.prompt or self.question
            record = None if prompt is None else replace(found, prompt=prompt)
        else:
            caption = found.prompt or self.default_caption
            record = self._with_caption(found, last_caption if caption is None else caption)
        if record:
            survey.records.append(record)
        else:
            survey.uncaptioned.append(found.origin)

    def finish(self, survey: Survey, columns: ColumnReader, location: str | Path) -> Survey:
        """Report what was not used, and refuse data that cannot be trained on."""
        columns.check_choice(location)
        if inputs := columns.unread(inputs=True):
            survey.warnings.append(
                f"These columns look like inputs, and are not used: {list_names(inputs)}. To use one, name it with "
                "--source-column, --mask-column, --caption-column or --image-column."
            )
        if others := columns.unread(inputs=False):
            survey.details.append(f"Columns that are not used: {list_names(others)}.")
        if any(record.mask and record.answer is not None for record in survey.records):
            survey.warnings.append("The masks of examples with an answer are not used: a mask weights an image's loss.")
            survey.records = [
                record if record.answer is None else replace(record, mask=None) for record in survey.records
            ]
        if any(_TRIGGER_PLACEHOLDER in record.prompt for record in survey.records) and not self.trigger:
            survey.warnings.append(f"Captions have {_TRIGGER_PLACEHOLDER}, which stays as it is without --trigger.")

        hints = " ".join([*survey.warnings, *survey.details[-1:]])
        if survey.uncaptioned:
            raise ValueError(
                f"There are {describe('example(s) with no caption', survey.uncaptioned)}. Write a .txt file beside "
                f"each image, or a 'text' column in the metadata, or give --caption or --caption-column. {hints}"
            )
        if not any(record.repeats for record in survey.records):
            raise ValueError(
                f"{location} has nothing to train on. {survey.headline} "
                f"Add images ({', '.join(IMAGE_SUFFIXES)}) with captions. {hints}"
            )
        return survey

    def _with_caption(self, record: Record, caption: str | None) -> Record | None:
        if caption is None:
            return None
        if self.trigger:
            caption = caption.replace(_TRIGGER_PLACEHOLDER, self.trigger)
            if not re.search(rf"(?<!\w){re.escape(self.trigger)}(?!\w)", caption, re.IGNORECASE):
                caption = f"{self.trigger}, {caption}" if caption else self.trigger
        if self.question is not None:
            return replace(record, prompt=self.question, answer=caption)
        return replace(record, prompt=caption)
