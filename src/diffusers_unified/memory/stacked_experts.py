"""Stream the experts of transformers' own models, through its experts interface.

There, a layer's experts are a few stacked parameters. A checkpoint stores them stacked too, or as a tensor an expert.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Protocol, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations.moe import ExpertsInterface, grouped_mm_experts_forward

from ..checkpoints.header import StoredTensor
from ..layers.experts import Experts
from .expert_feed import ExpertFeed
from .expert_updates import ExpertUpdate, add_updates
from .plan import FEW_TOKENS, PlacementPlan
from .streamed_tensor import StreamedTensor
from .units import Kind, Unit, Weight, join

IMPLEMENTATION = "diffusers_unified_streamed"
# For each parameter: its stored parts, by the position of their pattern in the conversion and by expert.
Parts = Mapping[tuple[int, int], StoredTensor]
ParameterSources = Mapping[str, StoredTensor | Parts]  # where each parameter of a model is stored


class MaybeGated(Protocol):
    has_gate: bool


class StackedLayer(Protocol):
    """A module of transformers' experts interface, as far as we use it."""

    has_gate: bool
    has_bias: bool
    is_transposed: bool
    expert_feed: ExpertFeed  # ours, and set only if the layer is streamed

    def act_fn(self, hidden: Tensor) -> Tensor: ...

    def _apply_gate(self, gate_and_up: Tensor) -> Tensor: ...


def stacked_layers(model: nn.Module) -> dict[str, StackedLayer]:
    """The modules that use the experts interface in a way that we can serve."""
    layers = {}
    for name, module in model.named_modules():
        is_stacked = hasattr(module, "is_transposed") and not isinstance(module, Experts)
        if is_stacked and not getattr(module, "has_post_expert_norm", False):
            layers[name] = cast(StackedLayer, module)
    return layers


def matrices(layer: MaybeGated | nn.Module) -> tuple[str, str]:
    """The names of the layer's two stacked parameters."""
    first = "gate_up_proj" if layer.has_gate else "up_proj"
    return first, "down_proj"


def stacked_parameters(model: nn.Module) -> set[str]:
    names: set[str] = set()
    for name, layer in stacked_layers(model).items():
        names.update(f"{name}.{leaf}" for leaf in matrices(layer))
    return names


def experts_per_token(config: object) -> int:
    counts = (getattr(config, name, None) for name in ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k"))
    return next((count for count in counts if isinstance(count, int) and count), 1)


def expert_number(stored_name: str) -> int:
    return int(re.findall(r"\.(\d+)\.", stored_name)[-1])


def stacked_shape(parts: Parts) -> tuple[int, ...] | None:
    """The shape that the parts join to, if they are complete and alike."""
    patterns = max(position for position, _ in parts) + 1
    experts = max(expert for _, expert in parts) + 1
    shapes = {part.shape for part in parts.values()}
    if len(parts) != patterns * experts or len(shapes) != 1:
        return None
    rows, *rest = shapes.pop()
    return experts, patterns * rows, *rest


def expert_parts(source: StoredTensor | Parts) -> Parts:
    if not isinstance(source, StoredTensor):
        return source
    parts = {}
    for expert in range(source.shape[0]):
        parts[0, expert] = replace(source.rows(expert, expert + 1), shape=source.shape[1:])
    return parts


def list_expert_units(model: PreTrainedModel, stored: ParameterSources, prefix: str) -> list[Unit]:
    """A unit for each expert of the model's stacked layers, with names under `prefix`."""
    units = []
    for name, layer in stacked_layers(model).items():
        by_expert: dict[int, list[Weight]] = defaultdict(list)
        for leaf in matrices(layer):
            dtype = getattr(layer, leaf).dtype
            for (position, expert), part in sorted(expert_parts(stored[f"{name}.{leaf}"]).items()):
                rows = slice(position * part.shape[0], (position + 1) * part.shape[0])
                by_expert[expert].append(Weight(join(prefix, f"{name}.{leaf}"), part, dtype, (expert, rows)))
        top_k = experts_per_token(model.config.get_text_config())
        for expert, weights in by_expert.items():
            module = join(prefix, f"{name}.{expert}")
            units.append(Unit(module, tuple(weights), Kind.EXPERT, share=top_k / len(by_expert)))
    return units


def use_streamed_experts(models: Mapping[str, PreTrainedModel], plan: PlacementPlan) -> None:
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


def streamed_experts_forward(
    layer: StackedLayer, hidden: Tensor, chosen: Tensor, weights: Tensor, updates: Sequence[ExpertUpdate] = ()
) -> Tensor:
    """The operations and their order are those of transformers' grouped implementation, so the bits are too."""
    if not hasattr(layer, "expert_feed"):
        return grouped_mm_experts_forward(layer, hidden, chosen, weights)
    device = layer.expert_feed.store.plan.device  # it differs from that of `hidden` in a layer on a second GPU
    routing = hidden.to(device), chosen.to(device), weights.to(device)
    output = layer.expert_feed.dispatch(partial(_run_experts, layer, updates), *routing, lambda _: not updates)
    return output.to(hidden.device)


def _run_experts(
    layer: StackedLayer, updates: Sequence[ExpertUpdate], hidden: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    sorted_experts, pairs = chosen.flatten().sort()
    every_expert = torch.arange(len(layer.expert_feed.units) + 1, device=hidden.device)
    bounds = torch.searchsorted(sorted_experts, every_expert).tolist()  # the layer's only read back from the device
    counts = {expert: end - start for expert, (start, end) in enumerate(pairwise(bounds)) if start < end}
    routed = list(counts)
    tokens = pairs // chosen.shape[1]
    inputs = dict(zip(routed, hidden[tokens].split(list(counts.values())), strict=True))
    # A scan keeps the file's order, in which kept and read experts alternate.
    order = layer.expert_feed.kept_first(routed) if len(hidden) <= FEW_TOKENS else routed
    outputs = {}
    for expert_weights, expert in zip(layer.expert_feed.weights(order), order, strict=True):
        *first, second = cast(list[Tensor], expert_weights)  # a stacked layer is streamed whole, so none is None
        inner = _project(layer, matrices(layer)[0], first, expert, inputs[expert])
        inner = add_updates(updates, matrices(layer)[0], expert, inputs[expert], inner)
        inner = layer._apply_gate(inner) if layer.has_gate else layer.act_fn(inner)
        output = _project(layer, "down_proj", [second], expert, inner)
        outputs[expert] = add_updates(updates, "down_proj", expert, inner, output)
    by_expert = torch.cat([outputs[expert] for expert in routed])
    by_token = by_expert[pairs.argsort()].unflatten(0, chosen.shape)
    return (by_token * weights[..., None]).sum(dim=1).to(hidden.dtype)


def _project(layer: StackedLayer, name: str, parts: Sequence[Tensor], expert: int, rows: Tensor) -> Tensor:
    outputs = [_matmul(rows, part, layer.is_transposed) for part in parts]
    output = outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)
    if not layer.has_bias:
        return output
    bias = getattr(layer, f"{name}_bias")[expert]
    return output + bias.to(output.device)


def _matmul(rows: Tensor, part: Tensor, transposed: bool) -> Tensor:
    if not transposed:
        return nn.functional.linear(rows, part)
    if isinstance(part, StreamedTensor):  # only `linear` reads it again in the backward pass, and so needs no copy
        return nn.functional.linear(rows, part.transposed())
    return rows @ part


ExpertsInterface.register(IMPLEMENTATION, streamed_experts_forward)
