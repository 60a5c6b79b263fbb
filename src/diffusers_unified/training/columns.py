"""Which column of a table holds what, under the names that `datasets` and other trainers use."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..checkpoints.settings import shown
from ..checkpoints.text import tidy, tidy_prompt
from .images import IMAGE_SUFFIXES, EmbeddedImage

ImageCell = str | EmbeddedImage

# The names of an image column may also end in one of _PATH_ENDINGS.
_TARGETS = ("file_name", "filename", "image", "target_file_name", "output_file_name")
_TARGETS_IN_PAIRS = ("target_image", "target_img", "output_image", "edited_image")
_TARGETS_AT_LAST = ("image_path", "image_file_name", "img", "jpg", "png", "webp")  # may stand beside one of the others
_SOURCES = (
    *("source_file_name", "source_file_names", "input_file_name"),
    *("source_image", "source_img", "input_image", "original_image", "conditioning_image"),
    *("edit_image", "kontext_image", "context_image", "controlnet_image", "blockwise_controlnet_image"),  # DiffSynth
    *("control_path", "control_file_name", "control_image"),  # musubi-tuner
)
_MASKS = ("mask", "mask_image", "loss_mask")
_CAPTIONS = ("text", "caption", "prompt", "instruction", "edit_prompt", "question", "txt")
_PATH_ENDINGS = ("s", "_file_name", "_file_names", "_path", "_paths")
_INPUT_WORDS = {"image", "img", "mask", "control", "caption", "prompt", "text", "tag", "weight", "repeat", "video"}


@dataclass(frozen=True)
class Row:
    origin: str
    image: ImageCell | None
    sources: tuple[ImageCell, ...] = ()
    prompt: str | None = None
    answer: str | None = None
    mask: ImageCell | None = None


@dataclass(frozen=True)
class ColumnChoice:
    """The columns that the user has named. The others are found by their usual names."""

    image: str | None = None
    sources: Sequence[str] = ()
    mask: str | None = None
    caption: str | None = None
    answer: str | None = None

    @property
    def names(self) -> list[str]:
        given = (self.image, *self.sources, self.mask, self.caption, self.answer)
        return [column_key(name) for name in given if name is not None]


def column_key(name: str) -> str:
    return re.sub(r"[\s-]+", "_", tidy(name).lower())


class ColumnReader:
    """Turns cells into rows, and remembers the columns that it has not read."""

    def __init__(self, choice: ColumnChoice) -> None:
        self._chosen = choice.names
        self._targets = self._names(choice.image, [*_TARGETS, *_with_endings(_TARGETS_IN_PAIRS)])
        self._last_targets = [] if choice.image else self._names(None, _TARGETS_AT_LAST)
        self._chosen_sources = [column_key(name) for name in choice.sources]
        self._sources = self._names(None, _with_endings(_SOURCES))
        self._masks = self._names(choice.mask, _with_endings(_MASKS))
        self.caption_names = self._names(choice.caption, _CAPTIONS)
        self._answers = self._names(choice.answer, ["answer"])
        self._seen: dict[str, bool] = {}  # whether each column looks like an input
        self._read: set[str] = set()

    @property
    def header_names(self) -> set[str]:
        """A table has at least one of these."""
        return {*self._targets, *self._last_targets, *self._answers}

    def row(self, origin: str, cells: Mapping[str, object]) -> Row:
        """`cells` are under their `column_key`."""
        filled = {}
        for name, cell in cells.items():
            value = tidy(cell) if isinstance(cell, str) else cell
            self._seen.setdefault(name, False)
            if value not in (None, "", []):
                filled[name] = value
                self._seen[name] = self._seen[name] or _looks_like_input(name, value)

        image = self._one_of(self._targets, filled, origin, "--image-column")
        if image is None:
            image = self._one_of(self._last_targets, filled, origin, "--image-column")
        answer = self._one_of(self._answers, filled, origin, "--answer-column")
        if image is None and answer is None:
            raise ValueError(
                f"{origin} has neither a {_first(self._targets)!r} nor an {_first(self._answers)!r}, only "
                f"{list_names(list(filled))}. Add one, remove the row, or name the column with --image-column."
            )
        mask = self._one_of(self._masks, filled, origin, "--mask-column")
        caption = self._one_of(self.caption_names, filled, origin, "--caption-column")
        return Row(
            origin,
            image=None if image is None else _image_cell(image, origin),
            sources=tuple(_image_cell(source, origin) for source in self._source_cells(filled, origin)),
            prompt=_text_cell(caption, origin),
            answer=_text_cell(answer, origin),
            mask=None if mask is None else _image_cell(mask, origin),
        )

    def check_choice(self, location: str | Path) -> None:
        """After the last row."""
        if absent := [name for name in self._chosen if name not in self._seen]:
            found = f"Choose from {list_names(list(self._seen))}" if self._seen else "It has no table; drop the option"
            raise ValueError(f"{location} has no column {absent[0]!r}. {found}.")

    def unread(self, inputs: bool) -> list[str]:
        """The columns that gave nothing: either those that look like inputs, or the others."""
        return [name for name, is_input in self._seen.items() if name and name not in self._read and is_input == inputs]

    def _names(self, chosen: str | None, usual: Sequence[str]) -> list[str]:
        if chosen is not None:
            return [column_key(chosen)]
        return [name for name in usual if name not in self._chosen]

    def _one_of(self, names: Sequence[str], filled: Mapping[str, object], origin: str, option: str) -> object:
        present = [name for name in filled if name in names]
        if any(filled[name] != filled[present[0]] for name in present[1:]):
            raise ValueError(
                f"{origin} has both {' and '.join(map(repr, present))}, which mean the same. "
                f"Keep one, or choose with {option}."
            )
        self._read.update(present)
        return filled[present[0]] if present else None

    def _source_cells(self, filled: Mapping[str, object], origin: str) -> list[object]:
        if self._chosen_sources:
            in_order = self._chosen_sources
            cells = []
        else:
            in_order = self._numbered_sources(filled)
            cells = [self._one_of(self._sources, filled, origin, "--source-column")]
        self._read.update(in_order)
        cells += [filled.get(name) for name in in_order]
        sources: list[object] = []
        for cell in cells:
            sources += cell if isinstance(cell, list) else [cell]
        return [source for source in sources if source not in (None, "")]

    def _numbered_sources(self, filled: Mapping[str, object]) -> list[str]:
        """control_path_0, control_path_1 and so on, by their numbers."""
        numbers = {}
        for name in filled:
            stem = name.rstrip("0123456789")
            if stem != name and stem.removesuffix("_") in self._sources and name not in self._chosen:
                numbers[name] = int(name[len(stem) :][:9])
        return sorted(numbers, key=numbers.__getitem__)


def list_names(names: Sequence[str]) -> str:
    listed = ", ".join(f"{name!r:.60}" for name in names[:12])
    return f"{listed}, ..." if len(names) > 12 else listed or "empty cells"


def _first(names: Sequence[str]) -> str:
    return names[0] if names else "answer"


def _with_endings(names: Sequence[str]) -> list[str]:
    spellings = list(names)
    for ending in _PATH_ENDINGS:
        spellings += [name + ending for name in names]
    return spellings


def _looks_like_input(name: str, value: object) -> bool:
    first = value[0] if isinstance(value, list) else value
    if isinstance(first, EmbeddedImage) or (isinstance(first, str) and first.lower().endswith(IMAGE_SUFFIXES)):
        return True
    words = {word.removesuffix("s") for word in name.split("_")}
    return bool(words & _INPUT_WORDS) and words.isdisjoint({"id", "width", "height", "size"})


def _image_cell(value: object, origin: str) -> ImageCell:
    if not isinstance(value, str | EmbeddedImage):
        raise ValueError(f"{origin} has {shown(value)} where one image belongs. Give the name of a file, in quotes.")
    return value


def _text_cell(value: object, origin: str) -> str | None:
    if not isinstance(value, str | None):
        raise ValueError(f"{origin} has {shown(value)} where a text belongs. Put it in quotes.")
    return value and tidy_prompt(value)
