"""Which layers get which format."""

import re
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from ..layers.experts import Experts
from ..layers.forward_batch import Stage
from ..layers.matmul import Linear
from ..layers.model_plan import ModelPlan, plan_of
from ..memory.stacked_experts import stacked_layers
from ..memory.units import NUMBERED_LAYER
from .config import INT4, INT8, QuantizationConfig
from .formats import Format, Int4, Int8
from .svdquant import SvdQuant

IN_A_ROUTER = re.compile(r"\.(gate|router|\w*expert_gate)(\.|$)")


def choose_layers(model: Any, config: QuantizationConfig) -> dict[str, str]:
    """The name of the format for each linear layer, and for each layer of stacked experts."""
    stacked = list(stacked_layers(model))
    homes = tuple(f"{name}." for name, module in model.named_modules() if isinstance(module, Experts))
    linear = [name for name, module in model.named_modules() if type(module) in (nn.Linear, Linear)]
    in_layers = [name for name in linear if NUMBERED_LAYER.match(f"{name}.weight")]
    groups = {"all": [name for name in in_layers if not IN_A_ROUTER.search(name)] + stacked}
    groups["experts"] = [name for name in linear if name.startswith(homes)] + stacked
    if not groups["all"]:
        raise ValueError("This model has no plain layers to quantise. Load it as it is, or quantise the original.")
    chosen: list[str] = []
    for pattern in config.modules or ["experts" if groups["experts"] else "all"]:
        found = groups.get(pattern) or [name for name in groups["all"] if fnmatchcase(f".{name}.", f"*.{pattern}.*")]
        if not found:
            raise ValueError(
                f"`modules` has {pattern!r}, which names no layer that can be quantised. Use 'experts', 'all', or part "
                f"of a name such as {groups['all'][0]}."
            )
        chosen += found
    if config.modules:
        return dict.fromkeys(chosen, config.format)
    plan = plan_of(model)
    formats = {name: _default_format(plan, name, config.format, dense=not groups["experts"]) for name in chosen}
    return {name: format for name, format in formats.items() if format}


def _default_format(plan: ModelPlan, module: str, format: str, dense: bool) -> str | None:
    if plan.default_format is not None:
        return plan.default_format(module, format)
    # Plain 4-bit rounding costs a dense denoising pathway the most: docs/quantization.md has the figures.
    is_sensitive = dense and plan.stage_of(module) == Stage.DENOISING
    return INT8 if is_sensitive and format == INT4 else format


def make_format(name: str, layer: Any, config: QuantizationConfig) -> Format:
    outputs, inputs = layer.out_features, layer.in_features
    if name == INT8:
        return Int8(outputs, inputs)
    group = Int4.fitting_group(inputs, config.group_size)
    if name == INT4:
        return Int4(outputs, inputs, group)
    return SvdQuant(outputs, inputs, group, min(config.rank, outputs, inputs), config.quantize_activations)
