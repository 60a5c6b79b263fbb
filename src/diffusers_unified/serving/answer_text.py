"""Tokens become text as they arrive, with the thought kept apart from the answer."""

import re
from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

REASONING = "reasoning_content"
CONTENT = "content"
Piece = tuple[str, str]  # which of the two, and the text

_FIELD_AFTER = {
    "<think>": REASONING,
    "<recaption>": REASONING,
    "</think>": CONTENT,
    "</recaption>": CONTENT,
    "<answer>": CONTENT,
    "</answer>": CONTENT,
}
# gpt-oss has no tags. A header names the channel of each part, as in <|start|>assistant<|channel|>final<|message|>.
_HEADER_STARTS = ("<|start|>", "<|channel|>")
_HEADER_END = "<|message|>"
_MOST_HELD_TOKENS = 8  # a character has at most four bytes


class Vocabulary:
    """Made once for a tokenizer."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self.tags = {index: token.content for index, token in added.items() if token.content in _FIELD_AFTER}
        self.hidden = {index for index, token in added.items() if token.special}
        ids = {token.content: index for index, token in added.items()}
        has_channels = ids.keys() >= {*_HEADER_STARTS, _HEADER_END}
        self.header_starts = {ids[name] for name in _HEADER_STARTS} if has_channels else set()
        self.header_end = ids.get(_HEADER_END)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))


class AnswerText:
    """One choice. Only the model's own tokens for the tags count as tags, so it can write about "<think>"."""

    def __init__(
        self, vocabulary: Vocabulary, prompt_ids: Sequence[int], stops: Sequence[str], is_thought: bool = False
    ) -> None:
        self.vocabulary = vocabulary
        self.stops = stops
        self.is_thought = is_thought
        self.token_count = 0
        self.has_stopped = False
        self._field = REASONING if is_thought else CONTENT
        self._follows_tag = False
        self._header: list[int] | None = None
        self._context: list[int] = []  # the last tokens that were shown: a tokenizer drops a text's first space
        self._undecoded: list[int] = []  # the beginning of a character
        self._held = ""  # what may be the beginning of a stop string
        for token in prompt_ids[-2:]:  # the prompt may have opened a thought, with or without a new line
            if token in vocabulary.tags and not is_thought:
                self._field = _FIELD_AFTER[vocabulary.tags[token]]

    def add(self, token: int) -> list[Piece]:
        if self.has_stopped:
            return []
        self.token_count += 1
        if token in self.vocabulary.header_starts:
            self._header = []
            return self.flush()
        if self._header is not None:
            self._read_header(self._header, token)
            return []
        if token in self.vocabulary.tags:
            pieces = self.flush()
            self._field = REASONING if self.is_thought else _FIELD_AFTER[self.vocabulary.tags[token]]
            self._follows_tag = True
            return pieces
        if token in self.vocabulary.hidden:
            return []
        self._undecoded.append(token)
        return self._release(self._decode(is_last=False), is_last=False)

    def flush(self) -> list[Piece]:
        """All that was held back."""
        return [] if self.has_stopped else self._release(self._decode(is_last=True), is_last=True)

    def _read_header(self, header: list[int], token: int) -> None:
        if token == self.vocabulary.header_end:
            self._field = CONTENT if self.vocabulary.decode(header).startswith("final") else REASONING
            self._header = None
        else:
            header.append(token)

    def _decode(self, is_last: bool) -> str:
        text = self.vocabulary.decode(self._context + self._undecoded)
        if text.endswith("\ufffd") and not is_last and len(self._undecoded) < _MOST_HELD_TOKENS:
            return ""
        shown = self.vocabulary.decode(self._context)
        self._context = self._undecoded or self._context
        self._undecoded = []
        return text[len(shown) :]

    def _release(self, text: str, is_last: bool) -> list[Piece]:
        if self._follows_tag and self._field == CONTENT:
            text = text.lstrip()
            self._follows_tag = not text
        if self._field == CONTENT and self.stops:
            text = self._cut_at_stop(self._held + text, is_last)
        return [(self._field, text)] if text else []

    def _cut_at_stop(self, text: str, is_last: bool) -> str:
        found = re.search("|".join(map(re.escape, self.stops)), text)
        if found:
            self.has_stopped = True
            return text[: found.start()]
        end = len(text)
        if not is_last:
            end = next(start for start in range(end + 1) if any(stop.startswith(text[start:]) for stop in self.stops))
        self._held = text[end:]
        return text[:end]
