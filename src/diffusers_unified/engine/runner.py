"""The passes that jobs are made of: prefill, one decoded token, logits, and the layers of a denoising step."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..layers.attention import PackedAttention, Segment
from ..layers.forward_batch import ForwardBatch, Stage
from ..models.unified import UnifiedModel
from ..parallel.ranks import ranks_of
from .batching import LogitsBatch
from .diffusion_head import NoisyTokens
from .job import Steps
from .prefix import BatchBuilder, Item, Prefix, count_tokens, empty_batch, positions_after


class ModelRunner:
    """Builds the batches for one model. Its methods are parts of a job: call them with `yield from`."""

    def __init__(self, model: UnifiedModel, device: torch.device) -> None:
        self.model = model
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

        A beginning shared with another sequence, or with a prefix in `reuse`, is not computed again. The prefixes in
        `reuse` are used up: they may grow into those returned.
        """
        self.check(sequences, reuse)
        return (yield from self.prefill_checked(sequences, reuse))

    def prefill_checked(self, sequences: Sequence[Sequence[Item]], reuse: Sequence[Prefix]) -> Steps[list[Prefix]]:
        builder = BatchBuilder(self.model, self.device)
        prefixes: dict[tuple[Item, ...], Prefix] = {}
        unclaimed = list(dict.fromkeys(reuse))
        for sequence in dict.fromkeys(map(tuple, sequences)):
            donor = _best_donor([Prefix(), *unclaimed, *prefixes.values()], sequence)
            shared = _common_length(donor.items, sequence)
            if donor in unclaimed and shared == len(donor.items):
                unclaimed.remove(donor)
                prefix = donor
                source = None
            else:
                shared = min(shared, len(sequence) - 1)  # the last item runs again, for its hidden state
                prefix = Prefix(list(sequence[:shared]), count_tokens(sequence[:shared]))
                source = donor.cache if shared else None
            if shared < len(sequence):
                builder.append(prefix, sequence[shared:], source)
            prefixes[sequence] = prefix
        yield from _extend(builder)
        return [prefixes[tuple(sequence)] for sequence in sequences]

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


def _best_donor(candidates: Sequence[Prefix], sequence: Sequence[Item]) -> Prefix:
    """The shortest of those that share the longest beginning with `sequence`."""
    return max(candidates, key=lambda prefix: (_common_length(prefix.items, sequence), -len(prefix.items)))


def _common_length(first: Sequence[Item], second: Sequence[Item]) -> int:
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))
