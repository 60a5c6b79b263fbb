"""What a family must say about its sequences."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .conversation import Conversation
from .guidance import Branch
from .params import Think
from .prefix import Item
from .sizes import Size
from .text_codec import TextCodec


@dataclass(frozen=True)
class StopConditions:
    """When decoding ends, and what is not left to the model."""

    stops: frozenset[int] = frozenset()  # end the text, and are dropped
    closers: frozenset[int] = frozenset()  # end the text, and are kept
    forced: Mapping[int, int] = field(default_factory=dict)  # the token that follows the first use of another


class TextPrompt(NamedTuple):
    """A sequence that a text follows, and what ends that text."""

    items: list[Item]
    stopping: StopConditions


@dataclass(frozen=True)
class PromptTemplate(ABC):
    """Lays out the sequences of one call."""

    codec: TextCodec
    images: Sequence[Sequence[Item]]  # each input image as it stands in a sequence, with its markers
    system: str  # unless the conversation has its own
    think: Think
    negative_prompt: str = ""

    def system_of(self, conversation: Conversation) -> str:
        return self.system if conversation.system is None else conversation.system

    @abstractmethod
    def answer_prompt(self, conversation: Conversation) -> TextPrompt:
        """What a text answer follows."""

    @abstractmethod
    def thought_prompt(self, conversation: Conversation) -> TextPrompt:
        """What the thought before an image follows."""

    @abstractmethod
    def image_prompt(
        self, conversation: Conversation, thought: Sequence[int], size: Size, branch: Branch
    ) -> list[Item]:
        """What the image that is being denoised follows, in one guidance branch."""

    def size_prompt(self, conversation: Conversation, thought: Sequence[int]) -> tuple[list[Item], Mapping[int, Size]]:
        """For a family that chooses the size: what the choice follows, and the tokens that name a size."""
        raise NotImplementedError

    @abstractmethod
    def answer_text(self, tokens: Sequence[int]) -> str:
        """A decoded answer as the user gets it."""

    def answer_tokens(self, text: str) -> list[Item]:
        """An answer as the model would decode it."""
        return self.codec.encode(self.codec.reply(text))

    def thought_text(self, tokens: Sequence[int]) -> str:
        return self.codec.decode(tokens, keep_special=True)
