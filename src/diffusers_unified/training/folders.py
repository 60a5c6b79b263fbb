"""Find the examples in a training folder, laid out for kohya's scripts or for `datasets`."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ..checkpoints.matching import describe
from ..checkpoints.text import read_text
from . import metadata
from .state import STATE_FILE

_PICTURES = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif")
_CAPTIONS = (".txt", ".caption")
MAX_CAPTION_BYTES = 2_000_000
_REPEATED = re.compile(r"(\d{1,3})_(\D.*)")  # kohya's 10_cat; not a date such as 2024_05 or 12_05_trip


@dataclass(frozen=True)
class Record:
    """With an `answer`, the pictures are looked at. Without one, `picture` is what is to be drawn."""

    origin: str
    prompt: str
    picture: Path | None
    sources: tuple[Path, ...] = ()
    answer: str | None = None
    repeats: int = 1


@dataclass
class Survey:
    records: list[Record] = field(default_factory=list)
    captioned: int = 0  # by their own caption, not a default
    skipped: list[Path] = field(default_factory=list)

    def __str__(self) -> str:
        pictures = sum(record.picture is not None for record in self.records)
        texts = f" and {len(self.records) - pictures} texts" if pictures < len(self.records) else ""
        skipped = describe("skipped", [path.name for path in self.skipped]) if self.skipped else "0 skipped"
        return f"Found {pictures} images{texts}: {self.captioned} captioned, {skipped}."


@dataclass(frozen=True)
class FolderReader:
    folder: Path
    source_folders: Sequence[Path] = ()  # each has an input picture under each target's name
    default_caption: str | None = None
    trigger: str | None = None
    question: str | None = None  # with it, captions are answers
    output: Path | None = None

    def read(self) -> Survey:
        survey = Survey()
        files = list(self._walk(self.folder, survey.skipped))
        by_name = {_folded(file): file for file in files}
        sources = [self._by_stem(folder) for folder in self.source_folders]
        rows = [
            (file, row) for file in files if file.name.lower() in metadata.NAMES for row in metadata.read_rows(file)
        ]
        listed = [
            (row, [_resolve(name, file, row, by_name) for name in (row.picture, *row.sources)]) for file, row in rows
        ]
        used = {file for file, _ in rows} | {path for _, paths in listed for path in paths}
        described = {file.parent for file, _ in rows}
        for file in files:
            captions = _caption_files(file, by_name)
            if file.suffix.lower() in _PICTURES and file not in used and (captions or not described & {*file.parents}):
                listed.append((metadata.Row(str(file), file.name, (), None, None), [file]))
        lacking = []
        for row, (picture, *inputs) in listed:
            captions = _caption_files(picture, by_name) if picture and row.prompt is None else []
            used.update([picture, *captions])
            caption = row.prompt or next(filter(None, map(_read_caption, captions)), None)
            survey.captioned += caption is not None or row.answer is not None
            own = (*filter(None, inputs), *(self._source(picture, *pair) for pair in sources if picture))
            if record := self._record(row, picture, own, caption):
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
                f"{self.folder} has nothing to train on. {survey} Add pictures ({', '.join(_PICTURES)}) with captions."
            )
        return survey

    def _record(
        self, row: metadata.Row, picture: Path | None, sources: tuple[Path, ...], caption: str | None
    ) -> Record | None:
        folders = picture.relative_to(self.folder).parts[:-1] if picture and picture.is_relative_to(self.folder) else ()
        repeated = next(filter(None, map(_REPEATED.fullmatch, folders)), None)
        repeats = int(repeated[1]) if repeated else 1
        if row.answer is not None:
            prompt = caption or self.question
            return None if prompt is None else Record(row.origin, prompt, picture, sources, row.answer, repeats)
        caption = caption or self.default_caption
        if caption is None and repeated:
            caption = repeated[2]
        if caption is None:
            return None
        if self.trigger and not re.search(rf"(?<!\w){re.escape(self.trigger)}(?!\w)", caption, re.IGNORECASE):
            caption = f"{self.trigger}, {caption}" if caption else self.trigger
        if self.question is not None:
            return Record(row.origin, self.question, picture, sources, caption, repeats)
        return Record(row.origin, caption, picture, sources, None, repeats)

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
        pictures = [file for file in self._walk(folder, []) if file.suffix.lower() in _PICTURES]
        stems = [_folded(file.relative_to(folder).with_suffix("")) for file in pictures]
        if twice := [stem for stem, count in Counter(stems).items() if count > 1]:
            raise ValueError(f"{folder} has several pictures named {twice[0]}. Keep one.")
        return folder, dict(zip(stems, pictures, strict=True))

    def _source(self, picture: Path, folder: Path, by_stem: dict[str, Path]) -> Path:
        name = Path(os.path.relpath(picture, self.folder)).with_suffix("")
        if found := by_stem.get(_folded(name)) or by_stem.get(_folded(Path(name.name))):
            return found
        raise FileNotFoundError(f"{folder} has no source picture named {name} for {picture}. Add it.")


def _folded(path: Path) -> str:
    """Windows ignores case, and macOS writes accents apart from their letters."""
    name = os.path.normpath(path)
    with suppress(UnicodeError):  # under an ASCII locale, names come as undecoded bytes
        name = name.encode("utf-8", "surrogateescape").decode("utf-8")
    return unicodedata.normalize("NFC", name).replace("\xa0", " ").casefold()


def _read_caption(file: Path) -> str:
    return metadata.tidy(read_text(file, MAX_CAPTION_BYTES))


def _caption_files(picture: Path, by_name: dict[str, Path]) -> list[Path]:
    names = (own for suffix in _CAPTIONS for own in (picture.with_suffix(suffix), Path(f"{picture}{suffix}")))
    return [name if name.is_file() else by_name[_folded(name)] for name in names if _folded(name) in by_name]


def _resolve(name: str | None, file: Path, row: metadata.Row, by_name: dict[str, Path]) -> Path | None:
    if name is None:
        return None
    path = Path(os.path.normpath(file.parent / name.replace("\\", "/")))
    if os.path.isfile(path):
        return path
    if _folded(path) not in by_name:
        raise FileNotFoundError(f"{row.origin} names {name!r:.200}, which is not in {file.parent}. Correct the name.")
    return by_name[_folded(path)]
