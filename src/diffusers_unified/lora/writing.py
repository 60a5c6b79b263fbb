"""Write an adapter so that peft, diffusers' loaders and tools that look for `.alpha` all get its strength."""

import json
import math
from collections.abc import Mapping
from pathlib import Path

import torch
from peft import LoraConfig
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from ..checkpoints.writing import staged_file
from .adapters import adapted_layers, peft_settings
from .dialects import LowRankUpdate
from .files import FORMAT_VERSION, VERSION_KEY

PEFT_WEIGHTS = "adapter_model.safetensors"


def read_updates(model: nn.Module, adapter: str) -> dict[str, LowRankUpdate]:
    """At the strength that the adapter was loaded with, whatever `set_adapters` has made of that."""
    updates = {}
    for name, layer in adapted_layers(model).items():
        if adapter not in layer.lora_A:
            continue
        if layer.use_dora.get(adapter) or layer.lora_bias.get(adapter):
            raise ValueError(f"{adapter!r} is more than a plain LoRA. Save it with peft's save_pretrained.")
        alpha = layer.lora_alpha[adapter]
        if layer.use_rslora.get(adapter):
            alpha *= math.sqrt(layer.r[adapter])
        updates[name] = LowRankUpdate(layer.lora_A[adapter].weight, layer.lora_B[adapter].weight, alpha)
    return updates


def write_adapter(
    folder: Path, updates: Mapping[str, LowRankUpdate], weight_name: str | None = None, base_model: str | None = None
) -> Path:
    """Under peft's name, the file gets peft's config beside it. It is complete without that too."""
    settings = peft_settings(updates)
    tensors = {}
    for name, update in updates.items():
        tensors[f"base_model.model.{name}.lora_A.weight"] = update.down
        tensors[f"base_model.model.{name}.lora_B.weight"] = update.up
        tensors[f"base_model.model.{name}.alpha"] = torch.tensor(float(update.alpha), device="cpu")
    file = folder / (weight_name or PEFT_WEIGHTS)
    write_tensors(file, tensors, settings)
    if file.name == PEFT_WEIGHTS:
        config = LoraConfig(**settings, base_model_name_or_path=base_model, inference_mode=True).to_dict()
        text = json.dumps(config, indent=2, sort_keys=True, default=sorted)
        with staged_file(folder / "adapter_config.json") as staging:
            staging.write_text(text, encoding="utf-8")
    return file


def write_tensors(file: Path, tensors: Mapping[str, Tensor], settings: Mapping[str, object] | None) -> None:
    """`settings` are those of peft's LoraConfig. They go where diffusers keeps them."""
    if file.suffix != ".safetensors":
        raise ValueError(f"Adapters are only saved as safetensors, so {file.name} must end in .safetensors.")
    metadata = {"format": "pt", VERSION_KEY: str(FORMAT_VERSION)}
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
