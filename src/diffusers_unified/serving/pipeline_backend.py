"""Serve a pipeline."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from typing import cast

from diffusers import DiffusionPipeline
from PIL import Image

from ..engine.arguments import warn
from ..engine.foreign_arguments import refuse_foreign_arguments
from ..engine.job import Job
from ..engine.params import GenerationParams, Task
from ..memory.streaming import streaming_stats
from ..pipelines.registry import family_of
from ..pipelines.room import room_for_jobs
from ..pipelines.unified_family import UnifiedFamily
from .backend import Backend, NamedAdapter, images_in_messages, texts_of
from .errors import over_limit
from .options import Limits
from .partial_images import PartialImages
from .updates import Report


class PipelineBackend(Backend):
    def __init__(
        self, pipeline: DiffusionPipeline, name: str, adapters: Mapping[str, NamedAdapter], limits: Limits
    ) -> None:
        super().__init__(name, adapters, limits)
        self.pipeline = pipeline
        self.family = family_of(pipeline)
        self.model = pipeline.transformer
        self.shares_passes = isinstance(self.family, UnifiedFamily)
        # Each call of a tokenizer sets its padding and truncation. Counting tokens must not undo FLUX.1's meanwhile.
        self.tokenizer = pipeline.tokenizer if self.shares_passes else deepcopy(pipeline.tokenizer)
        pipeline.set_progress_bar_config(disable=True)
        if isinstance(self.family, UnifiedFamily):
            for task in self.family.tasks:
                self.family.default_system_prompt(task, False)  # it may download, which no request may cause

    def complete(self, params: GenerationParams) -> GenerationParams:
        if not self.family.supports(params.task):
            wanted = "text" if params.task is Task.TEXT else "text and images in one answer"
            raise ValueError(
                f'This {self.family.name} cannot give {wanted}. Use other `modalities`, such as ["image"].'
            )
        if params.task is not Task.TEXT:
            params = self._with_image_defaults(params)
        if isinstance(self.family, UnifiedFamily):
            params = replace(params, sampling=refuse_foreign_arguments(params.sampling))
            return self._with_token_limit(self.family, params)
        return _without_chat(params)

    def _with_image_defaults(self, params: GenerationParams) -> GenerationParams:
        limits = self.limits
        height, width = self.family.default_size
        if params.height is None and height * width > limits.pixels:
            raise over_limit(f"The default size has {height * width:,} pixels", limits.pixels, "size", "--max-pixels")
        defaults = self.family.call_defaults(params) if isinstance(self.family, UnifiedFamily) else self.family.defaults
        if params.num_inference_steps is None and defaults["num_inference_steps"] > limits.steps:
            return replace(params, num_inference_steps=limits.steps)
        return params

    def _with_token_limit(self, family: UnifiedFamily, params: GenerationParams) -> GenerationParams:
        thinks = family.defaults["think"] if params.think is None else params.think
        if params.task is Task.TEXT:
            default = family.answer_tokens
        elif params.task is Task.INTERLEAVED or params.self_correct:
            default = self.limits.new_tokens
        elif thinks:
            default = family.thinking_tokens
        else:
            return params
        return replace(params, max_new_tokens=params.max_new_tokens or min(default, self.limits.new_tokens))

    def create_job(self, params: GenerationParams, report: Report, partial_images: int = 0) -> Job:
        if partial_images:
            width = params.width or self.family.default_size.width
            params = replace(params, callback_on_step_end=PartialImages(partial_images, width, report))
        return self.family.create_job(params)

    def activation_room(self) -> int:
        return room_for_jobs(self.pipeline)

    def bytes_read(self) -> int:
        return streaming_stats(self.pipeline).bytes_read


def _without_chat(params: GenerationParams) -> GenerationParams:
    """For a model that reads a plain text."""
    *earlier, last = texts_of(params)
    if earlier:
        warn("This model reads no conversation, so only the last message is used.")
    images = params.image or cast(list[Image.Image], images_in_messages(params))
    return replace(params, prompt=last, image=images)
