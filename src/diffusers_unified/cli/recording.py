"""From the flags of `generate` to a call, and to the record that its image carries."""

import argparse
import os
from pathlib import Path
from typing import Any

from diffusers import DiffusionPipeline
from PIL import Image

from .. import __version__
from ..lora.builtin_version import builtin_version
from ..pipelines.registry import family_of
from ..pipelines.state import state_of
from ..pipelines.system_prompts import UsedSystemPrompt
from .image_files import save_image


def record_of(pipeline: DiffusionPipeline, arguments: argparse.Namespace) -> dict[str, object]:
    return {**_describe_setup(pipeline, arguments), "seed": arguments.seed, **call_arguments(pipeline, arguments)}


def system_prompt_of(pipeline: DiffusionPipeline, arguments: argparse.Namespace) -> UsedSystemPrompt | None:
    think = call_arguments(pipeline, arguments)["think"]
    return family_of(pipeline).used_system_prompt(think, arguments.system_prompt)


def save_with_record(
    image: Image.Image, path: Path, pipeline: DiffusionPipeline, arguments: argparse.Namespace
) -> None:
    save_image(image, path, record_of(pipeline, arguments), system_prompt_of(pipeline, arguments))


def _describe_setup(pipeline: DiffusionPipeline, arguments: argparse.Namespace) -> dict[str, object]:
    """How the model was loaded, for the image's record."""
    dtype = str(pipeline.transformer.dtype).removeprefix("torch.")
    setup = {"version": __version__, "model": arguments.model, "dtype": dtype, "lora": arguments.lora}
    optional = {name: getattr(arguments, name) for name in ("quantize", "step_cache", "transformer")}
    if arguments.model and not os.path.exists(os.path.expanduser(arguments.model)):
        # The Hub's cache names a folder after its commit.
        optional["revision"] = Path(state_of(pipeline).folder or "").name
    elif arguments.model is None:
        optional["revision"] = builtin_version(pipeline.transformer)
    optional["parallel"] = arguments.parallel
    return setup | {name: value for name, value in optional.items() if value}


def call_arguments(pipeline: DiffusionPipeline, arguments: argparse.Namespace) -> dict[str, Any]:
    """With the defaults filled in, for the image's record."""
    defaults = family_of(pipeline).defaults
    width, height = arguments.size or (None, None)
    call = {
        "prompt": arguments.prompt,
        "image": arguments.image,
        "width": width,
        "height": height,
        "num_inference_steps": arguments.steps or defaults["num_inference_steps"],
        "guidance_scale": defaults["guidance_scale"] if arguments.guidance is None else arguments.guidance,
        "negative_prompt": arguments.negative_prompt,
        "think": defaults.get("think") if arguments.think is None else arguments.think,
        "max_new_tokens": arguments.max_new_tokens,
        "system_prompt": arguments.system_prompt,
    }
    repainting = {"strength": arguments.strength, "mask_image": arguments.mask}
    call |= {name: value for name, value in repainting.items() if value is not None}
    if arguments.no_edit:
        call["edit"] = False
    if arguments.self_correct:
        call |= {"self_correct": True, "think": bool(arguments.think)}
    return call
