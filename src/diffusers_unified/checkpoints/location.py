"""Tell from a local folder where on the Hub it came from."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_CACHE_PREFIX = "models--"


@dataclass(frozen=True)
class HubLocation:
    hub_id: str
    commit: str
    subfolder: str | None = None
    is_main: bool = False  # whether the main branch was at this commit when the cache last looked


def is_hub_id(name: str) -> bool:
    return _HUB_ID.fullmatch(name) is not None and ".." not in name


def hub_location(folder: Path) -> HubLocation | None:
    """For a folder in the Hub's cache, where every loader puts what it opens by id."""
    snapshot = _snapshot_of(folder)
    if snapshot is None:
        return None
    cached = snapshot.parents[1]
    main = cached / "refs" / "main"
    inside = folder.resolve().relative_to(snapshot)
    return HubLocation(
        hub_id=cached.name.removeprefix(_CACHE_PREFIX).replace("--", "/"),
        commit=snapshot.name,
        subfolder=inside.as_posix() if inside.parts else None,
        is_main=main.is_file() and main.read_text(encoding="utf-8").strip() == snapshot.name,
    )


def cache_of(folder: Path) -> Path | None:
    """The `cache_dir` that holds the folder, if one does."""
    snapshot = _snapshot_of(folder)
    return None if snapshot is None else snapshot.parents[2]


def is_downloaded(file: Path, root: Path) -> bool:
    """Whether a file of the checkpoint at `root` is in the Hub's cache, in a `local_dir` download or in a git clone."""
    if (root / ".git").exists():
        return True
    for path in (Path(os.path.abspath(file)), file.parent.resolve() / file.name, file.resolve()):
        for parent in path.parents:
            in_cache = parent.name in ("snapshots", "blobs") and parent.parent.name.startswith(_CACHE_PREFIX)
            receipt = parent / ".cache" / "huggingface" / "download" / f"{path.relative_to(parent)}.metadata"
            if in_cache or os.path.exists(receipt):
                return True
    return False


def _snapshot_of(folder: Path) -> Path | None:
    real = folder.resolve()
    for path in (real, *real.parents):
        if path.parent.name == "snapshots" and path.parent.parent.name.startswith(_CACHE_PREFIX):
            return path
    return None
