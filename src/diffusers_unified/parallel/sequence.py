"""Ulysses for packed tokens: ranks divide the tokens outside attention, and the heads inside it."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..layers.attention import Attention
from ..layers.forward_batch import ForwardBatch, Stage
from ..layers.sharding_plan import local_heads
from .group import Group


class TokenSplit:
    """The hooks of a unified model. Only a picture's tokens are divided. A prefix is run by every rank."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.lengths: list[int] | None = None  # of each rank's tokens, while a pass divides them

    def attach(self, model: nn.Module) -> None:
        model.register_forward_pre_hook(self._before, with_kwargs=True)
        model.register_forward_hook(self._after)

    def _before(self, _: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        batch: ForwardBatch = options["batch"]
        tokens = len(batch.hidden)
        self.lengths = None
        if batch.stage is not Stage.DENOISING or tokens < self.group.size:
            return arguments, {"batch": replace(batch, attention=LocalHeads(batch.attention, self.group))}
        self.lengths = self.group.lengths(tokens)
        local = self.group.local_range(tokens)
        rows = slice(local.start, local.stop)
        attention = Ulysses(batch.attention, self.group, self.lengths)
        batch = replace(batch, hidden=batch.hidden[rows], positions=batch.positions[rows], attention=attention)
        return arguments, {"batch": batch}

    def _after(self, _: nn.Module, __: Any, hidden: Tensor) -> Tensor:
        return hidden if self.lengths is None else self.group.gather(hidden, 0, self.lengths)


class LocalHeads:
    """Attention on tokens that every rank has. Each attends with its own heads, and so caches only those."""

    def __init__(self, attention: Attention, group: Group) -> None:
        self.attention, self.group = attention, group

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        own = (_heads_of(part, self.group.rank, self.group.size) for part in (queries, keys, values))
        return self.group.gather(self.attention(layer, *own), 1, self.group.lengths(queries.shape[1]))


class Ulysses:
    """Attention on divided tokens. The stretches may differ in length, so nothing is padded or masked."""

    def __init__(self, attention: Attention, group: Group, lengths: list[int]) -> None:
        self.attention, self.group, self.lengths = attention, group, lengths

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        group, tokens = self.group, len(queries)
        parcels = [
            [_heads_of(part, rank, group.size) for part in (queries, keys, values)] for rank in range(group.size)
        ]
        counts = [part.shape[1] for part in parcels[group.rank]]
        # A row that is sent is one head of one token.
        outgoing = [torch.cat(parcel, dim=1).flatten(0, 1) for parcel in parcels]
        whole = group.exchange(torch.cat(outgoing), [*map(len, outgoing)], [n * sum(counts) for n in self.lengths])
        attended = self.attention(layer, *whole.unflatten(0, (-1, sum(counts))).split(counts, dim=1))
        expected = [tokens * heads for heads in group.lengths(queries.shape[1])]
        returned = group.exchange(attended.flatten(0, 1), [n * counts[0] for n in self.lengths], expected)
        return torch.cat([part.unflatten(0, (tokens, -1)) for part in returned.split(expected)], dim=1)


def _heads_of(part: Tensor, rank: int, ranks: int) -> Tensor:
    own = local_heads(part.shape[1], rank, ranks)
    return part[:, own.start : own.stop]


class RowSplit:
    """The hooks of a module that treats each row of a grid alone."""

    def __init__(self, group: Group, input_axis: int, output_axis: int) -> None:
        self.group, self.input_axis, self.output_axis = group, input_axis, output_axis
        self._rows = 0

    def attach(self, module: nn.Module) -> None:
        module.register_forward_pre_hook(self._before)
        module.register_forward_hook(self._after)

    def _before(self, _: nn.Module, arguments: tuple[Tensor]) -> tuple[Tensor]:
        self._rows = arguments[0].shape[self.input_axis]
        own = self.group.local_range(self._rows)
        return arguments if self._too_few else (arguments[0].narrow(self.input_axis, own.start, len(own)),)

    def _after(self, _: nn.Module, arguments: tuple[Tensor], output: Tensor) -> Tensor:
        if self._too_few:
            return output
        per_row = output.shape[self.output_axis] // arguments[0].shape[self.input_axis]
        return self.group.gather(output, self.output_axis, [per_row * rows for rows in self.group.lengths(self._rows)])

    @property
    def _too_few(self) -> bool:
        return self._rows < self.group.size
