"""Prefill: turn sequences into KV caches, computing whatever they have in common once."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, groupby

import torch
from torch import Tensor

from ..layers.attention import KVCache, PackedAttention, Run, Segment
from ..models.unified import ALL_LAYERS, UnifiedModel
from ..parallel.ranks import ranks_of


@dataclass(frozen=True, eq=False)
class ImageTokens:
    """Tokens that are already embedded and all see each other: a picture. Equal only to itself."""

    embeddings: Tensor  # (tokens, hidden size)
    offsets: Tensor  # (tokens, axes) on the CPU, relative to the position where the block starts


Item = int | ImageTokens  # a token id, or a picture


def count_tokens(items: Sequence[Item]) -> int:
    return sum(len(item.embeddings) if isinstance(item, ImageTokens) else 1 for item in items)


@dataclass(eq=False)
class Prefix:
    """A sequence that has been through the transformer."""

    items: list[Item] = field(default_factory=list)
    length: int = 0  # in tokens
    cache: KVCache = field(default_factory=KVCache)
    last_hidden: Tensor = field(default_factory=lambda: torch.empty(0, device="cpu"))

    def copy(self) -> "Prefix":
        return replace(self, items=list(self.items), cache=self.cache.copy())


class BatchBuilder:
    """The tokens of one pass over the weights, gathered from several prefixes."""

    def __init__(self, model: UnifiedModel, device: torch.device) -> None:
        self.model, self.device = model, device
        self.prefixes: list[Prefix] = []
        self.segments: list[Segment] = []
        self._parts: list[list[int] | ImageTokens] = []
        self._positions: list[Tensor] = []

    def append(self, prefix: Prefix, items: Sequence[Item], source: KVCache | None = None) -> None:
        """Add `items` to `prefix`. Its cache catches up in `run`."""
        start, runs = prefix.length, []
        for block, group in groupby(items, key=lambda item: item if isinstance(item, ImageTokens) else None):
            if not isinstance(block, ImageTokens):
                runs.append(self._append_text(prefix, [item for item in group if isinstance(item, int)]))
            else:
                runs += [self._append_block(prefix, block) for _ in group]
        self.prefixes.append(prefix)
        self.segments.append(Segment(prefix.cache, start, tuple(runs), source))

    def _append_text(self, prefix: Prefix, ids: list[int]) -> Run:
        positions = [self.model.position(len(prefix.items) + i, prefix.length + i) for i in range(len(ids))]
        self._positions.append(torch.tensor(positions, device="cpu"))
        self._parts.append(ids)
        prefix.items += ids
        prefix.length += len(ids)
        return Run(len(ids), causal=True)

    def _append_block(self, prefix: Prefix, block: ImageTokens) -> Run:
        self._positions.append(_place(self.model, prefix, block.offsets))
        self._parts.append(block)
        prefix.items.append(block)
        prefix.length += len(block.embeddings)
        return Run(len(block.embeddings), causal=False)

    def inputs(self) -> tuple[Tensor, Tensor]:
        """The packed embeddings and their positions."""
        texts = [part for part in self._parts if isinstance(part, list)]
        ids = torch.tensor([token for text in texts for token in text], dtype=torch.long, device=self.device)
        embedded = iter(self.model.embed_text(ids).split([len(text) for text in texts]))
        parts = [part.embeddings if isinstance(part, ImageTokens) else next(embedded) for part in self._parts]
        return torch.cat([part.to(self.device) for part in parts]), torch.cat(self._positions).to(self.device)

    def run(self) -> None:
        if not self.prefixes:
            return
        hidden, positions = self.inputs()
        ends = accumulate(sum(run.length for run in segment.runs) for segment in self.segments)
        decoding = len(hidden) == len(self.prefixes)
        last_rows = None if decoding else torch.tensor([end - 1 for end in ends], device=self.device)
        hidden = self.model(hidden, positions, PackedAttention(self.segments), rows=last_rows)
        for prefix, row in zip(self.prefixes, hidden, strict=True):
            prefix.last_hidden = row


class ModelRunner:
    """Passes over one model during one pipeline call."""

    def __init__(self, model: UnifiedModel, device: torch.device) -> None:
        self.model, self.device, self.ranks = model, device, ranks_of(model)
        self.max_length: int = model.config.max_position_embeddings

    def prefill(self, sequences: Sequence[Sequence[Item]], reuse: Sequence[Prefix] = ()) -> list[Prefix]:
        """A prefix for each sequence, in one pass. Equal sequences get the same object.

        A beginning shared with another sequence, or with a prefix in `reuse`, is not computed again. The prefixes in
        `reuse` are used up: they may grow into those returned.
        """
        self.check(sequences, reuse)
        return self.prefill_checked(sequences, reuse)

    def check(self, sequences: Sequence[Sequence[Item]], reuse: Sequence[Prefix]) -> None:
        """Every rank checks every sequence, so that all raise together."""
        if self.ranks.control.size > 1:
            outlines = [[item if isinstance(item, int) else -len(item.embeddings) for item in own] for own in sequences]
            self.ranks.check_same(outlines, "another prompt or picture")
        if not reuse:  # a text that ran up to the limit still gets its picture
            self._check_length(max(map(count_tokens, sequences)))

    def prefill_checked(self, sequences: Sequence[Sequence[Item]], reuse: Sequence[Prefix]) -> list[Prefix]:
        work = BatchBuilder(self.model, self.device)
        done: dict[tuple[Item, ...], Prefix] = {}
        unclaimed = list(dict.fromkeys(reuse))
        for sequence in dict.fromkeys(map(tuple, sequences)):
            donors = [Prefix(), *unclaimed, *done.values()]
            donor = max(donors, key=lambda prefix: (_common_length(prefix.items, sequence), -len(prefix.items)))
            shared = _common_length(donor.items, sequence)
            if donor in unclaimed and shared == len(donor.items):
                unclaimed.remove(donor)
                prefix, source = donor, None
            else:
                shared = min(shared, len(sequence) - 1)  # the last item runs again, for its hidden state
                prefix = Prefix(list(sequence[:shared]), count_tokens(sequence[:shared]))
                source = donor.cache if shared else None
            if shared < len(sequence):
                work.append(prefix, sequence[shared:], source)
            done[sequence] = prefix
        work.run()
        return [done[tuple(sequence)] for sequence in sequences]

    def advance(self, prefixes: Sequence[Prefix], tokens: Sequence[int]) -> None:
        """Add one token to each prefix."""
        work = BatchBuilder(self.model, self.device)
        for prefix, token in zip(prefixes, tokens, strict=True):
            work.append(prefix, [token])
        work.run()

    def next_logits(self, prefixes: Sequence[Prefix], tokens: list[int] | None = None) -> Tensor:
        return self.model.predict_text(torch.stack([prefix.last_hidden for prefix in prefixes]), tokens).float()

    def denoise(self, prefixes: Sequence[Prefix], hidden: Tensor, offsets: Tensor, runs: tuple[Run, ...]) -> Tensor:
        """Run (prefixes, tokens, hidden size), each row after its prefix. The prefixes stay as they are."""
        return self.run_layers(ALL_LAYERS, prefixes, hidden, offsets, runs)

    def run_layers(
        self, layers: slice, prefixes: Sequence[Prefix], hidden: Tensor, offsets: Tensor, runs: tuple[Run, ...]
    ) -> Tensor:
        positions = torch.cat([_place(self.model, prefix, offsets) for prefix in prefixes]).to(self.device)
        attention = PackedAttention([Segment(prefix.cache, prefix.length, runs) for prefix in prefixes])
        return self.model(hidden.flatten(0, 1), positions, attention, denoising=True, layers=layers).view(hidden.shape)

    def _check_length(self, tokens: int) -> None:
        if tokens > self.max_length:
            raise ValueError(
                f"The prompt and its pictures take {tokens} tokens, but this model reads at most {self.max_length}. "
                "Shorten the prompt or use fewer or smaller pictures."
            )


def _place(model: UnifiedModel, prefix: Prefix, offsets: Tensor) -> Tensor:
    return offsets + offsets.new_tensor(model.position(len(prefix.items), prefix.length))


def _common_length(first: Sequence[Item], second: Sequence[Item]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
