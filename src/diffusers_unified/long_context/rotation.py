"""A transformers model's rotary embedding, at positions of our choosing."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

# Models in which every layer rotates alike and nothing else reads positions. True: neighbouring channels are a pair.
INTERLEAVED = dict.fromkeys(("glm", "glm4"), True) | dict.fromkeys(
    (
        *("llama", "mistral", "mixtral", "phi3", "glm4_moe"),
        *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "granite", "granitemoe", "granitemoeshared"),
    ),
    False,
)


@dataclass(frozen=True)
class Rotation:
    frequencies: Tensor
    interleaved: bool
    span: int  # no key is this far from its query, or further
    size: int  # positions are below this
    _tables: dict[Any, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def __call__(self, heads: Tensor, positions: int | slice | Tensor) -> Tensor:
        """Rotate (heads, tokens, head size). Channels past the rotary ones stay as they are."""
        cos, signed_sin = (table[positions] for table in self._table(heads.device, heads.dtype))
        width = cos.shape[-1]
        turning = heads[..., :width]
        partners = (
            turning.unflatten(-1, (-1, 2)).flip(-1).flatten(-2) if self.interleaved else turning.roll(width // 2, -1)
        )
        turned = (turning * cos).addcmul_(partners, signed_sin)
        return turned if width == heads.shape[-1] else torch.cat([turned, heads[..., width:]], dim=-1)

    def _table(self, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        if (device, dtype) not in self._tables:
            half = torch.arange(self.size, device=device)[:, None] * self.frequencies.to(device, torch.float32)
            angles = torch.stack([-half, half], dim=2 if self.interleaved else 1).flatten(1)
            self._tables[device, dtype] = angles.cos().to(dtype), angles.sin().to(dtype)
        return self._tables[device, dtype]
