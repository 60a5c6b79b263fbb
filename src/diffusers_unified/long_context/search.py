"""Find a pattern for each head, from one dense pass over a sample."""

import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..layers.attention import KVCache, PackedAttention, Run, Segment, attend_causally
from ..layers.forward_batch import ForwardBatch, Stage
from .interface import IMPLEMENTATION, find_decoder, is_unified
from .pattern_file import check_output, write_patterns
from .patterns import AShape, BlockSparse, Dense, Pattern, VerticalSlash
from .selection import TILE, tile_starts
from .sparse import MIN_LENGTH

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline

_SAMPLED_ROWS = 128
_SHARES = (64, 32, 16, 8, 4)  # the candidates keep about one key in so many


@torch.no_grad()
def search_attention_patterns(
    model: "nn.Module | DiffusionPipeline",
    input_ids: Tensor | list[int],
    path: str | os.PathLike[str],
    *,
    recall: float = 0.9,
    callback: Callable[[int], object] | None = None,
) -> dict[str, Any]:
    """Write a file for `enable_sparse_attention` with the cheapest good pattern for each head.

    Args:
        model: As for `enable_sparse_attention`.
        input_ids: One sample, about as long as the prompts to come: the budgets are numbers of keys.
        path: The JSON file to write.
        recall: A head gets the cheapest candidate that keeps this share of its attention, or else the one that keeps
            most.
        callback: Called with each layer's number when that layer is done.

    Returns:
        The file's contents.

    Examples:
        >>> search_attention_patterns(model, input_ids, "patterns.json")
        >>> enable_sparse_attention(model, "patterns.json")
    """
    decoder = find_decoder(model)
    path = Path(path).expanduser()
    config = decoder.config.get_text_config()
    ids = torch.as_tensor(input_ids, device=cast(torch.device, model.device))
    if ids.is_floating_point() or ids.ndim == 0 or ids.numel() != ids.shape[-1]:
        raise ValueError(f"`input_ids` is {ids.dtype} of shape {tuple(ids.shape)}; expected one sequence of token ids.")
    check_search(ids.numel(), recall, path)
    observer = _Observer(recall, callback)
    if is_unified(decoder):
        _run_unified(decoder, ids.flatten(), observer)
    else:
        _run_transformers(decoder, ids.flatten(), observer)
    # Layers that the pass did not show have a sliding window, or no attention.
    unseen = [_entry(Dense(), 1.0, 1.0)] * config.num_attention_heads
    layers = [observer.layers.get(layer, unseen) for layer in range(config.num_hidden_layers)]
    return write_patterns(path, config, layers)


def check_search(length: int, recall: float, path: Path) -> None:
    if length < MIN_LENGTH:
        raise ValueError(f"The sample has {length} tokens; the search needs at least {MIN_LENGTH}. Give a longer one.")
    if not 0 < recall <= 1:
        raise ValueError(f"`recall` is {recall!r}; expected a share above 0 and at most 1.")
    check_output(path)


def candidates(length: int) -> list[Pattern]:
    found: list[Pattern] = []
    for share in _SHARES:
        keys = max(2 * TILE, length // share)
        found += [AShape(TILE, keys), BlockSparse(keys // TILE)]
        found += [VerticalSlash(keys // 4, keys // 4), VerticalSlash(keys, 100), VerticalSlash(TILE, keys // 2)]
    return list(dict.fromkeys(found))


@dataclass
class _Observer:
    """Stands in for a `SparsePrefill`: it scores the candidates, and attends densely."""

    recall: float
    callback: Callable[[int], object] | None
    layers: dict[int, list[dict[str, object]]] = field(default_factory=dict)

    def applies(self, query_count: int, key_count: int) -> bool:
        return True

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scale: float | None = None) -> Tensor:
        if scale is None:
            scale = queries.shape[2] ** -0.5
        entries = []
        for group_queries, group_keys in zip(queries.unflatten(0, (len(keys), -1)), keys, strict=True):
            entries += choose_patterns(group_queries, group_keys, scale, self.recall)
        self.layers[layer] = entries
        output = attend_causally(queries, keys, values, scale)
        if self.callback is not None:
            self.callback(layer)
        return output


def choose_patterns(queries: Tensor, keys: Tensor, scale: float, recall: float) -> list[dict[str, object]]:
    """For the heads that share `keys`. Candidates are scored on what they would really keep, and really cost."""
    length = len(keys)
    starts = tile_starts(length, length)
    # Not the early rows, which any pattern covers, nor the last, from which vertical-slash is estimated.
    rows = torch.linspace(length // 4, length - TILE - 1, _SAMPLED_ROWS, device=keys.device).long()
    scores = (queries[:, rows].float() * scale) @ keys.float().T
    future = torch.arange(length, device=keys.device) > rows[:, None]
    weights = scores.masked_fill_(future, -torch.inf).softmax(-1)
    tried = []
    figures = []
    for pattern in candidates(length):
        selection = pattern.select(queries, keys, scale)
        if selection is None:
            continue
        recalls = (weights * selection.mask(rows, starts)).sum(2).mean(1)
        tried.append(pattern)
        figures.append(torch.stack([recalls, selection.work(starts)]))
    table = torch.stack(figures).permute(2, 0, 1)  # (heads, candidates, recall and work)
    if not table.isfinite().all():
        raise FloatingPointError("The model's attention is not a number. Load it in bfloat16 or float32.")
    entries = []
    for head_figures in table.tolist():
        # Recall counts only up to the target. Among equals, the least work wins.
        costs = [(-min(kept, recall), work) for kept, work in head_figures]
        best = costs.index(min(costs))
        entries.append(_entry(tried[best], *head_figures[best]))
    return entries


def _entry(pattern: Pattern, recall: float, work: float) -> dict[str, object]:
    return {"pattern": pattern.name, "budget": asdict(pattern), "recall": round(recall, 4), "work": round(work, 4)}


def _run_transformers(decoder: PreTrainedModel, ids: Tensor, observer: _Observer) -> None:
    previous = decoder.config._attn_implementation
    decoder.config._attn_implementation = IMPLEMENTATION
    modes = {module: module.training for module in decoder.modules()}
    try:
        decoder.eval()(input_ids=ids[None], use_cache=False, sparse_prefill=observer)
    finally:
        decoder.config._attn_implementation = previous
        for module, training in modes.items():
            module.training = training


def _run_unified(model: PreTrainedModel, ids: Tensor, observer: _Observer) -> None:
    positions = torch.tensor([model.position(index, index) for index in range(len(ids))], device=ids.device)
    attention = PackedAttention([Segment(KVCache(), 0, (Run(len(ids), causal=True),))], observer)
    model(batch=ForwardBatch(model.embed_text(ids), positions, attention, Stage.TEXT, output_rows=ids.new_zeros(1)))
