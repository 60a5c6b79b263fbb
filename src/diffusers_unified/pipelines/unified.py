"""The pipeline that every family shares: each task as a recipe of prefill, decode and denoise."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch
from diffusers import DiffusionPipeline
from torch import Tensor

from ..engine.arguments import Generators, generator_for_each, one_of, optional_count, warn
from ..engine.conversation import Messages, check_text, parse_prompts, split_batch
from ..engine.decoding import TextStream, text_stream, write
from ..engine.denoising import Denoiser, StepCallback
from ..engine.image_input import as_image_list, load_image
from ..engine.image_job import Subject, choose_sizes, draw
from ..engine.noise import Noise
from ..engine.output import OUTPUT_TYPES, UnifiedOutput, convert_images
from ..engine.prefix import ModelRunner
from ..engine.request import Request, Task
from ..engine.sampling import Sampler
from ..engine.schedule import Schedule
from ..engine.sizes import requested_size, size_with_area, warn_if_untrained
from ..engine.step_cache import StepCaching
from ..engine.template import Branch, Size, Think
from ..layers.sharding_plan import ShardingPlan
from ..lora.mixin import LoraMixin
from ..memory.streaming import exclusive
from ..parallel.config import ParallelConfig
from ..parallel.ranks import ranks_of
from ..parallel.sharding import shard_unified
from ..registration import LIBRARY
from . import loading, saving
from .family import Family, GuidanceArguments
from .offloading import OffloadingChecks
from .self_correction import MAX_ATTEMPTS, keep_last_images
from .system_prompts import PromptFinder

Prompt = str | Messages | Sequence[str | Messages]


class UnifiedPipeline(OffloadingChecks, DiffusionPipeline, LoraMixin, StepCaching, Family):
    """Draws, edits, thinks and chats with one transformer. `from_pretrained` returns the subclass of the family."""

    _callback_tensor_inputs = ["latents"]
    _interrupt = False
    _main_device: torch.device | None = None  # of several GPUs, where diffusers would name the first component's

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | os.PathLike[str] | None = None,
        *,
        dtype: torch.dtype | str | None = None,
        device_map: Any = None,
        max_memory: dict[int | str, int | str] | None = None,
        **options: Any,
    ) -> "UnifiedPipeline":
        """Load a publisher's checkpoint as it is, or a folder from `save_pretrained`; with no name, the built-in toy.

        `options` are the Hub's (`revision`, `token`, `cache_dir`, `local_files_only`, `force_download`, `subfolder`),
        `torch_dtype`, `quantization_config`, `parallel_config`, or replacements for components and defaults, such as
        `scheduler` and `system_prompt`. A FLUX.1 folder gives a subclass of diffusers' FluxPipeline.
        """
        return loading.load_pipeline(cls, pretrained_model_name_or_path, dtype, device_map, max_memory, options)

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        safe_serialization: bool = True,
        *,
        max_shard_size: int | str | None = None,
        push_to_hub: bool = False,
        **hub_options: Any,
    ) -> None:
        """Write an ordinary diffusers folder with a model card. `hub_options` are those of `push_to_hub`."""
        if not safe_serialization:
            raise ValueError("Weights are only saved as safetensors. Remove safe_serialization=False.")
        self._refuse_if_divided("be saved")
        saving.save_pipeline(self, save_directory, max_shard_size, push_to_hub, hub_options)

    def register_to_config(self, **values: Any) -> None:
        # diffusers records a component under its full module path, which would freeze our layout into saved folders.
        for name, value in values.items():
            if isinstance(value, tuple) and str(value[0]).startswith(f"{LIBRARY}."):
                values[name] = (LIBRARY, value[1])
        super().register_to_config(**values)

    @property
    def interrupt(self) -> bool:
        """As in diffusers, a step callback that sets `pipe._interrupt = True` ends the denoising early."""
        return self._interrupt

    def __call__(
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
        num_images_per_prompt: int | None = None,
        think: Think | None = None,
        self_correct: bool = False,
        max_new_tokens: int | None = None,
        system_prompt: str | None = None,
        latents: Tensor | None = None,
        generator: Generators = None,
        output_type: str = "pil",
        callback_on_step_end: StepCallback | None = None,
        callback_on_step_end_tensor_inputs: Sequence[str] = ("latents",),
        streamer: Any = None,
        **sampling: Any,
    ) -> UnifiedOutput:
        """Draw a picture, or edit `image`. None means the checkpoint's default. See docs/api.md for each argument."""
        if self_correct:
            return self._self_correct(
                prompt,
                image,
                height=height,
                width=width,
                num_inference_steps=num_inference_steps,
                guidance_scale=guidance_scale,
                image_guidance_scale=image_guidance_scale,
                negative_prompt=negative_prompt,
                guidance_norm=guidance_norm,
                guidance_interval=guidance_interval,
                timestep_shift=timestep_shift,
                num_images_per_prompt=num_images_per_prompt,
                think=think,
                max_new_tokens=max_new_tokens,
                system_prompt=system_prompt,
                latents=latents,
                generator=generator,
                output_type=output_type,
                callback_on_step_end=callback_on_step_end,
                callback_on_step_end_tensor_inputs=callback_on_step_end_tensor_inputs,
                streamer=streamer,
                **sampling,
            )
        with self._call(streamer) as (runner, stream):
            # 1. Check everything before the model runs.
            self._check_outputs(output_type, callback_on_step_end_tensor_inputs)
            think = self.config.think if think is None else think
            request = self._read_request(Task.IMAGE, prompt, image, think, system_prompt, negative_prompt)
            copies = optional_count(num_images_per_prompt, "num_images_per_prompt", 1)
            conversations = [conversation for conversation in request.conversations for _ in range(copies)]
            generators = generator_for_each(generator, len(conversations))
            noise = Noise(latents, *self._latent_format)
            asked = [self._read_size(own, height, width, noise, len(conversations)) for own in request.each()]
            guidance = GuidanceArguments(guidance_scale, image_guidance_scale, guidance_norm, guidance_interval)
            denoiser = self._denoiser(request, guidance, num_inference_steps, timestep_shift, callback_on_step_end)
            sampler = Sampler({} if self._traits.thinks_greedily else self.config.text_sampling or {}, sampling)
            limit = optional_count(max_new_tokens, "max_new_tokens", self._traits.thinking_tokens)
            if not think and any(value is not None for value in (max_new_tokens, *sampling.values())):
                warn("max_new_tokens and the sampling arguments have no effect on a picture unless think is on.")
            sharing = 1 if think and sampler.is_random else copies  # pictures that come from one thought
            stream.check_batch(len(conversations) // sharing if think else 0)

            # 2. Embed the input pictures.
            layout = self._layout(runner, request)

            # 3. Think.
            thoughts, known = [list[int]() for _ in request.conversations], []
            if think:
                openings = [layout.thinking(conversation) for conversation in conversations[::sharing]]
                drafts = write(runner, openings, generators[::sharing], sampler, limit, stream)
                thoughts, known = [draft.tokens for draft in drafts], [draft.prefix for draft in drafts]
                del drafts
            stream.end()
            subjects = [Subject(c, thoughts[i // sharing], generators[i]) for i, c in enumerate(conversations)]

            # 4. Ask the model for the sizes, if that is left to it.
            sizes = [size for size in asked for _ in range(copies) if size]
            if not sizes:
                sizes, known = choose_sizes(runner, layout, subjects, known)

            # 5. Prefill what the branches still lack, and denoise.
            sized = list(zip(subjects, sizes, strict=True))
            pixels = draw(
                runner, layout, denoiser, noise, lambda size: self._canvas(runner, size, guidance), sized, known
            )
            return UnifiedOutput(
                convert_images(pixels, output_type), list(map(layout.thought_text, thoughts)), thoughts
            )

    def generate_text(
        self,
        prompt: Prompt,
        image: Any = None,
        *,
        think: Think | None = None,
        system_prompt: str | None = None,
        max_new_tokens: int | None = None,
        generator: Generators = None,
        streamer: Any = None,
        **sampling: Any,
    ) -> UnifiedOutput:
        """Answer a question, a list of them, or chat messages. `sampling` has transformers' names, such as `top_p`."""
        with self._call(streamer) as (runner, stream):
            request = self._read_request(Task.TEXT, prompt, image, think or False, system_prompt)
            generators = generator_for_each(generator, len(request.conversations))
            sampler = Sampler(self.config.text_sampling or {}, sampling)
            limit = optional_count(max_new_tokens, "max_new_tokens", self._traits.answer_tokens)
            stream.check_batch(len(request.conversations))

            layout = self._layout(runner, request)
            openings = [layout.question(conversation) for conversation in request.conversations]
            answers = [draft.tokens for draft in write(runner, openings, generators, sampler, limit, stream)]
            return UnifiedOutput([], list(map(layout.answer_text, answers)), answers)

    def generate_interleaved(self, prompt: Prompt, *arguments: Any, **options: Any) -> UnifiedOutput:
        """Write text and pictures in one answer, in a family that was trained to."""
        raise NotImplementedError(
            f"{self._traits.name} cannot mix text and pictures in one answer. Use generate_text, and then draw."
        )

    def _self_correct(
        self,
        prompt: Prompt,
        image: Any,
        *,
        height: int | None,
        width: int | None,
        num_images_per_prompt: int | None,
        think: Think | None,
        system_prompt: str | None,
        generator: Generators,
        streamer: Any,
        **options: Any,
    ) -> UnifiedOutput:
        """An interleaved answer to each prompt, of which the last image is kept."""
        with ExitStack() as on_error:
            stream = TextStream(streamer)
            on_error.callback(stream.end)
            self._check_self_correction(think)
            copies = optional_count(num_images_per_prompt, "num_images_per_prompt", 1)
            calls = []
            for entry in split_batch(prompt):
                request = self._read_request(Task.IMAGE, entry, image, False, system_prompt)
                has_system_message = request.conversations[0].system is not None
                call = {"prompt": entry, "system_prompt": None if has_system_message else request.system}
                call |= {"height": height, "width": width}
                if request.images and height is None and width is None and options["latents"] is None:
                    side = math.isqrt(self.config.interleaved_height * self.config.interleaved_width)
                    call |= size_with_area(side, request.aspect, self._cell_size)._asdict()
                calls += [call] * copies
            generators = generator_for_each(generator, len(calls))
            stream.check_batch(len(calls))
            if len(calls) > 1 and options["latents"] is not None:
                raise ValueError("With self_correct, `latents` has a row for each attempt at one image. Ask for one.")
            on_error.pop_all()  # from here on, generate_interleaved ends the stream
        options |= {"image": image, "max_images": MAX_ATTEMPTS, "streamer": streamer}
        answers = []
        for call, image_generator in zip(calls, generators, strict=True):
            answers.append(self.generate_interleaved(**call, **options, generator=image_generator))
        return keep_last_images(answers, options["output_type"])

    def _check_self_correction(self, think: Think | None) -> None:
        raise ValueError(f"{self._traits.name} cannot correct its own images; SenseNova-U1.6 can. Remove self_correct.")

    @cached_property
    def _prompt_finder(self) -> PromptFinder:
        """The loader replaces it for a publisher's checkpoint."""
        return PromptFinder()

    def _system_prompts_to_save(self) -> dict[str, str | None]:
        """Those that have not been needed yet are downloaded now, so that a saved pipeline never has to."""
        if self.config.system_prompt == "":
            return {}
        finder = self._prompt_finder
        lacking = [prompt for prompt in finder.downloads.values() if self.config[prompt.setting] is None]
        return {prompt.setting: finder.find(prompt) for prompt in lacking}

    @property
    def _trained_sides(self) -> tuple[int, int]:
        """The sides of the squares with the least and the most area that the model was trained on."""
        return self.config.image_size, self.config.image_size

    def _sharding_plan(self, config: ParallelConfig) -> ShardingPlan:
        return self.transformer.sharding_plan()

    _divide = staticmethod(shard_unified)

    @contextmanager
    def _call(self, streamer: Any) -> Iterator[tuple[ModelRunner, TextStream]]:
        with text_stream(streamer) as stream, exclusive(self), torch.no_grad():
            self._interrupt = False
            try:
                yield ModelRunner(self.transformer, self._main_device or self._execution_device), stream
            finally:
                self.maybe_free_model_hooks()

    def _check_outputs(self, output_type: str, callback_tensors: Sequence[str]) -> None:
        one_of(output_type, "output_type", OUTPUT_TYPES)
        for name in callback_tensors:
            one_of(name, "callback_on_step_end_tensor_inputs", self._callback_tensor_inputs)

    def _read_request(
        self, task: Task, prompt: Prompt, image: Any, think: Think, system: str | None, negative: str | None = None
    ) -> Request:
        traits, given = self._traits, as_image_list(image)
        one_of(think, "think", traits.think_modes)
        conversations, found = parse_prompts(prompt, len(given))
        counts = {len(conversation.pictures) for conversation in conversations}
        if max(counts) > traits.max_images:
            raise ValueError(f"A prompt has {max(counts)} images, but {traits.name} takes at most {traits.max_images}.")
        if task is not Task.TEXT and 0 in counts and len(counts) > 1:
            raise ValueError("Some prompts have images and some have none. Make one call to edit and one to draw.")
        own_systems = [conversation.system is not None for conversation in conversations]
        if system is not None and any(own_systems):
            raise ValueError("There is both a `system_prompt` and a system message. Remove one of them.")
        if system is None:
            system = "" if all(own_systems) else self._default_system_prompt(task, think)
        request = Request(
            task,
            conversations,
            [load_image(source, traits.composites_transparency) for source in given + found],
            think,
            check_text(system, "`system_prompt`"),
            check_text("" if negative is None else negative, "`negative_prompt`"),
        )
        self._check_request(request)
        return request

    def _read_size(
        self, request: Request, height: int | None, width: int | None, noise: Noise, pictures: int | None
    ) -> Size | None:
        if noise.size and (height is None or width is None):
            height, width = (
                noise.size.height if height is None else height,
                noise.size.width if width is None else width,
            )
        size = requested_size(height, width, request.aspect, self._cell_size) or self._default_size(request)
        if size:
            noise.check(size, pictures)
            warn_if_untrained(size, *self._trained_sides)
        return size

    def _denoiser(
        self,
        request: Request,
        guidance: GuidanceArguments,
        steps: int | None,
        shift: float | None,
        callback: StepCallback | None,
    ) -> Denoiser:
        if callback is not None and not callable(callback):
            raise TypeError("`callback_on_step_end` must be a function of (pipeline, step, timestep, tensors).")
        schedule = Schedule(self.scheduler, self.config.num_inference_steps if steps is None else steps, shift)
        denoiser = Denoiser(self, schedule, self._guidance(request, guidance), callback, self._step_cache)
        if denoiser.branches == [Branch.CONDITIONAL] and (request.negative_prompt or guidance.interval is not None):
            warn("No step is guided, so negative_prompt and guidance_interval have no effect. Raise guidance_scale.")
        if (ranks := ranks_of(self.transformer).guidance.size) > len(denoiser.branches):
            warn(f"This call has {len(denoiser.branches)} guidance branch(es) for {ranks} ranks, so some are idle.")
        return denoiser
