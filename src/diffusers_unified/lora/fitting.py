"""Work out what an adapter's updates mean for this model's weights. The model is not changed."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from ..parallel.adapters import LayerPart, layer_part, local_name
from .modules import base_modules, compute_dtype, is_packed, read_weights
from .patches import Patch
from .updates import DenseUpdate, LayerUpdate, LowRankUpdate, moved


@dataclass
class FittedAdapter:
    """By the names of this rank's modules."""

    loras: dict[str, LowRankUpdate] = field(default_factory=dict)  # for peft's layers
    patches: dict[str, Patch] = field(default_factory=dict)


@dataclass(frozen=True)
class _Site:
    """A module of this rank, and its part of an update."""

    model: nn.Module
    name: str
    module: nn.Module
    part: LayerPart | None
    update: LayerUpdate
    device: torch.device

    def weights(self) -> tuple[Tensor, Tensor | None]:
        return read_weights(self.model, self.name, self.module, self.device)


@torch.no_grad()
def fit_adapter(model: nn.Module, updates: Mapping[str, LayerUpdate], device: torch.device) -> FittedAdapter:
    """`device` is where the adapter goes for a layer whose own weights are offloaded."""
    modules = base_modules(model)
    sites = {}
    for whole_name, update in updates.items():
        name = local_name(model, whole_name)
        if name is None:
            continue
        part = layer_part(model, whole_name)
        if part is not None:
            update = update.select(part.axis, part.channels)
            if not part.has_bias:
                update = replace(update, bias=None, bias_difference=_zeroed_bias_difference(update))
        weight = modules[name].get_parameter("weight")
        site = _Site(model, name, modules[name], part, update, device if weight.is_meta else weight.device)
        sites[whole_name] = _without_initialization(site) if update.initialization else site

    fitted = FittedAdapter()
    for site in sites.values():
        lora = site.update.plain_lora
        if lora is not None and isinstance(site.module, nn.Linear | nn.Conv2d):
            fitted.loras[site.name] = lora
            continue
        patch = _patch(site, sites)
        if not patch.is_empty:
            fitted.patches[site.name] = patch
    if not fitted.loras and not fitted.patches:  # only layers remember which adapters are active
        name = next(name for name, module in modules.items() if isinstance(module, nn.Linear))
        fitted.patches[name] = Patch(device, torch.float32)
    return fitted


def _zeroed_bias_difference(update: LayerUpdate) -> Tensor | None:
    """Every rank must keep the patch, as the ranks join its output together."""
    bias = update.bias if update.bias_difference is None else update.bias_difference
    return None if bias is None else torch.zeros_like(bias)


def _without_initialization(site: _Site) -> _Site:
    """PiSSA and OLoRA train beside a weight that lacks their first update. Taking that off doubles the rank."""
    lora = site.update.delta
    assert isinstance(lora, LowRankUpdate)
    if site.part is not None or is_packed(site.module):
        raise ValueError(
            f"The adapter was initialised with {site.update.initialization!r}, which needs the whole, exact weight of "
            f"{site.name}, and that is quantised or sharded. Load it on a plain model, and save it again with "
            "save_lora_weights(), which writes a plain LoRA."
        )
    weight, _ = site.weights()
    if site.update.initialization == "pissa":
        left, values, right = torch.linalg.svd(weight, full_matrices=False)
        roots = (values[: lora.rank] / lora.scale).sqrt()
        first_up = left[:, : lora.rank] * roots
        first_down = roots[:, None] * right[: lora.rank]
    else:
        orthogonal, triangular = torch.linalg.qr(weight)
        first_up = orthogonal[:, : lora.rank]
        first_down = triangular[: lora.rank]
    down = torch.cat([lora.down.to(weight), first_down])
    up = torch.cat([lora.up.to(weight), -first_up], dim=1)
    doubled = LowRankUpdate(down, up, lora.scale * len(down))
    return replace(site, update=replace(site.update, delta=doubled, initialization=None))


def _patch(site: _Site, sites: Mapping[str, _Site]) -> Patch:
    """It is empty if the update only repeats the module's own weights."""
    update = moved(site.update, site.device, torch.float32)
    patch = Patch(site.device, compute_dtype(site.model, site.module), update.delta, update.bias_difference)
    if update.weight is None and update.bias is None and update.magnitude is None:
        return moved(patch, site.device, patch.dtype)

    weight, bias = site.weights()
    may_vanish = site.part is None  # the other ranks' parts may differ
    if update.weight is not None and not (may_vanish and torch.equal(update.weight, weight)):
        patch = replace(patch, delta=DenseUpdate(_changed_weight(site, weight) - weight))
    if update.bias is not None and bias is not None and not (may_vanish and torch.equal(update.bias, bias)):
        difference = update.bias - bias
        patch = replace(patch, bias=difference if patch.bias is None else patch.bias + difference)
    if update.magnitude is not None:
        axis = update.magnitude.axis
        squares = _squared_lengths(site, weight, axis)
        for other in update.magnitude.shared_by if axis == 1 else ():
            if sites[other] is not site:
                squares = squares + _squared_lengths(sites[other], sites[other].weights()[0], axis)
        gain = update.magnitude.lengths.to(squares) / squares.sqrt().clamp(min=1e-12) - 1
        if axis == 0:
            patch = replace(patch, row_gain=gain, gained_bias=None if bias is None else gain * bias)
        else:
            patch = replace(patch, column_gain=gain)
    return moved(patch, site.device, patch.dtype)


def _changed_weight(site: _Site, weight: Tensor) -> Tensor:
    update = moved(site.update, site.device, torch.float32)
    changed = weight if update.weight is None else update.weight
    return changed if update.delta is None else changed + update.delta.dense()


def _squared_lengths(site: _Site, weight: Tensor, axis: int) -> Tensor:
    """Of the changed weight's rows (`axis` 0) or columns (1)."""
    squares = _changed_weight(site, weight).square()
    if site.part is not None and site.part.axis != axis:
        return site.part.sum_over_channels(squares)
    return squares.transpose(0, axis).flatten(1).sum(1)
