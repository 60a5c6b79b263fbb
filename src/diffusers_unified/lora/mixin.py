"""diffusers' LoRA interface, on a pipeline's transformer."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..parallel.ranks import refuse_if_sharded
from . import adapters, catalog, live
from .access import between_calls, selecting
from .builtin_version import builtin_version, follow_adapter, leave_adapters, set_builtin_version
from .defaults import adapter_defaults, set_adapter_defaults
from .dialects import parse_adapter
from .files import Adapter, read_adapter_argument
from .fitting import fit_adapter
from .modules import base_model, whole_modules
from .names import Names
from .saving_mixin import LoraSaving

AdapterWeight = float | Mapping[str, float] | None  # a mapping is diffusers' `{"transformer": weight}`


class LoraMixin(LoraSaving):
    """Each change waits until the calls of other threads have ended."""

    components: Any
    register_to_config: Callable[..., None]
    _execution_device: torch.device

    @property
    def _adapted(self) -> nn.Module:
        return base_model(self.transformer)

    def _adapter_defaults_for(self, file_name: str) -> dict[str, Any]:
        """The defaults of the pipeline that an adapter changes, in a family that has distilled ones."""
        return {}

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

    @between_calls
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
            catalog.require_unfused(self._adapted, adapter_name or "")
        elif adapter_name is not None:
            catalog.new_adapter_name(self._adapted, adapter_name, "")
        layers = Names(whole_modules(self._adapted))
        check_fit = partial(parse_adapter, targets=layers)
        adapter = read_adapter_argument(pretrained_model_name_or_path_or_dict, options, check_fit)
        updates = parse_adapter(adapter, layers)
        others = set(catalog.loaded_adapters(self._adapted)) - {adapter_name}
        follow_adapter(self._adapted, adapter, is_only_adapter=not others)
        with adapters.others_set_aside(self._adapted):
            device = self._execution_device
        fitted = fit_adapter(self._adapted, updates, device)
        adapters.check_room(self._adapted, fitted)
        if hotswap:
            live.check_removable(self._adapted, adapter_name or "")
            self._remove([adapter_name or ""])
        name = catalog.new_adapter_name(self._adapted, adapter_name, adapter.name)
        active = self.get_active_adapters()
        with adapters.others_set_aside(self._adapted):
            adapters.add_fitted(self._adapted, name, fitted, device)
            adapters.set_active(self._adapted, [*active, name])
        if fitted.patches:
            catalog.adapter_files(self._adapted)[name] = adapter
        defaults = self._adapter_defaults_for(adapter.name)
        if defaults:
            set_adapter_defaults(self, adapter_defaults(self).adding(name, defaults))
            listed = " and ".join(f"{key}={value}" for key, value in defaults.items())
            warnings.warn(f"{adapter.name} is a few-step adapter: while it is on, {listed} by default.", stacklevel=1)
        self._apply_defaults()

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
        names = [adapter_names] if isinstance(adapter_names, str) else list(adapter_names)
        given = list(adapter_weights) if isinstance(adapter_weights, Sequence) else [adapter_weights] * len(names)
        weights = [_transformer_weight(weight) for weight in given]
        if len(weights) != len(names) or not all(map(_is_finite_number, weights)):
            raise ValueError(f"`adapter_weights` is {adapter_weights!r}. Give one number, or one for each of {names}.")
        with selecting(self):
            catalog.require_unfused(self._adapted, names)
            adapters.activate(self._adapted, dict(zip(names, cast(list[float], weights), strict=True)))
            self._apply_defaults()

    def get_list_adapters(self) -> dict[str, list[str]]:
        """The names of the loaded adapters, as `{"transformer": names}`. Empty if there are none."""
        names = catalog.loaded_adapters(self._adapted)
        return {"transformer": names} if names else {}

    def get_active_adapters(self) -> list[str]:
        """The names of the active adapters, apart from those that are fused."""
        return catalog.active_adapters(self._adapted)

    def disable_lora(self) -> None:
        """Run without the adapters until `enable_lora`. They stay loaded, and those that are fused still apply."""
        self._set_enabled(False)

    def enable_lora(self) -> None:
        """Apply the active adapters again, after `disable_lora`."""
        self._set_enabled(True)

    @between_calls
    def set_lora_device(self, adapter_names: str | Sequence[str], device: torch.device | str | int) -> None:
        """Move adapters that are not in use to another device. Move them back before they are used.

        Args:
            adapter_names: Loaded adapters.
            device: Where their matrices go.

        Examples:
            >>> pipe.set_lora_device(["style"], "cpu")
        """
        names = catalog.require_loaded(self._adapted, adapter_names)
        for name in names:
            adapters.move_adapter(self._adapted, name, device)

    @between_calls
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
            names = list(dict.fromkeys(catalog.require_unfused(self._adapted, adapter_names)))
        if not _is_finite_number(lora_scale):
            raise ValueError(f"`lora_scale` is {lora_scale!r}. Give a number.")
        if not names:
            raise ValueError("No adapter is active, so there is nothing to fuse. Load one first.")
        catalog.open_fusion(self._adapted).fuse(self._adapted, names, lora_scale, self._execution_device)
        self._set_active([name for name in active if name not in names])

    @between_calls
    def unfuse_lora(self, components: Sequence[str] = ("transformer",)) -> None:
        """Undo `fuse_lora`. The base model gets its exact weights back, and the adapters become active.

        Args:
            components: Only the transformer takes adapters.

        Examples:
            >>> pipe.unfuse_lora()
        """
        _check_components(components)
        fusion = catalog.take_fusion(self._adapted)
        if fusion is not None:
            fusion.undo()
            self._set_active([*self.get_active_adapters(), *fusion.adapters])

    @property
    def fused_loras(self) -> set[str]:
        """The names of the adapters that `unfuse_lora` would take out again."""
        return catalog.fused_adapters(self._adapted)

    @property
    def num_fused_loras(self) -> int:
        """How many adapters are in `fused_loras`."""
        return len(self.fused_loras)

    @between_calls
    def delete_adapters(self, adapter_names: str | Sequence[str]) -> None:
        """Remove adapters from the model.

        Args:
            adapter_names: Loaded adapters that are not fused.

        Examples:
            >>> pipe.delete_adapters("style")
        """
        names = catalog.require_unfused(self._adapted, adapter_names)
        for name in names:
            live.check_removable(self._adapted, name)
        self._remove(names)
        if not catalog.loaded_adapters(self._adapted):
            leave_adapters(self._adapted)

    def _remove(self, names: Sequence[str]) -> None:
        if names:
            adapters.remove_adapters(self._adapted, dict.fromkeys(names))
        for name in names:
            catalog.adapter_files(self._adapted).pop(name, None)
        set_adapter_defaults(self, adapter_defaults(self).without(names))
        self._apply_defaults()

    @between_calls
    def unload_lora_weights(self) -> None:
        """Remove every adapter. As in diffusers, what is fused stays, and can no longer be unfused."""
        for name in set(catalog.loaded_adapters(self._adapted)) - self.fused_loras:
            live.check_removable(self._adapted, name)
        set_adapter_defaults(self, adapter_defaults(self).keeping_for_good(self.fused_loras))
        if catalog.take_fusion(self._adapted):
            set_builtin_version(self._adapted, builtin_version(self._adapted))  # what is fused stays, and so must this
        self._remove(catalog.loaded_adapters(self._adapted))
        leave_adapters(self._adapted)
        if getattr(self._adapted, "_hf_peft_config_loaded", False):  # set by transformers' `add_adapter`
            self._adapted._hf_peft_config_loaded = False  # type: ignore[assignment]

    def _set_active(self, names: Sequence[str]) -> None:
        adapters.set_active(self._adapted, names)
        self._apply_defaults()

    def _set_enabled(self, enabled: bool) -> None:
        with selecting(self):
            adapters.set_enabled(self._adapted, enabled)
            self._set_active(self.get_active_adapters())

    def _apply_defaults(self) -> None:
        """Give the pipeline the defaults of the adapters in effect, and restore those of the others."""
        in_effect = {*self.fused_loras, *catalog.active_adapters(self._adapted, only_enabled=True)}
        defaults = adapter_defaults(self)
        changes = defaults.brought_by(in_effect)
        if not changes and not defaults.displaced:
            return
        displaced = {key: self.config[key] for key in changes}
        displaced.update(defaults.displaced)
        self.register_to_config(**(displaced | changes))
        set_adapter_defaults(self, replace(defaults, displaced=displaced if changes else {}))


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
