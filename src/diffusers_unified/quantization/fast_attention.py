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


def use_native_decoding(module: nn.Module) -> None:
    """It leaves the class as it is, by which transformers finds its attention layers."""
    module_class = type(module)
    is_known = module_class.__name__ in _CLASS_NAMES and module_class.__module__.startswith("transformers.")
    if is_known and "forward" not in vars(module):
        module.forward = partial(_forward, module)


def _forward(layer: Any, *arguments: object, **options: Any) -> tuple[Tensor, Tensor | None]:
    hidden = options.get("hidden_states")
    cache = options.get("cache", options.get("past_key_values"))  # its newer name, and its older
    if hidden is None or type(cache) is not DynamicCache or not _is_plain_decoding(layer, hidden, options):
        return type(layer).forward(layer, *arguments, **options)
    cos, sin = options["position_embeddings"]
    output = _decode_in_one_call(layer, hidden, cos, sin, cache)
    if output is None:
        output = _decode(layer, hidden, cos, sin, cache)
    return output, None


def _is_plain_decoding(layer: Any, hidden: Tensor, options: dict[str, Any]) -> bool:
    return (
        hidden.shape[:2] == (1, 1)
        and library.takes(hidden)
        and hidden.dtype is not torch.float16
        and options.get("attention_mask") is None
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
    """None unless the projections are plain matmuls, and the layer's cache keeps every token."""
    modules = layer._modules
    if "q_norm" in modules or cache.offloading:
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
    _, heads, _, width = past.keys.shape
    blank = hidden.new_empty(1, heads, 1, width)  # the kernel writes the token's key and value over it
    keys_and_values = cache.update(blank, blank, layer.layer_idx)
    return operations.attention_layer(hidden, projections, (cos, sin), keys_and_values, layer.scaling)
