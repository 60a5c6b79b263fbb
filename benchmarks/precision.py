"""The error of bfloat16, float16 and tiled decoding against plain float32, in pixel values from 0 to 1.

python -m benchmarks.precision
"""

import argparse
import warnings

import torch

from diffusers_unified import UnifiedPipeline

from .checkpoints import TEMPLATES
from .small import parse_arguments


def draw(name: str | None, dtype: torch.dtype, steps: int, tiled: bool = False) -> torch.Tensor:
    pipeline = UnifiedPipeline.from_pretrained(name and TEMPLATES / name, dtype=dtype)
    pipeline.set_progress_bar_config(disable=True)
    if tiled:
        pipeline.vae.register_to_config(sample_size=192)
        pipeline.vae.enable_tiling()
    side = 256 if hasattr(pipeline, "vae") else 64
    options = {"height": side, "width": side, "num_inference_steps": steps, "think": False, "system_prompt": ""}
    prompts = ["a red circle", "a blue square on black"]
    return pipeline(prompts, generator=torch.Generator().manual_seed(0), output_type="pt", **options).images


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--names", nargs="+", default=sorted(folder.name for folder in TEMPLATES.iterdir()))
    args = parse_arguments(parser, steps=1, names=["sensenova-u1-moe"])
    warnings.filterwarnings("ignore", ".*far from the area")
    print("| Model | bfloat16: mean, largest | float16: mean, largest |")
    for name in (None, *args.names):
        exact = draw(name, torch.float32, args.steps)
        errors = ((draw(name, dtype, args.steps) - exact).abs() for dtype in (torch.bfloat16, torch.float16))
        print(f"| {name or 'built-in'} | {' | '.join(f'{e.mean():.2g}, {e.max():.2g}' for e in errors)} |", flush=True)
    name = "hunyuan-image-3-instruct"
    error = (draw(name, torch.float32, args.steps, tiled=True) - draw(name, torch.float32, args.steps)).abs()
    print(f"{name} in 2 x 2 tiles: mean {error.mean():.2g}, largest {error.max():.2g}")


if __name__ == "__main__":
    main()
