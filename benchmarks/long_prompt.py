"""A long prompt with five facts in it, and the queries, keys and values that a model makes of it."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

from .language_models import GRANITE, download

SMALL_LENGTH = 6144  # much less, and the default patterns would keep every key


@dataclass(frozen=True)
class Fact:
    depth: float
    question: str
    opening: str  # of the sentence that states it, and of the reply
    answer: str


FACTS = {
    "tuning": (
        Fact(0.1, "What is the password of the harbour office?", "The password of the harbour office is", "marigold"),
        Fact(0.3, "What is Captain Orlov's parrot called?", "Captain Orlov's parrot is called", "Pistachio"),
        Fact(0.5, "What is the number of the porter's locker?", "The number of the porter's locker is", "7351"),
        Fact(0.7, "In which town is the antidote hidden?", "The antidote is hidden in the town of", "Tromso"),
        Fact(
            0.9, "What is the favourite dish of the astronomer?", "The favourite dish of the astronomer is", "goulash"
        ),
    ),
    # Choose no default on these. At 16k tokens all of them lie outside InfLLM's window.
    "held-out": (
        Fact(0.07, "What does the ferryman collect?", "The ferryman collects", "thimbles"),
        Fact(0.24, "In which year did the granary burn down?", "The granary burnt down in the year", "1583"),
        Fact(0.44, "What is the name of the apothecary's cat?", "The name of the apothecary's cat is", "Saffron"),
        Fact(0.61, "What is the judge's inkwell made of?", "The judge's inkwell is made of", "pewter"),
        Fact(0.79, "In which city was the clockmaker born?", "The clockmaker was born in the city of", "Palermo"),
    ),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("text", type=Path, help="a book in UTF-8, with blank lines between paragraphs")
    parser.add_argument(
        "folder", type=Path, help="keeps what the dense pass made of this text (1.6 GB), for later runs"
    )
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--length", type=int, default=16384)
    parser.add_argument("--facts", choices=FACTS, default="held-out")


def load(arguments: argparse.Namespace):
    name = download(arguments.model, arguments.small)
    # The default experts hold every (token, expert) pair at once: gigabytes at this length.
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, experts_implementation="eager")
    return model.requires_grad_(False), AutoTokenizer.from_pretrained(name)


def build_prompt(tokenizer, text: Path, length: int, facts: Sequence[Fact]) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """The start of a user's turn, (1, length), and for each fact the tokens that end it and open the reply."""

    def encode(words: str) -> list[int]:
        return tokenizer.encode(words, add_special_tokens=False)

    turns = [{"role": "system", "content": "Answer from the text."}, {"role": "user", "content": "@@"}]
    before, after = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True).split("@@")
    ids = encode(before)
    pending = list(facts)
    for paragraph in text.read_text(encoding="utf-8").split("\n\n"):
        if pending and len(ids) >= pending[0].depth * length:
            fact = pending.pop(0)
            ids += encode(f"{fact.opening} {fact.answer}.\n\n")
        ids += encode(f"{paragraph}\n\n")
        if len(ids) >= length and not pending:
            endings = [torch.tensor([encode(f"\n\n{fact.question}{after}{fact.opening}")]) for fact in facts]
            return torch.tensor([ids[:length]]), endings
    raise SystemExit(f"{text} is too short: it needs {length} tokens, in paragraphs with blank lines between them.")


def record_attention(model, folder: Path, attention=None) -> None:
    """From now on each layer writes what its attention is given to `folder`. By default attention is dense."""
    folder.mkdir(parents=True, exist_ok=True)

    def attend(module, queries, keys, values, mask, scaling, **options):
        tensors = {"queries": queries[0], "keys": keys[0], "values": values[0], "scale": torch.tensor(scaling)}
        save_file({name: part.contiguous() for name, part in tensors.items()}, layer_file(folder, module.layer_idx))
        if attention is not None:
            return attention(queries[0], keys[0], values[0], scaling).transpose(0, 1)[None], None
        return AttentionInterface()["sdpa"](module, queries, keys, values, mask, scaling=scaling, **options)

    AttentionInterface.register("recorded", attend)
    model.set_attn_implementation("recorded")


def layer_file(folder: Path, layer: int) -> Path:
    return folder / f"layer-{layer:02}.safetensors"
