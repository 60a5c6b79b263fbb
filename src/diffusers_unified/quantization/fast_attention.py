"""One token through transformers' Llama-like attention, in a third of its calls. All else takes the original way."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..layers.native_experts import plain_format, tensors_of
from ..native import library, operations

# Their arithmetic is that of `_decode`. A test compares each with transformers.
LLAMA_LIKE = ("Llama", "Mistral", "Mixtral", "Granite", "GraniteMoe", "Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe")
_CLASS_NAMES = {f"{model}Attention" for model in LLAMA_LIKE}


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
    return _decode(layer, hidden, *options["position_embeddings"], options["past_key_values"]), None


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
    queries = _project(modules["q_proj"], hidden)
    keys = _project(modules["k_proj"], hidden).view(by_head)
    values = _project(modules["v_proj"], hidden).view(by_head)
    if "q_norm" in modules:
        queries = modules["q_norm"](queries.view(by_head)).view(1, 1, -1)
        keys = modules["k_norm"](keys)
    operations.rotary_(queries, cos, sin)
    operations.rotary_(keys, cos, sin)
    keys, values = cache.update(keys, values, layer.layer_idx)
    if operations.can_attend(queries, keys, values):
        return _project(modules["o_proj"], operations.attend(queries, keys, values, layer.scaling))
    attend = nn.functional.scaled_dot_product_attention
    attended = attend(queries.view(by_head), keys, values, scale=layer.scaling, enable_gqa=True)
    return modules["o_proj"](attended.reshape(1, 1, -1))


def _project(projection: nn.Module, hidden: Tensor) -> Tensor:
    """Calling the module takes about as long as its matmul."""
    format = plain_format(projection)
    if format is None:
        return projection(hidden)
    return operations.linear(hidden, format, tensors_of(projection))
