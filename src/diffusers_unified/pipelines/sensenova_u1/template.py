"""SenseNova-U1's sequences: ChatML turns, with each image between <img> and </img>."""

from collections.abc import Sequence

from ...engine.conversation import Conversation, ImageRef, Part, Turn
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
        items = self._chat(self.system_of(conversation), _label_images(conversation), "<think>\n")
        stop = self.codec.control("<|im_end|>")
        closer = self.codec.control("</think>")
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
        return self._chat(self.system_of(conversation), _label_images(conversation), _NO_THINKING + "<img>")

    def guidance_opening(self, conversation: Conversation, branch: Branch) -> list[Item]:
        """The turn of a branch that does not see the prompt."""
        parts: list[Part] = []
        if branch is Branch.IMAGE_ONLY:
            parts += [ImageRef(image.index, inline=True) for image in conversation.images]
        parts.append(conversation.negative_prompt or self.negative_prompt)
        return self._chat("", [Turn("user", tuple(parts))], "")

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
                elif turn.role == "user":
                    pieces.append(part)
                else:
                    pieces += self.codec.reply(part)
            pieces += markup("<|im_end|>\n")
        return self.codec.encode([*pieces, *markup(f"<|im_start|>assistant\n{answer_opening}")])


def _label_images(conversation: Conversation) -> Sequence[Turn]:
    """In an edit, several images that the prompt does not place are numbered, so that it can refer to them."""
    images = conversation.images
    if len(images) < 2 or any(image.inline for image in images):
        return conversation.turns

    turns = []
    for turn in conversation.turns:
        parts: list[Part] = []
        for part in turn.parts:
            if isinstance(part, ImageRef):
                parts.append(f"Image-{images.index(part) + 1}:")
            parts.append(part)
        turns.append(Turn(turn.role, tuple(parts)))
    return turns
