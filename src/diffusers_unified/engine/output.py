"""What a pipeline returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from diffusers.utils import BaseOutput
from PIL import Image
from torch import Tensor

from .repainting import StartImage

OUTPUT_TYPES = ("pil", "np", "pt", "latent")

Images = list[Image.Image] | np.ndarray | list[np.ndarray] | Tensor | list[Tensor]


@dataclass
class UnifiedOutput(BaseOutput):
    """The result of calling a pipeline, of `generate_text` and of `generate_interleaved`.

    Attributes:
        images: In the order of the prompts. A list of PIL images; for `output_type` "np" an (n, height, width, 3)
            array and for "pt" an (n, 3, height, width) tensor, both in [0, 1], or a list if the sizes differ.
            For "latent", the latents before decoding.
        texts: The answer or the thought for each prompt; "" without one. If thoughts are sampled, each image has one.
        token_ids: The tokens of each text.

    Examples:
        >>> output = pipe("a red circle", think=True)
        >>> image, thought = output.images[0], output.texts[0]
    """

    images: Any  # one of `Images`, as `output_type` decides; a union would make every caller narrow it
    texts: list[str]
    token_ids: list[list[int]]


def convert_images(denoised: Sequence[Tensor], output_type: str, starts: Sequence[StartImage] = ()) -> Images:
    """Each entry of `denoised` is (3, height, width), nominally in [-1, 1], or for "latent" an image's latents."""
    if not all(image.isfinite().all() for image in denoised):
        raise not_finite("image")
    images = list(denoised)
    if output_type != "latent":
        images = [(image.float() / 2 + 0.5).clamp(0, 1) for image in images]
        for index, start in enumerate(starts):
            images[index] = start.paste(images[index])
    one_size = len({image.shape for image in images}) == 1
    if output_type in ("pt", "latent"):
        return torch.stack(images) if one_size else images
    arrays = [image.permute(1, 2, 0).cpu().numpy() for image in images]
    if output_type == "np":
        return np.stack(arrays) if one_size else arrays
    return [Image.fromarray((array * 255).round().astype(np.uint8)) for array in arrays]


def not_finite(what: str) -> FloatingPointError:
    return FloatingPointError(
        f"The model gave NaN or infinity in the {what}. float16 can overflow: load it with dtype=torch.bfloat16 or "
        "float32. Otherwise check the adapters and the checkpoint."
    )
