"""diffusers' layerwise casting, for a transformer that is a transformers model."""

import re
from collections.abc import Sequence
from typing import cast

import torch
from diffusers.hooks import apply_layerwise_casting
from torch import nn
from transformers import PreTrainedModel

from ..layers.model_plan import repeated_blocks
from ..lora.access import between_calls
from ..memory.streaming import streaming_of
from ..quantization.layers import quantized_layers

# Rounding a router would change which experts run, and an adapter's small values would round to zero.
_ALWAYS_SKIPPED = (r"\.gate$", r"\.(lora|lokr|hada)_")


class LayerwiseCasting:
    @between_calls
    def enable_layerwise_casting(
        self,
        storage_dtype: torch.dtype = torch.float8_e4m3fn,
        compute_dtype: torch.dtype | None = None,
        skip_modules_pattern: Sequence[str] | None = None,
        skip_modules_classes: Sequence[type[nn.Module]] | None = None,
        non_blocking: bool = False,
    ) -> None:
        """As in diffusers, keep the attention and MLP weights in a narrow dtype, and widen each while it is used.

        Args:
            storage_dtype: The dtype that the weights are rounded to, for good.
            compute_dtype: Must be the model's dtype, which is the default.
            skip_modules_pattern: Regular expressions for the names of more modules to leave as they are.
            skip_modules_classes: The classes of more modules to leave as they are.
            non_blocking: Cast without waiting for the device.

        Examples:
            >>> pipe.transformer.enable_layerwise_casting(storage_dtype=torch.float8_e4m3fn)
        """
        model = cast(PreTrainedModel, self)
        if streaming_of(model) or quantized_layers(model):
            raise ValueError(
                "Streamed or quantised weights cannot be cast layerwise. Load the model without max_memory and "
                "quantization_config, or use `quantization_config` alone to make its weights smaller."
            )
        if compute_dtype not in (None, model.dtype):
            raise ValueError(f"The model computes in {model.dtype}. Load it with dtype={compute_dtype} first.")
        patterns = [skip_modules_pattern] if isinstance(skip_modules_pattern, str) else skip_modules_pattern or ()
        skipped = (*_ALWAYS_SKIPPED, *_outside_the_layers(model), *patterns)
        classes = tuple(skip_modules_classes or ())
        apply_layerwise_casting(model, storage_dtype, model.dtype, skipped, classes, non_blocking)


def is_cast_to_8_bits(model: nn.Module) -> bool:
    for layer in model.modules():
        if not isinstance(layer, nn.Linear) or "forward" not in vars(layer):  # diffusers' hook replaces it
            continue
        if layer.weight.is_floating_point() and layer.weight.itemsize == 1:
            return True
    return False


def _outside_the_layers(model: nn.Module) -> list[str]:
    """Patterns for the embedders and heads, which are small, and take their input's dtype from their weights."""
    inside = set(nn.ModuleList(repeated_blocks(model)).modules())
    patterns = []
    for name, module in model.named_modules():
        if module not in inside and not list(module.children()):
            patterns.append(f"^{re.escape(name)}$")
    return patterns
