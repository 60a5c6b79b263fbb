"""Turn a path or a Hub id into a local folder."""

import glob
import logging
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import (
    get_cached_repo_tree,
    hf_hub_download,
    is_offline_mode,
    parse_safetensors_file_metadata,
    snapshot_download,
)
from huggingface_hub.errors import CachedRepoTreeNotFoundError, HFValidationError, IncompleteSnapshotError
from huggingface_hub.utils import validate_repo_id

from .folder import HeaderReader, Tensors, choose_single_file, indexed_shards, refuse_other_format, usual_file
from .header import StoredTensor, parse_dtype, read_header
from .writing import finish_interrupted

logger = logging.getLogger(__name__)

_LICENCE_FILES = ("LICENSE*", "NOTICE*", "Notice*")
# Two of the publishers' Python files hold their system prompts. They are parsed, never run.
_SMALL_FILES = ("*.json", "*.txt", "*.jinja", "*.model", *_LICENCE_FILES, "README.md", "utils.py", "system_prompt.py")

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Repository:
    """A folder or a Hub repository, with the Hub's usual arguments."""

    name: str | os.PathLike[str]
    revision: str | None = None
    token: str | bool | None = None
    cache_dir: str | os.PathLike[str] | None = None
    local_files_only: bool = False
    force_download: bool = False
    subfolder: str | None = None

    @classmethod
    def take_from(cls, name: str | os.PathLike[str], options: dict[str, Any]) -> "Repository":
        """Removes the Hub's arguments from `options`."""
        hub_options = {}
        for field in fields(cls):
            if field.name != "name" and field.name in options:
                hub_options[field.name] = options.pop(field.name)
        return cls(name, **hub_options)

    @property
    def is_local(self) -> bool:
        return Path(os.path.expanduser(self.name)).exists()

    @property
    def model_name(self) -> str:
        """What the user knows the model by."""
        return os.fspath(self.name)

    @property
    def hub_id(self) -> str | None:
        """For a card or a config, which never name a local path."""
        return None if self.is_local else os.fspath(self.name)

    def open(self) -> Path:
        """The folder. From the Hub, only its small files are fetched, so that they can be checked first."""
        path = Path(os.path.expanduser(self.name))
        if path.is_file():
            refuse_other_format([path])
            raise ValueError(
                f"{path} is a file. Give the folder that holds config.json or model_index.json, or open the file with "
                "UnifiedPipeline.from_single_file."
            )
        if not path.is_dir():
            return self.download(_SMALL_FILES) / (self.subfolder or "")
        folder = path.absolute() / (self.subfolder or "")
        for saved in dict.fromkeys([path, folder]):
            finish_interrupted(saved)
        return folder

    def fetch_weights(self, root: Path, folders: Iterable[Path]) -> None:
        """Download the weights that belong in these folders under `root`, and no adapters that lie beside them."""
        if not self.is_local:
            names = [file.relative_to(root).as_posix() for file in self._weight_files(folders)]
            self.download(map(glob.escape, names), root)

    def lacks_weights(self, folders: Iterable[Path]) -> bool:
        """Whether `fetch_weights` has anything to download."""
        if self.is_local or self.local_files_only:
            return False
        return not all(file.exists() for file in self._weight_files(folders))

    def safetensors_files(self, folder: Path) -> list[str]:
        """Their names in a folder of the cache, downloaded or not. Any download leaves the listing in the cache."""
        snapshot = next(path for path in (folder, *folder.parents) if path.parent.name == "snapshots")
        cache_dir = None if self.cache_dir is None else Path(self.cache_dir)
        try:
            tree = get_cached_repo_tree(os.fspath(self.name), revision=snapshot.name, cache_dir=cache_dir)
            files = [snapshot / entry.path for entry in tree]
        except CachedRepoTreeNotFoundError:  # offline, in a cache that was filled a file at a time
            files = list(folder.glob("*"))
        return sorted(file.name for file in files if file.parent == folder and file.match("[!.]*.safetensors"))

    def _weight_files(self, folders: Iterable[Path]) -> list[Path]:
        files = []
        for folder in folders:
            names = list(indexed_shards(folder)) or [self._single_file(folder)]
            files += [folder / name for name in names]
        return files

    def _single_file(self, folder: Path) -> str:
        return choose_single_file(folder, self.safetensors_files(folder))

    def fetch_file(self, root: Path, file: Path, folder: Path) -> Path:
        """Download a file that belongs under `root` into `folder`, and not into the cache."""
        name = (Path(self.subfolder or "") / file.relative_to(root)).as_posix()
        downloaded = self.ask_hub(
            hf_hub_download, name, revision=self._commit(root), local_dir=folder, local_files_only=self.local_files_only
        )
        return Path(downloaded)

    def header_reader(self, root: Path) -> HeaderReader:
        """For the files under `root`, the result of `open`. From the Hub, it fetches nothing but their headers.

        Offsets in a file that is not downloaded yet count from the start of its data.
        """
        if self.is_local or self.local_files_only:
            return read_header
        subfolder = Path(self.subfolder or "")

        def read(file: Path) -> Tensors:
            if file.exists():
                return read_header(file)
            if file.name == usual_file(file.parent):  # a guess, as nothing in the folder says what the Hub has
                file = file.with_name(self._single_file(file.parent))
            name = (subfolder / file.relative_to(root)).as_posix()
            header = self.ask_hub(parse_safetensors_file_metadata, name, revision=self._commit(root))
            tensors = {}
            for key, entry in header.tensors.items():
                dtype = parse_dtype(entry.dtype, key)
                tensors[key] = StoredTensor(file, entry.data_offsets[0], dtype, tuple(entry.shape))
            return tensors

        return read

    def _commit(self, root: Path) -> str:
        """In the cache, a snapshot's folder is named after its commit."""
        subfolder_depth = len(Path(self.subfolder or "").parts)
        return root.parts[-1 - subfolder_depth]

    def download(self, patterns: Iterable[str], opened: Path | None = None) -> Path:
        """With `opened`, the result of `open`, the files come from that same commit."""
        subfolder = Path(self.subfolder or "")
        revision = self.revision if opened is None else self._commit(opened)
        snapshot = self.ask_hub(
            _download_or_find_snapshot,
            revision=revision,
            force_download=self.force_download,
            allow_patterns=[(subfolder / pattern).as_posix() for pattern in patterns],
            cache_dir=self.cache_dir,
            # Given a commit whose listing is not cached, snapshot_download asks the Hub even in offline mode.
            local_files_only=self.local_files_only or is_offline_mode(),
        )
        return Path(snapshot)

    def ask_hub(self, function: Callable[..., _Result], *arguments: Any, **options: Any) -> _Result:
        """Call a function of huggingface_hub on this repository. Any failure becomes an error that names the fix."""
        name = os.fspath(self.name)
        try:
            validate_repo_id(name)
        except HFValidationError:
            raise FileNotFoundError(f"{name} does not exist, and is not a Hub id of the form owner/name.") from None
        try:
            return function(name, *arguments, token=self.token, **options)
        except Exception as error:  # its HTTP library changes between versions, and has errors of its own
            reason = " ".join(str(error).split())[:300]
            raise OSError(
                f"{name} is not a local folder, and the Hub did not serve it: {reason} "
                "Check the name, the connection and the disk space. For a gated repository, accept its terms on its "
                "page on the Hub, and then run `hf auth login`."
            ) from error


class HubRepository(Repository):
    """An id that was read from a file. It is never taken for a local path, even where such a path exists."""

    @property
    def is_local(self) -> bool:
        return False

    def open(self) -> Path:
        return self.download(_SMALL_FILES) / (self.subfolder or "")


def _download_or_find_snapshot(name: str, **options: Any) -> str:
    """Offline, another loader's cache may lack files that match but are not needed. Later checks name the others."""
    try:
        return snapshot_download(name, **options)
    except IncompleteSnapshotError as error:
        logger.info("Using the cached snapshot of %s, though it lacks some files.", name)
        return error.snapshot_path
