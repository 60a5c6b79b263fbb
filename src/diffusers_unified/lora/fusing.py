"""Make adapters part of the base model, in a way that can be undone exactly."""

import logging
import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from . import live
from .adapters import adapted_layers
from .dialects import parse_adapter
from .fitting import FittedAdapter, fit_adapter
from .modules import base_modules, holds_plain_weights, is_packed
from .patches import Patch, PatchedLayer, Weighted, added_output, check_mergeable, merge_in_place, merged, unjoined
from .updates import LowRankUpdate, moved

logger = logging.getLogger(__name__)


class Branch:
    """Fused updates of a weight that cannot take them, being packed or not in memory. They are added to the output."""

    def __init__(self, patches: Weighted) -> None:
        self.patches = patches
        self._ids: dict[int, Tensor] = {}  # by thread
        self._hooks: list[RemovableHandle] = []

    def attach(self, base: nn.Module) -> None:
        if isinstance(base, nn.Embedding):  # a streamed table renumbers the ids before the output's hook sees them
            self._hooks.append(base.register_forward_pre_hook(self._keep_ids, prepend=True))
        self._hooks.append(base.register_forward_hook(self))
        base.fused_branches = [*getattr(base, "fused_branches", ()), self]  # type: ignore[assignment]

    def detach(self, base: nn.Module) -> None:
        for hook in self._hooks:
            hook.remove()
        base.fused_branches.remove(self)  # type: ignore[operator, union-attr]

    def _keep_ids(self, _: nn.Module, arguments: Sequence[Tensor]) -> None:
        self._ids[threading.get_ident()] = arguments[0]

    def __call__(self, base: nn.Module, arguments: Sequence[Tensor], output: Tensor) -> Tensor:
        self.patches = [(patch.to(output.device), strength) for patch, strength in self.patches]
        inputs = self._ids.pop(threading.get_ident(), arguments[0])
        return output + added_output(base, inputs.to(output.device), output, self.patches, unjoined).to(output.dtype)

    def added_to(self, leaf: str, value: Tensor) -> Tensor:
        return merged(leaf, value, self.patches)


class Fusion:
    """What has been fused into a model since it could last be undone."""

    def __init__(self) -> None:
        self.adapters: list[str] = []
        self._originals: dict[nn.Module, dict[str, Tensor]] = {}
        self._branches: list[tuple[nn.Module, Branch]] = []

    @torch.no_grad()
    def fuse(self, model: nn.Module, adapters: Sequence[str], scale: float, device: torch.device) -> None:
        modules = base_modules(model)
        by_module: dict[str, list[tuple[Patch, float]]] = defaultdict(list)
        for adapter in adapters:
            for name, (patch, strength) in _patches_of(model, adapter, device).items():
                if not patch.is_empty:
                    by_module[name].append((patch, strength * scale))
        for name, patches in by_module.items():
            _check(name, modules[name], patches)

        self.adapters += adapters
        for name, patches in by_module.items():
            base = modules[name]
            if holds_plain_weights(base):
                self._originals.setdefault(base, merge_in_place(base, patches))
            else:
                branch = Branch(patches)
                branch.attach(base)
                self._branches.append((base, branch))
        if self._branches:
            logger.info("%d fused updates stay branches beside streamed or quantised weights.", len(self._branches))

    @torch.no_grad()
    def undo(self) -> None:
        for base, originals in self._originals.items():
            for leaf, original in originals.items():
                base.get_parameter(leaf).copy_(original)
        for base, branch in self._branches:
            branch.detach(base)


def _check(name: str, base: nn.Module, patches: Weighted) -> None:
    if not all(patch.is_finite() for patch, _ in patches):
        raise ValueError(f"An adapter holds NaN or infinity for {name}, so nothing was fused. Delete it.")
    check_mergeable(base, patches)
    if not holds_plain_weights(base) and any(patch.column_gain is not None for patch, _ in patches):
        raise ValueError(
            f"A DoRA that scales columns cannot be fused beside {name}, which is streamed, offloaded or quantised. It "
            "works as it is."
        )


def _patches_of(model: nn.Module, adapter: str, device: torch.device) -> dict[str, tuple[Patch, float]]:
    """The adapter as it now acts on each module, with its strength there."""
    if live.is_plain_lora(model, adapter):
        fitted = FittedAdapter(live.lora_pairs(model, adapter, as_set=True))
        strengths: dict[str, float] = {}
    else:
        fitted, strengths = _fit_peft_adapter(model, adapter, device)
    for name, lora in fitted.loras.items():
        down = lora.down
        fitted.patches[name] = Patch(down.device, down.dtype, moved(lora, down.device, down.dtype))
    patches = {name: (patch, strengths.get(name, 1.0)) for name, patch in fitted.patches.items()}
    for name, layer in adapted_layers(model):
        if isinstance(layer, PatchedLayer) and adapter in layer.patches:
            patches[name] = (layer.patches[adapter], layer.scaling[adapter])
    return patches


def _fit_peft_adapter(model: nn.Module, adapter: str, device: torch.device) -> tuple[FittedAdapter, dict[str, float]]:
    """An adapter that peft made, and the strength that `set_adapters` gave it in each layer."""
    file = live.peft_file(model, adapter)
    on_this_base = file.peft_config | {"init_lora_weights": True}  # what peft took out of the base is out already
    updates = parse_adapter(replace(file, peft_config=on_this_base), base_modules(model))
    strengths = {}
    for name, layer in adapted_layers(model):
        if isinstance(layer, PatchedLayer) or adapter not in layer.scaling:
            continue
        update = updates[name]
        if isinstance(layer, LoraLayer) and isinstance(update.delta, LowRankUpdate):
            configured = update.delta.scale
            if update.magnitude is not None:  # peft scales the pair before it takes the lengths
                pair = replace(update.delta, alpha=layer.scaling[adapter] * update.delta.rank)
                updates[name] = replace(update, delta=pair)
                continue
        else:
            configured = layer.alpha[adapter] / layer.r[adapter]
        strengths[name] = layer.scaling[adapter] / configured if configured else 0.0
    return fit_adapter(model, updates, device), strengths


def with_fused_branches(module: nn.Module, leaf: str, value: Tensor) -> Tensor:
    """One of the module's parameters, as it must be saved."""
    for branch in getattr(module, "fused_branches", ()):
        if is_packed(module):
            raise ValueError(
                "An adapter is fused beside quantised weights, which cannot hold it. Fuse it into the original "
                "weights, save those, and then quantise."
            )
        if leaf in ("weight", "bias"):
            value = branch.added_to(leaf, value.float())
    return value
