"""Choose the reader for what the user names as the training data: a folder, a file or a Hub id."""

import os
from dataclasses import fields, replace
from pathlib import Path

from huggingface_hub import list_repo_files, snapshot_download
from huggingface_hub.constants import HF_HUB_OFFLINE

from ..checkpoints.hub import Repository
from . import metadata
from .folders import FolderReader
from .images import IMAGE_SUFFIXES
from .records import Reader
from .tables import TABLE_SUFFIXES, TableReader, is_saved_dataset


def choose_reader(name: str, options: FolderReader, split: str | None = None, config: str | None = None) -> Reader:
    """`options` is the reader for the case that `name` is a folder of images."""
    path = options.folder
    if _is_hub_id(name):
        folder = _download_images(name)
        if folder is None:
            return _table_reader(name, options, split, config)
        if split is None and (folder / "train").is_dir() and not any(folder.glob("metadata.*")):
            split = "train"
        options = replace(options, folder=folder, is_confined=True)
    elif path.is_file():
        if path.suffix.lower() in (".parquet", ".arrow"):
            return _table_reader(path, options, split, config)
        if path.suffix.lower() not in metadata.SUFFIXES:
            raise ValueError(
                f"{path} is not a table. Give the folder of the images, or a CSV, JSON or Parquet file. "
                "Scripts are never run, and other trainers' config files are not read."
            )
        options = replace(options, folder=path.parent, table=path)
    elif (path / "metadata.parquet").is_file() and not any((path / table).exists() for table in metadata.NAMES):
        return _table_reader(path / "metadata.parquet", options, split, config)
    elif is_saved_dataset(path) or _has_only_tables([file.name for file in path.rglob("*")]):
        return _table_reader(path, options, split, config)

    if config is not None:
        raise ValueError(f"{name} holds image files, and has no configurations. Leave out --dataset-config.")
    if split is None:
        return options
    if options.table or not (options.folder / split).is_dir():
        raise ValueError(f"{name} has no folder for the split {split!r}. Correct --split, or leave it out.")
    return replace(options, folder=options.folder / split)


def _is_hub_id(name: str) -> bool:
    """A mistyped path inside a folder that exists is not sent to the Hub."""
    owner, _, repository = name.partition("/")
    has_form = bool(owner and repository) and "/" not in repository and not owner.startswith(("~", "."))
    return has_form and not os.path.exists(owner)


def _has_only_tables(names: list[str]) -> bool:
    names = [name.lower() for name in names]
    has_images = any(name.endswith(IMAGE_SUFFIXES) for name in names)
    has_metadata = any(name in metadata.NAMES for name in names)
    return any(name.endswith(TABLE_SUFFIXES) for name in names) and not has_images and not has_metadata


def _download_images(name: str) -> Path | None:
    """The folder of a repository of image files. None for a repository of tables, which `datasets` downloads."""
    repository = Repository(name)
    if HF_HUB_OFFLINE:
        try:
            folder = Path(repository.ask_hub(snapshot_download, repo_type="dataset"))
        except OSError:  # `datasets` has a cache of its own
            return None
        return folder if any(file.suffix.lower() in IMAGE_SUFFIXES for file in folder.rglob("*")) else None

    files = repository.ask_hub(list_repo_files, repo_type="dataset")
    tables = [file for file in files if file.lower().endswith(TABLE_SUFFIXES)]
    if any(Path(file).name != "metadata.parquet" for file in tables):
        return None
    if f"{name.partition('/')[2]}.py" in files and not any(file.lower().endswith(IMAGE_SUFFIXES) for file in files):
        raise ValueError(f"The dataset {name} is built by a script, which is never run. Use a copy in Parquet files.")
    return Path(repository.ask_hub(snapshot_download, repo_type="dataset", ignore_patterns="*.py"))


def _table_reader(location: Path | str, options: FolderReader, split: str | None, config: str | None) -> TableReader:
    if options.source_folders or options.mask_folder or options.folder_repeats:
        raise ValueError(
            f"{location} is a table, so --sources, --masks and --folder-repeats do not apply. "
            "Use --source-column and --mask-column."
        )
    shared = {field.name: getattr(options, field.name) for field in fields(Reader)}
    return TableReader(location, split, config, **shared)
