"""What a family must say about its sequences."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Literal, NamedTuple

from .conversation import Conversation
from .prefix import Item
from .text_codec import TextCodec

Think = bool | Literal["recaption"]


class Size(NamedTuple):
    height: int
    width: int


class Branch(Enum):
    """The prefixes that guidance compares."""

    CONDITIONAL = "conditional"
    IMAGE_ONLY = "image only"
    UNCONDITIONAL = "unconditional"


@dataclass(frozen=True)
class StopConditions:
    """When decoding ends, and what is not left to the model."""

    stops: frozenset[int] = frozenset()  # end the text, and are dropped
    closers: frozenset[int] = frozenset()  # end the text, and are kept
    forced: Mapping[int, int] = field(default_factory=dict)  # the token that follows the first use of another


@dataclass(frozen=True)
class PromptTemplate(ABC):
    """Lays out the sequences of one pipeline call."""

    codec: TextCodec
    pictures: Sequence[Sequence[Item]]  # each input picture as it stands in a sequence, with its markers
    system: str  # unless the conversation has its own
    think: Think
    negative_prompt: str = ""

    def system_of(self, conversation: Conversation) -> str:
        return self.system if conversation.system is None else conversation.system

    @abstractmethod
    def question(self, conversation: Conversation) -> tuple[list[Item], StopConditions]:
        """The sequence that a text answer follows."""

    @abstractmethod
    def thinking(self, conversation: Conversation) -> tuple[list[Item], StopConditions]:
        """The sequence that the thought before a picture follows."""

    @abstractmethod
    def drawing(self, conversation: Conversation, thought: Sequence[int], size: Size, branch: Branch) -> list[Item]:
        """The sequence that the picture being denoised follows."""

    @abstractmethod
    def answer_text(self, tokens: Sequence[int]) -> str: ...

    def answer_tokens(self, text: str) -> list[Item]:
        """An answer as the model would write it."""
        return self.codec.encode(self.codec.reply(text))

    def thought_text(self, tokens: Sequence[int]) -> str:
        return self.codec.decode(tokens, keep_special=True)

    def size_question(
        self, conversation: Conversation, thought: Sequence[int]
    ) -> tuple[list[Item], Mapping[int, Size]]:
        """For a family that chooses the size: the sequence that the choice follows, and the tokens that name one."""
        raise NotImplementedError
