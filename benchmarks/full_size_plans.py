"""The planner's figures for the real releases on a 24 GB card with 64 GB of memory, from sparse files.

python -m benchmarks.full_size_plans FOLDER_OF_RELEASES
"""

import argparse
from pathlib import Path

from diffusers_unified.checkpoints.hub import Repository
from diffusers_unified.layers.forward_batch import Stage
from diffusers_unified.loading.options import LoadOptions
from diffusers_unified.tools.plan import describe_plan, read_outline
from diffusers_unified.training.footprint import step_bytes
from diffusers_unified.training.settings import TrainingSettings

from .checkpoints import DEFAULT_FOLDER
from .rehearsal import write_sparse_checkpoint
from .small import parse_arguments

RELEASES = ("SenseNova-U1-8B-MoT", "SenseNova-U1-A3B-MoT", "HunyuanImage-3.0-Instruct")
_GIB = 2**30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("releases", type=Path)
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER, help="where to keep the checkpoints")
    parser.add_argument("--names", nargs="+", default=RELEASES, help="of the releases")
    parser.add_argument("--gpu", default="14GiB", help="for weights")
    parser.add_argument("--host", default="44GiB", help="for weights")
    args = parse_arguments(parser, names=RELEASES[:1])
    print("| GiB | Format | Weights | Least for weights | Drawing | Training | Read from disk a step |")
    for name in args.names:
        if not (folder := args.folder / f"sparse-{name}").exists():
            write_sparse_checkpoint(args.releases / name, folder)
        for format in (None, "int4"):
            options = LoadOptions.parse(max_memory={"cuda:0": args.gpu, "cpu": args.host}, quantization_config=format)
            outline = read_outline(Repository(folder), options)
            plan = describe_plan(outline)
            training, _ = step_bytes(outline.pipeline, TrainingSettings(), {Stage.DENOISING})
            sizes = plan["weight_bytes"], plan["minimum_bytes"], plan["activation_bytes"], training
            cells = " | ".join(f"{size / _GIB:.1f}" for size in (*sizes, plan["step"]["disk_bytes"]))
            print(f"| {name} | {format or 'bfloat16'} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
