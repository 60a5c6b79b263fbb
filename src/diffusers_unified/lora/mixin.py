"""diffusers' LoRA interface, on a pipeline's transformer."""

import math
import os
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from numbers import Real
from pathlib import Path
from types import MethodType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from ..memory.streaming import Pipeline, exclusive
from ..parallel.ranks import refuse_if_sharded
from . import adapters, live, writing
from .dialects import parse_adapter
from .files import Adapter, AdapterFile, read_adapter_argument
from .fitting import fit_adapter
from .fusing import Fusion
from .modules import base_model, whole_modules
from .names import Names

AdapterWeight = float | Mapping[str, float] | None  # a mapping is diffusers' `{"transformer": weight}`
_Method = TypeVar("_Method", bound=Callable[..., Any])


class _OnClassOrInstance:
    """A method that gets the class in place of `self` when it is called on the class."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function

    def __get__(self, instance: object, owner: type) -> Callable[..., None]:
        return MethodType(self.function, owner if instance is None else instance)


def _between_calls(method: _Method) -> _Method:
    """No call may be running, and no streamed weight that one has left behind may pass for a resident one."""

    @wraps(method)
    def locked(self: "LoraMixin", *arguments: Any, **options: Any) -> Any:
        with exclusive(cast(Pipeline, self)):
            return method(self, *arguments, **options)

    return cast(_Method, locked)


class LoraMixin:
    transformer: Any
    config: Any
    register_to_config: Callable[..., None]
    _execution_device: torch.device
    _fusion: Fusion | None = None
    _adapter_defaults: Mapping[str, Mapping[str, Any]] = {}  # the defaults that an adapter brings, by its name
    _displaced_defaults: Mapping[str, Any] = {}  # the pipeline's values for those keys, to restore later

    @property
    def _adapted(self) -> nn.Module:
        return base_model(self.transformer)

    def _adapter_defaults_for(self, file_name: str) -> dict[str, Any]:
        """The defaults of the pipeline that an adapter changes, in a family that has distilled ones."""
        return {}

    def _save_adapter_card(self, folder: Path, weight_name: str | None) -> None:
        """The pipeline knows its base model and its licence."""

    @classmethod
    def lora_state_dict(cls, pretrained_model_name_or_path_or_dict: Adapter, **options: Any) -> dict[str, Tensor]:
        """Read an adapter without loading it.

        Args:
            pretrained_model_name_or_path_or_dict: A file, a folder, a Hub id or a dict of tensors.
            **options: As for `load_lora_weights`.

        Returns:
            The adapter's tensors under their stored names.

        Examples:
            >>> tensors = pipe.lora_state_dict("my-style")
        """
        return dict(read_adapter_argument(pretrained_model_name_or_path_or_dict, options).tensors)

    @_between_calls
    def load_lora_weights(
        self,
        pretrained_model_name_or_path_or_dict: Adapter,
        adapter_name: str | None = None,
        hotswap: bool = False,
        **options: Any,
    ) -> None:
        """Load a LoRA, DoRA, LoKr or LoHa, with any whole tensors. It joins the active ones at full strength.

        Args:
            pretrained_model_name_or_path_or_dict: A safetensors file, a folder, a Hub id,
                "owner/repository/name.safetensors", or a dict of tensors.
            adapter_name: The name by which the other methods know it. By default, it is made from the file's name.
            hotswap: Replace the loaded adapter that is named `adapter_name`.
            **options: `weight_name`, to choose among several files, and the Hub's arguments (`revision`, `token`,
                `cache_dir`, `local_files_only`, `force_download`, `subfolder`).

        Examples:
            >>> pipe.load_lora_weights("my-style", adapter_name="style")
        """
        if hotswap:
            self._require_unfused(adapter_name or "")
        elif adapter_name is not None:
            self._new_adapter_name(adapter_name, "")
        layers = Names(whole_modules(self._adapted))
        check_fit = partial(parse_adapter, targets=layers)
        adapter = read_adapter_argument(pretrained_model_name_or_path_or_dict, options, check_fit)
        fitted = fit_adapter(self._adapted, parse_adapter(adapter, layers), self._execution_device)
        adapters.check_room(self._adapted, fitted)
        if hotswap:
            self.delete_adapters(adapter_name or "")
        name = self._new_adapter_name(adapter_name, adapter.name)
        active = self.get_active_adapters()
        adapters.add_fitted(self._adapted, name, fitted, self._execution_device)
        if fitted.patches:
            self._adapter_files[name] = adapter
        defaults = self._adapter_defaults_for(adapter.name)
        if defaults:
            self._adapter_defaults = {**self._adapter_defaults, name: defaults}
            listed = " and ".join(f"{key}={value}" for key, value in defaults.items())
            warnings.warn(f"{adapter.name} is a few-step adapter: while it is on, {listed} by default.", stacklevel=1)
        self._set_active([*active, name])

    @_between_calls
    def set_adapters(
        self, adapter_names: str | Sequence[str], adapter_weights: AdapterWeight | Sequence[AdapterWeight] = None
    ) -> None:
        """Use just these adapters.

        Args:
            adapter_names: Loaded adapters that are not fused.
            adapter_weights: One strength for all of them, or one for each. By default, 1.

        Examples:
            >>> pipe.set_adapters(["style", "subject"], [1.0, 0.7])
        """
        names = self._require_unfused(adapter_names)
        given = list(adapter_weights) if isinstance(adapter_weights, Sequence) else [adapter_weights] * len(names)
        weights = [_transformer_weight(weight) for weight in given]
        if len(weights) != len(names) or not all(map(_is_finite_number, weights)):
            raise ValueError(f"`adapter_weights` is {adapter_weights!r}. Give one number, or one for each of {names}.")
        adapters.activate(self._adapted, dict(zip(names, cast(list[float], weights), strict=True)))
        self._set_active(names)

    def get_list_adapters(self) -> dict[str, list[str]]:
        """The names of the loaded adapters, as `{"transformer": names}`. Empty if there are none."""
        names = self._adapter_names()
        return {"transformer": names} if names else {}

    def get_active_adapters(self) -> list[str]:
        """The names of the active adapters, apart from those that are fused."""
        names = []
        for _, layer in adapters.adapted_layers(self._adapted):
            names += layer.active_adapters
        return list(dict.fromkeys(names))

    def disable_lora(self) -> None:
        """Run without the adapters until `enable_lora`. They stay loaded, and those that are fused still apply."""
        self._set_enabled(False)

    def enable_lora(self) -> None:
        """Apply the active adapters again, after `disable_lora`."""
        self._set_enabled(True)

    def set_lora_device(self, adapter_names: str | Sequence[str], device: torch.device | str | int) -> None:
        """Move adapters that are not in use to another device. Move them back before they are used.

        Args:
            adapter_names: Loaded adapters.
            device: Where their matrices go.

        Examples:
            >>> pipe.set_lora_device(["style"], "cpu")
        """
        names = self._require_loaded(adapter_names)
        for name in names:
            adapters.move_adapter(self._adapted, name, device)

    @_between_calls
    def fuse_lora(
        self,
        components: Sequence[str] = ("transformer",),
        lora_scale: float = 1.0,
        safe_fusing: bool = False,
        adapter_names: str | Sequence[str] | None = None,
    ) -> None:
        """Make adapters part of the base model, at their strengths.

        Beside a streamed or quantised weight, the update stays a small branch, so nothing gets faster there.

        Args:
            components: Only the transformer takes adapters.
            lora_scale: A factor on every adapter's strength.
            safe_fusing: Accepted as in diffusers. The adapters are always checked for NaN and infinity.
            adapter_names: By default, the active adapters.

        Examples:
            >>> pipe.fuse_lora(lora_scale=0.8)
        """
        _check_components(components)
        refuse_if_sharded(self.transformer, "fuse an adapter")
        active = self.get_active_adapters()
        names = active
        if adapter_names is not None:
            names = list(dict.fromkeys(self._require_unfused(adapter_names)))
        if not _is_finite_number(lora_scale):
            raise ValueError(f"`lora_scale` is {lora_scale!r}. Give a number.")
        if not names:
            raise ValueError("No adapter is active, so there is nothing to fuse. Load one first.")
        self._fusion = self._fusion or Fusion()
        self._fusion.fuse(self._adapted, names, lora_scale, self._execution_device)
        self._set_active([name for name in active if name not in names])

    @_between_calls
    def unfuse_lora(self, components: Sequence[str] = ("transformer",)) -> None:
        """Undo `fuse_lora`. The base model gets its exact weights back, and the adapters become active.

        Args:
            components: Only the transformer takes adapters.

        Examples:
            >>> pipe.unfuse_lora()
        """
        _check_components(components)
        fusion = self._fusion
        if fusion is not None:
            fusion.undo()
            self._fusion = None
            self._set_active([*self.get_active_adapters(), *fusion.adapters])

    @property
    def fused_loras(self) -> set[str]:
        """The names of the adapters that `unfuse_lora` would take out again."""
        return set(self._fusion.adapters if self._fusion else ())

    @property
    def num_fused_loras(self) -> int:
        """How many adapters are in `fused_loras`."""
        return len(self.fused_loras)

    @_between_calls
    def delete_adapters(self, adapter_names: str | Sequence[str]) -> None:
        """Remove adapters from the model.

        Args:
            adapter_names: Loaded adapters that are not fused.

        Examples:
            >>> pipe.delete_adapters("style")
        """
        names = self._require_unfused(adapter_names)
        for name in names:
            live.check_removable(self._adapted, name)
        self._remove(names)

    def _remove(self, names: Sequence[str]) -> None:
        active = [name for name in self.get_active_adapters() if name not in names]
        for name in dict.fromkeys(names):
            adapters.remove_adapter(self._adapted, name)
            self._adapter_files.pop(name, None)
        self._adapter_defaults = {
            name: defaults for name, defaults in self._adapter_defaults.items() if name not in names
        }
        self._set_active(active)

    @_between_calls
    def unload_lora_weights(self) -> None:
        """Remove every adapter. As in diffusers, what is fused stays, and can no longer be unfused."""
        for name in set(self._adapter_names()) - self.fused_loras:
            live.check_removable(self._adapted, name)
        for name in self.fused_loras & self._adapter_defaults.keys():
            self._displaced_defaults = {**self._displaced_defaults, **self._adapter_defaults[name]}
        self._fusion = None
        self._remove(self._adapter_names())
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
            writing.write_tensors(file, tensors, transformer_lora_adapter_metadata)
            return
        names = self._require_loaded(adapter_name or self._adapter_names())
        if len(names) != 1:
            raise ValueError(f"The pipeline has the adapters {names}. Load one, or choose with `adapter_name`.")
        refuse_if_sharded(self.transformer, "save an adapter")
        writing.write_adapter(folder, self._as_file(names[0]), weight_name, self.config.base_model)
        self._save_adapter_card(folder, weight_name)

    def _as_file(self, name: str) -> AdapterFile:
        model = self._adapted
        if not live.is_plain_lora(model, name):
            return live.peft_file(model, name)
        pairs = live.lora_pairs(model, name)
        if name not in self._adapter_files:
            return writing.lora_file(pairs, whole_modules(model), name)
        if any(pair.up.requires_grad for pair in pairs.values()):
            raise ValueError(
                f"{name!r} is more than a plain LoRA, and can only be saved as it was loaded, but it is being trained. "
                "To train it further, load it with peft's PeftModel.from_pretrained(is_trainable=True)."
            )
        return self._adapter_files[name]

    @property
    def _adapter_files(self) -> dict[str, AdapterFile]:
        """Those of the adapters that are more than a plain LoRA. The model keeps them, as pipelines may share it."""
        return vars(self._adapted).setdefault("adapter_files", {})

    def _adapter_names(self) -> list[str]:
        return list(getattr(self._adapted, "peft_config", ()))

    def _set_active(self, names: Sequence[str]) -> None:
        adapters.set_active(self._adapted, names)
        self._apply_defaults()

    @_between_calls
    def _set_enabled(self, enabled: bool) -> None:
        adapters.set_enabled(self._adapted, enabled)
        self._set_active(self.get_active_adapters())

    def _apply_defaults(self) -> None:
        """Give the pipeline the defaults of the adapters in effect, and restore those of the others."""
        in_effect = self.fused_loras
        for _, layer in adapters.adapted_layers(self._adapted):
            if not layer.disable_adapters:
                in_effect.update(layer.active_adapters)
        changes: dict[str, object] = {}
        for name, defaults in self._adapter_defaults.items():
            if name in in_effect:
                changes.update(defaults)
        if not changes and not self._displaced_defaults:
            return
        displaced = {key: self.config[key] for key in changes}
        displaced.update(self._displaced_defaults)
        self.register_to_config(**(displaced | changes))
        self._displaced_defaults = displaced if changes else {}

    def _require_loaded(self, adapter_names: str | Sequence[str]) -> list[str]:
        names = [adapter_names] if isinstance(adapter_names, str) else list(adapter_names)
        loaded = self._adapter_names()
        for name in names:
            if name not in loaded:
                raise ValueError(f"No adapter is named {name!r}. Those loaded are {loaded}.")
        return names

    def _require_unfused(self, adapter_names: str | Sequence[str]) -> list[str]:
        names = self._require_loaded(adapter_names)
        for name in names:
            if name in self.fused_loras:
                raise ValueError(f"The adapter {name!r} is fused. Call unfuse_lora() first.")
        return names

    def _new_adapter_name(self, wanted: str | None, file_name: str) -> str:
        """The name becomes the key of a module, so it may hold no dot and may not be a module's attribute."""
        loaded = self._adapter_names()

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


def _transformer_weight(weight: AdapterWeight) -> AdapterWeight:
    """Whatever is not understood is returned as it is, for the caller to refuse."""
    if isinstance(weight, Mapping) and list(weight) == ["transformer"]:
        weight = weight["transformer"]
    return 1.0 if weight is None else weight


def _is_finite_number(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


def _check_components(components: Sequence[str]) -> None:
    if list(components) != ["transformer"]:
        raise ValueError(f"`components` is {components!r}, but only the transformer takes adapters. Leave it out.")
