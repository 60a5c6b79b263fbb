"""Image to image and inpainting: denoise from an input image, and keep what a mask protects."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import adaptive_max_pool2d, interpolate

from .arguments import warn, whole_number
from .image_input import to_tensor
from .limits import check_pixels
from .sizes import Size

ImageEncoder = Callable[[Image.Image], Tensor]  # to clean latents, (1, channels, height, width)


@dataclass(frozen=True, eq=False)
class StartImage:
    """The input that one prompt starts from. With a mask, both have the size of the result."""

    image: Image.Image
    mask: Image.Image | None = None

    @classmethod
    def masked(cls, image: Image.Image, mask: Image.Image, height: int | None, width: int | None) -> "StartImage":
        """The result has the size that is asked for, on the token grid or not, and by default the image's."""
        if mask.size != image.size and mask.size == (image.height, image.width):
            warn("`mask_image` has the image's width as its height, and is stretched. If it is turned, set it upright.")
        size = _result_size(image, height, width)
        check_pixels(size.width, size.height)
        # Unlike smoother filters, this one spreads no grey into what was black.
        return cls(_resize(image, size), mask.resize((size.width, size.height), Image.Resampling.BOX))

    def mask_tensor(self) -> Tensor:
        """(1, height, width) in [0, 1], on the CPU"""
        return torch.from_numpy(np.array(self.mask))[None] / 255

    def paste(self, generated: Tensor) -> Tensor:
        """The input, with `generated` where the mask is white. Both are (3, height, width) in [0, 1]."""
        if self.mask is None:
            return generated
        original = to_tensor(self.image).to(generated.device)
        if generated.shape != original.shape:
            generated = interpolate(generated[None], original.shape[1:], mode="bicubic", antialias=True)[0].clamp(0, 1)
        return torch.lerp(original, generated, self.mask_tensor().to(generated.device))


@dataclass(frozen=True)
class StartLatents:
    """The inputs of a batch of images."""

    clean: Tensor  # (images, channels, height, width)
    repainted: Tensor | None  # (images, 1, height, width) of booleans. None means everywhere.

    @classmethod
    def encode(cls, starts: Sequence[StartImage], size: Size, encoder: ImageEncoder) -> "StartLatents":
        encoded = {start: encoder(_resize(start.image, size)) for start in dict.fromkeys(starts)}
        clean = torch.cat([encoded[start] for start in starts])
        if starts[0].mask is None:
            return cls(clean, None)
        # A position is denoised if any of its pixels is not black. `paste` then mixes in the greys.
        masks = [adaptive_max_pool2d(start.mask_tensor(), clean.shape[2:]) > 0 for start in starts]
        return cls(clean, torch.stack(masks).to(clean.device))

    def with_noise(self, noise: Tensor, sigma: float) -> Tensor:
        return torch.lerp(self.clean, noise, sigma)

    def restore_unmasked(self, latents: Tensor, noise: Tensor, sigma: float) -> Tensor:
        """After each step, so that the model paints something that fits what stays."""
        if self.repainted is None:
            return latents
        return torch.where(self.repainted, latents, self.with_noise(noise, sigma))


def _result_size(image: Image.Image, height: int | None, width: int | None) -> Size:
    if height is not None:
        height = whole_number(height, "height")
    if width is not None:
        width = whole_number(width, "width")
    if height is None:
        height = image.height if width is None else max(1, round(width * image.height / image.width))
    if width is None:
        width = max(1, round(height * image.width / image.height))
    return Size(height, width)


def _resize(image: Image.Image, size: Size) -> Image.Image:
    return image.resize((size.width, size.height), Image.Resampling.LANCZOS)
