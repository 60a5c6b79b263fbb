"""diffusers' LoRA interface, on a pipeline's transformer."""

import math
import os
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from itertools import count
from numbers import Real
from pathlib import Path
from types import MethodType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from ..checkpoints.hub import Repository
from ..memory.streaming import exclusive
from ..parallel.ranks import refuse_if_sharded
from . import adapters, writing
from .dialects import parse_adapter
from .files import AdapterFile, read_adapter
from .fusing import Fusion

Adapter = str | os.PathLike[str] | Mapping[str, Tensor]
_Method = TypeVar("_Method", bound=Callable[..., Any])


class _OnClassOrInstance:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __get__(self, instance: Any, owner: type) -> Any:
        return MethodType(self.function, owner if instance is None else instance)


def _between_calls(method: _Method) -> _Method:
    """No call may be running, and no streamed weight that one has left behind may pass for a resident one."""

    @wraps(method)
    def locked(self: Any, *arguments: Any, **options: Any) -> Any:
        with exclusive(self):
            return method(self, *arguments, **options)

    return cast(_Method, locked)


class LoraMixin:
    transformer: Any
    config: Any
    register_to_config: Any
    _execution_device: Any
    _fusion: Fusion | None = None
    _adapter_defaults: Mapping[str, Mapping[str, Any]] = {}  # the defaults that an adapter brings, by its name
    _own_defaults: Mapping[str, Any] = {}  # those that they have displaced

    @property
    def _adapted(self) -> nn.Module:
        return adapters.base_model(self.transformer)

    def _adapter_defaults_for(self, file_name: str) -> dict[str, Any]:
        """The defaults of the pipeline that an adapter changes, in a family that has distilled ones."""
        return {}

    @classmethod
    def lora_state_dict(cls, pretrained_model_name_or_path_or_dict: Adapter, **options: Any) -> dict[str, Tensor]:
        """The adapter's tensors under their stored names."""
        return dict(_read(pretrained_model_name_or_path_or_dict, options).tensors)

    @_between_calls
    def load_lora_weights(
        self,
        pretrained_model_name_or_path_or_dict: Adapter,
        adapter_name: str | None = None,
        hotswap: bool = False,
        **options: Any,
    ) -> None:
        """Load an adapter from a file, folder, Hub id or dict. It joins the active ones at full strength.

        With `hotswap`, it replaces the one of that name. `options` are `weight_name` and the Hub's.
        """
        if hotswap:
            self._unfused(adapter_name or "")
        elif adapter_name is not None:
            self._new_adapter_name(adapter_name, "")
        layers = adapters.adaptable_layers(self._adapted)
        adapter = _read(pretrained_model_name_or_path_or_dict, options, lambda outline: parse_adapter(outline, layers))
        updates = parse_adapter(adapter, layers)
        if hotswap:
            self.delete_adapters(adapter_name or "")
        name = self._new_adapter_name(adapter_name, adapter.name)
        active = self.get_active_adapters()
        adapters.add_adapter(self._adapted, name, updates, self._execution_device)
        if defaults := self._adapter_defaults_for(adapter.name):
            self._adapter_defaults = {**self._adapter_defaults, name: defaults}
            listed = " and ".join(f"{key}={value}" for key, value in defaults.items())
            warnings.warn(f"{adapter.name} is a few-step adapter: while it is on, {listed} by default.", stacklevel=1)
        self._use([*active, name])

    @_between_calls
    def set_adapters(self, adapter_names: str | Sequence[str], adapter_weights: Any = None) -> None:
        """Use just these adapters, each at its strength (1 by default)."""
        names = self._unfused(adapter_names)
        given = list(adapter_weights) if isinstance(adapter_weights, Sequence) else [adapter_weights] * len(names)
        given = [w["transformer"] if isinstance(w, Mapping) and list(w) == ["transformer"] else w for w in given]
        weights = [1.0 if weight is None else weight for weight in given]
        if len(weights) != len(names) or not all(isinstance(w, Real) and math.isfinite(w) for w in weights):
            raise ValueError(f"`adapter_weights` is {adapter_weights!r}. Give one number, or one for each of {names}.")
        adapters.activate(self._adapted, dict(zip(names, weights, strict=True)))
        self._use(names)

    def get_list_adapters(self) -> dict[str, list[str]]:
        names = list(getattr(self._adapted, "peft_config", ()))
        return {"transformer": names} if names else {}

    def get_active_adapters(self) -> list[str]:
        """Apart from those that are fused."""
        layers = adapters.adapted_layers(self._adapted).values()
        return list(dict.fromkeys(name for layer in layers for name in layer.active_adapters))

    def disable_lora(self) -> None:
        self._switch(False)

    def enable_lora(self) -> None:
        self._switch(True)

    def set_lora_device(self, adapter_names: str | Sequence[str], device: torch.device | str | int) -> None:
        """Park adapters that are not in use. Move them back before they are."""
        names = self._loaded(adapter_names)
        for layer in adapters.adapted_layers(self._adapted).values():
            for factor in (side[name] for side in (layer.lora_A, layer.lora_B) for name in names if name in side):
                factor.to(device)

    @_between_calls
    def fuse_lora(
        self,
        components: Sequence[str] = ("transformer",),
        lora_scale: float = 1.0,
        safe_fusing: bool = False,
        adapter_names: str | Sequence[str] | None = None,
    ) -> None:
        """Make the active adapters part of the base, at their strengths. They are always checked for NaN."""
        _check_components(components)
        refuse_if_sharded(self.transformer, "fuse an adapter")
        active = self.get_active_adapters()
        names = active if adapter_names is None else list(dict.fromkeys(self._unfused(adapter_names)))
        if not isinstance(lora_scale, Real) or not math.isfinite(lora_scale):
            raise ValueError(f"`lora_scale` is {lora_scale!r}. Give a number.")
        if not names:
            raise ValueError("No adapter is active, so there is nothing to fuse. Load one first.")
        self._fusion = self._fusion or Fusion()
        self._fusion.fuse(self._adapted, names, lora_scale)
        self._use([name for name in active if name not in names])

    @_between_calls
    def unfuse_lora(self, components: Sequence[str] = ("transformer",)) -> None:
        """The base gets its exact weights back, and the adapters become active."""
        _check_components(components)
        if fusion := self._fusion:
            fusion.undo()
            self._fusion = None
            self._use([*self.get_active_adapters(), *fusion.adapters])

    @property
    def fused_loras(self) -> set[str]:
        return set(self._fusion.adapters if self._fusion else ())

    @property
    def num_fused_loras(self) -> int:
        return len(self.fused_loras)

    @_between_calls
    def delete_adapters(self, adapter_names: str | Sequence[str]) -> None:
        names = self._unfused(adapter_names)
        active = [name for name in self.get_active_adapters() if name not in names]
        for name in dict.fromkeys(names):
            adapters.remove_adapter(self._adapted, name)
        self._adapter_defaults = {name: own for name, own in self._adapter_defaults.items() if name not in names}
        self._use(active)

    def unload_lora_weights(self) -> None:
        """As in diffusers, what is fused stays, for good."""
        for name in self.fused_loras & self._adapter_defaults.keys():
            self._own_defaults = {**self._own_defaults, **self._adapter_defaults[name]}
        self._fusion = None
        self.delete_adapters(self.get_list_adapters().get("transformer", []))
        if getattr(self._adapted, "_hf_peft_config_loaded", False):  # set by transformers' `add_adapter`
            self._adapted._hf_peft_config_loaded = False  # type: ignore[assignment]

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
        """Save a loaded adapter as a peft folder. Given `transformer_lora_layers`, save those as diffusers does."""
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
            writing.write_tensors(file, tensors, transformer_lora_adapter_metadata)
            return
        names = self._loaded(adapter_name or self.get_list_adapters().get("transformer", []))
        if len(names) != 1:
            raise ValueError(f"The pipeline has the adapters {names}. Load one, or choose with `adapter_name`.")
        refuse_if_sharded(self.transformer, "save an adapter")
        writing.write_adapter(
            folder, writing.read_updates(self._adapted, names[0]), weight_name, self.config.base_model
        )

    def _use(self, names: Sequence[str]) -> None:
        for layer in adapters.adapted_layers(self._adapted).values():
            layer.set_adapter(list(names), inference_mode=True)
        self._apply_defaults()

    @_between_calls
    def _switch(self, enabled: bool) -> None:
        for layer in adapters.adapted_layers(self._adapted).values():
            layer.enable_adapters(enabled)
        self._use(self.get_active_adapters())

    def _apply_defaults(self) -> None:
        layers = adapters.adapted_layers(self._adapted).values()
        on = {name for layer in layers if not layer.disable_adapters for name in layer.active_adapters}
        brought = [own for name, own in self._adapter_defaults.items() if name in on | self.fused_loras]
        changes = {key: value for own in brought for key, value in own.items()}
        if changes or self._own_defaults:
            own = {**{key: self.config[key] for key in changes}, **self._own_defaults}
            self.register_to_config(**{**own, **changes})
            self._own_defaults = own if changes else {}

    def _loaded(self, adapter_names: str | Sequence[str]) -> list[str]:
        names = [adapter_names] if isinstance(adapter_names, str) else list(adapter_names)
        loaded = self.get_list_adapters().get("transformer", [])
        if unknown := [name for name in names if name not in loaded]:
            raise ValueError(f"No adapter is named {unknown[0]!r}. Those loaded are {loaded}.")
        return names

    def _unfused(self, adapter_names: str | Sequence[str]) -> list[str]:
        names = self._loaded(adapter_names)
        if fused := [name for name in names if name in self.fused_loras]:
            raise ValueError(f"The adapter {fused[0]!r} is fused. Call unfuse_lora() first.")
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


def _read(given: Adapter, options: dict[str, Any], check: Callable[[AdapterFile], object] | None = None) -> AdapterFile:
    source = Repository.take_from("" if isinstance(given, Mapping) else given, options)
    if unknown := options.keys() - {"weight_name", "low_cpu_mem_usage", "use_safetensors"}:
        raise TypeError(f"load_lora_weights() does not support the argument {unknown.pop()!r}.")
    if isinstance(given, Mapping):
        return AdapterFile(given, {}, "default")
    return read_adapter(source, options.get("weight_name"), check)


def _check_components(components: Sequence[str]) -> None:
    if list(components) != ["transformer"]:
        raise ValueError(f"`components` is {components!r}, but only the transformer takes adapters. Leave it out.")
