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
class TrainingSequence:
    """One example as the transformer sees it. The loss is on the last `target_length` tokens."""

    items: Sequence[Item]
    noisy: Sequence[ImageTokens]  # the image being denoised, if there is one
    target_length: int


class _GraphCache(KVCache):
    """Joins instead of writing in place. Gradient checkpointing runs a layer twice, and only the first run is kept."""

    def write(self, layer: int, start: int, keys: Tensor, values: Tensor, source: KVCache | None = None) -> Tensor:
        new = torch.stack([keys, values]).transpose(1, 2)
        return torch.cat([self.layers[layer], new], dim=2) if start else new


class _KeptCache(_GraphCache):
    """For a prefix that a second pass follows."""

    def write(self, layer: int, start: int, keys: Tensor, values: Tensor, source: KVCache | None = None) -> Tensor:
        stored = super().write(layer, start, keys, values)
        self.layers.setdefault(layer, stored)
        return stored


def target_states(runner: ModelRunner, sequences: Sequence[TrainingSequence]) -> list[Tensor]:
    """For each sequence, the last layer's output at its target tokens. Each weight is used once.

    Where a model has separate weights for denoising, the noisy images go through those in a second pass.
    """
    has_pathway = _has_denoising_pathway(runner.model)
    first_pass = BatchBuilder(runner.model, runner.device)
    second_pass = BatchBuilder(runner.model, runner.device)
    first_lengths = []
    second_lengths = []
    for sequence in sequences:
        runner.check_length(count_tokens(sequence.items))
        if has_pathway and sequence.noisy:
            prefix = Prefix(cache=_KeptCache())
            first_pass.append(prefix, sequence.items)
            first_lengths.append(0)
            second_pass.append(prefix, sequence.noisy)
            second_lengths.append(sequence.target_length)
        else:
            first_pass.append(Prefix(cache=_GraphCache()), [*sequence.items, *sequence.noisy])
            first_lengths.append(sequence.target_length)

    states = list(_run(first_pass, first_lengths, Stage.TEXT))
    if second_lengths:
        waiting = [index for index, length in enumerate(first_lengths) if length == 0]
        for index, denoised in zip(waiting, _run(second_pass, second_lengths, Stage.DENOISING), strict=True):
            states[index] = denoised
    return states


def _has_denoising_pathway(model: torch.nn.Module) -> bool:
    plan = plan_of(model)
    first_layer = f"{plan.blocks[0]}.0"
    inside = model.get_submodule(first_layer).named_modules(prefix=first_layer)
    return any(plan.stage_of(name) is Stage.DENOISING for name, _ in inside)


def _run(builder: BatchBuilder, target_lengths: list[int], stage: Stage) -> Sequence[Tensor]:
    hidden, positions = builder.inputs()
    rows: list[int] = []
    end = 0
    for segment, count in zip(builder.segments, target_lengths, strict=True):
        end += sum(run.length for run in segment.runs)
        rows += range(end - count, end)
    attention = PackedAttention(builder.segments)
    chosen = torch.tensor(rows, dtype=torch.long, device=builder.device)
    # Not the object itself, which sparse attention would take over.
    batch = ForwardBatch(hidden, positions, attention.__call__, stage, chosen)
    return builder.model(batch=batch).split(target_lengths)
