"""What a model declares, so that it can be divided. Names may have a `*` for one part, such as a layer's number."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Protocol, TypeVar

from torch import nn

Entry = TypeVar("Entry")


def share(total: int, rank: int, ranks: int) -> range:
    """A rank's stretch of `total` things. Lengths differ by at most one."""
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
        spans, start = [], 0
        for part in self.parts:
            length = size * part // sum(self.parts)
            own = share(length, rank, ranks)
            spans.append(range(start + own.start, start + own.stop))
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
        own, width = local_heads(self.heads, rank, ranks), size // self.heads
        return [range(own.start * width, own.stop * width)]


@dataclass(frozen=True)
class HeadGroups:
    """Outputs that are groups of query heads, each followed by its key and its value."""

    heads: int
    kv_heads: int
    axis: ClassVar[int] = 0

    def spans(self, size: int, rank: int, ranks: int) -> list[range]:
        width, per_group = size // (self.heads + 2 * self.kv_heads), self.heads // self.kv_heads
        queries, spans = local_heads(self.heads, rank, ranks), []
        for group in local_heads(self.kv_heads, rank, ranks):
            first, last = group * per_group, (group + 1) * per_group
            spans += [(max(first, queries.start), min(last, queries.stop), group), (last, last + 2, group)]
        return [range((start + 2 * group) * width, (stop + 2 * group) * width) for start, stop, group in spans]


def local_heads(heads: int, rank: int, ranks: int) -> range:
    """With fewer heads than ranks, several ranks have the same one."""
    own = share(heads, rank, ranks)
    return range(own.start, max(own.stop, own.start + 1))


@dataclass(frozen=True)
class ShardingPlan:
    """
    Attributes:
        cuts: For linear layers.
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
        in_step = (self.kv_heads % ranks == 0 or ranks % self.kv_heads == 0 for ranks in (tensor, tensor * sequence))
        return self.heads == self.kv_heads or all(in_step)


def matching(model: nn.Module, entries: Mapping[str, Entry]) -> Iterator[tuple[str, nn.Module, Entry]]:
    """The modules that the entries name."""
    patterns = {re.compile(re.escape(name).replace(r"\*", "[^.]*")): entry for name, entry in entries.items()}
    for name, module in list(model.named_modules()):
        yield from ((name, module, entry) for pattern, entry in patterns.items() if pattern.fullmatch(name))
