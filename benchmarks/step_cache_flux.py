"""Time the step cache beside the cache-dit package, on a small FLUX.1 with random weights.

pip install --no-deps --target PEER cache-dit
PYTHONPATH=PEER python -m benchmarks.step_cache_flux
"""

import argparse
import statistics
import tempfile
from functools import partial
from typing import Any

import cache_dit
import torch

from diffusers_unified import UnifiedPipeline
from tests import tiny, tiny_flux

from .small import parse_arguments
from .step_cache import psnr
from .timing import describe_machine, in_turns, seconds


class Contender:
    """A timer that draws with a new seed each time, and keeps the pictures."""

    def __init__(self, pipeline: Any, steps: int) -> None:
        self.draw = partial(tiny_flux.draw, pipeline, height=48, width=48, num_inference_steps=steps, output_type="pil")
        self.last_block, self.pictures, self.passes = pipeline.transformer.single_transformer_blocks[-1], [], []

    def __call__(self) -> float:
        generator = tiny.seeded(len(self.pictures))
        with tiny.recorded(self.last_block) as passes:
            taken = seconds(lambda: self.pictures.extend(self.draw(generator=generator)))
        self.passes.append(len(passes))
        return taken


def smooth_in_time(model: Any) -> None:
    """Random weights make every step unlike the last. Keep only the timestep's waves that turn less than once."""
    model.time_text_embed.timestep_embedder.linear_1.weight.data.unflatten(1, (2, 128))[:, :, :71] = 0


def ours(folder: str, method: str) -> Any:
    pipeline = UnifiedPipeline.from_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    pipeline.enable_step_cache(method)
    return pipeline


def peer(folder: str, calibrator: Any = None, **settings: Any) -> Any:
    pipeline = tiny_flux.stock(folder)
    # cache-dit patches the pipeline's class, so each gets one of its own.
    pipeline.__class__ = type("FluxPipeline", (type(pipeline),), {})
    cache_dit.enable_cache(pipeline, cache_config=cache_dit.DBCacheConfig(**settings), calibrator_config=calibrator)
    return pipeline


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--fewer", type=int, nargs="+", default=[12], help="steps to try with no cache")
    parser.add_argument("--rough", action="store_true", help="leave the timestep's embedder wholly random")
    parser.add_argument("--repeats", type=int, default=3)
    args = parse_arguments(parser, steps=10, fewer=[3], repeats=1)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        original = tiny_flux.build(layers=10)
        if not args.rough:
            smooth_in_time(original.transformer)
        original.save_pretrained(folder)
        pipelines = {
            "diffusers, no cache": tiny_flux.stock(folder),
            "Ours, default": ours(folder, "taylor"),
            "Ours, first-block": ours(folder, "first-block"),
            "cache-dit, default": peer(folder),
            "cache-dit, first block and TaylorSeer": peer(
                folder, cache_dit.TaylorSeerCalibratorConfig(), Fn_compute_blocks=1, max_warmup_steps=3
            ),
        }
        contenders = {name: Contender(pipeline, args.steps) for name, pipeline in pipelines.items()}
        contenders |= {f"diffusers, {n} steps": Contender(tiny_flux.stock(folder), n) for n in args.fewer}
        times = in_turns(list(contenders.values()), args.repeats)
    exact = next(iter(contenders.values()))
    print(f"{describe_machine()}, cache-dit {cache_dit.__version__}\n| Run | Whole passes | Time | Speed-up | PSNR |")
    for (name, own), taken in zip(contenders.items(), times, strict=True):
        quality = "" if own is exact else f"{statistics.mean(map(psnr, own.pictures, exact.pictures)):.1f} dB"
        print(f"| {name} | {statistics.mean(own.passes):.0f} | {taken:.2f} s | {times[0] / taken:.2f}x | {quality} |")


if __name__ == "__main__":
    main()
