"""Give a transformers model a module for each expert in place of its stacked parameters, so that each can be packed."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Protocol, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from ..layers.experts import Experts
from ..layers.matmul import Linear
from ..memory.expert_updates import ExpertUpdate, add_updates
from ..memory.stacked_experts import experts_per_token, matrices
from ..memory.state import PlaceholderParameter

# In `PublishedExperts`. Under the usual names, peft would adapt both these modules and the stacks.
PROJECTIONS = ("packed_in", "packed_out")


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
    def __init__(self, stacked: StackedExperts, activation: "_Activation", names: Sequence[str]) -> None:
        super().__init__()
        self.names = tuple(names)
        self.activation = activation
        for name, parameter in zip(names, matrices(stacked), strict=True):
            stack = getattr(stacked, parameter)
            if stacked.is_transposed:
                stack = stack.mT
            outputs, inputs = stack.shape[1:]
            self.add_module(name, Linear(inputs, outputs, stacked.has_bias, "meta", stack.dtype))

    @property
    def gate_is_first(self) -> bool | None:
        return True if self.activation.is_swiglu else None

    def forward(self, hidden: Tensor) -> Tensor:
        first, second = self._modules.values()
        return second(self.activation(first(hidden)))  # type: ignore[misc]


class SplitLinear(nn.Module):
    """A linear layer whose rows are stored as several matrices of one size."""

    def __init__(self, whole: Linear, count: int) -> None:
        super().__init__()
        self.bias = whole.bias
        outputs = whole.out_features // count
        self.parts = nn.ModuleList(Linear(whole.in_features, outputs, False, "meta") for _ in range(count))

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = torch.cat([part(inputs) for part in self.parts], dim=-1)
        return outputs if self.bias is None else outputs + self.bias


class PublishedExperts(Experts):
    """Experts that a publisher has packed. To peft they look like the stacked layer, so that its adapters fit."""

    def __init__(self, stacked: StackedExperts) -> None:
        activation = _Activation(stacked)
        with torch.device("meta"):
            super().__init__(UnstackedExpert(stacked, activation, PROJECTIONS) for _ in stacked.down_proj)
        self.train(stacked.training)
        self.top_k = experts_per_token(stacked.config)
        self.has_gate = stacked.has_gate
        self.is_transposed = stacked.is_transposed
        self._stacks = {name: getattr(stacked, name).detach().to("meta") for name in matrices(stacked)}

    def show_stacks(self, device: torch.device) -> None:
        """Give peft stand-ins for the stacked parameters, to name in `target_parameters`. They are in no state dict."""
        for name, stack in self._stacks.items():
            vars(self)[name] = PlaceholderParameter.of(stack, device)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        if not recurse and not prefix:  # as peft asks
            yield from ((name, vars(self)[name]) for name in self._stacks if name in vars(self))
        yield from super().named_parameters(prefix, recurse, remove_duplicate)

    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor, updates: Sequence[ExpertUpdate] = ()) -> Tensor:
        if not updates:
            return super().forward(hidden, chosen, weights)
        first, second = self._stacks
        routed = chosen.unique().tolist()
        total = torch.zeros_like(hidden, dtype=torch.float32)
        for index, expert in zip(routed, self.store.fetch(self, routed), strict=True):
            tokens, slots = (chosen == index).nonzero(as_tuple=True)
            rows = hidden[tokens]
            project_in, project_out = expert.children()
            inner = add_updates(updates, first, index, rows, project_in(rows))
            inner = cast(UnstackedExpert, expert).activation(inner)
            output = add_updates(updates, second, index, inner, project_out(inner))
            total.index_add_(0, tokens, output * weights[tokens, slots, None].float())
        return total.to(hidden.dtype)


class _Activation:
    """The stacked layer's activation. It is no module, so the layer and its meta weights stay out of the model."""

    def __init__(self, stacked: StackedExperts) -> None:
        self.function = stacked._apply_gate if stacked.has_gate else stacked.act_fn
        self.has_gate = stacked.has_gate
        self.width = stacked.down_proj.shape[1 if stacked.is_transposed else 2]

    @cached_property
    def is_swiglu(self) -> bool:
        """Found by trying it, on values large enough to show a clamp: models define their gates in many ways."""
        if not self.has_gate:
            return False
        sample = torch.randn(3, 2 * self.width, generator=torch.Generator().manual_seed(0), device="cpu")
        sample *= torch.tensor([[1.0], [30.0], [1e4]], device="cpu")
        gate, up = sample.chunk(2, dim=-1)
        return torch.allclose(self.function(sample), nn.functional.silu(gate) * up, atol=1e-6)

    def __call__(self, inner: Tensor) -> Tensor:
        return self.function(inner)


def unstacked(stacked: StackedExperts) -> Experts:
    """The same experts as a module each, on the meta device. Projections are named after the stacked parameters."""
    activation = _Activation(stacked)
    with torch.device("meta"):
        experts = Experts(UnstackedExpert(stacked, activation, matrices(stacked)) for _ in stacked.down_proj)
    experts.top_k = experts_per_token(stacked.config)
    return experts.train(stacked.training)
