"""Write folders so that an interruption leaves nothing that loads wrongly."""

import json
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from torch import Tensor

from .header import DTYPES

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@contextmanager
def staged_folder(target: Path, marker: str) -> Iterator[Path]:
    """A temporary folder whose entries move into `target` if all goes well. Other entries of `target` stay.

    `marker` is the file without which the folder does not load. It is taken away first and put back last.
    """
    if target.exists() and not target.is_dir():
        raise NotADirectoryError(f"{target} is a file. Give a folder.")
    staging = (target if target.exists() else target.parent) / f".partial-{uuid.uuid4().hex[:8]}"
    new, old = staging / "new", staging / "old"
    new.mkdir(parents=True)
    try:
        yield new
    except BaseException:
        shutil.rmtree(staging)
        raise
    if target.exists():
        old.mkdir()
        names = sorted((entry.name for entry in new.iterdir()), key=lambda name: name == marker)
        for name in reversed(names):
            if (target / name).exists():
                (target / name).rename(old / name)
        for name in names:
            (new / name).rename(target / name)
    else:
        new.rename(target)
    shutil.rmtree(staging)


def write_shards(
    folder: Path, stem: str, shapes: Mapping[str, Tensor], read: Callable[[str], Tensor], max_shard_size: int | str
) -> None:
    """Write a checkpoint with one tensor in memory at a time. `shapes` holds stand-ins on the meta device."""
    pattern = f"{stem}{{suffix}}.safetensors"
    split = split_torch_state_dict_into_shards(dict(shapes), filename_pattern=pattern, max_shard_size=max_shard_size)
    for file, names in split.filename_to_tensors.items():
        names = sorted(names, key=lambda name: -shapes[name].itemsize)  # keeps every tensor aligned
        with (folder / file).open("wb") as stream:
            stream.write(encode_header({name: shapes[name] for name in names}))
            for name in names:
                tensor = read(name).detach().to("cpu", shapes[name].dtype).contiguous()
                stream.write(tensor.view(-1).view(torch.uint8).numpy().data)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")


def encode_header(tensors: Mapping[str, Tensor]) -> bytes:
    """What precedes the data of these tensors in a safetensors file."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.nbytes
        entries[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header
