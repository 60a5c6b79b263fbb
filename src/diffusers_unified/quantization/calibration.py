"""Measure how large each input of the layers is, on a few prompts."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..memory.stacked_experts import matrices
from ..memory.units import join
from .config import QuantizationConfig
from .selection import choose_layers
from .unstacking import StackedExperts

IMAGE_PROMPTS = (
    "A close portrait of an old fisherman in a yellow raincoat, soft window light",
    "A flat poster with the words OPEN LATE in red above a row of blue and green shapes",
    "A wide valley at dusk with a river, pine trees and a distant town, oil painting",
    "Three glass bottles and a sliced lemon on a black table, studio photograph",
)
TEXT_PROMPTS = (
    'The lighthouse keeper climbed the stairs at dusk, as he had for thirty years. "Who will do this when I am gone?" '
    "he asked the cat. Outside, the wind had turned to the north, and the last boats were running for the harbour.",
    "Question: A bus leaves at 9:40 and covers 210 km at 84 km/h. When does it arrive?\nAnswer: 210 / 84 = 2.5 hours, "
    "so it arrives at 12:10.\n\nQuestion: What is 15% of 2,400?\nAnswer: 360.",
    "def merge(left, right):\n    result = []\n    while left and right:\n        result.append((left if left[0] <= "
    "right[0] else right).pop(0))\n    return result + left + right\n",
    "Plants turn light, water and carbon dioxide into sugar and oxygen. The process takes place in chloroplasts, and "
    "its rate depends on temperature. Les feuilles sont vertes. Die Sonne scheint. 植物需要阳光和水。",
)


class _InputStatistics:
    def __init__(self) -> None:
        self.squares: dict[str, Tensor] = {}
        self.rows: dict[str, int] = {}

    def add(self, name: str, inputs: Tensor) -> Tensor:
        rows = inputs.detach().flatten(0, -2)
        self.squares[name] = self.squares.get(name, 0) + rows.float().square().sum(dim=0)
        self.rows[name] = self.rows.get(name, 0) + len(rows)
        return inputs

    def pre_hook(self, name: str, _: nn.Module, arguments: Sequence[Tensor]) -> None:
        self.add(name, arguments[0])


@contextmanager
def record_activation_scales(
    model: nn.Module, config: QuantizationConfig, prefix: str = ""
) -> Iterator[dict[str, Tensor]]:
    """On exit, the dict has the root mean square of each input of the layers that ran inside the block."""
    statistics = _InputStatistics()
    activation_scales: dict[str, Tensor] = {}
    with ExitStack() as hooks:
        for name in choose_layers(model, config):
            layer = model.get_submodule(name)
            key = join(prefix, name)
            if not isinstance(layer, nn.Linear):
                stacked = cast(StackedExperts, layer)
                hooks.enter_context(_record_gate_output(stacked, partial(statistics.add, f"{key}.down_proj")))
                key = f"{key}.{matrices(stacked)[0]}"
            hooks.enter_context(layer.register_forward_pre_hook(partial(statistics.pre_hook, key)))
        yield activation_scales
    for name, squares in statistics.squares.items():
        mean_square = squares / max(1, statistics.rows[name])
        activation_scales[name] = mean_square.sqrt().cpu()
        if not activation_scales[name].isfinite().all():
            raise FloatingPointError(f"The inputs of {name} overflowed in calibration. Use bfloat16 or float32.")


@contextmanager
def _record_gate_output(stacked: StackedExperts, record: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """The input of stacked experts' second matrix passes through no module, so a hook cannot see it."""
    gate = stacked._apply_gate
    stacked._apply_gate = lambda inner: record(gate(inner))
    try:
        yield
    finally:
        del stacked._apply_gate


@torch.no_grad()
def calibrate_language_model(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, config: QuantizationConfig
) -> dict[str, Tensor]:
    with record_activation_scales(model, config) as activation_scales:
        for prompt in config.calibration_prompts or TEXT_PROMPTS:
            input_ids = tokenizer(prompt, return_tensors="pt").input_ids
            model.base_model(input_ids.to(model.device), use_cache=False)
    return activation_scales
