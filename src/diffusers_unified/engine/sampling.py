"""Choosing the next token."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from ..checkpoints.settings import Settings
from .arguments import real_number, whole_number
from .output import not_finite

_RANDOM_OPTIONS = ("temperature", "top_k", "top_p", "min_p")
SAMPLING_OPTIONS = ("do_sample", "repetition_penalty", *_RANDOM_OPTIONS)


def read_sampling_defaults(generation_config: Settings) -> dict[str, object]:
    defaults = {name: generation_config.values[name] for name in SAMPLING_OPTIONS if name in generation_config}
    Sampler(defaults, {})  # refuses bad values now rather than at the first call
    return defaults


class Sampler:
    """Options have transformers' names. Giving one that only matters for sampling turns sampling on."""

    def __init__(self, defaults: Mapping[str, object], options: Mapping[str, object]) -> None:
        unknown = [name for name in options if name not in SAMPLING_OPTIONS]
        if unknown:
            raise TypeError(
                f"Unknown argument {unknown[0]!r}. The sampling arguments are {', '.join(SAMPLING_OPTIONS)}."
            )
        given = {name: value for name, value in options.items() if value is not None}
        random_options = [name for name in _RANDOM_OPTIONS if name in given]
        if random_options and given.get("temperature") != 0:
            given.setdefault("do_sample", True)
            if not given["do_sample"]:
                raise ValueError(f"`{random_options[0]}` has no effect with do_sample=False. Remove one of them.")
        values = {**defaults, **given}
        temperature = real_number(values.get("temperature", 1.0), "temperature", 0)
        self.is_random = bool(values.get("do_sample")) and temperature > 0

        self._processors = LogitsProcessorList()
        penalty = real_number(values.get("repetition_penalty", 1.0), "repetition_penalty", 1e-6)
        if penalty != 1:
            self._processors.append(RepetitionPenaltyLogitsProcessor(penalty))
        if not self.is_random:
            return
        self._processors.append(TemperatureLogitsWarper(temperature))
        top_k = whole_number(values.get("top_k", 0), "top_k", least=0)
        if top_k:
            self._processors.append(TopKLogitsWarper(top_k))
        top_p = real_number(values.get("top_p", 1.0), "top_p", 0, 1)
        if top_p < 1:
            self._processors.append(TopPLogitsWarper(top_p))
        min_p = real_number(values.get("min_p", 0.0), "min_p", 0, 1)
        if min_p:
            self._processors.append(MinPLogitsWarper(min_p))

    def choose(self, logits: Tensor, decoded: Sequence[int], generator: torch.Generator | None) -> int:
        """`logits` is one row, in float32."""
        if not logits.max().isfinite():
            raise not_finite("logits")
        if self._processors:
            logits = self._processors(logits.new_tensor([decoded], dtype=torch.long), logits[None])[0]
        if not self.is_random:
            return int(logits.argmax())
        device = logits.device if generator is None else generator.device
        probabilities = logits.softmax(dim=-1).to(device)
        return int(torch.multinomial(probabilities, 1, generator=generator))
