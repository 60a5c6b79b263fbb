"""The decode loop."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from .arguments import warn
from .prefix import Item, ModelRunner, Prefix
from .sampling import Sampler
from .template import StopConditions


class TextStream:
    """Feeds a transformers streamer as `generate` does: the prompt's ids first, then a token at a time."""

    def __init__(self, streamer: Any) -> None:
        self.streamer = streamer
        self._started = False

    def check_batch(self, texts: int) -> None:
        if self.streamer is not None and texts > 1:
            raise ValueError(f"A streamer follows one text, but this call writes {texts}. Make a call for each.")

    def begin(self, prefix: Prefix) -> None:
        if self.streamer is not None and not self._started:
            self._started = True
            self.streamer.put(torch.tensor([[item for item in prefix.items if isinstance(item, int)]], device="cpu"))

    def put(self, token: int) -> None:
        if self.streamer is not None:
            self.streamer.put(torch.tensor([token], device="cpu"))

    def end(self) -> None:
        streamer, self.streamer = self.streamer, None
        if streamer is not None:
            streamer.end()


@contextmanager
def text_stream(streamer: Any) -> Iterator[TextStream]:
    """Ends the stream after an error too, or a thread that reads it would wait for ever."""
    stream = TextStream(streamer)
    try:
        yield stream
    finally:
        stream.end()


@dataclass(eq=False)
class DecodeState:
    """A text being written after a prefix. The prefix lags: the last token joins it only if more is needed."""

    prefix: Prefix
    grammar: StopConditions
    generator: torch.Generator | None
    tokens: list[int] = field(default_factory=list)
    stop: int | None = None  # the dropped token that ended it

    def next_token(self, sampler: Sampler, logits: torch.Tensor) -> int:
        if self.tokens and self.tokens[-1] in self.grammar.forced and self.tokens.count(self.tokens[-1]) == 1:
            return self.grammar.forced[self.tokens[-1]]
        return sampler.choose(logits, self.tokens, self.generator)


def write(
    runner: ModelRunner,
    openings: Sequence[tuple[list[Item], StopConditions]],
    generators: Sequence[torch.Generator | None],
    sampler: Sampler,
    max_new_tokens: int,
    stream: TextStream,
) -> list[DecodeState]:
    """Prefill the openings and write a text after each."""
    prefixes = runner.prefill([items for items, _ in openings])
    rows = zip(prefixes, openings, generators, strict=True)
    drafts = [DecodeState(prefix, grammar, generator) for prefix, (_, grammar), generator in rows]
    decode(runner, drafts, sampler, max_new_tokens, stream)
    return drafts


def decode(
    runner: ModelRunner, drafts: Sequence[DecodeState], sampler: Sampler, max_new_tokens: int, stream: TextStream
) -> None:
    """Write all the drafts, with one pass over the weights for each position."""
    for index, draft in enumerate(drafts):
        if any(draft.prefix is earlier.prefix for earlier in drafts[:index]):
            draft.prefix = draft.prefix.copy()
    runner.ranks.check_same((len(drafts), max_new_tokens), "another max_new_tokens or number of texts")
    stream.begin(drafts[0].prefix)
    writing = list(drafts)
    for written in range(max_new_tokens):
        if written:
            runner.advance([draft.prefix for draft in writing], [draft.tokens[-1] for draft in writing])
        logits = runner.next_logits([draft.prefix for draft in writing])
        tokens = [draft.next_token(sampler, row) for draft, row in zip(writing, logits, strict=True)]
        for draft, token in zip(list(writing), runner.ranks.control.first_numbers(tokens), strict=True):
            if token in draft.grammar.stops:
                draft.stop = token
            else:
                draft.tokens.append(token)
                stream.put(token)
            if draft.stop is not None or token in draft.grammar.closers:
                writing.remove(draft)
            elif draft.prefix.length >= runner.max_length:
                warn(f"The text was cut off: this model reads at most {runner.max_length} tokens.")
                writing.remove(draft)
        if not writing:
            return
