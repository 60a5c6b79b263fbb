"""Join the batches of several jobs into one pass over the weights, and split its output between them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor

from ..layers.attention import PackedAttention, Segment
from ..layers.forward_batch import ForwardBatch, Stage
from ..models.unified import UnifiedModel


@dataclass(frozen=True)
class LogitsBatch:
    """The input of the text head. It is batched too, as the head is a model's largest matrix."""

    hidden: Tensor  # (texts, hidden size)
    token_ids: tuple[int, ...] | None = None  # the only logits that are wanted


Batch = ForwardBatch | LogitsBatch


def pass_key(batch: Batch) -> tuple[int, ...]:
    """Batches with equal keys can share a pass. Keys sort in the order in which a job needs its passes."""
    if isinstance(batch, LogitsBatch):
        return 1, *(batch.token_ids or ())
    stage = 0 if batch.stage is Stage.TEXT else 2
    return stage, batch.layers.start or 0, batch.layers.stop or 0


def run_batches(model: UnifiedModel, batches: Sequence[Batch]) -> Sequence[Tensor]:
    """The output for each batch, from one pass. They all have the same `pass_key`."""
    if isinstance(batches[0], LogitsBatch):
        return _run_text_head(model, cast(Sequence[LogitsBatch], batches))
    return _run_layers(model, cast(Sequence[ForwardBatch], batches))


def _run_text_head(model: UnifiedModel, batches: Sequence[LogitsBatch]) -> Sequence[Tensor]:
    token_ids = batches[0].token_ids
    hidden = torch.cat([batch.hidden for batch in batches])
    logits = model.predict_text(hidden, None if token_ids is None else list(token_ids))
    return logits.float().split([len(batch.hidden) for batch in batches])


def _run_layers(model: UnifiedModel, batches: Sequence[ForwardBatch]) -> Sequence[Tensor]:
    with_tokens = [batch for batch in batches if len(batch.hidden)]
    if not with_tokens:
        return [batch.hidden for batch in batches]
    hidden = model(batch=_join(with_tokens))
    return hidden.split([batch.output_length for batch in batches])


def _join(batches: Sequence[ForwardBatch]) -> ForwardBatch:
    if len(batches) == 1:
        return batches[0]
    segments: list[Segment] = []
    for batch in batches:
        segments += cast(PackedAttention, batch.attention).segments
    return replace(
        batches[0],
        hidden=torch.cat([batch.hidden for batch in batches]),
        positions=torch.cat([batch.positions for batch in batches]),
        attention=PackedAttention(segments),
        output_rows=_join_output_rows(batches),
    )


def _join_output_rows(batches: Sequence[ForwardBatch]) -> Tensor | None:
    if all(batch.output_rows is None for batch in batches):
        return None
    joined = []
    start = 0
    for batch in batches:
        rows = batch.output_rows
        if rows is None:
            rows = torch.arange(len(batch.hidden), device=batch.hidden.device)
        joined.append(start + rows)
        start += len(batch.hidden)
    return torch.cat(joined)
