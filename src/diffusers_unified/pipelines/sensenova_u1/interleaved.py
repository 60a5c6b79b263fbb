"""One answer of text and pictures: decode until the model opens a picture, draw it, show it to the model, go on."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...engine.conversation import PLACEHOLDER, Conversation
from ...engine.decoding import DecodeState, TextStream, decode
from ...engine.denoising import Denoiser
from ...engine.diffusion_head import DiffusionHead
from ...engine.noise import Noise
from ...engine.prefix import Item, Prefix
from ...engine.sampling import Sampler
from ...engine.template import Branch
from .images import embed_image
from .template import SenseNovaU1Template


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: list[int]
    pictures: list[Tensor]


@dataclass(frozen=True)
class Interleaver:
    layout: SenseNovaU1Template
    canvas: DiffusionHead
    denoiser: Denoiser
    noise: Noise
    sampler: Sampler
    stream: TextStream
    max_new_tokens: int
    max_images: int

    def answer(self, conversation: Conversation, generator: torch.Generator | None) -> Answer:
        layout, runner, branches = self.layout, self.canvas.runner, self.denoiser.branches
        opener, closer = layout.codec.control("<img>"), layout.codec.control("</img>")
        told, grammar = layout.question(conversation)
        grammar = replace(grammar, stops=grammar.stops | {opener})
        seen = layout.guidance_opening(conversation, Branch.IMAGE_ONLY)  # gets the pictures but not the text
        blank = [*layout.guidance_opening(conversation, Branch.UNCONDITIONAL), opener]
        prefixes: dict[Branch, Prefix] = {}
        text, tokens, pictures = "", list[int](), list[Tensor]()
        while True:
            # `told` goes on alone: the other branches catch up only if another picture comes.
            (prefix,) = runner.prefill([told], [prefixes[Branch.CONDITIONAL]] if prefixes else [])
            draft = DecodeState(prefix, grammar, generator)
            decode(runner, [draft], self.sampler, self.max_new_tokens - (len(tokens) - len(pictures)), self.stream)
            text += layout.answer_text(draft.tokens)
            tokens += draft.tokens
            if draft.stop != opener or len(pictures) == self.max_images or self.denoiser.pipeline.interrupt:
                return Answer(text, tokens, pictures)

            text += PLACEHOLDER
            tokens.append(opener)
            self.stream.put(opener)
            told += [*draft.tokens, opener]
            seen.append(opener)
            sequences = dict(zip(Branch, (told, seen, blank), strict=True))
            needed = list(dict.fromkeys([Branch.CONDITIONAL, *branches]))
            filled = runner.prefill([sequences[branch] for branch in needed], [prefix, *prefixes.values()])
            prefixes = dict(zip(needed, filled, strict=True))

            noise = self.noise.take(self.canvas.size, generator).to(runner.device)[None]
            (pixels,) = self.denoiser.run(self.canvas, noise, {b: [prefixes[b]] for b in branches}, [generator])
            pictures.append(pixels)
            shown: list[Item] = [embed_image(runner, pixels / 2 + 0.5), closer]  # neither clamped nor resized
            told += shown
            seen += shown
