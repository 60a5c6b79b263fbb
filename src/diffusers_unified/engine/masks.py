"""Whatever users hold as a mask becomes an 8-bit grey image, in which white is repainted and black is kept."""

import numpy as np
from PIL import Image, ImageChops
from torch import Tensor

from .arguments import warn
from .image_input import as_image_list, open_image, to_8_bit_grey

_CHANNEL_COUNTS = (1, 3, 4)


def load_masks(given: object, prompts: int) -> list[Image.Image]:
    """A mask for each prompt, from one for all of them or a list."""
    sources = as_image_list(given)
    if isinstance(given, np.ndarray | Tensor) and given.ndim == 3:
        is_batch = len(given) == prompts and given.shape[2] not in _CHANNEL_COUNTS
        sources = list(given) if is_batch else sources
    if len(sources) not in (1, prompts):
        raise ValueError(f"`mask_image` has {len(sources)} masks for {prompts} prompt(s). Give one, or one for each.")
    return [_load_mask(source) for source in sources] * (prompts // len(sources))


def _load_mask(source: object) -> Image.Image:
    if isinstance(source, list | tuple) and len(source) == 1:  # nested as `image` is
        source = source[0]
    mask = _to_grey(open_image(source, "`mask_image`"))
    brightest = np.asarray(mask).max()
    if brightest == 1:  # integers that are 0 or 1, as segmentation gives them
        return mask.point(lambda value: 255 * value)
    if brightest < 128:
        warn("`mask_image` has no white, so little or nothing is repainted. Mark the region in white, on black.")
    return mask


def _to_grey(image: Image.Image) -> Image.Image:
    """What is transparent counts as black."""
    image = to_8_bit_grey(image)
    if not image.has_transparency_data:
        return image.convert("L")
    image = image.convert("LA" if image.mode == "La" else image.mode).convert("RGBA")
    pixels = np.asarray(image)
    alpha = pixels[..., 3]
    visible_colours = pixels[alpha > 0, :3]
    if alpha.min() < 255 and np.ptp(visible_colours, axis=1).any():
        raise ValueError(
            "`mask_image` has both colour and transparency, so it is unclear what to repaint. Paint it white on "
            "black. In Python, mask.getchannel('A') marks its opaque part, and ImageOps.invert of that the rest."
        )
    return ImageChops.multiply(image.convert("L"), image.getchannel("A"))
