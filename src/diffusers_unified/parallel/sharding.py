"""Cut a model on the meta device down to this rank's part, so that the rest is never read."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from ..checkpoints.excerpt import excerpt
from ..checkpoints.folder import Tensors
from ..layers.experts import Experts
from ..layers.sharding_plan import ShardingPlan, local_heads, matching
from .cutting import Spans, cut_layer
from .experts import LocalExperts, local_experts
from .group import Group
from .ranks import Ranks
from .sequence import RowSplit, TokenSplit

_IN_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(.*)")


@dataclass
class Shard:
    """How this rank's part relates to the whole model, by the names that things have in the whole."""

    modules: dict[str, nn.Module]  # the whole model's. Those that are cut or gone stay on the meta device.
    layers: dict[str, Spans] = field(default_factory=dict)  # by the axis of a plain weight
    parameters: dict[str, Spans] = field(default_factory=dict)
    experts: dict[str, range] = field(default_factory=dict)
    joins: dict[str, Callable[..., Tensor]] = field(default_factory=dict)  # forward hooks

    def connect(self, model: nn.Module) -> None:
        """The last step of loading: quantising replaces layers, and would drop their hooks."""
        for name, join in self.joins.items():
            model.get_submodule(name).register_forward_hook(join)

    def local_name(self, name: str) -> str | None:
        """Of a module or a parameter. None if it is in another rank's expert."""
        match = _IN_EXPERT.fullmatch(name)
        if match is None:
            return name
        layer, number, rest = match.groups()
        local = self.experts.get(layer)
        if local is None:
            return name
        if int(number) not in local:
            return None
        return f"{layer}.{int(number) - local.start}.{rest}"

    def local_tensors(self, stored: Tensors) -> Tensors:
        local = {}
        for name, tensor in stored.items():
            local_name = self.local_name(name)
            if local_name:
                local[local_name] = excerpt(tensor, *self.parameters[name]) if name in self.parameters else tensor
        return local

    def local_channels(self, module: str, side: int, tensor: Tensor, axis: int) -> Tensor:
        """That `axis` has an entry for each of the layer's outputs (`side` 0) or inputs (1)."""
        if module not in self.layers or self.layers[module].axis != side:
            return tensor
        return torch.cat([tensor.narrow(axis, span.start, len(span)) for span in self.layers[module].spans], axis)


def shard_of(model: object) -> Shard | None:
    return getattr(model, "shard", None)


def shard_weights(model: nn.Module, plan: ShardingPlan, ranks: Ranks) -> Shard:
    """Gives the model the attributes `ranks` and `shard`."""
    shard = Shard({name: module for name, module in model.named_modules() if name})
    vars(model).update(ranks=ranks, shard=shard)
    group = ranks.tensor
    if group.size == 1:
        return shard
    for name, layer, cut in matching(model, plan.cuts):
        part, channels, parameters = cut_layer(name, cast(nn.Linear, layer), cut, group)
        shard.layers[name] = channels
        shard.parameters |= {f"{name}.{leaf}": spans for leaf, spans in parameters.items()}
        model.set_submodule(name, part)
    for _, module, attribute in matching(model, plan.head_counts):
        heads = local_heads(getattr(module, attribute), group.rank, group.size)
        setattr(module, attribute, len(heads))
    joins = dict.fromkeys(plan.summed, partial(_summed, group))
    joins |= dict.fromkeys(plan.gathered, partial(_gathered, group))
    shard.joins = {name: join for name, _, join in matching(model, joins)}
    return shard


def shard_unified(model: nn.Module, plan: ShardingPlan, ranks: Ranks) -> Shard:
    """For a model that takes packed tokens."""
    shard = shard_weights(model, plan, ranks)
    tokens = TokenSplit(ranks.sequence)
    _shard_experts(model, ranks, tokens, shard)
    if ranks.sequence.size > 1:
        tokens.attach(model)
        for _, module, axes in matching(model, plan.tokenwise):
            RowSplit(ranks.sequence, *axes).attach(module)
    return shard


def _shard_experts(model: nn.Module, ranks: Ranks, tokens: TokenSplit, shard: Shard) -> None:
    for name, layer in shard.modules.items():
        if not isinstance(layer, Experts):
            continue
        local = local_experts(len(layer), ranks)
        if len(local) < len(layer):
            shard.experts[name] = local
            model.set_submodule(name, LocalExperts(layer, local, ranks, tokens))


def _summed(group: Group, _: nn.Module, __: object, term: Tensor) -> Tensor:
    return group.sum(term)


def _gathered(group: Group, _: nn.Module, __: object, part: Tensor) -> Tensor:
    return group.gather(part, axis=-1)
