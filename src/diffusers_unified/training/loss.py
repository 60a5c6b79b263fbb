"""The loss of a batch of examples, for any family."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from ..engine.arguments import Generators, generator_for_each, real_number
from ..engine.conversation import check_text
from ..engine.guidance import Branch
from ..engine.image_input import cover_and_crop, load_image
from ..engine.params import GenerationParams, Task
from ..engine.runner import ModelRunner
from ..engine.sizes import Size, on_grid
from ..lora.adapters import base_model
from ..memory.streaming import exclusive
from ..models.unified import UnifiedModel
from ..parallel.ranks import refuse_if_sharded
from ..pipelines.objective import Memoize, Objective, recompute
from ..pipelines.registry import family_of
from ..pipelines.state import execution_device
from ..pipelines.unified import UnifiedPipeline
from ..pipelines.unified_family import UnifiedFamily
from .passes import Lesson, taught_states

_KEYS = ("prompt", "image", "target_image", "target_text")
_LOGIT_ROWS = 512  # at a time: a row of real logits takes 0.6 MB


@dataclass(frozen=True)
class Example:
    prompt: Any
    image: Any = None
    target_image: Image.Image | None = None  # on the token grid
    target_text: str | None = None
    unconditional: bool = False  # teaches the branch that guidance steers away from


def training_loss(
    pipeline: Any,
    examples: Mapping[str, Any] | Sequence[Mapping[str, Any]],
    *,
    system_prompt: str | None = None,
    timestep_shift: float = 1.0,
    generator: Generators = None,
) -> Tensor:
    """The mean loss of the examples, ready for `backward()`.

    An example has a `prompt` and perhaps an `image`, as in a call, and either a `target_image` or a `target_text`.
    """
    batch = [examples] if isinstance(examples, Mapping) else list(examples)
    if not batch:
        raise ValueError("`examples` is empty. Give at least one.")
    objective = objective_of(pipeline)
    shift = real_number(timestep_shift, "timestep_shift", 1e-6)
    checked = [_read_example(example, objective.cell_size) for example in batch]
    return example_losses(objective, checked, generator_for_each(generator, len(batch)), system_prompt, shift).mean()


def objective_of(pipeline: Any, memoize: Memoize = recompute) -> Objective:
    family = trainable_family(pipeline)
    refuse_if_sharded(pipeline.transformer, "be trained")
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


def _read_example(given: Any, cell: int) -> Example:
    if not isinstance(given, Mapping) or "prompt" not in given or given.keys() - set(_KEYS):
        found = list(given) if isinstance(given, Mapping) else type(given).__name__
        raise TypeError(f"An example is a dict with 'prompt' and some of {_KEYS[1:]}, not {found}.")
    picture, text = given.get("target_image"), given.get("target_text")
    if (picture is None) == (text is None):
        raise ValueError("An example needs either a 'target_image' or a 'target_text'. Give just one.")
    if picture is None:
        return Example(given["prompt"], given.get("image"), target_text=check_text(text, "'target_text'"))
    picture = load_image(picture)
    size = Size(on_grid(picture.height, cell), on_grid(picture.width, cell))
    return Example(given["prompt"], given.get("image"), cover_and_crop(picture, size))


def example_losses(
    objective: Objective,
    examples: Sequence[Example],
    generators: Sequence[torch.Generator | None],
    system_prompt: str | None,
    shift: float,
) -> Tensor:
    """(examples,). Each depends on its own generator and not on the others in the batch."""
    with exclusive(objective.pipeline):
        sequences = [_lay_out(objective, example, system_prompt) for example in examples]
        lessons = {i: Lesson(items[:-1], (), len(answer)) for i, (items, answer) in enumerate(sequences) if answer}
        by_size: dict[tuple[int, int], list[int]] = defaultdict(list)
        drawn = {}
        for index, example in enumerate(examples):
            if example.target_image is not None:
                by_size[example.target_image.size].append(index)
                drawn[index] = _draw_noise(objective.encode(example.target_image), generators[index], shift)
        groups = [(own, [*map(torch.cat, zip(*(drawn[i] for i in own), strict=True))]) for own in by_size.values()]
        for indexes, pictures in groups:
            for index, noisy in zip(indexes, objective.embed(*pictures), strict=True):
                lessons[index] = Lesson(sequences[index][0], noisy, len(noisy[-1].embeddings))

        states = taught_states(objective.runner, [lessons[index] for index in range(len(examples))])
        losses = {i: _text_loss(objective, states[i], answer) for i, (_, answer) in enumerate(sequences) if answer}
        for indexes, pictures in groups:
            errors = objective.errors(torch.stack([states[index] for index in indexes]), *pictures)
            losses.update(zip(indexes, errors.square().mean(dim=(1, 2, 3)), strict=True))
        return torch.stack([losses[index].to(objective.runner.device) for index in range(len(examples))])


def _lay_out(objective: Objective, example: Example, system_prompt: str | None) -> tuple[list[Any], list[Any]]:
    """The sequence, and the tokens at its end that are to be predicted."""
    picture = example.target_image
    task = Task.TEXT if picture is None else Task.IMAGE
    family = trainable_family(objective.pipeline)
    params = GenerationParams(
        task=task, prompt=example.prompt, image=example.image, think=False, system_prompt=system_prompt
    )
    request = family.read_request(params)
    if len(request.conversations) != 1:
        raise ValueError("An example has a list of prompts. Make an example of each.")
    template = family.template(objective.runner, request, objective.memoize)
    (conversation,) = request.conversations
    if picture is not None:
        branch = objective.dropped_branch(request) if example.unconditional else Branch.CONDITIONAL
        return template.image_prompt(conversation, [], Size(picture.height, picture.width), branch), []
    items, stopping = template.answer_prompt(conversation)
    answer = [*template.answer_tokens(example.target_text or ""), min(stopping.stops)]
    return [*items, *answer], answer


def _draw_noise(clean: Tensor, generator: torch.Generator | None, shift: float) -> tuple[Tensor, Tensor, Tensor]:
    device = generator.device if generator else "cpu"
    even = 1 - torch.rand(1, generator=generator, device=device)
    noise = torch.randn(clean.shape, generator=generator, device=device)
    return clean, noise.to(clean.device), (shift * even / (1 + (shift - 1) * even)).to(clean.device)


def _text_loss(objective: Objective, states: Tensor, answer: list[int]) -> Tensor:
    def summed(own: Tensor, targets: Tensor) -> Tensor:
        logits = objective.runner.model.predict_text(own).float()
        return cross_entropy(logits, targets.to(logits.device), reduction="sum")

    targets = torch.tensor(answer, device="cpu")
    if len(answer) <= _LOGIT_ROWS:
        return summed(states, targets) / len(answer)
    chunks = zip(states.split(_LOGIT_ROWS), targets.split(_LOGIT_ROWS), strict=True)
    return torch.stack([checkpoint(summed, *chunk, use_reentrant=False) for chunk in chunks]).sum() / len(answer)
