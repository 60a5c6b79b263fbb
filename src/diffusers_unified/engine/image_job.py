"""The job of a pipeline's call: think, choose the size, prefill each guidance branch, and denoise."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .conversation import Conversation
from .decoding import TextDecoder
from .denoising import Denoiser
from .diffusion_head import DiffusionHead
from .events import TextEnded
from .guidance import Branch
from .job import END_OF_STEP, Job, Steps
from .noise import Noise
from .output import UnifiedOutput, convert_images
from .prefix import Prefix
from .sizes import Size
from .template import PromptTemplate


@dataclass(frozen=True)
class ImageSpec:
    """One image to generate."""

    conversation: Conversation
    generator: torch.Generator | None
    size: Size | None  # None leaves the choice to the model
    thought_index: int  # the copies of a prompt share one thought, unless thoughts are sampled


@dataclass
class _Context:
    """What the stages of the job hand on."""

    template: PromptTemplate
    thoughts: list[list[int]]
    prefixes: list[Prefix] = field(default_factory=list)  # computed so far, for the next prefill to continue


class ImageJob(Job[UnifiedOutput]):
    """Generates or edits images. `make_template` embeds the input images, so it waits for the first step."""

    def __init__(
        self,
        specs: Sequence[ImageSpec],
        make_template: Callable[[], PromptTemplate],
        thinker: TextDecoder | None,
        denoiser: Denoiser,
        head: DiffusionHead,
        noise: Noise,
        output_type: str,
    ) -> None:
        super().__init__(denoiser.runner.model, denoiser.interrupt)
        self.runner = denoiser.runner
        self.specs = specs
        self.make_template = make_template
        self.thinker = thinker
        self.denoiser = denoiser
        self.head = head
        self.noise = noise
        self.output_type = output_type
        self._first_of_each_thought: dict[int, ImageSpec] = {}
        for spec in specs:
            self._first_of_each_thought.setdefault(spec.thought_index, spec)
        if thinker is not None:
            self.text_count = len(self._first_of_each_thought)

    def run(self) -> Steps[UnifiedOutput]:
        # 1. Embed the input images.
        context = _Context(self.make_template(), thoughts=[[] for _ in self._first_of_each_thought])

        # 2. Think.
        if self.thinker is not None:
            yield from self._think(self.thinker, context)
        yield TextEnded()
        if self.thinker is not None:
            yield END_OF_STEP  # or a streamer would hold back its last word during the passes below

        # 3. Ask the model for the sizes, if that is left to it.
        sizes = [spec.size for spec in self.specs if spec.size]
        if not sizes:
            sizes = yield from self._choose_sizes(context)

        # 4. Prefill what the guidance branches still lack.
        prefixes = yield from self._prefill_branches(context, sizes)

        # 5. Denoise.
        pixels = yield from self._denoise(prefixes, sizes)
        texts = [context.template.thought_text(thought) for thought in context.thoughts]
        return UnifiedOutput(convert_images(pixels, self.output_type), texts, context.thoughts)

    def _think(self, thinker: TextDecoder, context: _Context) -> Steps[None]:
        specs = self._first_of_each_thought.values()
        prompts = [context.template.thought_prompt(spec.conversation) for spec in specs]
        states = yield from thinker.generate(prompts, [spec.generator for spec in specs])
        context.thoughts = [state.tokens for state in states]
        context.prefixes = [state.prefix for state in states]

    def _choose_sizes(self, context: _Context) -> Steps[list[Size]]:
        """The size that the model likes best for each image."""
        prompts = []
        for spec in self.specs:
            prompt, choices = context.template.size_prompt(spec.conversation, context.thoughts[spec.thought_index])
            prompts.append(prompt)
        context.prefixes = yield from self.runner.prefill(prompts, reuse=context.prefixes)
        logits = yield from self.runner.next_logits(context.prefixes, tuple(choices))
        best = self.runner.ranks.control.broadcast_ints(logits.argmax(dim=-1).tolist())
        sizes = list(choices.values())
        return [sizes[index] for index in best]

    def _prefill_branches(self, context: _Context, sizes: Sequence[Size]) -> Steps[dict[tuple[Branch, int], Prefix]]:
        """The prefix of each image, in each of this rank's branches."""
        sequences = {}
        for branch in self.denoiser.branches:
            for index, (spec, size) in enumerate(zip(self.specs, sizes, strict=True)):
                thought = context.thoughts[spec.thought_index]
                sequences[branch, index] = context.template.image_prompt(spec.conversation, thought, size, branch)
        self.runner.check(list(sequences.values()), context.prefixes)
        local_branches = self.denoiser.local_branches
        local = [(branch, index) for branch, index in sequences if branch in local_branches]
        prefixes = yield from self.runner.prefill_checked([sequences[key] for key in local], context.prefixes)
        context.prefixes = []  # frees the caches that no branch continues
        return dict(zip(local, prefixes, strict=True))

    def _denoise(self, prefixes: dict[tuple[Branch, int], Prefix], sizes: Sequence[Size]) -> Steps[list[Tensor]]:
        """The images of one size are a batch."""
        noises = [self.noise.take(size, spec.generator) for spec, size in zip(self.specs, sizes, strict=True)]
        batches: dict[Size, list[int]] = {}
        for index, size in enumerate(sizes):
            batches.setdefault(size, []).append(index)

        pixels: dict[int, Tensor] = {}
        for batch in batches.values():
            noise = torch.stack([noises[index].to(self.runner.device) for index in batch])
            by_branch = {}
            for branch in self.denoiser.local_branches:
                by_branch[branch] = [prefixes[branch, index] for index in batch]
            generators = [self.specs[index].generator for index in batch]
            denoised = yield from self.denoiser.denoise(self.head, noise, by_branch, generators)
            pixels.update(zip(batch, denoised, strict=True))
        return [pixels[index] for index in range(len(sizes))]
