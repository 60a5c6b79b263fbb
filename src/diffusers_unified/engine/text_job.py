"""The job of `generate_text`."""

from collections.abc import Callable, Sequence

import torch

from ..lora.choice import AdapterChoice
from .conversation import Conversation
from .decoding import TextDecoder
from .events import TextEnded
from .job import Job, Steps
from .output import UnifiedOutput
from .template import PromptTemplate


class TextJob(Job[UnifiedOutput]):
    """Answers each conversation. `make_template` embeds the input images, so it waits for the first step."""

    def __init__(
        self,
        conversations: Sequence[Conversation],
        generators: Sequence[torch.Generator | None],
        make_template: Callable[[], PromptTemplate],
        decoder: TextDecoder,
        adapters: AdapterChoice,
    ) -> None:
        super().__init__(decoder.runner.model, text_count=len(conversations), adapters=adapters)
        self.conversations = conversations
        self.generators = generators
        self.make_template = make_template
        self.decoder = decoder

    def run(self) -> Steps[UnifiedOutput]:
        template = self.make_template()
        prompts = [template.answer_prompt(conversation) for conversation in self.conversations]
        states = yield from self.decoder.generate(prompts, self.generators)
        yield TextEnded()
        answers = [state.tokens for state in states]
        return UnifiedOutput([], [template.answer_text(tokens) for tokens in answers], answers)
