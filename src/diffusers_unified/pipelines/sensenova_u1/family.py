"""The SenseNova-U1 family."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from diffusers import FlowMatchEulerDiscreteScheduler
from PIL import Image
from transformers import Qwen2Tokenizer

from ...checkpoints.builtin import FIRST_VERSION
from ...checkpoints.settings import Settings
from ...engine.arguments import generator_for_each, optional_count, real_number, warn
from ...engine.decoding import TextDecoder
from ...engine.guidance import Guidance
from ...engine.job import Job
from ...engine.noise import LatentFormat, Noise
from ...engine.params import GenerationParams, Task, Think
from ...engine.prefix import Item
from ...engine.request import InputRules, Request
from ...engine.runner import ModelRunner
from ...engine.sampling import Sampler, read_sampling_defaults
from ...engine.sizes import Size, size_with_area
from ...engine.text_codec import TextCodec
from ...loading.empty import empty_model
from ...loading.source import ModelSource, PublishedSource
from ...lora.builtin_version import builtin_version
from ...lora.modules import base_model
from ...models.sensenova_u1.config import SenseNovaU1Config
from ...models.sensenova_u1.model import SenseNovaU1Model
from ..components import load_tokenizer
from ..family import Arguments, CardInfo
from ..objective import Memoize, recompute
from ..state import state_of
from ..system_prompts import OfficialPrompt
from ..unified_family import UnifiedFamily
from . import releases, single_file, system_prompt
from .diffusion_head import SenseNovaU1Head
from .images import embed_image, fit_area, resize_input
from .interleaved import AnswerSpec, InterleavedJob
from .objective import SenseNovaU1Objective
from .pipeline import SenseNovaU1Pipeline
from .template import SenseNovaU1Template

_TOY_ASPECT = 2  # of the longest input images in its training
_INTERLEAVED_TOKENS = 8192
_INTERLEAVED_IMAGES = 10
_SELF_CORRECTION_ATTEMPTS = 5  # as in the publisher's ComfyUI workflow


class SenseNovaU1Family(UnifiedFamily):
    name = "SenseNova-U1"
    tasks = frozenset(Task)
    pipeline_class = SenseNovaU1Pipeline
    objective_class = SenseNovaU1Objective
    single_file = single_file.LAYOUT
    # With more images, an edit's share of the pixels falls under the least area.
    inputs = InputRules(think_modes=(False, True), max_images=64)
    thinks_greedily = True
    predicts_clean_image = True
    card = CardInfo(
        licence_metadata={"license": "apache-2.0"},
        licence_notice="The publisher's licence is Apache-2.0. Check the base model's card for its terms.",
    )

    @classmethod
    def published_models(cls, config: Settings) -> Arguments:
        return {"transformer": empty_model(SenseNovaU1Model, SenseNovaU1Config.from_published(config))}

    @classmethod
    def published_settings(cls, folder: Path, config: Settings) -> Arguments:
        generation = Settings.read(folder / "generation_config.json", optional=True)
        prompt_in_folder = system_prompt.read_official(folder, system_prompt.GENERATION)
        return {
            "tokenizer": load_tokenizer(Qwen2Tokenizer, folder),
            "scheduler": FlowMatchEulerDiscreteScheduler(shift=releases.TIMESTEP_SHIFT),
            "system_prompt": system_prompt.read_installed() if prompt_in_folder is None else prompt_in_folder,
            "interleaved_system_prompt": system_prompt.read_official(folder, system_prompt.INTERLEAVED),
            "text_sampling": read_sampling_defaults(generation),
            **releases.checkpoint_defaults(folder),
        }

    @classmethod
    def downloadable_prompts(cls, source: ModelSource) -> list[OfficialPrompt]:
        return [system_prompt.GENERATION, system_prompt.INTERLEAVED] if isinstance(source, PublishedSource) else []

    @property
    def cell_size(self) -> int:
        return self.pipeline.transformer.config.cell_size

    @property
    def latent_format(self) -> LatentFormat:
        return LatentFormat(channels=3, downscale=1)

    @property
    def trained_sides(self) -> tuple[int, int]:
        side = self.pipeline.config.image_size
        if not releases.is_u1_5_or_later(self.pipeline.transformer.config):
            return side, side
        least, most = releases.U1_5_SIDES
        return min(side, least), max(side, most)

    def adapter_defaults(self, file_name: str) -> dict[str, float]:
        steps = releases.adapter_steps(file_name)
        if steps is None:
            return {}
        scheduler = self.pipeline.scheduler.config
        shift = scheduler.get("shift", scheduler.get("flow_shift"))
        releases.warn_if_adapter_is_misused(file_name, self.pipeline.transformer.config, shift)
        return releases.few_step_defaults(steps)

    def default_system_prompt(self, task: Task, think: Think) -> str:
        config = self.pipeline.config
        finder = state_of(self.pipeline).prompt_finder
        if task is Task.TEXT:
            return ""
        if task is Task.INTERLEAVED:
            if config.interleaved_system_prompt is not None:
                return config.interleaved_system_prompt
            if config.system_prompt == "":  # a model that is run without system prompts, such as the built-in one
                return ""
            return finder.text_or_fallback(system_prompt.INTERLEAVED)
        if config.system_prompt is not None:
            return config.system_prompt
        return system_prompt.read_installed() or finder.text_or_fallback(system_prompt.GENERATION)

    def system_prompt_origin(self, text: str) -> str:
        return system_prompt.GENERATION.origin_of(text)

    def check_request(self, request: Request) -> None:
        if self.pipeline.config.vocabulary:
            request.warn_outside(self.pipeline.config.vocabulary)
        if self._squeezes_inputs and any(max(image.size) > _TOY_ASPECT * min(image.size) for image in request.images):
            warn(
                f"This toy model misreads an image whose long side is over {_TOY_ASPECT} times its short side, so "
                "expect nonsense. Crop the image."
            )

    @property
    def _squeezes_inputs(self) -> bool:
        """The toy reads every input scaled to a square, as it was trained to. Its first version was not."""
        version = builtin_version(base_model(self.pipeline.transformer))
        return bool(self.pipeline.config.vocabulary) and version != FIRST_VERSION

    def size_for(self, request: Request) -> Size | None:
        if request.task is Task.INTERLEAVED:
            return self._interleaved_size
        if self._squeezes_inputs and request.aspect != 1:
            side = self.pipeline.config.image_size
            warn(f"This toy model generates only square images, so it redraws the input at {side} x {side}.")
            return Size(side, side)
        return super().size_for(request)

    @property
    def _interleaved_size(self) -> Size:
        return Size(self.pipeline.config.interleaved_height, self.pipeline.config.interleaved_width)

    def guidance(self, params: GenerationParams, request: Request) -> Guidance:
        image_scale = params.image_guidance_scale
        if request.task is Task.IMAGE and not request.images:
            if image_scale not in (None, 1):
                warn("image_guidance_scale has no effect without an image.")
            image_scale = None
        elif image_scale is None:
            image_scale = self.pipeline.config.image_guidance_scale
        return Guidance.from_params(params, self.resolve_guidance_scale(params), image_scale, self.cell_size)

    def template(self, runner: ModelRunner, request: Request, memoize: Memoize = recompute) -> SenseNovaU1Template:
        codec = TextCodec(self.pipeline.tokenizer)
        bounds = self._area_bounds(request)

        def embed(indexes: Sequence[int]) -> list[list[Item]]:
            embedded: list[list[Item]] = []
            for index in indexes:
                image = request.images[index]
                if self._squeezes_inputs:
                    side = self.pipeline.config.image_size
                    image = image.resize((side, side), Image.Resampling.BICUBIC)
                tokens = embed_image(runner, resize_input(image, self.cell_size, *bounds[index]))
                embedded.append([codec.control("<img>"), tokens, codec.control("</img>")])
            return embedded

        images = runner.embed_images(request.images, bounds, embed)
        return SenseNovaU1Template(codec, images, request.system, request.think, request.negative_prompt)

    @property
    def head_width(self) -> int:
        return 2 * self.pipeline.transformer.config.head_hidden_size  # before and after the activation

    def input_image_tokens(self, request: Request) -> list[int]:
        counts = []
        for image, bounds in zip(request.images, self._area_bounds(request), strict=True):
            size = fit_area(Size(image.height, image.width), self.cell_size, *bounds)
            counts.append(size.height * size.width // self.cell_size**2)
        return counts

    def _area_bounds(self, request: Request) -> list[tuple[int, int]]:
        """The least and the most pixels of each input image. The images of one edit share a total."""
        config = self.pipeline.config
        if request.task is Task.TEXT:
            return [(config.min_question_pixels, config.max_input_pixels)] * len(request.images)
        images_in_its_prompt: dict[int, int] = {}
        for conversation in request.conversations:
            for reference in conversation.images:
                images_in_its_prompt[reference.index] = len(conversation.images)
        bounds = []
        for index in range(len(request.images)):
            most = min(config.max_input_pixels, config.max_total_input_pixels // images_in_its_prompt[index])
            bounds.append((min(config.min_edit_pixels, most), most))
        return bounds

    def diffusion_head(self, runner: ModelRunner, params: GenerationParams) -> SenseNovaU1Head:
        if params.t_eps is None:
            return SenseNovaU1Head(runner.model)
        return SenseNovaU1Head(runner.model, real_number(params.t_eps, "t_eps", 0, 1))

    def create_job(self, params: GenerationParams) -> Job:
        if params.self_correct:
            return self._self_correction_job(params)
        if params.task is not Task.INTERLEAVED:
            return super().create_job(params)
        request = self.read_request(params)
        noise = Noise(params.latents, self.latent_format)
        size = self.read_size(params, request, noise, image_count=None) or self._interleaved_size
        generators = generator_for_each(params.generator, len(request.conversations))
        specs = []
        for conversation, generator in zip(request.conversations, generators, strict=True):
            specs.append(AnswerSpec(conversation, generator, size))
        max_images = optional_count(params.max_images, "max_images", _INTERLEAVED_IMAGES)
        return self._interleaved_job(params, request, specs, noise, max_images)

    def _self_correction_job(self, params: GenerationParams) -> InterleavedJob:
        """U1.6's self-correction is interleaving, with the system prompt for images and without thinking."""
        if params.think:
            raise ValueError("Self-correction was trained without thinking. Use either think or self_correct.")
        if params.starts_from_image:
            raise ValueError("Self-correction redraws the whole image. Remove it, or `strength` and `mask_image`.")
        if not releases.is_u1_5_or_later(self.pipeline.transformer.config):
            warn("Only SenseNova-U1.6 was trained to correct its own images, and this checkpoint is older.")
        request = replace(self.read_request(replace(params, think=False)), task=Task.INTERLEAVED)
        copies = optional_count(params.num_images_per_prompt, "num_images_per_prompt", 1)
        generators = generator_for_each(params.generator, copies * len(request.conversations))
        if len(generators) > 1 and params.latents is not None:
            raise ValueError("With self_correct, `latents` has a row for each attempt at one image. Ask for one.")

        noise = Noise(params.latents, self.latent_format)
        sizes = [self._self_correction_size(params, single, noise) for single in request.each()]
        specs = []
        for index, generator in enumerate(generators):
            specs.append(AnswerSpec(request.conversations[index // copies], generator, sizes[index // copies]))
        return self._interleaved_job(params, request, specs, noise, _SELF_CORRECTION_ATTEMPTS)

    def _self_correction_size(self, params: GenerationParams, request: Request, noise: Noise) -> Size:
        """By default that of interleaving. An edit has the same area, in the shape of its first input."""
        default = self._interleaved_size
        if request.images and params.height is None and params.width is None and noise.size is None:
            return size_with_area(math.isqrt(default.height * default.width), request.aspect, self.cell_size)
        return self.read_size(params, request, noise, image_count=None) or default

    def _interleaved_job(
        self, params: GenerationParams, request: Request, specs: list[AnswerSpec], noise: Noise, max_images: int
    ) -> InterleavedJob:
        runner = self.runner()
        max_new_tokens = optional_count(params.max_new_tokens, "max_new_tokens", _INTERLEAVED_TOKENS)
        job = InterleavedJob(
            specs,
            partial(self.template, runner, request),
            TextDecoder(runner, Sampler({}, params.sampling), max_new_tokens),
            self.denoiser(runner, params, request),
            self.diffusion_head(runner, params),
            noise,
            max_images=max_images,
            keeps_last_image=params.self_correct,
            output_type=params.output_type,
        )
        self.admit(job, request, [specs[0].size], max_new_tokens, job.denoiser)  # it makes one image at a time
        return job
