"""LoRA on a sharded model. An adapter is made for the whole, and each rank takes its part."""

from collections.abc import Mapping
from dataclasses import Field, replace
from typing import Any, ClassVar, Protocol, TypeVar

import torch
from torch import Tensor, nn

from .sharding import shard_of


class LowRankFactors(Protocol):
    """A dataclass that holds an adapter's update of one layer."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]

    @property
    def down(self) -> Tensor: ...

    @property
    def up(self) -> Tensor: ...


Update = TypeVar("Update", bound=LowRankFactors)


def whole_modules(model: nn.Module) -> Mapping[str, nn.Module]:
    """For checking an adapter's names and shapes."""
    shard = shard_of(model)
    return shard.modules if shard else dict(model.named_modules())


def local_updates(model: nn.Module, updates: Mapping[str, Update]) -> Mapping[str, Update]:
    shard = shard_of(model)
    if shard is None:
        return updates
    local = {}
    for module, update in updates.items():
        name = shard.local_name(module)
        if name:
            down = shard.local_channels(module, side=1, tensor=update.down, axis=1)
            up = shard.local_channels(module, side=0, tensor=update.up, axis=0)
            local[name] = replace(update, down=down, up=up)
    if local:
        return local
    # All are on other ranks' experts. One that adds nothing keeps the adapter's name known here too.
    module, update = next(iter(updates.items()))
    layer, _, inside = module.partition(".experts.")
    _, _, projection = inside.partition(".")
    return {f"{layer}.experts.0.{projection}": replace(update, up=torch.zeros_like(update.up))}


def join_adapter(model: nn.Module, adapter: str) -> None:
    """Where the ranks' outputs are joined at a linear layer itself, its new adapter's must be too."""
    shard = shard_of(model)
    if shard is None:
        return
    for name in shard.joins.keys() & shard.layers.keys():
        sharded_factor = "lora_A" if shard.layers[name].axis else "lora_B"
        factors = getattr(model.get_submodule(name), sharded_factor, {})
        if adapter in factors:
            factors[adapter].register_forward_hook(shard.joins[name])
