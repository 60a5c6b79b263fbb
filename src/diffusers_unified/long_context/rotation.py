"""A transformers model's rotary embedding, at positions of our choosing."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

# Models in which every layer of a kind rotates alike, and nothing else reads positions.
# True: neighbouring channels are a pair.
INTERLEAVED = {
    "gemma3_text": False,
    "gemma4_text": False,
    "glm": True,
    "glm4": True,
    "glm4_moe": False,
    "granite": False,
    "granitemoe": False,
    "granitemoeshared": False,
    "lfm2": False,
    "lfm2_moe": False,
    "llama": False,
    "mistral": False,
    "mixtral": False,
    "olmo3": False,
    "phi3": False,
    "qwen2": False,
    "qwen2_moe": False,
    "qwen3": False,
    "qwen3_5_moe_text": False,
    "qwen3_5_text": False,
    "qwen3_moe": False,
    "qwen3_next": False,
}


@dataclass(frozen=True)
class Rotation:
    frequencies: Tensor
    interleaved: bool
    span: int  # no key is this far from its query, or further
    size: int  # positions are below this
    _tables: dict[tuple[torch.device, torch.dtype], tuple[Tensor, Tensor]] = field(default_factory=dict)

    def __call__(self, heads: Tensor, positions: int | slice | Tensor) -> Tensor:
        """Rotate (heads, tokens, head size). Channels past the rotary ones stay as they are."""
        cos_table, sin_table = self._table(heads.device, heads.dtype)
        cos = cos_table[positions]
        signed_sin = sin_table[positions]
        width = cos.shape[-1]
        rotary = heads[..., :width]
        if self.interleaved:
            partners = rotary.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
        else:
            partners = rotary.roll(width // 2, -1)
        rotated = (rotary * cos).addcmul_(partners, signed_sin)
        if width == heads.shape[-1]:
            return rotated
        return torch.cat([rotated, heads[..., width:]], dim=-1)

    def _table(self, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        if (device, dtype) not in self._tables:
            half = torch.arange(self.size, device=device)[:, None] * self.frequencies.to(device, torch.float32)
            angles = torch.stack([-half, half], dim=2 if self.interleaved else 1).flatten(1)
            self._tables[device, dtype] = angles.cos().to(dtype), angles.sin().to(dtype)
        return self._tables[device, dtype]
