"""The tensors of a folder of safetensors files, verified before any is read."""

import os
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from .header import CheckpointError, StoredTensor, read_header
from .settings import Settings, shown

Tensors = dict[str, StoredTensor]
HeaderReader = Callable[[Path], Tensors]

_MOST_LISTED = 100
_TRANSFORMERS_STEM = "model"
_DIFFUSERS_STEM = "diffusion_pytorch_model"
_STEMS = (_TRANSFORMERS_STEM, _DIFFUSERS_STEM)
_HOW_TO_FETCH = "Fetch the files again with `hf download REPOSITORY --local-dir FOLDER`, or `git lfs pull` in a clone."
_PICKLE = "pickle, which can run code when it is opened"
_OTHER_FORMATS = {
    ".bin": _PICKLE,
    ".pt": _PICKLE,
    ".pth": _PICKLE,
    ".ckpt": _PICKLE,
}


def list_tensors(folder: Path, read: HeaderReader = read_header) -> Tensors:
    """Every tensor that the folder's index names. All bad files are reported together."""
    return read_shards(folder, indexed_shards(folder) or {_single_file(folder): []}, read)


def read_shards(folder: Path, shards: dict[str, list[str]], read: HeaderReader) -> Tensors:
    """The named tensors of each file, or all of them where no name is given."""
    tensors: Tensors = {}
    faults = []
    for file, names in sorted(shards.items()):
        try:
            header = read(folder / file)
        except CheckpointError as error:
            faults.append(f"{file} {error}")
            continue
        absent = [name for name in names if name not in header]
        if absent:
            faults.append(f"{file} lacks {len(absent)} tensor(s) that the index puts in it, such as {shown(absent[0])}")
        else:
            tensors.update({name: header[name] for name in names or header})
    if faults:
        listed = "; ".join(faults[:_MOST_LISTED])
        raise CheckpointError(f"{folder} has {len(faults)} bad file(s): {listed}. {_HOW_TO_FETCH}")
    return tensors


def indexed_shards(folder: Path) -> dict[str, list[str]]:
    """The names of the tensors in each file, by the folder's index. Empty if there is none."""
    indexes = (folder / f"{stem}.safetensors.index.json" for stem in _STEMS)
    index = next((path for path in indexes if path.exists()), None)
    if index is None:
        return {}
    weight_map = Settings.read(index).get("weight_map", dict)
    shards: dict[str, list[str]] = {}
    for name, file in weight_map.items():
        if not isinstance(file, str) or (file not in shards and not _stays_inside(folder, file)):
            raise CheckpointError(
                f"{index} names {shown(file)}, which is not a file inside its folder, ending in .safetensors. "
                + _HOW_TO_FETCH
            )
        shards.setdefault(file, []).append(name)
    return shards


def usual_file(folder: Path) -> str:
    """The name of the weights in a folder that has no index."""
    config = Settings.read(folder / "config.json", optional=True)
    stem = _DIFFUSERS_STEM if "_diffusers_version" in config else _TRANSFORMERS_STEM
    return f"{stem}.safetensors"


def choose_single_file(folder: Path, files: list[str]) -> str:
    """Which of its safetensors `files` holds the weights of a folder that has no index."""
    for stem in _STEMS:
        if f"{stem}.safetensors" in files:
            return f"{stem}.safetensors"
    if not files:
        return usual_file(folder)  # not downloaded yet, or missing
    if any(re.search(r"\d-of-\d", file) for file in files):
        raise CheckpointError(f"{folder} has shards but no model.safetensors.index.json. {_HOW_TO_FETCH}")
    # SenseNova-U1.6's "-Native" repository has FP8 and int8 files beside this one, for the publisher's own runtime.
    candidates = [file for file in files if file.lower().endswith("bf16.safetensors")] or files
    if len(candidates) > 1:
        raise CheckpointError(
            f"{folder} has no model.safetensors.index.json to choose between {shown(candidates)}. "
            "Put the one that you want in a folder with the JSON and tokenizer files."
        )
    return candidates[0]


def refuse_other_format(files: list[Path]) -> None:
    for file in files:
        if file.suffix == ".gguf":
            raise ValueError(
                f"{file} is a GGUF file, which is not supported here. For one of SenseNova-U1 or HunyuanImage-3.0, use "
                "UnifiedPipeline.from_single_file, or give the file itself as a command's model."
            )
        if file.suffix in _OTHER_FORMATS:
            raise ValueError(
                f"{file} is in a format that is not supported: {_OTHER_FORMATS[file.suffix]}. "
                "Use the publisher's safetensors files."
            )


def _stays_inside(folder: Path, file: str) -> bool:
    """The file itself may be a symlink, as in the Hub's cache. A symlinked folder would expose all that is in it."""
    path = PurePosixPath(file)
    if not file.endswith(".safetensors") or not file.isprintable() or len(file) >= 256:
        return False
    # The Hub takes the names as patterns, and Windows reads drives and streams from a colon.
    if re.search(r"[\\:*?[]", file):
        return False
    if path.is_absolute() or ".." in path.parts:
        return False
    real_parent = Path(os.path.realpath(folder / path.parent))
    return real_parent.is_relative_to(os.path.realpath(folder))


def _single_file(folder: Path) -> str:
    files = sorted(file.name for file in folder.glob("*.safetensors") if not file.name.startswith("."))
    if not files:
        refuse_other_format(sorted(folder.glob("*")))
    return choose_single_file(folder, files)
