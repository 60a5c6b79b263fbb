"""Time a denoising step, and an experts layer at the real width, beside their own matrix products and attention.

python -m benchmarks.overhead
"""

import argparse
import time
import warnings
from pathlib import Path

import torch

from diffusers_unified import UnifiedPipeline
from diffusers_unified.layers.experts import Experts, route
from diffusers_unified.layers.feed_forward import FusedSwiGLU

from .checkpoints import DEFAULT_FOLDER, MID_SIZE, mid_size
from .publisher import PROMPT
from .timing import Products, describe_machine, in_turns, seconds


def denoising_step(checkpoint: Path, args: argparse.Namespace) -> list[float]:
    """A guided step at 1024 tokens: the time from the end of one step to the end of the next."""
    pipeline = UnifiedPipeline.from_pretrained(checkpoint, dtype=args.dtype, device_map=args.device)
    pipeline.set_progress_bar_config(disable=True)
    side = 32 * pipeline._cell_size
    options = {"height": side, "width": side, "think": False, "system_prompt": "", "generator": torch.Generator()}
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

    pipeline(PROMPT, num_inference_steps=args.repeats + 3, callback_on_step_end=after_step, **options)
    return in_turns([iter(whole).__next__, iter(bare).__next__], args.repeats)


@torch.no_grad()
def experts_layer(args: argparse.Namespace) -> list[float]:
    """HunyuanImage-3.0's 4096 x 3072 experts, with 512 tokens each on average. A token takes 2 of 4."""
    with torch.device(args.device):
        layer = Experts(FusedSwiGLU(4096, 3072) for _ in range(4)).to(getattr(torch, args.dtype))
        inputs = torch.randn(1024, 4096, dtype=getattr(torch, args.dtype)), *route(torch.randn(1024, 4), 2)
    with Products() as products:
        layer(*inputs)
    return in_turns([lambda: seconds(lambda: layer(*inputs)), lambda: seconds(products.replay)], args.repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER, help="where to keep the checkpoints")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", ".*far from the area")
    print(f"{describe_machine()}\n| Work | Whole | Products alone | Ratio |")
    works = {f"step of {name}": lambda n=name: denoising_step(mid_size(n, args.folder), args) for name in MID_SIZE}
    for label, work in {**works, "experts layer": lambda: experts_layer(args)}.items():
        whole, bare = work()
        print(f"| {label} | {whole:.3f} s | {bare:.3f} s | {whole / bare:.2f} |", flush=True)


if __name__ == "__main__":
    main()
