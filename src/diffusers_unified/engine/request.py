"""The inputs that every task has, read and checked."""

import re
from dataclasses import dataclass, replace
from enum import Enum

from PIL import Image

from .arguments import warn
from .conversation import Conversation
from .template import Think


class Task(Enum):
    IMAGE = "drawing"
    TEXT = "text"
    INTERLEAVED = "interleaved"


@dataclass(frozen=True)
class Request:
    task: Task
    conversations: list[Conversation]
    images: list[Image.Image]  # of all conversations
    think: Think
    system: str
    negative_prompt: str

    @property
    def aspect(self) -> float:
        """Height / width of the first picture, which an edit keeps."""
        pictures = self.conversations[0].pictures
        return self.images[pictures[0].index].height / self.images[pictures[0].index].width if pictures else 1.0

    def each(self) -> list["Request"]:
        """A request for each conversation."""
        return [replace(self, conversations=[conversation]) for conversation in self.conversations]

    def warn_outside(self, vocabulary: str) -> None:
        """For a model that knows only the words of `vocabulary`."""
        known = set(vocabulary.split())
        said = " ".join([*(conversation.user_text for conversation in self.conversations), self.negative_prompt])
        if unknown := [word for word in dict.fromkeys(split_words(said)) if word not in known]:
            warn(
                f"{', '.join(map(repr, unknown[:8]))}: outside the vocabulary of this toy model, so expect nonsense. "
                f"It knows only: {' '.join(sorted({word.lower() for word in known if word.isalpha()}))}"
            )


def split_words(text: str) -> list[str]:
    return re.findall(r"\w+|[^\w\s]", text)
