"""Our KV caches, one for each sequence and without padding, behind transformers' `Cache`."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicCache, DynamicLayer

from ...layers.attention import KVCache


class Length(NamedTuple):
    items: int = 0  # an image counts as one
    tokens: int = 0


class DifferentiableCache(KVCache):
    """Joins where gradients are needed: a write in place would spoil the backward pass of earlier tokens."""

    def write(self, layer: int, start: int, keys: Tensor, values: Tensor, source: KVCache | None = None) -> Tensor:
        if not keys.requires_grad and not values.requires_grad:
            return super().write(layer, start, keys, values)
        stored = torch.stack([keys, values]).transpose(1, 2)
        if start:
            stored = torch.cat([self.layers[layer][:, :, :start], stored], dim=2)
        self.layers[layer] = stored
        return stored


class NoCache(KVCache):
    """For a pass that no other follows."""

    def write(self, layer: int, start: int, keys: Tensor, values: Tensor, source: KVCache | None = None) -> Tensor:
        return torch.stack([keys, values]).transpose(1, 2)


@dataclass
class Row:
    """One sequence of a padded batch. `lengths[n]` is its length after n columns, to which padding adds nothing."""

    cache: KVCache = field(default_factory=DifferentiableCache)
    lengths: list[Length] = field(default_factory=lambda: [Length()])

    @property
    def columns(self) -> int:
        return len(self.lengths) - 1

    def copy(self) -> "Row":
        cache = DifferentiableCache()
        cache.layers = self.cache.copy().layers
        return Row(cache, list(self.lengths))

    def padded(self, layer: int) -> Tensor:
        """(2, kv heads, columns, head size), with zeros for the padding."""
        stored = self.cache.layers[layer]
        is_token = torch.tensor([length.tokens for length in self.lengths], device=stored.device).diff() > 0
        padded = stored.new_zeros(2, stored.shape[1], self.columns, stored.shape[3])
        padded[:, :, is_token] = stored[:, :, : self.lengths[-1].tokens]
        return padded


class PackedLayer(CacheLayerMixin):
    """A layer of a `DynamicCache`. All layers share one list of rows, so only the first acts on a change."""

    is_sliding = False
    is_croppable = True
    supports_early_init = False
    is_initialized = True

    def __init__(self, rows: list[Row], index: int) -> None:  # the base class would assign `keys` and `values`
        self.rows = rows
        self.index = index

    @property
    def keys(self) -> Tensor:
        """A copy, as (batch, kv heads, columns, head size)."""
        return torch.stack([row.padded(self.index)[0] for row in self.rows])

    @property
    def values(self) -> Tensor:
        return torch.stack([row.padded(self.index)[1] for row in self.rows])

    def get_seq_length(self) -> int:
        return self.rows[0].columns if self.rows else 0

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def update(self, key_states: Tensor, value_states: Tensor, *arguments: object, **options: object) -> NoReturn:
        raise ValueError("This cache belongs to a unified model. Give another model a new DynamicCache.")

    lazy_initialization = update

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError("Give `crop` a negative number: -n removes the last n tokens.")
        if self.index == 0:
            for row in self.rows:
                del row.lengths[max(1, len(row.lengths) + tokens_to_remove) :]

    def reset(self) -> None:
        self.rows.clear()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.index == 0 and self.rows:
            numbers = torch.arange(len(self.rows), device="cpu")
            self._select(numbers[torch.as_tensor(indices, device="cpu")].tolist())

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.index == 0:
            self._select(number // repeats for number in range(len(self.rows) * repeats))

    def _select(self, numbers: Iterable[int]) -> None:
        """Only a row that is chosen twice is copied."""
        selected = []
        taken = set()
        for number in numbers:
            selected.append(self.rows[number].copy() if number in taken else self.rows[number])
            taken.add(number)
        self.rows[:] = selected


def rows_of(cache: Cache, batch_size: int, layer_count: int) -> list[Row]:
    """The rows that `cache` holds. An empty one is given our layers, in place, so that its owner can go on with it."""
    first_layer = cache.layers[0] if type(cache) is DynamicCache and cache.layers else None
    if isinstance(first_layer, PackedLayer) and first_layer.get_seq_length():
        if len(first_layer.rows) != batch_size:
            raise ValueError(
                f"The cache holds {len(first_layer.rows)} sequences, but the batch has {batch_size}. "
                "Use the cache's batch_repeat_interleave or batch_select_indices."
            )
        return first_layer.rows

    _check_unused(cache)
    rows = [Row() for _ in range(batch_size)]
    cache.layers = [PackedLayer(rows, index) for index in range(layer_count)]
    return rows


def _check_unused(cache: Cache) -> None:
    is_plain = type(cache) is DynamicCache and not cache.offloading
    if not is_plain or not all(type(layer) in (DynamicLayer, PackedLayer) for layer in cache.layers):
        raise ValueError(
            f"A unified model cannot use this {type(cache).__name__}: it takes only a plain DynamicCache. "
            "Remove `past_key_values` or `cache_implementation`."
        )
    if cache.get_seq_length():
        raise ValueError("The cache was not filled by a unified model. Pass an empty DynamicCache, or none.")
