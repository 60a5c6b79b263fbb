"""Where the versions of the built-in model are.

Only the latest is a whole folder. Version 1 is kept for the adapters that were trained on it, as the tensors in which
it differs.
"""

from dataclasses import dataclass
from pathlib import Path

from .header import StoredTensor, read_header
from .hub import Repository

BUILTIN_MODEL = Path(__file__).parents[1] / "builtin_model"
FIRST_VERSION, LATEST_VERSION = VERSIONS = ("v1", "v2")
_FIRST_VERSION_FILE = BUILTIN_MODEL.with_name("builtin_model_v1.safetensors")


@dataclass(frozen=True)
class BuiltinRepository(Repository):
    version: str = LATEST_VERSION


def builtin_repository(revision: str | None) -> BuiltinRepository:
    if revision not in (None, *VERSIONS):
        raise ValueError(f"The built-in model has no revision {revision!r:.80}. Give one of {VERSIONS}, or a model.")
    return BuiltinRepository(BUILTIN_MODEL, version=revision or LATEST_VERSION)


def version_in(repository: Repository, folder: Path) -> str | None:
    """None for any other model. `folder` is the result of `repository.open()`."""
    if isinstance(repository, BuiltinRepository):
        return repository.version
    return LATEST_VERSION if folder.resolve() == BUILTIN_MODEL.resolve() else None


def versioned_tensors(version: str) -> dict[str, StoredTensor]:
    """The tensors of this version's transformer that are not the same in every version."""
    first = read_header(_FIRST_VERSION_FILE)
    if version == FIRST_VERSION:
        return first
    latest = read_header(BUILTIN_MODEL / "transformer" / "model.safetensors")
    return {name: latest[name] for name in first}
