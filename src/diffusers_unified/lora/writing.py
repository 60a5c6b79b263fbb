"""Write an adapter so that peft, diffusers' loaders and tools that look for `.alpha` all get its strength."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from peft import LoraConfig
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ..checkpoints.writing import staged_file
from .adapters import peft_settings
from .config import base_changing_initialization
from .files import FORMAT_VERSION, VERSION_KEY, AdapterFile
from .updates import LowRankUpdate

PEFT_WEIGHTS = "adapter_model.safetensors"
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


def write_adapter(
    folder: Path, adapter: AdapterFile, weight_name: str | None = None, base_model: str | None = None
) -> Path:
    """Under peft's name, an adapter that peft can load gets peft's config beside it. It is complete without that."""
    file = folder / (weight_name or PEFT_WEIGHTS)
    config = adapter.peft_config
    is_for_peft = "peft_type" in config
    if is_for_peft:
        config = config | {"base_model_name_or_path": base_model}
    tensors = {key: torch.as_tensor(tensor).to("cpu", copy=True) for key, tensor in adapter.tensors.items()}  # unshared
    write_tensors(file, tensors, _embedded(config))
    if file.name == PEFT_WEIGHTS:
        beside = folder / "adapter_config.json"
        if is_for_peft:
            with staged_file(beside) as staging:
                staging.write_text(json.dumps(config, indent=2, sort_keys=True, default=sorted), encoding="utf-8")
        else:
            beside.unlink(missing_ok=True)  # it described the file that this one has replaced
    return file


def _embedded(config: Mapping[str, object]) -> dict[str, object]:
    """Without what is unset, so that an older peft does not meet arguments that it lacks for no reason."""
    return {key: value for key, value in config.items() if value is not None and key != "peft_version"}


def write_tensors(file: Path, tensors: Mapping[str, Tensor], settings: Mapping[str, object] | None) -> None:
    """`settings` are those of peft's config. They go where diffusers keeps them."""
    if file.suffix != ".safetensors":
        raise ValueError(f"Adapters are only saved as safetensors, so {file.name} must end in .safetensors.")
    is_plain = all(key.endswith(_PLAIN_ENDINGS) for key in tensors)
    fits_version_1 = is_plain and not base_changing_initialization(dict(settings or {}))
    metadata = {"format": "pt", VERSION_KEY: str(1 if fits_version_1 else FORMAT_VERSION)}
    if settings:
        prefixed = {f"transformer.{key}": value for key, value in settings.items()}
        metadata["lora_adapter_metadata"] = json.dumps(prefixed, default=sorted)
    save_atomically(file, tensors, metadata)


def save_atomically(file: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    try:
        with staged_file(file) as staging:
            save_file(on_host, staging, metadata)
    except SafetensorError as error:
        raise OSError(f"{file} cannot be written ({error}). Check the disk space; what was there is kept.") from None
