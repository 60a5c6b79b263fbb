"""Training examples, laid out by the package's own prompt code."""

import random
from dataclasses import dataclass, field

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

TASK_SHARES = {"draw": 0.2, "edit": 0.62, "ask": 0.14, "illustrate": 0.025, "greet": 0.015}


@dataclass
class Script:
    """One example in words."""

    task: str
    messages: list[dict[str, str]] = field(default_factory=list)
    seen: Scene | None = None  # the picture in the sequence
    drawn: Scene | None = None  # the picture to denoise
    answer: str = ""


@dataclass
class Example:
    items: list[Item]
    taught: list[int]  # indexes of the items that the model must predict
    drawn: Scene | None
    seen: Scene | None


def random_script(rng: random.Random) -> Script:
    """Never with a held-out shape."""
    task = rng.choices(list(TASK_SHARES), list(TASK_SHARES.values()))[0]
    while True:
        script = _script(rng, task, random_scene(rng, single_share=0.25 if task == "edit" else 0.6))
        if not any(scene and scene.held_out for scene in (script.seen, script.drawn)):
            return script


def _script(rng: random.Random, task: str, scene: Scene) -> Script:
    script = Script(task)
    if task == "draw":
        prompt, script.drawn = language.request(rng, scene), scene
    elif task == "edit":
        (prompt, script.drawn), script.seen = language.edit(rng, scene), scene
    elif task == "ask":
        for _ in range(rng.choice([0, 0, 0, 0, 1, 1, 2])):
            earlier = zip(("user", "assistant"), language.question(rng, scene), strict=True)
            script.messages += [{"role": role, "content": text} for role, text in earlier]
        (prompt, script.answer), script.seen = language.question(rng, scene), scene
    elif task == "illustrate":
        prompt = language.request(rng, scene).rstrip(".") + " and describe it"
        script.seen, script.drawn, script.answer = scene, scene, language.caption(scene)
    elif rng.random() < 0.6:
        prompt, script.answer = language.as_typed(rng, rng.choice(language.GREETINGS)), language.INTRODUCTION
    else:
        prompt, script.answer = language.as_typed(rng, rng.choice(language.CAPTION_REQUESTS)), language.NO_PICTURE
    script.messages.append({"role": "user", "content": prompt})
    return script


def lay_out(rng: random.Random, script: Script, codec: TextCodec, seen: ImageTokens | None) -> list[Example]:
    picture = [codec.control("<img>"), seen, codec.control("</img>")] if seen else []
    has_input = script.task in ("edit", "ask")
    think = script.task != "illustrate" and rng.random() < 0.15
    layout = SenseNovaU1Template(codec, [picture], system="", think=think)
    (conversation,), _ = parse_prompts(script.messages, int(has_input))
    subject = script.drawn or script.seen
    thought = f"{language.caption(subject) if subject else language.NO_PICTURE}\n</think>"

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
    answer = encode((f"<think>\n{thought}\n\n" if think else "") + f"{script.answer}<|im_end|>")
    if script.task != "illustrate":
        return [Example(opening + answer, list(range(len(opening), len(opening) + len(answer))), None, script.seen)]
    items = opening + picture + answer
    taught = [len(opening), *range(len(items) - len(answer), len(items))]
    return [Example(items, taught, None, script.seen), Example(drawing(Branch.CONDITIONAL), [], script.drawn, None)]


def corpus(rng: random.Random) -> tuple[list[str], list[str]]:
    """Samples of what users say, and of everything else that stands in a sequence."""
    scripts = [random_script(rng) for _ in range(20000)]
    prompts = [script.messages[-1]["content"] for script in scripts]
    return prompts, [script.answer for script in scripts] + ["user\n", "assistant\n", "\n\n"] * 100


def train_tokenizer(texts: list[str]) -> Qwen2Tokenizer:
    """Byte-level BPE, as in the real model, merged until every word is one token."""
    tokenizer = Qwen2Tokenizer().train_new_from_iterator(texts, vocab_size=2000, show_progress=False)
    special = ["<|im_start|>", "<|im_end|>", "<img>", "</img>"]
    tokenizer.add_tokens([AddedToken(name, special=True, normalized=False) for name in special], special_tokens=True)
    tokenizer.add_tokens([AddedToken(name, normalized=False) for name in ("<think>", "</think>")])
    return tokenizer
