"""Time a picture on several ranks beside the same picture on the first rank alone. On the CPU a rank has one thread.

torchrun --nproc-per-node 2 -m benchmarks.parallel sensenova-u1-dense --modes guidance tensor sequence
"""

import argparse
import os
import time
import warnings
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import distributed

from diffusers_unified import UnifiedPipeline
from diffusers_unified.checkpoints.writing import staged_folder
from diffusers_unified.parallel.config import MODES
from diffusers_unified.parallel.devices import rank_device
from diffusers_unified.parallel.group import Group
from diffusers_unified.pipelines.registry import family_of
from tests import tiny_flux

from .checkpoints import DEFAULT_FOLDER, MID_SIZE, mid_size
from .small import parse_arguments
from .timing import describe_machine, in_turns, seconds


def mid_size_flux(parent: Path, small: bool) -> Path:
    sizes = {} if small else {"heads": 8, "head_size": 128}
    if not (folder := parent / ("small-flux" if small else "flux")).exists():
        with staged_folder(folder, "model_index.json") as staging:
            tiny_flux.build(**sizes).save_pretrained(staging)
    return folder


class Contender:
    """A pipeline's timer. It also keeps the last picture, and the last call's share of time in collectives."""

    def __init__(self, pipeline: Any, args: argparse.Namespace) -> None:
        pipeline.set_progress_bar_config(disable=True)
        if isinstance(pipeline, UnifiedPipeline):
            cell, options = family_of(pipeline).cell_size, {"think": False, "system_prompt": ""}
        else:
            cell, options = 2 * pipeline.vae_scale_factor, {"max_sequence_length": args.side**2 // 8}
        options |= {"height": args.side * cell, "width": args.side * cell, "num_inference_steps": args.steps}
        self.draw = partial(pipeline, "a red fox", output_type="pt", **options)

    def __call__(self) -> float:
        run, waits = Group._run, []

        def timed_run(*arguments: Any, **options: Any) -> None:
            started = time.perf_counter()
            run(*arguments, **options)
            waits.append(time.perf_counter() - started)

        def draw() -> None:
            self.picture = self.draw(generator=torch.Generator().manual_seed(0)).images

        with mock.patch.object(Group, "_run", timed_run):
            total = seconds(draw)
        self.waiting = sum(waits) / total
        return total


def together(contender: Contender | None) -> float:
    distributed.barrier()
    return contender() if contender else 0.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=[*MID_SIZE, "flux"])
    parser.add_argument("--modes", nargs="+", choices=MODES, default=["tensor", "sequence"])
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER, help="where to keep the checkpoints")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--side", type=int, default=16, help="of the picture, in tokens")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=3)
    args = parse_arguments(parser, side=4, steps=1, repeats=1)
    if "RANK" not in os.environ:
        parser.error("start it with torchrun")
    warnings.filterwarnings("ignore", ".*far from the area")
    torch.set_num_threads(1)
    distributed.init_process_group("gloo")
    is_first, ranks = distributed.get_rank() == 0, distributed.get_world_size()
    write = mid_size_flux if args.model == "flux" else partial(mid_size, args.model)
    checkpoint = partial(write, args.folder, args.small)
    if is_first:
        checkpoint()
    distributed.barrier()
    load = partial(UnifiedPipeline.from_pretrained, checkpoint(), dtype=args.dtype, device_map=rank_device(None))
    divided = {mode: Contender(load(parallel_config={mode: ranks}), args) for mode in args.modes}
    alone = Contender(load(), args) if is_first else None
    one, *several = in_turns([partial(together, own) for own in (alone, *divided.values())], args.repeats)
    if alone:
        print(f"{describe_machine()}\n| Mode | One rank | {ranks} ranks | Speed-up | In collectives | Largest error |")
        for (mode, own), taken in zip(divided.items(), several, strict=True):
            error = (own.picture - alone.picture).abs().max()
            print(f"| {mode} | {one:.2f} s | {taken:.2f} s | {one / taken:.2f}x | {own.waiting:.0%} | {error:.0e} |")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
