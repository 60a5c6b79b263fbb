"""Find and read an adapter's file."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from ..checkpoints.folder import refuse_other_format
from ..checkpoints.header import CheckpointError, read_header, read_metadata
from ..checkpoints.hub import Source
from ..checkpoints.settings import read_json, shown

FORMAT_VERSION = 1
VERSION_KEY = "diffusers_unified_format_version"
_USUAL_NAMES = ("adapter_model.safetensors", "pytorch_lora_weights.safetensors")  # peft's and diffusers'


@dataclass(frozen=True)
class AdapterFile:
    tensors: Mapping[str, Tensor]
    peft_config: dict[str, Any]  # empty if the adapter came without one
    name: str


def read_adapter(source: Source, weight_name: str | None) -> AdapterFile:
    file = _find_file(source, weight_name)
    try:
        _check_version(file, metadata := read_metadata(file))
        tensors = {name: stored.read() for name, stored in read_header(file).items()}
    except CheckpointError as error:
        raise CheckpointError(f"{file} {error}. Download the adapter again.") from None
    name = file.stem
    if file.name in _USUAL_NAMES:
        name = file.parent.name if source.is_local else os.fspath(source.name).rpartition("/")[2]
    return AdapterFile(tensors, _peft_config(file, metadata), name)


def _find_file(source: Source, weight_name: str | None) -> Path:
    path = Path(os.path.expanduser(source.name)).absolute()
    if not source.is_local:
        if path.suffix == ".safetensors":
            raise FileNotFoundError(f"The adapter {source.name} does not exist.")
        path = source.download([weight_name or "*.safetensors", "adapter_config.json"])
    if path.is_dir():
        path /= source.subfolder or ""
        files = [path / weight_name] if weight_name else sorted(path.glob("[!.]*.safetensors"))
        files = [file for file in files if file.name in _USUAL_NAMES] or files
        if len(files) != 1:
            names = [file.name for file in files]
            raise ValueError(
                f"{source.name} has {len(files)} safetensors files {shown(names)}. Name one with `weight_name`."
            )
        path = files[0]
    refuse_other_format([path])
    return path


def _check_version(file: Path, metadata: Mapping[str, str]) -> None:
    """Only the adapters that we save have one."""
    version = metadata.get(VERSION_KEY, "1")
    if version not in map(str, range(1, FORMAT_VERSION + 1)):
        raise ValueError(
            f"{file} was saved in format {shown(version)}, but this diffusers-unified reads up to {FORMAT_VERSION}. "
            "Upgrade diffusers-unified."
        )


def _peft_config(file: Path, metadata: Mapping[str, str]) -> dict[str, Any]:
    beside = file.with_name("adapter_config.json")
    if beside.exists() and (file.name == _USUAL_NAMES[0] or len(list(file.parent.glob("[!.]*.safetensors"))) == 1):
        return read_json(beside)
    try:
        embedded = json.loads(metadata.get("lora_adapter_metadata", "{}"))  # diffusers' way
    except (ValueError, RecursionError):
        embedded = None
    if not isinstance(embedded, dict):
        raise ValueError(f"The 'lora_adapter_metadata' in {file} is not a JSON object. Save the adapter again.")
    return {key.removeprefix("transformer."): value for key, value in embedded.items()}
