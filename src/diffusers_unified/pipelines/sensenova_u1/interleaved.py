"""Answers of text and images: decode until the model opens an image, denoise it, show it to the model, and go on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from ...engine.conversation import PLACEHOLDER, Conversation
from ...engine.decoding import DecodeState, TextDecoder, text_started
from ...engine.denoising import Denoiser, Prefixes
from ...engine.diffusion_head import DiffusionHead
from ...engine.events import TextEnded, TokenDecoded
from ...engine.guidance import Branch
from ...engine.job import Job, Steps
from ...engine.noise import Noise
from ...engine.output import UnifiedOutput, convert_images
from ...engine.prefix import Item, Prefix
from ...engine.sizes import Size
from .images import embed_image
from .template import SenseNovaU1Template


@dataclass(frozen=True)
class AnswerSpec:
    """One answer to give."""

    conversation: Conversation
    generator: torch.Generator | None
    size: Size  # of its images


@dataclass
class _Answer:
    text: str = ""
    tokens: list[int] = field(default_factory=list)  # with an <img> for each image
    images: list[Tensor] = field(default_factory=list)


class InterleavedJob(Job[UnifiedOutput]):
    """Gives the answers one after another. With `keeps_last_image`, an answer's earlier images are attempts."""

    def __init__(
        self,
        specs: Sequence[AnswerSpec],
        make_template: Callable[[], SenseNovaU1Template],
        decoder: TextDecoder,
        denoiser: Denoiser,
        head: DiffusionHead,
        noise: Noise,
        *,
        max_images: int,
        keeps_last_image: bool,
        output_type: str,
    ) -> None:
        call = denoiser.call
        super().__init__(denoiser.runner.model, call.interrupt, len(specs), call.adapters)
        self.runner = denoiser.runner
        self.specs = specs
        self.make_template = make_template
        self.decoder = decoder
        self.denoiser = denoiser
        self.head = head
        self.noise = noise
        self.max_images = max_images
        self.keeps_last_image = keeps_last_image
        self.output_type = output_type

    def run(self) -> Steps[UnifiedOutput]:
        template = self.make_template()
        answers = []
        for index in range(len(self.specs)):
            answers.append((yield from self._answer(template, index)))
        yield TextEnded()

        images = []
        for answer in answers:
            images += [_last_image(answer)] if self.keeps_last_image else answer.images
        texts = [answer.text for answer in answers]
        return UnifiedOutput(convert_images(images, self.output_type), texts, [answer.tokens for answer in answers])

    def _answer(self, template: SenseNovaU1Template, index: int) -> Steps[_Answer]:
        spec = self.specs[index]
        image_start = template.codec.control("<img>")
        image_end = template.codec.control("</img>")
        prompt = template.answer_prompt(spec.conversation)
        stopping = replace(prompt.stopping, stops=prompt.stopping.stops | {image_start})
        sequences = {
            Branch.CONDITIONAL: prompt.items,
            Branch.IMAGE_ONLY: template.guidance_opening(spec.conversation, Branch.IMAGE_ONLY),
            Branch.UNCONDITIONAL: [*template.guidance_opening(spec.conversation, Branch.UNCONDITIONAL), image_start],
        }
        prefixes: dict[Branch, Prefix] = {}
        answer = _Answer()
        while True:
            # 1. Decode, in the conditional branch alone. The others catch up only if another image comes.
            reuse = [prefixes[Branch.CONDITIONAL]] if prefixes else []
            (prefix,) = yield from self.runner.prefill([sequences[Branch.CONDITIONAL]], reuse)
            if not prefixes:
                yield text_started(prefix)
            state = DecodeState(prefix, stopping, spec.generator)
            decoded_so_far = len(answer.tokens) - len(answer.images)
            yield from self.decoder.decode({index: state}, self.decoder.max_new_tokens - decoded_so_far)
            answer.text += template.answer_text(state.tokens)
            answer.tokens += state.tokens
            if state.stop_token != image_start or not self._allows_another_image(answer):
                return answer

            # 2. Open an image, and denoise it.
            answer.text += PLACEHOLDER
            answer.tokens.append(image_start)
            yield TokenDecoded(index, image_start)
            sequences[Branch.CONDITIONAL] += [*state.tokens, image_start]
            sequences[Branch.IMAGE_ONLY].append(image_start)  # it gets the images but not the text
            prefixes = yield from self._prefill_branches(sequences, reuse=[prefix, *prefixes.values()])
            pixels = yield from self._denoise(spec, sequences, prefixes)
            answer.images.append(pixels)

            # 3. Show it to the model, neither clamped nor resized.
            shown: list[Item] = [embed_image(self.runner, pixels / 2 + 0.5), image_end]
            sequences[Branch.CONDITIONAL] += shown
            sequences[Branch.IMAGE_ONLY] += shown

    def _allows_another_image(self, answer: _Answer) -> bool:
        if self.keeps_last_image and not answer.images:
            return True  # as in any batch, each prompt gets its image even after an interruption
        return len(answer.images) < self.max_images and not self.interrupt.is_set()

    def _prefill_branches(
        self, sequences: dict[Branch, list[Item]], reuse: Sequence[Prefix]
    ) -> Steps[dict[Branch, Prefix]]:
        needed = list(dict.fromkeys([Branch.CONDITIONAL, *self.denoiser.branches]))
        prefixes = yield from self.runner.prefill([sequences[branch] for branch in needed], reuse)
        return dict(zip(needed, prefixes, strict=True))

    def _prefill_anew(self, sequences: dict[Branch, list[Item]], branches: Sequence[Branch]) -> Steps[Prefixes]:
        prefixes = yield from self.runner.prefill([sequences[branch] for branch in branches])
        return {branch: [prefix] for branch, prefix in zip(branches, prefixes, strict=True)}

    def _denoise(
        self, spec: AnswerSpec, sequences: dict[Branch, list[Item]], prefixes: dict[Branch, Prefix]
    ) -> Steps[Tensor]:
        noise = self.noise.take(spec.size, spec.generator).to(self.runner.device)
        by_branch = {branch: [prefix] for branch, prefix in prefixes.items()}
        prefill = partial(self._prefill_anew, sequences)
        (pixels,) = yield from self.denoiser.denoise(self.head, noise[None], by_branch, prefill, [spec.generator])
        return pixels


def _last_image(answer: _Answer) -> Tensor:
    if not answer.images:
        raise ValueError(
            f"The model answered without an image: {answer.text!r:.200}. Self-correction needs "
            "SenseNova-U1.6 and a prompt that asks for an image. Otherwise leave it out."
        )
    return answer.images[-1]
