"""Ulysses for packed tokens: ranks shard the tokens outside attention, and the heads inside it."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from ..layers.attention import Attention
from ..layers.forward_batch import ForwardBatch, Stage
from ..layers.sharding_plan import local_heads
from .group import Group


class TokenSplit:
    """The hooks of a unified model. Only an image's tokens are sharded. A prefix is run by every rank."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.lengths: list[int] | None = None  # of each rank's tokens, while a pass shards them

    def attach(self, model: nn.Module) -> None:
        model.register_forward_pre_hook(self._before, with_kwargs=True)
        model.register_forward_hook(self._after)

    def _before(
        self, _: nn.Module, arguments: tuple[object, ...], options: dict[str, ForwardBatch]
    ) -> tuple[tuple[object, ...], dict[str, ForwardBatch]]:
        self.lengths = None
        batch = options.get("batch")
        if batch is None:  # a call with `input_ids`, which comes back with a batch
            return arguments, options
        tokens = len(batch.hidden)
        if batch.stage is not Stage.DENOISING or tokens < self.group.size:
            return arguments, {"batch": replace(batch, attention=LocalHeads(batch.attention, self.group))}
        self.lengths = self.group.lengths(tokens)
        local = self.group.local_range(tokens)
        rows = slice(local.start, local.stop)
        attention = Ulysses(batch.attention, self.group, self.lengths)
        batch = replace(batch, hidden=batch.hidden[rows], positions=batch.positions[rows], attention=attention)
        return arguments, {"batch": batch}

    def _after(self, _: nn.Module, __: object, hidden: Tensor) -> Tensor:
        return hidden if self.lengths is None else self.group.gather(hidden, 0, self.lengths)


class LocalHeads:
    """Attention on tokens that every rank has. Each attends with its own heads, and so caches only those."""

    def __init__(self, attention: Attention, group: Group) -> None:
        self.attention = attention
        self.group = group

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        local_queries, local_keys, local_values = _heads_for_rank(
            queries, keys, values, self.group.rank, self.group.size
        )
        attended = self.attention(layer, local_queries, local_keys, local_values)
        return self.group.gather(attended, 1, self.group.lengths(queries.shape[1]))


class Ulysses:
    """Attention on sharded tokens. The shards may differ in length, so nothing is padded or masked."""

    def __init__(self, attention: Attention, group: Group, lengths: list[int]) -> None:
        self.attention = attention
        self.group = group
        self.lengths = lengths

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        group = self.group
        tokens = len(queries)

        # Send each rank its heads of the local tokens. A row that is sent is one head of one token.
        by_rank = [_heads_for_rank(queries, keys, values, rank, group.size) for rank in range(group.size)]
        head_counts = [part.shape[1] for part in by_rank[group.rank]]  # of the local queries, keys and values
        rows_per_token = sum(head_counts)
        outgoing = [torch.cat(parts, dim=1).flatten(0, 1) for parts in by_rank]
        sent = [len(rows) for rows in outgoing]
        received = [length * rows_per_token for length in self.lengths]
        incoming = group.exchange(torch.cat(outgoing), sent, received)

        # Attend with the local heads, over all tokens.
        all_queries, all_keys, all_values = incoming.unflatten(0, (-1, rows_per_token)).split(head_counts, dim=1)
        attended = self.attention(layer, all_queries, all_keys, all_values)

        # Send each rank the outputs for its tokens.
        sent = [length * head_counts[0] for length in self.lengths]
        received = [tokens * heads for heads in group.lengths(queries.shape[1])]
        returned = group.exchange(attended.flatten(0, 1), sent, received)
        return torch.cat([part.unflatten(0, (tokens, -1)) for part in returned.split(received)], dim=1)


def _heads_for_rank(queries: Tensor, keys: Tensor, values: Tensor, rank: int, ranks: int) -> list[Tensor]:
    """That rank's heads of each of the three."""
    parts = []
    for tensor in (queries, keys, values):
        heads = local_heads(tensor.shape[1], rank, ranks)
        parts.append(tensor[:, heads.start : heads.stop])
    return parts


class RowSplit:
    """The hooks of a module that treats each row of a grid alone."""

    def __init__(self, group: Group, input_axis: int, output_axis: int) -> None:
        self.group = group
        self.input_axis = input_axis
        self.output_axis = output_axis
        self._rows = 0

    def attach(self, module: nn.Module) -> None:
        module.register_forward_pre_hook(self._before)
        module.register_forward_hook(self._after)

    def _before(self, _: nn.Module, arguments: tuple[Tensor]) -> tuple[Tensor]:
        self._rows = arguments[0].shape[self.input_axis]
        if self._too_few:
            return arguments
        local = self.group.local_range(self._rows)
        return (arguments[0].narrow(self.input_axis, local.start, len(local)),)

    def _after(self, _: nn.Module, arguments: tuple[Tensor], output: Tensor) -> Tensor:
        if self._too_few:
            return output
        per_row = output.shape[self.output_axis] // arguments[0].shape[self.input_axis]
        lengths = [per_row * rows for rows in self.group.lengths(self._rows)]
        return self.group.gather(output, self.output_axis, lengths)

    @property
    def _too_few(self) -> bool:
        return self._rows < self.group.size
