"""The embedding whose table stays packed."""

import torch
from torch import Tensor, nn

from .row_formats import RowFormat


class QuantizedEmbedding(nn.Embedding):
    """It unpacks only the rows that are looked up. Each part of its format is a frozen parameter."""

    output_like: Tensor

    def __init__(self, format: RowFormat, dtype: torch.dtype) -> None:
        nn.Module.__init__(self)
        self.format = format
        self.num_embeddings = format.outputs
        self.embedding_dim = format.inputs
        self.padding_idx = None
        self.streamed_parts = format.row_parts
        for name, part in format.layout().items():
            self.register_parameter(name, nn.Parameter(part, requires_grad=False))
        # A buffer follows a cast of the model.
        self.register_buffer("output_like", torch.empty(0, dtype=dtype, device="cpu"), persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        parts: dict[str, Tensor] = dict(self.named_parameters())
        for name in self.format.row_parts:
            parts[name] = parts[name].index_select(0, ids.flatten())
        return self.format.unpack_all(parts, self.output_like.dtype).view(*ids.shape, self.embedding_dim)

    def reset_parameters(self) -> None:
        pass

    def extra_repr(self) -> str:
        return repr(self.format)
