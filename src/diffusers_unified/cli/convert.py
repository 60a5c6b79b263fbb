"""Write a checkpoint as a diffusers folder, quantised or linked if you like. Run it again to resume."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from . import options

if TYPE_CHECKING:
    from ..quantization.config import QuantizationConfig

_SHARD_SIZE = "5GB"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="folder, single file or Hub id of a pipeline, or a transformers language model")
    add("output", help="folder to write")
    add("--revision", help="branch, tag or commit on the Hub")
    options.add_single_file_options(parser)
    add("--link", action="store_true", help="copy no weights: the folder points at the model's commit or folder")
    add("--push-to-hub", metavar="REPOSITORY", help="also upload the folder")
    add("--private", action="store_true", help="create that repository as private")
    add("--max-shard-size", default=_SHARD_SIZE, metavar="SIZE", help="default: 5GB")
    options.add_memory_options(parser)
    add("--modules", nargs="+", metavar="NAME", help="experts, all, or parts of names (default: experts, if any)")
    add("--group-size", type=options.positive, metavar="N", help="inputs that share a 4-bit scale (default: 64)")
    add("--rank", type=options.positive, metavar="N", help="of SVDQuant's 16-bit branch (default: 32)")
    add("--quantize-activations", action="store_true", default=None, help="SVDQuant with 4-bit activations")
    add("--calibration-prompts", type=Path, metavar="FILE", help="for SVDQuant, one a line (default: built in)")


def run(arguments: argparse.Namespace) -> None:
    from ..memory.budget import parse_bytes
    from ..pipelines.pushing import Destination
    from ..tools.convert import convert_checkpoint
    from ..tools.link import link_checkpoint

    if arguments.private and not arguments.push_to_hub:
        raise ValueError("--private has no effect without --push-to-hub. Add that.")
    destination = Destination(arguments.push_to_hub, arguments.private or None) if arguments.push_to_hub else None
    repository = options.repository(arguments)
    load_options = options.load_options(arguments, quantization=_quantization(arguments))
    if arguments.link:
        _refuse_weight_options(arguments)
        link_checkpoint(repository, arguments.output, load_options, destination)
    else:
        shard_size = parse_bytes(arguments.max_shard_size)
        convert_checkpoint(repository, arguments.output, load_options, shard_size, destination)
    print(arguments.output)


def _refuse_weight_options(arguments: argparse.Namespace) -> None:
    given = {
        "--quantize": arguments.quantize is not None,
        "--max-memory": arguments.max_memory is not None,
        "--max-shard-size": arguments.max_shard_size != _SHARD_SIZE,
    }
    for flag, is_given in given.items():
        if is_given:
            raise ValueError(f"--link writes no weights, so {flag} has no effect. Remove one of the two.")


def _quantization(arguments: argparse.Namespace) -> "QuantizationConfig | None":
    from ..checkpoints.text import read_text, tidy_prompt, without_code_fence
    from ..quantization.config import QuantizationConfig

    names = ("modules", "group_size", "rank", "quantize_activations", "calibration_prompts")
    given = {name: getattr(arguments, name) for name in names if getattr(arguments, name) is not None}
    if arguments.quantize is None:
        if given:
            flag = next(iter(given)).replace("_", "-")
            raise ValueError(f"--{flag} has no effect without --quantize. Add that.")
        return None
    if file := arguments.calibration_prompts:
        text = without_code_fence(read_text(file.expanduser()))
        lines = tidy_prompt(text).split("\n")
        given["calibration_prompts"] = [line.strip() for line in lines if line]
        if not given["calibration_prompts"]:
            raise ValueError(f"{file} has no prompt. Write one on each line, or leave out --calibration-prompts.")
    return QuantizationConfig(arguments.quantize, **given)
