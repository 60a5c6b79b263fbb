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
from .streamed_tensor import StreamedTensor
from .units import Kind, Unit, Weight

IMPLEMENTATION = "diffusers_unified_streamed"
# For each parameter: its stored parts, by the position of their pattern in the conversion and by expert.
Parts = Mapping[tuple[int, int], StoredTensor]


def stacked_layers(model: nn.Module) -> dict[str, Any]:
    """The modules that use the experts interface in a way that we can serve."""
    layers = {name: module for name, module in model.named_modules() if hasattr(module, "is_transposed")}
    return {name: module for name, module in layers.items() if not getattr(module, "has_post_expert_norm", False)}


def matrices(layer: Any) -> tuple[str, str]:
    return "gate_up_proj" if layer.has_gate else "up_proj", "down_proj"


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


def expert_units(name: str, layer: Any, stored: Mapping[str, StoredTensor | Parts], top_k: int) -> list[Unit]:
    weights: dict[int, list[Weight]] = defaultdict(list)
    for leaf in matrices(layer):
        source, parameter = expert_parts(stored[f"{name}.{leaf}"]), getattr(layer, leaf)
        for (position, expert), part in sorted(source.items()):
            rows = slice(position * part.shape[0], (position + 1) * part.shape[0])
            weights[expert].append(Weight(f"{name}.{leaf}", part, parameter.dtype, (expert, rows)))
    return [Unit(f"{name}.{e}", tuple(own), Kind.EXPERT, share=top_k / len(weights)) for e, own in weights.items()]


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
