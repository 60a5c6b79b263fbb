"""U1.6's self-correction: interleaving with the system prompt for images, of which the last image is the result."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ..engine.output import UnifiedOutput

MAX_ATTEMPTS = 5  # as in the publisher's ComfyUI workflow


def keep_last_images(answers: Sequence[UnifiedOutput], output_type: str) -> UnifiedOutput:
    """Each answer is that of `generate_interleaved` to one prompt."""
    for answer in answers:
        if len(answer.images) == 0:
            raise ValueError(
                f"The model answered without an image: {answer.texts[0]!r:.200}. Self-correction needs "
                "SenseNova-U1.6 and a prompt that asks for an image. Otherwise leave it out."
            )
    images: Any = [answer.images[-1] for answer in answers]
    if output_type != "pil" and len({image.shape for image in images}) == 1:
        stack: Callable[..., Any] = torch.stack if output_type == "pt" else np.stack
        images = stack(images)
    texts = [answer.texts[0] for answer in answers]
    return UnifiedOutput(images, texts, [answer.token_ids[0] for answer in answers])
