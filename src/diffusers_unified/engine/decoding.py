"""Decode texts, a token of each at every step."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .arguments import warn
from .events import TextStarted, TokenDecoded
from .job import END_OF_STEP, Steps
from .prefix import Prefix
from .runner import ModelRunner
from .sampling import Sampler
from .template import StopConditions, TextPrompt


@dataclass(eq=False)
class DecodeState:
    """A text that is being decoded. Its prefix lags: the last token joins it only if another is needed."""

    prefix: Prefix
    stopping: StopConditions
    generator: torch.Generator | None
    tokens: list[int] = field(default_factory=list)
    stop_token: int | None = None  # the dropped token that ended it

    def next_token(self, sampler: Sampler, logits: Tensor) -> int:
        if self.tokens:
            last = self.tokens[-1]
            if last in self.stopping.forced and self.tokens.count(last) == 1:
                return self.stopping.forced[last]
        return sampler.choose(logits, self.tokens, self.generator)


@dataclass(frozen=True)
class TextDecoder:
    """The settings of one call's decoding."""

    runner: ModelRunner
    sampler: Sampler
    max_new_tokens: int

    def generate(
        self, prompts: Sequence[TextPrompt], generators: Sequence[torch.Generator | None]
    ) -> Steps[list[DecodeState]]:
        """Prefill the prompts, and decode a text after each."""
        prefixes = yield from self.runner.prefill([prompt.items for prompt in prompts])
        states = []
        claimed: set[Prefix] = set()
        for prefix, prompt, generator in zip(prefixes, prompts, generators, strict=True):
            # Equal prompts share one prefix, but their texts will differ.
            states.append(DecodeState(prefix.copy() if prefix in claimed else prefix, prompt.stopping, generator))
            claimed.add(prefix)
        yield text_started(prefixes[0])
        yield from self.decode(dict(enumerate(states)), self.max_new_tokens)
        return states

    def decode(self, states: dict[int, DecodeState], max_new_tokens: int) -> Steps[None]:
        """One pass for each position. The keys of `states` number the texts in the events."""
        runner = self.runner
        runner.ranks.check_same((len(states), max_new_tokens), "another max_new_tokens or number of texts")
        running = dict(states)
        for position in range(max_new_tokens):
            prefixes = [state.prefix for state in running.values()]
            if position:
                yield from runner.advance(prefixes, [state.tokens[-1] for state in running.values()])
            logits = yield from runner.next_logits(prefixes)
            tokens = [state.next_token(self.sampler, row) for state, row in zip(running.values(), logits, strict=True)]
            tokens = runner.ranks.control.broadcast_ints(tokens)  # the ranks' generators may differ
            for (index, state), token in zip(list(running.items()), tokens, strict=True):
                if token in state.stopping.stops:
                    state.stop_token = token
                else:
                    state.tokens.append(token)
                    yield TokenDecoded(index, token)
                if self._has_ended(state, token):
                    del running[index]
            yield END_OF_STEP
            if not running:
                break
        runner.keep([state.prefix for state in states.values()])

    def _has_ended(self, state: DecodeState, token: int) -> bool:
        if state.stop_token is not None or token in state.stopping.closers:
            return True
        if state.prefix.length >= self.runner.max_length:
            warn(f"The text was cut off: this model reads at most {self.runner.max_length} tokens.")
            return True
        return False


def text_started(prefix: Prefix) -> TextStarted:
    return TextStarted([item for item in prefix.items if isinstance(item, int)], prefix.length, prefix.reused_tokens)
