"""Lay out transformers' chat messages with a family's `PromptTemplate`, before any image is read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import cast

from ..engine.conversation import PLACEHOLDER, Conversation, check_text, parse_prompts
from ..engine.prefix import Item
from ..engine.template import PromptTemplate

Messages = Sequence[Mapping[str, object]]
# (what stands for each image, whether the conversation needs a default system prompt) -> the family's template
MakeTemplate = Callable[[Sequence[Sequence[Item]], bool], PromptTemplate]

IMAGE = -1  # among token ids, the place of an image
_IMAGE_KEYS = ("image", "path", "url")


class ChatText(str):
    """A chat as text. It keeps its token ids, so that users' words stay words when the processor is given it."""

    token_ids: list[int]


@dataclass(frozen=True)
class Chat:
    """
    Attributes:
        images: In order, the source of each image, or None where the caller has to supply it.
        answer_start: Where the tokens of a final answer start. Without one, the number of tokens.
    """

    text: ChatText
    images: list[object]
    answer_start: int


def lay_out_chat(
    messages: Messages, make_template: MakeTemplate, *, opens_answer: bool, continues_answer: bool, turn_end: str
) -> Chat:
    """A final answer follows the very prompt that it would be generated after, and then the stop and `turn_end`."""
    if not isinstance(messages, list | tuple) or not messages or not isinstance(messages[-1], Mapping):
        raise TypeError(f"A conversation is a list of chat messages, not {messages!r:.80}.")
    has_answer = messages[-1].get("role") == "assistant"
    if has_answer and opens_answer:
        raise ValueError("The last message is the assistant's. Remove add_generation_prompt, or that message.")
    if continues_answer and not has_answer:
        raise ValueError("continue_final_message needs a last message from the assistant.")

    questions = messages[:-1] if has_answer else messages
    unattached = _count_unattached_images(questions)
    (conversation,), attached = parse_prompts(questions, unattached)
    sources = [None] * unattached + attached
    template = make_template([[IMAGE]] * len(sources), conversation.system is None)
    prompt = template.answer_prompt(conversation)
    items = prompt.items
    if not has_answer and not opens_answer:
        items = _without_ending(items, template.answer_prompt(Conversation((), system="")).items)
    answer_start = len(items)
    codec = template.codec
    if continues_answer:
        items += codec.encode(codec.reply(_answer_text(messages[-1])))
    elif has_answer:
        items += [
            *template.answer_tokens(_answer_text(messages[-1])),
            *prompt.stopping.stops,
            *codec.encode([turn_end]),
        ]

    token_ids = cast(list[int], items)
    pieces = []
    for is_image, run in groupby(token_ids, key=lambda token: token == IMAGE):
        ids = list(run)
        pieces.append(PLACEHOLDER * len(ids) if is_image else codec.decode(ids, keep_special=True))
    text = ChatText("".join(pieces))
    text.token_ids = token_ids
    return Chat(text, [sources[image.index] for image in conversation.images], answer_start)


def _entries(message: object) -> list[Mapping[str, object]]:
    """Those that are well formed. `parse_prompts` refuses the others."""
    content = message.get("content") if isinstance(message, Mapping) else None
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [entry for entry in content if isinstance(entry, Mapping)] if isinstance(content, list | tuple) else []


def _count_unattached_images(messages: Messages) -> int:
    count = 0
    for message in messages:
        for entry in _entries(message):
            if entry.get("type") == "image":
                count += all(entry.get(key) is None for key in _IMAGE_KEYS)
            elif message.get("role") == "user":
                count += str(entry.get("text")).count(PLACEHOLDER)
    return count


def _answer_text(message: Mapping[str, object]) -> str:
    entries = _entries(message)
    if not entries or any(entry.get("type") != "text" for entry in entries):
        raise ValueError("The assistant's last message must be text alone. To learn images, use `training_loss`.")
    return "".join(check_text(entry.get("text"), "The assistant's message") for entry in entries)


def _without_ending(items: list[Item], other: list[Item]) -> list[Item]:
    """`items` up to the ending that it shares with `other`."""
    shared = 0
    while shared < min(len(items), len(other)) and items[-1 - shared] == other[-1 - shared]:
        shared += 1
    return items[: len(items) - shared]
