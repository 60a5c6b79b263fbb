"""What a pipeline returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from diffusers.utils import BaseOutput
from PIL import Image
from torch import Tensor

OUTPUT_TYPES = ("pil", "np", "pt")


@dataclass
class UnifiedOutput(BaseOutput):
    """
    Attributes:
        images: In the order of the prompts. A list of PIL images; for `output_type` "np" an (n, height, width, 3)
            array and for "pt" an (n, 3, height, width) tensor, both in [0, 1], or a list if the sizes differ.
        texts: The answer or the thought for each prompt; "" without one. Thoughts that are sampled are one a picture.
        token_ids: The tokens of each text.
    """

    images: Any
    texts: list[str]
    token_ids: list[list[int]]


def convert_images(pictures: Sequence[Tensor], output_type: str) -> Any:
    """Each picture is (3, height, width), nominally in [-1, 1]."""
    if not all(picture.isfinite().all() for picture in pictures):
        raise not_finite("picture")
    pictures = [(picture.float() / 2 + 0.5).clamp(0, 1) for picture in pictures]
    one_size = len({picture.shape for picture in pictures}) == 1
    if output_type == "pt":
        return torch.stack(pictures) if one_size else pictures
    arrays = [picture.permute(1, 2, 0).cpu().numpy() for picture in pictures]
    if output_type == "np":
        return np.stack(arrays) if one_size else arrays
    return [Image.fromarray((array * 255).round().astype(np.uint8)) for array in arrays]


def not_finite(what: str) -> FloatingPointError:
    return FloatingPointError(
        f"The model gave NaN or infinity in the {what}. float16 can overflow: load it with dtype=torch.bfloat16 or "
        "float32. Otherwise check the adapters and the checkpoint."
    )
