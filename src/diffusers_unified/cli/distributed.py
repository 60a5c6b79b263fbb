"""Commands under torchrun. Every rank computes, and the first alone reads, prints and writes."""

import argparse
import os
import re
import warnings
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline

Value = TypeVar("Value")
_DEGREE = re.compile(r"\s*(tensor|sequence|guidance|expert|timeout)\s*=\s*(\d+)\s*")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--parallel",
        type=degrees,
        metavar="MODE=N,...",
        help="under torchrun: degrees of tensor, sequence, guidance and expert, and timeout=SECONDS "
        "(default: tensor, on all ranks)",
    )


def degrees(text: str) -> dict[str, int]:
    entries = [_DEGREE.fullmatch(entry) for entry in text.split(",")]
    found = {entry[1]: int(entry[2]) for entry in entries if entry}
    if len(found) != len(entries):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of modes and degrees, such as tensor=2,guidance=2")
    return found


def is_first() -> bool:
    return _processes() == 1 or os.environ.get("RANK", "0") == "0"


def parallel_config(arguments: argparse.Namespace, default_mode: str = "tensor") -> dict[str, int] | None:
    """Also narrows `arguments.device` to this rank's, and silences the warnings that the first rank gives too."""
    if _processes() == 1:
        return arguments.parallel
    from ..parallel.devices import rank_device

    if not is_first():
        warnings.simplefilter("ignore")
    if arguments.max_memory is not None and "=" not in arguments.max_memory:
        arguments.device = str(rank_device(arguments.device))
    given = arguments.parallel or {}
    if given.keys() - {"timeout"}:
        return given
    return {default_mode: _processes()} | given


def from_first(pipeline: "DiffusionPipeline", local: Value) -> Value:
    """The first rank's value, however long it takes."""
    from ..parallel.ranks import ranks_of

    return ranks_of(pipeline.transformer).patient.gather_objects(local)[0]


def record_success() -> None:
    if _processes() > 1:
        from ..parallel import ranks

        ranks.record_success()


def _processes() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))
