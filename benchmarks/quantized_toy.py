"""What quantising costs the built-in model: its checker's scores, and the error that each pathway brings.

python -m benchmarks.quantized_toy
"""

import argparse
import random

import torch

from builtin_model import language, score
from diffusers_unified import QuantizationConfig, UnifiedPipeline

from .small import parse_arguments


def load(config: QuantizationConfig | None = None) -> UnifiedPipeline:
    pipeline = UnifiedPipeline.from_pretrained(quantization_config=config)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def pictures(pipeline: UnifiedPipeline, count: int) -> torch.Tensor:
    rng = random.Random(0)
    prompts = [language.request(rng, score.held_out_scene(rng)) for _ in range(count)]
    return pipeline(prompts, generator=torch.Generator().manual_seed(0), output_type="pt").images


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--images", type=int, default=32, help="for the PSNR")
    args = parse_arguments(parser, trials=2, images=2)
    trials, original = args.trials, pictures(load(), args.images)
    print(f"| Quantised, attention and feed-forward | Format | PSNR of {args.images} pictures |")
    pathways = {"text pathway": ["?_proj", "mlp"], "denoising pathway": ["?_proj_mot_gen", "mlp_mot_gen"]}
    for label, modules in pathways.items():
        for format in ("int8", "int4"):
            quantized = load(QuantizationConfig(format, modules=modules))
            error = (pictures(quantized, args.images) - original).square().mean()
            print(f"| {label} | {format} | {-10 * error.log10():.1f} dB |", flush=True)
    print(f"| Weights | {' | '.join(score.TASKS)} | of {trials} each")
    for label, pipeline in (("original", load()), ("int4 experts", load(QuantizationConfig()))):
        print(f"| {label} | {' | '.join(f'{score.score(pipeline, task, trials):.1%}' for task in score.TASKS)} |")


if __name__ == "__main__":
    main()
