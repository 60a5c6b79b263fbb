"""Run a batch of sequences through the transformer, with gradients."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..engine.prefix import BatchBuilder, ImageTokens, Item, Prefix, count_tokens
from ..engine.runner import ModelRunner
from ..layers.attention import KVCache, PackedAttention
from ..layers.forward_batch import ForwardBatch, Stage
from ..layers.model_plan import plan_of


@dataclass(frozen=True)
class Lesson:
    """One example as the transformer sees it. The loss is on the last `taught` tokens."""

    items: Sequence[Item]
    noisy: Sequence[ImageTokens]  # the picture being denoised, if there is one
    taught: int


class _GraphCache(KVCache):
    """Joins instead of writing in place. Gradient checkpointing runs a layer twice, and only the first run is kept."""

    def write(self, layer: int, start: int, keys: Tensor, values: Tensor, source: KVCache | None = None) -> Tensor:
        own = torch.stack([keys, values]).transpose(1, 2)
        return torch.cat([self.layers[layer], own], dim=2) if start else own


class _KeptCache(_GraphCache):
    """For a prefix that a second pass follows."""

    def write(self, layer: int, start: int, keys: Tensor, values: Tensor, source: KVCache | None = None) -> Tensor:
        stored = super().write(layer, start, keys, values)
        self.layers.setdefault(layer, stored)
        return stored


def taught_states(runner: ModelRunner, lessons: Sequence[Lesson]) -> list[Tensor]:
    """For each lesson, the last layer's output at its taught tokens. Each weight is used once."""
    separate = _has_denoising_pathway(runner.model)
    first, second = BatchBuilder(runner.model, runner.device), BatchBuilder(runner.model, runner.device)
    taught: tuple[list[int], list[int]] = [], []
    for lesson in lessons:
        later = separate and bool(lesson.noisy)
        prefix = Prefix(cache=_KeptCache() if later else _GraphCache())
        runner.check_length(count_tokens(lesson.items))
        first.append(prefix, lesson.items if later else [*lesson.items, *lesson.noisy])
        taught[0].append(0 if later else lesson.taught)
        if later:
            second.append(prefix, lesson.noisy)
            taught[1].append(lesson.taught)
    states = _run(first, taught[0], Stage.TEXT)
    denoised = iter(_run(second, taught[1], Stage.DENOISING) if taught[1] else ())
    return [own if count else next(denoised) for own, count in zip(states, taught[0], strict=True)]


def _has_denoising_pathway(model: torch.nn.Module) -> bool:
    plan = plan_of(model)
    first_layer = f"{plan.blocks[0]}.0"
    inside = model.get_submodule(first_layer).named_modules(prefix=first_layer)
    return any(plan.stage_of(name) is Stage.DENOISING for name, _ in inside)


def _run(work: BatchBuilder, taught: list[int], stage: Stage) -> Sequence[Tensor]:
    hidden, positions = work.inputs()
    rows, end = list[int](), 0
    for segment, count in zip(work.segments, taught, strict=True):
        end += sum(run.length for run in segment.runs)
        rows += range(end - count, end)
    attention = PackedAttention(work.segments)
    chosen = torch.tensor(rows, dtype=torch.long, device=work.device)
    # Not the object itself, which sparse attention would take over.
    return work.model(batch=ForwardBatch(hidden, positions, attention.__call__, stage, chosen)).split(taught)
