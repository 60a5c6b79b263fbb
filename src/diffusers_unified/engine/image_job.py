"""From a thought to a picture: choose the size, prefill each branch, denoise."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .conversation import Conversation
from .denoising import Denoiser
from .diffusion_head import DiffusionHead
from .noise import Noise
from .prefix import ModelRunner, Prefix
from .template import PromptTemplate, Size


@dataclass(frozen=True)
class Subject:
    """One picture to draw."""

    conversation: Conversation
    thought: Sequence[int]
    generator: torch.Generator | None


def choose_sizes(
    runner: ModelRunner, layout: PromptTemplate, subjects: Sequence[Subject], reuse: Sequence[Prefix]
) -> tuple[list[Size], list[Prefix]]:
    """The size that the model likes best for each subject, and the prefixes that it took to ask."""
    questions = [layout.size_question(subject.conversation, subject.thought) for subject in subjects]
    prefixes = runner.prefill([items for items, _ in questions], reuse)
    tokens, sizes = zip(*questions[0][1].items(), strict=True)
    best = runner.next_logits(prefixes, list(tokens)).argmax(dim=-1).tolist()
    return [sizes[index] for index in runner.ranks.control.first_numbers(best)], prefixes


def draw(
    runner: ModelRunner,
    layout: PromptTemplate,
    denoiser: Denoiser,
    noise: Noise,
    canvas_for: Callable[[Size], DiffusionHead],
    subjects: Sequence[tuple[Subject, Size]],
    reuse: list[Prefix],
) -> list[Tensor]:
    """The pixels of each subject. Empties `reuse`, so that caches which no branch continues are freed."""
    sequences = {
        (branch, index): layout.drawing(subject.conversation, subject.thought, size, branch)
        for branch in denoiser.branches
        for index, (subject, size) in enumerate(subjects)
    }
    runner.check(list(sequences.values()), reuse)
    branches = denoiser.local_branches(runner.ranks)
    own = {key: sequence for key, sequence in sequences.items() if key[0] in branches}
    prefixes = dict(zip(own, runner.prefill_checked(list(own.values()), reuse), strict=True))
    reuse.clear()

    noises = [noise.take(size, subject.generator).to(runner.device) for subject, size in subjects]
    pictures: dict[int, Tensor] = {}
    for size in dict.fromkeys(size for _, size in subjects):
        batch = [index for index, (_, own_size) in enumerate(subjects) if own_size == size]
        pixels = denoiser.run(
            canvas_for(size),
            torch.stack([noises[index] for index in batch]),
            {branch: [prefixes[branch, index] for index in batch] for branch in branches},
            [subjects[index][0].generator for index in batch],
        )
        pictures.update(zip(batch, pixels, strict=True))
    return [pictures[index] for index in range(len(subjects))]
