"""Prompts and chat messages, parsed into turns that refer to images by number."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count
from typing import cast

from .limits import check_characters

PLACEHOLDER = "<image>"


@dataclass(frozen=True)
class ImageRef:
    index: int
    inline: bool  # put inside the text by a placeholder, rather than attached to the message


Part = str | ImageRef
_Message = Mapping[str, object]

# These stand for the images of the `image` argument, until they are numbered.
_PLACED = ImageRef(-1, inline=True)
_ATTACHED = ImageRef(-1, inline=False)


@dataclass(frozen=True)
class Turn:
    role: str
    parts: tuple[Part, ...]


@dataclass(frozen=True)
class Conversation:
    turns: tuple[Turn, ...]
    system: str | None = None
    negative_prompt: str | None = None  # if each prompt of the call has its own

    @property
    def images(self) -> list[ImageRef]:
        references = []
        for turn in self.turns:
            references += [part for part in turn.parts if isinstance(part, ImageRef)]
        return references

    @property
    def user_text(self) -> str:
        texts = []
        for turn in self.turns:
            if turn.role == "user":
                texts += [part for part in turn.parts if isinstance(part, str)]
        return " ".join(texts)

    def map_images(self, change: Callable[[ImageRef], ImageRef | None]) -> "Conversation":
        """An image for which `change` returns None is left out."""
        turns = []
        for turn in self.turns:
            parts = [change(part) if isinstance(part, ImageRef) else part for part in turn.parts]
            turns.append(Turn(turn.role, tuple(part for part in parts if part is not None)))
        return replace(self, turns=tuple(turns))


def parse_prompts(prompt: object, given_images: int) -> tuple[list[Conversation], list[object]]:
    """The conversations in `prompt`, and the images found in its messages.

    Those are numbered after the `given_images` images of the `image` argument, which every conversation shares.
    """
    found: list[object] = []
    conversations = [_parse(entry, given_images, found) for entry in split_batch(prompt)]
    return conversations, found


def split_batch(prompt: object) -> list[object]:
    """A list of chat messages is one prompt. Any other list is a batch."""
    if not isinstance(prompt, list | tuple):
        return [prompt]
    if not prompt:
        raise ValueError("`prompt` is an empty list. Give at least one prompt.")
    return [prompt] if isinstance(prompt[0], Mapping) else list(prompt)


def check_text(text: object, name: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a string, not {type(text).__name__}.")
    check_characters(len(text), name)
    try:
        text.encode("utf-8")
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} has an invalid character at position {error.start}. Give it as UTF-8.") from None
    return text


def _parse(prompt: object, given_images: int, found: list[object]) -> Conversation:
    messages = _as_messages(prompt)
    system = None
    if messages[0].get("role") == "system":
        system = "".join(check_text(entry.get("text"), "The system message") for entry in _entries(messages[0]))
        messages = messages[1:]
    roles = [message.get("role") for message in messages]
    if roles[-1:] != ["user"] or any(role not in ("user", "assistant") for role in roles):
        raise ValueError(
            f"The messages have the roles {roles}. After an optional 'system' message, expected only 'user' and "
            "'assistant', ending with 'user'."
        )

    contents = [list(_parts(message, given_images, found)) for message in messages]
    all_parts = list(chain.from_iterable(contents))
    check_characters(sum(len(part) for part in all_parts if isinstance(part, str)), "The prompt")
    placeholders = sum(map(_is_unnumbered, all_parts))
    if placeholders > given_images:
        raise ValueError(
            f"The prompt has {placeholders} {PLACEHOLDER} placeholder(s) but {given_images} image(s) were given. "
            "Pass an image for each, or remove the placeholder."
        )
    # The images that have no placeholder open the user's first message.
    first_user_parts = contents[roles.index("user")]
    first_user_parts[:0] = [_ATTACHED] * (given_images - placeholders)

    numbers = count()
    turns = []
    for role, parts in zip(roles, contents, strict=True):
        for position, part in enumerate(parts):
            if _is_unnumbered(part):
                parts[position] = ImageRef(next(numbers), inline=part is _PLACED)
        turns.append(Turn(cast(str, role), tuple(parts)))
    return Conversation(tuple(turns), system)


def _is_unnumbered(part: Part) -> bool:
    return part is _PLACED or part is _ATTACHED


def _as_messages(prompt: object) -> Sequence[_Message]:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list | tuple) or not prompt or not all(isinstance(entry, Mapping) for entry in prompt):
        raise TypeError(f"A prompt is a string or a list of chat messages, not {prompt!r:.80}.")
    return prompt


def _entries(message: _Message) -> Sequence[Mapping[str, object]]:
    content = message.get("content")
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list | tuple) or not all(isinstance(entry, Mapping) for entry in content):
        raise TypeError(f"A message's content is a string or a list of dicts with a 'type', not {content!r:.80}.")
    return content


def _parts(message: _Message, given_images: int, found: list[object]) -> Iterator[Part]:
    """The images that the message carries are appended to `found`."""
    for entry in _entries(message):
        if entry.get("type") == "text":
            text = check_text(entry.get("text"), "The prompt")
            pieces = text.split(PLACEHOLDER) if message["role"] == "user" else [text]
            yield pieces[0]
            for piece in pieces[1:]:
                yield _PLACED
                yield piece
        elif entry.get("type") == "image":
            source = _image_source(entry)
            if source is None:
                yield _ATTACHED
            else:
                yield ImageRef(given_images + len(found), inline=False)
                found.append(source)
        else:
            raise ValueError(f"A message has content of type {entry.get('type')!r}. Use 'text' or 'image'.")


def _image_source(entry: Mapping[str, object]) -> object:
    for key in ("image", "path", "url"):
        if entry.get(key) is not None:
            return entry[key]
    return None
