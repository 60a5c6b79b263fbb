"""LoRA on a divided model. An adapter is made for the whole, and each rank takes its part."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import nn

from .sharding import shard_of

Update = TypeVar("Update", bound=Any)  # a dataclass with `down` and `up`


def whole_modules(model: nn.Module) -> Mapping[str, nn.Module]:
    """For checking an adapter's names and shapes."""
    return shard.modules if (shard := shard_of(model)) else dict(model.named_modules())


def local_updates(model: nn.Module, updates: Mapping[str, Update]) -> Mapping[str, Update]:
    if (shard := shard_of(model)) is None:
        return updates
    own = {
        name: replace(u, down=shard.local_channels(module, 1, u.down, 1), up=shard.local_channels(module, 0, u.up, 0))
        for module, u in updates.items()
        if (name := shard.local_name(module))
    }
    if own:
        return own
    # All are on other ranks' experts. One that adds nothing keeps the adapter's name known here too.
    module, update = next(iter(updates.items()))
    layer, _, inside = module.partition(".experts.")
    return {f"{layer}.experts.0.{inside.partition('.')[2]}": replace(update, up=torch.zeros_like(update.up))}


def join_adapter(model: nn.Module, adapter: str) -> None:
    """Where the ranks' outputs are joined at a linear layer itself, its new adapter's must be too."""
    if shard := shard_of(model):
        for name in shard.joins.keys() & shard.layers.keys():
            factors = getattr(model.get_submodule(name), "lora_A" if shard.layers[name].axis else "lora_B", {})
            if adapter in factors:
                factors[adapter].register_forward_hook(shard.joins[name])
