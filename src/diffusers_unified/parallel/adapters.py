"""Adapters on a sharded model. An adapter is made for the whole, and each rank takes its part."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from .group import Group
from .ranks import ranks_of
from .sharding import shard_of


@dataclass(frozen=True)
class LayerPart:
    """This rank's outputs (`axis` 0) or inputs (1) of a linear layer that tensor parallelism has cut."""

    axis: int
    channels: Tensor
    whole_size: int
    group: Group

    @property
    def has_bias(self) -> bool:
        """Only one term of a sum has it."""
        return self.axis == 0 or self.group.rank == 0

    def sum_over_channels(self, matrix: Tensor) -> Tensor:
        """The sum along `axis` over all ranks. A channel that several hold, as of a key head, counts once."""
        channels = self.channels.to(matrix.device)
        holders = self.group.sum(matrix.new_zeros(self.whole_size).index_fill(0, channels, 1))
        return self.group.sum(matrix.movedim(self.axis, -1) @ holders[channels].reciprocal())


def layer_part(model: nn.Module, module: str) -> LayerPart | None:
    """None if the layer is not cut."""
    shard = shard_of(model)
    if shard is None or module not in shard.layers:
        return None
    axis, spans = shard.layers[module]
    channels = torch.cat([torch.arange(span.start, span.stop, device="cpu") for span in spans])
    whole_size = getattr(shard.modules[module], "in_features" if axis else "out_features")
    return LayerPart(axis, channels, whole_size, ranks_of(model).tensor)


def local_name(model: nn.Module, module: str) -> str | None:
    """None if the module is in another rank's expert."""
    shard = shard_of(model)
    return module if shard is None else shard.local_name(module)


def output_join(model: nn.Module, module: str) -> Callable[[Tensor], Tensor] | None:
    """What joins the ranks' outputs, if that happens at this layer itself."""
    shard = shard_of(model)
    if shard is None or module not in shard.joins.keys() & shard.layers.keys():
        return None
    return partial(shard.joins[module], None, None)


def join_adapter(model: nn.Module, adapter: str) -> None:
    """Where the ranks' outputs are joined at a linear layer itself, its new LoRA's must be too."""
    shard = shard_of(model)
    if shard is None:
        return
    for name in shard.joins.keys() & shard.layers.keys():
        sharded_factor = "lora_A" if shard.layers[name].axis else "lora_B"
        factors = getattr(model.get_submodule(name), sharded_factor, {})
        if adapter in factors:
            factors[adapter].register_forward_hook(shard.joins[name])
