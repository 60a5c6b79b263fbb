"""Generate an image, or edit the images given with -i."""

import argparse
import sys
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

from . import distributed, options

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline

    from ..engine.params import GenerationParams


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", nargs="?")
    add("--prompts", metavar="FILE", help="a prompt on each line, or JSON Lines with each one's settings")
    add("-n", dest="count", type=options.positive, default=1, metavar="N", help="images for each prompt (default: 1)")
    add("--batch-size", type=options.positive, default=4, metavar="N", help="the most images at once (default: 4)")
    add("--from", dest="source", metavar="PNG", help="take the prompt and the settings from an image's record")
    add("-o", "--output", metavar="FILE", help="default: the next free out-N.png; for several images, a folder")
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
    if arguments.prompt is not None and arguments.prompts is not None:
        raise ValueError("There is both a prompt and --prompts. Remove one of them.")
    if arguments.source is not None:
        from .replay import apply_record

        apply_record(arguments, arguments.source)
    if arguments.prompt is None and arguments.prompts is None:
        raise ValueError("The prompt is missing. Give one, a file of them with --prompts, or an image with --from.")
    arguments.parallel = distributed.parallel_config(arguments, "sequence" if arguments.transformer else "tensor")
    _warn_of_reused_seed(arguments)
    if arguments.prompts is None and arguments.count == 1:
        _generate_one(arguments)
        return

    from .batch import Batch

    batch = Batch(arguments)
    with batch.claiming_folder():
        batch.run(_load(arguments, batch.check))


def _generate_one(arguments: argparse.Namespace) -> None:
    from ..engine.params import GenerationParams, Task
    from ..pipelines.registry import family_of
    from .image_files import choose_output
    from .recording import call_arguments, save_with_record

    output = choose_output(arguments.output) if distributed.is_first() else None
    generator = options.seeded_generator(arguments)  # of several ranks, only the first one's counts
    pipeline = _load(arguments, lambda empty: GenerationParams(**call_arguments(empty, arguments)))

    from .printing import Printer

    streamer = None
    if output and Task.TEXT in family_of(pipeline).tasks:
        streamer = Printer(pipeline.tokenizer, sys.stderr, keep_special=True)
    result = pipeline(**call_arguments(pipeline, arguments), generator=generator, streamer=streamer)
    if output is None:
        return
    if arguments.output is None:  # another command may have taken the name meanwhile
        output = choose_output(None)
    save_with_record(result.images[0], output, pipeline, arguments)
    print(f"seed {arguments.seed}", file=sys.stderr)
    print(output)


def _load(
    arguments: argparse.Namespace, call: "Callable[[DiffusionPipeline], GenerationParams]"
) -> "DiffusionPipeline":
    from .replay import warn_of_other_system_prompt

    replacements = {"transformer": arguments.transformer} if arguments.transformer else None
    pipeline = options.load_pipeline(arguments, call, arguments.parallel, replacements)
    if arguments.step_cache:
        pipeline.enable_step_cache()
    if arguments.source is not None and arguments.system_prompt is None:
        warn_of_other_system_prompt(pipeline, arguments)
    return pipeline


def _warn_of_reused_seed(arguments: argparse.Namespace) -> None:
    from .image_files import recorded_seed

    for image in arguments.image if arguments.seed is not None else ():
        seed = recorded_seed(image)
        if seed is not None and 0 <= seed - arguments.seed < arguments.count:
            warnings.warn(f"{image} was made with this seed, which tends to ruin an edit. Use another.", stacklevel=1)
