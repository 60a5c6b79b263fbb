"""Write an adapter so that peft, diffusers' loaders and tools that look for `.alpha` all get its strength."""

import json
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from peft import LoraConfig
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ..checkpoints.writing import staged_file, staged_folder
from .adapters import peft_settings
from .config import base_changing_initialization
from .files import BUILTIN_KEY, FORMAT_VERSION, VERSION_KEY, AdapterFile
from .updates import LowRankUpdate

PEFT_WEIGHTS = "adapter_model.safetensors"
PEFT_CONFIG = "adapter_config.json"
_PLAIN_ENDINGS = (".lora_A.weight", ".lora_B.weight", ".alpha")


def lora_file(updates: Mapping[str, LowRankUpdate], modules: Collection[str], name: str) -> AdapterFile:
    """`modules` are the names of all the model's."""
    tensors = {}
    for module, update in updates.items():
        tensors[f"base_model.model.{module}.lora_A.weight"] = update.down
        tensors[f"base_model.model.{module}.lora_B.weight"] = update.up
        tensors[f"base_model.model.{module}.alpha"] = torch.tensor(float(update.alpha), device="cpu")
    config = LoraConfig(**peft_settings(updates, modules), inference_mode=True)
    return AdapterFile(tensors, config.to_dict(), name)


@contextmanager
def staged_adapter(
    folder: Path, adapter: AdapterFile, weight_name: str | None = None, base_model: str | None = None
) -> Iterator[Path]:
    """A `staged_folder` with the adapter in it, to which the caller may add a card.

    Under peft's name, an adapter that peft can load gets peft's config beside it. It is complete without that.
    """
    file = folder / (weight_name or PEFT_WEIGHTS)
    if not Path(os.path.abspath(file)).is_relative_to(os.path.abspath(folder)):
        raise ValueError(f"`weight_name` is {weight_name!r}, which is outside {folder}. Give a file name.")
    name = Path(os.path.relpath(file, folder)).as_posix()
    config = adapter.peft_config
    is_for_peft = "peft_type" in config
    if is_for_peft:
        config = config | {"base_model_name_or_path": base_model}
    tensors = {key: torch.as_tensor(tensor).to("cpu", copy=True) for key, tensor in adapter.tensors.items()}  # unshared
    replaces = [PEFT_CONFIG] if name == PEFT_WEIGHTS else []  # it describes the file that this one replaces
    with staged_folder(folder, name, replaces) as staging:
        (staging / name).parent.mkdir(parents=True, exist_ok=True)
        _save(staging / name, tensors, _metadata(name, tensors, _embedded(config), adapter.builtin_version), file)
        if is_for_peft and name == PEFT_WEIGHTS:
            text = json.dumps(config, indent=2, sort_keys=True, default=sorted)
            (staging / PEFT_CONFIG).write_text(text, encoding="utf-8")
        yield staging


def _embedded(config: Mapping[str, object]) -> dict[str, object]:
    """Without what is unset, so that an older peft does not meet arguments that it lacks for no reason."""
    return {key: value for key, value in config.items() if value is not None and key != "peft_version"}


def write_tensors(
    file: Path, tensors: Mapping[str, Tensor], settings: Mapping[str, object] | None, builtin_version: str | None = None
) -> None:
    save_atomically(file, tensors, _metadata(file.name, tensors, settings, builtin_version))


def _metadata(
    name: str, tensors: Mapping[str, Tensor], settings: Mapping[str, object] | None, builtin_version: str | None
) -> dict[str, str]:
    """`settings` are those of peft's config. They go where diffusers keeps them."""
    if not name.endswith(".safetensors"):
        raise ValueError(f"Adapters are only saved as safetensors, so {name} must end in .safetensors.")
    is_plain = all(key.endswith(_PLAIN_ENDINGS) for key in tensors)
    fits_version_1 = is_plain and not base_changing_initialization(dict(settings or {}))
    metadata = {"format": "pt", VERSION_KEY: str(1 if fits_version_1 else FORMAT_VERSION)}
    metadata[BUILTIN_KEY] = builtin_version or ""
    if settings:
        prefixed = {f"transformer.{key}": value for key, value in settings.items()}
        metadata["lora_adapter_metadata"] = json.dumps(prefixed, default=sorted)
    return metadata


def save_atomically(file: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    with staged_file(file) as staging:
        _save(staging, tensors, metadata, file)


def _save(staging: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str], target: Path) -> None:
    on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    try:
        save_file(on_host, staging, metadata)
    except SafetensorError as error:
        raise OSError(f"{target} cannot be written ({error}). Check the disk space; what was there is kept.") from None
