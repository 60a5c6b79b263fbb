"""Give a transformers model a module for each expert in place of its stacked parameters, so that each can be packed."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from ..layers.experts import Experts
from ..layers.matmul import Linear
from ..memory.stacked_experts import matrices


class StackedExperts(Protocol):
    """A module of transformers' experts interface. Each of its parameters has an expert's matrix at each index."""

    config: PreTrainedConfig
    training: bool
    has_gate: bool
    has_bias: bool
    is_transposed: bool
    down_proj: Tensor
    act_fn: Callable[[Tensor], Tensor]
    _apply_gate: Callable[[Tensor], Tensor]


class UnstackedExpert(nn.Module):
    """Its projections have the names of the stacked parameters."""

    def __init__(self, stacked: StackedExperts, activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.names = matrices(stacked)
        self.activation = activation
        for name in self.names:
            stack = getattr(stacked, name)
            if stacked.is_transposed:
                stack = stack.mT
            outputs, inputs = stack.shape[1:]
            self.add_module(name, Linear(inputs, outputs, stacked.has_bias, "meta", stack.dtype))

    def forward(self, hidden: Tensor) -> Tensor:
        first, second = self._modules.values()
        return second(self.activation(first(hidden)))  # type: ignore[misc]


class _Activation:
    """The stacked layer's activation. It is no module, so the layer and its meta weights stay out of the model."""

    def __init__(self, stacked: StackedExperts) -> None:
        self.function = stacked._apply_gate if stacked.has_gate else stacked.act_fn

    def __call__(self, inner: Tensor) -> Tensor:
        return self.function(inner)


def unstacked(stacked: StackedExperts) -> Experts:
    """The same experts as a module each, on the meta device."""
    with torch.device("meta"):
        experts = Experts(UnstackedExpert(stacked, _Activation(stacked)) for _ in range(len(stacked.down_proj)))
    experts.top_k = getattr(stacked.config, "num_experts_per_tok", None) or 1
    return experts.train(stacked.training)
