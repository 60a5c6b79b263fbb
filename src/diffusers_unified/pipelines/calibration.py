"""Run a pipeline on a few prompts, for a format that needs to know its activations."""

import warnings

import torch
from diffusers import DiffusionPipeline
from torch import Tensor

from ..quantization.calibration import IMAGE_PROMPTS, record_activation_scales
from ..quantization.config import QuantizationConfig
from .registry import family_of

_STEPS = 4


def calibrate_pipeline(pipeline: DiffusionPipeline, config: QuantizationConfig) -> dict[str, Tensor]:
    """The prompts go through as one batch, so that streamed weights are read once a step."""
    prompts = list(config.calibration_prompts or IMAGE_PROMPTS)
    arguments = family_of(pipeline).calibration_arguments()
    pipeline.set_progress_bar_config(desc="Calibrating", delay=2)
    with (
        record_activation_scales(pipeline.transformer, config, "transformer") as activation_scales,
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore", UserWarning)  # they are about images that nobody will see
        pipeline(prompts, num_inference_steps=_STEPS, generator=torch.Generator().manual_seed(0), **arguments)
    return activation_scales
