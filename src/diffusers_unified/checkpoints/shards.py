"""Lay out a checkpoint's safetensors files, and fill them a tensor at a time."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from torch import Tensor

from .header import DTYPES, StoredTensor

_ALIGNMENT = 64  # of the data, for vector code that works in a read buffer
_LARGE_BYTES = 2**15
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_FIVE_DIGITS = "[0-9]" * 5


def weight_patterns(stem: str) -> list[str]:
    """They match every name that `lay_out_shards` gives a file, and no copy that a user has made beside one."""
    shard = f"{stem}-{_FIVE_DIGITS}-of-{_FIVE_DIGITS}.safetensors"
    return [f"{stem}.safetensors", f"{stem}.safetensors.index.json", shard]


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
        names = sorted(names, key=lambda name: _place_in_file(shapes[name]))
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


def _place_in_file(tensor: Tensor) -> int:
    """Large tensors come first, in the model's order, so that one read brings an expert's codes and their scales.

    The others follow from the widest dtype down, which keeps every tensor aligned.
    """
    is_large = tensor.nbytes >= _LARGE_BYTES and tensor.nbytes % _ALIGNMENT == 0
    return -_ALIGNMENT if is_large else -tensor.itemsize


def write_tensor(place: StoredTensor, tensor: Tensor) -> None:
    with place.file.open("r+b") as stream:
        stream.seek(place.offset)
        stream.write(raw_bytes(tensor.detach().to("cpu", place.dtype)))


def raw_bytes(tensor: Tensor) -> memoryview:
    """Of a tensor on the CPU."""
    return tensor.reshape(-1).contiguous().view(torch.uint8).numpy().data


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
