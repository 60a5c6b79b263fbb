"""Run a pipeline on a few prompts, for a format that needs to know its activations."""

import warnings
from typing import Any

import torch
from torch import Tensor

from ..quantization.calibration import IMAGE_PROMPTS, watched
from ..quantization.config import QuantizationConfig

_STEPS = 4
_LARGEST_SIDE = 512


def calibrate_pipeline(pipeline: Any, config: QuantizationConfig) -> dict[str, Tensor]:
    """The prompts go through as one batch, so that streamed weights are read once a step."""
    prompts, side = list(config.calibration_prompts or IMAGE_PROMPTS), min(pipeline.config.image_size, _LARGEST_SIDE)
    options = {"height": side, "width": side} | ({"think": False} if pipeline.config.get("think") else {})
    options |= getattr(pipeline, "_calibration_options", {})
    pipeline.set_progress_bar_config(desc="Calibrating", delay=2)
    with watched(pipeline.transformer, config, "transformer") as activation_scales, warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # they are about pictures that nobody will see
        generator = torch.Generator().manual_seed(0)
        pipeline(prompts, num_inference_steps=_STEPS, generator=generator, **options)
    return activation_scales
