"""The built-in model's language: prompts, edits, captions and questions about scenes."""

import random
from collections.abc import Iterable
from dataclasses import dataclass, replace

from .scenes import BACKGROUNDS, COLOURS, FORMS, OPPOSITE, PLACES, RADII, Scene, Shape, random_scene, random_shape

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


@dataclass(frozen=True)
class Question:
    text: str
    answer: str
    subject: Shape | None = None  # if it is about one shape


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


def question(rng: random.Random, scene: Scene) -> Question:
    """Any question about the scene."""
    absent = rng.choice([form for form in FORMS if all(shape.form != form for shape in scene.shapes)])
    colour = _spell(rng, "colour")
    questions = [
        question_about(rng, scene, rng.choice(scene.shapes)),
        Question(as_typed(rng, rng.choice(CAPTION_REQUESTS)), caption(scene)),
        Question(as_typed(rng, f"what {colour} is the background?"), scene.background),
        Question(as_typed(rng, "how many shapes are there?"), "two" if len(scene.shapes) == 2 else "one"),
        Question(
            as_typed(rng, rng.choice([f"what {colour} is", "where is"]) + f" the {absent}?"), f"I see no {absent}."
        ),
    ]
    return rng.choices(questions, [0.68, 0.18, 0.04, 0.05, 0.05])[0]


def question_about(rng: random.Random, scene: Scene, shape: Shape) -> Question:
    """A question about one shape. Its words never give the answer away."""
    others = [other for other in scene.shapes if other is not shape]
    by_place = [f"the shape {WHERE[shape.place]}"] if others else ["it", "it", "the shape"]
    by_form = [f"the {shape.form}"] * 3 if all(other.form != shape.form for other in others) else []
    by_colour = []
    if all(other.colour != shape.colour for other in others):
        by_colour = [f"the {shape.colour} {noun}" for noun in ("shape", "one")]
    by_both = [f"the {shape.colour} {shape.form}"] if by_form or by_colour else []
    unplaced = by_form + by_colour + by_both + ([] if others else by_place)
    where = WHERE[shape.place]

    pairs = [(f"what {_spell(rng, 'colour')} is {rng.choice(by_form + by_place)}?", shape.colour)] * 4
    pairs += [
        (f"what shape is {rng.choice([where, *(by_colour[1:] if others else ['it', 'this'])])}?", f"a {shape.form}")
    ] * 2
    pairs += [(f"what is {where}?", f"a {shape.size} {shape.colour} {shape.form}")]
    if unplaced:
        pairs += [(f"where is {rng.choice(unplaced)}?", where)] * 3
    text, answer = rng.choice(pairs)
    return Question(as_typed(rng, text), answer, shape)


def small_talk(rng: random.Random) -> Question:
    """What is said before there is an image."""
    if rng.random() < 0.6:
        return Question(as_typed(rng, rng.choice(GREETINGS)), INTRODUCTION)
    return Question(question(rng, random_scene(rng)).text, NO_PICTURE)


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
