"""Find and read an adapter's file."""

import glob
import json
import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..checkpoints.builtin import FIRST_VERSION
from ..checkpoints.folder import refuse_other_format
from ..checkpoints.header import CheckpointError, StoredTensor, read_header, read_metadata
from ..checkpoints.hub import Repository
from ..checkpoints.settings import read_json, shown
from ..checkpoints.writing import finish_interrupted

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2  # a plain LoRA is still saved as 1, which knows nothing else
VERSION_KEY = "diffusers_unified_format_version"
BUILTIN_KEY = "diffusers_unified_builtin_model"  # the version that it was trained on, or empty
_CONFIG_NAME = "adapter_config.json"
_PEFT_NAME = "adapter_model.safetensors"
_DIFFUSERS_NAME = "pytorch_lora_weights.safetensors"
_USUAL_NAMES = (_PEFT_NAME, _DIFFUSERS_NAME)

Adapter = str | os.PathLike[str] | Mapping[str, Tensor]


@dataclass(frozen=True)
class AdapterFile:
    tensors: Mapping[str, Tensor]
    peft_config: dict[str, Any]  # empty if the adapter came without one
    name: str
    builtin_version: str | None = None  # that it needs, if it is loaded on the built-in model


def read_adapter(
    source: Repository,
    weight_name: str | None,
    check: Callable[[AdapterFile], object] | None = None,
    narrow: Callable[[list[str]], list[str]] = list,
) -> AdapterFile:
    """Before a file is downloaded, `check` gets an adapter with its keys and shapes, from its header alone.

    `narrow` may choose among a folder's files, if no `weight_name` does.
    """
    if source.is_local:
        file = _find_local_file(source, weight_name, narrow)
        siblings = [sibling.name for sibling in file.parent.glob("[!.]*.safetensors")]
    else:
        source, weight_name = _split_hub_path(source, weight_name)
        file, siblings = _download(source, weight_name, check, narrow)
    try:
        metadata = read_metadata(file)
        _check_version(file, metadata)
        tensors = {name: stored.read() for name, stored in read_header(file).items()}
    except CheckpointError as error:
        raise CheckpointError(f"{file} {error}. Download the adapter again.") from None
    config = _peft_config(file, metadata, siblings)
    return AdapterFile(tensors, config, _adapter_name(source, file), _builtin_version(metadata))


def read_adapter_argument(
    given: Adapter,
    options: dict[str, Any],
    check: Callable[[AdapterFile], object] | None = None,
    narrow: Callable[[list[str]], list[str]] = list,
) -> AdapterFile:
    """From the arguments of `load_lora_weights`."""
    source = Repository.take_from("" if isinstance(given, Mapping) else given, options)
    if options.get("proxies") is None:  # diffusers' default. The Hub's client takes proxies from the environment.
        options.pop("proxies", None)
    unknown = options.keys() - {"weight_name", "low_cpu_mem_usage", "use_safetensors"}
    if unknown:
        raise TypeError(f"load_lora_weights() does not support the argument {unknown.pop()!r}.")
    if isinstance(given, Mapping):
        return AdapterFile(dict(given), {}, "default")
    return read_adapter(source, options.get("weight_name"), check, narrow)


def _adapter_name(source: Repository, file: Path) -> str:
    if file.name not in _USUAL_NAMES:
        return file.stem
    return file.parent.name if source.is_local else os.fspath(source.name).rpartition("/")[2]


def _find_local_file(source: Repository, weight_name: str | None, narrow: Callable[[list[str]], list[str]]) -> Path:
    path = Path(os.path.expanduser(source.name)).absolute()
    if path.is_dir():
        path /= source.subfolder or ""
        finish_interrupted(path)
        if not weight_name:
            names = sorted(file.name for file in path.glob("[!.]*.safetensors"))
            weight_name = _choose_file(source, names, narrow)
        path /= weight_name
    refuse_other_format([path])
    return path


def _choose_file(source: Repository, names: list[str], narrow: Callable[[list[str]], list[str]]) -> str:
    names = narrow([name for name in names if name in _USUAL_NAMES] or names)
    if len(names) != 1:
        raise ValueError(
            f"{source.name} has {len(names)} safetensors files {shown(names)}. Name one with `weight_name`, "
            f"or as {source.name}/NAME.safetensors."
        )
    return names[0]


def _split_hub_path(source: Repository, weight_name: str | None) -> tuple[Repository, str | None]:
    """owner/repository/name.safetensors names a file on the Hub, unless it looks like a mistyped local path."""
    name = os.fspath(source.name)
    if not name.endswith(".safetensors"):
        return source, weight_name
    parts = name.split("/", 2)
    if len(parts) < 3 or weight_name or os.path.exists(os.path.expanduser(parts[0] or "/")):
        raise FileNotFoundError(f"The adapter {name} does not exist.")
    return replace(source, name="/".join(parts[:2])), parts[2]


def _download(
    source: Repository,
    weight_name: str | None,
    check: Callable[[AdapterFile], object] | None,
    narrow: Callable[[list[str]], list[str]],
) -> tuple[Path, list[str]]:
    """The one file that is needed, and the names of the safetensors files in its folder on the Hub."""
    if weight_name:
        refuse_other_format([Path(weight_name)])
    config_name = Path(weight_name or _CONFIG_NAME).with_name(_CONFIG_NAME).as_posix()
    root = source.download([glob.escape(config_name)]) / (source.subfolder or "")
    name = weight_name or _choose_file(source, source.safetensors_files(root), narrow)
    file = root / name
    siblings = source.safetensors_files(file.parent)
    if file.name not in siblings:
        raise FileNotFoundError(f"{source.name} has no {shown(name)}. Choose one of {shown(siblings)}.")
    if check and not file.exists():
        header_only = _read_header_only(source, root, file)
        if header_only is not None:
            check(header_only)
    source.download([glob.escape(name)], root)
    return file, siblings


def _read_header_only(source: Repository, root: Path, file: Path) -> AdapterFile | None:
    try:
        header = source.header_reader(root)(file)
    except CheckpointError as error:
        raise CheckpointError(f"{file.name} in {source.name} {error}.") from None
    except OSError:  # a mirror may serve no ranges; the download will say if anything else is wrong
        logger.info("The header of %s cannot be read alone, so it is checked after the download.", file.name)
        return None
    placeholders = {key: _placeholder(stored) for key, stored in header.items()}
    return AdapterFile(placeholders, {}, _adapter_name(source, file))


def _placeholder(stored: StoredTensor) -> Tensor:
    """It takes no memory, but unlike a tensor on the meta device it has a value, which is read from an alpha."""
    return torch.ones((), dtype=stored.dtype, device="cpu").expand(stored.shape)


def _check_version(file: Path, metadata: Mapping[str, str]) -> None:
    """Only the adapters that we save have one."""
    version = metadata.get(VERSION_KEY, "1")
    readable = [str(number) for number in range(1, FORMAT_VERSION + 1)]
    if version not in readable:
        raise ValueError(
            f"{file} was saved in format {shown(version)}, but this diffusers-unified reads up to {FORMAT_VERSION}. "
            "Upgrade diffusers-unified."
        )


def _builtin_version(metadata: Mapping[str, str]) -> str | None:
    """A file of ours without the key is from when there was only one version."""
    if VERSION_KEY not in metadata:
        return None
    return metadata.get(BUILTIN_KEY, FIRST_VERSION) or None


def _peft_config(file: Path, metadata: Mapping[str, str], siblings: list[str]) -> dict[str, Any]:
    beside = file.with_name(_CONFIG_NAME)
    if beside.exists() and (file.name == _PEFT_NAME or len(siblings) == 1):
        return read_json(beside)
    try:
        embedded = json.loads(metadata.get("lora_adapter_metadata", "{}"))  # diffusers' way
    except (ValueError, RecursionError):
        embedded = None
    if not isinstance(embedded, dict):
        raise ValueError(f"The 'lora_adapter_metadata' in {file} is not a JSON object. Save the adapter again.")
    return {key.removeprefix("transformer."): value for key, value in embedded.items()}
