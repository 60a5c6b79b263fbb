"""Draw a picture, or edit the pictures given with -i."""

import argparse
import sys
import warnings
from typing import Any

from .. import __version__
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt")
    add("-o", "--output", metavar="FILE", help="default: out.png, or the next free out-N.png")
    add("--size", type=options.size, metavar="WxH", help="default: the model's")
    add("--steps", type=options.positive, metavar="N", help="default: the model's")
    add("--guidance", type=float, metavar="SCALE", help="default: the model's")
    add("--negative-prompt", metavar="TEXT", help="what guidance steers away from")
    options.add_model_options(parser)


def run(arguments: argparse.Namespace) -> None:
    from .picture_files import choose_output, recorded_seed, save_picture

    output = choose_output(arguments.output)
    generator = options.seeded_generator(arguments)
    for image in arguments.image:
        if recorded_seed(image) == arguments.seed:
            warnings.warn(f"{image} was made with this seed, which tends to ruin an edit. Use another.", stacklevel=1)
    pipeline = options.load_pipeline(arguments, lambda empty: _check(empty, arguments))

    from .printing import Printer

    width, height = arguments.size or (None, None)
    call = {
        "prompt": arguments.prompt,
        "image": arguments.image,
        "width": width,
        "height": height,
        "num_inference_steps": arguments.steps or pipeline.config.num_inference_steps,
        "guidance_scale": pipeline.config.guidance_scale if arguments.guidance is None else arguments.guidance,
        "negative_prompt": arguments.negative_prompt,
        "think": pipeline.config.think if arguments.think is None else arguments.think,
        "max_new_tokens": arguments.max_new_tokens,
        "system_prompt": arguments.system_prompt,
    }
    result = pipeline(**call, generator=generator, streamer=Printer(pipeline.tokenizer, sys.stderr, keep_special=True))
    dtype = str(pipeline.transformer.dtype).removeprefix("torch.")
    setup = {"version": __version__, "model": arguments.model, "dtype": dtype, "lora": arguments.lora}
    save_picture(result.images[0], output, {**setup, "seed": arguments.seed, **call})
    print(f"seed {arguments.seed}", file=sys.stderr)
    print(output)


def _check(pipeline: Any, arguments: argparse.Namespace) -> None:
    from ..pipelines.family import GuidanceArguments
    from ..pipelines.noise import Noise
    from ..pipelines.request import Task

    think = pipeline.config.think if arguments.think is None else arguments.think
    texts = arguments.system_prompt, arguments.negative_prompt
    request = pipeline._read_request(Task.DRAWING, arguments.prompt, arguments.image, think, *texts)
    width, height = arguments.size or (None, None)
    pipeline._read_size(request, height, width, Noise(None, *pipeline._latent_format), 1)
    pipeline._guidance(request, GuidanceArguments(arguments.guidance, None, None, None))
