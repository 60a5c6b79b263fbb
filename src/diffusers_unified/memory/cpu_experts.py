"""Choose whether the CPU multiplies a decoded token's experts where they lie, or they are copied to the GPU."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from ..layers.experts import Experts
from ..layers.kernel_choice import best_seconds, reason_not_to_time
from .available import is_integrated
from .binding import Slots
from .budget import CPU
from .plan import PlacementPlan
from .speeds import SAMPLE_BYTES, measure_link
from .units import Kind, Unit

logger = logging.getLogger(__name__)

_MARGIN = 1.2  # the CPU must be this much faster, as it also holds up the thread that feeds the GPU
_MOST_SAMPLES = 64


def choose_cpu_experts(models: Mapping[str, nn.Module], plan: PlacementPlan, forced: bool | None) -> bool:
    """The models are on the meta device."""
    settled = cpu_experts_by_rule(plan, forced)
    if settled is not None:
        return settled
    cpu_rate = measure_cpu_experts(models, plan)
    link_rate = measure_link(plan.device)
    logger.info("The CPU multiplies experts at %.1f GB/s, and the link copies %.1f.", cpu_rate / 1e9, link_rate / 1e9)
    return cpu_is_faster(cpu_rate, link_rate)


def cpu_experts_by_rule(plan: PlacementPlan, forced: bool | None) -> bool | None:
    """None if the rates are to decide."""
    if _first_streamed_expert(plan) is None:
        return False
    if plan.device == CPU:
        if forced is False:
            raise ValueError("`cpu_experts=False` copies experts to a GPU, but the CPU computes. Leave it out.")
        return False
    if forced is None and (is_integrated(plan.device) or reason_not_to_time(plan.device)):
        return False
    return forced


def cpu_is_faster(cpu_rate: float, link_rate: float) -> bool:
    return cpu_rate > _MARGIN * link_rate


def measure_cpu_experts(models: Mapping[str, nn.Module], plan: PlacementPlan) -> float:
    """The bytes of streamed experts that the CPU multiplies with one token in a second, in their own format."""
    unit = _first_streamed_expert(plan)
    assert unit is not None, "the rule settles a plan without streamed experts"
    root = models.get("") or nn.ModuleDict(models)
    layer = root.get_submodule(unit.module.rpartition(".")[0])
    count = min(_MOST_SAMPLES, SAMPLE_BYTES // unit.nbytes + 1)  # enough not to stay in the CPU's cache
    component = "" if "" in models else unit.module.partition(".")[0]
    dtype = cast(torch.dtype, models[component].dtype)
    make_sample = partial(_module_sample, layer[0], dtype) if isinstance(layer, Experts) else partial(_stacked, unit)
    samples = [make_sample() for _ in range(count)]
    with torch.no_grad():
        return count * unit.nbytes / best_seconds(lambda: [sample() for sample in samples], CPU)


def _first_streamed_expert(plan: PlacementPlan) -> Unit | None:
    return next((unit for unit in plan.streamed if unit.kind is Kind.EXPERT), None)


def _module_sample(expert: nn.Module, dtype: torch.dtype) -> Callable[[], object]:
    """Runs an expert that is on the meta device, with weights of zero."""
    parameters = dict(expert.named_parameters())
    slots = Slots(expert, list(parameters))
    weights = [_zeros(parameter.shape, parameter.dtype) for parameter in parameters.values()]
    first = next(module for module in expert.modules() if isinstance(module, nn.Linear))
    token = torch.ones(1, first.in_features, dtype=dtype, device=CPU)

    def run() -> None:
        slots.bind(weights)
        try:
            expert(token)
        finally:
            slots.unbind()

    return run


def _stacked(unit: Unit) -> Callable[[], object]:
    matrices = [_zeros(weight.stored.shape, weight.dtype) for weight in unit.weights]
    return lambda: [nn.functional.linear(matrix[:1], matrix) for matrix in matrices]


def _zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.zeros(shape, dtype=dtype, device=CPU)
