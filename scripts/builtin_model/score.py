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
from .scenes import COLOURS, FORMS, PLACES, RADII, SIDE, Scene, Shape, picture, random_frame, random_scene, random_shape

Messages = list[dict[str, object]]


def held_out_scene(rng: random.Random) -> Scene:
    while not (scene := random_scene(rng)).held_out:
        pass
    return scene


def held_out_pair(rng: random.Random) -> Scene:
    """Its two shapes differ in colour and in form, so an answer about the wrong one is wrong."""
    while True:
        scene = random_scene(rng, single_share=0)
        first, second = scene.shapes
        if scene.held_out and first.colour != second.colour and first.form != second.form:
            return scene


def draws(pipeline: UnifiedPipeline, rng: random.Random) -> bool:
    """Right if the picture shows the scene, and nothing else."""
    scene = held_out_scene(rng)
    return read_scene(pipeline(language.request(rng, scene), generator=_generator(rng)).images[0]) == scene


def edits(pipeline: UnifiedPipeline, rng: random.Random) -> bool:
    """Right if the change is made and all else is kept. The result has a held-out shape."""
    scene, instruction, result = _held_out_edit(rng)
    return read_scene(pipeline(instruction, picture(scene), generator=_generator(rng)).images[0]) == result


def _held_out_edit(rng: random.Random) -> tuple[Scene, str, Scene]:
    while True:
        scene = random_scene(rng)
        instruction, result = language.edit(rng, scene)
        if result.held_out:
            return scene, instruction, result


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


def answers(pipeline: UnifiedPipeline, rng: random.Random) -> bool:
    """A question about one of two shapes."""
    scene = held_out_pair(rng)
    return _answers(pipeline, rng, scene, picture(scene), [])


def answers_after_a_change(pipeline: UnifiedPipeline, rng: random.Random) -> bool:
    """The same, after one to three questions about another image. The messages are those that the page sends."""
    earlier, scene = held_out_pair(rng), held_out_pair(rng)
    messages: Messages = []
    for index in range(rng.randint(1, 3)):
        messages.append(_user_message(language.question(rng, earlier).text, None if index else picture(earlier)))
        messages.append({"role": "assistant", "content": pipeline.generate_text(messages, max_new_tokens=32).texts[0]})
    return _answers(pipeline, rng, scene, picture(scene), messages)


def answers_if_not_square(pipeline: UnifiedPipeline, rng: random.Random) -> bool:
    scene = held_out_pair(rng)
    return _answers(pipeline, rng, scene, picture(scene, random_frame(rng, scene)), [])


def edits_if_not_square(pipeline: UnifiedPipeline, rng: random.Random) -> bool:
    """Right if the result is the edited scene, in a square."""
    scene, instruction, result = _held_out_edit(rng)
    image = picture(scene, random_frame(rng, scene))
    output = pipeline(instruction, image, height=SIDE, width=SIDE, generator=_generator(rng))
    return read_scene(output.images[0]) == result


def _answers(pipeline: UnifiedPipeline, rng: random.Random, scene: Scene, image: Image.Image, past: Messages) -> bool:
    question = language.question_about(rng, scene, rng.choice(scene.shapes))
    output = pipeline.generate_text([*past, _user_message(question.text, image)], max_new_tokens=8)
    return output.texts[0] == question.answer


def _user_message(text: str, image: Image.Image | None) -> dict[str, object]:
    images = [{"type": "image", "image": image}] if image else []
    return {"role": "user", "content": [*images, {"type": "text", "text": text}]}


TASKS: dict[str, Callable[[UnifiedPipeline, random.Random], bool]] = {
    "drawing": draws,
    "editing": edits,
    "inpainting": inpaints,
    "inpainting-by-instruction": inpaints_by_instruction,
    "captioning": captions,
    "one-of-two": answers,
    "one-of-two-after-a-change": answers_after_a_change,
    "one-of-two-not-square": answers_if_not_square,
    "editing-not-square": edits_if_not_square,
}


def score(pipeline: UnifiedPipeline, task: str, trials: int, seed: int = 0) -> float:
    rng = random.Random(f"{task} {seed}")
    return sum(TASKS[task](pipeline, rng) for _ in range(trials)) / trials


def _generator(rng: random.Random) -> torch.Generator:
    return torch.Generator().manual_seed(rng.getrandbits(32))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", help="default: the built-in model")
    parser.add_argument("--revision", help="v1 for the first version of the built-in model")
    parser.add_argument("--trials", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    args = parser.parse_args()
    pipeline = UnifiedPipeline.from_pretrained(args.model, revision=args.revision)
    pipeline.set_progress_bar_config(disable=True)
    for task in args.tasks:
        print(f"{task}: {score(pipeline, task, args.trials, args.seed):.1%} of {args.trials}", flush=True)


if __name__ == "__main__":
    main()
