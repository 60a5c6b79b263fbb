"""Which layers get which format."""

import re
from fnmatch import fnmatchcase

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


def choose_layers(model: nn.Module, config: QuantizationConfig) -> dict[str, str]:
    """The name of the format for each linear layer, and for each layer of stacked experts."""
    groups = _layer_groups(model)
    if not groups["all"]:
        raise ValueError("This model has no plain layers to quantise. Load it as it is, or quantise the original.")
    is_dense = not groups["experts"]
    default_group = "all" if is_dense else "experts"
    chosen: list[str] = []
    for pattern in config.modules or [default_group]:
        chosen += _matching_layers(pattern, groups)
    if config.modules:
        return dict.fromkeys(chosen, config.format)
    plan = plan_of(model)
    formats = {name: _default_format(plan, name, config.format, is_dense) for name in chosen}
    return {name: format for name, format in formats.items() if format}


def _layer_groups(model: nn.Module) -> dict[str, list[str]]:
    """The layers that "all" and "experts" stand for."""
    stacked = list(stacked_layers(model))
    expert_prefixes = tuple(f"{name}." for name, module in model.named_modules() if isinstance(module, Experts))
    linear = [name for name, module in model.named_modules() if type(module) in (nn.Linear, Linear)]
    in_blocks = [name for name in linear if NUMBERED_LAYER.match(f"{name}.weight")]
    outside_routers = [name for name in in_blocks if not IN_A_ROUTER.search(name)]
    in_experts = [name for name in linear if name.startswith(expert_prefixes)]
    return {"all": outside_routers + stacked, "experts": in_experts + stacked}


def _matching_layers(pattern: str, groups: dict[str, list[str]]) -> list[str]:
    found = groups.get(pattern)
    if not found:
        found = [name for name in groups["all"] if fnmatchcase(f".{name}.", f"*.{pattern}.*")]
    if not found:
        raise ValueError(
            f"`modules` has {pattern!r}, which names no layer that can be quantised. Use 'experts', 'all', or part "
            f"of a name such as {groups['all'][0]}."
        )
    return found


def _default_format(plan: ModelPlan, module: str, format: str, is_dense: bool) -> str | None:
    if plan.default_format is not None:
        return plan.default_format(module, format)
    # Plain 4-bit rounding costs a dense denoising pathway the most: docs/quantization.md has the figures.
    is_sensitive = is_dense and plan.stage_of(module) == Stage.DENOISING
    return INT8 if is_sensitive and format == INT4 else format


def make_format(name: str, layer: nn.Linear, config: QuantizationConfig) -> Format:
    outputs, inputs = layer.out_features, layer.in_features
    if name == INT8:
        return Int8(outputs, inputs)
    group = Int4.fitting_group(inputs, config.group_size)
    if name == INT4:
        return Int4(outputs, inputs, group)
    return SvdQuant(outputs, inputs, group, min(config.rank, outputs, inputs), config.quantize_activations)
