"""What the server needs of a model, whether it is a pipeline or a language model of transformers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

from torch import nn
from transformers import PreTrainedTokenizerBase

from ..engine.job import Job
from ..engine.params import GenerationParams, Messages
from .errors import over_limit
from .options import Limits
from .updates import Report


@dataclass(frozen=True)
class NamedAdapter:
    """An adapter that clients can ask for."""

    loaded_as: str
    scale: float = 1.0


class Backend(ABC):
    """Its methods touch no weight, so the HTTP thread can refuse a request while the model is busy.

    Attributes:
        name: The model's name in `/v1/models`.
        adapters: By the name under which each appears there.
        shares_passes: Whether its jobs go a step at a time. Otherwise a job is one step, and they run in turn.
    """

    model: nn.Module
    tokenizer: PreTrainedTokenizerBase
    shares_passes: bool

    def __init__(self, name: str, adapters: Mapping[str, NamedAdapter], limits: Limits) -> None:
        self.name = name
        self.adapters = adapters
        self.limits = limits

    @abstractmethod
    def complete(self, params: GenerationParams) -> GenerationParams:
        """Refuse what the model cannot do, and keep its defaults within the limits."""

    @abstractmethod
    def create_job(self, params: GenerationParams, report: Report, partial_images: int = 0) -> Job:
        """`report` takes what the job cannot yield as events."""

    @abstractmethod
    def activation_room(self) -> int:
        """The bytes that the running jobs may take together."""

    @abstractmethod
    def bytes_read(self) -> int:
        """Of streamed weights, since loading."""

    @property
    def context_length(self) -> int | None:
        return getattr(self.model.config, "max_position_embeddings", None)

    def count_prompt_tokens(self, params: GenerationParams) -> int:
        """Of the text that the client sent, which is refused if they are too many."""
        negative_prompt = cast(str | None, params.negative_prompt)
        text = "\n".join(filter(None, [params.system_prompt, *texts_of(params), negative_prompt]))
        limit = self.limits.prompt_tokens
        longest_token = 64  # generous; tokenising takes a hundred times the text's memory
        count = len(text) // longest_token
        if count <= limit:
            count = len(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))
        if count > limit:
            raise over_limit(f"The prompt has at least {count:,} tokens", limit, "prompt", "--max-prompt-tokens")
        return count


def conversation_of(params: GenerationParams) -> Messages:
    """A request has a plain prompt, or a copy of one conversation for each choice. A message's content is a list."""
    if isinstance(params.prompt, str):
        return [{"role": "user", "content": [{"type": "text", "text": params.prompt}]}]
    return cast(Messages, params.prompt[0])


def texts_of(params: GenerationParams) -> list[str]:
    """The text of each message."""
    return ["".join(part.get("text", "") for part in message["content"]) for message in conversation_of(params)]


def images_in_messages(params: GenerationParams) -> list[object]:
    images = []
    for message in conversation_of(params):
        images += [part["image"] for part in message["content"] if "image" in part]
    return images
