"""SenseNova-U1's sequences: ChatML turns, with each picture between <img> and </img>."""

from collections.abc import Sequence

from ...engine.conversation import Conversation, ImageRef, Turn
from ...engine.guidance import Branch
from ...engine.prefix import Item
from ...engine.sizes import Size
from ...engine.template import PromptTemplate, StopConditions, TextPrompt

_NO_THINKING = "<think>\n\n</think>\n\n"


class SenseNovaU1Template(PromptTemplate):
    def answer_prompt(self, conversation: Conversation) -> TextPrompt:
        items = self._chat(self.system_of(conversation), conversation.turns, "" if self.think else _NO_THINKING)
        return TextPrompt(items, StopConditions(stops=frozenset({self.codec.control("<|im_end|>")})))

    def thought_prompt(self, conversation: Conversation) -> TextPrompt:
        items = self._chat(self.system_of(conversation), _label_pictures(conversation), "<think>\n")
        stop, closer = self.codec.control("<|im_end|>"), self.codec.control("</think>")
        return TextPrompt(items, StopConditions(stops=frozenset({stop}), closers=frozenset({closer})))

    def image_prompt(
        self, conversation: Conversation, thought: Sequence[int], size: Size, branch: Branch
    ) -> list[Item]:
        if branch is not Branch.CONDITIONAL:
            return [*self.guidance_opening(conversation, branch), self.codec.control("<img>")]
        if self.think:
            return [
                *self.thought_prompt(conversation).items,
                *thought,
                *self.codec.encode(self.codec.markup("\n\n<img>")),
            ]
        return self._chat(self.system_of(conversation), _label_pictures(conversation), _NO_THINKING + "<img>")

    def guidance_opening(self, conversation: Conversation, branch: Branch) -> list[Item]:
        """The turn of a branch that does not see the prompt."""
        seen = conversation.images if branch is Branch.IMAGE_ONLY else []
        parts: tuple[str | ImageRef, ...] = (
            *(ImageRef(picture.index, inline=True) for picture in seen),
            self.negative_prompt,
        )
        return self._chat("", [Turn("user", parts)], "")

    def answer_text(self, tokens: Sequence[int]) -> str:
        return self.codec.decode(tokens, keep_special=False)

    def _chat(self, system: str, turns: Sequence[Turn], answer_opening: str) -> list[Item]:
        markup = self.codec.markup
        pieces = markup(f"<|im_start|>system\n{system}<|im_end|>\n") if system else []
        for turn in turns:
            pieces += markup(f"<|im_start|>{turn.role}\n")
            for part in turn.parts:
                if isinstance(part, ImageRef):
                    pieces += [*self.images[part.index], "" if part.inline else "\n"]
                else:
                    pieces += [part] if turn.role == "user" else self.codec.reply(part)
            pieces += markup("<|im_end|>\n")
        return self.codec.encode([*pieces, *markup(f"<|im_start|>assistant\n{answer_opening}")])


def _label_pictures(conversation: Conversation) -> Sequence[Turn]:
    """In an edit, several pictures that the prompt does not place are numbered, so that it can refer to them."""
    images = conversation.images
    if len(images) < 2 or any(picture.inline for picture in images):
        return conversation.turns

    def labelled(part: str | ImageRef) -> tuple[str | ImageRef, ...]:
        return (f"Image-{images.index(part) + 1}:", part) if isinstance(part, ImageRef) else (part,)

    return [Turn(turn.role, tuple(p for part in turn.parts for p in labelled(part))) for turn in conversation.turns]
