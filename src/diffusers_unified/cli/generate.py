"""Generate an image, or edit the images given with -i."""

import argparse
import os
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import __version__
from . import distributed, options

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt")
    add("-o", "--output", metavar="FILE", help="default: out.png, or the next free out-N.png")
    add("--size", type=options.size, metavar="WxH", help="default: the model's")
    add("--steps", type=options.positive, metavar="N", help="default: the model's")
    add("--guidance", type=float, metavar="SCALE", help="default: the model's")
    add("--negative-prompt", metavar="TEXT", help="what guidance steers away from")
    add(
        "--strength", type=float, metavar="SHARE", help="start from the first -i image, and run this share of the steps"
    )
    add("--mask", metavar="IMAGE", help="repaint the first -i image only where this is white")
    add("--no-edit", action="store_true", help="with --strength or --mask: the prompt describes the whole result")
    add("--self-correct", action="store_true", help="for SenseNova-U1.6: critique the image, and try again if need be")
    add("--step-cache", action="store_true", help="forecast the steps at which little changes")
    add("--transformer", metavar="FILE", help="for FLUX.1: a Nunchaku file to take the transformer from")
    options.add_model_options(parser)
    distributed.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from ..engine.params import GenerationParams, Task
    from ..pipelines.registry import family_of
    from .image_files import choose_output, recorded_seed, save_image

    parallel = distributed.parallel_config(arguments, "sequence" if arguments.transformer else "tensor")
    output = choose_output(arguments.output) if distributed.is_first() else None
    generator = options.seeded_generator(arguments)  # of several ranks, only the first one's counts
    for image in arguments.image:
        if recorded_seed(image) == arguments.seed:
            warnings.warn(f"{image} was made with this seed, which tends to ruin an edit. Use another.", stacklevel=1)
    replacements = {"transformer": arguments.transformer} if arguments.transformer else None
    pipeline = options.load_pipeline(
        arguments, lambda empty: GenerationParams(**_call_arguments(empty, arguments)), parallel, replacements
    )
    if arguments.step_cache:
        pipeline.enable_step_cache()

    from .printing import Printer

    call = _call_arguments(pipeline, arguments)
    streamer = None
    if output and Task.TEXT in family_of(pipeline).tasks:
        streamer = Printer(pipeline.tokenizer, sys.stderr, keep_special=True)
    result = pipeline(**call, generator=generator, streamer=streamer)
    if output is None:
        return
    setup = _describe_setup(pipeline, arguments, parallel)
    system_prompt = family_of(pipeline).used_system_prompt(call["think"], arguments.system_prompt)
    save_image(result.images[0], output, {**setup, "seed": arguments.seed, **call}, system_prompt)
    print(f"seed {arguments.seed}", file=sys.stderr)
    print(output)


def _describe_setup(
    pipeline: "DiffusionPipeline", arguments: argparse.Namespace, parallel: dict[str, int] | None
) -> dict[str, object]:
    """How the model was loaded, for the image's record."""
    from ..pipelines.state import state_of

    dtype = str(pipeline.transformer.dtype).removeprefix("torch.")
    setup = {"version": __version__, "model": arguments.model, "dtype": dtype, "lora": arguments.lora}
    optional = {name: getattr(arguments, name) for name in ("quantize", "step_cache", "transformer")}
    if arguments.model and not os.path.exists(os.path.expanduser(arguments.model)):
        # The Hub's cache names a folder after its commit.
        optional["revision"] = Path(state_of(pipeline).folder or "").name
    optional["parallel"] = parallel
    return setup | {name: value for name, value in optional.items() if value}


def _call_arguments(pipeline: "DiffusionPipeline", arguments: argparse.Namespace) -> dict[str, Any]:
    """With the defaults filled in, for the image's record."""
    from ..pipelines.registry import family_of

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
