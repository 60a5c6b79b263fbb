"""Score a model on prompts that training never saw: every task has a held-out combination of colour, form and place.

cd scripts && python -m builtin_model.score
"""

import argparse
import random
from collections.abc import Callable
from dataclasses import replace

import torch
from PIL import Image

from diffusers_unified import UnifiedPipeline

from . import language
from .checker import read_scene
from .scenes import COLOURS, FORMS, PLACES, RADII, SIDE, Scene, Shape, picture, random_scene, random_shape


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


def inpaints(pipeline: UnifiedPipeline, rng: random.Random) -> bool:
    """One of two shapes is masked, and the prompt describes the scene with a held-out shape in its place."""
    while True:
        scene = random_scene(rng, single_share=0)
        masked, kept = rng.sample(scene.shapes, 2)
        new = random_shape(rng, masked.place)
        if new.held_out and new != masked:
            result = Scene.of([new, kept], scene.background)
            return _repaints(pipeline, rng, language.request(rng, result), scene, masked, edit=False) == result


def inpaints_by_instruction(pipeline: UnifiedPipeline, rng: random.Random) -> bool:
    """The same, but the model is shown the image and told to change the masked shape's colour or form."""
    while True:
        scene = random_scene(rng, single_share=0)
        masked, kept = rng.sample(scene.shapes, 2)
        subject = f"the shape {language.WHERE[masked.place]}"
        if rng.random() < 0.5:
            new = replace(masked, colour=rng.choice(list(COLOURS)))
            instruction = f"make {subject} {new.colour}"
        else:
            new = replace(masked, form=rng.choice(FORMS))
            instruction = f"turn {subject} into a {new.form}"
        if new.held_out and new != masked:
            result = Scene.of([new, kept], scene.background)
            return _repaints(pipeline, rng, instruction, scene, masked, edit=True) == result


def _repaints(
    pipeline: UnifiedPipeline, rng: random.Random, prompt: str, scene: Scene, masked: Shape, edit: bool
) -> Scene | None:
    x, y = PLACES[masked.place]
    reach = RADII["large"] + 1
    mask = Image.new("L", (SIDE, SIDE))
    mask.paste(255, (x - reach, y - reach, x + reach, y + reach))
    return read_scene(pipeline(prompt, picture(scene), mask_image=mask, edit=edit, generator=_generator(rng)).images[0])


def captions(pipeline: UnifiedPipeline, rng: random.Random) -> bool:
    """Right if the caption is, word for word."""
    scene = held_out_scene(rng)
    request = language.as_typed(rng, rng.choice(language.CAPTION_REQUESTS))
    return pipeline.generate_text(request, picture(scene), max_new_tokens=32).texts[0] == language.caption(scene)


TASKS: dict[str, Callable[[UnifiedPipeline, random.Random], bool]] = {
    "drawing": draws,
    "editing": edits,
    "inpainting": inpaints,
    "inpainting-by-instruction": inpaints_by_instruction,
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
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    args = parser.parse_args()
    pipeline = UnifiedPipeline.from_pretrained(args.model)
    pipeline.set_progress_bar_config(disable=True)
    for task in args.tasks:
        print(f"{task}: {score(pipeline, task, args.trials, args.seed):.1%} of {args.trials}", flush=True)


if __name__ == "__main__":
    main()
