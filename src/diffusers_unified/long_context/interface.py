"""The attention function that transformers calls, and the models that it can serve.

It keeps no state. Hooks on the decoder add `sparse_prefill` and `row_attention` to the keyword arguments of a pass,
which transformers hands down to it.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from ..layers.attention import attend_causally
from .masks import CausalMask, Row, make_mask, take
from .patterns import AShape
from .selection import Group
from .sparse import SparsePrefill, attend_selected, needs_gradients

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline

IMPLEMENTATION = "diffusers_unified_long_context"
# Hybrids that hand keyword arguments down to their attention function, though they do not declare it.
_UNDECLARED = ("bamba", "granitemoehybrid", "jamba", "nemotron_h", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_next")
_SUPPORTED = "Long context is for causal language models of transformers, such as Llama, Mistral, Qwen or Granite"


def is_unified(model: object) -> bool:
    """Whether the model takes an `Attention` as an argument of each pass."""
    return hasattr(model, "predict_text")


def find_decoder(model: "nn.Module | DiffusionPipeline") -> PreTrainedModel:
    """The stack of layers in a language model, or in a unified pipeline."""
    found: PreTrainedModel = model if isinstance(model, nn.Module) else getattr(model, "transformer", None)
    if is_unified(found):
        return found
    decoder = found.get_decoder() if found is not None and hasattr(found, "get_decoder") else None
    if not isinstance(decoder, PreTrainedModel):
        raise ValueError(f"{type(model).__name__} is not supported. {_SUPPORTED}, and for unified pipelines.")
    if reason := _unsupported_reason(model, decoder):
        raise ValueError(f"{type(model).__name__} is not supported: {reason}. {_SUPPORTED}.")
    return decoder


def _unsupported_reason(model: PreTrainedModel, decoder: PreTrainedModel) -> str | None:
    layers = [module for module in decoder.modules() if hasattr(module, "is_causal") and hasattr(module, "layer_idx")]
    causal = getattr(decoder.config, "is_causal", True) and all(layer.is_causal for layer in layers)
    if model.config.is_encoder_decoder or not causal:
        return "it has attention that is not causal"
    if not layers or not (decoder.is_backend_compatible() or decoder.config.model_type in _UNDECLARED):
        return "it has no layers that use transformers' attention interface"
    if getattr(decoder.config, "attn_logit_softcapping", None):
        return "it caps its attention scores"
    if any(getattr(layer, "sinks", None) is not None for layer in layers):
        return "it has learned attention sinks"
    if not decoder._supports_sdpa:
        return "torch's fused attention cannot compute its layers"
    return None


def attend(
    module: nn.Module,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    attention_mask: CausalMask | Tensor | None,
    dropout: float = 0.0,  # in this place, as kvpress wraps every attention function and passes it by position
    *,
    sparse_prefill: SparsePrefill | None = None,
    row_attention: Callable[..., Callable[..., Tensor] | None] | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    mask = attention_mask
    scale = options.get("scaling")
    if scale is None:
        scale = queries.shape[3] ** -0.5
    if sparse_prefill is None:
        causal = partial(attend_causally, scale=scale)
    else:
        causal = partial(sparse_prefill, cast(int, module.layer_idx), scale=scale)
    attend_row = row_attention(module.layer_idx, mask, scale, causal) if row_attention else None
    if attend_row is not None:
        return _by_rows(attend_row, cast(CausalMask, mask), queries, keys, values), None

    if isinstance(mask, CausalMask):
        long = sparse_prefill is not None and sparse_prefill.applies(queries.shape[2], mask.end)
        plain = not dropout and options.get("position_bias") is None
        if long and plain and not needs_gradients(queries, keys, values):
            if mask.window is None:
                return _by_rows(lambda _, *qkv: causal(*qkv), mask, queries, keys, values), None
            # A sliding window counts padding too, so that only rows without holes can do without the mask.
            if mask.window == options.get("sliding_window") and all(isinstance(row.keys, slice) for row in mask.rows):
                return _by_rows(partial(_attend_in_window, mask.window, scale), mask, queries, keys, values), None
        mask = mask.dense
    return AttentionInterface()["sdpa"](module, queries, keys, values, mask, dropout, **options)


def _by_rows(
    attend_row: Callable[..., Tensor], mask: CausalMask, queries: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    """Each sequence alone and without its padding, whose outputs are zero."""
    batch, heads, tokens, _ = queries.shape
    output = queries.new_zeros(batch, tokens, heads, values.shape[3])
    for row in mask.rows:
        row_queries = take(queries, row.number, row.queries)
        row_keys = take(keys, row.number, row.keys)
        row_values = take(values, row.number, row.keys)
        indices = row.queries if isinstance(row.queries, slice) else row.queries.to(output.device)
        output[row.number, indices] = attend_row(row, row_queries, row_keys, row_values).transpose(0, 1)
    return output


def _attend_in_window(window: int, scale: float, _: Row, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """The layer's own sliding window, exactly: it is sparse already, and takes no pattern."""
    grouped = queries.unflatten(0, (len(keys), -1))
    selection = AShape(0, window).selection(grouped.shape[1], keys[0])
    groups = [Group(*tensors, selection) for tensors in zip(grouped, keys, values, strict=True)]
    return torch.cat(list(attend_selected(groups, scale)))


AttentionInterface.register(IMPLEMENTATION, attend)
AttentionMaskInterface.register(IMPLEMENTATION, make_mask)
