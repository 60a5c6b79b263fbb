"""diffusers' `save_lora_weights`, on a pipeline's transformer."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from types import MethodType
from typing import Any

from torch import Tensor, nn

from ..parallel.ranks import refuse_if_sharded
from . import catalog, live, writing
from .access import holding
from .builtin_version import builtin_version
from .files import AdapterFile
from .modules import base_model, whole_modules


class _OnClassOrInstance:
    """A method that gets the class in place of `self` when it is called on the class."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function

    def __get__(self, instance: object, owner: type) -> Callable[..., None]:
        return MethodType(self.function, owner if instance is None else instance)


class LoraSaving:
    transformer: Any
    config: Any

    def _save_adapter_card(self, staging: Path, folder: Path, weight_name: str | None) -> None:
        """The pipeline knows its base model and its licence."""

    @_OnClassOrInstance
    def save_lora_weights(
        self,
        save_directory: str | os.PathLike[str],
        transformer_lora_layers: Mapping[str, Tensor] | None = None,
        is_main_process: bool = True,
        weight_name: str | None = None,
        *,
        safe_serialization: bool = True,
        transformer_lora_adapter_metadata: Mapping[str, Any] | None = None,
        adapter_name: str | None = None,
    ) -> None:
        """Save an adapter that was loaded, or made with peft, as a peft folder; or given tensors, as diffusers does.

        Args:
            save_directory: The folder to save into.
            transformer_lora_layers: Tensors to save in place of a loaded adapter. With them, this method may also be
                called on the class.
            is_main_process: If False, nothing is written.
            weight_name: The file's name, ending in .safetensors. By default, peft's, or diffusers' for given tensors.
            safe_serialization: Must be True, as adapters are only saved as safetensors.
            transformer_lora_adapter_metadata: The arguments of peft's `LoraConfig`, for `transformer_lora_layers`.
            adapter_name: Which adapter to save, if several are loaded.

        Examples:
            >>> pipe.save_lora_weights("my-adapter")
        """
        folder = Path(os.path.expanduser(save_directory))
        if not safe_serialization:
            raise ValueError("Adapters are only saved as safetensors. Remove safe_serialization=False.")
        if transformer_lora_layers is None and isinstance(self, type):
            raise ValueError("Give `transformer_lora_layers`, or call save_lora_weights on a pipeline.")
        if not is_main_process:
            return
        if transformer_lora_layers is not None:
            tensors = {f"transformer.{key}": tensor for key, tensor in transformer_lora_layers.items()}
            file = folder / (weight_name or "pytorch_lora_weights.safetensors")
            version = None if isinstance(self, type) else builtin_version(base_model(self.transformer))
            writing.write_tensors(file, tensors, transformer_lora_adapter_metadata, version)
            return
        model = base_model(self.transformer)
        names = catalog.require_loaded(model, adapter_name or catalog.loaded_adapters(model))
        if len(names) != 1:
            raise ValueError(f"The pipeline has the adapters {names}. Load one, or choose with `adapter_name`.")
        refuse_if_sharded(self.transformer, "save an adapter")
        with holding(model):
            adapter = replace(_as_file(model, names[0]), builtin_version=builtin_version(model))
            with writing.staged_adapter(folder, adapter, weight_name, self.config.base_model) as staging:
                self._save_adapter_card(staging, folder, weight_name)


def _as_file(model: nn.Module, name: str) -> AdapterFile:
    files = catalog.adapter_files(model)
    if not live.is_plain_lora(model, name):
        return live.peft_file(model, name)
    pairs = live.lora_pairs(model, name)
    if name not in files:
        return writing.lora_file(pairs, whole_modules(model), name)
    if any(pair.up.requires_grad for pair in pairs.values()):
        raise ValueError(
            f"{name!r} is more than a plain LoRA, and can only be saved as it was loaded, but it is being trained. "
            "To train it further, load it with peft's PeftModel.from_pretrained(is_trainable=True)."
        )
    return files[name]
