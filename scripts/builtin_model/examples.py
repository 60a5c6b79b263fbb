"""Training examples in which an image is generated, laid out by the package's own prompt code."""

import random
from dataclasses import dataclass

from tokenizers import AddedToken
from transformers import Qwen2Tokenizer

from diffusers_unified.engine.conversation import parse_prompts
from diffusers_unified.engine.guidance import Branch
from diffusers_unified.engine.prefix import ImageTokens, Item
from diffusers_unified.engine.sizes import Size
from diffusers_unified.engine.text_codec import TextCodec
from diffusers_unified.pipelines.sensenova_u1.template import SenseNovaU1Template

from . import language
from .scenes import SIDE, Scene, random_scene
from .views import View, random_view

TASK_SHARES = {"draw": 0.44, "edit": 0.48, "illustrate": 0.08}  # in the half of a batch that is not all edits


@dataclass
class Script:
    """One example in words."""

    task: str
    prompt: str
    drawn: Scene  # the picture to denoise
    seen: View | None = None  # the picture in the sequence


@dataclass
class Example:
    items: list[Item]
    taught: list[int]  # indexes of the items that the model must predict
    drawn: Scene | None
    seen: View | None


def random_scripts(rng: random.Random, count: int) -> list[Script]:
    """At least half are edits, so that every loss has something to measure. None has a held-out shape."""
    tasks = rng.choices(list(TASK_SHARES), list(TASK_SHARES.values()), k=count // 2)
    return [_allowed_script(rng, task) for task in tasks + ["edit"] * (count - len(tasks))]


def _allowed_script(rng: random.Random, task: str) -> Script:
    while True:
        script = _script(rng, task, random_scene(rng, single_share=0.25 if task == "edit" else 0.6))
        if not script.drawn.held_out and not (script.seen and script.seen.scene.held_out):
            return script


def _script(rng: random.Random, task: str, scene: Scene) -> Script:
    if task == "draw":
        return Script(task, language.request(rng, scene), scene)
    if task == "edit":
        return Script(task, *language.edit(rng, scene), random_view(rng, scene))
    return Script(task, language.request(rng, scene).rstrip(".") + " and describe it", scene, View(scene))


def lay_out(rng: random.Random, script: Script, codec: TextCodec, seen: ImageTokens | None) -> list[Example]:
    picture = [codec.control("<img>"), seen, codec.control("</img>")] if seen else []
    has_input = script.task == "edit"
    think = script.task != "illustrate" and rng.random() < 0.15
    layout = SenseNovaU1Template(codec, [picture], system="", think=think)
    (conversation,), _ = parse_prompts(script.prompt, int(has_input))
    thought = f"{language.caption(script.drawn)}\n</think>"

    def encode(text: str) -> list[Item]:
        return codec.encode(codec.markup(text))

    def drawing(branch: Branch) -> list[Item]:
        return layout.image_prompt(conversation, encode(thought), Size(SIDE, SIDE), branch)

    if script.task in ("draw", "edit"):
        if rng.random() < 0.06:  # guidance needs the branches that see no prompt
            branch = Branch.IMAGE_ONLY if has_input and rng.random() < 0.8 else Branch.UNCONDITIONAL
            return [Example(drawing(branch), [], script.drawn, script.seen if branch is Branch.IMAGE_ONLY else None)]
        start = len(layout.thought_prompt(conversation).items)
        taught = list(range(start, start + len(encode(thought)))) if think else []
        return [Example(drawing(Branch.CONDITIONAL), taught, script.drawn, script.seen)]

    opening = layout.answer_prompt(conversation).items
    answer = encode(f"{language.caption(script.drawn)}<|im_end|>")
    items = opening + picture + answer
    taught = [len(opening), *range(len(items) - len(answer), len(items))]
    return [Example(items, taught, None, script.seen), Example(drawing(Branch.CONDITIONAL), [], script.drawn, None)]


def corpus(rng: random.Random) -> tuple[list[str], list[str]]:
    """Samples of what users say, and of everything else that stands in a sequence."""
    questions = [language.question(rng, random_scene(rng)) for _ in range(4000)]
    questions += [language.small_talk(rng) for _ in range(1000)]
    prompts = [script.prompt for script in random_scripts(rng, 15000)] + [question.text for question in questions]
    return prompts, [question.answer for question in questions] + ["user\n", "assistant\n", "\n\n"] * 100


def train_tokenizer(texts: list[str]) -> Qwen2Tokenizer:
    """Byte-level BPE, as in the real model, merged until every word is one token."""
    tokenizer = Qwen2Tokenizer().train_new_from_iterator(texts, vocab_size=2000, show_progress=False)
    special = ["<|im_start|>", "<|im_end|>", "<img>", "</img>"]
    tokenizer.add_tokens([AddedToken(name, special=True, normalized=False) for name in special], special_tokens=True)
    tokenizer.add_tokens([AddedToken(name, normalized=False) for name in ("<think>", "</think>")])
    return tokenizer
