"""Give a transformers model a module for each expert in place of its stacked parameters, so that each can be packed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..layers.experts import Experts
from ..layers.matmul import Linear
from ..memory.stacked_experts import matrices


class UnstackedExpert(nn.Module):
    """Its projections have the names of the stacked parameters."""

    def __init__(self, stacked: Any, activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.names, self.activation = matrices(stacked), activation
        for name in self.names:
            stack = getattr(stacked, name)
            outputs, inputs = (stack.mT if stacked.is_transposed else stack).shape[1:]
            self.add_module(name, Linear(inputs, outputs, stacked.has_bias, "meta", stack.dtype))

    def forward(self, hidden: Tensor) -> Tensor:
        first, second = self._modules.values()
        return second(self.activation(first(hidden)))  # type: ignore[misc]


class _Activation:
    """The stacked layer's own. It keeps that layer, whose weights stay on the meta device, out of the model."""

    def __init__(self, stacked: Any) -> None:
        self.function = stacked._apply_gate if stacked.has_gate else stacked.act_fn

    def __call__(self, inner: Tensor) -> Tensor:
        return self.function(inner)


def unstacked(stacked: Any) -> Experts:
    """On the meta device."""
    with torch.device("meta"):
        experts = Experts(UnstackedExpert(stacked, _Activation(stacked)) for _ in range(len(stacked.down_proj)))
    experts.top_k = getattr(stacked.config, "num_experts_per_tok", None) or 1
    return experts.train(stacked.training)
