"""The SenseNova-U1 pipeline."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from diffusers import FlowMatchEulerDiscreteScheduler, SchedulerMixin
from torch import Tensor
from transformers import PreTrainedTokenizerBase, Qwen2Tokenizer

from ...checkpoints.settings import Settings
from ...engine.arguments import Generators, generator_for_each, optional_count, warn
from ...engine.denoising import StepCallback
from ...engine.guidance import Guidance
from ...engine.noise import Noise
from ...engine.output import UnifiedOutput, convert_images
from ...engine.prefix import ModelRunner
from ...engine.request import Request, Task
from ...engine.sampling import Sampler, read_sampling_defaults
from ...engine.sizes import size_with_area
from ...engine.template import Size, Think
from ...engine.text_codec import TextCodec
from ...loading.component import empty_model
from ...memory.forecast import Workload
from ...models.sensenova_u1.config import SenseNovaU1Config
from ...models.sensenova_u1.model import SenseNovaU1Model
from ..family import GuidanceArguments, Traits
from ..loading import FORMAT_VERSION, check_format_version, load_tokenizer
from ..system_prompts import OfficialPrompt
from ..unified import Prompt, UnifiedPipeline
from . import releases
from . import system_prompt as system_prompts
from .diffusion_head import SenseNovaU1Head
from .images import embed_image, resize_input
from .interleaved import Interleaver
from .objective import SenseNovaU1Objective
from .template import SenseNovaU1Template

_INTERLEAVED_TOKENS = 8192
_INTERLEAVED_IMAGES = 10


class SenseNovaU1Pipeline(UnifiedPipeline):
    """SenseNova-U1, U1.5 and U1.6. The arguments after the components are defaults, and are saved.

    Args:
        image_size: The side of the square that the model was trained near, and draws by default.
        system_prompt, interleaved_system_prompt: For images, and for `generate_interleaved`. None: the official one.
        min_question_pixels, min_edit_pixels, max_input_pixels: Bounds on the area of each input picture.
        max_total_input_pixels: Shared between the pictures of an edit.
        vocabulary: All the words that a toy model knows, separated by spaces. Others get a warning.
    """

    model_cpu_offload_seq = "transformer"
    _objective = SenseNovaU1Objective
    _traits = Traits(
        name="SenseNova-U1",
        published_model_type="neo_chat",
        published_prefixes={"transformer": ""},
        unused_prefixes=(),
        think_modes=(False, True),
        thinking_tokens=1024,
        answer_tokens=2048,
        thinks_greedily=True,
        max_images=64,  # beyond it, an edit's share of the pixels falls under the least area
        composites_transparency=True,
        licence_metadata={"license": "apache-2.0"},
        licence_notice="The publisher's licence is Apache-2.0. Check the base model's card for its terms.",
    )

    def __init__(
        self,
        transformer: SenseNovaU1Model,
        tokenizer: PreTrainedTokenizerBase,
        scheduler: SchedulerMixin,
        *,
        num_inference_steps: int = 50,
        guidance_scale: float = 4.0,
        image_guidance_scale: float = 1.0,
        image_size: int = 2048,
        interleaved_height: int = 1152,
        interleaved_width: int = 2048,
        think: bool = False,
        system_prompt: str | None = None,
        interleaved_system_prompt: str | None = None,
        text_sampling: dict | None = None,
        min_question_pixels: int = 256**2,
        min_edit_pixels: int = 512**2,
        max_input_pixels: int = 2048**2,
        max_total_input_pixels: int = 4096**2,
        vocabulary: str | None = None,
        base_model: str | None = None,
        format_version: int = FORMAT_VERSION,
    ) -> None:
        super().__init__()
        check_format_version(format_version)
        self.register_modules(transformer=transformer, tokenizer=tokenizer, scheduler=scheduler)
        self.register_to_config(
            num_inference_steps=num_inference_steps,
            guidance_scale=guidance_scale,
            image_guidance_scale=image_guidance_scale,
            image_size=image_size,
            interleaved_height=interleaved_height,
            interleaved_width=interleaved_width,
            think=think,
            system_prompt=system_prompt,
            interleaved_system_prompt=interleaved_system_prompt,
            text_sampling=text_sampling,
            min_question_pixels=min_question_pixels,
            min_edit_pixels=min_edit_pixels,
            max_input_pixels=max_input_pixels,
            max_total_input_pixels=max_total_input_pixels,
            vocabulary=vocabulary,
            base_model=base_model,
            format_version=FORMAT_VERSION,
        )

    def generate_interleaved(
        self,
        prompt: Prompt,
        image: Any = None,
        *,
        height: int | None = None,
        width: int | None = None,
        num_inference_steps: int | None = None,
        guidance_scale: float | None = None,
        image_guidance_scale: float | None = None,
        negative_prompt: str | None = None,
        guidance_norm: str | None = None,
        guidance_interval: Sequence[float] | None = None,
        timestep_shift: float | None = None,
        think: Think | None = None,
        max_new_tokens: int | None = None,
        max_images: int | None = None,
        system_prompt: str | None = None,
        latents: Tensor | None = None,
        generator: Generators = None,
        output_type: str = "pil",
        callback_on_step_end: StepCallback | None = None,
        callback_on_step_end_tensor_inputs: Sequence[str] = ("latents",),
        streamer: Any = None,
        **sampling: Any,
    ) -> UnifiedOutput:
        """Write text and pictures in one answer. `<image>` in the text marks the place of each picture."""
        with self._call(streamer) as (runner, stream):
            self._check_outputs(output_type, callback_on_step_end_tensor_inputs)
            request = self._read_request(
                Task.INTERLEAVED, prompt, image, think or False, system_prompt, negative_prompt
            )
            generators = generator_for_each(generator, len(request.conversations))
            noise = Noise(latents, *self._latent_format)
            size = self._read_size(request, height, width, noise, pictures=None) or self._default_size(request)
            guidance = GuidanceArguments(guidance_scale, image_guidance_scale, guidance_norm, guidance_interval)
            stream.check_batch(len(request.conversations))
            interleaver = Interleaver(
                denoiser=self._denoiser(request, guidance, num_inference_steps, timestep_shift, callback_on_step_end),
                sampler=Sampler({}, sampling),
                max_new_tokens=optional_count(max_new_tokens, "max_new_tokens", _INTERLEAVED_TOKENS),
                max_images=optional_count(max_images, "max_images", _INTERLEAVED_IMAGES),
                noise=noise,
                stream=stream,
                canvas=self._canvas(runner, size, guidance),
                layout=self._layout(runner, request),
            )
            answers = list(map(interleaver.answer, request.conversations, generators))
            images = convert_images([picture for answer in answers for picture in answer.pictures], output_type)
            return UnifiedOutput(images, [answer.text for answer in answers], [answer.tokens for answer in answers])

    @classmethod
    def _published_models(cls, config: Settings) -> dict[str, Any]:
        return {"transformer": empty_model(SenseNovaU1Model, SenseNovaU1Config.from_published(config))}

    @classmethod
    def _published_settings(cls, folder: Path, config: Settings) -> dict[str, Any]:
        in_folder = system_prompts.read_official(folder, system_prompts.GENERATION)
        return {
            "tokenizer": load_tokenizer(Qwen2Tokenizer, folder),
            "scheduler": FlowMatchEulerDiscreteScheduler(shift=releases.TIMESTEP_SHIFT),
            "system_prompt": system_prompts.read_installed() if in_folder is None else in_folder,
            "interleaved_system_prompt": system_prompts.read_official(folder, system_prompts.INTERLEAVED),
            "text_sampling": read_sampling_defaults(Settings.read(folder / "generation_config.json", optional=True)),
            **releases.checkpoint_defaults(folder),
        }

    @classmethod
    def _downloadable_prompts(cls, folder: Path) -> list[OfficialPrompt]:
        return [system_prompts.GENERATION, system_prompts.INTERLEAVED]

    @property
    def _cell_size(self) -> int:
        return self.transformer.config.cell_size

    @property
    def _latent_format(self) -> tuple[int, int]:
        return 3, 1

    @property
    def _trained_sides(self) -> tuple[int, int]:
        side = self.config.image_size
        if not releases.is_u1_5_or_later(self.transformer.config):
            return side, side
        least, most = releases.U1_5_SIDES
        return min(side, least), max(side, most)

    def _defaults_with(self, file_name: str) -> dict[str, Any]:
        steps = releases.adapter_steps(file_name)
        if steps is None:
            return {}
        shift = self.scheduler.config.get("shift", self.scheduler.config.get("flow_shift"))
        releases.warn_if_adapter_is_misused(file_name, self.transformer.config, shift)
        return releases.few_step_defaults(steps)

    def _workload(self, size: Size) -> Workload:
        branches = 2 if self.config.guidance_scale > 1 else 1
        return Workload(size.height * size.width // self._cell_size**2, branches, self.config.num_inference_steps, 512)

    def _default_size(self, request: Request) -> Size:
        if request.task is Task.INTERLEAVED:
            return Size(self.config.interleaved_height, self.config.interleaved_width)
        return size_with_area(self.config.image_size, request.aspect, self._cell_size)

    def _default_system_prompt(self, task: Task, think: Think) -> str:
        config = self.config
        if task is Task.TEXT:
            return ""
        if task is Task.INTERLEAVED:
            if config.interleaved_system_prompt is not None:
                return config.interleaved_system_prompt
            if config.system_prompt == "":  # a model that is run without system prompts, such as the built-in one
                return ""
            return self._prompt_finder.text_or_fallback(system_prompts.INTERLEAVED)
        if config.system_prompt is not None:
            return config.system_prompt
        return self._installed_system_prompt or self._prompt_finder.text_or_fallback(system_prompts.GENERATION)

    @cached_property
    def _installed_system_prompt(self) -> str | None:
        return system_prompts.read_installed()

    def _system_prompt_origin(self, text: str) -> str:
        return system_prompts.GENERATION.origin_of(text)

    def _check_self_correction(self, think: Think | None) -> None:
        if think:
            raise ValueError("Self-correction was trained without thinking. Use either think or self_correct.")
        if not releases.is_u1_5_or_later(self.transformer.config):
            warn("Only SenseNova-U1.6 was trained to correct its own images, and this checkpoint is older.")

    def _check_request(self, request: Request) -> None:
        if self.config.vocabulary:
            request.warn_outside(self.config.vocabulary)

    def _guidance(self, request: Request, arguments: GuidanceArguments) -> Guidance:
        image_scale = self.config.image_guidance_scale if arguments.image_scale is None else arguments.image_scale
        if request.task is Task.IMAGE and not request.images:
            image_scale = None
            if arguments.image_scale not in (None, 1):
                warn("image_guidance_scale has no effect without an image.")
        return arguments.resolve(self.config.guidance_scale, image_scale, self._cell_size)

    def _layout(self, runner: ModelRunner, request: Request) -> SenseNovaU1Template:
        codec, config = TextCodec(self.tokenizer), self.config
        least, most = config.min_question_pixels, config.max_input_pixels
        # How many pictures share a prompt with each one: a picture of a chat message belongs to one prompt only.
        company = {picture.index: len(c.pictures) for c in request.conversations for picture in c.pictures}
        pictures = []
        for index, image in enumerate(request.images):
            if request.task is not Task.TEXT:
                most = min(config.max_input_pixels, config.max_total_input_pixels // company[index])
                least = min(config.min_edit_pixels, most)
            block = embed_image(runner, resize_input(image, self._cell_size, least, most))
            pictures.append((codec.control("<img>"), block, codec.control("</img>")))
        return SenseNovaU1Template(codec, pictures, request.system, request.think, request.negative_prompt)

    def _canvas(self, runner: ModelRunner, size: Size, arguments: GuidanceArguments) -> SenseNovaU1Head:
        return SenseNovaU1Head(runner, size)
