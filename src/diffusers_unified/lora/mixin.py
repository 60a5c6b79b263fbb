"""diffusers' LoRA interface, on a pipeline's transformer."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from itertools import count
from numbers import Real
from typing import Any

from diffusers.utils.torch_utils import unwrap_module
from torch import Tensor, nn

from ..checkpoints.hub import Source
from . import adapters
from .dialects import parse_adapter
from .files import AdapterFile, read_adapter


class LoraMixin:
    transformer: Any
    _execution_device: Any

    @property
    def _adapted(self) -> nn.Module:
        return unwrap_module(self.transformer)  # torch.compile's wrapper adds a prefix to every name

    def load_lora_weights(
        self,
        pretrained_model_name_or_path_or_dict: str | os.PathLike[str] | Mapping[str, Tensor],
        adapter_name: str | None = None,
        *,
        weight_name: str | None = None,
        **hub_options: Any,
    ) -> None:
        """Load an adapter from a file, folder, Hub id or dict. It joins the active ones at full strength."""
        given = pretrained_model_name_or_path_or_dict
        source = Source.take_from("" if isinstance(given, Mapping) else given, hub_options)
        if hub_options:
            raise TypeError(f"load_lora_weights() does not support the argument {next(iter(hub_options))!r}.")
        adapter = AdapterFile(given, {}, "default") if isinstance(given, Mapping) else read_adapter(source, weight_name)
        name = self._new_adapter_name(adapter_name, adapter.name)
        updates = parse_adapter(adapter, adapters.adaptable_layers(self._adapted))
        active = self.get_active_adapters()
        adapters.add_adapter(self._adapted, name, updates, self._execution_device)
        for layer in adapters.adapted_layers(self._adapted).values():
            layer.set_adapter([*active, name], inference_mode=True)

    def set_adapters(self, adapter_names: str | Sequence[str], adapter_weights: Any = None) -> None:
        """Use just these adapters, each at its strength (1 by default)."""
        names = self._loaded(adapter_names)
        given = list(adapter_weights) if isinstance(adapter_weights, Sequence) else [adapter_weights] * len(names)
        given = [w["transformer"] if isinstance(w, Mapping) and list(w) == ["transformer"] else w for w in given]
        weights = [1.0 if weight is None else weight for weight in given]
        if len(weights) != len(names) or not all(isinstance(w, Real) and math.isfinite(w) for w in weights):
            raise ValueError(f"`adapter_weights` is {adapter_weights!r}. Give one number, or one for each of {names}.")
        adapters.activate(self._adapted, dict(zip(names, weights, strict=True)))

    def get_list_adapters(self) -> dict[str, list[str]]:
        names = list(getattr(self._adapted, "peft_config", ()))
        return {"transformer": names} if names else {}

    def get_active_adapters(self) -> list[str]:
        layers = adapters.adapted_layers(self._adapted).values()
        return list(dict.fromkeys(name for layer in layers for name in layer.active_adapters))

    def delete_adapters(self, adapter_names: str | Sequence[str]) -> None:
        names = self._loaded(adapter_names)
        active = [name for name in self.get_active_adapters() if name not in names]
        for name in dict.fromkeys(names):
            adapters.remove_adapter(self._adapted, name)
        for layer in adapters.adapted_layers(self._adapted).values():
            layer.set_adapter(active, inference_mode=True)

    def unload_lora_weights(self) -> None:
        self.delete_adapters(self.get_list_adapters().get("transformer", []))

    def _loaded(self, adapter_names: str | Sequence[str]) -> list[str]:
        names = [adapter_names] if isinstance(adapter_names, str) else list(adapter_names)
        loaded = self.get_list_adapters().get("transformer", [])
        if unknown := [name for name in names if name not in loaded]:
            raise ValueError(f"No adapter is named {unknown[0]!r}. Those loaded are {loaded}.")
        return names

    def _new_adapter_name(self, wanted: str | None, file_name: str) -> str:
        """The name becomes the key of a module, so it may hold no dot and may not be a module's attribute."""
        loaded = self.get_list_adapters().get("transformer", [])

        def usable(name: str) -> bool:
            return bool(name) and "." not in name and name not in loaded and not hasattr(nn.ModuleDict(), name)

        if wanted is None:
            stem = re.sub(r"[^\w-]", "_", file_name)
            return next(filter(usable, (f"{stem}_{number}" if number else stem for number in count())))
        if not usable(wanted):
            raise ValueError(f"The adapter name {wanted!r} is taken, reserved by torch, or has a dot. Choose another.")
        return wanted
