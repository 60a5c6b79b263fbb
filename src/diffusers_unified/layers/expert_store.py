"""The interface between the experts layer and the place where its weights are kept."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from .matmul import Linear
from .native_experts import tensors_of

_GROUPED_ALIGNMENT = 16  # bytes a row, as torch's grouped matmul demands

RunExperts = Callable[[Tensor, Tensor, Tensor], Tensor]  # (hidden, chosen, weights), as the experts layer takes them


class ExpertStore(Protocol):
    def dispatch(self, run: RunExperts, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """The layer's output. A store may `run` some of the (token, expert) pairs on the CPU, and the rest on a GPU."""

    def fetch(self, experts: nn.ModuleList, indexes: Sequence[int]) -> Iterator[nn.Module]:
        """Yield these experts in order, each with its weights in place until the next is asked for.

        The whole list comes first so that a store can read ahead.
        """

    def fetch_together(
        self, experts: nn.ModuleList, indexes: Sequence[int]
    ) -> Iterator[list[tuple[int, Sequence[Tensor]]]]:
        """Yield groups of these experts in any order, each good until the next is asked for. No module gets them.

        An expert is its index, and its tensors in the order of its `state_dict`. Not for gradients or adapters.
        """

    def stacked(self, experts: nn.ModuleList) -> dict[str, Tensor] | None:
        """For each projection, every expert's weight as one (experts, out, in) tensor, if the store can give that."""


class ResidentStore:
    """The weights are the modules' own parameters."""

    _has_room = True  # a failed allocation empties torch's cache, which is too slow to repeat at every step

    def dispatch(self, run: RunExperts, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        return run(hidden, chosen, weights)

    def fetch(self, experts: nn.ModuleList, indexes: Sequence[int]) -> Iterator[nn.Module]:
        return (experts[index] for index in indexes)

    def fetch_together(
        self, experts: nn.ModuleList, indexes: Sequence[int]
    ) -> Iterator[list[tuple[int, Sequence[Tensor]]]]:
        by_index = list(experts)
        yield [(index, _tensors_of(by_index[index])) for index in indexes]

    def stacked(self, experts: nn.ModuleList) -> dict[str, Tensor] | None:
        some_are_elsewhere = any("forward" in vars(expert) for expert in experts)
        if torch.is_grad_enabled() or some_are_elsewhere or not self._has_room:
            return None
        stacks = {}
        for name, _ in experts[0].named_children():
            projections = [getattr(expert, name) for expert in experts]
            if not all(map(_is_plain, projections)):
                return None
            try:
                stacks[name] = _as_stack([projection.weight for projection in projections])
            except torch.OutOfMemoryError:
                self._has_room = False
                return None
        return stacks


def _tensors_of(expert: nn.Module) -> list[Tensor]:
    tensors = []
    for projection in expert._modules.values():
        if projection is not None:
            tensors += tensors_of(projection)
    return tensors


def _is_plain(projection: nn.Module) -> bool:
    """Adapters replace the module, offloading replaces its `forward` and calibration hooks it: none may be bypassed."""
    return (
        type(projection) is Linear
        and "forward" not in vars(projection)
        and not projection._forward_pre_hooks
        and projection.in_features * projection.weight.itemsize % _GROUPED_ALIGNMENT == 0
        and projection.out_features * projection.weight.itemsize % _GROUPED_ALIGNMENT == 0
    )


def _lie_side_by_side(weights: Sequence[Tensor]) -> bool:
    """Whether they fill one storage, in order."""
    first = weights[0]
    if first.untyped_storage().nbytes() != len(weights) * first.nbytes:
        return False
    return all(weight.data_ptr() == first.data_ptr() + index * first.nbytes for index, weight in enumerate(weights))


def _as_stack(weights: Sequence[Tensor]) -> Tensor:
    """A view of the weights, which are first moved side by side if need be. No second copy is kept."""
    first = weights[0]
    if not _lie_side_by_side(weights):
        with torch.inference_mode(False), torch.no_grad():
            for weight, row in zip(weights, torch.stack(list(weights)), strict=True):
                weight.data = row
    shape = (len(weights), *first.shape)
    strides = (first.numel(), *first.stride())
    return first.detach().as_strided(shape, strides)
