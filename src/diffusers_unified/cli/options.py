"""The options that commands share."""

import argparse
import math
import re
import secrets
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from ..engine.limits import check_pixels

if TYPE_CHECKING:
    import torch
    from diffusers import DiffusionPipeline

    from ..checkpoints.hub import Repository
    from ..engine.params import GenerationParams
    from ..loading.options import LoadOptions
    from ..quantization.config import QuantizationConfig

Value = TypeVar("Value")
_LORA_HELP = "adapter: a path, a Hub id, or owner/repository/name.safetensors; repeat to stack"


def add_model_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-i", "--image", action="append", default=[], help="input image; repeat for several")
    add("--think", action=argparse.BooleanOptionalAction, help="reason in words first")
    add("--seed", type=seed, help="default: a new one each time")
    add("--system-prompt", metavar="TEXT", help="replaces the model's own; '' for none")
    add("--max-new-tokens", type=positive, metavar="N", help="the most tokens to generate")
    add_loading_options(parser)


def add_loading_options(parser: argparse.ArgumentParser, lora_help: str = _LORA_HELP) -> None:
    add = parser.add_argument
    add("-m", "--model", help="folder, single file or Hub id (default: the built-in toy, which knows only shapes)")
    add_single_file_options(parser)
    add("--revision", help="branch, tag or commit on the Hub; v1 or v2 of the built-in toy")
    add("--lora", action="append", default=[], type=lora, metavar="FILE[:SCALE]", help=lora_help)
    add("--device", default="auto", help="such as cpu, cuda:1 or mps (default: auto, for every GPU)")
    add_memory_options(parser)
    add_cpu_experts_option(parser)


def add_cpu_experts_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cpu-experts",
        action=argparse.BooleanOptionalAction,
        help="for text, multiply the experts that the GPU lacks on the CPU, or copy them (default: the faster)",
    )


def add_single_file_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config", metavar="MODEL", help="folder or Hub id with what a single file lacks (default: the publisher's)")
    add("--companion", action="append", default=[], metavar="FILE", help="a single file's VAE, vision tower or head")


def repository(arguments: argparse.Namespace) -> "Repository":
    """From the model, --revision, --config and --companion."""
    from ..pipelines.single_file import model_repository

    revision = getattr(arguments, "revision", None)
    return model_repository(arguments.model, revision, arguments.config, arguments.companion)


def add_memory_options(parser: argparse.ArgumentParser, quantize: bool = True) -> None:
    add = parser.add_argument
    add("--dtype", choices=("float32", "bfloat16", "float16"), help="default: the checkpoint's")
    if quantize:
        add("--quantize", choices=("int8", "int4", "svdquant-int4"), help="store the large matrices in fewer bits")
    add(
        "--max-memory",
        metavar="SIZE",
        help="for weights: 24GiB, or by device as 0=20GiB,cpu=48GiB (default: what is free)",
    )


def max_memory(arguments: argparse.Namespace) -> "dict[torch.device, int] | None":
    """A bare size is for the device that computes. The host then keeps the budget that its free memory allows."""
    if arguments.max_memory is None:
        return None
    from ..memory.budget import CPU, Budget, parse_bytes, parse_device

    if "=" in arguments.max_memory:
        sizes = {}
        for entry in arguments.max_memory.split(","):
            name, _, amount = entry.partition("=")
            parsed = parse_device(name.strip())
            sizes[parsed] = parse_bytes(amount)
        return sizes
    device = getattr(arguments, "device", "auto")
    free = Budget.free(0, None if device == "auto" else parse_device(device))
    amount = arguments.max_memory.strip()
    size = parse_bytes(amount)
    if amount[-1].isdigit() and 0 < size < 1024:  # no weights fit in that, so the number has lost its unit
        raise ValueError(f"--max-memory reads {amount} as a number of bytes. Add a unit, as in {amount}GiB.")
    sizes = {free.main: size}
    if free.host:
        sizes[CPU] = free.host
    return sizes


def positive(text: str) -> int:
    return _whole(text, 1, 2**31 - 1, "a positive whole number below 2**31")


def seed(text: str) -> int:
    return _whole(text, 0, 2**63 - 1, "a whole number from 0 to 2**63 - 1")


def port(text: str) -> int:
    return _whole(text, 1, 65535, "a port from 1 to 65535")


def _whole(text: str, least: int, most: int, expected: str) -> int:
    if not text.isdecimal() or len(text) > 30 or not least <= int(text) <= most:
        raise argparse.ArgumentTypeError(f"{text!r:.80} is not {expected}")
    return int(text)


def number(text: str) -> float:
    try:
        value = float(text)
        if math.isfinite(value):
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r:.80} is not a number, such as 3.5")


def size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d+)\s*[xX*\u00d7]\s*(\d+)\s*", text)
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r:.80} is not WIDTHxHEIGHT, such as 1024x768")
    width, height = positive(match[1]), positive(match[2])
    try:
        check_pixels(width, height)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error).removesuffix(".")) from None
    return width, height


def lora(text: str) -> tuple[str, float]:
    """Only a number after the last colon is a scale: Windows paths have a colon too."""
    path, _, scale = text.rpartition(":")
    try:
        if path and math.isfinite(float(scale)):
            return path, float(scale)
    except ValueError:
        pass
    return text, 1.0


def read_field(kind: Callable[[str], Value], text: str, label: str) -> Value | None:
    """A field of the page, read as the flag of that kind is. None if it is empty."""
    try:
        return kind(text.strip()) if text.strip() else None
    except argparse.ArgumentTypeError as error:
        raise ValueError(f"{label}: {error}.") from None


def adapter_name(index: int) -> str:
    return f"lora_{index}"


def seeded_generator(arguments: argparse.Namespace) -> "torch.Generator":
    """Fills in `arguments.seed`. There is no fixed default: editing with an image's own seed ruins it."""
    import torch

    if arguments.seed is None:
        arguments.seed = secrets.randbelow(2**32)
    return torch.Generator().manual_seed(arguments.seed)


def load_options(
    arguments: argparse.Namespace,
    parallel: dict[str, int] | None = None,
    quantization: "QuantizationConfig | None" = None,
) -> "LoadOptions":
    """From --dtype, --device, --max-memory and --quantize. Unlike in Python, a named device may stream too."""
    from ..loading.options import LoadOptions

    options = LoadOptions.parse(
        dtype=arguments.dtype,
        device_map=getattr(arguments, "device", "auto"),
        max_memory=max_memory(arguments),
        quantization_config=quantization or getattr(arguments, "quantize", None),
        parallel_config=parallel,
    )
    options = replace(options, cpu_experts=getattr(arguments, "cpu_experts", None))
    return options if parallel else replace(options, automatic=True)


def load_pipeline(
    arguments: argparse.Namespace,
    call: "Callable[[DiffusionPipeline], GenerationParams] | None" = None,
    parallel: dict[str, int] | None = None,
    replacements: dict[str, object] | None = None,
) -> "DiffusionPipeline":
    """The call and the adapters are checked on the model without its weights, which can take hours to download."""
    from ..checkpoints.builtin import FIRST_VERSION, builtin_repository
    from ..checkpoints.hub import Repository
    from ..lora.files import read_adapter
    from ..pipelines.loading import fill_pipeline, open_pipeline
    from ..pipelines.registry import family_of

    options = load_options(arguments, parallel)
    empty = open_pipeline(repository(arguments), options, replacements)
    family = family_of(empty.pipeline)
    if call is not None:
        family.create_job(call(empty.pipeline))
    for path, _ in arguments.lora:
        family.check_adapter(path)
    if arguments.model is None and arguments.revision is None and arguments.lora:
        # Once the built-in model is quantised or streamed, an adapter cannot change its version any more.
        first = read_adapter(Repository(arguments.lora[0][0]), None)
        if first.builtin_version == FIRST_VERSION:
            empty = open_pipeline(builtin_repository(FIRST_VERSION), options, replacements)

    pipeline = fill_pipeline(empty, options)
    names = [adapter_name(index) for index in range(len(arguments.lora))]
    for name, (path, _) in zip(names, arguments.lora, strict=True):
        pipeline.load_lora_weights(path, name)
    if names:
        pipeline.set_adapters(names, [scale for _, scale in arguments.lora])
    return pipeline
