"""HunyuanImage-3.0's vision tower."""

import torch
from torch import Tensor
from transformers import Siglip2VisionConfig, Siglip2VisionModel
from transformers.models.siglip2.modeling_siglip2 import Siglip2VisionEmbeddings

from ...layers.model_plan import ModelPlan
from ...loading.component import CheckedLoading


class OffloadableEmbeddings(Siglip2VisionEmbeddings):
    """Calls the table of positions. The original reads its weight, which offloading provides only during a call."""

    def forward(self, pixel_values: Tensor, spatial_shapes: Tensor) -> Tensor:
        patches = self.patch_embedding(pixel_values.to(self.patch_embedding.weight.dtype))
        table = self.position_embedding(torch.arange(self.num_patches, device=patches.device))
        grid = table.unflatten(0, (self.position_embedding_size, -1))
        return patches + self.resize_positional_embeddings(grid, spatial_shapes, max_length=patches.shape[1])


class HunyuanImage3VisionModel(CheckedLoading, Siglip2VisionModel):
    """transformers' SigLIP2 tower, with our loader, so that it too is verified and keeps to `max_memory`."""

    _no_split_modules = ["OffloadableEmbeddings", "Siglip2EncoderLayer"]
    model_plan = ModelPlan(blocks=("encoder.layers",), auxiliary=True)

    def __init__(self, config: Siglip2VisionConfig) -> None:
        super().__init__(config)
        self.embeddings.__class__ = OffloadableEmbeddings
