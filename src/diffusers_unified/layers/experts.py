"""Routing, and the experts layer that every family uses."""

from collections.abc import Iterable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from ..native import library, operations
from .expert_store import ExpertStore, ResidentStore
from .feed_forward import SwiGLU
from .kernel_choice import Candidate, Choice, Operation, Trial, choose
from .native_experts import describe_experts

_NATIVE_PAIRS = 256  # of a token and an expert, which each keep a row of outputs
_GROUPED_TOKENS = 4096  # at a time: the grouped matmul holds top-k copies of each token


def route(logits: Tensor, top_k: int, normalize: bool = True) -> tuple[Tensor, Tensor]:
    """Each token's experts and their float32 weights, both (tokens, top_k)."""
    weights, chosen = logits.softmax(dim=-1, dtype=torch.float32).topk(top_k, dim=-1)
    if normalize:
        weights = weights / weights.sum(dim=-1, keepdim=True)
    return chosen, weights


def has_grouped_matmul(hidden: Tensor) -> bool:
    """Whether it is the chosen way to run resident experts on these tokens."""
    return hidden.is_cuda and choose_experts_kernel(hidden.device, hidden.dtype).kernel


class Experts(nn.ModuleList):
    """Runs each routed expert once, on all of its tokens.

    The experts are ordinary modules under the checkpoint's names, so peft and accelerate can wrap them. Their
    weights come through `store`. Results are added in the order of the experts, wherever the weights were.
    """

    def __init__(self, experts: Iterable[nn.Module]) -> None:
        super().__init__(experts)
        self.store: ExpertStore = ResidentStore()
        self.top_k: int | None = None  # for the planner, if the parent module does not have it

    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """`hidden` is (tokens, width); `chosen` and `weights` come from `route`."""
        return self.store.dispatch(self._run, hidden, chosen, weights)

    def _run(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        mixed = self.run_natively(hidden, chosen, weights)
        if mixed is not None:
            return mixed
        if len(hidden) == 1:
            return self._run_one_token(hidden, chosen[0], weights[0])
        return self.run_tokens(hidden, chosen, weights, grouped=has_grouped_matmul(hidden))

    def run_natively(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor | None:
        """All routed experts in one call of the CPU kernel. None if it cannot run these, or the tokens are many."""
        if not library.takes(hidden) or not 0 < chosen.numel() <= _NATIVE_PAIRS:
            return None
        experts = list(self._modules.values())
        routed = sorted({index for of_token in chosen.tolist() for index in of_token if index < len(experts)})
        native = describe_experts([experts[index] for index in routed])
        if native is None:
            return None
        groups = self.store.fetch_together(self, routed)
        return operations.swiglu_experts(hidden, chosen, weights, native.formats, native.gate_is_first, groups)

    def run_tokens(self, hidden: Tensor, chosen: Tensor, weights: Tensor, grouped: bool) -> Tensor:
        """The grouped matmul runs only if the store can stack the weights."""
        stacks = self.store.stacked(self) if grouped else None
        if not stacks:
            return self.run_in_turn(hidden, chosen, weights)
        chunks = zip(
            hidden.split(_GROUPED_TOKENS), chosen.split(_GROUPED_TOKENS), weights.split(_GROUPED_TOKENS), strict=True
        )
        return torch.cat([self._run_grouped(stacks, *chunk) for chunk in chunks])

    def _sort_pairs(self, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """The (token, expert) pairs' flat indexes in the order of the experts, and where each expert's end."""
        sorted_experts, pairs = chosen.flatten().sort(stable=True)
        every_expert = torch.arange(len(self), device=chosen.device)
        return pairs, torch.searchsorted(sorted_experts, every_expert, right=True, out_int32=True)

    def _run_one_token(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        indexes, order = chosen.sort()
        outputs = torch.cat([expert(hidden) for expert in self.store.fetch(self, indexes.tolist())])
        return (outputs * weights[order, None]).sum(dim=0, keepdim=True).to(hidden.dtype)

    def run_in_turn(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        pairs, ends = self._sort_pairs(chosen)
        bounds = [0, *ends.tolist()]  # the layer's only read back from the device
        routed = [index for index in range(len(self)) if bounds[index] < bounds[index + 1]]
        tokens = pairs // weights.shape[1]
        pair_weights = weights.flatten()[pairs, None].float()
        total = torch.zeros_like(hidden, dtype=torch.float32)
        for index, expert in zip(routed, self.store.fetch(self, routed), strict=True):
            rows = slice(bounds[index], bounds[index + 1])
            output = expert(hidden.index_select(0, tokens[rows]))
            total.index_add_(0, tokens[rows], output * pair_weights[rows])
        return total.to(hidden.dtype)

    def _run_grouped(self, stacks: dict[str, Tensor], hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        pairs, ends = self._sort_pairs(chosen)
        expert: Any = self[0]
        projections = {name: partial(_grouped_linear, stack=stack, ends=ends) for name, stack in stacks.items()}
        outputs = expert.formula(hidden[pairs // weights.shape[1]], **projections)
        total = torch.zeros_like(hidden, dtype=torch.float32)
        places, order = pairs.argsort().view_as(weights).sort(dim=1)
        for rows, weight in zip(places.T, weights.gather(1, order).T, strict=True):
            total.addcmul_(outputs[rows], weight[:, None])
        return total.to(hidden.dtype)


def _grouped_linear(hidden: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
    return nn.functional.grouped_mm(hidden, stack.transpose(1, 2), offs=ends)


@cache
def choose_experts_kernel(device: torch.device, dtype: torch.dtype) -> Choice[bool]:
    """Its kernel is True for the grouped matmul."""
    grouped = Candidate("grouped matmul", True, _grouped_obstacle(device, dtype))
    in_turn = Candidate("one expert at a time", False)
    return choose(Operation("experts", device, dtype, [grouped, in_turn], in_turn, partial(_make_trial, device, dtype)))


def _grouped_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """Where torch has no kernel for it, its fallback is a loop that only costs more memory than ours."""
    if device.type != "cuda" or dtype != torch.bfloat16:
        return "the grouped matmul needs bfloat16 on a CUDA device"
    major, minor = torch.cuda.get_device_capability(device)
    if major not in (9, 10):
        return f"the grouped matmul needs compute capability 9 or 10, not {major}.{minor}"
    return None


def _make_trial(device: torch.device, dtype: torch.dtype, large: bool) -> Trial[bool]:
    tokens = 2048 if large else 32
    width = 1024 if large else 64
    count = 16 if large else 4
    generator = torch.Generator(device).manual_seed(0)
    with torch.device("meta"):  # so that no random number of the caller's is used up
        layer = Experts(SwiGLU(width, width // 2) for _ in range(count)).to(dtype)
    for weight in layer.to_empty(device=device).parameters():
        weight.normal_(std=width**-0.5, generator=generator)
    hidden = torch.randn(tokens, width, generator=generator, dtype=dtype, device=device)
    chosen, weights = route(torch.randn(tokens, count, generator=generator, device=device), top_k=2)
    return partial(layer.run_tokens, hidden, chosen, weights)
