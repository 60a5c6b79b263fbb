"""The planner's figures for the real releases on a 24 GB card with 64 GB of memory, from sparse files.

python -m benchmarks.full_size_plans FOLDER_OF_RELEASES
"""

import argparse
from dataclasses import replace
from pathlib import Path

from diffusers_unified.checkpoints.hub import Repository
from diffusers_unified.layers.forward_batch import Stage
from diffusers_unified.loading.options import LoadOptions
from diffusers_unified.memory.budget import parse_bytes
from diffusers_unified.memory.forecast import attention_operations, pass_cost
from diffusers_unified.memory.plan import plan_from_budget
from diffusers_unified.memory.speeds import Speeds
from diffusers_unified.tools.plan import ModelOutline, describe_plan, read_outline
from diffusers_unified.training.footprint import step_bytes
from diffusers_unified.training.settings import TrainingSettings

from .checkpoints import DEFAULT_FOLDER
from .rehearsal import write_sparse_checkpoint
from .small import parse_arguments

RELEASES = ("SenseNova-U1-8B-MoT", "SenseNova-U1-A3B-MoT", "HunyuanImage-3.0-Instruct")
_GIB = 2**30
# Assumed, not measured: an RTX 4090 on PCIe 4, an NVMe disk, and a desktop's memory.
_SPEEDS = Speeds(disk=5e9, link=25e9, memory=900e9, operations=150e12, cpu_experts=40e9)


def outline_of(name: str, format: str | None, args: argparse.Namespace) -> ModelOutline:
    if not (folder := args.folder / f"sparse-{name}").exists():
        write_sparse_checkpoint(args.releases / name, folder)
    options = LoadOptions.parse(max_memory={"cuda:0": args.gpu, "cpu": args.host}, quantization_config=format)
    return read_outline(Repository(folder), options)


def forecast_seconds(outline: ModelOutline, activation_room: int) -> list[float]:
    """Of a token with its experts copied, a token with them on the CPU, a step, and all steps of an image."""
    plan = plan_from_budget(outline.units, replace(outline.budget(), activation_room=activation_room))
    tokens = [pass_cost(replace(plan, cpu_experts=on_cpu), Stage.TEXT, 1) for on_cpu in (False, True)]
    workload = outline.workload
    attention = attention_operations(outline.config, workload)
    step = pass_cost(plan, Stage.DENOISING, workload.step_tokens, attention).seconds(_SPEEDS, overlap=True)
    return [*(token.seconds(_SPEEDS, overlap=False) for token in tokens), step, step * workload.steps]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("releases", type=Path)
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER, help="where to keep the checkpoints")
    parser.add_argument("--names", nargs="*", default=RELEASES, help="of the releases whose sizes are listed")
    parser.add_argument("--timed", default="HunyuanImage-3.0-Instruct-Distil", help="the one whose times are forecast")
    parser.add_argument("--gpu", default="14GiB", help="for weights")
    parser.add_argument("--host", default="44GiB", help="for weights")
    parser.add_argument("--activations", default="7GiB", help="the room that an automatic budget leaves on the GPU")
    args = parse_arguments(parser, names=RELEASES[:1], timed=RELEASES[0])
    print("| GiB | Format | Weights | Least for weights | An image | Training | Read from disk a step |")
    for name in args.names:
        for format in (None, "int4"):
            outline = outline_of(name, format, args)
            plan = describe_plan(outline)
            training, _ = step_bytes(outline.pipeline, TrainingSettings(), {Stage.DENOISING})
            sizes = plan["weight_bytes"], plan["minimum_bytes"], plan["activation_bytes"], training
            cells = " | ".join(f"{size / _GIB:.1f}" for size in (*sizes, plan["step"]["disk_bytes"]))
            print(f"| {name} | {format or 'bfloat16'} | {cells} |", flush=True)
    print(f"Forecast for {args.timed} at {_SPEEDS}")
    print("| Seconds | A token, experts copied | A token, experts on the CPU | A step | All steps |")
    for format in (None, "int4"):
        times = forecast_seconds(outline_of(args.timed, format, args), parse_bytes(args.activations))
        print(f"| {format or 'bfloat16'} | {' | '.join(f'{seconds:.3g}' for seconds in times)} |", flush=True)


if __name__ == "__main__":
    main()
