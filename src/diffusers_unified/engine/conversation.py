"""Prompts and chat messages, parsed into turns that refer to pictures by number."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .limits import check_characters

PLACEHOLDER = "<image>"


@dataclass(frozen=True)
class ImageRef:
    index: int
    inline: bool  # put inside the text by a placeholder, rather than attached to the message


@dataclass(frozen=True)
class Turn:
    role: str
    parts: tuple[str | ImageRef, ...]


@dataclass(frozen=True)
class Conversation:
    turns: tuple[Turn, ...]
    system: str | None = None

    @property
    def images(self) -> list[ImageRef]:
        return [part for turn in self.turns for part in turn.parts if isinstance(part, ImageRef)]

    @property
    def user_text(self) -> str:
        parts = (part for turn in self.turns if turn.role == "user" for part in turn.parts)
        return " ".join(part for part in parts if isinstance(part, str))


def parse_prompts(prompt: Any, given_images: int) -> tuple[list[Conversation], list[Any]]:
    """The conversations in `prompt`, and the pictures found in its messages.

    Those are numbered after the `given_images` pictures of the `image` argument, which every conversation shares.
    """
    found: list[Any] = []
    return [_parse(entry, given_images, found) for entry in split_batch(prompt)], found


def split_batch(prompt: Any) -> list[Any]:
    """A list of chat messages is one prompt. Any other list is a batch."""
    is_list = isinstance(prompt, list | tuple)
    if is_list and not prompt:
        raise ValueError("`prompt` is an empty list. Give at least one prompt.")
    return list(prompt) if is_list and not isinstance(prompt[0], Mapping) else [prompt]


def check_text(text: Any, name: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a string, not {type(text).__name__}.")
    check_characters(len(text), name)
    try:
        text.encode("utf-8")
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} has an invalid character at position {error.start}. Give it as UTF-8.") from None
    return text


def _parse(prompt: Any, given_images: int, found: list[Any]) -> Conversation:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(messages, list | tuple) or not messages or not all(isinstance(m, Mapping) for m in messages):
        raise TypeError(f"A prompt is a string or a list of chat messages, not {prompt!r:.80}.")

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
    check_characters(sum(len(part) for parts in contents for part in parts if isinstance(part, str)), "The prompt")
    wanted = sum(part is _PLACED or part is _ATTACHED for parts in contents for part in parts)
    if wanted > given_images:
        raise ValueError(
            f"The prompt has {wanted} {PLACEHOLDER} placeholder(s) but {given_images} image(s) were given. "
            "Pass an image for each, or remove the placeholder."
        )
    contents[roles.index("user")][:0] = [_ATTACHED] * (given_images - wanted)
    numbers = iter(range(given_images))

    def number(part: str | ImageRef) -> str | ImageRef:
        return ImageRef(next(numbers), part is _PLACED) if part is _PLACED or part is _ATTACHED else part

    turns = (Turn(role, tuple(map(number, parts))) for role, parts in zip(roles, contents, strict=True))
    return Conversation(tuple(turns), system)


# Places for the pictures of the `image` argument, until they are numbered.
_PLACED, _ATTACHED = ImageRef(-1, inline=True), ImageRef(-1, inline=False)


def _entries(message: Mapping[str, Any]) -> Sequence[Mapping[str, Any]]:
    content = message.get("content")
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list | tuple) or not all(isinstance(entry, Mapping) for entry in content):
        raise TypeError(f"A message's content is a string or a list of dicts with a 'type', not {content!r:.80}.")
    return content


def _parts(message: Mapping[str, Any], given_images: int, found: list[Any]) -> Iterator[str | ImageRef]:
    for entry in _entries(message):
        if entry.get("type") == "text":
            text = check_text(entry.get("text"), "The prompt")
            first, *rest = text.split(PLACEHOLDER) if message["role"] == "user" else [text]
            yield first
            for piece in rest:
                yield from (_PLACED, piece)
        elif entry.get("type") == "image":
            source = next((entry[key] for key in ("image", "path", "url") if entry.get(key) is not None), None)
            if source is None:
                yield _ATTACHED
            else:
                yield ImageRef(given_images + len(found), inline=False)
                found.append(source)
        else:
            raise ValueError(f"A message has content of type {entry.get('type')!r}. Use 'text' or 'image'.")
