"""The job of a pipeline's call: think, choose the size, prefill each guidance branch, and denoise."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from .conversation import Conversation
from .decoding import TextDecoder
from .denoising import Denoiser, Prefixes
from .diffusion_head import DiffusionHead
from .events import TextEnded
from .guidance import Branch
from .job import END_OF_STEP, Job, Steps
from .noise import Noise
from .output import UnifiedOutput, convert_images
from .prefix import Prefix
from .repainting import ImageEncoder, StartImage, StartLatents
from .sizes import Size
from .template import PromptTemplate


@dataclass(frozen=True)
class ImageSpec:
    """One image to generate."""

    conversation: Conversation
    generator: torch.Generator | None
    size: Size | None  # None leaves the choice to the model
    thought_index: int  # the copies of a prompt share one thought, unless thoughts are sampled
    start: StartImage | None = None  # in image to image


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
        encoder: ImageEncoder,
        noise: Noise,
        output_type: str,
    ) -> None:
        super().__init__(denoiser.runner.model, denoiser.call.interrupt, adapters=denoiser.call.adapters)
        self.runner = denoiser.runner
        self.specs = specs
        self.make_template = make_template
        self.thinker = thinker
        self.denoiser = denoiser
        self.head = head
        self.encoder = encoder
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
        all_images = range(len(sizes))
        prefixes = yield from self._prefill_branches(context, sizes, all_images, self.denoiser.branches)

        # 5. Denoise.
        denoised = yield from self._denoise(context, prefixes, sizes)
        images = convert_images(denoised, self.output_type, self._starts(all_images))
        texts = [context.template.thought_text(thought) for thought in context.thoughts]
        return UnifiedOutput(images, texts, context.thoughts)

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

    def _prefill_branches(
        self, context: _Context, sizes: Sequence[Size], images: Sequence[int], branches: Sequence[Branch]
    ) -> Steps[Prefixes]:
        """The prefix of each of the `images`, in those of the `branches` that are this rank's."""
        sequences = {}
        for branch in branches:
            for index in images:
                spec = self.specs[index]
                thought = context.thoughts[spec.thought_index]
                sequences[branch, index] = context.template.image_prompt(
                    spec.conversation, thought, sizes[index], branch
                )
        self.runner.check(list(sequences.values()), context.prefixes)
        local_branches = self.denoiser.local_branches(branches)
        local = [(branch, index) for branch, index in sequences if branch in local_branches]
        prefixes = yield from self.runner.prefill_checked([sequences[key] for key in local], context.prefixes)
        context.prefixes = []  # frees the caches that no branch continues
        by_branch: dict[Branch, list[Prefix]] = {branch: [] for branch in local_branches}
        for (branch, _), prefix in zip(local, prefixes, strict=True):
            by_branch[branch].append(prefix)
        return by_branch

    def _denoise(self, context: _Context, prefixes: Prefixes, sizes: Sequence[Size]) -> Steps[list[Tensor]]:
        """The images of one size are a batch."""
        noises = [self.noise.take(size, spec.generator) for spec, size in zip(self.specs, sizes, strict=True)]
        batches: dict[Size, list[int]] = {}
        for index, size in enumerate(sizes):
            batches.setdefault(size, []).append(index)

        results: dict[int, Tensor] = {}
        for size, batch in batches.items():
            noise = torch.stack([noises[index].to(self.runner.device) for index in batch])
            by_branch = {}
            for branch, of_all_images in prefixes.items():
                by_branch[branch] = [of_all_images[index] for index in batch]
            prefill = partial(self._prefill_branches, context, sizes, batch)
            generators = [self.specs[index].generator for index in batch]
            starts = self._starts(batch)
            start = StartLatents.encode(starts, size, self.encoder) if starts else None
            denoised = yield from self.denoiser.denoise(self.head, noise, by_branch, prefill, generators, start)
            results.update(zip(batch, denoised, strict=True))
        return [results[index] for index in range(len(sizes))]

    def _starts(self, images: Sequence[int]) -> list[StartImage]:
        """Either all images of a call have one, or none has."""
        starts = [self.specs[index].start for index in images]
        return [start for start in starts if start is not None]
