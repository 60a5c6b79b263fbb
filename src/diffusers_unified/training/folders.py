"""Find the examples in a training folder, laid out for `datasets` or for another trainer."""

import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..checkpoints.matching import describe
from ..checkpoints.text import read_text, tidy_prompt
from ..engine.image_input import HEIF_SUFFIXES, HOW_TO_READ_HEIF
from . import metadata
from .columns import ColumnReader, ImageCell, Row
from .companions import MASK_LABEL, SOURCE_LABEL, PairedFolder, is_companion, sort_images
from .images import IMAGE_SUFFIXES
from .listing import CAPTION_SUFFIXES, Listing
from .records import Reader, Record, Survey
from .repeats import Repeat, describe_repeats, find_repeats

MAX_CAPTION_BYTES = 2_000_000
# For files that look like inputs and that no example uses: their suffixes, what they are, and what to do.
_UNUSED_FILES = (
    (HEIF_SUFFIXES, "HEIC image(s)", f"One with a converted copy beside it counts once. {HOW_TO_READ_HEIF}"),
    (
        IMAGE_SUFFIXES,
        "image(s)",
        f"List a target in the metadata. Name a mask NAME{MASK_LABEL}.png and an input image NAME{SOURCE_LABEL}.png "
        "after its target, or give their folder with --masks or --sources.",
    ),
    (CAPTION_SUFFIXES, "text file(s)", "A caption file has its image's name, and yields to a caption in the metadata."),
    ((*metadata.SUFFIXES, ".parquet", ".arrow"), "table(s)", "To train on one, give it in place of the folder."),
    ((".xlsx", ".xls", ".ods", ".numbers"), "spreadsheet(s)", "Export the examples as metadata.csv, in UTF-8."),
    ((".rtf", ".docx", ".odt"), "document(s)", "Save a caption as plain text, in a .txt file."),
    ((".toml", ".yaml", ".yml"), "config file(s)", "Give their repeats, masks and control images as options."),
    ((".jxl", ".psd", ".dng", ".svg", ".mp4", ".mov", ".webm"), "media file(s)", "Use PNG or JPEG."),
    ((".zip", ".tar", ".7z", ".rar"), "archive(s)", "Unpack those that hold examples."),
)


@dataclass(frozen=True)
class _Entry:
    """An example before it has its caption file, its companions and its repeats."""

    row: Row
    image: Path | None
    sources: tuple[Path, ...] = ()
    mask: Path | None = None


@dataclass(frozen=True)
class FolderReader(Reader):
    folder: Path
    source_folders: Sequence[Path] = ()  # each has an input image under each target's name
    mask_folder: Path | None = None
    output: Path | None = None
    table: Path | None = None  # a metadata file that lists all the examples
    folder_repeats: bool | None = None  # whether the number in a folder's name is a count; None: by the look of it
    is_confined: bool = False  # a download may name no file outside itself

    def read(self) -> Survey:
        survey = Survey()
        columns = ColumnReader(self.columns)
        listing = self._list(self.folder)
        tables = self._choose_tables(listing, columns, survey)
        entries = self._read_tables(tables, listing, columns, survey)
        used = {*tables, *_files_of(entries)}

        # Where there is metadata, an image that it leaves out counts only if it has a caption file.
        described = {table.parent for table in tables} if entries else set()
        unlisted = [] if self.table else [image for image in listing.images if image not in used]
        candidates = [image for image in unlisted if not is_companion(image, listing)]
        sorting = sort_images(candidates, [entry.image for entry in entries if entry.image], listing)
        for image in sorting.targets:
            if listing.caption_files(image) or described.isdisjoint(image.parents):
                entries.append(_Entry(Row(str(image), image.name), image))
            else:
                sorting.unclear_folders = [path for path in sorting.unclear_folders if path not in image.parents]
        for folder in sorting.unclear_folders:
            survey.warnings.append(
                f"The images in {str(folder)!r} are named after others, and are taken for targets too. "
                "If they are input images or masks, give that folder with --sources or --masks."
            )

        # What an option or a column gives is not added to by the look of a folder's name.
        has_sources = self.source_folders or any(entry.sources for entry in entries)
        has_masks = self.mask_folder or self.alpha_mask or any(entry.mask for entry in entries)
        source_folders = self.source_folders if has_sources else sorting.source_folders
        mask_folders = [self.mask_folder] if has_masks else sorting.mask_folders[:1]
        targets = [entry.image for entry in entries if entry.image]
        sources = [PairedFolder(self._list(folder), self.folder, targets) for folder in source_folders]
        masks = [PairedFolder(self._list(folder), self.folder, targets) for folder in mask_folders if folder]
        survey.details += [f"Input images are from {str(paired.listing.folder)!r}." for paired in sources]
        survey.details += [f"Masks are from {str(paired.listing.folder)!r}." for paired in masks]
        entries = [_with_companions(entry, listing, sources, masks) for entry in entries]
        if self.mask_folder and not any(entry.mask for entry in entries):
            raise FileNotFoundError(f"{self.mask_folder} has no mask with the name of an image. Rename the masks.")
        used |= _files_of(entries)

        repeats = find_repeats(self.folder, targets, self.folder_repeats)
        survey.details += describe_repeats(repeats[image] for image in targets if image in repeats)
        for entry in entries:
            captions = listing.caption_files(entry.image) if entry.image and entry.row.prompt is None else []
            caption = entry.row.prompt or _first_caption(captions, used)
            repeat = repeats[entry.image] if entry.image in repeats else Repeat(self.folder)
            record = Record(entry.row.origin, caption, entry.image, entry.sources, entry.row.answer, mask=entry.mask)
            self.add(survey, replace(record, repeats=repeat.count), repeat.caption)

        survey.skipped = [*listing.skipped, *(file for file in listing.files if file not in used)]
        present = list(listing.files)
        for paired in (*sources, *masks):
            present += paired.listing.images
        survey.warnings += _describe_unused([file for file in dict.fromkeys(present) if file not in used], self.folder)
        if (self.folder / "train").is_dir() and any((self.folder / name).is_dir() for name in ("test", "validation")):
            survey.warnings.append(
                "The test or validation folder is trained on too. To hold it out, add --split train."
            )
        return self.finish(survey, columns, self.folder)

    def _list(self, folder: Path) -> Listing:
        others = [*self.source_folders, self.mask_folder]
        if self.output:
            others += [self.output, self.output / "samples"]
        return Listing(folder, [path for path in others if path])

    def _choose_tables(self, listing: Listing, columns: ColumnReader, survey: Survey) -> list[Path]:
        if self.table:
            return [self.table]
        tables = [file for file in listing.files if file.name.lower() in metadata.NAMES]
        described = {table.parent for table in tables}
        for file in listing.files:  # many programs write a file of this name, so it must look like a table
            if file.name.lower() != "metadata.json" or file.parent in described:
                continue
            if reason := metadata.why_no_table(file, columns.header_names):
                survey.warnings.append(reason)
            else:
                tables.append(file)
        if tables or self.default_caption is not None or any(map(listing.caption_files, listing.images)):
            return tables

        # Nothing else describes the images, so a single table of any name is meant.
        beside = [
            file for file in listing.files if file.parent == self.folder and file.suffix.lower() in metadata.SUFFIXES
        ]
        reasons = {file: metadata.why_no_table(file, columns.header_names) for file in beside}
        tables = [file for file, reason in reasons.items() if not reason]
        if len(tables) != 1:
            survey.warnings += [reason for reason in reasons.values() if reason and reason not in survey.warnings][:3]
            return []
        survey.details.append(f"The examples are those of {tables[0].name!r}.")
        return tables

    def _read_tables(
        self, tables: Sequence[Path], listing: Listing, columns: ColumnReader, survey: Survey
    ) -> list[_Entry]:
        entries = []
        tables_of = defaultdict(set)
        for table in tables:
            for origin, cells in metadata.read_cells(table, columns.header_names):
                row = columns.row(origin, cells)
                image = self._resolve(row.image, table, origin, listing) if row.image else None
                sources = tuple(self._resolve(name, table, origin, listing) for name in row.sources)
                mask = self._resolve(row.mask, table, origin, listing) if row.mask else None
                entries.append(_Entry(row, image, sources, mask))
                tables_of[image].add(table)
        if twice := [image.name for image, found in tables_of.items() if image and len(found) > 1]:
            survey.warnings.append(f"{describe('image(s)', twice)} count once for each metadata file that lists them.")
        return entries

    def _resolve(self, name: ImageCell, table: Path, origin: str, listing: Listing) -> Path:
        written = Path(str(name).replace("\\", "/"))
        paths = [table.parent / written]
        if table.parent.name in written.parts[:-1]:  # written from another working folder, or on another machine
            start = written.parts.index(table.parent.name) + 1
            paths.append(table.parent.joinpath(*written.parts[start:]))
        for path in paths:
            path = Path(os.path.normpath(path))
            if self.is_confined and not path.is_relative_to(self.folder):
                continue
            if found := listing.find(path) or listing.image_named(path):  # kohya's metadata leaves out the suffix
                return found
        raise FileNotFoundError(f"{origin} names {name!r:.200}, which is not in {table.parent}. Correct the name.")


def _files_of(entries: Sequence[_Entry]) -> set[Path]:
    files = set()
    for entry in entries:
        files |= {file for file in (entry.image, *entry.sources, entry.mask) if file}
    return files


def _with_companions(
    entry: _Entry, listing: Listing, source_folders: Sequence[PairedFolder], mask_folders: Sequence[PairedFolder]
) -> _Entry:
    """A mask that is not taken, as the entry has one already, is reported with the unused files."""
    if entry.image is None:
        return entry
    stem = entry.image.with_suffix("")
    sources = list(entry.sources)
    for paired in source_folders:
        found = paired.images_for(entry.image)
        if not found:
            folder = paired.listing.folder
            raise FileNotFoundError(f"{folder} has no source image named {stem.name} for {entry.image}. Add it.")
        sources += found
    if not sources and (labelled := listing.image_named(Path(f"{stem}{SOURCE_LABEL}"))):
        sources.append(labelled)

    masks = [entry.mask] if entry.mask else []
    for paired in mask_folders:
        masks += paired.images_for(entry.image)
    mask = masks[0] if masks else listing.image_named(Path(f"{stem}{MASK_LABEL}"))
    return replace(entry, sources=tuple(sources), mask=mask)


def _first_caption(files: Sequence[Path], used: set[Path]) -> str:
    """Adds the files that it reads to `used`."""
    for file in files:
        used.add(file)
        if caption := tidy_prompt(read_text(file, MAX_CAPTION_BYTES)):
            return caption
    return ""


def _describe_unused(files: Collection[Path], root: Path) -> list[str]:
    warnings = []
    for suffixes, kind, advice in _UNUSED_FILES:
        matching = [file for file in files if file.suffix.lower() in suffixes]
        files = [file for file in files if file.suffix.lower() not in suffixes]
        names = [str(file.relative_to(root) if file.is_relative_to(root) else file) for file in matching]
        if names:
            warnings.append(f"Not used: {describe(kind, names)}. {advice}")
    return warnings
