"""Which adapters a model has. The model keeps this, as pipelines may share it."""

import re
from collections.abc import Sequence

from torch import nn

from .adapters import adapted_layers
from .files import AdapterFile
from .fusing import Fusion

_FUSION = "adapter_fusion"


def loaded_adapters(model: nn.Module) -> list[str]:
    return list(getattr(model, "peft_config", ()))


def active_adapters(model: nn.Module, only_enabled: bool = False) -> list[str]:
    names: dict[str, None] = {}
    for _, layer in adapted_layers(model):
        if not (only_enabled and layer.disable_adapters):
            names |= dict.fromkeys(layer.active_adapters)
    return list(names)


def fused_adapters(model: nn.Module) -> set[str]:
    """Those that can be taken out again."""
    fusion = vars(model).get(_FUSION)
    return set(fusion.adapters if fusion else ())


def open_fusion(model: nn.Module) -> Fusion:
    return vars(model).setdefault(_FUSION, Fusion())


def take_fusion(model: nn.Module) -> Fusion | None:
    return vars(model).pop(_FUSION, None)


def adapter_files(model: nn.Module) -> dict[str, AdapterFile]:
    """Those of the adapters that are more than a plain LoRA."""
    return vars(model).setdefault("adapter_files", {})


def require_loaded(model: nn.Module, adapter_names: str | Sequence[str]) -> list[str]:
    names = [adapter_names] if isinstance(adapter_names, str) else list(adapter_names)
    loaded = loaded_adapters(model)
    for name in names:
        if name not in loaded:
            raise ValueError(f"No adapter is named {name!r}. Those loaded are {loaded}.")
    return names


def require_unfused(model: nn.Module, adapter_names: str | Sequence[str]) -> list[str]:
    names = require_loaded(model, adapter_names)
    fused = fused_adapters(model)
    for name in names:
        if name in fused:
            raise ValueError(f"The adapter {name!r} is fused. Call unfuse_lora() first.")
    return names


def new_adapter_name(model: nn.Module, wanted: str | None, file_name: str) -> str:
    """The name becomes the key of a module, so it may hold no dot and may not be a module's attribute."""
    loaded = set(loaded_adapters(model))

    def usable(name: str) -> bool:
        return bool(name) and "." not in name and name not in loaded and not hasattr(nn.ModuleDict(), name)

    if wanted is None:
        stem = re.sub(r"[^\w-]", "_", file_name)
        name = stem
        number = 0
        while not usable(name):
            number += 1
            name = f"{stem}_{number}"
        return name
    if not usable(wanted):
        raise ValueError(f"The adapter name {wanted!r} is taken, reserved by torch, or has a dot. Choose another.")
    return wanted
