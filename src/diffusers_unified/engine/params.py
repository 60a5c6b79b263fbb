"""The arguments of one call, as the caller gave them."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import Enum
from typing import Any, Literal

import numpy as np
from diffusers import DiffusionPipeline
from PIL import Image
from torch import Tensor

from .arguments import Generators

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Messages | Sequence[str | Messages]
ImageSource = str | os.PathLike[str] | Image.Image | np.ndarray | Tensor
ImageInput = ImageSource | Sequence[ImageSource] | Sequence[Sequence[ImageSource]] | None
Levels = Sequence[float] | np.ndarray | Tensor  # of noise, one for each step
Think = bool | Literal["recaption"]
StepCallback = Callable[[DiffusionPipeline, int, Tensor, dict[str, Tensor]], dict[str, Tensor] | None]


class Task(Enum):
    IMAGE = "image"  # generating or editing
    TEXT = "text"
    INTERLEAVED = "interleaved"


@dataclass(frozen=True, kw_only=True)
class GenerationParams:
    """`UnifiedPipeline.__call__` describes each. None means the checkpoint's default, which the family fills in."""

    task: Task = Task.IMAGE
    prompt: Prompt
    image: ImageInput = None
    system_prompt: str | None = None
    generator: Generators = None
    attention_kwargs: Mapping[str, float] | None = None
    adapters: Mapping[str, float] | None = None  # just these loaded ones, at these strengths; None for the active ones

    # For images
    height: int | None = None
    width: int | None = None
    num_inference_steps: int | None = None
    sigmas: Levels | None = None
    timesteps: Levels | None = None
    guidance_scale: float | None = None
    image_guidance_scale: float | None = None
    negative_prompt: str | Sequence[str] | None = None
    guidance_norm: str | None = None
    guidance_interval: Sequence[float] | None = None
    timestep_shift: float | None = None
    t_eps: float | None = None
    num_images_per_prompt: int | None = None
    self_correct: bool = False
    max_images: int | None = None
    strength: float | None = None
    mask_image: ImageInput = None
    edit: bool | None = None
    latents: Tensor | None = None
    output_type: str = "pil"
    callback_on_step_end: StepCallback | None = None
    callback_on_step_end_tensor_inputs: Sequence[str] = ("latents",)

    # For texts and thoughts
    think: Think | None = None
    max_new_tokens: int | None = None
    sampling: Mapping[str, float | None] = field(default_factory=dict)

    @property
    def starts_from_image(self) -> bool:
        return self.strength is not None or self.mask_image is not None

    def as_keywords(self) -> dict[str, Any]:
        """The keyword arguments of the call."""
        keywords = {entry.name: getattr(self, entry.name) for entry in fields(self)}
        del keywords["task"], keywords["sampling"], keywords["adapters"]
        return {**keywords, **self.sampling}
