"""One token through transformers' Llama-like attention, in few calls. All else takes the original way."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, DynamicLayer

from ..layers.native_experts import plain_format, tensors_of
from ..native import library, operations

# Their arithmetic is that of `_decode`. A test compares each with transformers.
LLAMA_LIKE = ("Llama", "Mistral", "Mixtral", "Granite", "GraniteMoe", "Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe")
_CLASS_NAMES = {f"{model}Attention" for model in LLAMA_LIKE}
_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")
_SPARE_TOKENS = 64
_MAY_GROW = "diffusers_unified_may_grow"


def use_native_decoding(module: nn.Module) -> None:
    """It leaves the class as it is, by which transformers finds its attention layers."""
    module_class = type(module)
    is_known = module_class.__name__ in _CLASS_NAMES and module_class.__module__.startswith("transformers.")
    if is_known and "forward" not in vars(module):
        module.forward = partial(_forward, module)


def _forward(layer: Any, *arguments: object, **options: Any) -> tuple[Tensor, Tensor | None]:
    hidden = options.get("hidden_states")
    if hidden is None or not library.takes(hidden) or not _is_plain_decoding(layer, hidden, options):
        return type(layer).forward(layer, *arguments, **options)
    cos, sin = options["position_embeddings"]
    cache = options["past_key_values"]
    output = _decode_in_one_call(layer, hidden, cos, sin, cache)
    if output is None:
        output = _decode(layer, hidden, cos, sin, cache)
    return output, None


def _is_plain_decoding(layer: Any, hidden: Tensor, options: dict[str, Any]) -> bool:
    return (
        hidden.shape[:2] == (1, 1)
        and hidden.dtype is not torch.float16
        and options.get("attention_mask") is None
        and options.get("past_key_values") is not None
        and not options.get("output_attentions")
        and layer.config._attn_implementation == "sdpa"
        and not layer.training
        and not torch.is_autocast_enabled("cpu")
    )


def _decode(layer: Any, hidden: Tensor, cos: Tensor, sin: Tensor, cache: Any) -> Tensor:
    modules = layer._modules
    by_head = (1, -1, 1, layer.head_dim)
    queries = modules["q_proj"](hidden)
    keys = modules["k_proj"](hidden).view(by_head)
    values = modules["v_proj"](hidden).view(by_head)
    if "q_norm" in modules:
        queries = modules["q_norm"](queries.view(by_head)).view(1, 1, -1)
        keys = modules["k_norm"](keys)
    operations.rotary_(queries, cos, sin)
    operations.rotary_(keys, cos, sin)
    keys, values = cache.update(keys, values, layer.layer_idx)
    if operations.can_attend(queries, keys, values):
        return modules["o_proj"](operations.attend(queries, keys, values, layer.scaling))
    attend = nn.functional.scaled_dot_product_attention
    attended = attend(queries.view(by_head), keys, values, scale=layer.scaling, enable_gqa=True)
    return modules["o_proj"](attended.reshape(1, 1, -1))


def _decode_in_one_call(layer: Any, hidden: Tensor, cos: Tensor, sin: Tensor, cache: Any) -> Tensor | None:
    """None unless the projections are plain matmuls, and the cache is transformers' ordinary one."""
    modules = layer._modules
    if "q_norm" in modules or type(cache) is not DynamicCache or cache.offloading:
        return None
    past: Any = cache.layers[layer.layer_idx] if layer.layer_idx < len(cache.layers) else None
    if type(past) is not DynamicLayer or past.keys is None or past.values is None:
        return None
    projections = []
    for name in _PROJECTIONS:
        format = plain_format(modules[name])
        if format is None:
            return None
        projections.append((format, tensors_of(modules[name])))
    if not operations.fits_attention_layer(hidden, [format for format, _ in projections], cos, past.keys):
        return None
    longer = _one_token_longer(past.keys), _one_token_longer(past.values)
    output = operations.attention_layer(hidden, projections, (cos, sin), longer, layer.scaling)
    past.keys, past.values = longer
    return output


def _one_token_longer(states: Tensor) -> Tensor:
    """The same keys or values, and a place for one more. They lie in a larger buffer, so they are seldom copied.

    Only the latest view of a buffer has the mark that lets it grow. So a cropped or copied cache overwrites no other.
    """
    batch, heads, tokens, width = states.shape
    if vars(states).pop(_MAY_GROW, False) and states.stride(1) > tokens * width:
        longer = states.as_strided((batch, heads, tokens + 1, width), states.stride())
    else:
        longer = states.new_empty(batch, heads, tokens + _SPARE_TOKENS, width)[:, :, : tokens + 1]
        longer[:, :, :tokens] = states
    vars(longer)[_MAY_GROW] = True
    return longer
