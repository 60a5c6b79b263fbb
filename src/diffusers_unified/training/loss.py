"""The loss of a batch of examples, for any family."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from diffusers import DiffusionPipeline
from PIL import Image
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, cross_entropy
from torch.utils.checkpoint import checkpoint

from ..engine.arguments import Generators, generator_for_each, real_number
from ..engine.conversation import check_text
from ..engine.guidance import Branch
from ..engine.image_input import cover_and_crop, load_image
from ..engine.params import GenerationParams, ImageInput, Prompt, Task
from ..engine.prefix import Item
from ..engine.runner import ModelRunner
from ..engine.sizes import Size, on_grid
from ..lora.access import computing
from ..lora.live import check_runnable
from ..lora.modules import base_model
from ..models.unified import UnifiedModel
from ..parallel.ranks import refuse_if_sharded
from ..pipelines.objective import Memoize, Objective, recompute
from ..pipelines.registry import family_of
from ..pipelines.state import execution_device
from ..pipelines.unified import UnifiedPipeline
from ..pipelines.unified_family import UnifiedFamily
from .images import check_mask_shape, crop_mask, read_mask
from .passes import TrainingSequence, target_states

_KEYS = ("prompt", "image", "target_image", "target_text", "mask")
_LOGIT_ROWS = 512  # at a time: a row of real logits takes 0.6 MB


@dataclass(frozen=True)
class Example:
    prompt: Prompt
    image: ImageInput = None
    target_image: Image.Image | None = None  # on the token grid
    target_text: str | None = None
    unconditional: bool = False  # trains the branch that guidance steers away from
    mask: Image.Image | None = None  # in mode L, of the size of `target_image`


@dataclass(frozen=True)
class _ImageGroup:
    """The target images of one size, batched."""

    indexes: list[int]  # of their examples
    clean: Tensor
    noise: Tensor
    sigma: Tensor


def training_loss(
    pipeline: DiffusionPipeline,
    examples: Mapping[str, object] | Sequence[Mapping[str, object]],
    *,
    system_prompt: str | None = None,
    timestep_shift: float = 1.0,
    generator: Generators = None,
) -> Tensor:
    """The mean loss of the examples, ready for `backward()`.

    Args:
        pipeline: A SenseNova-U1 or HunyuanImage-3.0 pipeline.
        examples: One example, a list of them, or a `datasets` dataset or a slice of one. An example is a dict with a
            `prompt` and perhaps an `image`, as in a call, and either a `target_image` to generate or a `target_text`
            to answer with. A `mask` of the target image's shape weights its error: white in full, black not at all.
        system_prompt: Replaces the model's system prompt; `""` for none.
        timestep_shift: Above 1, high noise levels are sampled more often.
        generator: The source of the noise and of its levels: one generator, or one for each example.

    Returns:
        A scalar tensor. An image contributes its mean squared flow-matching error, and a text its mean cross-entropy.

    Examples:
        >>> training_loss(pipe, {"prompt": "a red circle", "target_image": "circle.png"}).backward()
    """
    batch = _rows_of(examples) if isinstance(examples, Mapping) else list(examples)
    if not batch:
        raise ValueError("`examples` is empty. Give at least one.")
    objective = objective_of(pipeline)
    shift = real_number(timestep_shift, "timestep_shift", 1e-6)
    checked = [_read_example(example, objective.cell_size) for example in batch]
    generators = generator_for_each(generator, len(batch))
    return example_losses(objective, checked, generators, system_prompt, shift).mean()


def objective_of(pipeline: DiffusionPipeline, memoize: Memoize = recompute) -> Objective:
    family = trainable_family(pipeline)
    refuse_if_sharded(pipeline.transformer, "be trained")
    check_runnable(pipeline.transformer)
    runner = ModelRunner(cast(UnifiedModel, base_model(pipeline.transformer)), execution_device(pipeline))
    assert family.objective_class is not None
    return family.objective_class(pipeline, runner, family.cell_size, memoize)


def trainable_family(pipeline: object) -> UnifiedFamily:
    family = family_of(pipeline) if isinstance(pipeline, UnifiedPipeline) else None
    if not isinstance(family, UnifiedFamily) or not family.is_trainable:
        raise ValueError(
            f"A {type(pipeline).__name__} cannot be trained here. Use SenseNova-U1 or HunyuanImage-3.0; for FLUX, "
            "use diffusers' training scripts."
        )
    return family


def _rows_of(given: Mapping[str, object]) -> list[Mapping[str, object]]:
    """One example, or a list for each key, as a slice of a dataset has."""
    if not any(isinstance(given.get(key), list) for key in ("target_image", "target_text")):
        return [given]
    columns = [column for column in given.values() if isinstance(column, list)]
    if len(columns) < len(given) or len({len(column) for column in columns}) > 1:
        raise ValueError("An example has one target. For several examples, give a list of one length under each key.")
    return [dict(zip(given, values, strict=True)) for values in zip(*columns, strict=True)]


def _read_example(given: object, cell: int) -> Example:
    if not isinstance(given, Mapping) or "prompt" not in given or given.keys() - set(_KEYS):
        found = list(given) if isinstance(given, Mapping) else type(given).__name__
        raise TypeError(f"An example is a dict with 'prompt' and some of {_KEYS[1:]}, not {found}.")
    image = given.get("target_image")
    text = given.get("target_text")
    if (image is None) == (text is None):
        raise ValueError("An example needs either a 'target_image' or a 'target_text'. Give just one.")
    mask = given.get("mask")
    if image is None:
        if mask is not None:
            raise ValueError("A 'mask' weights the error of a 'target_image'. Leave it out with a 'target_text'.")
        return Example(given["prompt"], given.get("image"), target_text=check_text(text, "'target_text'"))
    image = load_image(image)
    size = Size(on_grid(image.height, cell), on_grid(image.width, cell))
    if mask is not None:
        mask = read_mask(mask)
        check_mask_shape(mask.size, image.size, "The 'mask'")
        mask = crop_mask(mask, image, size)
    return Example(given["prompt"], given.get("image"), cover_and_crop(image, size), mask=mask)


def example_losses(
    objective: Objective,
    examples: Sequence[Example],
    generators: Sequence[torch.Generator | None],
    system_prompt: str | None,
    shift: float,
) -> Tensor:
    """(examples,). Each depends on its own generator and not on the others in the batch."""
    with computing(objective.pipeline):
        layouts = [_lay_out(objective, example, system_prompt) for example in examples]
        sequences = {}
        answers = {}
        for index, (items, answer) in enumerate(layouts):
            if answer:
                answers[index] = answer
                sequences[index] = TrainingSequence(items[:-1], (), len(answer))

        groups = _noise_by_size(objective, examples, generators, shift)
        for group in groups:
            embedded = objective.embed(group.clean, group.noise, group.sigma)
            for index, noisy in zip(group.indexes, embedded, strict=True):
                items, _ = layouts[index]
                sequences[index] = TrainingSequence(items, noisy, len(noisy[-1].embeddings))

        states = target_states(objective.runner, [sequences[index] for index in range(len(examples))])
        losses = {index: _text_loss(objective, states[index], answer) for index, answer in answers.items()}
        for group in groups:
            hidden = torch.stack([states[index] for index in group.indexes])
            errors = objective.errors(hidden, group.clean, group.noise, group.sigma)
            for index, error in zip(group.indexes, errors, strict=True):
                losses[index] = _image_loss(error, examples[index].mask)
        return torch.stack([losses[index].to(objective.runner.device) for index in range(len(examples))])


def _noise_by_size(
    objective: Objective, examples: Sequence[Example], generators: Sequence[torch.Generator | None], shift: float
) -> list[_ImageGroup]:
    """Encode each target image and sample its noise, in the examples' order. Then batch those of one size."""
    by_size: dict[tuple[int, int], list[int]] = defaultdict(list)
    sampled = {}
    for index, example in enumerate(examples):
        if example.target_image is not None:
            by_size[example.target_image.size].append(index)
            sampled[index] = _sample_noise(objective.encode(example.target_image), generators[index], shift)
    groups = []
    for indexes in by_size.values():
        members = [sampled[index] for index in indexes]
        cleans, noises, sigmas = zip(*members, strict=True)
        groups.append(_ImageGroup(indexes, torch.cat(cleans), torch.cat(noises), torch.cat(sigmas)))
    return groups


def _lay_out(objective: Objective, example: Example, system_prompt: str | None) -> tuple[list[Item], list[int]]:
    """The sequence, and the tokens at its end that are to be predicted."""
    image = example.target_image
    task = Task.TEXT if image is None else Task.IMAGE
    family = trainable_family(objective.pipeline)
    params = GenerationParams(
        task=task, prompt=example.prompt, image=example.image, think=False, system_prompt=system_prompt
    )
    request = family.read_request(params)
    if len(request.conversations) != 1:
        raise ValueError("An example has a list of prompts. Make an example of each.")
    template = family.template(objective.runner, request, objective.memoize)
    (conversation,) = request.conversations
    if image is not None:
        branch = objective.dropped_branch(request) if example.unconditional else Branch.CONDITIONAL
        return template.image_prompt(conversation, [], Size(image.height, image.width), branch), []
    items, stopping = template.answer_prompt(conversation)
    answer = [*template.answer_tokens(example.target_text or ""), min(stopping.stops)]
    return [*items, *answer], cast(list[int], answer)  # an answer holds no image


def _sample_noise(clean: Tensor, generator: torch.Generator | None, shift: float) -> tuple[Tensor, Tensor, Tensor]:
    device = generator.device if generator else "cpu"
    uniform = 1 - torch.rand(1, generator=generator, device=device)
    noise = torch.randn(clean.shape, generator=generator, device=device)
    sigma = shift * uniform / (1 + (shift - 1) * uniform)
    return clean, noise.to(clean.device), sigma.to(clean.device)


def _image_loss(error: Tensor, mask: Image.Image | None) -> Tensor:
    """`error` is (channels, height, width). A latent's weight is the mean of the mask over its pixels."""
    if mask is None:
        return error.square().mean()
    pixels = torch.from_numpy(np.array(mask))[None] / 255
    weights = adaptive_avg_pool2d(pixels, (error.shape[1], error.shape[2]))
    return (error.square() * weights.to(error.device)).mean()


def _text_loss(objective: Objective, states: Tensor, answer: list[int]) -> Tensor:
    def summed(hidden: Tensor, targets: Tensor) -> Tensor:
        logits = objective.runner.model.predict_text(hidden).float()
        return cross_entropy(logits, targets.to(logits.device), reduction="sum")

    targets = torch.tensor(answer, device="cpu")
    if len(answer) <= _LOGIT_ROWS:
        return summed(states, targets) / len(answer)
    chunks = zip(states.split(_LOGIT_ROWS), targets.split(_LOGIT_ROWS), strict=True)
    sums = [checkpoint(summed, *chunk, use_reentrant=False) for chunk in chunks]
    return torch.stack(sums).sum() / len(answer)
