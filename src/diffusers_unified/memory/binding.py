"""Give a module its streamed weights just while it runs. At other times they are on the meta device."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ..layers.expert_store import RunExperts
from .expert_feed import ExpertFeed
from .store import LOOKAHEAD, WeightStore
from .units import Kind, Unit


class Slots:
    """The places in a model of one unit's weights. They hold the modules themselves, which peft may wrap later."""

    def __init__(self, root: nn.Module, names: Sequence[str]) -> None:
        self._places: list[tuple[dict[str, Any], str]] = []  # a module's parameters, and the key among them
        for name in names:
            owner, _, leaf = name.rpartition(".")
            self._places.append((root.get_submodule(owner)._parameters, leaf))
        self._placeholders = [parameters[leaf] for parameters, leaf in self._places]

    @property
    def is_bound(self) -> bool:
        parameters, leaf = self._places[0]
        return parameters[leaf] is not self._placeholders[0]

    def current(self) -> list[Tensor]:
        return [parameters[leaf] for parameters, leaf in self._places]

    def unbind(self) -> None:
        self.bind(self._placeholders)

    def bind(self, weights: Sequence[Tensor]) -> None:
        for (parameters, leaf), weight in zip(self._places, weights, strict=True):
            parameters[leaf] = weight


class StreamedModule:
    """The hooks of a dense module. One that is cut into pieces runs once for each, and the outputs are joined."""

    def __init__(self, store: WeightStore, root: nn.Module, pieces: Sequence[Unit], later: Sequence[Unit]) -> None:
        self.store = store
        self.pieces = pieces
        self.order = [*pieces, *later[:LOOKAHEAD]]
        module = root.get_submodule(pieces[0].module)
        names = [weight.name for weight in pieces[0].weights]
        self.bias = getattr(module, "bias", None) if len(pieces) > 1 else None
        if self.bias is not None:
            names.append(f"{pieces[0].module}.bias")
        self.slots = Slots(root, names)
        module.register_forward_pre_hook(self._before)
        module.register_forward_hook(self._after, with_kwargs=True, prepend=True)
        if hasattr(module, "gradient_checkpointing"):
            for child in module.children():
                child.register_forward_pre_hook(self._before_replay)

    def _bind(self, index: int) -> None:
        piece = self.pieces[index]
        weights = self.store.use(piece, self.order[index + 1 :], self.slots.unbind)
        if self.bias is not None:
            weights = [*weights, self.bias[piece.rows]]
        self.slots.bind(weights)

    def _before(self, *_: object) -> None:
        self._bind(0)

    def _before_replay(self, *_: object) -> None:
        """transformers runs a checkpointed layer again in the backward pass, without the layer's own hooks."""
        if not self.slots.is_bound:
            self._bind(0)

    def _after(
        self, module: nn.Module, arguments: tuple[object, ...], options: dict[str, object], output: Tensor
    ) -> Tensor:
        outputs = [output]
        for index in range(1, len(self.pieces)):
            self._bind(index)
            outputs.append(module.forward(*arguments, **options))
        self.store.release(Kind.DENSE)
        return output if len(outputs) == 1 else torch.cat(outputs, dim=self.pieces[0].output_axis or 0)


class StreamedTable:
    """The hooks of an embedding: it gets a table of just the rows that are looked up."""

    def __init__(self, store: WeightStore, root: nn.Module, unit: Unit) -> None:
        self.store = store
        self.weights = unit.weights  # a packed table has several, each with an entry for every row
        self.slots = Slots(root, [weight.name for weight in self.weights])
        module: Any = root.get_submodule(unit.module)
        module.padding_idx = None  # it matters only to gradients, and would lie outside the small table
        module.register_forward_pre_hook(self._before)
        module.register_forward_hook(self._after, always_call=True)

    def _before(self, _: nn.Module, arguments: tuple[Tensor]) -> tuple[Tensor]:
        distinct, local_ids = arguments[0].unique(return_inverse=True)
        rows = distinct.tolist()
        size = self.weights[0].stored.shape[0]
        if rows and not 0 <= rows[0] <= rows[-1] < size:
            raise IndexError(f"Token ids from {rows[0]} to {rows[-1]} were looked up in a table of {size} rows.")
        self.slots.bind([self.store.read_rows(weight, rows) for weight in self.weights])
        return (local_ids,)

    def _after(self, *_: object) -> None:
        self.slots.unbind()


class _StreamedExpert:
    """The places of an expert's parameters as it was loaded. Biases and the small parts of a format are resident."""

    def __init__(self, expert: nn.Module, unit: Unit | None) -> None:
        names = [name for name, _ in expert.named_parameters(remove_duplicate=False)]
        streamed = [weight.name.removeprefix(f"{unit.module}.") for weight in unit.weights] if unit else []
        resident = [name for name in names if name not in streamed]
        self._streamed = Slots(expert, streamed)
        self._resident = Slots(expert, resident)
        self._order = [[*streamed, *resident].index(name) for name in names] if resident else None
        self._parents = [(module._modules, dict(module._modules)) for module in expert.modules() if module._modules]
        self._is_on_host = False

    def is_as_loaded(self) -> bool:
        """An adapter replaces a module, and has its own weights on the device."""
        return all(children == as_loaded for children, as_loaded in self._parents)

    @cached_property
    def _resident_on_host(self) -> list[Tensor]:
        with torch.inference_mode(False):
            return [weight.detach().cpu() for weight in self._resident.current()]

    def bind(self, streamed: Sequence[Tensor], beside_device: bool) -> None:
        self._streamed.bind(streamed)
        if beside_device:
            self._is_on_host = True
            self._resident.bind(self._resident_on_host)

    def unbind(self) -> None:
        self._streamed.unbind()
        if self._is_on_host:
            self._resident.unbind()
            self._is_on_host = False

    def complete(self, streamed: Sequence[Tensor], beside_device: bool) -> Sequence[Tensor]:
        """With the resident ones, in the order of the expert's `state_dict`."""
        if self._order is None:
            return streamed
        tensors = [*streamed, *(self._resident_on_host if beside_device else self._resident.current())]
        return [tensors[position] for position in self._order]


class StreamedExperts:
    """The `ExpertStore` of a layer whose experts are streamed."""

    def __init__(self, experts: nn.ModuleList, feed: ExpertFeed) -> None:
        self.feed = feed
        self._experts = [_StreamedExpert(expert, unit) for expert, unit in zip(experts, feed.units, strict=True)]
        self._unbind = [expert.unbind for expert in self._experts]

    def dispatch(self, run: RunExperts, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        return self.feed.dispatch(run, hidden, chosen, weights, self._runs_on_host)

    def _runs_on_host(self, index: int) -> bool:
        return self._experts[index].is_as_loaded()

    def fetch(self, experts: nn.ModuleList, indexes: Sequence[int]) -> Iterator[nn.Module]:
        for weights, index in zip(self.feed.weights(indexes, self._unbind), indexes, strict=True):
            self._experts[index].bind(weights or [], self.feed.store.computes_beside_device)
            yield experts[index]

    def fetch_together(
        self, experts: nn.ModuleList, indexes: Sequence[int]
    ) -> Iterator[list[tuple[int, Sequence[Tensor]]]]:
        beside_device = self.feed.store.computes_beside_device
        for group in self.feed.weights_together(indexes):
            yield [(index, self._experts[index].complete(weights, beside_device)) for index, weights in group]

    def stacked(self, experts: nn.ModuleList) -> None:
        return None
