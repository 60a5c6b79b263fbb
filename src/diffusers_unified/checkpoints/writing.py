"""Write files and folders so that an interruption leaves nothing that loads wrongly."""

import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from torch import Tensor

from .header import DTYPES, StoredTensor

_ALIGNMENT = 64  # of the data, for vector code that works in a read buffer
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@contextmanager
def staged_file(target: Path) -> Iterator[Path]:
    """A temporary name with the same suffix. The file takes the place of `target` if all goes well."""
    target.parent.mkdir(parents=True, exist_ok=True)
    staging = target.with_name(f".partial-{uuid.uuid4().hex[:8]}{target.suffix}")
    try:
        staging.touch()
        usual_mode = staging.stat().st_mode  # safetensors makes a file that only its owner can read
        yield staging
        staging.chmod(usual_mode)
        with staging.open("r+b") as stream:
            os.fsync(stream.fileno())
        staging.replace(target)
    finally:
        staging.unlink(missing_ok=True)


@contextmanager
def staged_folder(target: Path, marker: str) -> Iterator[Path]:
    """A temporary folder whose entries move into `target` if all goes well. Other entries of `target` stay.

    `marker` is the file without which the folder does not load. It is taken away first and put back last.
    """
    if target.exists() and not target.is_dir():
        raise NotADirectoryError(f"{target} is a file. Give a folder.")
    parent = target if target.exists() else target.parent
    staging = parent / f".partial-{uuid.uuid4().hex[:8]}"
    new = staging / "new"
    new.mkdir(parents=True)
    try:
        yield new
    except BaseException:
        shutil.rmtree(staging)
        raise
    publish(new, target, marker)
    shutil.rmtree(staging)


def publish(new: Path, target: Path, marker: str) -> None:
    """Move the entries of `new` into `target`. Those that they replace go to a folder beside `new`."""
    if target.exists():
        old = Path(tempfile.mkdtemp(dir=new.parent))
        names = [entry.name for entry in new.iterdir()]
        names.sort(key=lambda name: name == marker)  # the marker comes last
        for name in reversed(names):
            if (target / name).exists():
                (target / name).rename(old / name)
        for name in names:
            (new / name).rename(target / name)
    else:
        new.rename(target)


def lay_out_shards(
    folder: Path, stem: str, shapes: Mapping[str, Tensor], max_shard_size: int | str
) -> dict[str, StoredTensor]:
    """Write a checkpoint's index and headers, and return the place of each tensor. Data that is there already stays.

    `shapes` holds stand-ins on the meta device.
    """
    pattern = f"{stem}{{suffix}}.safetensors"
    split = split_torch_state_dict_into_shards(dict(shapes), filename_pattern=pattern, max_shard_size=max_shard_size)
    places = {}
    for file, names in split.filename_to_tensors.items():
        names = sorted(names, key=lambda name: -shapes[name].itemsize)  # keeps every tensor aligned
        (folder / file).touch()
        with (folder / file).open("r+b") as stream:
            end = stream.write(encode_header({name: shapes[name] for name in names}))
            for name in names:
                places[name] = StoredTensor(folder / file, end, shapes[name].dtype, tuple(shapes[name].shape))
                end += shapes[name].nbytes
            stream.truncate(end)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")
    return places


def write_tensor(place: StoredTensor, tensor: Tensor) -> None:
    values = tensor.detach().to("cpu", place.dtype)
    raw = values.reshape(-1).contiguous().view(torch.uint8)
    with place.file.open("r+b") as stream:
        stream.seek(place.offset)
        stream.write(raw.numpy().data)


def check_disk_space(folder: Path, needed: int, purpose: str) -> None:
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    free = shutil.disk_usage(existing).free
    if free < needed:
        raise OSError(
            f"{purpose} needs {needed / 1e9:.1f} GB, but only {free / 1e9:.1f} GB are free at {existing}. "
            "Free some space, or choose another disk."
        )


def encode_header(tensors: Mapping[str, Tensor]) -> bytes:
    """What precedes the data of these tensors in a safetensors file."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        start = end
        end = start + tensor.nbytes
        entries[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-(8 + len(header)) % _ALIGNMENT)
    return len(header).to_bytes(8, "little") + header
