"""The error of bfloat16, float16 and tiled decoding against plain float32, in pixel values from 0 to 1.

python -m benchmarks.precision
"""

import warnings

import torch

from diffusers_unified import UnifiedPipeline

from .checkpoints import TEMPLATES


def draw(name: str | None, dtype: torch.dtype, tiled: bool = False) -> torch.Tensor:
    pipeline = UnifiedPipeline.from_pretrained(name and TEMPLATES / name, dtype=dtype)
    pipeline.set_progress_bar_config(disable=True)
    if tiled:
        pipeline.vae.register_to_config(sample_size=192)
        pipeline.vae.enable_tiling()
    side = 256 if hasattr(pipeline, "vae") else 64
    options = {"height": side, "width": side, "num_inference_steps": 8, "think": False, "system_prompt": ""}
    prompts = ["a red circle", "a blue square on black"]
    return pipeline(prompts, generator=torch.Generator().manual_seed(0), output_type="pt", **options).images


def main() -> None:
    warnings.filterwarnings("ignore", ".*far from the area")
    print("| Model | bfloat16: mean, largest | float16: mean, largest |")
    for name in (None, *sorted(folder.name for folder in TEMPLATES.iterdir())):
        exact = draw(name, torch.float32)
        errors = ((draw(name, dtype) - exact).abs() for dtype in (torch.bfloat16, torch.float16))
        print(f"| {name or 'built-in'} | {' | '.join(f'{e.mean():.2g}, {e.max():.2g}' for e in errors)} |", flush=True)
    name = "hunyuan-image-3-instruct"
    error = (draw(name, torch.float32, tiled=True) - draw(name, torch.float32)).abs()
    print(f"{name} in 2 x 2 tiles: mean {error.mean():.2g}, largest {error.max():.2g}")


if __name__ == "__main__":
    main()
