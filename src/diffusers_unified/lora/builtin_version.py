"""While an adapter is loaded on the built-in model, the model is the version that the adapter was trained on."""

import warnings
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..checkpoints.builtin import VERSIONS, versioned_tensors
from .files import AdapterFile
from .modules import base_modules

_ATTRIBUTE = "builtin_versions"


@dataclass
class _Versions:
    current: str
    without_adapters: str


def builtin_version(model: nn.Module) -> str | None:
    """None for any other model."""
    versions = vars(model).get(_ATTRIBUTE)
    return versions.current if versions else None


def set_builtin_version(model: nn.Module, version: str | None) -> None:
    """Record the version that the model has, now and once its adapters are gone."""
    if version is not None:
        vars(model)[_ATTRIBUTE] = _Versions(version, version)


def follow_adapter(model: nn.Module, adapter: AdapterFile, is_only_adapter: bool) -> None:
    wanted = adapter.builtin_version
    current = builtin_version(model)
    if current is None or wanted not in VERSIONS or wanted == current:
        return
    if not (is_only_adapter and _switch(model, wanted)):
        warnings.warn(
            f"The adapter {adapter.name} was trained on {wanted} of the built-in model, but runs on {current}, so its "
            f"images may differ. Load it alone, on the model with the revision {wanted}.",
            stacklevel=1,
        )


def leave_adapters(model: nn.Module) -> None:
    versions = vars(model).get(_ATTRIBUTE)
    if versions and versions.current != versions.without_adapters:
        _switch(model, versions.without_adapters)


@torch.no_grad()
def _switch(model: nn.Module, version: str) -> bool:
    """False if the weights are not as they are stored: streamed, quantised, sharded, or changed by the user."""
    versions = vars(model)[_ATTRIBUTE]
    modules = base_modules(model)
    weights: dict[str, Tensor] = {}
    for name, stored in versioned_tensors(versions.current).items():
        module, _, leaf = name.rpartition(".")
        weight = getattr(modules.get(module), leaf, None)
        if weight is None or weight.is_meta or not torch.equal(weight, stored.read().to(weight)):
            return False
        weights[name] = weight
    for name, stored in versioned_tensors(version).items():
        weights[name].copy_(stored.read())
    versions.current = version
    return True
