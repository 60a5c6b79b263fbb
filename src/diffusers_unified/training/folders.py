"""Find the examples in a training folder, laid out for kohya's scripts or for `datasets`."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ..checkpoints.matching import describe
from ..checkpoints.text import read_text
from . import metadata
from .state import STATE_FILE

_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif")
_CAPTION_SUFFIXES = (".txt", ".caption")
MAX_CAPTION_BYTES = 2_000_000
_REPEATED = re.compile(r"(\d{1,3})_(\D.*)")  # kohya's 10_cat; not a date such as 2024_05 or 12_05_trip


@dataclass(frozen=True)
class Record:
    """With an `answer`, every image is an input. Without one, `image` is the target to generate."""

    origin: str
    prompt: str
    image: Path | None
    sources: tuple[Path, ...] = ()
    answer: str | None = None
    repeats: int = 1

    @property
    def input_count(self) -> int:
        """The number of images that the prompt is about."""
        image_is_input = self.answer is not None and self.image is not None
        return len(self.sources) + image_is_input


@dataclass
class Survey:
    records: list[Record] = field(default_factory=list)
    captioned: int = 0  # by their own caption, not a default
    skipped: list[Path] = field(default_factory=list)

    def __str__(self) -> str:
        images = sum(record.image is not None for record in self.records)
        texts = f" and {len(self.records) - images} texts" if images < len(self.records) else ""
        skipped = describe("skipped", [path.name for path in self.skipped]) if self.skipped else "0 skipped"
        return f"Found {images} images{texts}: {self.captioned} captioned, {skipped}."


@dataclass(frozen=True)
class FolderReader:
    folder: Path
    source_folders: Sequence[Path] = ()  # each has an input image under each target's name
    default_caption: str | None = None
    trigger: str | None = None
    question: str | None = None  # with it, captions are answers
    output: Path | None = None

    def read(self) -> Survey:
        survey = Survey()
        files = list(self._walk(self.folder, survey.skipped))
        by_name = {_folded(file): file for file in files}
        sources = [self._by_stem(folder) for folder in self.source_folders]
        listed, used = _list_entries(files, by_name)
        lacking = []
        for row, image, inputs in listed:
            captions = _caption_files(image, by_name) if image and row.prompt is None else []
            used.update(captions)
            caption = row.prompt or _first_caption(captions)
            survey.captioned += caption is not None or row.answer is not None
            input_files = [file for file in inputs if file]
            if image:
                input_files += [self._source(image, folder, by_stem) for folder, by_stem in sources]
            record = self._record(row, image, tuple(input_files), caption)
            if record:
                survey.records.append(record)
            else:
                lacking.append(row.origin)
        survey.skipped += [file for file in files if file not in used]
        if lacking:
            raise ValueError(
                f"There are {describe('example(s) with no caption', lacking)}. Write a .txt file beside each picture, "
                "or a 'text' column in the metadata, or give --caption."
            )
        if not any(record.repeats for record in survey.records):
            raise ValueError(
                f"{self.folder} has nothing to train on. {survey} "
                f"Add pictures ({', '.join(_IMAGE_SUFFIXES)}) with captions."
            )
        return survey

    def _record(
        self, row: metadata.Row, image: Path | None, sources: tuple[Path, ...], caption: str | None
    ) -> Record | None:
        repeated = self._repeat_folder(image)
        repeats = int(repeated[1]) if repeated else 1
        if row.answer is not None:
            prompt = caption or self.question
            return None if prompt is None else Record(row.origin, prompt, image, sources, row.answer, repeats)
        caption = caption or self.default_caption
        if caption is None and repeated:
            caption = repeated[2]
        if caption is None:
            return None
        if self.trigger and not re.search(rf"(?<!\w){re.escape(self.trigger)}(?!\w)", caption, re.IGNORECASE):
            caption = f"{self.trigger}, {caption}" if caption else self.trigger
        if self.question is not None:
            return Record(row.origin, self.question, image, sources, caption, repeats)
        return Record(row.origin, caption, image, sources, None, repeats)

    def _repeat_folder(self, image: Path | None) -> re.Match[str] | None:
        """The outermost of the image's folders that is named like 10_cat."""
        if image is None or not image.is_relative_to(self.folder):
            return None
        for name in image.relative_to(self.folder).parts[:-1]:
            if match := _REPEATED.fullmatch(name):
                return match
        return None

    def _walk(self, folder: Path, skipped: list[Path], seen: frozenset[Path] = frozenset()) -> Iterator[Path]:
        if not folder.is_dir():
            raise FileNotFoundError(f"{folder} is not a folder. Give the folder that holds the pictures.")
        seen |= {folder.resolve()}
        others = {path.resolve() for path in (self.output, *self.source_folders) if path} | seen
        for entry in sorted(folder.iterdir()):
            if entry.name.startswith(".") or entry.name == "__MACOSX" or entry.is_fifo() or entry.is_char_device():
                skipped.append(entry)
            elif not entry.is_dir():
                yield entry
            elif any((entry / name).exists() for name in (STATE_FILE, "adapter_config.json")):
                skipped.append(entry)
            elif entry.resolve() not in others:
                yield from self._walk(entry, skipped, seen)

    def _by_stem(self, folder: Path) -> tuple[Path, dict[str, Path]]:
        images = [file for file in self._walk(folder, []) if file.suffix.lower() in _IMAGE_SUFFIXES]
        stems = [_folded(file.relative_to(folder).with_suffix("")) for file in images]
        if twice := [stem for stem, count in Counter(stems).items() if count > 1]:
            raise ValueError(f"{folder} has several pictures named {twice[0]}. Keep one.")
        return folder, dict(zip(stems, images, strict=True))

    def _source(self, image: Path, folder: Path, by_stem: dict[str, Path]) -> Path:
        name = Path(os.path.relpath(image, self.folder)).with_suffix("")
        if found := by_stem.get(_folded(name)) or by_stem.get(_folded(Path(name.name))):
            return found
        raise FileNotFoundError(f"{folder} has no source picture named {name} for {image}. Add it.")


class _Entry(NamedTuple):
    row: metadata.Row
    image: Path | None
    inputs: Sequence[Path | None]


def _list_entries(files: Sequence[Path], by_name: dict[str, Path]) -> tuple[list[_Entry], set[Path | None]]:
    """The rows of metadata and then the images that no row names, with the files that they use."""
    rows = []
    for file in files:
        if file.name.lower() in metadata.NAMES:
            rows += [(file, row) for row in metadata.read_rows(file)]

    entries = []
    used: set[Path | None] = set()
    for file, row in rows:
        image = _resolve(row.image, file, row, by_name)
        inputs = [_resolve(name, file, row, by_name) for name in row.sources]
        entries.append(_Entry(row, image, inputs))
        used.update([file, image, *inputs])

    folders_with_metadata = {file.parent for file, _ in rows}
    for file in files:
        if file.suffix.lower() not in _IMAGE_SUFFIXES or file in used:
            continue
        # Where there is metadata, an image that it leaves out counts only if it has a caption file.
        if _caption_files(file, by_name) or folders_with_metadata.isdisjoint(file.parents):
            entries.append(_Entry(metadata.Row(str(file), file.name, (), None, None), file, ()))
            used.add(file)
    return entries, used


def _folded(path: Path) -> str:
    """Windows ignores case, and macOS writes accents apart from their letters."""
    name = os.path.normpath(path)
    with suppress(UnicodeError):  # under an ASCII locale, names come as undecoded bytes
        name = name.encode("utf-8", "surrogateescape").decode("utf-8")
    return unicodedata.normalize("NFC", name).replace("\xa0", " ").casefold()


def _first_caption(files: Sequence[Path]) -> str | None:
    for file in files:
        if caption := metadata.tidy(read_text(file, MAX_CAPTION_BYTES)):
            return caption
    return None


def _caption_files(image: Path, by_name: dict[str, Path]) -> list[Path]:
    files = []
    for suffix in _CAPTION_SUFFIXES:
        for name in (image.with_suffix(suffix), Path(f"{image}{suffix}")):
            if _folded(name) in by_name:
                files.append(name if name.is_file() else by_name[_folded(name)])
    return files


def _resolve(name: str | None, file: Path, row: metadata.Row, by_name: dict[str, Path]) -> Path | None:
    if name is None:
        return None
    path = Path(os.path.normpath(file.parent / name.replace("\\", "/")))
    if os.path.isfile(path):
        return path
    if _folded(path) not in by_name:
        raise FileNotFoundError(f"{row.origin} names {name!r:.200}, which is not in {file.parent}. Correct the name.")
    return by_name[_folded(path)]
