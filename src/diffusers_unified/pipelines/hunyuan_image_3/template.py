"""HunyuanImage-3.0's sequences. Unlike SenseNova-U1's, each piece is tokenised on its own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...engine.conversation import Conversation, ImageRef, Turn
from ...engine.guidance import Branch
from ...engine.prefix import Item
from ...engine.sizes import Size
from ...engine.template import PromptTemplate, StopConditions, TextPrompt
from ...engine.text_codec import TextCodec
from .buckets import list_buckets, nearest_bucket

_TURN_END = "\n\n"


@dataclass(frozen=True)
class SizeTokens:
    """The tokens that open an image and say its shape."""

    codec: TextCodec
    base: int

    @property
    def buckets(self) -> list[Size]:
        return list_buckets(self.base, with_later="<img_ratio_33>" in self.codec.controls)

    def opening(self) -> list[int]:
        return [self.codec.control("<boi>"), self.codec.control(f"<img_size_{self.base}>")]

    def announce(self, size: Size) -> list[int]:
        return [*self.opening(), self.codec.control(f"<img_ratio_{nearest_bucket(self.buckets, size)}>")]

    def choices(self) -> dict[int, Size]:
        return {self.codec.control(f"<img_ratio_{index}>"): size for index, size in enumerate(self.buckets)}


@dataclass(frozen=True, kw_only=True)
class HunyuanImage3Template(PromptTemplate):
    sizes: SizeTokens
    instruct: bool  # False for the base model, whose template has no roles and no answer tags

    def answer_prompt(self, conversation: Conversation) -> TextPrompt:
        closers = self._tags("</recaption>") if self.think == "recaption" else []
        stopping = StopConditions(stops=frozenset(self._tags("<|endoftext|>")), closers=frozenset(closers))
        return TextPrompt([*self._chat(conversation), *self._thought_opener()], stopping)

    def thought_prompt(self, conversation: Conversation) -> TextPrompt:
        end_of_thought, recaption, end = self._tags("</think>", "<recaption>", "</recaption>")
        forced = {} if self.think == "recaption" else {end_of_thought: recaption}
        stopping = StopConditions(closers=frozenset({end}), forced=forced)
        return TextPrompt([*self._chat(conversation), *self._thought_opener()], stopping)

    def size_prompt(self, conversation: Conversation, thought: Sequence[int]) -> tuple[list[Item], Mapping[int, Size]]:
        finished = list(thought[-1:]) == self._tags("</recaption>")
        reasoning = [*self._thought_opener(), *thought] if finished else self._reasoning(thought, masked=False)
        items = [*self._chat(conversation), *reasoning, *self._instruct_tag("<answer>"), *self.sizes.opening()]
        return items, self.sizes.choices()

    def image_prompt(
        self, conversation: Conversation, thought: Sequence[int], size: Size, branch: Branch
    ) -> list[Item]:
        """The unconditional branch has <cfg> in place of each word. Its tags and images stay."""
        masked = branch is Branch.UNCONDITIONAL
        head = self._chat(conversation, masked)
        reasoning = self._reasoning(thought, masked)
        return [*head, *reasoning, *self._instruct_tag("<answer>"), *self.sizes.announce(size)]

    def answer_text(self, tokens: Sequence[int]) -> str:
        return self.codec.decode(tokens, keep_special=True)

    def answer_tokens(self, text: str) -> list[Item]:
        if self.instruct and "<answer>" not in text:
            text = f"<answer>{text}</answer>"
        return super().answer_tokens(text)

    def _chat(self, conversation: Conversation, masked: bool = False) -> list[Item]:
        items: list[Item] = [self.codec.control("<|startoftext|>")]
        system = self.system_of(conversation).strip()
        if system:
            items += self.codec.encode(self.codec.markup(system)) + self._instruct_text(_TURN_END)
        for turn in conversation.turns:
            items += (
                self._instruct_text(f"{turn.role.title()}: ")
                + self._turn(turn, masked)
                + self._instruct_text(_TURN_END)
            )
        return items + self._instruct_text("Assistant: ")

    def _turn(self, turn: Turn, masked: bool) -> list[Item]:
        items: list[Item] = []
        for part in turn.parts:
            if isinstance(part, ImageRef):
                items += self.images[part.index]
            elif turn.role == "user":
                items += self._words(self.codec.encode([part]), masked)
            else:
                items += self._words(self.answer_tokens(part), masked)
        return items

    def _reasoning(self, thought: Sequence[int], masked: bool) -> list[Item]:
        tokens = [*self._thought_opener(), *thought]
        if tokens and not self._first_pair(tokens):  # cut off: the publisher's code takes it for an earlier answer
            return self._words([*self._instruct_tag("<answer>"), *tokens, *self._instruct_tag("</answer>")], masked)
        return self._sections(tokens, masked)

    def _sections(self, tokens: list[int], masked: bool) -> list[Item]:
        """Tags that come in a pair are not words."""
        pair = self._first_pair(tokens)
        if pair is None:
            return self._words(tokens, masked)
        start, end = pair
        before = self._sections(tokens[:start], masked)
        inside = self._words(tokens[start + 1 : end], masked)
        after = self._sections(tokens[end + 1 :], masked)
        return [*before, tokens[start], *inside, tokens[end], *after]

    def _first_pair(self, tokens: list[int]) -> tuple[int, int] | None:
        for opening, closing in (self._tags("<think>", "</think>"), self._tags("<recaption>", "</recaption>")):
            if opening not in tokens:
                continue
            start = tokens.index(opening)
            if closing in tokens[start:]:
                return start, tokens.index(closing, start)
        return None

    def _words(self, tokens: Sequence[Item], masked: bool) -> list[Item]:
        """The tokens, or for the unconditional branch as many <cfg>."""
        return [self.codec.control("<cfg>")] * len(tokens) if masked else list(tokens)

    def _thought_opener(self) -> list[int]:
        if not self.think:
            return []
        return self._tags("<recaption>" if self.think == "recaption" else "<think>")

    def _instruct_text(self, text: str) -> list[Item]:
        return self.codec.encode([text]) if self.instruct else []

    def _instruct_tag(self, tag: str) -> list[int]:
        return self._tags(tag) if self.instruct else []

    def _tags(self, *names: str) -> list[int]:
        return [self.codec.control(name) for name in names]
