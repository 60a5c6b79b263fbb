"""What the shared loops ask of a family's transformer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..layers.compiling import compile_blocks, for_layers
from ..layers.forward_batch import ForwardBatch
from ..layers.model_plan import ModelPlan, repeated_blocks
from ..layers.rotary import Rotary
from ..loading.component import CheckedLoading
from .layerwise_casting import LayerwiseCasting
from .text.language_model import LanguageModel


class UnifiedModel(LayerwiseCasting, CheckedLoading, LanguageModel):
    """A language model that also denoises. It keeps no state: caches belong to the `attention` of each pass.

    Methods other than `forward` carry `apply_forward_hook`, so that a model offloaded as a whole is fetched for them.
    """

    _supports_sdpa = True
    supports_gradient_checkpointing = True

    @property
    def model_plan(self) -> ModelPlan:
        """What the model declares to streaming, quantisation and sharding."""
        raise NotImplementedError

    def compile_repeated_blocks(self, **options: Any) -> None:
        """As in diffusers, `torch.compile` each layer. One graph serves all layers and prompts.

        Args:
            **options: Those of `torch.compile`. Shapes are dynamic by default, as prompts vary.

        Examples:
            >>> pipe.transformer.compile_repeated_blocks()
        """
        compile_blocks(repeated_blocks(self), **{"dynamic": True, **options})

    def grid_offsets(self, rows: int, columns: int) -> Tensor:
        """(rows * columns, axes) on the CPU: an image's positions, relative to the `position` where it starts."""
        raise NotImplementedError

    def run_layers(self, layers: nn.ModuleList, batch: ForwardBatch, rotary: Rotary, *arguments: object) -> Tensor:
        """For `forward_batch`. A layer is called with (hidden, rotary, attention, *arguments, output rows or None)."""
        hidden = batch.hidden
        indexes = range(len(layers))[batch.layers]
        with for_layers(batch.attention, indexes) as attentions:
            for index, attention in zip(indexes, attentions, strict=True):
                layer: Callable[..., Tensor] = layers[index]
                if self.gradient_checkpointing and torch.is_grad_enabled():
                    layer = partial(self._gradient_checkpointing_func, layer)
                output_rows = batch.output_rows if index == indexes[-1] else None
                hidden = layer(hidden, rotary, attention, *arguments, output_rows)
        return hidden
