"""A call of FLUX.1. diffusers' own loop runs it, so the job is a single step and shares no pass."""

import inspect
import math
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
from diffusers import FluxTransformer2DModel
from diffusers.pipelines.flux.pipeline_output import FluxPipelineOutput
from torch import Tensor

from ...engine.admission import Footprint, admit
from ...engine.arguments import warn, whole_number
from ...engine.denoising import any_rank_interrupted
from ...engine.events import TextEnded
from ...engine.job import Job, Steps
from ...engine.limits import check_characters, check_pixels
from ...engine.output import not_finite
from ...engine.params import StepCallback
from ...engine.sizes import Size
from ...loading.source import INDEX_FILE
from ...lora.access import Use
from ...lora.scaling import strengths_kept
from ...parallel.ranks import ranks_of
from ..saving import models_of
from ..state import execution_device, state_of
from .step_cache import cached_steps

# How many tensors are alive at the peak, generously and at least: of a block's width, and of the VAE's last level.
LIVE_IN_BLOCKS, _LEAST_IN_BLOCKS = 24, 12
LIVE_IN_DECODER, _LEAST_IN_DECODER = 12, 3
_CALL = inspect.signature(diffusers.FluxPipeline.__call__)
_PROMPTS = ("prompt", "prompt_2", "negative_prompt", "negative_prompt_2")
_TEXT_COMPONENTS = ("text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2")
_SAME_ON_EVERY_RANK = (
    *_PROMPTS,
    "true_cfg_scale",
    "guidance_scale",
    "num_inference_steps",
    "sigmas",
    "num_images_per_prompt",
    "max_sequence_length",
    "height",
    "width",
)
_IMAGE_TO_IMAGE = "For image to image, call diffusers.FluxImg2ImgPipeline(**pipe.components) in Python."
_INPAINTING = "To inpaint, call diffusers.FluxInpaintPipeline(**pipe.components) in Python."
_ADVICE = {
    "image": f"{_IMAGE_TO_IMAGE} {_INPAINTING}",
    "strength": _IMAGE_TO_IMAGE,
    "mask_image": _INPAINTING,
    "masked_image_latents": _INPAINTING,
    "padding_mask_crop": _INPAINTING,
    "attention_kwargs": "Use `joint_attention_kwargs`.",
    "timesteps": "Use `sigmas`.",
}


def call_defaults(transformer: FluxTransformer2DModel) -> dict[str, float]:
    if transformer.config.guidance_embeds:  # dev
        return {"num_inference_steps": 28, "guidance_scale": 3.5, "max_sequence_length": 512}
    return {"num_inference_steps": 4, "guidance_scale": 0.0, "max_sequence_length": 256}


class FluxJob(Job[FluxPipelineOutput]):
    """It takes the arguments of diffusers' `FluxPipeline.__call__`."""

    use = Use.SOLE_CALL

    def __init__(self, pipeline: diffusers.FluxPipeline, /, *arguments: Any, **options: Any) -> None:
        super().__init__(pipeline.transformer)
        self.pipeline = pipeline
        self.adapted_models = list(dict.fromkeys([pipeline.transformer, *models_of(pipeline).values()]))
        given = _bind(arguments, options)
        self.arguments: dict[str, Any] = {**call_defaults(pipeline.transformer), **given}
        self._check_components()
        self._check_limits()
        self._admit()
        if "negative_prompt" in given and given.get("true_cfg_scale", 1) <= 1:
            warn("In FLUX.1, negative_prompt has no effect unless true_cfg_scale is above 1.")
        if given.get("guidance_scale") and not pipeline.transformer.config.guidance_embeds:
            warn("This FLUX.1 takes no guidance, so guidance_scale has no effect.")

    def _check_components(self) -> None:
        """A pipeline without text encoders is of use, but only with `prompt_embeds`."""
        needed = ["scheduler", *_TEXT_COMPONENTS] if "prompt" in self.arguments else ["scheduler"]
        missing = [name for name in needed if getattr(self.pipeline, name) is None]
        if missing:
            index = (state_of(self.pipeline).folder or Path()) / INDEX_FILE
            alternative = ", or give `prompt_embeds`" if missing[0] in _TEXT_COMPONENTS else ""
            raise ValueError(
                f"The pipeline has no {missing[0]}: {index} names none, or it was set to None. "
                f"Load the whole folder of a FLUX.1 release{alternative}."
            )

    def _check_limits(self) -> None:
        for name in ("height", "width", "num_inference_steps", "num_images_per_prompt"):
            whole_number(self.arguments.get(name, 1), name)
        side = self.pipeline.config.image_size
        check_pixels(self.arguments.get("width", side), self.arguments.get("height", side))
        for name in _PROMPTS:
            texts = self.arguments.get(name, [])
            if isinstance(texts, str):
                texts = [texts]
            for text in texts:
                check_characters(len(text), f"`{name}`")

    def _admit(self) -> None:
        arguments = self.arguments
        side = self.pipeline.config.image_size
        size = Size(arguments.get("height", side), arguments.get("width", side))
        prompts = arguments.get("prompt_embeds", arguments.get("prompt", ""))
        count = arguments.get("num_images_per_prompt", 1) * (1 if isinstance(prompts, str) else len(prompts))
        self.prompt_tokens = arguments["max_sequence_length"]
        self.footprint = admit(self.model, execution_device(self.pipeline), self._estimate, count, size)

    def _estimate(self, count: int, size: Size | None) -> Footprint:
        pipeline = self.pipeline
        pixels = math.prod(size or ())
        image_tokens = pixels // (2 * pipeline.vae_scale_factor) ** 2
        per_token = count * pipeline.transformer.inner_dim * pipeline.transformer.dtype.itemsize
        least = _LEAST_IN_BLOCKS * image_tokens * per_token
        expected = LIVE_IN_BLOCKS * (image_tokens + self.prompt_tokens) * per_token
        vae = pipeline.vae
        if vae is None or self.arguments.get("output_type") == "latent":
            return Footprint(least, expected)
        decoded = (1 if vae.use_slicing else count) * pixels
        if vae.use_tiling:
            decoded = min(decoded, count * vae.tile_latent_min_size**2 * pipeline.vae_scale_factor**2)
        widest = decoded * vae.config.block_out_channels[0] * vae.dtype.itemsize
        images = 3 * count * pixels * vae.dtype.itemsize
        least_in_decoder = 0 if vae.use_tiling else _LEAST_IN_DECODER * widest
        return Footprint(max(least, least_in_decoder, images), max(expected, LIVE_IN_DECODER * widest + 4 * images))

    def run(self) -> Steps[FluxPipelineOutput]:
        yield TextEnded()
        pipeline = self.pipeline
        ranks = ranks_of(pipeline.transformer)
        step_cache = state_of(pipeline).step_cache
        if pipeline.transformer.is_cache_enabled and (step_cache or ranks.world.size > 1):
            raise ValueError(
                "diffusers' own cache works neither with the step cache nor on several ranks. "
                "Call transformer.disable_cache(), and use enable_step_cache()."
            )
        outline = [repr(self.arguments.get(name)) for name in _SAME_ON_EVERY_RANK]
        ranks.check_same((outline, step_cache, self.adapters), "another prompt, size, schedule or step cache")

        arguments = dict(self.arguments)
        arguments["callback_on_step_end"] = partial(self._end_step, arguments.get("callback_on_step_end"))
        wanted_tensors = arguments.get("callback_on_step_end_tensor_inputs", ())
        arguments["callback_on_step_end_tensor_inputs"] = ["latents", *wanted_tensors]
        is_scaled = "scale" in arguments.get("joint_attention_kwargs", {})
        scaled_models = models_of(pipeline).values() if is_scaled else ()
        with cached_steps(pipeline, step_cache), strengths_kept(scaled_models):
            return diffusers.FluxPipeline.__call__(pipeline, **arguments)

    def _end_step(
        self,
        callback: StepCallback | None,
        pipeline: diffusers.FluxPipeline,
        step: int,
        timestep: Tensor,
        tensors: dict[str, Tensor],
    ) -> dict[str, Tensor]:
        if not tensors["latents"].isfinite().all():
            raise not_finite(f"prediction at step {step}")
        changes = {}
        if callback is not None:
            changes = callback(pipeline, step, timestep, tensors) or {}
        ranks = ranks_of(pipeline.transformer)
        pipeline._interrupt = any_rank_interrupted(ranks, pipeline.interrupt or self.interrupt.is_set())
        latents = changes.get("latents", tensors["latents"])
        return {**changes, "latents": ranks.world.broadcast(latents)}  # the ranks' callbacks may differ


def _bind(arguments: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    """Those that are given, by name. The unified pipelines' arguments are allowed as long as they are unset."""
    for name, value in options.items():
        if name not in _CALL.parameters and not _is_unset(value):
            advice = _ADVICE.get(name, "It only does text to image, with the arguments of diffusers' FluxPipeline.")
            raise ValueError(f"FLUX.1 takes no `{name}`. {advice}")
    known = {name: value for name, value in options.items() if name in _CALL.parameters}
    bound = _CALL.bind(None, *arguments, **known).arguments
    return {name: value for name, value in bound.items() if value is not None}


def _is_unset(value: object) -> bool:
    return value is None or value is False or (type(value) is list and not value)
