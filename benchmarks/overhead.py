"""Time a denoising step, and an experts layer at the real width, beside their own matrix products and attention.

python -m benchmarks.overhead
"""

import argparse
import time
import warnings
from functools import partial
from pathlib import Path

import torch

from diffusers_unified import UnifiedPipeline
from diffusers_unified.layers.experts import Experts, route
from diffusers_unified.layers.feed_forward import FusedSwiGLU
from diffusers_unified.pipelines.registry import family_of

from .checkpoints import DEFAULT_FOLDER, MID_SIZE, mid_size
from .publisher import PROMPT
from .small import parse_arguments
from .timing import Products, describe_machine, in_turns, seconds


def denoising_step(name: str, args: argparse.Namespace) -> list[float]:
    checkpoint = mid_size(name, args.folder, args.small)
    pipeline = UnifiedPipeline.from_pretrained(checkpoint, dtype=args.dtype, device_map=args.device)
    pipeline.set_progress_bar_config(disable=True)
    side = args.side * family_of(pipeline).cell_size
    return step_and_products(pipeline, args.repeats, height=side, width=side, system_prompt="")


def step_and_products(pipeline: UnifiedPipeline, repeats: int, **options: object) -> list[float]:
    """The seconds from the end of one step to the end of the next, and those of the step's products alone."""
    options |= {"think": False, "generator": torch.Generator()}
    products, whole, bare, started = Products(), [], [], 0.0

    def after_step(_: object, step: int, *__: object) -> None:
        nonlocal started
        seconds(lambda: None)  # waits for the device
        if step == 0:
            products.__enter__()
        elif step == 1:
            products.__exit__(None, None, None)
        else:
            whole.append(time.perf_counter() - started)
            bare.append(seconds(products.replay))
        started = time.perf_counter()

    pipeline(PROMPT, num_inference_steps=repeats + 3, callback_on_step_end=after_step, **options)
    if not products.calls:
        raise RuntimeError("No matrix product was recorded in the step.")
    return in_turns([iter(whole).__next__, iter(bare).__next__], repeats)


@torch.no_grad()
def experts_layer(args: argparse.Namespace) -> list[float]:
    """HunyuanImage-3.0's 4096 x 3072 experts, with 512 tokens each on average. A token takes 2 of 4."""
    width, inner_width = (64, 48) if args.small else (4096, 3072)
    with torch.device(args.device):
        layer = Experts(FusedSwiGLU(width, inner_width) for _ in range(4)).to(getattr(torch, args.dtype))
        inputs = torch.randn(1024, width, dtype=getattr(torch, args.dtype)), *route(torch.randn(1024, 4), 2)
    with Products() as products:
        layer(*inputs)
    return in_turns([lambda: seconds(lambda: layer(*inputs)), lambda: seconds(products.replay)], args.repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER, help="where to keep the checkpoints")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--side", type=int, default=32, help="of the image, in tokens")
    args = parse_arguments(parser, side=4, repeats=1)
    warnings.filterwarnings("ignore", ".*far from the area")
    print(f"{describe_machine()}\n| Work | Whole | Products alone | Ratio |")
    works = {f"step of {name}": partial(denoising_step, name, args) for name in MID_SIZE}
    for label, work in {**works, "experts layer": partial(experts_layer, args)}.items():
        whole, bare = work()
        print(f"| {label} | {whole:.3f} s | {bare:.3f} s | {whole / bare:.2f} |", flush=True)


if __name__ == "__main__":
    main()
