"""The family of a language model that also denoises: from a call's arguments to the engine's jobs."""

import math
import os
from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from PIL import Image
from torch import Tensor, nn

from ..checkpoints.hub import Repository
from ..checkpoints.settings import Settings
from ..engine.adapter_choice import read_adapter_choice
from ..engine.admission import admit
from ..engine.arguments import generator_for_each, one_of, optional_count, real_number, warn
from ..engine.call_state import CallState
from ..engine.decoding import TextDecoder
from ..engine.denoising import Denoiser
from ..engine.diffusion_head import DiffusionHead
from ..engine.guidance import Branch, Guidance
from ..engine.image_input import to_tensor
from ..engine.image_job import ImageJob, ImageSpec
from ..engine.job import Job
from ..engine.noise import LatentFormat, Noise
from ..engine.output import OUTPUT_TYPES
from ..engine.params import GenerationParams, Task, Think
from ..engine.prefix_reuse import PrefixReuse
from ..engine.request import InputRules, Request, read_request
from ..engine.runner import ModelRunner
from ..engine.sampling import Sampler
from ..engine.schedule import Schedule, requested_steps
from ..engine.sizes import Size, on_grid, requested_size, size_with_area, warn_if_untrained
from ..engine.template import PromptTemplate
from ..engine.text_job import TextJob
from ..layers.sharding_plan import ShardingPlan
from ..layers.text_head import NO_TEXT_HEAD
from ..loading.link import saved_source
from ..loading.source import INDEX_FILE, DiffusersSource, ModelSource, PublishedSource
from ..lora.catalog import fused_adapters
from ..lora.defaults import adapter_defaults
from ..lora.dialects import read_fitting_adapter
from ..lora.modules import base_model, whole_modules
from ..memory.forecast import Workload
from ..parallel.ranks import Ranks
from ..parallel.sharding import Shard, shard_unified
from ..quantization.repack_record import has_text_head
from ..quantization.stored import check_quantization
from .callbacks import bind_callback, register_call
from .family import Arguments, Family
from .footprint import CallFootprint, Prompts
from .objective import Memoize, Objective, recompute
from .saved_settings import read_saved_arguments
from .saving import models_of
from .state import execution_device, state_of
from .system_prompts import UsedSystemPrompt
from .unified import UnifiedPipeline


class UnifiedFamily(Family[UnifiedPipeline]):
    """A subclass supplies a `PromptTemplate`, a `DiffusionHead` and, to be trained, an `Objective`.

    Its pipeline's config has `num_inference_steps`, `guidance_scale`, `image_size`, `think`, `text_sampling`,
    `base_model` and `format_version`.

    Attributes:
        published_prefixes: Where each component's tensors are in the publisher's checkpoint.
        unused_prefixes: The tensors there that no component needs.
        thinking_tokens, answer_tokens: The default `max_new_tokens` of a thought, and of an answer.
        thinks_greedily: Whether a thought ignores the checkpoint's sampling settings.
        predicts_clean_image: Whether the velocity is derived from that, which is where `t_eps` applies.
    """

    tasks = frozenset({Task.IMAGE, Task.TEXT})
    inputs: ClassVar[InputRules] = InputRules()
    objective_class: ClassVar[type[Objective] | None] = None
    published_prefixes: ClassVar[Mapping[str, str]] = {"transformer": ""}
    unused_prefixes: ClassVar[tuple[str, ...]] = ()
    thinking_tokens: ClassVar[int] = 1024
    answer_tokens: ClassVar[int] = 2048
    thinks_greedily: ClassVar[bool] = False
    predicts_clean_image: ClassVar[bool] = False

    # What every family supplies

    @property
    @abstractmethod
    def cell_size(self) -> int:
        """The pixels a side that one token covers."""

    @property
    @abstractmethod
    def latent_format(self) -> LatentFormat: ...

    @abstractmethod
    def template(self, runner: ModelRunner, request: Request, memoize: Memoize = recompute) -> PromptTemplate:
        """Embeds each input image, once."""

    @abstractmethod
    def diffusion_head(self, runner: ModelRunner, params: GenerationParams) -> DiffusionHead: ...

    # What a family may change

    @classmethod
    def published_models(cls, config: Settings) -> Arguments:
        """For a checkpoint in the publisher's layout: the models that its config.json describes, built empty."""
        raise NotImplementedError

    @classmethod
    def published_settings(cls, folder: Path, config: Settings) -> Arguments:
        """The pipeline's other arguments for such a checkpoint."""
        raise NotImplementedError

    @classmethod
    def check_saved_arguments(cls, arguments: Arguments, origin: str) -> None:
        """Refuse a saved folder whose components and defaults do not go together."""

    @property
    def can_edit(self) -> bool:
        """Whether this checkpoint was trained to look at input images. Any can start from one."""
        return True

    def encode_image(self, runner: ModelRunner, image: Image.Image) -> Tensor:
        """The clean latents that the head's `to_pixels` turns back into this image."""
        return to_tensor(image)[None].to(runner.device) * 2 - 1

    @property
    def head_width(self) -> int:
        """The values that the diffusion head holds for each token at its peak, if it may be wider than a layer."""
        return 0

    def input_image_tokens(self, request: Request) -> list[int]:
        """About how many tokens each input image becomes."""
        return [self.workload(self.default_size).image_tokens] * len(request.images)

    def check_request(self, request: Request) -> None:
        """Refuse, or warn of, what this checkpoint cannot do."""

    def default_system_prompt(self, task: Task, think: Think) -> str:
        return ""

    def system_prompt_origin(self, text: str) -> str:
        """Whether a default prompt for images is "official", our "stand-in", the "checkpoint"'s own, or "none"."""
        return "checkpoint" if text else "none"

    def size_for(self, request: Request) -> Size | None:
        """For a call that gives none. None leaves the choice to the model."""
        return size_with_area(self.pipeline.config.image_size, request.aspect, self.cell_size)

    @property
    def trained_sides(self) -> tuple[int, int]:
        """The sides of the squares with the least and the most area that the model was trained on."""
        return self.pipeline.config.image_size, self.pipeline.config.image_size

    def guidance(self, params: GenerationParams, request: Request) -> Guidance:
        """How the branches' predictions are combined at each step."""
        if params.image_guidance_scale not in (None, 1):
            raise ValueError(f"{self.name} has no image guidance. Remove image_guidance_scale.")
        return Guidance.from_params(params, self.resolve_guidance_scale(params))

    def supports(self, task: Task) -> bool:
        return super().supports(task) and (task is Task.IMAGE or has_text_head(self.pipeline.transformer))

    def workload(self, size: Size) -> Workload:
        config = self.pipeline.config
        return Workload(
            image_tokens=size.height * size.width // self.cell_size**2,
            branches=2 if config.guidance_scale > 1 else 1,
            steps=config.num_inference_steps,
            prefix_tokens=512,
        )

    # From arguments to a job

    def create_job(self, params: GenerationParams) -> Job:
        if params.self_correct:
            raise ValueError(f"{self.name} cannot correct its own images; SenseNova-U1.6 can. Remove self_correct.")
        if params.task is Task.TEXT:
            return self._text_job(params)
        if params.task is Task.IMAGE:
            return self._image_job(params)
        raise NotImplementedError(f"{self.name} cannot mix text and images in one answer. Make a call for each.")

    def _text_job(self, params: GenerationParams) -> TextJob:
        request = self.read_request(params)
        runner = self.runner()
        generators = generator_for_each(params.generator, len(request.conversations))
        sampler = Sampler(self.pipeline.config.text_sampling or {}, params.sampling)
        max_new_tokens = optional_count(params.max_new_tokens, "max_new_tokens", self.answer_tokens)
        decoder = TextDecoder(runner, sampler, max_new_tokens)
        adapters = read_adapter_choice(params.adapters, params.attention_kwargs, [runner.model])
        make_template = partial(self.template, runner, request)
        job = TextJob(request.conversations, generators, make_template, decoder, adapters)
        self.admit(job, request, [None] * len(generators), max_new_tokens)
        return job

    def _image_job(self, params: GenerationParams) -> ImageJob:
        request = self.read_request(params)
        runner = self.runner()
        copies = optional_count(params.num_images_per_prompt, "num_images_per_prompt", 1)
        image_count = copies * len(request.conversations)
        generators = generator_for_each(params.generator, image_count)
        noise = Noise(params.latents, self.latent_format)
        sizes = [self.read_size(params, single, noise, image_count) for single in request.each()]
        denoiser = self.denoiser(runner, params, request)
        thinker = self._thinker(runner, params, request)

        samples_thoughts = thinker is not None and thinker.sampler.is_random
        specs = []
        for index, generator in enumerate(generators):
            prompt_index = index // copies
            thought_index = index if samples_thoughts else prompt_index
            conversation = request.conversations[prompt_index]
            start = request.starts[prompt_index] if request.starts else None
            specs.append(ImageSpec(conversation, generator, sizes[prompt_index], thought_index, start))
        make_template = partial(self.template, runner, request)
        head = self.diffusion_head(runner, params)
        encoder = partial(self.encode_image, runner)
        job = ImageJob(specs, make_template, thinker, denoiser, head, encoder, noise, params.output_type)
        thought_tokens = thinker.max_new_tokens if thinker else 0
        self.admit(job, request, [spec.size or self.default_size for spec in specs], thought_tokens, denoiser)
        return job

    def admit(
        self,
        job: Job,
        request: Request,
        sizes: Sequence[Size | None],
        new_tokens: int,
        denoiser: Denoiser | None = None,
    ) -> None:
        """Give the job its footprint, or refuse it. `sizes` has one for each image made at once, or None for a text."""
        model = self.pipeline.transformer
        prompts = Prompts.of(request, self.input_image_tokens(request))
        estimate = CallFootprint(
            model=model,
            prompts=prompts,
            new_tokens=new_tokens,
            workload=self.workload,
            latent_format=self.latent_format,
            head_width=self.head_width,
        )
        if denoiser is not None:
            branches = max((len(denoiser.guidance.weights(time)) for time in denoiser.schedule.times), default=1)
            least_branches = 1 if denoiser.callback else branches
            returns_pixels = not denoiser.returns_latents
            estimate = replace(
                estimate, branches=branches, least_branches=least_branches, returns_pixels=returns_pixels
            )
        # The images of one size are a batch, and the batches run in turn.
        size, count = max(Counter(sizes).items(), key=lambda batch: batch[1] * math.prod(batch[0] or ()))
        job.footprint = admit(model, execution_device(self.pipeline), estimate, count, size)
        job.prompt_tokens = prompts.tokens

    def runner(self) -> ModelRunner:
        model = self.pipeline.transformer
        device = execution_device(self.pipeline)
        cache = state_of(self.pipeline).prefix_cache
        if cache is None:
            return ModelRunner(model, device)
        models = dict.fromkeys([model, *models_of(self.pipeline).values()])
        return ModelRunner(model, device, PrefixReuse(cache, list(models), device))

    def read_request(self, params: GenerationParams) -> Request:
        """The prompts and the input images, read and checked."""
        think = params.think
        if think is None:
            think = self.pipeline.config.think if params.task is Task.IMAGE else False
        request = read_request(params, think, self.can_edit, self.inputs, self.name, self.default_system_prompt)
        decodes = params.task is not Task.IMAGE or request.think or params.self_correct
        if decodes and not has_text_head(self.pipeline.transformer):
            raise ValueError(NO_TEXT_HEAD)
        self.check_request(request)
        return request

    def read_size(
        self, params: GenerationParams, request: Request, noise: Noise, image_count: int | None
    ) -> Size | None:
        height = params.height
        width = params.width
        if params.mask_image is not None and (height or width):
            # The result is scaled back to the size that was asked for, so this rounding needs no warning.
            width, height = (on_grid(side, self.cell_size) for side in request.starts[0].image.size)
        if noise.size is not None:
            height = noise.size.height if height is None else height
            width = noise.size.width if width is None else width
        size = requested_size(height, width, request.aspect, self.cell_size) or self.size_for(request)
        if size is not None:
            noise.check(size, image_count)
            warn_if_untrained(size, *self.trained_sides)
        return size

    def resolve_guidance_scale(self, params: GenerationParams) -> float:
        return self.call_defaults(params)["guidance_scale"] if params.guidance_scale is None else params.guidance_scale

    def call_defaults(self, params: GenerationParams) -> Mapping[str, Any]:
        """The pipeline's defaults, as the call's few-step adapters change them."""
        if params.adapters is None:
            return self.defaults
        names = {*params.adapters, *fused_adapters(base_model(self.pipeline.transformer))}
        return {**self.defaults, **adapter_defaults(self.pipeline).in_effect_with(names)}

    def denoiser(self, runner: ModelRunner, params: GenerationParams, request: Request) -> Denoiser:
        pipeline = self.pipeline
        one_of(params.output_type, "output_type", OUTPUT_TYPES)
        if params.t_eps is not None and not self.predicts_clean_image:
            raise ValueError(f"{self.name} predicts the velocity itself, so it has no use for `t_eps`. Remove it.")
        steps = requested_steps(params, pipeline.scheduler, self.call_defaults(params)["num_inference_steps"])
        strength = 1.0 if params.strength is None else real_number(params.strength, "strength", 0, 1)
        schedule = Schedule(pipeline.scheduler, steps, params.timestep_shift, strength)
        guidance = self.guidance(params, request)
        adapters = read_adapter_choice(params.adapters, params.attention_kwargs, [runner.model])
        call = CallState(guidance.scale, len(schedule.timesteps), adapters)
        callback = bind_callback(pipeline, params, call)
        register_call(pipeline, call)
        returns_latents = params.output_type == "latent"
        denoiser = Denoiser(runner, schedule, guidance, state_of(pipeline).step_cache, callback, call, returns_latents)

        branches = denoiser.branches
        is_never_guided = branches == [Branch.CONDITIONAL]
        if is_never_guided and (request.negative_text or params.guidance_interval is not None):
            warn("No step is guided, so negative_prompt and guidance_interval have no effect. Raise guidance_scale.")
        ranks = runner.ranks.guidance.size
        if ranks > len(branches):
            warn(f"This call has {len(branches)} guidance branch(es) for {ranks} ranks, so some are idle.")
        return denoiser

    def _thinker(self, runner: ModelRunner, params: GenerationParams, request: Request) -> TextDecoder | None:
        sampling_defaults = None if self.thinks_greedily else self.pipeline.config.text_sampling
        sampler = Sampler(sampling_defaults or {}, params.sampling)
        max_new_tokens = optional_count(params.max_new_tokens, "max_new_tokens", self.thinking_tokens)
        if request.think:
            return TextDecoder(runner, sampler, max_new_tokens)
        if any(value is not None for value in (params.max_new_tokens, *params.sampling.values())):
            warn("max_new_tokens and the sampling arguments have no effect on an image unless think is on.")
        return None

    # Opening, adapters and saving

    @classmethod
    def open_source(cls, repository: Repository, folder: Path, replacements: Arguments) -> ModelSource:
        if isinstance(replacements.get("transformer"), str | os.PathLike):
            raise ValueError(f"A Nunchaku file replaces the transformer of FLUX.1, which {repository.name} is not.")
        if (folder / INDEX_FILE).exists():
            return saved_source(repository, folder)
        return PublishedSource(repository, folder, cls.published_prefixes, cls.unused_prefixes)

    @classmethod
    def build(cls, source: ModelSource, replacements: Mapping[str, object]) -> Arguments:
        if isinstance(source, DiffusersSource):
            arguments = read_saved_arguments(cls, source, replacements)
            cls.check_saved_arguments(arguments, source.index().origin)
            return arguments
        config = source.config()
        check_quantization(config)
        models = cls.published_models(config)
        return {**models, **cls.published_settings(source.folder, config), "base_model": source.repository.hub_id}

    def shard(self, model: nn.Module, plan: ShardingPlan, ranks: Ranks) -> Shard:
        return shard_unified(model, plan, ranks)

    @property
    def is_trainable(self) -> bool:
        return self.objective_class is not None

    def check_adapter(self, path: str | os.PathLike[str]) -> None:
        read_fitting_adapter(Repository(path), None, whole_modules(self.pipeline.transformer))

    def settings_to_save(self) -> dict[str, str | None]:
        """The system prompts that have not been needed yet are downloaded now, so that a saved pipeline never is."""
        config = self.pipeline.config
        if config.get("system_prompt") == "":
            return {}
        finder = state_of(self.pipeline).prompt_finder
        lacking = [prompt for prompt in finder.downloads.values() if config[prompt.setting] is None]
        return {prompt.setting: finder.find(prompt) for prompt in lacking}

    def used_system_prompt(self, think: Think, given: str | None = None) -> UsedSystemPrompt:
        if given is not None:
            return UsedSystemPrompt("given", given)
        text = self.default_system_prompt(Task.IMAGE, think)
        return UsedSystemPrompt(self.system_prompt_origin(text), text)
