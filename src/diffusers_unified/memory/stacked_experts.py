"""Stream the experts of transformers' own models, through its experts interface.

There, a layer's experts are a few stacked parameters. A checkpoint stores them stacked too, or as a tensor an expert.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers.integrations.moe import ExpertsInterface, grouped_mm_experts_forward

from ..checkpoints.header import StoredTensor
from .plan import PlacementPlan
from .streamed_tensor import StreamedTensor
from .units import Kind, Unit, Weight, join

IMPLEMENTATION = "diffusers_unified_streamed"
# For each parameter: its stored parts, by the position of their pattern in the conversion and by expert.
Parts = Mapping[tuple[int, int], StoredTensor]
ParameterSources = Mapping[str, StoredTensor | Parts]  # where each parameter of a model is stored


def stacked_layers(model: nn.Module) -> dict[str, Any]:
    """The modules that use the experts interface in a way that we can serve."""
    layers = {name: module for name, module in model.named_modules() if hasattr(module, "is_transposed")}
    return {name: module for name, module in layers.items() if not getattr(module, "has_post_expert_norm", False)}


def matrices(layer: Any) -> tuple[str, str]:
    return "gate_up_proj" if layer.has_gate else "up_proj", "down_proj"


def stacked_parameters(model: nn.Module) -> set[str]:
    return {f"{name}.{leaf}" for name, layer in stacked_layers(model).items() for leaf in matrices(layer)}


def expert_number(stored_name: str) -> int:
    return int(re.findall(r"\.(\d+)\.", stored_name)[-1])


def stacked_shape(parts: Parts) -> tuple[int, ...] | None:
    """The shape that the parts join to, if they are complete and alike."""
    patterns, experts = (max(key[axis] for key in parts) + 1 for axis in (0, 1))
    shapes = {part.shape for part in parts.values()}
    if len(parts) != patterns * experts or len(shapes) != 1:
        return None
    rows, *rest = shapes.pop()
    return experts, patterns * rows, *rest


def expert_parts(source: StoredTensor | Parts) -> Parts:
    if not isinstance(source, StoredTensor):
        return source
    return {(0, e): replace(source.rows(e, e + 1), shape=source.shape[1:]) for e in range(source.shape[0])}


def list_expert_units(model: Any, stored: ParameterSources, prefix: str) -> list[Unit]:
    """A unit for each expert of the model's stacked layers, with names under `prefix`."""
    units = []
    for name, layer in stacked_layers(model).items():
        by_expert: dict[int, list[Weight]] = defaultdict(list)
        for leaf in matrices(layer):
            dtype = getattr(layer, leaf).dtype
            for (position, expert), part in sorted(expert_parts(stored[f"{name}.{leaf}"]).items()):
                rows = slice(position * part.shape[0], (position + 1) * part.shape[0])
                by_expert[expert].append(Weight(join(prefix, f"{name}.{leaf}"), part, dtype, (expert, rows)))
        top_k = getattr(model.config.get_text_config(), "num_experts_per_tok", None) or 1
        for expert, weights in by_expert.items():
            module = join(prefix, f"{name}.{expert}")
            units.append(Unit(module, tuple(weights), Kind.EXPERT, share=top_k / len(by_expert)))
    return units


def use_streamed_experts(models: Mapping[str, Any], plan: PlacementPlan) -> None:
    """Switch the models whose stacked experts are streamed to `streamed_experts_forward`."""
    streamed_layers = {unit.owner for unit in plan.streamed if unit.weights[0].index}
    for unit in plan.resident:
        if unit.weights[0].index and unit.owner in streamed_layers:
            raise ValueError(
                f"`device_map` splits the experts of {unit.owner}, which are one tensor. Give them one place."
            )
    for prefix, model in models.items():
        if any(not prefix or layer.startswith(f"{prefix}.") for layer in streamed_layers):
            model.set_experts_implementation(IMPLEMENTATION)


def streamed_experts_forward(layer: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """The operations and their order are those of transformers' grouped implementation, so the bits are too."""
    if not hasattr(layer, "expert_feed"):
        return grouped_mm_experts_forward(layer, hidden, chosen, weights)
    if parametrize.is_parametrized(layer):
        raise ValueError(
            "An adapter on stacked experts (peft's `target_parameters`) cannot be streamed. Load the model with a "
            "`quantization_config`, and name gate_up_proj and down_proj in `target_modules`."
        )
    origin, device = hidden.device, layer.expert_feed.store.plan.device  # they differ in a layer on a second GPU
    hidden, chosen, weights = (tensor.to(device) for tensor in (hidden, chosen, weights))
    sorted_experts, pairs = chosen.flatten().sort()
    every_expert = torch.arange(len(layer.expert_feed.units) + 1, device=device)
    bounds = torch.searchsorted(sorted_experts, every_expert).tolist()  # the layer's only read back from the device
    counts = {expert: end - start for expert, (start, end) in enumerate(pairwise(bounds)) if start < end}
    routed = list(counts)
    inputs = dict(zip(routed, hidden[pairs // chosen.shape[1]].split(list(counts.values())), strict=True))
    # A scan keeps the file's order, in which kept and read experts alternate.
    order = layer.expert_feed.kept_first(routed) if len(hidden) == 1 else routed
    outputs = {}
    for own, expert in zip(layer.expert_feed.weights(order), order, strict=True):
        *first, second = own
        inner = _project(layer, matrices(layer)[0], first, expert, inputs[expert])
        inner = layer._apply_gate(inner) if layer.has_gate else layer.act_fn(inner)
        outputs[expert] = _project(layer, "down_proj", [second], expert, inner)
    by_token = torch.cat([outputs[expert] for expert in routed])[pairs.argsort()].unflatten(0, chosen.shape)
    return (by_token * weights[..., None]).sum(dim=1).to(origin, hidden.dtype)


def _project(layer: Any, name: str, parts: Sequence[Tensor], expert: int, rows: Tensor) -> Tensor:
    products = [_product(rows, part, layer.is_transposed) for part in parts]
    output = products[0] if len(products) == 1 else torch.cat(products, dim=-1)
    return output + getattr(layer, f"{name}_bias")[expert].to(output.device) if layer.has_bias else output


def _product(rows: Tensor, part: Tensor, transposed: bool) -> Tensor:
    if not transposed:
        return nn.functional.linear(rows, part)
    return nn.functional.linear(rows, part.transposed()) if isinstance(part, StreamedTensor) else rows @ part


ExpertsInterface.register(IMPLEMENTATION, streamed_experts_forward)
