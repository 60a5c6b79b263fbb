"""Score a model on prompts that training never saw: every task has a held-out combination of colour, form and place.

cd scripts && python -m builtin_model.score
"""

import argparse
import random
from collections.abc import Callable

import torch

from diffusers_unified import UnifiedPipeline

from . import language
from .checker import read_scene
from .scenes import Scene, picture, random_scene


def held_out_scene(rng: random.Random) -> Scene:
    while not (scene := random_scene(rng)).held_out:
        pass
    return scene


def draws(pipeline: UnifiedPipeline, rng: random.Random) -> bool:
    """Right if the picture shows the scene, and nothing else."""
    scene = held_out_scene(rng)
    return read_scene(pipeline(language.request(rng, scene), generator=_generator(rng)).images[0]) == scene


def edits(pipeline: UnifiedPipeline, rng: random.Random) -> bool:
    """Right if the change is made and all else is kept. The result has a held-out shape."""
    while True:
        scene = random_scene(rng)
        instruction, result = language.edit(rng, scene)
        if result.held_out:
            return read_scene(pipeline(instruction, picture(scene), generator=_generator(rng)).images[0]) == result


def captions(pipeline: UnifiedPipeline, rng: random.Random) -> bool:
    """Right if the caption is, word for word."""
    scene = held_out_scene(rng)
    request = language.as_typed(rng, rng.choice(language.CAPTION_REQUESTS))
    return pipeline.generate_text(request, picture(scene), max_new_tokens=32).texts[0] == language.caption(scene)


TASKS: dict[str, Callable[[UnifiedPipeline, random.Random], bool]] = {
    "drawing": draws,
    "editing": edits,
    "captioning": captions,
}


def score(pipeline: UnifiedPipeline, task: str, trials: int, seed: int = 0) -> float:
    rng = random.Random(f"{task} {seed}")
    return sum(TASKS[task](pipeline, rng) for _ in range(trials)) / trials


def _generator(rng: random.Random) -> torch.Generator:
    return torch.Generator().manual_seed(rng.getrandbits(32))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", help="default: the built-in model")
    parser.add_argument("--trials", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    pipeline = UnifiedPipeline.from_pretrained(args.model)
    pipeline.set_progress_bar_config(disable=True)
    for task in TASKS:
        print(f"{task}: {score(pipeline, task, args.trials, args.seed):.1%} of {args.trials}", flush=True)


if __name__ == "__main__":
    main()
