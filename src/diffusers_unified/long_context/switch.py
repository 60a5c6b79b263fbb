"""Turn sparse prefill on and off."""

import copy
import logging
import os
import warnings
from dataclasses import replace
from typing import TYPE_CHECKING

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from ..layers.attention import PackedAttention
from ..layers.forward_batch import ForwardBatch
from .interface import IMPLEMENTATION, find_decoder, is_unified
from .sparse import MIN_LENGTH, SparsePrefill, choose_prefill

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline

logger = logging.getLogger(__name__)

_ATTRIBUTE = "_sparse_attention"


def enable_sparse_attention(
    model: "nn.Module | DiffusionPipeline",
    pattern: str | os.PathLike[str] = "vertical-slash",
    *,
    min_length: int = MIN_LENGTH,
    dense_layers: int = 0,
    **budget: int,
) -> None:
    """Make the model skip most of attention in long prompts. Decoding and training stay dense.

    Args:
        model: A causal language model of transformers, a unified pipeline, or its `transformer`.
        pattern: "a-shape", "vertical-slash", "block-sparse", or a file with a pattern for each head: from
            `search_attention_patterns`, or MInference's.
        min_length: Sequences with fewer tokens than this get dense attention.
        dense_layers: So many of the first layers get dense attention.
        budget: `sink` and `window` for "a-shape", `columns` and `diagonals` for "vertical-slash", `blocks` for
            "block-sparse".

    Examples:
        >>> enable_sparse_attention(model, "a-shape", sink=128, window=2048)
        >>> model.generate(input_ids)
    """
    decoder = find_decoder(model)
    config = decoder.config.get_text_config()
    prefill = choose_prefill(config, pattern, min_length, dense_layers, **budget)
    _warn_of_sliding_window(config)
    disable_sparse_attention(model)
    hook = _UnifiedHook(decoder, prefill) if is_unified(decoder) else _TransformersHook(model, decoder, prefill)
    setattr(decoder, _ATTRIBUTE, hook)
    logger.info("Prompts of %d tokens or more get sparse attention: %s.", min_length, pattern)


def disable_sparse_attention(model: "nn.Module | DiffusionPipeline") -> None:
    """Undo `enable_sparse_attention`. Does nothing to a model that is dense.

    Args:
        model: As for `enable_sparse_attention`.

    Examples:
        >>> disable_sparse_attention(model)
    """
    decoder = find_decoder(model)
    hook = vars(decoder).pop(_ATTRIBUTE, None)
    if hook is not None:
        hook.remove(decoder)


def has_sparse_attention(decoder: nn.Module) -> bool:
    return _ATTRIBUTE in vars(decoder)


def _warn_of_sliding_window(config: PreTrainedConfig) -> None:
    window = getattr(config, "sliding_window", None)
    layer_types = getattr(config, "layer_types", None) or ()
    if window and "full_attention" not in layer_types and window < config.max_position_embeddings:
        warnings.warn(
            f"Every layer of this model has a sliding window of {window} tokens. Longer prompts keep that window, "
            "and the pattern does not apply to them.",
            stacklevel=3,
        )


class _UnifiedHook:
    def __init__(self, decoder: PreTrainedModel, prefill: SparsePrefill) -> None:
        self.prefill = prefill
        # Ahead of other hooks, which may wrap the attention in something else.
        self.hook = decoder.register_forward_pre_hook(self.before_pass, with_kwargs=True, prepend=True)

    def before_pass(
        self, _: nn.Module, arguments: tuple, options: dict[str, object]
    ) -> tuple[tuple, dict[str, object]]:
        batch = options.get("batch")
        if not isinstance(batch, ForwardBatch):  # a call with `input_ids`, which comes back with a batch
            return arguments, options
        if isinstance(batch.attention, PackedAttention) and batch.attention.causal is None:
            batch = replace(batch, attention=PackedAttention(batch.attention.segments, self.prefill))
        return arguments, {"batch": batch}

    def remove(self, _: nn.Module) -> None:
        self.hook.remove()


class _TransformersHook:
    def __init__(self, model: nn.Module, decoder: PreTrainedModel, prefill: SparsePrefill) -> None:
        self.prefill = prefill
        self.config = decoder.config
        self.previous_implementation = decoder.config._attn_implementation
        # The choice of attention is kept in the config, which other models may share.
        self.config_holders = [module for module in model.modules() if vars(module).get("config") is self.config]
        self._set_config(copy.copy(self.config))
        decoder.set_attn_implementation(IMPLEMENTATION)
        if decoder.config._attn_implementation != IMPLEMENTATION:
            self._set_config(self.config)
            raise ValueError(f"{type(model).__name__} is not supported: transformers cannot switch its attention.")
        self.hook = decoder.register_forward_pre_hook(self.before_pass, with_kwargs=True)

    def before_pass(
        self, _: nn.Module, arguments: tuple, options: dict[str, object]
    ) -> tuple[tuple, dict[str, object]]:
        return arguments, {"sparse_prefill": self.prefill, **options}

    def remove(self, decoder: PreTrainedModel) -> None:
        self.hook.remove()
        if decoder.config._attn_implementation == IMPLEMENTATION:
            decoder.config._attn_implementation = self.previous_implementation
        vars(self.config).update(vars(decoder.config))  # what was set in the meantime stays set
        self._set_config(self.config)

    def _set_config(self, config: PreTrainedConfig) -> None:
        for module in self.config_holders:
            module.config = config
