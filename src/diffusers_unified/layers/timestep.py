"""The embedding of a scalar such as the time."""

from diffusers.models.embeddings import get_timestep_embedding
from torch import Tensor, nn

from .matmul import Linear

_SINUSOIDS = 256


class TimestepEmbedder(nn.Module):
    def __init__(self, width: int, activation: nn.Module) -> None:
        super().__init__()
        self.mlp = nn.Sequential(Linear(_SINUSOIDS, width), activation, Linear(width, width))

    def forward(self, values: Tensor) -> Tensor:
        """(n,) -> (n, width)"""
        sinusoids = get_timestep_embedding(values, _SINUSOIDS, flip_sin_to_cos=True, downscale_freq_shift=0)
        return self.mlp(sinusoids.to(next(self.parameters()).dtype))
