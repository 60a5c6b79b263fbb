"""What the shared loops ask of a family's transformer."""

from diffusers.utils.accelerate_utils import apply_forward_hook
from torch import Tensor
from transformers import PreTrainedModel

from ..layers.attention import Attention
from .loading import CheckedLoading


class UnifiedModel(CheckedLoading, PreTrainedModel):
    """A language model that also denoises. It keeps no state: caches belong to the `attention` of each pass.

    Methods other than `forward` carry `apply_forward_hook`, so that a model offloaded as a whole is fetched for them.
    """

    _supports_sdpa = True
    # No module reads another's weights, so each can be streamed alone. They are read ahead in the order of definition.
    calls_its_leaves = True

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
    ) -> Tensor:
        """Run the layers on packed tokens: `hidden` is (tokens, hidden size) and `positions` (tokens, axes).

        With `rows`, only those tokens are returned, and the last feed-forward network runs on them alone.
        """
        raise NotImplementedError

    def predict_text(self, hidden: Tensor, tokens: list[int] | None = None) -> Tensor:
        """The last layer's output -> the logits of `tokens`, or of the whole vocabulary."""
        raise NotImplementedError
