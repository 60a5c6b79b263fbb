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
    """The tokens that open a picture and say its shape."""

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
        return TextPrompt([*self._head(conversation), *self._opener()], stopping)

    def thought_prompt(self, conversation: Conversation) -> TextPrompt:
        end_of_thought, recaption, end = self._tags("</think>", "<recaption>", "</recaption>")
        forced = {} if self.think == "recaption" else {end_of_thought: recaption}
        stopping = StopConditions(closers=frozenset({end}), forced=forced)
        return TextPrompt([*self._head(conversation), *self._opener()], stopping)

    def size_prompt(self, conversation: Conversation, thought: Sequence[int]) -> tuple[list[Item], Mapping[int, Size]]:
        finished = list(thought[-1:]) == self._tags("</recaption>")
        reasoning = [*self._opener(), *thought] if finished else self._reasoning(thought, blank=False)
        return [
            *self._head(conversation),
            *reasoning,
            *self._answer("<answer>"),
            *self.sizes.opening(),
        ], self.sizes.choices()

    def image_prompt(
        self, conversation: Conversation, thought: Sequence[int], size: Size, branch: Branch
    ) -> list[Item]:
        """The unconditional branch has <cfg> in place of each word. Its tags and pictures stay."""
        blank = branch is Branch.UNCONDITIONAL
        head, reasoning = self._head(conversation, blank), self._reasoning(thought, blank)
        return [*head, *reasoning, *self._answer("<answer>"), *self.sizes.announce(size)]

    def answer_text(self, tokens: Sequence[int]) -> str:
        return self.codec.decode(tokens, keep_special=True)

    def answer_tokens(self, text: str) -> list[Item]:
        return super().answer_tokens(text if "<answer>" in text or not self.instruct else f"<answer>{text}</answer>")

    def _head(self, conversation: Conversation, blank: bool = False) -> list[Item]:
        items: list[Item] = [self.codec.control("<|startoftext|>")]
        if system := self.system_of(conversation).strip():
            items += self.codec.encode(self.codec.markup(system)) + self._template(_TURN_END)
        for turn in conversation.turns:
            items += self._template(f"{turn.role.title()}: ") + self._turn(turn, blank) + self._template(_TURN_END)
        return items + self._template("Assistant: ")

    def _turn(self, turn: Turn, blank: bool) -> list[Item]:
        items: list[Item] = []
        for part in turn.parts:
            if isinstance(part, ImageRef):
                items += self.images[part.index]
            elif turn.role == "user":
                items += self._words(self.codec.encode([part]), blank)
            else:
                items += self._words(self.answer_tokens(part), blank)
        return items

    def _reasoning(self, thought: Sequence[int], blank: bool) -> list[Item]:
        tokens = [*self._opener(), *thought]
        if tokens and not self._first_pair(tokens):  # cut off: the publisher's code takes it for an earlier answer
            return self._words([*self._answer("<answer>"), *tokens, *self._answer("</answer>")], blank)
        return self._sections(tokens, blank)

    def _sections(self, tokens: list[int], blank: bool) -> list[Item]:
        """Tags that come in a pair are not words."""
        if not (pair := self._first_pair(tokens)):
            return self._words(tokens, blank)
        start, end = pair
        before, after = self._sections(tokens[:start], blank), self._sections(tokens[end + 1 :], blank)
        return [*before, tokens[start], *self._words(tokens[start + 1 : end], blank), tokens[end], *after]

    def _first_pair(self, tokens: list[int]) -> tuple[int, int] | None:
        for opening, closing in (self._tags("<think>", "</think>"), self._tags("<recaption>", "</recaption>")):
            if opening in tokens and closing in tokens[tokens.index(opening) :]:
                return tokens.index(opening), tokens.index(closing, tokens.index(opening))
        return None

    def _words(self, tokens: Sequence[Item], blank: bool) -> list[Item]:
        return [self.codec.control("<cfg>")] * len(tokens) if blank else list(tokens)

    def _opener(self) -> list[int]:
        return self._tags("<recaption>" if self.think == "recaption" else "<think>") if self.think else []

    def _template(self, text: str) -> list[Item]:
        return self.codec.encode([text]) if self.instruct else []

    def _answer(self, tag: str) -> list[int]:
        return self._tags(tag) if self.instruct else []

    def _tags(self, *names: str) -> list[int]:
        return [self.codec.control(name) for name in names]
