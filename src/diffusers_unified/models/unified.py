"""What the shared loops ask of a family's transformer."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from diffusers.utils.accelerate_utils import apply_forward_hook
from torch import Tensor
from transformers import PreTrainedModel

from ..layers.attention import Attention
from ..layers.compiling import compile_blocks, for_layers
from ..layers.rotary import Rotary
from ..layers.sharding_plan import ShardingPlan
from ..loading.component import CheckedLoading

ALL_LAYERS = slice(None)


class UnifiedModel(CheckedLoading, PreTrainedModel):
    """A language model that also denoises. It keeps no state: caches belong to the `attention` of each pass.

    Methods other than `forward` carry `apply_forward_hook`, so that a model offloaded as a whole is fetched for them.
    """

    _supports_sdpa = True
    supports_gradient_checkpointing = True
    gradient_checkpointing = False
    # No module reads another's weights, so each can be streamed alone. They are read ahead in the order of definition.
    calls_its_leaves = True
    _repeated_blocks: list[str]

    def compile_repeated_blocks(self, **options: Any) -> None:
        """As in diffusers: `torch.compile` each layer, with these options. Shapes are dynamic, as prompts vary."""
        compile_blocks(self, {"dynamic": True, **options})

    def sharding_plan(self) -> ShardingPlan:
        raise NotImplementedError

    def stage_of(self, module: str) -> str | None:
        """The only stage of a call, TEXT or DENOISING, that uses this module; None if both do."""
        raise NotImplementedError

    def position(self, index: int, offset: int) -> tuple[int, ...]:
        """The position of a sequence's item number `index`, which has `offset` tokens before it."""
        raise NotImplementedError

    def grid_offsets(self, rows: int, columns: int) -> Tensor:
        """(rows * columns, axes) on the CPU: a picture's positions, relative to the `position` where it starts."""
        raise NotImplementedError

    @apply_forward_hook
    def embed_text(self, token_ids: Tensor) -> Tensor:
        return self.get_input_embeddings()(token_ids)

    def forward(
        self,
        hidden: Tensor,
        positions: Tensor,
        attention: Attention,
        denoising: bool = False,
        rows: Tensor | None = None,
        layers: slice = ALL_LAYERS,
    ) -> Tensor:
        """Run the layers on packed tokens: `hidden` is (tokens, hidden size) and `positions` (tokens, axes).

        With `rows`, only those tokens are returned, and the last feed-forward network runs on them alone.
        """
        raise NotImplementedError

    def _run_layers(
        self,
        stack: Sequence[Any],
        layers: slice,
        hidden: Tensor,
        rotary: Rotary,
        attention: Attention,
        rows: Tensor | None,
        *arguments: Any,
    ) -> Tensor:
        indexes = range(len(stack))[layers]
        with for_layers(attention, indexes) as shares:
            for index, share in zip(indexes, shares, strict=True):
                layer = stack[index]
                if self.gradient_checkpointing and torch.is_grad_enabled():
                    layer = partial(self._gradient_checkpointing_func, layer)
                hidden = layer(hidden, rotary, share, *arguments, rows if index == indexes[-1] else None)
        return hidden

    def predict_text(self, hidden: Tensor, tokens: list[int] | None = None) -> Tensor:
        """The last layer's output -> the logits of `tokens`, or of the whole vocabulary."""
        raise NotImplementedError
