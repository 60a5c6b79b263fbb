"""What a model declares, so that it can be sharded. Names may have a `*` for one part, such as a layer's number."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Protocol, TypeVar

from torch import nn

Entry = TypeVar("Entry")


def share(total: int, rank: int, ranks: int) -> range:
    """A rank's contiguous part of `total` items. Lengths differ by at most one."""
    return range(total * rank // ranks, total * (rank + 1) // ranks)


class Cut(Protocol):
    """Which part of a linear layer each rank keeps."""

    axis: ClassVar[int]  # of the weight

    def spans(self, size: int, rank: int, ranks: int) -> list[range]: ...


@dataclass(frozen=True)
class Colwise:
    """Each rank computes some outputs: its share of each part. `parts` are the parts' proportions."""

    parts: tuple[int, ...] = (1,)
    axis: ClassVar[int] = 0

    def spans(self, size: int, rank: int, ranks: int) -> list[range]:
        spans = []
        start = 0
        for part in self.parts:
            length = size * part // sum(self.parts)
            local = share(length, rank, ranks)
            spans.append(range(start + local.start, start + local.stop))
            start += length
        return spans


class Rowwise(Colwise):
    """Each rank takes some inputs, and gives one term of a sum."""

    axis = 1


@dataclass(frozen=True)
class Heads:
    """Outputs that are whole heads."""

    heads: int
    axis: ClassVar[int] = 0

    def spans(self, size: int, rank: int, ranks: int) -> list[range]:
        local = local_heads(self.heads, rank, ranks)
        width = size // self.heads
        return [range(local.start * width, local.stop * width)]


@dataclass(frozen=True)
class HeadGroups:
    """Outputs that are groups of query heads, each followed by its key and its value."""

    heads: int
    kv_heads: int
    axis: ClassVar[int] = 0

    def spans(self, size: int, rank: int, ranks: int) -> list[range]:
        width = size // (self.heads + 2 * self.kv_heads)
        queries_per_group = self.heads // self.kv_heads
        queries = local_heads(self.heads, rank, ranks)
        spans = []
        for group in local_heads(self.kv_heads, rank, ranks):
            group_start = group * queries_per_group
            group_stop = group_start + queries_per_group
            offset = 2 * group  # the key and the value of each earlier group
            query_start = offset + max(group_start, queries.start)
            query_stop = offset + min(group_stop, queries.stop)
            key_start = offset + group_stop
            spans.append(range(query_start * width, query_stop * width))
            spans.append(range(key_start * width, (key_start + 2) * width))
        return spans


def local_heads(heads: int, rank: int, ranks: int) -> range:
    """With fewer heads than ranks, several ranks have the same one."""
    local = share(heads, rank, ranks)
    return range(local.start, max(local.stop, local.start + 1))


@dataclass(frozen=True)
class ShardingPlan:
    """How a model is sharded between ranks.

    Attributes:
        heads: The number of query heads.
        kv_heads: The number of key and value heads.
        cuts: How each linear layer is sharded.
        summed: Modules that then give one term of a sum. Experts must lie inside one.
        gathered: Linear layers whose outputs are needed whole.
        head_counts: For a module, its attribute that counts heads.
        tokenwise: Modules outside the layers that treat each row of a grid alone, with the axis of the rows in their
            input and in their output.
    """

    heads: int
    kv_heads: int
    cuts: Mapping[str, Cut]
    summed: Sequence[str]
    gathered: Sequence[str] = ()
    head_counts: Mapping[str, str] = field(default_factory=dict)
    tokenwise: Mapping[str, tuple[int, int]] = field(default_factory=dict)

    def check_degrees(self, tensor: int, sequence: int) -> None:
        if not self._allows(tensor, sequence):
            usable = ", ".join(str(ranks) for ranks in range(1, self.heads + 1) if self._allows(ranks, 1))
            raise ValueError(
                f"tensor={tensor} and sequence={sequence} do not divide this model's {self.heads} attention heads "
                f"({self.kv_heads} for keys and values). Choose degrees whose product is one of {usable}."
            )

    def _allows(self, tensor: int, sequence: int) -> bool:
        """A rank's query heads must be whole groups, or lie within one. Sequence ranks may differ by a head."""
        if self.heads % tensor or self.heads % sequence or tensor * sequence > self.heads:
            return False
        if self.heads == self.kv_heads:
            return True
        return all(self.kv_heads % ranks == 0 or ranks % self.kv_heads == 0 for ranks in (tensor, tensor * sequence))


def matching(model: nn.Module, entries: Mapping[str, Entry]) -> Iterator[tuple[str, nn.Module, Entry]]:
    """The modules that the entries name."""
    patterns = {re.compile(re.escape(name).replace(r"\*", "[^.]*")): entry for name, entry in entries.items()}
    for name, module in list(model.named_modules()):
        for pattern, entry in patterns.items():
            if pattern.fullmatch(name):
                yield name, module, entry
