"""The built-in model's language: prompts, edits, captions and questions about scenes."""

import random
from collections.abc import Iterable
from dataclasses import replace

from .scenes import BACKGROUNDS, COLOURS, FORMS, OPPOSITE, PLACES, RADII, Scene, Shape, random_shape

WHERE = {
    "left": "on the left",
    "right": "on the right",
    "top": "at the top",
    "bottom": "at the bottom",
    "middle": "in the middle",
}
CAPTION_REQUESTS = (
    "what is this?",
    "what is in this picture?",
    "what is in the image?",
    "what do you see?",
    "describe this picture",
    "describe the image",
    "describe this image",
    "describe it",
    "caption this",
)
GREETINGS = ("hello", "hi", "what can you do?", "who are you?", "what are you?", "help")
INTRODUCTION = "I am a toy model. I draw, edit and describe simple shapes."
NO_PICTURE = "I see no picture."


def caption(scene: Scene) -> str:
    shapes = (f"a {shape.size} {shape.colour} {shape.form} {WHERE[shape.place]}" for shape in scene.shapes)
    return f"{' and '.join(shapes)} on a {scene.background} background"


def request(rng: random.Random, scene: Scene) -> str:
    """A prompt for a drawing. Unless it says otherwise, shapes are large and the background is white."""
    says_background = scene.background != "white" or rng.random() < 0.4
    names = [_name(rng, shape, shape.size != "large" or rng.random() < 0.4) for shape in scene.shapes]
    placed = [f"{name} {_where(rng, shape.place)}" for name, shape in zip(names, scene.shapes, strict=True)]
    first_place = scene.shapes[0].place
    wordings = [" and ".join(placed), " and ".join(reversed(placed))]
    if first_place == "middle":
        wordings += [names[0]] * 4
    elif len(names) == 2 and first_place == "left":
        wordings += [f"{names[0]} {link} {names[1]}" for link in ("and", "next to")]
    elif len(names) == 2:
        wordings += [f"{names[0]} above {names[1]}", f"{names[1]} below {names[0]}"]
    text = rng.choice(["", "", "", "draw ", "a picture of ", "an image of "]) + rng.choice(wordings)
    if says_background:
        text += rng.choice([" on a {} background", " on a {} background", " on {}"]).format(
            _spell(rng, scene.background)
        )
    return as_typed(rng, text)


def edit(rng: random.Random, scene: Scene) -> tuple[str, Scene]:
    """An instruction, and the scene that it leads to."""
    shape = rng.choice(scene.shapes)
    others = [other for other in scene.shapes if other is not shape]
    it = _refer(rng, shape, others)
    kinds = ["colour", "colour", "form", "size", "background"]
    kinds += ["remove", "remove"] if others else ["move", "add" if shape.place in OPPOSITE else "move"]
    background, changed = scene.background, [shape]
    match rng.choice(kinds):
        case "colour":
            changed = [replace(shape, colour=_another(rng, COLOURS, shape.colour))]
            text = rng.choice(["make {} {}", "make {} {}", "paint {} {}", "turn {} {}"]).format(it, changed[0].colour)
        case "form":
            changed = [replace(shape, form=_another(rng, FORMS, shape.form))]
            text = rng.choice(["turn {} into a {}", "change {} to a {}", "make {} a {}"]).format(it, changed[0].form)
        case "size":
            changed = [replace(shape, size=_another(rng, RADII, shape.size))]
            words = ["small", "smaller"] if changed[0].size == "small" else ["large", "larger", "big", "bigger"]
            text = f"make {it} {rng.choice(words)}"
        case "background":
            background = _another(rng, BACKGROUNDS, background)
            text = rng.choice(["make the background {}", "change the background to {}"]).format(_spell(rng, background))
        case "move":
            changed = [replace(shape, place=_another(rng, PLACES, shape.place))]
            text = f"move {it} to the {_spell(rng, changed[0].place)}"
        case "add":
            new = random_shape(rng, OPPOSITE[shape.place])
            says_size = rng.random() < 0.6
            changed.append(new if says_size else replace(new, size=shape.size))
            text = f"add {_name(rng, new, says_size)} {WHERE[new.place]}"
        case _:
            changed, text = [], f"{rng.choice(['remove', 'delete'])} {it}"
    return as_typed(rng, text), Scene.of(others + changed, background)


def question(rng: random.Random, scene: Scene) -> tuple[str, str]:
    """A question about the scene, and its answer."""
    if rng.random() < 0.65:
        return as_typed(rng, rng.choice(CAPTION_REQUESTS)), caption(scene)
    shape = rng.choice(scene.shapes)
    others = [other for other in scene.shapes if other is not shape]
    colour, it = _spell(rng, "colour"), _refer(rng, shape, others)
    text, answer = rng.choice(
        [
            (f"what {colour} is {it}?", shape.colour),
            (f"where is {it}?", WHERE[shape.place]),
            (f"what shape is {WHERE[shape.place] if others else rng.choice(['it', 'this'])}?", f"a {shape.form}"),
            (f"what {colour} is the background?", scene.background),
            ("how many shapes are there?", "two" if others else "one"),
        ]
    )
    return as_typed(rng, text), answer


def as_typed(rng: random.Random, text: str) -> str:
    """With or without a capital and a closing mark."""
    if rng.random() < 0.25:
        text = text[0].upper() + text[1:]
    if rng.random() < 0.25:
        text = text[:-1] if text.endswith("?") else text + "."
    return text


def _name(rng: random.Random, shape: Shape, with_size: bool) -> str:
    words = f"{_spell(rng, shape.size)} {shape.colour}" if with_size else shape.colour
    return f"{'an' if words[0] == 'o' else 'a'} {words} {shape.form}"


def _where(rng: random.Random, place: str) -> str:
    return WHERE[place].replace(place, _spell(rng, place))


def _refer(rng: random.Random, shape: Shape, others: list[Shape]) -> str:
    """Words that pick `shape` out."""
    ways = [f"the shape {WHERE[shape.place]}"] if others else ["it", "it", "the shape"]
    if all(other.form != shape.form for other in others):
        ways += [f"the {shape.form}", f"the {shape.form}", f"the {shape.colour} {shape.form}"]
    return rng.choice(ways)


def _spell(rng: random.Random, word: str) -> str:
    synonyms = {"large": ["big"], "grey": ["gray"], "colour": ["color"], "middle": ["centre", "center"]}
    return rng.choice([word, *synonyms.get(word, [])])


def _another(rng: random.Random, values: Iterable[str], current: str) -> str:
    return rng.choice([value for value in values if value != current])
