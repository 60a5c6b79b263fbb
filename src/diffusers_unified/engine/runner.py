"""The passes that jobs are made of: prefill, one decoded token, logits, and the layers of a denoising step."""

from bisect import bisect, insort
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from operator import itemgetter

import torch
from PIL import Image
from torch import Tensor

from ..layers.attention import PackedAttention, Segment
from ..layers.forward_batch import ForwardBatch, Stage
from ..models.unified import UnifiedModel
from ..parallel.ranks import ranks_of
from .batching import LogitsBatch
from .diffusion_head import NoisyTokens
from .job import Steps
from .prefix import BatchBuilder, Item, Prefix, common_length, count_tokens, empty_batch, positions_after
from .prefix_reuse import EmbedImages, PrefixReuse


class ModelRunner:
    """Builds the batches for one model. Its methods are parts of a job: call them with `yield from`."""

    def __init__(self, model: UnifiedModel, device: torch.device, prefix_reuse: PrefixReuse | None = None) -> None:
        self.model = model
        self.prefix_reuse = prefix_reuse
        self.device = device
        self.ranks = ranks_of(model)
        self.max_length: int = model.config.max_position_embeddings

    def check(self, sequences: Sequence[Sequence[Item]], reuse: Sequence[Prefix] = ()) -> None:
        """Every rank checks every sequence, so that all raise together."""
        if self.ranks.control.size > 1:
            self.ranks.check_same([_outline(sequence) for sequence in sequences], "another prompt or image")
        if not reuse:  # a text that ran up to the limit still gets its image
            self.check_length(max(map(count_tokens, sequences)))

    def check_length(self, tokens: int) -> None:
        if tokens > self.max_length:
            raise ValueError(
                f"The prompt and its images take {tokens} tokens, but this model reads at most {self.max_length}. "
                "Shorten the prompt or use fewer or smaller images."
            )

    def prefill(self, sequences: Sequence[Sequence[Item]], reuse: Sequence[Prefix] = ()) -> Steps[list[Prefix]]:
        """A prefix for each sequence, in one pass. Equal sequences get the same object.

        A beginning shared with another sequence, a prefix in `reuse` or the prefix cache is not computed again. The
        prefixes in `reuse` are used up: they may grow into those returned.
        """
        self.check(sequences, reuse)
        return (yield from self.prefill_checked(sequences, reuse))

    def prefill_checked(self, sequences: Sequence[Sequence[Item]], reuse: Sequence[Prefix]) -> Steps[list[Prefix]]:
        builder = BatchBuilder(self.model, self.device)
        distinct = list(dict.fromkeys(map(tuple, sequences)))
        kept = dict(zip(distinct, self.prefix_reuse.find(distinct), strict=True)) if self.prefix_reuse else {}
        unclaimed: dict[tuple[Item, ...], list[Prefix]] = defaultdict(list)
        for earlier in dict.fromkeys(reuse):
            unclaimed[tuple(earlier.items)].append(earlier)
        donors = _Donors(dict.fromkeys(reuse))
        prefixes: dict[tuple[Item, ...], Prefix] = {}
        for sequence in distinct:
            shared, donor = donors.best(sequence)
            source = None
            if sequence in kept and len(kept[sequence].items) > shared:
                prefix = kept[sequence].restore()
            elif unclaimed.get(sequence[:shared]):
                prefix = unclaimed[sequence[:shared]].pop()
            else:
                shared = min(shared, len(sequence) - 1)  # the last item runs again, for its hidden state
                prefix = Prefix(list(sequence[:shared]), count_tokens(sequence[:shared]))
                source = donor.cache if donor and shared else None
            if len(prefix.items) < len(sequence):
                builder.append(prefix, sequence[len(prefix.items) :], source)
            donors.add(prefix)
            prefixes[sequence] = prefix
        yield from _extend(builder)
        if self.prefix_reuse:
            self.prefix_reuse.keep(builder.prefixes)
        return [prefixes[tuple(sequence)] for sequence in sequences]

    def keep(self, prefixes: Sequence[Prefix]) -> None:
        """Offer the prefix cache what has been decoded, which a conversation's next turn may repeat."""
        if self.prefix_reuse:
            self.prefix_reuse.refresh()
            self.prefix_reuse.keep(prefixes)

    def embed_images(
        self, images: Sequence[Image.Image], settings: Sequence[object], embed: EmbedImages
    ) -> Sequence[Sequence[Item]]:
        """Only those that the prefix cache lacks are embedded. `settings` is what else decides each one's tokens."""
        if self.prefix_reuse and images:
            return self.prefix_reuse.embed_images(images, settings, embed)
        return embed(range(len(images)))

    def advance(self, prefixes: Sequence[Prefix], tokens: Sequence[int]) -> Steps[None]:
        """Add one token to each prefix."""
        builder = BatchBuilder(self.model, self.device)
        for prefix, token in zip(prefixes, tokens, strict=True):
            builder.append(prefix, [token])
        yield from _extend(builder)

    def next_logits(self, prefixes: Sequence[Prefix], token_ids: tuple[int, ...] | None = None) -> Steps[Tensor]:
        """(prefixes, vocabulary or `token_ids`), in float32."""
        return (yield LogitsBatch(torch.stack([prefix.last_hidden for prefix in prefixes]), token_ids))

    def denoise(self, prefixes: Sequence[Prefix], tokens: NoisyTokens, layers: slice) -> Steps[Tensor]:
        """Run each row of `tokens` after its prefix. The prefixes stay as they are."""
        positions = torch.cat([positions_after(self.model, prefix, tokens.offsets) for prefix in prefixes])
        attention = PackedAttention([Segment(prefix.cache, prefix.length, tokens.runs) for prefix in prefixes])
        packed = tokens.hidden.flatten(0, 1)
        output = yield ForwardBatch(packed, positions.to(self.device), attention, Stage.DENOISING, layers=layers)
        return output.view(tokens.hidden.shape)

    def idle(self, layers: slice) -> Steps[None]:
        """Takes the place of `denoise` when there are no rows, while another rank may have some."""
        yield replace(empty_batch(Stage.DENOISING), layers=layers)


def _extend(builder: BatchBuilder) -> Steps[None]:
    last_hidden = yield builder.build()
    for prefix, row in zip(builder.prefixes, last_hidden, strict=True):
        prefix.last_hidden = row


def _outline(sequence: Sequence[Item]) -> list[int]:
    """What ranks can compare: the token ids, and the length of each image."""
    return [item if isinstance(item, int) else -len(item.embeddings) for item in sequence]


class _Donors:
    """Prefixes in sorted order, where the one that shares most with a sequence is one of its two neighbours."""

    def __init__(self, prefixes: Iterable[Prefix]) -> None:
        self._sorted: list[tuple[tuple[int, ...], Prefix]] = []
        for prefix in prefixes:
            self.add(prefix)

    def add(self, prefix: Prefix) -> None:
        insort(self._sorted, (_sort_key(prefix.items), prefix), key=itemgetter(0))

    def best(self, sequence: Sequence[Item]) -> tuple[int, Prefix | None]:
        """How many items it shares, and the prefix."""
        key = _sort_key(sequence)
        place = bisect(self._sorted, key, key=itemgetter(0))
        neighbours = self._sorted[max(place - 1, 0) : place + 1]
        shares = [(common_length(other, key), prefix) for other, prefix in neighbours]
        return max(shares, key=itemgetter(0), default=(0, None))


def _sort_key(items: Sequence[Item]) -> tuple[int, ...]:
    return tuple(item if isinstance(item, int) else -id(item) for item in items)
