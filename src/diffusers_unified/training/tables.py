"""Find the examples in a dataset of the `datasets` library: on the Hub, saved to disk, or in Parquet files."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from .columns import ColumnReader, ImageCell, column_key, list_names
from .images import EmbeddedImage, StoredImage
from .records import Reader, Record, Survey

if TYPE_CHECKING:
    from datasets import Dataset

TABLE_SUFFIXES = (".parquet", ".arrow", ".tar")
_ROWS_AT_A_TIME = 32


def is_saved_dataset(folder: Path) -> bool:
    """Whether `save_to_disk` wrote it."""
    has_state = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return has_state or (folder / "dataset_dict.json").is_file()


@dataclass(frozen=True)
class TableReader(Reader):
    location: Path | str  # a text is a Hub id
    split: str | None = None
    config: str | None = None

    def read(self) -> Survey:
        survey = Survey()
        columns = ColumnReader(self.columns)
        dataset = self._choose_split(self._load(), survey)
        several_captions = 0
        for origin, cells in self._rows(dataset):
            variants = _one_caption_each(cells, columns)
            several_captions += len(variants) > 1
            for variant in variants:
                row = columns.row(origin, variant)
                image = self._resolve(row.image, origin) if row.image else None
                sources = tuple(self._resolve(source, origin) for source in row.sources)
                mask = self._resolve(row.mask, origin) if row.mask else None
                self.add(survey, Record(origin, row.prompt or "", image, sources, row.answer, mask=mask))
        if several_captions:
            survey.details.append(f"{several_captions} row(s) have several captions, and count once for each.")
        return self.finish(survey, columns, self.location)

    def _load(self) -> "Dataset | Mapping[str, Dataset]":
        try:
            import datasets
        except ImportError:
            raise ValueError(
                f"{self.location} is read with the datasets library. "
                "Install it: pip install 'diffusers-unified[datasets]'"
            ) from None

        location = self.location
        name = os.fspath(location)
        is_single = isinstance(location, Path) and (location.is_file() or is_saved_dataset(location))
        if is_single and self.config is not None:
            raise ValueError(f"{name} has no configurations. Leave out --dataset-config.")
        try:
            if not is_single:  # since version 4, the library refuses a dataset's script
                split = self.split if self.split and not self.split.isidentifier() else None  # such as train[:100]
                loaded = datasets.load_dataset(name, self.config, split=split)
                return {split: loaded} if split else loaded
            if os.path.isdir(name):
                return datasets.load_from_disk(name)
            if name.lower().endswith(".arrow"):
                return datasets.Dataset.from_file(name)
            return datasets.Dataset.from_parquet(name)
        except Exception as error:  # datasets, pyarrow and the HTTP library each have errors of their own
            reason = " ".join(str(error.__cause__ or error).split())[:300]
            raise ValueError(
                f"The dataset {name} cannot be read ({reason}). Check its files, --dataset-config and --split."
            ) from error

    def _choose_split(self, loaded: "Dataset | Mapping[str, Dataset]", survey: Survey) -> "Dataset":
        splits = loaded if isinstance(loaded, Mapping) else {"train": loaded}
        names = [str(name) for name in splits]
        chosen = self.split or (names[0] if len(names) == 1 else "train")
        if chosen not in names:
            raise ValueError(f"{self.location} has no split {chosen!r}. Give --split one of {list_names(names)}.")
        if len(names) > 1:
            survey.details.append(f"The split is {chosen!r}, of {list_names(names)}.")
        return splits[chosen]

    def _rows(self, dataset: "Dataset") -> Iterator[tuple[str, dict[str, object]]]:
        """The cells as they are stored, so that the library neither decodes an image nor fetches one."""
        stored = dataset.with_format("arrow")
        labels = {name: feature.names for name, feature in dataset.features.items() if hasattr(feature, "int2str")}
        index = 0
        for batch in stored.iter(_ROWS_AT_A_TIME):
            for row in batch.to_pylist():
                cells: dict[str, object] = {}
                for column, value in row.items():
                    if column in labels:
                        cell: object = labels[column][value] if value is not None and value >= 0 else None
                    elif isinstance(value, list):
                        cell = [self._cell(item, stored, index, column, place) for place, item in enumerate(value)]
                    else:
                        cell = self._cell(value, stored, index, column, None)
                    cells[column_key(column)] = cell
                yield f"{self.location}, row {index}", cells
                index += 1

    def _cell(self, value: object, stored: "Dataset", index: int, column: str, place: int | None) -> object:
        content = _file_in(value)
        if not isinstance(content, bytes):
            return content
        name = f"row {index} of {column!r}" if place is None else f"row {index} of {column!r}, image {place}"
        return EmbeddedImage(str(self.location), name, len(content), partial(_read_cell, stored, index, column, place))

    def _resolve(self, cell: ImageCell, origin: str) -> StoredImage:
        if isinstance(cell, EmbeddedImage):
            return cell
        if isinstance(self.location, Path):  # a dataset from the Hub may name no local file
            folder = self.location if self.location.is_dir() else self.location.parent
            if os.path.isfile(folder / cell):
                return folder / cell
        raise FileNotFoundError(
            f"{origin} names {cell!r:.200}, which is not in the dataset. Addresses are not fetched: store the images "
            "in the dataset, or correct the name."
        )


def _file_in(value: object) -> object:
    """The library stores an image as its file's bytes, or else as its path."""
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:
        return value["bytes"] or value["path"]
    return value


def _read_cell(stored: "Dataset", index: int, column: str, place: int | None) -> bytes:
    value = stored[index].column(column)[0].as_py()
    content = _file_in(value if place is None else value[place])
    assert isinstance(content, bytes)
    return content


def _one_caption_each(cells: dict[str, object], columns: ColumnReader) -> list[dict[str, object]]:
    for name in columns.caption_names:
        captions = cells.get(name)
        if isinstance(captions, list) and captions:
            return [cells | {name: caption} for caption in captions]
    return [cells]
